"""Claiming each statement entry once in the house book, and matching or booking it.

An entry is first matched to what the cash book has. Only what is left is booked, by a rule or to
`unmatched:bank` with a case. Items in merchants' books are confirmed there, in a step between.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from domain.bank.cash_book import Match, confirm, release
from domain.bank.entries import (
    Allocation,
    BankEntry,
    EntryClaimed,
    EntryClaimedAgain,
    EntryMoved,
    Facts,
    entry_case_id,
)
from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE, book_of
from domain.core.values import Instant
from domain.ledger import bank_rules, chart
from domain.ledger.chart import Account
from domain.ledger.entries import Entry
from domain.ledger.journal import balance_id, post
from domain.operations.cases import REVERSED, close_case, raise_case
from domain.settlement.batching import for_each
from domain.settlement.booking_summary import BookingSummary, summarize_step
from domain.settlement.files import ImportedFile, refuse_if_reversed

_EARLIER, _UNDECIDED = Allocation(state="earlier"), Allocation(state="claimed")


def concluded(
    entry: BankEntry, matches: Sequence[Match], account: Account | None = None
) -> Allocation:
    """Return the allocation of an entry that has these matches, and awaits no more."""
    if entry.amount and not matches:
        return Allocation(state="booked" if account else "case", account=account)
    matched = Allocation(state="matched", matches=tuple(matches) or None)
    if not entry._replace(allocation=matched).rest:
        return matched
    state = "booked" if account else "case"
    return matched.model_copy(update={"state": state, "account": account})


def _allocate(
    decision: Decision, entry: BankEntry, found: Sequence[Match], account: Account | None
) -> Allocation:
    """Confirm the house book's items. `account` takes what is left, unless that is a case."""
    awaited = tuple([each for each in found if book_of(each.item) != HOUSE])
    matches = list(entry.matches)
    if len(awaited) < len(found):
        own = (each for each in found if book_of(each.item) == HOUSE and each not in matches)
        matches += [each for each in own if confirm(decision, each, entry.evidence)]
    if awaited:
        had_case = entry.allocation.state == "case" or None
        return Allocation(
            state="claimed", matches=tuple(matches) or None, awaited=awaited, had_case=had_case
        )
    allocation = concluded(entry, matches, account)
    if not (allocation.account and chart.is_cash(allocation.account)):
        return allocation
    # The transfer's other half is an item of that account, which its own statement will confirm.
    own_half = Match(entry.transfer_id, entry.rest, entry.evidence.account)
    moved = _transfer(entry, own_half, allocation.account)
    _post(decision, entry, entry.transfer_id, moved)
    confirm(decision, own_half, entry.evidence)
    return Allocation(state="matched", matches=(*matches, own_half), account=allocation.account)


def _transfer(entry: BankEntry, own_half: Match, other: Account) -> Entry:
    _, account, currency, _ = entry.evidence
    return bank_rules.transfer(currency, amount=own_half.amount, source=other, target=account)


def _post(decision: Decision, entry: BankEntry, source: str, booking: Entry) -> None:
    post(decision, HOUSE, f"{source}/{entry.revision}", booking, effective_at=entry.effective_at)


def _book(decision: Decision, entry: BankEntry) -> None:
    if booking := entry.booking():
        _post(decision, entry, entry.id, booking)
    if entry.allocation.state == "case":
        raise_case(decision, HOUSE, entry.case(decision.now))


def _move(
    decision: Decision,
    entry: BankEntry,
    allocation: Allocation,
    facts: Facts | None = None,
    **signed: str,
) -> BankEntry:
    """Reverse what the entry's old allocation booked, and book the new one."""
    moved = decision.record(entry.id, EntryMoved(allocation=allocation, facts=facts, **signed))
    if booking := entry.booking():
        _post(decision, entry, entry.id, booking.reversed())
    _book(decision, moved)
    if entry.allocation.state == "case" or entry.allocation.had_case:
        if allocation.state == "reversed":
            close_case(decision, entry.case_id, REVERSED, "Its import was reversed.")
        elif allocation.state in ("matched", "booked"):
            close_case(decision, entry.case_id, "rematched", "More is known of its entry now.")
    return moved


def reallocate(
    decision: Decision,
    entry: BankEntry,
    found: Sequence[Match] = (),
    account: Account | None = None,
    facts: Facts | None = None,
) -> BankEntry:
    """Account for more of an entry that is a case."""
    allocation = _allocate(decision, entry, found, account)
    if allocation == entry.allocation and facts is None:
        return entry
    return _move(decision, entry, allocation, facts)


def _release(decision: Decision, entry: BankEntry, matches: Iterable[Match]) -> None:
    for each in matches:
        is_released = book_of(each.item) == HOUSE and release(decision, each, entry.id)
        if is_released and each.item == entry.transfer_id and entry.allocation.account:
            moved = _transfer(entry, each, entry.allocation.account)
            _post(decision, entry, entry.transfer_id, moved.reversed())


def unmatch(decision: Decision, entry: BankEntry, items: Collection[str]) -> BankEntry:
    """What these items explained becomes a case, together with whatever was booked beside them."""
    if not any(each.item in items for each in entry.matches):
        return entry
    gone = [each for each in entry.matches if each.item in items or each.item == entry.transfer_id]
    _release(decision, entry, gone)
    kept = tuple([each for each in entry.matches if each not in gone])
    if entry.allocation.state == "claimed":
        return _move(decision, entry, entry.allocation.model_copy(update={"matches": kept or None}))
    return _move(decision, entry, concluded(entry, kept))


def unmatch_by_hand(decision: Decision, entry: BankEntry, *, by: str, why: str) -> None:
    """All of it becomes a case, apart from what merchants' books have confirmed."""
    _release(decision, entry, entry.matches)
    kept = [each for each in entry.matches if book_of(each.item) != HOUSE]
    facts = entry.facts.model_copy(update={"was_unmatched": True})
    _move(decision, entry, concluded(entry, kept), facts, by=by, why=why)


class ImportedEntry(NamedTuple):
    """An entry that was read from a statement, with the items that it seems to be."""

    id: str
    facts: Facts
    ends_at: Instant
    """The end of its day."""
    matches: tuple[Match, ...] = ()
    is_ambiguous: bool = False
    """Several items could fit, so no rule may book it."""
    is_earlier: bool = False

    @property
    def account(self) -> Account | None:
        return None if self.is_ambiguous or self.matches else self.facts.book_to


class Claims(NamedTuple):
    """The result of claiming some entries."""

    seen: tuple[str, ...]
    """Those that an earlier import had claimed."""
    with_cases: tuple[str, ...]
    awaiting: tuple[BankEntry, ...]
    booked: BookingSummary


@dataclass(frozen=True, kw_only=True)
class ClaimEntries(Command[Claims]):
    file_id: str
    statement_id: str
    entries: tuple[ImportedEntry, ...]
    dry_run: bool = False

    def streams(self) -> list[str]:
        streams = [balance_id(HOUSE), self.file_id]
        for each in self.entries:
            streams.append(each.id)
            if not (each.matches or each.account or each.is_earlier):
                streams.append(entry_case_id(each.id))
        return streams

    def decide(self, decision: Decision) -> Claims:
        if not self.dry_run:
            refuse_if_reversed(decision.get(self.file_id, ImportedFile))
        results: list[tuple[BankEntry, bool]] = []
        booked = summarize_step(
            decision,
            lambda scope: results.extend(for_each(self.entries, partial(self._claim, scope))),
            dry_run=self.dry_run,
        )
        return Claims(
            tuple([entry.id for entry, is_new in results if not is_new]),
            tuple([entry.id for entry, _ in results if entry.allocation.state == "case"]),
            tuple([entry for entry, _ in results if entry.allocation.state == "claimed"]),
            booked,
        )

    def _claim(self, decision: Decision, imported: ImportedEntry) -> tuple[BankEntry, bool]:
        known, facts = decision.find(imported.id, BankEntry), imported.facts
        state = known.allocation.state if known else "reversed"
        if known and state != "reversed" and (state != "earlier" or imported.is_earlier):
            if state == "case" and not known.facts.was_unmatched and _says_more(facts, known.facts):
                account = None if known.matches else imported.account
                known = reallocate(decision, known, account=account, facts=facts)
            return known, False
        at, revision = min(imported.ends_at, decision.now), known.revision + 1 if known else 1
        entry = BankEntry(
            imported.id, self.file_id, self.statement_id, facts, at, _UNDECIDED, revision
        )
        allocation = _EARLIER
        if not imported.is_earlier:
            allocation = _allocate(decision, entry, imported.matches, imported.account)
        if known:
            again = EntryClaimedAgain(**self._fields(entry), allocation=allocation)
            entry = decision.record(entry.id, again)
        else:
            first = EntryClaimed(**self._fields(entry), allocation=allocation)
            entry = decision.open(entry.id, first)
        _book(decision, entry)
        return entry, True

    @staticmethod
    def _fields(entry: BankEntry) -> dict[str, Any]:
        return {
            "file_id": entry.file_id,
            "statement_id": entry.statement_id,
            "facts": entry.facts,
            "effective_at": entry.effective_at,
        }


def _says_more(facts: Facts, known: Facts) -> bool:
    """A rule may have been added, or the same entry may come in a format with more detail."""
    clues = ("book_to", "payouts", "blocks", "references", "senders")
    is_same = facts.day == known.day and known.charges in (None, facts.charges)
    return is_same and any(getattr(facts, each) and not getattr(known, each) for each in clues)


@dataclass(frozen=True, kw_only=True)
class ReadEntries(Command[list[BankEntry]]):
    entry_ids: tuple[str, ...]

    def streams(self) -> tuple[str, ...]:
        return self.entry_ids

    def decide(self, decision: Decision) -> list[BankEntry]:
        found = (decision.find(stream, BankEntry) for stream in self.entry_ids)
        return [entry for entry in found if entry]


class Update(NamedTuple):
    """Some matches for an entry. They count only if it is still at this revision."""

    entry_id: str
    revision: int
    matches: tuple[Match, ...] = ()


@dataclass(frozen=True, kw_only=True)
class _OnEntries(Command[list[BankEntry]]):
    """Returns the entries as they stand afterwards."""

    updates: tuple[Update, ...]

    def streams(self) -> list[str]:
        return [balance_id(HOUSE), *(each.entry_id for each in self.updates)]

    def decide(self, decision: Decision) -> list[BankEntry]:
        def one(update: Update) -> BankEntry:
            entry = decision.get(update.entry_id, BankEntry)
            if entry.revision != update.revision:
                return entry
            return self.change(decision, entry, update.matches)

        return for_each(self.updates, one)

    def change(self, decision: Decision, entry: BankEntry, matches: Sequence[Match]) -> BankEntry:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MatchEntries(_OnEntries):
    """Match entries that are cases, now that more is known."""

    def change(self, decision: Decision, entry: BankEntry, matches: Sequence[Match]) -> BankEntry:
        return reallocate(decision, entry, matches) if entry.allocation.state == "case" else entry


@dataclass(frozen=True, kw_only=True)
class FinishEntries(_OnEntries):
    """Record which of the awaited items their merchants' books have confirmed."""

    def change(self, decision: Decision, entry: BankEntry, matches: Sequence[Match]) -> BankEntry:
        return _move(decision, entry, concluded(entry, (*entry.matches, *matches)))


@dataclass(frozen=True, kw_only=True)
class UnmatchEntries(_OnEntries):
    """Give up matches whose items have changed, or were lost."""

    def change(self, decision: Decision, entry: BankEntry, matches: Sequence[Match]) -> BankEntry:
        return unmatch(decision, entry, {each.item for each in matches})


@dataclass(frozen=True, kw_only=True)
class ReverseEntries(Command[BookingSummary]):
    """Reverse entries that merchants' books have let go. Skips any that has moved since."""

    revisions: dict[str, int]
    dry_run: bool = False

    def streams(self) -> list[str]:
        return [balance_id(HOUSE), *self.revisions]

    def decide(self, decision: Decision) -> BookingSummary:
        def reverse(scope: Decision, stream: str) -> None:
            entry = scope.get(stream, BankEntry)
            if entry.revision == self.revisions[stream]:
                _release(scope, entry, entry.matches)
                _move(scope, entry, Allocation(state="reversed"))

        return summarize_step(
            decision,
            lambda scope: for_each(self.revisions, partial(reverse, scope)),
            dry_run=self.dry_run,
        )
