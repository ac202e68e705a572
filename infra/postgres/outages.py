"""Keeps work that can do without a shard from waiting for it while it is down or frozen."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from infra.postgres.database import Pooled
from orchestration.ports import UnavailableError

Result = TypeVar("Result")

PROBE = "SELECT 'probe'"

_TIMEOUT_SECONDS = 3.0


class OutageGuard:
    """A circuit breaker for one shard. After a failure, calls fail at once until it answers."""

    def __init__(self, database: Pooled, *, enabled: bool) -> None:
        """Unless `enabled`, calls pass straight through, as suits one shard or the command line."""
        self._database = database
        self._enabled = enabled
        self._is_down = False
        self._probing: asyncio.Task[None] | None = None

    def is_up(self) -> bool:
        if self._is_down and (self._probing is None or self._probing.done()):
            self._probing = asyncio.create_task(self._probe())
            self._probing.add_done_callback(_ignore_failure)
        return not self._is_down

    async def call(self, work: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        """Work that times out may still take effect."""
        if not self._enabled:
            return await work(*arguments)
        if not self.is_up():
            raise UnavailableError("The database is unavailable.")
        # It is never cancelled, because cancelling a query also waits for a frozen server.
        task = asyncio.ensure_future(work(*arguments))
        task.add_done_callback(_ignore_failure)
        await asyncio.wait([task], timeout=_TIMEOUT_SECONDS)
        if not task.done() or isinstance(task.exception(), UnavailableError):
            self._is_down = True
            self.is_up()
        if not task.done():
            raise UnavailableError("The database is too slow.")
        return task.result()

    async def _probe(self) -> None:
        with suppress(UnavailableError):
            await self._database.run(PROBE)
            self._is_down = False


async def if_available(work: Awaitable[Result]) -> Result | None:
    try:
        return await work
    except UnavailableError:
        return None


def _ignore_failure(task: asyncio.Future[Any]) -> None:
    if not task.cancelled():
        task.exception()
