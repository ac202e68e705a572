"""Finding which of the cash book's items a statement's entry is.

A reference decides where there is one. Otherwise the amount, the sender and a window of days must
fit one item only, and that item one entry only. Where two could fit, a person chooses.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from hashlib import sha256
from typing import NamedTuple

from domain.bank.cash_book import TRANSFER, Match, payout_match
from domain.bank.entries import MAX_MATCHES, Facts
from domain.core.values import Instant
from domain.ledger import chart
from domain.ledger.chart import Account
from domain.payouts.payout import Payout

BATCH = "batch:"
"""Begins the id of a payout batch that is offered as one item."""

# A bank can be ahead of a provider's report, by a time zone or by a weekend.
_DAYS_EARLY = 3
# Shorter than this, the beginning of an id says too little.
_TELLING_LENGTH = 8


class Item(NamedTuple):
    """A movement that the cash book has, and that no statement has shown."""

    id: str
    account: Account
    currency: str
    amount: int
    since: Instant
    day: str
    provider: str | None = None
    reference: str | None = None
    due_on: str | None = None
    """When the provider expects it at the bank."""
    is_earlier: bool = False
    """The opening balance is taken to include it."""

    @property
    def match(self) -> Match:
        return Match(self.id, self.amount, self.account)


def hashed_reference(reference: str) -> str:
    """A reference that is pieced together across spaces may have caught a part of a name."""
    return "#" + sha256(reference.upper().encode()).hexdigest()[:16]


def days_between(first: str, last: str) -> int:
    return (date.fromisoformat(last) - date.fromisoformat(first)).days


def names(facts: Facts, item: Item) -> bool:
    if not (facts.references and item.reference):
        return False
    return not {item.reference.upper(), hashed_reference(item.reference)}.isdisjoint(
        facts.references
    )


def _agreement(facts: Facts, item: Item) -> int | None:
    """How many characters of the item's reference the entry has. None if it has another."""
    if not (facts.references and item.reference):
        return 0
    whole = item.reference.upper()
    parts = [x for x in facts.references if whole.startswith(x) or x.startswith(whole)]
    return max((min(len(each), len(whole)) for each in parts), default=None)


def amounts_for(facts: Facts) -> set[int]:
    """What the cash book may have for an entry: its amount, or that before the bank's charges."""
    return {facts.amount, facts.amount + (facts.charges or 0)}


def could_be(facts: Facts, item: Item, window: int) -> bool:
    if item.currency != facts.currency or item.amount not in amounts_for(facts):
        return False
    if facts.payouts or facts.blocks:
        return False
    if names(facts, item):
        return True
    late = days_between(max(item.day, item.due_on or ""), facts.day)
    if item.provider:
        agreed = _agreement(facts, item)
        is_named = item.provider in (facts.senders or ()) or (agreed or 0) >= _TELLING_LENGTH
        is_in_time = days_between(item.day, facts.day) >= -_DAYS_EARLY and late <= window
        return agreed is not None and is_named and is_in_time
    is_here = item.account in (chart.bank(facts.account), chart.BANK)
    if item.id.startswith(BATCH):
        is_something_else = facts.senders or facts.book_to or facts.is_identified
        return is_here and not is_something_else and -_DAYS_EARLY <= late <= window
    return is_here and not item.is_earlier and abs(late) <= window


class Pairing(NamedTuple):
    matches: dict[str, tuple[Item, ...]]
    """By entry."""
    ambiguous: set[str]


class OpenItems:
    """The items that entries can still be matched to."""

    def __init__(self, items: Iterable[Item], window: int) -> None:
        self._window = window
        self._by_amount: dict[int, list[Item]] = defaultdict(list)
        self._by_reference: dict[str, list[Item]] = defaultdict(list)
        self._taken: set[Item] = set()
        for item in items:
            self.add(item)

    @property
    def amounts(self) -> list[int]:
        return list(self._by_amount)

    def add(self, item: Item) -> None:
        self._by_amount[item.amount].append(item)
        if item.reference:
            self._by_reference[item.reference.upper()].append(item)
            self._by_reference[hashed_reference(item.reference)].append(item)

    def concern(self, facts: Facts) -> bool:
        return bool(self._named(facts) or self._fitting(facts))

    def pair(self, entries: Mapping[str, Facts]) -> Pairing:
        """Match what is certain. An item that is matched is not offered again."""
        matches: dict[str, tuple[Item, ...]] = {}
        for key, facts in entries.items():
            named = self._named(facts)
            if named and sum(each.amount for each in named) in amounts_for(facts):
                matches[key] = self._take(named)
        fitting = {key: self._fitting(x) for key, x in entries.items() if key not in matches}
        wanted = Counter(item for items in fitting.values() for item in items)
        for key, items in fitting.items():
            if items and all(each.id.startswith(TRANSFER) for each in items):
                # Equal transfers between the same accounts are alike in every way.
                if free := [each for each in items if each not in self._taken]:
                    matches[key] = self._take([min(free, key=lambda each: each.since)])
            elif len(items) == 1 and wanted[items[0]] == 1:
                matches[key] = self._take(items)
        left = (key for key, items in fitting.items() if not self._taken.issuperset(items))
        return Pairing(matches, {key for key in left if key not in matches})

    def _take(self, items: Sequence[Item]) -> tuple[Item, ...]:
        self._taken.update(items)
        return tuple(items)

    def _named(self, facts: Facts) -> list[Item]:
        found = (x for each in facts.references or () for x in self._by_reference.get(each, ()))
        return [
            each
            for each in dict.fromkeys(found)
            if each.currency == facts.currency
            and each.amount * facts.amount > 0
            and each not in self._taken
        ]

    def _fitting(self, facts: Facts) -> list[Item]:
        alike = (
            x for amount in sorted(amounts_for(facts)) for x in self._by_amount.get(amount, ())
        )
        return [x for x in alike if x not in self._taken and could_be(facts, x, self._window)]


def without_failed(items: Iterable[Item]) -> list[Item]:
    """Leave out each provider payout that was taken back before any statement showed either."""
    kept: dict[Item, None] = {}
    waiting: dict[tuple[str, str, int], list[Item]] = defaultdict(list)
    for item in items:
        if item.provider:
            opposite = waiting[item.provider, item.currency, -item.amount]
            alike = (x for x in opposite if len({x.reference, item.reference} - {None}) < 2)
            if other := next(alike, None):
                opposite.remove(other)
                del kept[other]
                continue
            waiting[item.provider, item.currency, item.amount].append(item)
        kept[item] = None
    return list(kept)


def _awaits_its_debit(payout: Payout) -> bool:
    """A return that overtakes its debit marks the payout as paid too, under its own source."""
    if payout.stage != "returned":
        return payout.stage == "batched"
    paid, returned = (each.source for each in payout.marks)
    return bool(paid and returned and paid.startswith(returned))


def payouts_matched(
    facts: Facts, named: Mapping[str, Payout], block: Sequence[Payout] = ()
) -> tuple[Match, ...]:
    """Return the payouts that an entry pays or returns. `named` are by their references.

    A block counts only as a whole, less what the bank rejected. Of a list that does not add up,
    each payout counts for which the bank gives the right amount.
    """
    sign = 1 if facts.amount > 0 else -1

    def fits(payout: Payout) -> bool:
        return payout.stage != "failed" and payout.currency == facts.currency

    listed = {
        payout_match(payout.id, sign * payout.amount, each.code): each.amount
        for each in facts.payouts or ()
        if (payout := named.get(each.reference)) and fits(payout)
    }
    if listed and sum(each.amount for each in listed) in amounts_for(facts):
        return tuple(listed)
    # A single payout's debit names its block too, and must not pay another payout of that block.
    own = {named[x.reference].id for x in facts.payouts or () if x.reference in named}
    due = [each for each in block if sign < 0 and fits(each)]
    for whole in (due, list(filter(_awaits_its_debit, due))):
        adds_up = -sum(each.amount for each in whole) in amounts_for(facts)
        if adds_up and 0 < len(whole) <= MAX_MATCHES and own <= {each.id for each in whole}:
            return tuple([payout_match(each.id, -each.amount) for each in whole])
    agreed = tuple([match for match, stated in listed.items() if stated == match.amount])
    return agreed if abs(sum(each.amount for each in agreed)) <= abs(facts.amount) else ()
