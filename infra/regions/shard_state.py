"""A shard's role in its own database, and the changes of role."""

import time
from typing import NamedTuple

from psycopg import AsyncConnection

from domain.core.values import SECOND, Duration, Instant
from domain.recovery.regions import Role, ShardPosition
from infra.postgres.database import Database

# This clock keeps counting while the machine is suspended, unlike the monotonic one.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

NEW_TERM = "term = term + 1, holder = NULL, address = NULL, region_until = '-infinity'"


def elapsed() -> float:
    return time.clock_gettime(_CLOCK)


class ShardState(NamedTuple):
    """A shard's role and progress. The regions exchange it as an array, so keep the order.

    `promised` is the highest epoch that a promotion has begun to take. `batch` is the last
    replication batch. `current_at` is when a standby last had everything that the home had.
    """

    role: Role
    epoch: int
    promised: int
    position: int
    batch: int | None
    lease_left: Duration
    current_at: Instant | None

    @property
    def stage(self) -> tuple[Role, int, int]:
        """Every change of role changes this, and no later one changes it back."""
        return self.role, self.epoch, self.promised

    @property
    def mark(self) -> ShardPosition:
        return ShardPosition(self.position, -1 if self.batch is None else self.batch)


async def shard_state_in(connection: AsyncConnection) -> ShardState:
    cursor = await connection.execute(
        "SELECT role, region.epoch, promised, position, parcel, (1e6 * extract(epoch FROM"
        " greatest(region_until, statement_timestamp()) - statement_timestamp()))::bigint,"
        " current_at FROM shard, region"
    )
    (row,) = await cursor.fetchall()
    return ShardState._make(row)


async def read_shard_state(database: Database) -> ShardState:
    return await database.query(shard_state_in)


async def lease_end_of(database: Database) -> float:
    """The end of the region's lease as stored, which only a renewal or a change of role moves."""
    ((until,),) = await database.fetch_all(
        "SELECT extract(epoch FROM region_until)::float8 FROM shard"
    )
    return float(until)


async def depose(database: Database, epoch: int) -> None:
    """Mark a home as replaced by a later epoch. The database then accepts no more events."""
    await database.run(
        f"WITH deposed AS (UPDATE shard SET role = 'deposed', {NEW_TERM}"
        " WHERE role = 'home' AND epoch < %(epoch)s RETURNING 1)"
        " UPDATE region SET promised = %(epoch)s FROM deposed",
        {"epoch": epoch},
    )


class Lease:
    """This process's view of a shard's lease from the witness or the standby."""

    def __init__(self) -> None:
        self._until = 0.0

    @property
    def holds(self) -> bool:
        return elapsed() < self._until

    def extend(self, asked_at: float, length: Duration) -> None:
        """Timed from before the request, so it expires here before it does at the grantor."""
        self._until = max(self._until, asked_at + length / SECOND)

    def give_up(self) -> None:
        self._until = 0.0
