"""Claiming each line of a file once, whichever files it comes in and however often."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE
from domain.core.money import format_money
from domain.core.refusals import conflict
from domain.core.values import Instant
from domain.operations.cases import CaseOpened, case_id, open_case
from domain.settlement.allocation import (
    Target,
    allocate,
    as_allocation,
    book_in_house,
    house_entry,
    house_streams,
    line_name,
    move_line,
    provider_account,
    to_post,
)
from domain.settlement.batching import for_each
from domain.settlement.claims import (
    ABOUT_A_PAYMENT,
    AMOUNT_MISMATCH,
    UNKNOWN_LINE,
    ClaimedLine,
    LineBatched,
    LineClaimed,
    LineClaimedAgain,
    amounts,
    claim_stream,
    line_id,
    line_id_of,
)
from domain.settlement.files import (
    ANOTHER_PROVIDERS,
    ImportedFile,
    imported_under,
    refuse_if_reversed,
)
from domain.settlement.handover import LineReferred, start_handover, take_over
from domain.settlement.lines import Line
from domain.settlement.provider_accounts import ProviderAccount, our_payment_id
from domain.settlement.spreading import ClaimLayout, layout_id, refuse_if_outdated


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
    is_referred: bool = False
    """The line must be claimed in the house book instead."""
    to_take_over: ClaimedLine | None = None
    """The earlier claim in the line's own shard, which the house book must take over."""


@dataclass(frozen=True, kw_only=True)
class ClaimLines(Command[list[Claim]]):
    """Claims lines in one shard.

    Any shard but the first claims only lines that name a payment, and refers the rest to the house
    book.
    """

    provider: str
    file_id: str
    lines: tuple[ImportedLine, ...]
    has_booking_dates: bool = True
    other_providers: tuple[str, ...] = ()
    """The other providers whose files have the same format."""
    shard: int = 0
    shards: int = 1
    """The shard count that was used to route these lines."""
    to_take_over: tuple[ClaimedLine, ...] = ()
    cut_over: str | None = None
    """The provider's cut-over day. It is passed in because only the house book stores it."""
    stops: int = 0
    """The file's count in `ClaimLayout.stops` when the import began. A reversal raises it."""

    def streams(self) -> list[str]:
        own = [layout_id(self.shard), *self._line_streams]
        if self.shard:
            return own
        others = [stream for each in self.lines for stream in self._ids_under_other_providers(each)]
        # A case that was not loaded would have all of the lines decided a second time.
        lines = zip(self._line_streams, self.lines, strict=True)
        cases = [case_id(HOUSE, UNKNOWN_LINE, stream) for stream, x in lines if not x.target]
        return [*own, *house_streams(self.provider), *filter(None, [self.file_id]), *others, *cases]

    @cached_property
    def _line_streams(self) -> list[str]:
        return [claim_stream(line_id(self.provider, x.line.key), self.shard) for x in self.lines]

    def _ids_under_other_providers(self, imported: ImportedLine) -> list[str]:
        """Return the line's ids under other providers, unless it names a payment of this one."""
        others = () if imported.target else self.other_providers
        return [line_id(other, imported.line.key) for other in others]

    def decide(self, decision: Decision) -> list[Claim]:
        layout = decision.find(layout_id(self.shard), ClaimLayout)
        refuse_if_outdated(layout, self.shards, self.file_id, self.stops)
        if self.shard:
            account, claim = ProviderAccount(self.cut_over, {}), self._claim_or_refer
        else:
            if self.file_id and (file := decision.find(self.file_id, ImportedFile)):
                refuse_if_reversed(file)
            for claimed in self.to_take_over:
                take_over(decision, claimed)
            account, claim = provider_account(decision, self.provider), self._claim
        lines = zip(self._line_streams, self.lines, strict=True)
        return for_each(lines, lambda each: claim(decision, account, *each))

    def _claim_or_refer(
        self, decision: Decision, account: ProviderAccount, stream: str, imported: ImportedLine
    ) -> Claim:
        line, known = imported.line, decision.find(stream, ClaimedLine)
        referred = Claim(line_id_of(stream), False, is_referred=True)
        if known is None and decision.version(stream):
            return referred
        if known and known.allocation.state == "claimed":
            stays_in_shard = amounts(line) == amounts(known.line)
        else:
            stays_in_shard = bool(
                imported.target and line.kind in ABOUT_A_PAYMENT and not line.problem
            )
        if stays_in_shard and not (known and known.handed_over):
            return self._claim(decision, account, stream, imported)
        if known:
            return referred._replace(to_take_over=start_handover(decision, known))
        decision.open(stream, LineReferred())
        return referred

    def _claim(
        self, decision: Decision, account: ProviderAccount, stream: str, imported: ImportedLine
    ) -> Claim:
        line, effective_at, target = imported
        known = decision.find(stream, ClaimedLine)
        if known and not self._should_claim_again(account, known, line):
            return self._seen_again(decision, account, known, imported)
        for other_id in self._ids_under_other_providers(imported):
            other = decision.find(other_id, ClaimedLine)
            if other and other.allocation.state != "reversed":
                detail = imported_under(f"its line {line.key}", other.provider)
                raise conflict(ANOTHER_PROVIDERS, detail)
        choice = allocate(account, self.provider, line, target)
        facts: dict[str, Any] = {
            "file_id": self.file_id,
            "line": line,
            "effective_at": min(effective_at, decision.now),
            "before_cut_over": account.is_earlier(line) if account.cut_over else None,
            "place": as_allocation(decision, stream, self.provider, line, choice),
        }
        if known:
            claimed = decision.record(stream, LineClaimedAgain(**facts))
        else:
            claimed = decision.open(stream, LineClaimed(provider=self.provider, **facts))
        book_in_house(decision, claimed, house_entry(claimed))
        return Claim(claimed.id, True, to_post(claimed))

    def _should_claim_again(self, account: ProviderAccount, known: ClaimedLine, line: Line) -> bool:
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
            known = decision.record(known.stream, batched)
        was = known.line
        if amounts(line) in known.former:
            return Claim(known.id, False)
        differs = amounts(line) != amounts(was)
        is_held = known.allocation.state == "case" and (differs or _has_more_detail(line, was))
        # A dismissal covers the line as that file gave it, so a corrected line is allocated again.
        if is_held or (known.allocation.state == "dismissed" and differs):
            line = line._replace(account=was.account, batch=was.batch, payout_date=was.payout_date)
            choice = allocate(account, self.provider, line, imported.target)
            moved = move_line(decision, known, choice, line=line, file_id=self.file_id or None)
            return Claim(known.id, False, to_post(moved))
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


def _has_more_detail(line: Line, known: Line) -> bool:
    """Stripe's exports show one row with more or fewer of its references."""
    return (
        (known.kind == "unknown" and line.kind != "unknown")
        or (known.approval_ref is None and line.approval_ref is not None)
        or (known.date is None and line.date is not None)
        or (our_payment_id(known) is None and our_payment_id(line) is not None)
    )
