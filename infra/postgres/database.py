"""Connections to one shard's schema, with every wait bounded and driver errors translated."""

import asyncio
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakSet, ref

import psycopg
from psycopg import AsyncConnection, sql
from psycopg.abc import Params
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg_pool import AsyncConnectionPool

from infra.observability.disks import report_full
from infra.postgres import poolers
from orchestration.ports import UnavailableError

Given = ParamSpec("Given")
Found = TypeVar("Found")
QueryFunction = Callable[Concatenate[AsyncConnection, Given], Awaitable[Found]]

STATEMENT_SECONDS = 10.0
WITHOUT_WAITING_FOR_DISK = "set_config('synchronous_commit', 'off', true)"
"""For the FROM clause of a lone statement whose change a crash may lose, such as a heartbeat."""

_OPTIONS: dict[str, Any] = {"autocommit": True, "connect_timeout": 5, "client_encoding": "UTF8"}
_SESSION = {
    # A plan that was cached while a table was small must not scan it once it is large.
    "enable_seqscan": "off",
    "jit": "off",
    "default_transaction_isolation": "read committed",
}
# Whatever the server's default, a commit must wait for the disk and any synchronous replica.
_DURABLY = (
    "SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') <> 'remote_apply'"
)

_unreplicated: WeakSet[AsyncConnection] = WeakSet()


@contextmanager
def bounded(
    connection: AsyncConnection, seconds: float | None = STATEMENT_SECONDS
) -> Iterator[None]:
    """Turn a lost, refusing or frozen server into `UnavailableError`."""
    loop = asyncio.get_running_loop()
    alarm = loop.call_later(seconds, _cut, connection) if seconds else None
    try:
        yield
    except psycopg.errors.DiskFull as error:
        report_full("database")
        raise UnavailableError("The database's disk is full.") from error
    except (
        psycopg.OperationalError,
        psycopg.errors.ReadOnlySqlTransaction,
        # The server ends the session of a process that was paused within a transaction.
        psycopg.errors.IdleInTransactionSessionTimeout,
    ) as error:
        raise UnavailableError("The database is unavailable.") from error
    finally:
        if alarm:
            alarm.cancel()
    if connection in _unreplicated:
        _unreplicated.discard(connection)
        raise UnavailableError("The database's replica did not confirm the commit.")


def _watch_commits(connection: AsyncConnection) -> None:
    """Detect a cancelled wait for the replica, which PostgreSQL reports only as a warning."""
    watched = ref(connection)

    def on_notice(notice: psycopg.errors.Diagnostic) -> None:
        if notice.source_function == "SyncRepWaitForLSN" and (alive := watched()) is not None:
            _unreplicated.add(alive)

    connection.add_notice_handler(on_notice)


def _at_the_primary(conninfo: str) -> str:
    """Given several hosts, libpq would otherwise take the first that answers, even a replica."""
    if "target_session_attrs" in conninfo_to_dict(conninfo):
        return conninfo
    return make_conninfo(conninfo, target_session_attrs="read-write")


async def _connect(conninfo: str, **options: Any) -> AsyncConnection:
    try:
        return await AsyncConnection.connect(conninfo, **_OPTIONS, **options)
    except psycopg.OperationalError as error:
        raise UnavailableError(f"The database cannot be reached: {error}".strip()) from error


def _cut(connection: AsyncConnection) -> None:
    # Shut the socket down, because cancelling the query would wait for a server that may be frozen.
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)


class Pooled(ABC):
    """Shortcuts that borrow a connection from the pool for a single query or statement."""

    @abstractmethod
    def pooled(self) -> AbstractAsyncContextManager[Any]: ...

    async def query(
        self, ask: QueryFunction[Given, Found], /, *args: Given.args, **kwargs: Given.kwargs
    ) -> Found:
        async with self.pooled() as connection:
            return await ask(connection, *args, **kwargs)

    async def run(self, statement: str, values: Params | None = None) -> None:
        async with self.pooled() as connection:
            await connection.execute(statement, values)

    async def fetch_all(self, query: str, values: Params | None = None) -> list[Any]:
        async with self.pooled() as connection:
            return list(await (await connection.execute(query, values)).fetchall())

    async def fetch_one(self, query: str, values: Params | None = None) -> Any:
        """The first row, or None."""
        return next(iter(await self.fetch_all(query, values)), None)

    async def fetch_column(self, query: str, values: Params | None = None) -> list[Any]:
        return [value for (value,) in await self.fetch_all(query, values)]


class Database(Pooled):
    """One shard's schema, with a pool for short work and dedicated connections for long work."""

    def __init__(
        self, conninfo: str, schema: str, *, pool_size: int = 8, pooler: str | None = None
    ) -> None:
        """`pooler` leads to the same database through a transaction pooler, for `pooled` only."""
        self._conninfo = _at_the_primary(conninfo)
        self._pooler = pooler
        self._gives_sessions = False
        self.is_absent = False
        """It was down when this process started, and is not used until it has been checked."""
        self.schema = schema
        self.read_schema = f"{schema}_read"
        self._pool = AsyncConnectionPool(
            pooler or self._conninfo,
            # A prepared statement belongs to one session.
            kwargs=_OPTIONS | ({"prepare_threshold": None} if pooler else {}),
            configure=self._check_pooled if pooler else self._configure,
            min_size=1,
            max_size=pool_size,
            timeout=2.0,
            # The pool's own backoff grows without limit, so it is restarted to recover promptly.
            reconnect_timeout=2.0,
            open=False,
        )

    async def __aenter__(self) -> "Database":
        if self._pooler:
            async with self.own_connection() as direct, await _connect(self._pooler) as pooled:
                with bounded(pooled):
                    await poolers.require_same_database(direct, pooled)
                    await self._check_pooled(pooled)
        await self._pool.open()
        return self

    async def answers(self) -> bool:
        try:
            await (await _connect(self._conninfo)).close()
        except UnavailableError:
            return False
        return True

    async def admit(self) -> None:
        await self._pool.open()
        self.is_absent = False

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
                # The pool's other connections are probably broken too, and each would fail a
                # request.
                await self._pool.drain()

    async def confirm(self) -> None:
        """Return once everything visible here is on the synchronous replica, if there is one.

        A commit becomes visible even if its session was ended while it waited for the replica.
        """
        async with self.pooled() as connection:
            await connection.execute(
                "UPDATE shard_identity SET shards = shards"
                " WHERE current_setting('synchronous_standby_names') <> ''"
            )

    async def connect(self, name: str = "counterfoil") -> AsyncConnection:
        if self.is_absent:
            raise UnavailableError("The database is unavailable.")
        connect = partial(_connect, self._conninfo, application_name=name)
        connection = await connect()
        try:
            with bounded(connection):
                if not self._gives_sessions:
                    await poolers.require_own_session(connection, connect)
                    self._gives_sessions = True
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
        _watch_commits(connection)
        await self.use_models(connection, self.read_schema)
        settings = "".join(f"SET {name} = '{value}';" for name, value in _SESSION.items())
        await connection.execute(settings + _DURABLY)

    async def _check_pooled(self, connection: AsyncConnection) -> None:
        _watch_commits(connection)
        path = {"search_path": f"{self.read_schema}, {self.schema}"}
        await poolers.require_set_up(connection, path | _SESSION | {"synchronous_commit": "on"})
