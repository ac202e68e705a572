"""Read-your-writes: a read waits until the models hold all that was committed before it began."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import psycopg
from psycopg import AsyncConnection

from domain.core.values import Instant
from domain.routing.platform import Platform
from infra.event_store.shard_identity import require_all_shards
from infra.postgres.batcher import QueryBatcher
from infra.postgres.database import STATEMENT_SECONDS, Database, Found, Given, QueryFunction
from infra.projector.follower import Follower
from infra.regions.freeze import InheritedWork
from orchestration.ports import UnavailableError
from orchestration.recovery import WorkQuery
from projections import merchants, payment_queries
from projections.catalog import VERSION
from projections.paging import Page, PageRequest, merged_page
from projections.revocations import revocation_marker

Asked = TypeVar("Asked")
Answer = TypeVar("Answer")
ManyAtOnce = Callable[[AsyncConnection, list[Asked]], Awaitable[Sequence[Answer]]]

_POLL_SECONDS = 0.02
# The lease holder is notified by its own projector, and polls only in case it has been replaced.
_POLL_SECONDS_AT_THE_HOLDER = 0.25
_NOT_BUILT = -1
_BEHIND = "The read models are catching up with the log."


class Reads:
    """Gives connections to one shard's read models, after they have caught up with the log."""

    def __init__(
        self,
        database: Database,
        follower: Follower,
        timeout_seconds: float,
        known_shards: Callable[[], int] = lambda: 1,
        hurry_elsewhere: Callable[[int], Awaitable[bool]] | None = None,
    ) -> None:
        """Every read fails once the installation has more shards than this process knows of.

        `hurry_elsewhere` returns true once a projector in another process has reached a position.
        """
        self._hurry_elsewhere = hurry_elsewhere
        self._known_shards = known_shards
        self._database = database
        self._follower = follower
        self._timeout_seconds = timeout_seconds
        self._positions = QueryBatcher(self._positions_for_all)
        self._batchers: dict[object, QueryBatcher[Any, Any]] = {}

    @asynccontextmanager
    async def fresh(
        self, seconds: float | None = STATEMENT_SECONDS
    ) -> AsyncIterator[AsyncConnection]:
        await self.catch_up()
        async with self._database.pooled(seconds) as connection:
            yield connection

    async def query(
        self, ask: QueryFunction[Given, Found], /, *args: Given.args, **kwargs: Given.kwargs
    ) -> Found:
        """A fresh read: `ask` is given a connection, and then the other arguments."""
        async with self.fresh() as connection:
            return await ask(connection, *args, **kwargs)

    async def together(self, query: ManyAtOnce[Asked, Answer], asked: Asked) -> Answer:
        """A fresh read that shares one statement with concurrent calls of the same query."""
        await self.catch_up()
        if query not in self._batchers:
            self._batchers[query] = QueryBatcher(partial(self._ask_pooled, query))
        answer: Answer = await self._batchers[query].ask(asked)
        return answer

    async def revocation_marker(self) -> object:
        """Every process asks twice a second, so fresh reads would keep the projector hurrying."""
        with suppress(psycopg.errors.UndefinedTable):
            if marker := await self._database.query(revocation_marker, VERSION):
                return marker
        if marker := await self.query(revocation_marker, VERSION):
            return marker
        raise UnavailableError(_BEHIND)

    @property
    def projected_here(self) -> int:
        """The read models' position if this process is projecting them, and otherwise 0."""
        return self._follower.position

    async def catch_up(self, *, in_a_hurry: bool = True) -> None:
        """Wait for the read models. `in_a_hurry` projects at once, which costs more."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + self._timeout_seconds
        needed, projected = await self.positions()
        while projected < needed:
            if loop.time() > give_up_at:
                raise UnavailableError(_BEHIND)
            if in_a_hurry:
                self._follower.hurry()
                if self._hurry_elsewhere and await self._hurry_elsewhere(needed):
                    _, projected = await self.positions()
                    if projected >= needed:
                        return
            before = self._follower.position
            await self._follower.progress(_POLL_SECONDS_AT_THE_HOLDER if before else _POLL_SECONDS)
            projected = self._follower.position
            if projected == before:
                _, projected = await self.positions()

    def positions(self) -> asyncio.Future[tuple[int, int]]:
        """The positions of the feed and the read models, from a query that starts after this call.

        Even the lease holder asks the database, because it may have been replaced without knowing.
        """
        return self._positions.ask(None)

    async def _ask_pooled(
        self, query: ManyAtOnce[Asked, Answer], asked: list[Asked]
    ) -> Sequence[Answer]:
        async with self._database.pooled() as connection:
            return await query(connection, asked)

    async def _positions_for_all(self, askers: list[None]) -> list[tuple[int, int]]:
        return [await self._query_positions()] * len(askers)

    async def _query_positions(self) -> tuple[int, int]:
        async with self._database.pooled() as connection:
            try:
                cursor = await connection.execute(
                    "SELECT position, coalesce((SELECT position FROM checkpoint"
                    " WHERE version = %s), %s), shards FROM shard, shard_identity",
                    [VERSION, _NOT_BUILT],
                )
            except psycopg.errors.UndefinedTable:
                cursor = await connection.execute(
                    "SELECT position, %s, shards FROM shard, shard_identity", [_NOT_BUILT]
                )
            ((committed, projected, shards),) = await cursor.fetchall()
        require_all_shards(self._known_shards(), shards)
        return committed, projected


class ProjectedWork:
    """The recovery worker's view of the read models."""

    def __init__(self, database: Database, reads: Reads) -> None:
        self._database = database
        self._reads = reads
        self._inherited = InheritedWork()
        self._busy = False
        self._platform: tuple[int, Platform] | None = None
        """With the read models' position before it was read."""

    async def platform(self) -> Platform:
        """While no work is due, this is read again only once the read models have moved."""
        position = self._reads.projected_here
        if self._busy or not position or not self._platform or self._platform[0] != position:
            await self._reads.catch_up(in_a_hurry=self._busy)
            position = self._reads.projected_here
            self._platform = position, await self._database.query(merchants.platform)
        return self._platform[1]

    async def due(
        self, queries: Sequence[WorkQuery], now: Instant, skip: Collection[str]
    ) -> list[str]:
        async with self._database.pooled() as connection:
            due = await payment_queries.due_payments(connection, queries, now, skip)
            if due and (frozen := await self._inherited.frozen(connection)):
                skip = [*skip, *frozen]
                due = await payment_queries.due_payments(connection, queries, now, skip)
            if due:
                # A book's id is its shard's number plus random digits, so a random start is fair.
                start = due[0][4:6] + secrets.token_hex(5)
                by_book = payment_queries.due_payments_by_book(
                    connection, queries, now, skip, start
                )
                due = [*await by_book, *due]
        self._busy = bool(due)
        return due


class ShardStorage(Protocol):
    """One shard's database and its read models. In a list of shards, the house's is first."""

    @property
    def database(self) -> Database: ...

    @property
    def reads(self) -> Reads: ...


async def page_of_all(
    shards: Iterable[Reads],
    ask: Callable[[AsyncConnection, PageRequest], Awaitable[Page]],
    order: Sequence[str],
    page: PageRequest,
) -> Page:
    """One page of a list whose rows are spread over the shards."""

    async def rows(wanted: PageRequest) -> list[dict[str, Any]]:
        return [row for reads in shards for row in (await reads.query(ask, wanted)).rows]

    return await merged_page(rows, order, page)
