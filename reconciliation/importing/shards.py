"""The read models of every shard. Lines are in the first, payments in their merchant's."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from psycopg import AsyncConnection

from domain.core.values import Instant
from domain.ledger.late_entries import late_entry_notes
from infra.postgres.database import Database
from infra.projector.reads import Reads
from projections import periods

Row = TypeVar("Row")
Query = Callable[[AsyncConnection], Awaitable[Iterable[Row]]]

_QUERY_SECONDS = 120.0


class Shards:
    def __init__(self, shards: Sequence[tuple[Reads, Database]]) -> None:
        self._shards = shards

    @property
    def reads(self) -> list[Reads]:
        return [reads for reads, _ in self._shards]

    def house(self) -> AbstractAsyncContextManager[AsyncConnection]:
        return self._shards[0][0].fresh(_QUERY_SECONDS)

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
