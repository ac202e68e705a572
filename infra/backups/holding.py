"""A restored copy is held until it has been checked, and its original is superseded for good.

Neither may serve meanwhile. Two copies of one ledger would each charge, refund and pay out.
"""

import secrets
from collections.abc import Sequence
from typing import Literal, NamedTuple

import psycopg
from psycopg import AsyncConnection, sql

from domain.values import Instant
from infra.database import Database
from infra.regions.standing import NEW_TERM
from infra.regions.tables import continue_sequences, set_triggers

WHY_NOT_SERVED = {
    "held": "This is a restored copy, held until `counterfoil restored release`.",
    "superseded": "A restored copy has taken this installation's place. It must not be used again.",
}


class Restoration(NamedTuple):
    state: Literal["held", "superseded"]
    copy: str
    origin: str | None
    stopped_at: Instant | None


async def restoration_in(connection: AsyncConnection) -> Restoration | None:
    try:
        cursor = await connection.execute(
            "SELECT state, copy, origin, stopped_at FROM restoration WHERE state <> 'released'"
        )
    except psycopg.errors.UndefinedTable:
        # It is not migrated yet, or a region is rejoining in a fresh schema.
        return None
    row = await cursor.fetchone()
    return Restoration._make(row) if row else None


async def restoration_of(databases: Sequence[Database]) -> Restoration | None:
    """None if it may serve. One shard is enough to hold them all."""
    for database in databases:
        async with database.pooled() as connection:
            if found := await restoration_in(connection):
                return found
    return None


async def hold(
    databases: Sequence[Database], since: Instant, now: Instant, actor: str, origin: str | None
) -> None:
    """The copy stands alone, and writes under a new epoch.

    Its next events take sequences that the original has used. Without the epoch, a reader of the
    stream would drop them as repeats.
    """
    epoch, copy = 1, secrets.token_hex(8)
    for database in databases:
        async with database.pooled() as connection:
            cursor = await connection.execute(
                "SELECT greatest(shard.epoch, promised) + 1 FROM shard, region"
            )
            epoch = max(epoch, *(row[0] for row in await cursor.fetchall()))
    for database in databases:
        async with database.pooled(None) as connection, connection.transaction():
            await _stand_alone(connection, database.schema, epoch)
            # Since the backup, a session may have been ended and a link used up.
            await connection.execute("DELETE FROM console_sessions; DELETE FROM console_links")
            await connection.execute(
                "INSERT INTO cuts SELECT %s, position, (SELECT coalesce("
                " json_object_agg(book, sequence), '{}') FROM books), false, %s, %s FROM shard",
                [epoch, actor, now],
            )
            await _mark(connection, Restoration("held", copy, origin, None), since, now, actor)


async def _stand_alone(connection: AsyncConnection, schema: str, epoch: int) -> None:
    await connection.execute(f"UPDATE shard SET role = 'alone', epoch = %s, {NEW_TERM}", [epoch])
    await connection.execute(
        "UPDATE region SET epoch = %s, promised = %s, parcel = NULL, parcel_streamed = 0,"
        " events_offset = 0, parcels_offset = 0, current_at = NULL, comparison = NULL",
        [epoch, epoch],
    )
    # It may have been a standby, whose triggers are off, or a home, whose changes are noted.
    for table in (await set_triggers(connection, schema, at_home=True)).values():
        await connection.execute(sql.SQL("DROP TRIGGER carried ON {}").format(table.name))
    await continue_sequences(connection, schema)
    await connection.execute(
        "DELETE FROM changes; DELETE FROM parcels;"
        "UPDATE relays SET position = least(relays.position, shard.position) FROM shard"
    )


async def supersede(databases: Sequence[Database], copy: str, now: Instant, actor: str) -> None:
    """From here the database itself refuses every append, and no send can be made without one."""
    for database in databases:
        async with database.pooled() as connection, connection.transaction():
            await connection.execute(f"UPDATE shard SET role = 'deposed', {NEW_TERM}")
            await _mark(connection, Restoration("superseded", copy, None, now), now, now, actor)


async def _mark(
    connection: AsyncConnection, mark: Restoration, since: Instant, now: Instant, actor: str
) -> None:
    """The loss is what freezes payouts, which the command line can export with nothing serving."""
    await connection.execute("DELETE FROM restoration")
    await connection.execute(
        "INSERT INTO restoration (state, copy, origin, stopped_at, actor, at)"
        " VALUES (%s, %s, %s, %s, %s, %s)",
        [*mark, actor, now],
    )
    await connection.execute(
        "INSERT INTO losses (until, since, actor) VALUES (%s, %s, %s)", [now, since, actor]
    )


async def note_original_stopped(databases: Sequence[Database], now: Instant) -> None:
    for database in databases:
        async with database.pooled() as connection:
            await connection.execute("UPDATE restoration SET stopped_at = %s", [now])


async def release(databases: Sequence[Database], copy: str, now: Instant, actor: str) -> None:
    for database in databases:
        async with database.pooled() as connection:
            await connection.execute(
                "WITH released AS (UPDATE restoration SET state = 'released'"
                " WHERE state = 'held' AND copy = %s RETURNING 1)"
                " UPDATE losses SET checked_at = %s, checked_by = %s"
                " WHERE checked_at IS NULL AND EXISTS (SELECT FROM released)",
                [copy, now, actor],
            )
