"""Pairs each amount that left a book through `in_transit` with its arrival in another.

The events of a transfer or a split payment say what each book must have posted, and what is still
under way. They are read here without the aggregates, so that a fault in those cannot hide itself.
"""

import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, get_args

from domain.core.events import Event
from domain.core.ids import book_of
from domain.core.values import Instant
from domain.ledger.chart import IN_TRANSIT
from domain.ledger.entries import EntryKind
from domain.ledger.journal import EntryPosted
from domain.payments.share_events import SharesDelivered, SharesMoved
from domain.transfers.splits import transit_id
from domain.transfers.transfer import TRANSFER, TransferDelivered, TransferRequested
from infra.event_store.feed import read_streams, select_rows
from infra.event_store.mapper import UnknownEventError, decode
from infra.event_store.packing import claim_key
from infra.event_store.rows import Row
from infra.postgres.database import Database
from infra.projector.chains import Problem

_MOST = 100
_HISTORY = [e.topic for e in (TransferRequested, TransferDelivered, SharesMoved, SharesDelivered)]
_KINDS = {
    prefix: [kind for kind in get_args(EntryKind) if kind.startswith(word)]
    for prefix, word in ((TRANSFER, "transfer_"), ("pay", "share"))
}

# An entry's claim is its kind and its source, so the log's own index finds it. Each key sorts
# before itself with the highest digest appended.
_ENTRIES = r"""
SELECT * FROM event_log WHERE position = ANY(ARRAY(
    SELECT position FROM unnest(%s::bytea[]) AS wanted, LATERAL (
        SELECT position FROM event_keys
        WHERE claim_key BETWEEN wanted AND wanted || '\xffffffffffffffffffffff'::bytea OFFSET 0
    ) AS found
))
"""


class Record(NamedTuple):
    """An event of a transfer or a split payment, or an entry that it caused in any book."""

    book: str
    sequence: int
    event: Event


class _Half(NamedTuple):
    """One book's side of a movement. Both sides have the same date."""

    movement: str
    book: str
    effective_at: Instant


def source_of(event: Event | None) -> str | None:
    """The transfer or payment for which an entry posts to `in_transit`, if it does."""
    if type(event) is EntryPosted and any(each.account == IN_TRANSIT for each in event.postings):
        return re.split("[/:]", event.source)[0]
    return None


def _halves_of_transfer(source: str, events: Sequence[Event]) -> Iterator[tuple[_Half, set[int]]]:
    for event in events:
        if type(event) is TransferRequested and (terms := event.terms).is_between_merchants:
            yield _Half(source, terms.sender, event.at), {-terms.amount}
            has_arrived = type(events[-1]) is TransferDelivered
            yield _Half(source, terms.recipient, event.at), _either(terms.amount, has_arrived)


def _halves_of_payment(source: str, events: Sequence[Event]) -> Iterator[tuple[_Half, set[int]]]:
    noted: dict[str, int] = {}
    refused: dict[str, tuple[int, ...]] = {}
    for event in events:
        if type(event) is SharesDelivered:
            noted |= event.steps
            refused |= event.refused or {}
    steps: Counter[str] = Counter()
    for number, moved in enumerate((e for e in events if type(e) is SharesMoved), 1):
        movement, own = transit_id(source, number), 0
        for seller, amount in moved.amounts.items():
            steps[seller] += 1
            if steps[seller] not in refused.get(seller, ()):
                has_arrived = steps[seller] <= noted.get(seller, 0)
                yield _Half(movement, seller, moved.at), _either(amount, has_arrived)
                # A seller's part of a refund leaves the seller's book first.
                own -= amount if has_arrived or moved.kind != "collect" else 0
        yield _Half(movement, book_of(source), moved.at), {own}


def _either(amount: int, has_arrived: bool) -> set[int]:
    return {amount} if has_arrived else {0, amount}


def problem_of(source: str, records: Iterable[Record]) -> Problem | None:
    """The first book whose `in_transit` for this transfer or payment is not what it must be."""
    events, booked, last, currencies = [], Counter[_Half](), {}, set()
    for book, sequence, event in records:
        if type(event) is not EntryPosted:
            events.append(event)
            continue
        half = _Half(event.source.partition(":")[0], book, event.effective_at)
        for account, currency, amount in event.postings:
            if account == IN_TRANSIT:
                booked[half] += amount
                last[half] = sequence
                currencies.add(currency)
    if len(currencies) > 1:
        return Problem("in_transit_differs", f"{source} changed its currency.", book_of(source))
    expected = dict([*_halves_of_transfer(source, events), *_halves_of_payment(source, events)])
    for half in (*booked, *expected):
        allowed, (movement, book, _) = expected.get(half, {0}), half
        if booked[half] in allowed:
            continue
        if all(each.movement != movement for each in expected):
            kind, what = "departure_missing", f"{book} has booked {movement}, which never departed"
        elif not booked[half]:
            kind, what = "arrival_missing", f"{movement} counts as booked in {book}, but is not"
        else:
            kind, what = "in_transit_differs", f"{book} has another amount or date for {movement}"
        return Problem(kind, f"{what}.", book, last.get(half))
    return None


async def is_home(databases: Sequence[Database]) -> bool:
    """A standby's shards lag by different amounts, so they cannot be compared with each other."""
    roles = [role for db in databases for role in await db.fetch_column("SELECT role FROM shard")]
    return len(roles) == 1 or set(roles) <= {"alone", "home"}


class LiveTransit:
    """Checks entries against the live logs of all shards. It reports each problem once."""

    def __init__(self, databases: Sequence[Database]) -> None:
        self._databases = databases
        self._reported: set[str] = set()

    async def check(self, entries: Iterable[Event]) -> list[Problem]:
        sources = sorted(set(filter(None, map(source_of, entries))) - self._reported)
        if not sources or len(self._reported) >= _MOST or not await is_home(self._databases):
            return []
        histories, booked = await self._histories(sources), await self._entries(sources)
        found = {
            source: problem
            for source in sources
            if (problem := problem_of(source, histories[source] + booked[source]))
        }
        if found:
            # One that moved on between the two readings is checked again for its newer entries.
            again = await self._histories(found)
            found = {
                source: found[source] for source in found if again[source] == histories[source]
            }
        self._reported.update(found)
        return list(found.values())

    async def _histories(self, sources: Collection[str]) -> Mapping[str, list[Record]]:
        rows = [row for each in self._databases for row in await each.query(read_streams, sources)]
        return _records((row.stream, row) for row in rows if row.topic in _HISTORY)

    async def _entries(self, sources: Collection[str]) -> Mapping[str, list[Record]]:
        keys = [claim_key(f"{kind}:{x}") for x in sources for kind in _KINDS.get(x[:3], ())]
        return _records(
            [
                (re.split("[/:]", row.claim.partition(":")[2])[0], row)
                for each in self._databases
                for row in await each.query(select_rows, _ENTRIES, [keys])
                if row.claim
            ]
        )


def _records(rows: Iterable[tuple[str, Row]]) -> Mapping[str, list[Record]]:
    found = defaultdict(list)
    for source, row in rows:
        # An unreadable event is reported by the hash chain check instead.
        with suppress(ValueError, UnknownEventError):
            found[source].append(Record(row.book, row.sequence, decode(row.topic, row.state)))
    return found


class ExportedTransit:
    """Checks an export. It sorts the events in a temporary file, since they may not fit in memory.

    `paired_to` is the header's field. A transfer or payment with a later event is not judged.
    """

    def __init__(self, paired_to: Mapping[str, int]) -> None:
        self._paired_to = paired_to
        self._sorter = sqlite3.connect("")
        self._sorter.execute("CREATE TABLE records (source, book, sequence, topic, state)")

    def see(self, row: Row, event: Event) -> None:
        if source := row.stream if row.topic in _HISTORY else source_of(event):
            values = source, row.book, row.sequence, row.topic, row.state
            self._sorter.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", values)

    def problems(self) -> list[Problem]:
        found: list[Problem] = []
        rows = self._sorter.execute("SELECT * FROM records ORDER BY source, book, sequence")
        for source, own in groupby(rows, itemgetter(0)):
            records = [Record(book, sequence, decode(*event)) for _, book, sequence, *event in own]
            if all(at <= self._paired_to.get(book, at) for book, at, _ in records):
                found += filter(None, [problem_of(source, records)])
        return found[:_MOST]

    def close(self) -> None:
        self._sorter.close()
