"""The read models of every shard. Files, and the lines that have a case, are in the first."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from psycopg import AsyncConnection

from domain.core.values import Instant
from domain.ledger.late_entries import late_entry_notes
from infra.event_store.feed import read_streams
from infra.postgres.database import Database
from infra.projector.reads import Reads
from projections import periods

Row = TypeVar("Row")
Query = Callable[[AsyncConnection], Awaitable[Iterable[Row]]]

_QUERY_SECONDS = 120.0
_END_OF_THE_LOG = 2**62


class Shards:
    def __init__(
        self, shards: Sequence[tuple[Reads, Database]], usable: Callable[[], Awaitable[int]]
    ) -> None:
        self._shards = shards
        self.usable = usable
        """How many may be given new data. One that is being added is left out."""

    @property
    def reads(self) -> list[Reads]:
        return [reads for reads, _ in self._shards]

    def __len__(self) -> int:
        return len(self._shards)

    def house(self) -> AbstractAsyncContextManager[AsyncConnection]:
        return self.one(0)

    def one(
        self, shard: int, *, fresh: bool = True
    ) -> AbstractAsyncContextManager[AsyncConnection]:
        reads, database = self._shards[shard]
        return reads.fresh(_QUERY_SECONDS) if fresh else database.pooled(_QUERY_SECONDS)

    async def stored(self, shard: int, streams: Collection[str]) -> set[str]:
        """Return those of the streams that the shard's log has, without asking its writer."""
        async with self.one(shard, fresh=False) as connection:
            return {row.stream for row in await read_streams(connection, streams, _END_OF_THE_LOG)}

    async def late_entry_notes(self, dates: Iterable[Instant]) -> tuple[str, ...]:
        async with self.house() as connection:
            return late_entry_notes(await periods.closes(connection), dates)

    async def catch_up(self) -> None:
        for reads, _ in self._shards:
            await reads.catch_up()

    async def rows(self, query: Query[Row], *, fresh: bool = True) -> list[Row]:
        """Run one query on every shard, and return all the rows."""
        if fresh:
            await self.catch_up()
        rows: list[Row] = []
        for _, database in self._shards:
            async with database.pooled(_QUERY_SECONDS) as connection:
                rows += await query(connection)
        return rows
