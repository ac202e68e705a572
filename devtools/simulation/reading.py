"""One process's way to a shard's read models and inbox, each a round trip away."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from typing import Any, cast

from devtools.simulation.scheduler import clock, here
from devtools.simulation.stores.database import Database
from domain.core.ids import book_of
from domain.core.values import Instant
from domain.routing.platform import PLATFORM_ID, Platform
from infra.regions.freeze import InheritedWork
from orchestration.ports import UnavailableError
from orchestration.recovery import WorkQuery
from orchestration.webhooks.inbox import InboundWebhook
from projections import ledger

_TIMEOUT_SECONDS = 2.0


class SimulatedReads:
    """The models follow what is released, and a read waits for what is committed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._released = 0
        self._inherited = InheritedWork()
        self._news = asyncio.Event()

    def released(self, position: int) -> None:
        if position != self._released:
            self._released = position
            self._news.set()

    async def follow(self) -> None:
        database = self._database
        while True:
            self._news.clear()
            # Nothing reads at a standby in a run, so its models wait for its promotion.
            if database.models.position < self._released and database.log.role != "standby":
                await asyncio.sleep(database.scene.random.uniform(0, 0.05))
                await database.ask(lambda: database.project(self._released))
            else:
                await self._news.wait()

    async def catch_up(self) -> None:
        database = self._database
        give_up_at = here().time() + _TIMEOUT_SECONDS
        needed = await database.ask(lambda: database.log.position)
        while database.models.position < needed:
            if here().time() > give_up_at:
                raise UnavailableError("The read models are catching up with the log.")
            await asyncio.sleep(0.04)

    @asynccontextmanager
    async def fresh(self, seconds: float | None = None) -> AsyncIterator[Database]:
        await self.catch_up()
        yield self._database

    async def query(self, ask: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
        await self.catch_up()
        return await ask(self._database, *args, **kwargs)

    async def together(self, query: Callable[..., Any], asked: Any) -> Any:
        await self.catch_up()
        models = self._database.models
        if query is ledger.holdings:
            return ledger.Holdings([ledger.Balance(**row) for row in models.balances(asked[0])], [])
        return models.payment(book_of(asked), asked)

    async def platform(self) -> Platform:
        models = self._database.models
        # An idle worker's round trips would be most of a run's steps, and could change nothing.
        if min(models.work.times(), default=float("inf")) <= clock():
            await self.catch_up()
        return models.find(PLATFORM_ID, Platform) or Platform({})

    async def due(
        self, queries: Sequence[WorkQuery], now: Instant, skip: Collection[str]
    ) -> list[str]:
        frozen = await self._inherited.frozen(cast(Any, self._database))
        return self._database.models.work.due(queries, now, [*skip, *frozen])


async def attempts_by_ref(
    database: Database, provider: str, refs: Collection[str]
) -> dict[str, str]:
    known = database.models.refs
    return {ref: known[provider, ref] for ref in refs if (provider, ref) in known}


class RemoteInbox:
    """A process can stop before each statement, and between it and its answer."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        async def run(*arguments: Any) -> Any:
            await self._database.reach()
            result = await getattr(self._database.inbox, name)(*arguments)
            await self._database.reach()
            return result

        return run

    async def due(
        self, provider: str, now: Instant, limit: int, busy: Collection[str]
    ) -> list[InboundWebhook]:
        if webhooks := await self._database.inbox.due(provider, now, limit, busy):
            await self._database.reach()
        return webhooks
