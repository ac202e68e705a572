"""Compares a standby's log with the home's, by a count and a hash for each book and hour."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from hashlib import sha256
from typing import NamedTuple

import orjson
import structlog
from prometheus_client import Gauge

from domain.core.values import HOUR, SECOND, Instant
from infra.clock import system_clock
from infra.event_store.feed import stream_feed
from infra.event_store.rows import Row
from infra.postgres.database import Database
from infra.regions.paired_shard import PairedShard
from infra.regions.peer import BULK_SECONDS
from infra.regions.shard_state import read_shard_state
from orchestration.ports import UnavailableError

log = structlog.get_logger()

PAGE_EVENTS = 50_000
# Each pass also rechecks this many old events, so that in time it covers the whole log.
_REVISITED_EVENTS = 20 * PAGE_EVENTS
_RETRY_SECONDS = 10.0

_DIFFERING = Gauge(
    "counterfoil_region_differing_hours", "Merchants' hours that differ from the home's", ["shard"]
)

# This is a few milliseconds of work.
_EVENTS_AT_ONCE = 500
_NEEDS_QUOTES = re.compile(r'^$|["\\(),\s]', re.ASCII)


class Difference(NamedTuple):
    book: str
    hour: str
    events_here: int
    events_there: int
    page: int


class Comparison(NamedTuple):
    """The result of the last pass, and where the next one starts."""

    at: Instant = 0
    until: int = 0
    revisit_from: int = 0
    differences: tuple[Difference, ...] = ()


async def digests(database: Database, after: int, until: int) -> list[tuple[str, int, int, str]]:
    hours: dict[tuple[str, int], list[bytes]] = defaultdict(list)
    until = min(until, after + PAGE_EVENTS)
    async with database.pooled(BULK_SECONDS) as connection:
        async for rows in stream_feed(connection, after, until, _EVENTS_AT_ONCE):
            for row in rows:
                hours[row.book, row.recorded_at // HOUR].append(_digest(row))
    return [(*hour, len(each), sha256(b"".join(each)).hexdigest()) for hour, each in hours.items()]


def _digest(row: Row) -> bytes:
    """It hashes the fields, since the stored hash would still match if only a body had changed.

    They are written as PostgreSQL writes a row, which is what an earlier release hashes.
    """
    fields = (
        f"({row.position},{row.sequence},{row.epoch},{row.recorded_at},{_quoted(row.stream)},"
        f"{row.version},{_quoted(row.topic)},{_quoted(row.actor)},"
        f"{'t' if row.ends_commit else 'f'},{_quoted(row.claim) if row.claim else ''})"
    )
    return sha256(fields.encode() + row.state + row.hash).digest()


def _quoted(text: str) -> str:
    if _NEEDS_QUOTES.search(text):
        return '"' + text.replace("\\", "\\\\").replace('"', '""') + '"'
    return text


async def last_comparison(database: Database) -> Comparison:
    ((stored,),) = await database.fetch_all("SELECT comparison FROM region")
    if stored is None:
        return Comparison()
    return Comparison(*stored[:3], differences=tuple(map(Difference._make, stored[3])))  # type: ignore[misc]


async def compare(
    shard: PairedShard, *, everything: bool, progress: Callable[[int, int], None] | None = None
) -> Comparison:
    last, own = await last_comparison(shard.database), await read_shard_state(shard.database)
    until = min(own.position, (await shard.peer.state()).of_shard(shard.number).position)
    first = 0 if everything else last.revisit_from
    revisited = until if everything else min(until, first + _REVISITED_EVENTS)
    pages = {
        *range(first, revisited, PAGE_EVENTS),
        *range(last.until - last.until % PAGE_EVENTS, until, PAGE_EVENTS),
        *(difference.page for difference in last.differences),
    }
    differences = []
    for done, page in enumerate(sorted(pages), 1):
        differences += await _compare_page(shard, page, until)
        if progress:
            progress(done, len(pages))
    found = Comparison(system_clock(), until, revisited % max(until, 1), tuple(differences))
    async with shard.database.pooled() as connection:
        stored = orjson.dumps(found, default=tuple).decode()
        await connection.execute("UPDATE region SET comparison = %s", [stored])
    return found


async def _compare_page(shard: PairedShard, page: int, until: int) -> list[Difference]:
    both = await asyncio.gather(
        digests(shard.database, page, until),
        shard.peer.call("digests", BULK_SECONDS, shard=shard.number, after=page, until=until),
    )
    here, there = ({(book, hour): tuple(rest) for book, hour, *rest in each} for each in both)
    return [
        Difference(
            book,
            datetime.fromtimestamp(hour * HOUR // SECOND, UTC).strftime("%Y-%m-%dT%H:00:00Z"),
            here.get((book, hour), (0,))[0],
            there.get((book, hour), (0,))[0],
            page,
        )
        for book, hour in sorted(here.keys() | there.keys())
        if here.get((book, hour)) != there.get((book, hour))
    ]


async def keep_comparing(shard: PairedShard) -> None:
    every = shard.settings.compare_every_seconds
    last = await last_comparison(shard.database)
    try:
        while True:
            _DIFFERING.labels(shard.number).set(len(last.differences))
            due_in = every - (system_clock() - last.at) / SECOND
            await asyncio.sleep(max(due_in, min(every, _RETRY_SECONDS)))
            try:
                last = await compare(shard, everything=False)
            except UnavailableError:
                continue
            for each in last.differences:
                log.error("standby_differs", book=each.book, hour=each.hour)
    finally:
        # The next lease holder reports this metric from now on.
        _DIFFERING.labels(shard.number).set(0)
