"""Purges the inbox, counts unfinished webhooks, and stores the sweeps' progress."""

from collections.abc import Sequence
from typing import NamedTuple

from psycopg import AsyncConnection

from domain.core.values import Instant
from infra.inbox.replication import PARTITIONED
from infra.inbox.store import CLOSE, FIRST_DATED_NUMBER, IS_FINISHED
from infra.postgres.database import Database
from orchestration.webhooks.sweeps import Kind, Progress

_PURGE_BATCH = 2_000
_DROP_SECONDS = 60.0

UNFINISHED = """
SELECT provider, state, count(*), min(received_at) FROM (
    SELECT provider, state, received_at FROM inbox_unfinished
    WHERE (due_at IS NOT NULL AND state = 'waiting') OR state IN ('paused', 'dead')
    UNION ALL SELECT provider, 'waiting', received_at FROM inbox_spool
) AS webhooks GROUP BY provider, state
"""

# Numbers rise with time, so no index on the time is needed.
_CLOSE_EXPIRED = CLOSE.format(
    which=f"""received_at < %(before)s AND number = ANY(ARRAY(
        SELECT number FROM inbox_unfinished WHERE {IS_FINISHED} ORDER BY number LIMIT %(most)s
    ))""",
    state="closed.state",
)
# An earlier release's payloads share one partition, which could be dropped only with the newest.
_DELETE_UNDATED = f"""
DELETE FROM inbox_payloads WHERE number < {FIRST_DATED_NUMBER} AND number = ANY(ARRAY(
    SELECT number FROM (
        SELECT number FROM inbox_payloads AS body WHERE number < {FIRST_DATED_NUMBER}
          AND (SELECT true FROM inbox_unfinished WHERE number = body.number) IS NULL
        ORDER BY number LIMIT %(most)s
    ) AS oldest
    WHERE (SELECT received_at FROM inbox_events WHERE number = oldest.number) < %(before)s
))
"""
_PARTITIONS = """
SELECT relname FROM pg_inherits JOIN pg_class ON oid = inhrelid WHERE inhparent = %s::regclass
"""


async def purge(database: Database, *, payloads_before: Instant, ids_before: Instant) -> None:
    """Unfinished webhooks, such as dead letters, are kept whatever their age."""
    # Closing comes first, so that no webhook can become due again after its payload is gone.
    for statement in (_CLOSE_EXPIRED, _DELETE_UNDATED):
        changed = _PURGE_BATCH
        while changed == _PURGE_BATCH:
            async with database.pooled() as connection:
                values = {"before": payloads_before, "most": _PURGE_BATCH}
                changed = (await connection.execute(statement, values)).rowcount
    for table, before in zip(PARTITIONED, (payloads_before, ids_before), strict=True):
        for partition in await database.fetch_column(_PARTITIONS, [table]):
            async with database.pooled(_DROP_SECONDS) as connection:
                await connection.execute(
                    "SELECT drop_inbox_partition(%s, %s, %s)", [table, partition, before]
                )


async def keep_partitions(connection: AsyncConnection, schema: str) -> None:
    """No partition is dropped while this connection is open."""
    name = f"{schema} inbox partitions"
    await connection.execute("SELECT pg_advisory_lock_shared(hashtext(%s))", [name])


class Unfinished(NamedTuple):
    provider: str
    state: str
    webhooks: int
    oldest_at: Instant


async def unfinished(databases: Sequence[Database]) -> list[Unfinished]:
    totals: dict[tuple[str, str], tuple[int, Instant]] = {}
    for database in databases:
        for provider, state, count, at in await database.fetch_all(UNFINISHED):
            others, oldest_at = totals.get((provider, state), (0, at))
            totals[provider, state] = others + count, min(oldest_at, at)
    return [Unfinished(*key, *total) for key, total in sorted(totals.items())]


class PostgresBookmarks:
    """Stores how far each sweep of a provider's events has got."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def progress(self, provider: str, kind: Kind) -> Progress | None:
        row = await self._database.fetch_one(
            "SELECT reached, until FROM inbox_sweeps WHERE provider = %s AND kind = %s",
            [provider, kind],
        )
        return Progress._make(row) if row else None

    async def record(self, provider: str, kind: Kind, progress: Progress) -> None:
        await self._database.run(
            "INSERT INTO inbox_sweeps VALUES (%s, %s, %s, %s) ON CONFLICT (provider, kind)"
            " DO UPDATE SET reached = excluded.reached, until = excluded.until",
            [provider, kind, *progress],
        )
