"""Follows the feed in batches, committing the read models' rows and their position together."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Mapping
from operator import itemgetter
from typing import Any

from psycopg import AsyncConnection

from domain.events import Aggregate, BrokenInvariantError, Event, Fact, State, fold
from infra.log.feed import read_feed, read_streams
from infra.log.mapper import decode
from infra.log.rows import Row
from projections.catalog import MODELS, VERSION
from projections.model import Kind, Logged

BATCH_EVENTS = 3_000
_REMEMBERED = 30_000
_UNFINISHED_COMMIT_ROWS = 500


class CheckpointMovedError(Exception):
    """Somebody else projected these events first, or swapped the tables."""


class _Batch:
    def __init__(
        self, connection: AsyncConnection, memory: OrderedDict[str, Aggregate], start: int
    ) -> None:
        self.connection = connection
        self._memory = memory
        self._start = start
        self._events: dict[type[Event], list[Logged[Any]]] = defaultdict(list)
        self._changed: dict[type, dict[str, Any]] = defaultdict(dict)

    async def absorb(self, rows: list[Row]) -> None:
        memory = self._memory
        new = {row.stream for row in rows if row.version == 1}
        await self._recall({row.stream for row in rows if _is_folded(row.stream)} - new)
        for position, book, sequence, _, at, stream, version, topic, actor, _, _, state, _ in rows:
            event = decode(topic, state)
            logged = Logged(position, book, sequence, at, stream, actor, event)
            self._events[type(event)].append(logged)
            if _is_folded(stream):
                folded = fold(memory.pop(stream, None), Fact(stream, version, event))
                memory[stream] = folded
                self._changed[type(folded.state)][stream] = folded.state

    def events(self, *kinds: type[Kind]) -> list[Logged[Kind]]:
        found = [each for kind, each in self._events.items() if _descends(kind, kinds)]
        if len(found) == 1:
            return found[0]
        return sorted((logged for each in found for logged in each), key=itemgetter(0))

    def changed(self, kind: type[State]) -> Mapping[str, State]:
        return self._changed[kind]

    async def states(self, streams: Collection[str]) -> Mapping[str, Any]:
        await self._recall(streams)
        return {stream: self._memory[stream].state for stream in streams}

    async def _recall(self, streams: Iterable[str]) -> None:
        memory = self._memory
        if missing := [stream for stream in streams if stream not in memory]:
            for row in await read_streams(self.connection, missing, self._start):
                fact = Fact(row.stream, row.version, decode(row.topic, row.state))
                memory[row.stream] = fold(memory.get(row.stream), fact)


def _is_folded(stream: str) -> bool:
    # A balance's history is unbounded; its read model keeps running totals instead.
    return not stream.startswith("bal_")


def _descends(kind: type, ancestors: tuple[type, ...]) -> bool:
    return any(ancestor in kind.__mro__ for ancestor in ancestors)


async def create_tables(connection: AsyncConnection) -> None:
    """In the first schema of the connection's search path."""
    await connection.execute(
        "CREATE TABLE checkpoint (version text PRIMARY KEY, position bigint NOT NULL)"
        " WITH (fillfactor = 10)"
    )
    await connection.execute("INSERT INTO checkpoint VALUES (%s, 0)", [VERSION])
    for model in MODELS:
        await connection.execute(model.schema)


class Projector:
    """Fills the tables on one connection's search path. After any error, make a new one."""

    def __init__(self, connection: AsyncConnection, position: int) -> None:
        self._connection = connection
        self.position = position
        self._memory: OrderedDict[str, Aggregate] = OrderedDict()

    async def step(self, until: int, most: int = BATCH_EVENTS) -> None:
        """Project one batch of the events up to `until`."""
        connection = self._connection
        rows = await self._whole_commits(until, most)
        batch = _Batch(connection, self._memory, self.position)
        await batch.absorb(rows)
        async with connection.transaction():
            # Losing the last batches in a crash loses nothing: they are projected again.
            cursor = await connection.execute(
                "UPDATE checkpoint SET position = %s WHERE version = %s AND position = %s"
                " RETURNING set_config('synchronous_commit', 'off', true)",
                [rows[-1].position, VERSION, self.position],
            )
            if not cursor.rowcount:
                raise CheckpointMovedError
            for model in MODELS:
                await model.project(batch)
        self.position = rows[-1].position
        while len(self._memory) > _REMEMBERED:
            self._memory.popitem(last=False)
        await asyncio.sleep(0)

    async def _whole_commits(self, until: int, most: int) -> list[Row]:
        """A reader must never see half of a command, such as a capture without its entry."""
        rows: list[Row] = []
        unfinished: set[str] = set()
        while (start := self.position + len(rows)) < until:
            end = min(until, start + (_UNFINISHED_COMMIT_ROWS if rows else most))
            more = await read_feed(self._connection, start, end)
            if len(more) != end - start:
                raise BrokenInvariantError(f"the feed has a gap between {start} and {end}")
            whole = 0
            for row in more:
                rows.append(row)
                if row.ends_commit:
                    unfinished.discard(row.book)
                    whole = whole if unfinished else len(rows)
                else:
                    unfinished.add(row.book)
            if whole:
                return rows[:whole]
        raise BrokenInvariantError(f"the feed ends inside a commit, at {until}")
