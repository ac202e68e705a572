"""The worker that keeps the live read models up to date. The lease holder runs it."""

import asyncio
from collections import deque
from contextlib import suppress

import structlog
from psycopg import AsyncConnection

from infra.event_store.rows import Written
from infra.postgres.database import Database, bounded
from infra.projector.projector import CheckpointMovedError, Projector
from infra.projector.rebuild import checkpoint, rebuild

log = structlog.get_logger()

# Waiting lets a payment's two commits share a batch, so its row is written once.
_GATHER_SECONDS = 0.2
# A busy shard always has payments between their commits. While each wait brings this many events,
# it is repeated, so that few payments are written twice. Longer waits make batches that hold up
# requests for long enough to raise the P95.
_BUSY_EVENTS = 20
_MOST_WAITS = 2
# Small enough that requests on the same event loop are not kept waiting.
_LIVE_BATCH_EVENTS = 6_000
_BATCH_SECONDS = 60.0
_MOST_OFFERED_EVENTS = 30_000


class Follower:
    """Projects each batch after the writer has released it, and tells waiting readers."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._released = 0
        self._offered: deque[Written] = deque()
        self._news = asyncio.Event()
        self._hurry = asyncio.Event()
        self._advanced: asyncio.Future[None] | None = None
        self.position = 0
        """The position up to which this process has seen the read models committed."""

    def released(self, position: int) -> None:
        if position != self._released:
            self._released = position
            self._news.set()

    def offer(self, written: Written) -> None:
        """Accept a batch straight from the writer. Missing batches are read from the log."""
        offered = self._offered
        if offered and not 0 < _start(written) - _start(offered[0]) < _MOST_OFFERED_EVENTS:
            offered.clear()
        offered.append(written)

    def hurry(self) -> None:
        """A reader is waiting: project at once."""
        self._hurry.set()

    async def progress(self, seconds: float) -> None:
        """Returns once the read models have moved on, or after `seconds`."""
        if self._advanced is None:
            self._advanced = asyncio.get_running_loop().create_future()
        await asyncio.wait([self._advanced], timeout=seconds)

    async def run(self) -> None:
        try:
            while True:
                with suppress(CheckpointMovedError):
                    await self._follow()
        finally:
            self.position = 0

    async def _follow(self) -> None:
        async with self._database.own_connection() as connection:
            with bounded(connection):
                await self._replace_predecessor(connection)
            position = await checkpoint(connection)
            if position is None:
                log.info("read_models_rebuilding")
                position = await rebuild(self._database, only_if_needed=True)
            projector = Projector(connection, position)
            # An earlier term's batches may be of a log that has since been replaced.
            self._offered.clear()
            while True:
                self._advance(projector.position)
                await self._gather(projector.position)
                if projector.position < self._released:
                    # A reader that this batch does not satisfy asks again.
                    self._hurry.clear()
                    with bounded(connection, _BATCH_SECONDS):
                        await self._step(projector)

    async def _step(self, projector: Projector) -> None:
        offered, end = self._offered, projector.position
        while offered and _start(offered[0]) < end:
            offered.popleft()
        batches = []
        while (
            offered and _start(offered[0]) == end and end - projector.position < _LIVE_BATCH_EVENTS
        ):
            batches.append(offered.popleft())
            end = batches[-1].rows[-1].position
        if batches:
            await projector.take(batches)
        else:
            until = _start(offered[0]) if offered else self._released
            await projector.step(until, _LIVE_BATCH_EVENTS)

    async def _replace_predecessor(self, connection: AsyncConnection) -> None:
        """End the last holder's connection: if frozen, it may still lock the checkpoint."""
        name = f"counterfoil-models-{self._database.schema}"
        await connection.execute("SELECT set_config('application_name', %s, false)", [name])
        await connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE application_name = %s AND datname = current_database()"
            " AND usename = current_user AND pid <> pg_backend_pid()",
            [name],
        )

    async def _gather(self, position: int) -> None:
        """Wait for events, and then for more of them unless a reader is waiting."""
        if position >= self._released:
            self._news.clear()
            self._hurry.clear()
            await self._news.wait()
        for _ in range(_MOST_WAITS):
            before = self._released
            if self._hurry.is_set() or before - position >= _LIVE_BATCH_EVENTS:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(_GATHER_SECONDS):
                    await self._hurry.wait()
            if self._released - before < _BUSY_EVENTS:
                return

    def _advance(self, position: int) -> None:
        self.position = position
        if self._advanced:
            self._advanced.set_result(None)
            self._advanced = None


def _start(written: Written) -> int:
    """The feed's position before this batch."""
    return written.rows[0].position - 1
