"""The log in PostgreSQL: taking a shard's lease, and writing under it."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psycopg
from eventsourcing.persistence import StoredEvent
from psycopg import AsyncConnection
from psycopg.adapt import PyFormat

from infra.database import Database, bounded
from infra.log.rows import COLUMNS, Head, Row
from infra.log.store import BatchRejectedError, FencedError, HeldElsewhere, Loaded
from orchestration.books import UnavailableError

_FENCED = "CF001"
_LOOK_AGAIN_SECONDS = 0.05
# The condition always holds. Being volatile, it makes the server insert each row as it comes,
# while the writer decides the next, and not save up 1,000 first.
_COPY = f"COPY events (term, {COLUMNS}) FROM STDIN (FORMAT BINARY) WHERE random() >= 0"
_TYPES = "int8 int8 text int8 int8 int8 text int8 text text bool text bytea bytea"

# Ids hold no spaces, and one string is much cheaper to send than an array.
_LOAD = """
SELECT wanted.stream, found.version, found.topic, found.state, found.is_snapshot
FROM string_to_table(%s, ' ') AS wanted (stream)
LEFT JOIN LATERAL (SELECT * FROM snapshots WHERE stream = wanted.stream LIMIT 1) AS snapshot ON true
CROSS JOIN LATERAL (
    SELECT snapshot.version, snapshot.topic, snapshot.state, true AS is_snapshot
    WHERE snapshot.stream IS NOT NULL
    UNION ALL
    SELECT version, topic, state, false FROM events
    WHERE stream = wanted.stream AND version > coalesce(snapshot.version, 0)
) AS found
ORDER BY found.version
"""

# A holder whose connection is gone has died, so there is no need to wait out its lease. Being
# wrong about that costs it the lease and nothing more: safety rests on the term.
_HOLDER_IS_LIVE = """
holder IS NOT NULL AND lease_until > clock_timestamp() AND (serving OR NOT %(serving)s)
AND EXISTS (SELECT FROM pg_stat_activity WHERE application_name = shard.holder)
"""


class PostgresLeases:
    def __init__(
        self, database: Database, lease: timedelta, hesitation: Callable[[], float] = lambda: 0.0
    ) -> None:
        """`hesitation` says for how many seconds a free lease is left to other processes."""
        self._hesitation = hesitation
        self._database = database
        self._lease = lease

    async def take(
        self, address: str, *, serving: bool, by_force: bool = False
    ) -> "PostgresTenure | HeldElsewhere":
        query = f"SELECT term, holder, address, {_HOLDER_IS_LIVE} FROM shard"
        loop = asyncio.get_running_loop()
        began_at = loop.time()
        while True:
            async with self._database.pooled() as connection:
                cursor = await connection.execute(query, {"serving": serving})
                ((term, last_holder, their_address, live),) = await cursor.fetchall()
            # Our own address there is a term of ours that ended with a commit of unclear outcome.
            if live and their_address != address and not by_force:
                return HeldElsewhere(their_address)
            if loop.time() >= began_at + self._hesitation():
                break
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)

        holder = f"counterfoil-writer-{secrets.token_hex(8)}"
        connection = await self._database.connect(holder)
        try:
            with bounded(connection):
                # Its half-sent batch would otherwise hold positions that we are about to use.
                await connection.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                    " WHERE application_name = %s AND usename = current_user",
                    [last_holder],
                )
                cursor = await connection.execute(
                    "UPDATE shard SET term = term + 1, holder = %s, address = %s, serving = %s,"
                    " lease = %s, lease_until = clock_timestamp() + %s"
                    " WHERE term = %s RETURNING term, epoch, position",
                    [holder, address, serving, self._lease, self._lease, term],
                )
                taken = await cursor.fetchone()
            if taken is None:
                raise FencedError("Another process took the lease first.")
        except BaseException:
            await connection.close()
            raise
        return PostgresTenure(connection, *taken)


class PostgresTenure:
    def __init__(self, connection: AsyncConnection, term: int, epoch: int, position: int) -> None:
        self._connection = connection
        # COPY picks its dumper by the column's type, and for `bytea` that is one in slow Python.
        adapters = connection.adapters
        adapters.register_dumper(bytes, adapters.get_dumper(bytes, PyFormat.BINARY))
        self._cursor = connection.cursor(binary=True)
        self._types = [adapters.types.get_oid(name) for name in _TYPES.split()]
        self.term = term
        self.epoch = epoch
        self.position = position
        self._copying = False

    async def load(self, streams: Collection[str]) -> Loaded:
        loaded = Loaded([], [])
        rows = await self._fetch(_LOAD, [" ".join(streams)])
        for stream, version, topic, state, is_snapshot in rows:
            stored = StoredEvent(stream, version, topic, state)
            (loaded.snapshots if is_snapshot else loaded.events).append(stored)
        return loaded

    async def heads(self, books: Collection[str]) -> dict[str, Head]:
        query = "SELECT book, sequence, recorded_at, hash FROM books WHERE book = ANY(%s)"
        return {book: Head(*head) for book, *head in await self._fetch(query, [list(books)])}

    async def append(self, rows: Iterable[Row]) -> None:
        """One statement, and so one transaction; the table's trigger is the fence."""
        term = (self.term,)
        with bounded(self._connection):
            try:
                async with self._cursor.copy(_COPY) as copy:
                    copy.set_types(self._types)
                    for row in rows:
                        await copy.write_row(term + row)
            except (psycopg.IntegrityError, psycopg.DataError) as error:
                # A successor's events can get in the way before the trigger has its say.
                await self.check_fence()
                raise BatchRejectedError(error.diag.constraint_name or "bad data") from None
            except psycopg.Error as error:
                if error.sqlstate == _FENCED:
                    raise FencedError(str(error.diag.message_primary)) from None
                raise

    async def check_fence(self) -> None:
        await self._fenced("SELECT 1 FROM shard")

    async def renew(self) -> None:
        await self._fenced(
            "UPDATE shard SET lease_until = clock_timestamp() + lease", "RETURNING 1"
        )

    async def beside(self, query: str, parameters: Sequence[Any] = ()) -> tuple[Any, ...]:
        """One row, or the term is stale. Unlike the rest, it may be called during an append.

        It is for what keeps a lease alive, which must never wait for a pool that reads have filled.
        """
        with bounded(self._connection):
            row = await (await self._connection.execute(query, parameters)).fetchone()
        if row is None:
            raise FencedError("The lease term is stale.")
        return row

    async def copy_under(self, epoch: int) -> None:
        """Let a standby append the home's events of this epoch."""
        if self._copying and epoch == self.epoch:
            return
        if not await self._fetch(
            "UPDATE shard SET epoch = %s, copying_term = term"
            " WHERE term = %s AND role = 'standby' RETURNING 1",
            [epoch, self.term],
        ):
            raise FencedError("The lease term is stale.")
        self.epoch, self._copying = epoch, True

    async def save_snapshots(self, snapshots: Sequence[StoredEvent]) -> None:
        rows = [(s.originator_id, s.originator_version, s.topic, s.state) for s in snapshots]
        latest = {row[0]: row for row in rows}.values()
        # Not `executemany`: a cancellation inside its pipeline comes out as another error.
        with bounded(self._connection):
            await self._cursor.execute(
                "INSERT INTO snapshots"
                " SELECT * FROM unnest(%s::text[], %s::bigint[], %s::text[], %s::bytea[])"
                " ON CONFLICT (stream) DO UPDATE"
                " SET version = excluded.version, topic = excluded.topic, state = excluded.state",
                [list(column) for column in zip(*latest, strict=True)],
            )

    async def end(self) -> None:
        with suppress(UnavailableError, psycopg.Error), bounded(self._connection, 1.0):
            await self._connection.execute(
                "UPDATE shard SET holder = NULL, address = NULL WHERE term = %s", [self.term]
            )
        await self._connection.close()

    async def _fenced(self, statement: str, returning: str = "") -> None:
        query = f"{statement} WHERE term = %s AND epoch = %s AND holder IS NOT NULL {returning}"
        if not await self._fetch(query, [self.term, self.epoch]):
            raise FencedError("The lease term or the epoch is stale.")

    async def _fetch(self, query: str, parameters: Sequence[Any]) -> list[Any]:
        with bounded(self._connection):
            await self._cursor.execute(query, parameters, prepare=True)
            return await self._cursor.fetchall()
