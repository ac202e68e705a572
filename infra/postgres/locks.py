"""A lock for work that only one process may do at a time. A frozen holder loses it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psycopg
from psycopg import AsyncConnection

from infra.postgres.database import Database, bounded
from infra.tasks import end_tasks
from orchestration.ports import UnavailableError

SILENCE_SECONDS = 20.0


class ExclusiveLock:
    """A PostgreSQL advisory lock, held by a session that must keep sending heartbeats."""

    def __init__(self, database: Database, name: str, session: AsyncConnection) -> None:
        self._database = database
        self._name = name
        self._session = session

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[AsyncConnection]:
        """A connection that the next holder terminates, so it writes only under the lock."""
        async with self._database.own_connection() as connection:
            await connection.execute(
                "SELECT set_config('application_name', %s, false)", [self._name]
            )
            # Check the lock again: a takeover before the name was set would miss this connection.
            await self.confirm()
            yield connection

    async def confirm(self) -> None:
        try:
            with bounded(self._session):
                await self._session.execute("SELECT 1")
        except psycopg.errors.IdleSessionTimeout as error:
            raise UnavailableError("This process stood still, and lost its turn.") from error

    async def keep(self, silence_seconds: float) -> None:
        with suppress(UnavailableError):
            while True:
                await asyncio.sleep(silence_seconds / 10)
                await self.confirm()


@asynccontextmanager
async def exclusive_lock(
    database: Database, work: str, silence_seconds: float | None = None
) -> AsyncIterator[ExclusiveLock]:
    """Wait for the lock. The server takes it from a holder that stops sending heartbeats."""
    name, seconds = f"{database.schema}_{work}", silence_seconds or SILENCE_SECONDS
    async with database.own_connection() as session:
        await session.execute(
            "SELECT set_config('idle_session_timeout', %s, false), pg_advisory_lock(hashtext(%s))",
            [f"{seconds * 1000:.0f}", name],
        )
        await session.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE"
            " application_name = %s AND datname = current_database() AND usename = current_user",
            [name],
        )
        lock = ExclusiveLock(database, name, session)
        keeping = asyncio.create_task(lock.keep(seconds))
        try:
            yield lock
        finally:
            await end_tasks([keeping])
