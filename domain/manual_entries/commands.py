"""Proposing, approving, rejecting and reversing manual entries."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE, book_of
from domain.core.money import format_money
from domain.core.refusals import conflict, invalid, key_reused, not_found
from domain.core.sealed import Sealed
from domain.core.values import Instant
from domain.ledger import manual_rules
from domain.ledger.chart import RESERVED
from domain.ledger.entries import Entry, Posting
from domain.ledger.funds import funds_of
from domain.ledger.journal import BookBalance, balance_id, post
from domain.manual_entries.accounts import check_postings
from domain.manual_entries.entry import (
    EntryBooked,
    EntryProposed,
    EntryRejected,
    ManualEntry,
    ManualKind,
    ReversalChanged,
)
from domain.merchants.merchant import Merchant
from domain.operations.approvals import Approval, Thresholds, signer
from domain.operations.consequences import Booking, Consequences
from domain.transfers.commands import CountCredit


class BookingDay(NamedTuple):
    """A day in the books' time zone, and whether it was closed when the request arrived."""

    name: str
    starts_at: Instant
    ends_at: Instant
    is_closed: bool


class EntryReply(NamedTuple):
    entry: ManualEntry
    follows: Consequences = Consequences()
    replayed: bool = False


@dataclass(frozen=True, kw_only=True)
class _OnEntry(Command[EntryReply]):
    entry_id: str
    by: str
    dry_run: bool = False

    @property
    def book(self) -> str:
        return book_of(self.entry_id)

    def streams(self) -> tuple[str, ...]:
        return self.entry_id, balance_id(self.book)

    def scope(self, decision: Decision) -> Decision:
        return decision.dry_run() if self.dry_run else decision


@dataclass(frozen=True, kw_only=True)
class ProposeEntry(_OnEntry):
    """Books an entry at once, unless it needs a second approver."""

    description: Sealed | None
    day: BookingDay | None = None
    thresholds: Thresholds

    def repeats(self, earlier: EntryProposed) -> bool:
        raise NotImplementedError

    def draft(self, decision: Decision) -> tuple[Entry, dict[str, Any]]:
        """Check the request. Return its entry, and the proposal's fields that are its own."""
        raise NotImplementedError

    def count(self, decision: Decision, proposed: EntryProposed) -> bool:
        """Return whether the day's total has room for an entry, and if so add it.

        A reversal is not counted, since each entry has one at most.
        """
        return True

    def decide(self, decision: Decision) -> EntryReply:
        day = self.day.name if self.day else None
        if earlier := decision.find(self.entry_id, ManualEntry):
            first = earlier.proposed
            if not self.repeats(first) or (first.description, first.day) != (self.description, day):
                raise key_reused()
            return EntryReply(earlier, replayed=True)
        dated: dict[str, Any] = {"effective_at": self._effective_at(decision.now)}
        (kind, postings), own = self.draft(decision)
        proposed = EntryProposed(
            kind=cast(ManualKind, kind),
            postings=postings,
            description=self.description,
            day=day,
            by=signer(self.by, self.actor),
            at=decision.now,
            **dated | own,
        )
        decision = self.scope(decision)
        entry = decision.open(self.entry_id, proposed)
        follows = _consequences(decision, entry)
        # A write-off gives a merchant money, so one person may not make even a small one.
        waits = self.book != HOUSE or self.thresholds.need_second(proposed.totals)
        if not waits and not self.count(decision, proposed):
            waits, follows = True, follows.noting("Your other entries of today count with it.")
        if waits:
            _tell_original(decision, entry)
            return EntryReply(entry, follows._replace(needs_approval=True))
        return EntryReply(_book(decision, entry, None), follows)

    def _effective_at(self, now: Instant) -> Instant | None:
        if self.day is None:
            return None
        if self.day.is_closed:
            detail = f"{self.day.name} is in a closed period. Date the entry on an open day."
            raise conflict("period_closed", detail)
        if self.day.starts_at > now:
            raise invalid("invalid_request", "date: is in the future", "date")
        return self.day.starts_at


@dataclass(frozen=True, kw_only=True)
class PostJournalEntry(ProposeEntry):
    postings: tuple[Posting, ...]
    credentials: tuple[str, ...] = ()
    """The actor and its creators. The command line has none, and could approve anyway."""

    def repeats(self, earlier: EntryProposed) -> bool:
        return (earlier.kind, earlier.postings) == ("manual_entry", self.postings)

    def count(self, decision: Decision, proposed: EntryProposed) -> bool:
        counts = [
            CountCredit(
                kind=proposed.kind,
                credit_id=self.entry_id,
                credentials=self.credentials,
                amount=amount,
                currency=currency,
                thresholds=self.thresholds,
            )
            for currency, amount in proposed.totals.items()
        ]
        # One currency is counted only if there is room in all of them.
        has_room = all(replace(each, dry_run=True).decide(decision) for each in counts)
        return has_room and all(each.decide(decision) for each in counts)

    def draft(self, decision: Decision) -> tuple[Entry, dict[str, Any]]:
        used = {account for account, _ in decision.get(balance_id(HOUSE), BookBalance).accounts}
        check_postings(self.postings, decision.policy, used)
        return manual_rules.journal_entry(self.postings), {}


@dataclass(frozen=True, kw_only=True)
class WriteOffDebt(ProposeEntry):
    currency: str
    amount: int | None = None
    """None means the whole debt as it is now."""

    def repeats(self, earlier: EntryProposed) -> bool:
        asked = {code: None if earlier.whole_debt else n for code, n in earlier.totals.items()}
        return (earlier.kind, asked) == ("debt_write_off", {self.currency: self.amount})

    def draft(self, decision: Decision) -> tuple[Entry, dict[str, Any]]:
        if decision.find(self.book, Merchant) is None:
            raise not_found("merchant")
        debt = funds_of(decision, self.book, self.currency).debt
        if not debt:
            raise conflict("no_debt", f"The merchant owes nothing in {self.currency}.")
        amount = debt if self.amount is None else self.amount
        if not 0 < amount <= debt:
            detail = f"The merchant owes {format_money(debt, self.currency)}, so that is the most."
            raise invalid("amount_too_large", detail, "amount")
        entry = manual_rules.debt_written_off(self.currency, amount=amount)
        return entry, {"whole_debt": self.amount is None or None}


@dataclass(frozen=True, kw_only=True)
class ReverseEntry(ProposeEntry):
    reverses: str

    def streams(self) -> tuple[str, ...]:
        return (*super().streams(), self.reverses)

    def repeats(self, earlier: EntryProposed) -> bool:
        return earlier.reverses == self.reverses

    def draft(self, decision: Decision) -> tuple[Entry, dict[str, Any]]:
        original = _find(decision, self.reverses)
        if why := why_not_reversible(original):
            raise conflict("entry_not_reversible", why)
        own: dict[str, Any] = {"reverses": original.id}
        if self.day and original.effective_at:
            if self.day.ends_at <= original.effective_at:
                raise invalid("invalid_request", "date: is before the entry's own date", "date")
            own["effective_at"] = max(self.day.starts_at, original.effective_at)
        return Entry(original.proposed.kind, original.proposed.postings).reversed(), own


@dataclass(frozen=True, kw_only=True)
class ApproveEntry(_OnEntry, Approval[EntryReply]):
    def proposal(self) -> tuple[str, type[EntryProposed]]:
        return self.entry_id, EntryProposed

    def decide(self, decision: Decision) -> EntryReply:
        entry = _find(decision, self.entry_id)
        if entry.status == "rejected":
            raise conflict("proposal_decided", f"{entry.decided_by} has rejected it.")
        if entry.status != "awaiting_approval":
            return EntryReply(entry, replayed=True)
        approver = self.approver(decision, entry.proposed.by)
        if entry.proposed.kind == "debt_write_off":
            ((currency, amount),) = entry.proposed.totals.items()
            if (debt := funds_of(decision, self.book, currency).debt) < amount:
                detail = (
                    f"The merchant now owes {format_money(debt, currency)}, which is less than "
                    "this write-off. Reject it, and propose another if a debt is left."
                )
                raise conflict("debt_changed", detail)
        follows = _consequences(decision, entry)
        return EntryReply(_book(self.scope(decision), entry, approver), follows)


@dataclass(frozen=True, kw_only=True)
class RejectEntry(_OnEntry):
    """The proposer may reject an entry too, since that books nothing."""

    def decide(self, decision: Decision) -> EntryReply:
        entry, by = _find(decision, self.entry_id), signer(self.by, self.actor)
        if entry.status == "rejected":
            return EntryReply(entry, replayed=True)
        if entry.status != "awaiting_approval":
            raise conflict("proposal_decided", "It is already booked. Reverse it instead.")
        decision = self.scope(decision)
        entry = decision.record(entry.id, EntryRejected(by=by))
        _tell_original(decision, entry)
        return EntryReply(entry)


def why_not_reversible(entry: ManualEntry) -> str | None:
    if entry.status == "reversed":
        return f"It is already reversed, by {entry.reversal_id}."
    if entry.status != "booked":
        return "It is not booked, so there is nothing to reverse."
    if entry.proposed.reverses:
        return "It is itself a reversal. Make a new entry instead."
    return entry.reversal_id and f"Its reversal, {entry.reversal_id}, is awaiting approval."


def _find(decision: Decision, entry_id: str) -> ManualEntry:
    entry = decision.find(entry_id, ManualEntry)
    if entry is None:
        raise not_found("journal entry")
    return entry


def _book(decision: Decision, entry: ManualEntry, approver: str | None) -> ManualEntry:
    proposed, at = entry.proposed, entry.proposed.effective_at or decision.now
    entry = decision.record(entry.id, EntryBooked(effective_at=at, approved_by=approver))
    book = book_of(entry.id)
    post(decision, book, entry.id, Entry(proposed.kind, proposed.postings), effective_at=at)
    _tell_original(decision, entry)
    return entry


def _tell_original(decision: Decision, entry: ManualEntry) -> None:
    if entry.proposed.reverses and entry.status != "reversed":
        changed = ReversalChanged(reversal_id=entry.id, status=entry.status)
        decision.record(entry.proposed.reverses, changed)


def _consequences(decision: Decision, entry: ManualEntry) -> Consequences:
    """Say what booking the entry will do. It must not be booked yet."""
    proposed, book = entry.proposed, entry.merchant_id
    booking = Booking(proposed.kind, proposed.postings, proposed.effective_at or decision.now)
    follows = Consequences(entries=(booking,))
    if book is None:
        return follows
    ((currency, amount),) = proposed.totals.items()
    funds = funds_of(decision, book, currency)
    after = funds._replace(available=funds.available + (-amount if proposed.reverses else amount))
    follows = follows.noting(f"The merchant then owes {format_money(after.debt, currency)}.")
    in_payout = decision.get(balance_id(book), BookBalance).owed(RESERVED, currency)
    if in_payout and not proposed.reverses:
        follows = follows.noting(
            f"{format_money(in_payout, currency)} of its money is in payout. Without this "
            "write-off, a payout that is not yet at the bank is withheld and pays the debt."
        )
    return follows
