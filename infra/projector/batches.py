"""Splits the feed into complete commits, and folds them into batches for the read models."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from psycopg import AsyncConnection

from domain.core.events import Aggregate, Event, State, fold
from infra.event_store.feed import read_rows, read_streams
from infra.event_store.mapper import decode
from infra.event_store.rows import Row, Written
from infra.projector.chains import DamagedLogError, Problem
from projections.model import Kind, Logged

_UNFINISHED_COMMIT_ROWS = 500
# This is about two milliseconds of work, after which other tasks get to run.
_EVENTS_BETWEEN_YIELDS = 128
# The history of a balance or a reserve is unbounded, so their read models keep running totals.
_NOT_FOLDED = ("bal_", "rsv_")

# This runs for every event, and is faster than the named tuple's own constructor.
_logged: Callable[[Any], Logged[Any]] = partial(tuple.__new__, Logged)


async def complete_commits(
    connection: AsyncConnection, after: int, until: int, most: int
) -> list[Row]:
    """About `most` events, or none if no commit ends by `until`.

    A reader must never see half of a command, such as a capture without its entry.
    """
    rows: list[Row] = []
    unfinished: set[str] = set()
    while (start := after + len(rows)) < until:
        count = min(until - start, _UNFINISHED_COMMIT_ROWS if rows else most)
        more = await read_rows(connection, start, count)
        if len(more) != count or more[-1].position != start + count:
            detail = f"The feed has a gap between positions {start + 1} and {start + count}."
            raise DamagedLogError(Problem("broken_feed", detail))
        complete = 0
        for row in more:
            if row.ends_commit:
                unfinished.discard(row.book)
                if not unfinished:
                    complete = row.position - after
            else:
                unfinished.add(row.book)
        rows += more
        if complete:
            return rows[:complete]
    return []


class FoldedBatch:
    """Consecutive complete commits: their decoded events, and the aggregates' states after them."""

    def __init__(self, cache: "AggregateCache", end: int) -> None:
        self.cache = cache
        self.end = end
        self.events: dict[type[Event], list[Logged[Any]]] = defaultdict(list)
        self.states: dict[str, Any] = {}
        self.changed: dict[type, dict[str, Any]] = defaultdict(dict)

    def grouped(self) -> "FoldedBatch":
        for stream, latest in self.states.items():
            self.changed[type(latest)][stream] = latest
        return self


class AggregateCache:
    """Recently folded aggregates, each with the position from which its state is valid."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._young: dict[str, tuple[int, Aggregate]] = {}
        self._old: dict[str, tuple[int, Aggregate]] = {}

    async def absorb(
        self,
        connection: AsyncConnection,
        rows: list[Row],
        read: Callable[[Row], Event] | None = None,
    ) -> FoldedBatch:
        self._make_room()
        young, old = self._young, self._old
        earlier = {row.stream for row in rows} - {row.stream for row in rows if row.version == 1}
        earlier = {s for s in earlier if s not in young and not s.startswith(_NOT_FOLDED)}
        young.update((stream, old[stream]) for stream in earlier if stream in old)
        young |= await _load_aggregates(connection, earlier.difference(old), rows[0].position - 1)

        folded_batch = FoldedBatch(self, rows[-1].position)
        events, states = folded_batch.events, folded_batch.states
        for start in range(0, len(rows), _EVENTS_BETWEEN_YIELDS):
            for row in rows[start : start + _EVENTS_BETWEEN_YIELDS]:
                position, book, sequence, _, at, stream, version, topic, actor, _, _, state, _ = row
                event = read(row) if read else decode(topic, state)
                events[type(event)].append(
                    _logged((position, book, sequence, at, stream, actor, event, version))
                )
                if not stream.startswith(_NOT_FOLDED):
                    known = young.get(stream)
                    fact: Any = (stream, version, event)
                    folded = fold(known[1] if known else None, fact)
                    young[stream] = (position, folded)
                    states[stream] = folded.state
            await asyncio.sleep(0)
        return folded_batch.grouped()

    def adopt(self, batches: list[Written]) -> FoldedBatch:
        """Like `absorb`, for batches that the writer in this process has already folded."""
        self._make_room()
        folded_batch = FoldedBatch(self, batches[-1].rows[-1].position)
        for rows, events, aggregates in batches:
            for row, event in zip(rows, events, strict=True):
                position, book, sequence, _, at, stream, version, _, actor, _, _, _, _ = row
                folded_batch.events[type(event)].append(
                    _logged((position, book, sequence, at, stream, actor, event, version))
                )
            for stream, folded in aggregates.items():
                if not stream.startswith(_NOT_FOLDED):
                    self._young[stream] = (position, folded)
                    folded_batch.states[stream] = folded.state
        return folded_batch.grouped()

    def _make_room(self) -> None:
        if 2 * len(self._young) > self._size:
            self._old, self._young = self._young, {}

    async def states(
        self, connection: AsyncConnection, streams: Collection[str], position: int
    ) -> dict[str, Any]:
        """The states at `position`, even if later events have been absorbed since."""
        found = {}
        for stream in streams:
            known = self._young.get(stream) or self._old.get(stream)
            if known and known[0] <= position:
                found[stream] = known
        found |= await _load_aggregates(
            connection, [s for s in streams if s not in found], position
        )
        return {stream: aggregate.state for stream, (_, aggregate) in found.items()}


async def _load_aggregates(
    connection: AsyncConnection, streams: Collection[str], until: int
) -> dict[str, tuple[int, Aggregate]]:
    loaded: dict[str, tuple[int, Aggregate]] = {}
    for row in await read_streams(connection, streams, until) if streams else ():
        known = loaded.get(row.stream)
        fact: Any = (row.stream, row.version, decode(row.topic, row.state))
        loaded[row.stream] = (row.position, fold(known[1] if known else None, fact))
    return loaded


class FeedBatch(NamedTuple):
    """The view of a `FoldedBatch` that a read model gets, with the connection to write to."""

    connection: AsyncConnection
    folded_batch: FoldedBatch

    def events(self, *kinds: type[Kind]) -> list[Logged[Kind]]:
        found = [each for kind, each in self.folded_batch.events.items() if _descends(kind, kinds)]
        if len(found) == 1:
            return found[0]
        return sorted((logged for each in found for logged in each), key=itemgetter(0))

    def only(self, kind: type[Event]) -> set[str]:
        events = self.folded_batch.events
        streams = {logged.stream for logged in events.get(kind, ())}
        for other in events.keys() - {kind} if streams else ():
            streams.difference_update([logged.stream for logged in events[other]])
        return streams

    def changed(self, kind: type[State]) -> Mapping[str, State]:
        return self.folded_batch.changed[kind]

    async def states(self, streams: Collection[str]) -> Mapping[str, Any]:
        folded_batch = self.folded_batch
        known = folded_batch.states
        if missing := [stream for stream in streams if stream not in known]:
            known |= await folded_batch.cache.states(self.connection, missing, folded_batch.end)
        return {stream: known[stream] for stream in streams}


@cache
def _descends(kind: type, ancestors: tuple[type, ...]) -> bool:
    return any(ancestor in kind.__mro__ for ancestor in ancestors)
