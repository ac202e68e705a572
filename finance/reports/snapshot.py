"""A consistent view of the ledger over all shards, for a report or a period close."""

import heapq
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import date
from typing import Any

from psycopg import AsyncConnection

from domain.core.ids import HOUSE, is_id, is_merchant_id, new_merchant_id, shard_number
from domain.core.refusals import not_found
from domain.core.values import Instant, rfc3339
from domain.ledger.entries import Posting
from domain.manual_entries.entry import MANUAL_ENTRY
from domain.merchants.merchant import Merchant
from finance.reports.calendar import Calendar, Span
from infra.projector.reads import ShardStorage
from infra.projector.rebuild import frozen_read_models
from infra.projector.replay import Progress
from infra.security.sealed_text import TextSealer
from infra.settings import Settings
from projections import journal, ledger, manual_entries, merchants, periods
from projections.journal import Totals
from projections.paging import PageRequest

Rows = AsyncIterator[dict[str, Any]]

_ENTRIES_PER_TICK = 1_000


class LedgerSnapshot:
    """A fixed view of the ledger, with every write that was acknowledged before it opened.

    Each shard has its own database snapshot, which is enough because each book balances alone. The
    house book's is taken first, so that the others have every entry that its closes counted.
    """

    def __init__(
        self,
        stack: AsyncExitStack,
        shards: Sequence[ShardStorage],
        house: AsyncConnection,
        calendar: Calendar,
        settings: Settings,
        now: Instant,
        progress: Progress | None,
        texts: TextSealer,
    ) -> None:
        self.texts = texts
        self._stack = stack
        self._shards = shards
        self._progress = progress
        self._connections: dict[str | None, list[AsyncConnection]] = {}
        self.house = house
        self.calendar = calendar
        self.settings = settings
        self.now = now

    async def connections(self, book: str | None = None) -> list[AsyncConnection]:
        """Return a connection to one book's shard, or to every shard."""
        if book not in self._connections:
            numbers = range(len(self._shards)) if book is None else [shard_number(book)]
            self._connections[book] = [await self._connect(number, book) for number in numbers]
        return self._connections[book]

    async def _connect(self, number: int, book: str | None) -> AsyncConnection:
        if not 0 < number < len(self._shards):
            return self.house
        connection = await _begin_snapshot(self._stack, self._shards[number])
        first, last = (book or new_merchant_id(number, digit * 10) for digit in "0f")
        await periods.copy_closes(self.house, connection, first, last)
        return connection

    async def rows(self, query: Callable[[AsyncConnection], Rows], book: str | None = None) -> Rows:
        """Run the query on each shard in turn."""
        for connection in await self.connections(book):
            async for row in query(connection):
                yield row

    async def merchant(self, book: str) -> Merchant:
        for connection in await self.connections(book) if is_merchant_id(book) else ():
            if merchant := await merchants.merchant(connection, book):
                return await self.texts.with_name(merchant)
        raise not_found("merchant")

    async def totals(self, until: Instant, book: str | None = None) -> Totals:
        """Total the postings that were booked before `until`."""
        sums: Counter[tuple[str, str]] = Counter()
        for connection in await self.connections(book):
            sums.update(await journal.totals(connection, until, book))
        return {held: amount for held, amount in sorted(sums.items()) if amount}

    async def account_totals(self) -> Counter[tuple[str, str]]:
        """Total every account that has ever been posted to."""
        sums: Counter[tuple[str, str]] = Counter()
        for connection in await self.connections():
            sums.update(await ledger.account_totals(connection))
        return sums

    async def entries(self, span: Span, book: str | None = None) -> Rows:
        """Yield the entries in booking order, each with its `day`."""
        since, until = self.calendar.bounds(span)
        heads = []
        for connection in await self.connections(book):
            sealed = journal.entries(connection, since, until, book)
            entries = self.texts.reveal_each(sealed, "reference", "merchant_name")
            if entry := await anext(entries, None):
                heads.append((entry["booked_at"], entry["book"], entry, entries))
        heapq.heapify(heads)
        done, total = 0, sum(entry["out_of"] for _, _, entry, _ in heads)
        while heads:
            booked_at, _, entry, entries = heapq.heappop(heads)
            entry["day"] = self.calendar.day_of(booked_at)
            if entry["book"] == HOUSE and is_id(entry["source"], MANUAL_ENTRY):
                entry["reference"] = await self._description(entry["source"])
            yield entry
            if entry := await anext(entries, None):
                heapq.heappush(heads, (entry["booked_at"], entry["book"], entry, entries))
            if self._progress and (done := done + 1) % _ENTRIES_PER_TICK == 0:
                self._progress(done, total)

    async def _description(self, entry_id: str) -> str | None:
        (row,) = (await manual_entries.entries(self.house, PageRequest(1), only=entry_id)).rows
        description: str | None = await self.texts.reveal(row["document"]["description"])
        return description

    async def daily_sums(
        self, span: Span, book: str | None = None, kinds: Collection[str] | None = None
    ) -> AsyncIterator[tuple[date, str, Posting]]:
        """Yield sums of postings, with their day and their entries' kind, in no order."""
        since, until = self.calendar.bounds(span)
        async for row in self.rows(
            lambda shard: journal.sums(shard, since, until, book, kinds), book
        ):
            posting = Posting(row["account"], row["currency"], int(row["amount"]))
            yield self.calendar.day_of(row["quarter"]), row["kind"], posting

    def as_of(self, until: Instant) -> dict[str, Any]:
        at = None if until == journal.END_OF_TIME else rfc3339(until - 1)
        return {"at": at, "closed": until <= self.calendar.open_from}

    def covering(self, span: Span) -> dict[str, Any]:
        first, last = (day and day.isoformat() for day in span)
        return {"from": first, "to": last, "time_zone": self.settings.finance.time_zone}


async def _begin_snapshot(stack: AsyncExitStack, shard: ShardStorage) -> AsyncConnection:
    await shard.reads.catch_up()
    connection = await stack.enter_async_context(shard.database.own_connection())
    await stack.enter_async_context(frozen_read_models(connection))
    return connection


@asynccontextmanager
async def open_snapshot(
    shards: Sequence[ShardStorage],
    settings: Settings,
    now: Instant,
    progress: Progress | None,
    texts: TextSealer,
) -> AsyncIterator[LedgerSnapshot]:
    async with AsyncExitStack() as stack:
        house = await _begin_snapshot(stack, shards[0])
        calendar = Calendar(await periods.closes(house), settings.finance.time_zone)
        yield LedgerSnapshot(stack, shards, house, calendar, settings, now, progress, texts)
