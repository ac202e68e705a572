"""Read-your-writes: a read waits until the models hold all that was committed before it began."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

import psycopg
from psycopg import AsyncConnection

from domain.platform import Platform
from domain.values import Instant
from infra.database import STATEMENT_SECONDS, Database
from infra.reading.follower import Follower
from infra.regions.freeze import InheritedWork
from orchestration.books import UnavailableError
from orchestration.recovery import Ask
from projections import merchants, payment_queries
from projections.catalog import VERSION

_POLL_SECONDS = 0.02
_NOT_BUILT = -1


class Reads:
    def __init__(self, database: Database, follower: Follower, patience_seconds: float) -> None:
        self._database = database
        self._follower = follower
        self._patience = patience_seconds
        self._askers: list[asyncio.Future[tuple[int, int]]] = []
        self._asking: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def fresh(
        self, seconds: float | None = STATEMENT_SECONDS
    ) -> AsyncIterator[AsyncConnection]:
        await self.catch_up()
        async with self._database.pooled(seconds) as connection:
            yield connection

    async def catch_up(self) -> None:
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + self._patience
        needed, projected = await self.positions()
        while projected < needed:
            if loop.time() > give_up_at:
                raise UnavailableError("The read models are catching up with the log.")
            before = self._follower.position
            await self._follower.hurry(_POLL_SECONDS)
            projected = self._follower.position
            if projected == before:
                _, projected = await self.positions()

    def positions(self) -> asyncio.Future[tuple[int, int]]:
        """The feed's position and the models', from a query that begins after this call.

        The database is asked even by the lease holder, who may have been deposed without knowing.
        Reads that arrive together share one query.
        """
        future: asyncio.Future[tuple[int, int]] = asyncio.get_running_loop().create_future()
        self._askers.append(future)
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._answer_askers())
        return future

    async def _answer_askers(self) -> None:
        while self._askers:
            askers, self._askers = self._askers, []
            outcome: tuple[int, int] | Exception
            try:
                outcome = await self._query_positions()
            except Exception as error:
                outcome = error
            for asker in askers:
                if asker.done():
                    continue
                if isinstance(outcome, Exception):
                    asker.set_exception(outcome)
                else:
                    asker.set_result(outcome)

    async def _query_positions(self) -> tuple[int, int]:
        async with self._database.pooled() as connection:
            try:
                cursor = await connection.execute(
                    "SELECT position, coalesce("
                    "(SELECT position FROM checkpoint WHERE version = %s), %s) FROM shard",
                    [VERSION, _NOT_BUILT],
                )
            except psycopg.errors.UndefinedTable:
                cursor = await connection.execute("SELECT position, %s FROM shard", [_NOT_BUILT])
            ((committed, projected),) = await cursor.fetchall()
        return committed, projected


class ProjectedWork:
    """The recovery worker's view of the read models."""

    def __init__(self, database: Database, reads: Reads) -> None:
        self._database = database
        self._reads = reads
        self._inherited = InheritedWork()

    async def platform(self) -> Platform:
        async with self._reads.fresh() as connection:
            return await merchants.platform(connection)

    async def due(self, asks: Sequence[Ask], now: Instant, skip: Collection[str]) -> list[str]:
        async with self._database.pooled() as connection:
            skip = [*skip, *await self._inherited.frozen(connection)]
            return await payment_queries.due_payments(connection, asks, now, skip)
