"""Allocating a line to a payment, an account or a case, and booking that in the house book."""

from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE
from domain.core.money import format_money
from domain.ledger import case_rules, settlement_rules
from domain.ledger.chart import BANK, cash_account
from domain.ledger.entries import Entry
from domain.ledger.journal import balance_id, post
from domain.operations.cases import CaseOpened, case_id, close_case, raise_case
from domain.settlement.batching import for_each
from domain.settlement.claims import (
    ABOUT_A_PAYMENT,
    UNKNOWN_LINE,
    WRONG_ARITHMETIC,
    Allocation,
    ClaimedLine,
    LineMoved,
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


def house_streams(provider: str) -> tuple[str, str]:
    return balance_id(HOUSE), provider_account_id(provider)


def provider_account(decision: Decision, provider: str) -> ProviderAccount:
    return decision.find(provider_account_id(provider), ProviderAccount) or DEFAULT_ACCOUNT


def allocate(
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


def as_allocation(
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


def book_in_house(decision: Decision, claimed: ClaimedLine, entry: Entry | None) -> None:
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
    allocation = as_allocation(decision, claimed.id, claimed.provider, now, choice)
    if old.case_id and old.case_id != allocation.case_id:
        close_case(decision, old.case_id, "rematched", "Its line was matched again.")
    if old.state == "case":
        entry = settlement_rules.unmatched_line(claimed.provider, claimed.line)
        book_in_house(decision, claimed, entry.reversed())
    elif old.state == "booked" and old.account:
        entry = settlement_rules.misbooked_line(claimed.provider, now, old.account)
        book_in_house(decision, claimed, entry)
    moved = decision.record(
        claimed.id, LineMoved(place=allocation, line=line, file_id=file_id, by=by, why=why)
    )
    book_in_house(decision, moved, house_entry(moved, resolves_case=resolves_case))
    return moved


def to_post(claimed: ClaimedLine) -> ClaimedLine | None:
    return claimed if claimed.allocation.state == "claimed" else None


@dataclass(frozen=True, kw_only=True)
class ReadLines(Command[list[ClaimedLine]]):
    line_ids: tuple[str, ...]
    """The lines' streams, in one shard."""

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
        account = provider_account(decision, self.provider)

        def retry(each: Retry) -> ClaimedLine | None:
            claimed = decision.get(each.line_id, ClaimedLine)
            unknown = claimed.allocation.case_id == case_id(HOUSE, UNKNOWN_LINE, claimed.id)
            if claimed.revision != each.revision or claimed.allocation.state != "case":
                return None
            choice = allocate(account, self.provider, claimed.line, each.target)
            if isinstance(choice, LineProblem) or not (each.target or unknown):
                return None
            return to_post(move_line(decision, claimed, choice))

        return [claimed for claimed in for_each(self.retries, retry) if claimed]
