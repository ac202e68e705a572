"""Statements form a chain, in which each one opens with the balance that the last one closed with.

Banks reuse ids, send statements that overlap, and book equal entries on one day. So an entry is
known by its account, its day, its amount and the balance before it. If the balance comes back to
the same figure and the same amount follows again, such entries are numbered through the day.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from domain.bank.cash_book import ENTRY
from domain.core.decision import Command, Decision
from domain.core.events import Opening
from domain.core.ids import HOUSE, derive_id
from domain.core.values import Instant, Value

MAX_DAYS = 1_000
"""The most days with entries in one statement, so that its event stays below the size limit."""


def first_entry_id(account: str, day: str, balance: int, amount: int) -> str:
    return derive_id(ENTRY, HOUSE, f"{account}:{day}:{balance}:{amount}")


def nth_entry_id(first: str, number: int) -> str:
    return first if number == 1 else f"{first}-{number}"


class Day(NamedTuple):
    """The part of a statement that is about one day."""

    day: str
    ends_at: Instant
    opening: int
    closing: int
    entries: int = 0
    amounts: str = ""
    """A hash of its entries' amounts, which is the same whatever their order."""
    first: str = ""
    """A hash of all that the bank says of its first entry."""
    last: str = ""
    first_mark: str = ""
    """Its first entry's id with the bank's reference, if that has one. No format changes it."""
    last_mark: str = ""


class StatementFacts(Value):
    file_id: str
    account: str
    currency: str
    format: str
    label: str
    """A hash of the bank's id and number for it."""
    has_balances: bool
    """Without any, each of its days opens at zero."""
    days: tuple[Day, ...]
    apart: tuple[str, ...] = ()
    """The statements that share a day with it, and come wholly before or after it."""


class RecordedStatement(NamedTuple):
    id: str
    facts: StatementFacts


class StatementReceived(Opening[RecordedStatement]):
    topic = "bank_statement.received.v1"

    facts: StatementFacts

    def open(self, stream: str) -> RecordedStatement:
        return RecordedStatement(stream, self.facts)


def statement_id(file_id: str, number: int, account: str) -> str:
    return derive_id("bst", HOUSE, f"{file_id}:{number}:{account}")


@dataclass(frozen=True, kw_only=True)
class RecordStatement(Command[None]):
    """A statement counts for as long as its file's import is not reversed."""

    statement_id: str
    facts: StatementFacts

    def streams(self) -> tuple[str]:
        return (self.statement_id,)

    def decide(self, decision: Decision) -> None:
        if decision.find(self.statement_id, RecordedStatement) is None:
            decision.open(self.statement_id, StatementReceived(facts=self.facts))


class Link(NamedTuple):
    """One day of a statement, as it stands in its account's chain."""

    statement_id: str
    file_id: str
    format: str
    label: str
    has_balances: bool
    apart: tuple[str, ...]
    day: Day
    claimed: int = 0
    """How many of its entries this statement was the first to have."""
    net: int = 0
    """What those come to, unless they are from before the cut-over."""
    status: str = "imported"
    """That of its file."""
    effective_at: Instant = 0


def _same_format(one: Link, other: Link) -> bool:
    return one.format.partition(".")[0] == other.format.partition(".")[0]


def _reached(start: int, steps: Collection[tuple[int, int]]) -> set[int]:
    """Return the balances that these steps lead to from `start`, which is one of them."""
    ends = defaultdict(list)
    for begin, end in steps:
        ends[begin].append(end)
    reached, more = set[int](), {start}
    while more:
        reached |= more
        more = {end for begin in more for end in ends[begin]} - reached
    return reached


def _shares_a_round_trip(new: Day, other: Day, marks: Collection[tuple[str, int]]) -> bool:
    """Two days chain by their balances, and still overlap in entries that add up to zero.

    A payout and its return are such entries. Only the bank's references show the overlap.
    """
    for mark, place in marks:
        if (mark, new.opening) == (other.last_mark, other.closing) and place < other.entries:
            return True
        to_the_end = new.entries - place
        if (mark, new.closing) == (other.first_mark, other.opening) and to_the_end <= other.entries:
            return True
    return False


def _sharing(new: Day, known: Sequence[Link], marks: Collection[tuple[str, int]]) -> set[str]:
    """Return the statements that the bank's references show to have one of `new`'s entries.

    References show nothing on a day when the bank is seen to give one to different entries.
    """
    found = {mark for mark, _ in marks}
    days = (new, *(each.day for each in known))
    edges = {mark for each in days for mark in (each.first_mark, each.last_mark) if mark}
    if len({mark.partition(":")[2] for mark in edges}) < len(edges):
        return set()
    return {x.statement_id for x in known if found & {x.day.first_mark, x.day.last_mark}}


def _is_beside(new: Link, other: Link, sharing: Sequence[Link]) -> bool:
    """Whether `other`, whose first and last entries `new` lacks, has none of its entries at all."""
    if not (_same_format(new, other) and other.day.first_mark and other.day.last_mark):
        return False
    could_enclose_it = other.day.entries >= new.day.entries + 2
    return not could_enclose_it or any(
        other.statement_id in each.apart or each.statement_id in other.apart for each in sharing
    )


def apart_from(new: Link, known: Sequence[Link], marks: Collection[tuple[str, int]]) -> set[str]:
    """Return the statements of its day that have none of `new`'s entries, however alike.

    `marks` are those of their first and last entries that `new` has too, each with its place in it.
    """
    known = [each for each in known if each.day.entries and each.has_balances]
    if not new.has_balances:
        return set()
    day = new.day
    if shared := _sharing(day, known, marks):
        # Balances can come back to any figure by chance, so the references decide.
        sharing = [each for each in known if each.statement_id in shared]
        others = (each for each in known if each.statement_id not in shared)
        inherited = {name for each in sharing if is_reordering(new, each) for name in each.apart}
        beside = {each.statement_id for each in others if _is_beside(new, each, sharing)}
        return (inherited - shared) | beside
    steps = {(each.day.opening, each.day.closing) for each in known}
    later = _reached(day.closing, steps)
    earlier = _reached(day.opening, {(end, begin) for begin, end in steps})

    def overlaps(other: Link) -> bool:
        theirs, is_comparable = other.day, _same_format(new, other)
        begins_alike = theirs.opening == day.opening and (
            theirs.first == day.first or not is_comparable
        )
        ends_alike = theirs.closing == day.closing and (
            theirs.last == day.last or not is_comparable
        )
        # The balance has come back since, and the bank calls this one another statement.
        happened_again = (
            is_comparable
            and other.label != new.label
            and theirs.closing in earlier
            and day.opening != day.closing
            and day.entries <= theirs.entries
        )
        if _shares_a_round_trip(day, theirs, marks):
            return True
        is_resent = other.label == new.label and is_reordering(new, other)
        return (begins_alike or ends_alike or is_resent) and not happened_again

    if overlapped := list(filter(overlaps, known)):
        return {name for each in overlapped if is_reordering(new, each) for name in each.apart}
    apart = {
        x.statement_id: x.day for x in known if x.day.closing in earlier or x.day.opening in later
    }
    rest = (each for each in known if each.statement_id not in apart)
    within = (x for x in rest if any(_is_within(x.day, each) for each in apart.values()))
    return {*apart, *(each.statement_id for each in within)}


def _is_within(part: Day, whole: Day) -> bool:
    """Whether `whole` is `part`, or repeats it at its beginning or its end."""
    begins = part.first == whole.first or part.first_mark == whole.first_mark != ""
    ends = part.last == whole.last or part.last_mark == whole.last_mark != ""
    meets = (begins and part.opening == whole.opening) or (ends and part.closing == whole.closing)
    return meets and part.entries <= whole.entries


def is_reordering(new: Link, other: Link) -> bool:
    """Whether two statements have the same amounts for a day, in whatever order."""
    ours, theirs = new.day, other.day
    is_anchored = new.has_balances and other.has_balances
    same_place = ours.opening == theirs.opening or not is_anchored
    return same_place and (ours.entries, ours.amounts) == (theirs.entries, theirs.amounts)


def contradicted(new: Link, overlapping: Iterable[Link], shared: int) -> Link | None:
    """Two statements that begin or end at one balance must agree for the length of the shorter.

    `shared` is how many of `new`'s entries are known already.
    """
    for other in overlapping:
        meets = new.day.opening == other.day.opening or new.day.closing == other.day.closing
        can_tell = new.has_balances and other.has_balances
        if not shared and any(each.opening == each.closing for each in (new.day, other.day)):
            # A statement that adds up to zero has the balance that its neighbors begin or end with.
            continue
        if can_tell and meets and shared < min(new.day.entries, other.claimed):
            return other
    return None


class DayBalance(NamedTuple):
    """What the bank held at the end of a day."""

    day: str
    effective_at: Instant
    """When that day's entries count in the books."""
    closing: int
    gap: int
    """What no imported entry explains of the change since the day before."""


class Chain(NamedTuple):
    """An account's balances, from its cut-over on."""

    first_day: str | None
    opening: int
    days: list[DayBalance]


def follow(links: Sequence[Link], cut_over: str | None = None, opening: int | None = None) -> Chain:
    """Walk through an account's statements. `links` are by day, and then in the order received.

    Without a cut-over the chain begins with its first statement.
    """
    links = [x for x in links if x.status != "reversed" and x.day.day >= (cut_over or "")]
    by_day = [list(own) for _, own in groupby(links, lambda each: each.day.day)]
    balance = opening = _first_balance(by_day) if opening is None else opening
    days = []
    for own in by_day:
        closing = balance = balance + sum(each.net for each in own)
        stated = [each.day for each in own if each.has_balances]
        if stated and all(each.closing != balance for each in stated):
            begun = {each.opening for each in stated if each.opening != each.closing}
            closing = max(reversed(stated), key=lambda each: each.closing not in begun).closing
        is_complete = all(each.status == "imported" for each in own)
        gap = closing - balance if is_complete else 0
        days.append(DayBalance(own[0].day.day, max(x.effective_at for x in own), closing, gap))
        balance = closing
    return Chain(cut_over or (days[0].day if days else None), opening, days)


def _first_balance(by_day: Sequence[Sequence[Link]]) -> int:
    before = 0
    for own in by_day:
        net = sum(each.net for each in own)
        if stated := [each.day for each in own if each.has_balances]:
            closings = {each.closing for each in stated}
            ended = {each.closing for each in stated if each.opening != each.closing}
            openings = (each.opening for each in stated)
            return min(openings, key=lambda x: (x in ended, x + net not in closings)) - before
        before += net
    return 0
