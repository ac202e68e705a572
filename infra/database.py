"""Connections to one shard's schema, with every wait bounded and driver errors translated."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import psycopg
from psycopg import AsyncConnection, sql
from psycopg_pool import AsyncConnectionPool

from orchestration.books import UnavailableError

STATEMENT_SECONDS = 10.0


@contextmanager
def bounded(
    connection: AsyncConnection, seconds: float | None = STATEMENT_SECONDS
) -> Iterator[None]:
    """Turn a lost, refusing or frozen server into `UnavailableError`."""
    loop = asyncio.get_running_loop()
    alarm = loop.call_later(seconds, _cut, connection) if seconds else None
    try:
        yield
    except (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction) as error:
        raise UnavailableError("The database is unavailable.") from error
    finally:
        if alarm:
            alarm.cancel()


def _cut(connection: AsyncConnection) -> None:
    # Cancelling the query would itself wait for the server, which may be the thing that is frozen.
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)


class Database:
    def __init__(self, conninfo: str, schema: str, *, pool_size: int = 8) -> None:
        self._conninfo = conninfo
        self.schema = schema
        self.read_schema = f"{schema}_read"
        self._pool = AsyncConnectionPool(
            conninfo,
            kwargs={"autocommit": True, "connect_timeout": 5, "client_encoding": "UTF8"},
            configure=self._configure,
            min_size=1,
            max_size=pool_size,
            timeout=2.0,
            # Its own backoff grows without limit; starting over keeps recovery prompt.
            reconnect_timeout=2.0,
            open=False,
        )

    async def __aenter__(self) -> "Database":
        await self._pool.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close(timeout=1.0)

    @asynccontextmanager
    async def pooled(
        self, seconds: float | None = STATEMENT_SECONDS
    ) -> AsyncIterator[AsyncConnection]:
        try:
            connection = await self._pool.getconn()
        except psycopg.OperationalError as error:
            raise UnavailableError("The database is unavailable.") from error
        try:
            with bounded(connection, seconds):
                yield connection
        finally:
            broken = connection.broken
            await self._pool.putconn(connection)
            if broken:
                # The others are as dead as this one; each would fail a request of its own.
                await self._pool.drain()

    async def connect(self, name: str = "counterfoil") -> AsyncConnection:
        try:
            connection = await AsyncConnection.connect(
                self._conninfo,
                autocommit=True,
                connect_timeout=5,
                client_encoding="UTF8",
                application_name=name,
            )
        except psycopg.OperationalError as error:
            raise UnavailableError(f"The database cannot be reached: {error}".strip()) from error
        try:
            with bounded(connection):
                await self._configure(connection)
        except BaseException:
            await connection.close()
            raise
        return connection

    @asynccontextmanager
    async def own_connection(self) -> AsyncIterator[AsyncConnection]:
        """For long work, such as a rebuild, which no statement limit should cut short."""
        connection = await self.connect()
        try:
            with bounded(connection, None):
                yield connection
        finally:
            await connection.close()

    async def use_models(self, connection: AsyncConnection, models_schema: str) -> None:
        path = sql.SQL("SET search_path = {}, {}")
        names = sql.Identifier(models_schema), sql.Identifier(self.schema)
        await connection.execute(path.format(*names))

    async def _configure(self, connection: AsyncConnection) -> None:
        await self.use_models(connection, self.read_schema)
        await connection.execute(
            # A plan that was made while a table was small must not scan it once it is large.
            "SET enable_seqscan = off; SET jit = off;"
            "SET default_transaction_isolation = 'read committed';"
            # What we acknowledge must be on disk, whatever the server's default is.
            "SELECT set_config('synchronous_commit', 'on', false)"
            " WHERE current_setting('synchronous_commit') = 'off'"
        )
