"""Claiming each line once in the house book, and allocating it to a payment, account or case."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE
from domain.core.money import format_money
from domain.core.refusals import conflict
from domain.core.values import Instant
from domain.ledger import case_rules, settlement_rules
from domain.ledger.chart import BANK, cash_account
from domain.ledger.entries import Entry
from domain.ledger.journal import balance_id, post
from domain.operations.cases import CaseOpened, case_id, close_case, open_case, raise_case
from domain.settlement.batching import for_each
from domain.settlement.claims import (
    ABOUT_A_PAYMENT,
    AMOUNT_MISMATCH,
    UNKNOWN_LINE,
    WRONG_ARITHMETIC,
    Allocation,
    ClaimedLine,
    LineBatched,
    LineClaimed,
    LineClaimedAgain,
    LineMoved,
    amounts,
    line_id,
)
from domain.settlement.files import (
    ANOTHER_PROVIDERS,
    ImportedFile,
    imported_under,
    refuse_if_reversed,
)
from domain.settlement.lines import Line
from domain.settlement.provider_accounts import (
    DEFAULT_ACCOUNT,
    ProviderAccount,
    our_payment_id,
    provider_account_id,
)


class Target(NamedTuple):
    """A payment of ours that a line's ids lead to."""

    payment_id: str
    attempt_id: str | None = None


class LineProblem(NamedTuple):
    """The reason why a line cannot be allocated. It becomes a case."""

    kind: str
    summary: str
    payment_id: str | None = None
    difference: tuple[int, str] | None = None


class ImportedLine(NamedTuple):
    """A line read from a file, with the payment that its references point to, if any."""

    line: Line
    effective_at: Instant
    target: Target | None


class Claim(NamedTuple):
    """The result of claiming one line."""

    line_id: str
    is_new: bool
    to_post: ClaimedLine | None = None
    conflict: str | None = None
    """The case that was opened because the line is already booked with other amounts."""


def house_streams(provider: str) -> tuple[str, str]:
    return balance_id(HOUSE), provider_account_id(provider)


def _provider_account(decision: Decision, provider: str) -> ProviderAccount:
    return decision.find(provider_account_id(provider), ProviderAccount) or DEFAULT_ACCOUNT


def _allocate(
    account: ProviderAccount, provider: str, line: Line, target: Target | None
) -> Allocation | LineProblem:
    payment_id = target.payment_id if target else None
    is_ours = bool(target or our_payment_id(line))
    if not is_ours and account.is_earlier(line):
        return Allocation(state="earlier")
    if line.problem:
        difference = line.net - (line.gross - line.fee), line.currency
        return LineProblem(
            WRONG_ARITHMETIC, f"{line_name(line)}: {line.problem}.", payment_id, difference
        )
    if target and line.kind in ABOUT_A_PAYMENT:
        return Allocation(state="claimed", payment_id=payment_id, attempt_id=target.attempt_id)
    # A payout reaches our bank, so we book it even if another system earned the money.
    is_payout = line.kind in ("payout", "payout_reversal")
    others = None if is_ours or is_payout else account.other_systems_account(line)
    usual = settlement_rules.usual_booking(provider, line)
    if booked_to := others or (usual[1] if usual else None):
        return Allocation(state="booked", account=booked_to)
    if line.kind == "unknown":
        why = "is of a row type that we have no rule for"
    elif is_ours:
        why = "has a reference like ours, but we have no record of its payment"
    else:
        why = "names no payment that we know"
    return LineProblem(UNKNOWN_LINE, f"{line_name(line)} {why}.", payment_id)


def line_name(line: Line) -> str:
    ref = line.provider_ref or line.approval_ref or line.key
    return f"{line.type} {ref} of {format_money(line.gross, line.currency)}"


def _as_allocation(
    decision: Decision, stream: str, provider: str, line: Line, choice: Allocation | LineProblem
) -> Allocation:
    if isinstance(choice, Allocation):
        if (choice.state, choice.account) != ("booked", BANK):
            return choice
        cash = cash_account(decision.policy.receiving_account(line.currency, provider))
        return choice.model_copy(update={"account": cash})
    amount, currency = choice.difference or (line.net, line.currency)
    opened = CaseOpened(
        kind=choice.kind,
        subject=stream,
        summary=choice.summary,
        at=decision.now,
        provider=provider,
        payment_id=choice.payment_id,
        amount=amount,
        currency=currency,
    )
    has_item = choice.payment_id and choice.difference and line.kind in ABOUT_A_PAYMENT
    return Allocation(
        state="case",
        payment_id=choice.payment_id,
        case_id=raise_case(decision, HOUSE, opened).id,
        has_item=True if has_item else None,
    )


def house_entry(claimed: ClaimedLine, *, resolves_case: bool = False) -> Entry | None:
    """Return the entry that a line's present allocation needs in the house book, if any."""
    provider, line, allocation = claimed.provider, claimed.line, claimed.allocation
    if allocation.state == "case":
        return settlement_rules.unmatched_line(provider, line)
    if allocation.state != "booked" or not allocation.account:
        return None
    rule = case_rules.unmatched_line if resolves_case else settlement_rules.booked_line
    return rule(provider, line, allocation.account)


def _book(decision: Decision, claimed: ClaimedLine, entry: Entry | None) -> None:
    if entry:
        post(decision, HOUSE, claimed.source, entry, effective_at=claimed.effective_at)


def move_line(
    decision: Decision,
    claimed: ClaimedLine,
    choice: Allocation | LineProblem,
    *,
    line: Line | None = None,
    file_id: str | None = None,
    resolves_case: bool = False,
    by: str | None = None,
    why: str | None = None,
) -> ClaimedLine:
    """Reverse what the line's old allocation booked in the house book, and book the new one."""
    old, now = claimed.allocation, line or claimed.line
    allocation = _as_allocation(decision, claimed.id, claimed.provider, now, choice)
    if old.case_id and old.case_id != allocation.case_id:
        close_case(decision, old.case_id, "rematched", "Its line was matched again.")
    if old.state == "case":
        entry = settlement_rules.unmatched_line(claimed.provider, claimed.line)
        _book(decision, claimed, entry.reversed())
    elif old.state == "booked" and old.account:
        entry = settlement_rules.misbooked_line(claimed.provider, now, old.account)
        _book(decision, claimed, entry)
    moved = decision.record(
        claimed.id, LineMoved(place=allocation, line=line, file_id=file_id, by=by, why=why)
    )
    _book(decision, moved, house_entry(moved, resolves_case=resolves_case))
    return moved


def _has_more_detail(line: Line, known: Line) -> bool:
    """Stripe's exports show one row with more or fewer of its references."""
    return (
        (known.kind == "unknown" and line.kind != "unknown")
        or (known.approval_ref is None and line.approval_ref is not None)
        or (known.date is None and line.date is not None)
        or (our_payment_id(known) is None and our_payment_id(line) is not None)
    )


@dataclass(frozen=True, kw_only=True)
class ClaimLines(Command[list[Claim]]):
    provider: str
    file_id: str
    lines: tuple[ImportedLine, ...]
    has_booking_dates: bool = True
    other_providers: tuple[str, ...] = ()
    """The other providers whose files have the same format."""

    def streams(self) -> list[str]:
        lines = [line_id(self.provider, each.line.key) for each in self.lines]
        lines += [stream for each in self.lines for stream in self._elsewhere(each)]
        return [*house_streams(self.provider), *filter(None, [self.file_id]), *lines]

    def _elsewhere(self, imported: ImportedLine) -> list[str]:
        """Return the line's ids under other providers, unless it names a payment of this one."""
        others = () if imported.target else self.other_providers
        return [line_id(other, imported.line.key) for other in others]

    def decide(self, decision: Decision) -> list[Claim]:
        if self.file_id and (file := decision.find(self.file_id, ImportedFile)):
            refuse_if_reversed(file)
        account = _provider_account(decision, self.provider)
        return for_each(self.lines, lambda each: self._claim(decision, account, each))

    def _claim(self, decision: Decision, account: ProviderAccount, imported: ImportedLine) -> Claim:
        line, effective_at, target = imported
        stream = line_id(self.provider, line.key)
        known = decision.find(stream, ClaimedLine)
        if known and not self._is_free(account, known, line):
            return self._seen_again(decision, account, known, imported)
        for twin in (decision.find(each, ClaimedLine) for each in self._elsewhere(imported)):
            if twin and twin.allocation.state != "reversed":
                detail = imported_under(f"its line {line.key}", twin.provider)
                raise conflict(ANOTHER_PROVIDERS, detail)
        choice = _allocate(account, self.provider, line, target)
        facts: dict[str, Any] = {
            "file_id": self.file_id,
            "line": line,
            "effective_at": min(effective_at, decision.now),
            "before_cut_over": account.is_earlier(line) if account.cut_over else None,
            "place": _as_allocation(decision, stream, self.provider, line, choice),
        }
        if known:
            claimed = decision.record(stream, LineClaimedAgain(**facts))
        else:
            claimed = decision.open(stream, LineClaimed(provider=self.provider, **facts))
        _book(decision, claimed, house_entry(claimed))
        return Claim(stream, True, _to_post(claimed))

    def _is_free(self, account: ProviderAccount, known: ClaimedLine, line: Line) -> bool:
        """Return whether a line that we have seen before is not booked, and now should be."""
        if known.allocation.state != "earlier":
            return known.allocation.state == "reversed"
        # The day of a batch must not overrule the booking date that another file gave.
        is_sure = self.has_booking_dates or known.file_id == self.file_id
        return is_sure and bool(account.cut_over and line.date and not account.is_earlier(line))

    def _seen_again(
        self,
        decision: Decision,
        account: ProviderAccount,
        known: ClaimedLine,
        imported: ImportedLine,
    ) -> Claim:
        line = imported.line
        if line.batch and not known.line.batch:
            batched = LineBatched(batch=line.batch, payout_date=line.payout_date)
            known = decision.record(known.id, batched)
        was = known.line
        if amounts(line) in known.former:
            return Claim(known.id, False)
        differs = amounts(line) != amounts(was)
        is_held = known.allocation.state == "case" and (differs or _has_more_detail(line, was))
        # A dismissal covers the line as that file gave it, so a corrected line is allocated again.
        if is_held or (known.allocation.state == "dismissed" and differs):
            line = line._replace(account=was.account, batch=was.batch, payout_date=was.payout_date)
            choice = _allocate(account, self.provider, line, imported.target)
            moved = move_line(decision, known, choice, line=line, file_id=self.file_id or None)
            return Claim(known.id, False, _to_post(moved))
        if not differs:
            return Claim(known.id, False)
        opened = CaseOpened(
            kind=AMOUNT_MISMATCH,
            subject=f"{known.id}/{line.currency}/{line.gross}/{line.fee}/{line.net}",
            summary=(
                f"{line_name(line)} has a net of {format_money(line.net, line.currency)} here, but "
                f"had {format_money(was.net, was.currency)} in an earlier file, which stays booked."
            ),
            at=decision.now,
            provider=self.provider,
            payment_id=known.allocation.payment_id,
            amount=line.net - was.net if line.currency == was.currency else line.net,
            currency=line.currency,
            evidence=self.file_id or None,
        )
        return Claim(known.id, False, conflict=open_case(decision, HOUSE, opened).id)


def _to_post(claimed: ClaimedLine) -> ClaimedLine | None:
    return claimed if claimed.allocation.state == "claimed" else None


@dataclass(frozen=True, kw_only=True)
class ReadLines(Command[list[ClaimedLine]]):
    line_ids: tuple[str, ...]

    def streams(self) -> tuple[str, ...]:
        return self.line_ids

    def decide(self, decision: Decision) -> list[ClaimedLine]:
        found = (decision.find(stream, ClaimedLine) for stream in self.line_ids)
        return [claimed for claimed in found if claimed]


class Retry(NamedTuple):
    """A claimed line to allocate again, if it is still at this revision."""

    line_id: str
    revision: int
    target: Target | None


@dataclass(frozen=True, kw_only=True)
class RetryLines(Command[list[ClaimedLine]]):
    """Allocate again lines that are cases, now that more is known. Returns the lines to post."""

    provider: str
    retries: tuple[Retry, ...]

    def streams(self) -> list[str]:
        return [*house_streams(self.provider), *(retry.line_id for retry in self.retries)]

    def decide(self, decision: Decision) -> list[ClaimedLine]:
        account = _provider_account(decision, self.provider)

        def retry(each: Retry) -> ClaimedLine | None:
            claimed = decision.get(each.line_id, ClaimedLine)
            unknown = claimed.allocation.case_id == case_id(HOUSE, UNKNOWN_LINE, claimed.id)
            if claimed.revision != each.revision or claimed.allocation.state != "case":
                return None
            choice = _allocate(account, self.provider, claimed.line, each.target)
            if isinstance(choice, LineProblem) or not (each.target or unknown):
                return None
            return _to_post(move_line(decision, claimed, choice))

        return [claimed for claimed in for_each(self.retries, retry) if claimed]
