"""The log in PostgreSQL: taking a shard's lease, and appending through the fence."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psycopg
from eventsourcing.persistence import StoredEvent
from psycopg import AsyncConnection

from domain.payouts.batches import BatchExported
from infra.event_store.appending import Appender
from infra.event_store.high_water import HighWater, HighWaterFiles, HighWaterWriter, shortfall
from infra.event_store.loading import StreamLoader
from infra.event_store.rows import GENESIS, Head, Row
from infra.event_store.store import BatchRejectedError, FencedError, HeldElsewhere, Loaded
from infra.postgres.database import Database, bounded
from orchestration.ports import UnavailableError

_FENCED = "CF001"
_EXPORTED = BatchExported.topic
_LOOK_AGAIN_SECONDS = 0.05

# A holder with no connection is taken to be dead, so nobody waits for its lease to expire. If that
# is wrong, it only loses the lease: the fence checks the term.
_HOLDER_IS_LIVE = """
holder IS NOT NULL AND (serving OR NOT %(serving)s) AND (role = 'home' OR NOT %(by_force)s)
AND lease_until + (grace_until > clock_timestamp())::int * grace > clock_timestamp()
AND EXISTS (SELECT FROM pg_stat_activity WHERE application_name = shard.holder)
"""

# One statement judges the holder, ends its connection and takes the lease. So a holder that has
# renewed since the taker last looked is spared, and one that is ended cannot take the lease back
# first. Its connection must end, because its unfinished batch could lock our positions.
#
# A new holder is at its slowest, with nothing cached and a backlog. Under load it would lose the
# lease as the last one did, without end. So when connected holders keep losing it, each gets twice
# as long as the one before, up to eight leases, until a minute has passed without such a loss.
_TAKE = f"""
WITH last AS MATERIALIZED (
    SELECT term, (
        SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
        WHERE application_name = shard.holder AND usename = current_user
    ) > 0 AND lease_until < clock_timestamp() AS was_slow
    FROM shard WHERE term = %(term)s AND (address = %(address)s OR NOT ({_HOLDER_IS_LIVE}))
)
UPDATE shard SET term = shard.term + 1, holder = %(holder)s, address = %(address)s,
    serving = %(serving)s, lease = %(lease)s, lease_until = clock_timestamp() + %(lease)s,
    grace = CASE WHEN NOT was_slow THEN grace
                 WHEN grace_until < clock_timestamp() THEN '0'
                 ELSE least(2 * grace + %(lease)s, 7 * %(lease)s) END,
    grace_until = CASE WHEN was_slow THEN clock_timestamp() + greatest('1 min', 12 * %(lease)s)
                       ELSE grace_until END
FROM last WHERE shard.term = last.term
RETURNING shard.term, epoch, position
"""


# A standby only copies its log, and a restored copy that is still held may be replaced by a
# complete database. So neither sets the high-water mark.
_HEAD_TO_MARK = """
SELECT (SELECT hash FROM events WHERE position = shard.position) FROM shard
WHERE role IN ('alone', 'home') AND NOT EXISTS (SELECT FROM restoration WHERE state = 'held')
"""


class PostgresLeases:
    """Takes a shard's lease, by raising the term in the `shard` row."""

    def __init__(
        self,
        database: Database,
        lease: timedelta,
        takeover_delay: Callable[[], float] = lambda: 0.0,
        high_water: HighWaterFiles | None = None,
    ) -> None:
        """`takeover_delay` gives the seconds for which a free lease is left to other processes."""
        self._takeover_delay = takeover_delay
        self._high_water = high_water
        self._database = database
        self._lease = lease

    async def take(
        self, address: str, *, serving: bool, by_force: bool = False
    ) -> "PostgresLease | HeldElsewhere":
        """`by_force` is for a promotion. It never takes a live holder's lease at a home."""
        query = f"SELECT term, address, {_HOLDER_IS_LIVE} FROM shard"
        values: dict[str, object] = {"serving": serving, "by_force": by_force}
        loop = asyncio.get_running_loop()
        began_at = loop.time()
        while True:
            ((term, their_address, live),) = await self._database.fetch_all(query, values)
            # If the address is ours, our last term ended with a commit whose outcome is unknown.
            if live and their_address != address:
                return HeldElsewhere(their_address)
            if loop.time() >= began_at + self._takeover_delay():
                break
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)

        holder = f"counterfoil-writer-{secrets.token_hex(8)}"
        connection = await self._database.connect(holder)
        try:
            values |= {"term": term, "holder": holder, "address": address, "lease": self._lease}
            with bounded(connection):
                taken = await (await connection.execute(_TAKE, values)).fetchone()
            if taken is None:
                raise FencedError("Another process took or renewed the lease first.")
            term, epoch, position = taken
            lease = PostgresLease(connection, term, epoch, position, self._database)
            if self._high_water:
                await lease.keep_high_water(self._high_water)
        except BaseException:
            await connection.close()
            raise
        return lease


class PostgresLease:
    """One term of a shard's lease, with the connection on which the writer loads and appends."""

    def __init__(
        self,
        connection: AsyncConnection,
        term: int,
        epoch: int,
        position: int,
        database: Database | None = None,
    ) -> None:
        self._connection = connection
        self._database = database
        self._loader = StreamLoader()
        self._appender = Appender(connection, position)
        self._cursor = connection.cursor(binary=True)
        self.term = term
        self.epoch = epoch
        self.position = position
        self._copying = False
        self._high_water: HighWaterWriter | None = None

    async def keep_high_water(self, files: HighWaterFiles) -> None:
        """Refuse a log that is behind the high-water mark, then advance the mark with each append.

        The mark first moves to the log's end, in case the last writer died just after a commit.
        """
        with bounded(self._connection):
            if behind := await shortfall(self._connection, files.read()):
                raise FencedError(
                    f"This database was restored or has lost its end: {behind}. "
                    "Promote the standby, if there is one."
                )
        for (head,) in await self._fetch(_HEAD_TO_MARK, []):
            mark = HighWater(self.epoch, self.position, head or GENESIS.hash)
            self._high_water = await files.open(mark)

    async def load(self, streams: Collection[str]) -> Loaded:
        with bounded(self._connection):
            return await self._loader.load(self._connection, streams)

    async def prefetch(self, streams: Collection[str]) -> Loaded:
        if self._database is None:
            return Loaded([], [])
        # After a failover, the pool may lead to a database that lacks this writer's last commits.
        async with self._database.pooled() as connection:
            return await self._loader.load(connection, streams, self.term, self._appender.position)

    async def heads(self, books: Collection[str]) -> dict[str, Head]:
        query = "SELECT book, sequence, recorded_at, hash FROM books WHERE book = ANY(%s)"
        return {book: Head(*head) for book, *head in await self._fetch(query, [list(books)])}

    async def append(self, rows: Iterable[Row]) -> None:
        """Append in one transaction. The trigger `fence()` rejects a stale writer."""
        with bounded(self._connection):
            try:
                appended = await self._appender.append(self.term, rows)
            except (psycopg.IntegrityError, psycopg.DataError) as error:
                # A newer writer's events can break a unique constraint before the fence runs.
                await self.check_fence()
                raise BatchRejectedError(error.diag.constraint_name or "bad data") from None
            except psycopg.Error as error:
                if error.sqlstate == _FENCED:
                    raise FencedError(str(error.diag.message_primary)) from None
                raise
        # The mark moves after the commit, or a failover could find it ahead of a complete log.
        if self._high_water and appended:
            last = appended[-1]
            self._high_water.advance(HighWater(self.epoch, last.position, last.hash))
            if any(row.topic == _EXPORTED for row in appended):
                await self._high_water.flush()

    async def check_fence(self) -> None:
        await self._fenced("SELECT 1 FROM shard")

    async def renew(self) -> None:
        await self._fenced(
            "UPDATE shard SET lease_until = clock_timestamp() + lease", "RETURNING 1"
        )
        if self._high_water:
            self._high_water.flush_soon()

    async def query_under_lease(
        self, query: str, parameters: Sequence[Any] = ()
    ) -> tuple[Any, ...]:
        """Run a query that returns one row unless the term is stale. It is safe during an append.

        Lease renewals use this, because they must not wait for a pool that reads have filled.
        """
        with bounded(self._connection):
            row = await (await self._connection.execute(query, parameters)).fetchone()
        if row is None:
            raise FencedError("The lease term is stale.")
        return row

    async def allow_copying(self, epoch: int) -> None:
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
        # `executemany` is avoided because it turns a cancellation into a different error.
        with bounded(self._connection):
            await self._cursor.execute(
                "INSERT INTO snapshots"
                " SELECT * FROM unnest(%s::text[], %s::bigint[], %s::text[], %s::bytea[])"
                " ON CONFLICT (stream) DO UPDATE"
                " SET version = excluded.version, topic = excluded.topic, state = excluded.state",
                [list(column) for column in zip(*latest, strict=True)],
            )

    async def end(self) -> None:
        if self._high_water:
            self._high_water.close()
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
