"""Keeps a restored copy from serving until it is checked, and its original from serving again.

If two copies of one ledger served, each would charge, refund and pay out.
"""

import secrets
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import psycopg
from psycopg import AsyncConnection, sql

from domain.core.values import Instant
from infra.event_store.high_water import HighWaterFiles, Shortfall, shortfall
from infra.postgres.database import Database
from infra.regions.shard_state import NEW_TERM
from infra.regions.tables import continue_sequences, set_triggers
from infra.settings.base import SettingsError


class Restoration(NamedTuple):
    """Why a database may not serve: it is a held copy, or an original that a copy superseded."""

    state: Literal["held", "superseded"]
    copy: str
    origin: str | None
    stopped_at: Instant | None
    cause: str | None = None

    @property
    def why_not_served(self) -> str:
        if self.state == "superseded":
            return "A restored copy has taken this installation's place. It must not be used again."
        what = self.cause or "This is a restored copy."
        return f"{what} It is held until `counterfoil restored release`."


async def restoration_in(connection: AsyncConnection) -> Restoration | None:
    try:
        cursor = await connection.execute(
            # The doctor migrates nothing, so it may meet a table that has no `cause` yet.
            "SELECT state, copy, origin, stopped_at, to_json(restoration) ->> 'cause'"
            " FROM restoration WHERE state <> 'released'"
        )
    except psycopg.errors.UndefinedTable:
        # It is not migrated yet.
        return None
    row = await cursor.fetchone()
    return Restoration._make(row) if row else None


async def restoration_of(databases: Sequence[Database]) -> Restoration | None:
    """None if the installation may serve. One held shard holds them all."""
    for database in databases:
        async with database.pooled() as connection:
            if found := await restoration_in(connection):
                return found
    return None


async def hold_if_behind(
    databases: Sequence[Database], marks: Sequence[HighWaterFiles], now: Instant
) -> None:
    """Hold an installation whose log is behind its high-water mark, in any shard."""
    if not await shortfalls(databases, marks):
        return
    async with databases[0].own_connection() as connection:
        # Every process detects the shortfall, and this lock lets only one of them act on it.
        name = f"{databases[0].schema}_hold"
        await connection.execute("SELECT pg_advisory_lock(hashtext(%s))", [name])
        if not (found := await shortfalls(databases, marks)):
            return
        times = [each.since for each in found.values() if each.since is not None]
        if len(times) < len(found):
            raise SettingsError(
                f"{describe(found)} Point the settings at the right database, or restore a backup."
            )
        await hold(databases, marks, min(times), now, "system", cause=describe(found))


async def shortfalls(
    databases: Sequence[Database], marks: Sequence[HighWaterFiles]
) -> dict[int, Shortfall]:
    found = {}
    for number, (database, files) in enumerate(zip(databases, marks, strict=True)):
        if mark := files.read():
            async with database.pooled() as connection:
                if behind := await shortfall(connection, mark):
                    found[number] = behind
    return found


def describe(found: Mapping[int, Shortfall]) -> str:
    shards = "; ".join(f"in shard {number}, {each}" for number, each in found.items())
    return f"The database is behind its high-water mark, so it was taken back in time: {shards}."


async def hold(
    databases: Sequence[Database],
    marks: Sequence[HighWaterFiles],
    since: Instant,
    now: Instant,
    actor: str,
    *,
    origin: str | None = None,
    cause: str | None = None,
) -> None:
    """Hold a copy, unpair it from any other region, and start a new epoch.

    Its next events reuse sequence numbers of the original's. Without a new epoch, Kafka consumers
    would drop them as duplicates.
    """
    marked = [mark.epoch + 1 for files in marks if (mark := files.read())]
    epoch = max([await next_epoch(databases), *marked])
    held = Restoration("held", secrets.token_hex(8), origin, None, cause)
    for database in databases:
        async with database.pooled(None) as connection, connection.transaction():
            await begin_epoch(connection, database.schema, epoch, actor, now, None, lossless=False)
            # Since the backup, a session may have been ended and a link used up.
            # The processes that it lists are the original's.
            await connection.execute(
                "DELETE FROM console_sessions; DELETE FROM console_links;"
                " DELETE FROM serving_processes"
            )
            await _mark(connection, held, since, now, actor)


async def next_epoch(databases: Sequence[Database]) -> int:
    epochs = []
    for database in databases:
        rows = await database.fetch_all(
            "SELECT greatest(shard.epoch, promised) + 1 FROM shard, region"
        )
        epochs += [int(epoch) for (epoch,) in rows]
    return max(epochs)


async def begin_epoch(
    connection: AsyncConnection,
    schema: str,
    epoch: int,
    actor: str,
    now: Instant,
    position: int | None,
    *,
    lossless: bool,
) -> None:
    """Without `position`, the cut is at the log's end."""
    await _stand_alone(connection, schema, epoch)
    await connection.execute(
        "INSERT INTO cuts SELECT %s, cut, (SELECT json_strip_nulls(coalesce(json_object_agg(book, ("
        " SELECT sequence FROM event_log WHERE book_key(stream) = book_key(book)"
        " AND position + 0 <= cut ORDER BY sequence DESC LIMIT 1)), '{}')) FROM books), %s, %s, %s"
        " FROM (SELECT coalesce(%s, position) AS cut FROM shard) AS given",
        [epoch, lossless, actor, now, position],
    )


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
    """Make the original refuse every append. That also stops provider calls, which need one."""
    for database in databases:
        async with database.pooled() as connection, connection.transaction():
            if (found := await restoration_in(connection)) and found.state == "superseded":
                continue
            await connection.execute(f"UPDATE shard SET role = 'deposed', {NEW_TERM}")
            await _mark(connection, Restoration("superseded", copy, None, now), now, now, actor)


async def _mark(
    connection: AsyncConnection, mark: Restoration, since: Instant, now: Instant, actor: str
) -> None:
    """Also records a loss, which freezes payouts: the command line can export them without a
    server.
    """
    await connection.execute("DELETE FROM restoration")
    await connection.execute(
        "INSERT INTO restoration (state, copy, origin, stopped_at, cause, actor, at)"
        " VALUES (%s, %s, %s, %s, %s, %s, %s)",
        [*mark, actor, now],
    )
    await connection.execute(
        "INSERT INTO losses (until, since, actor) VALUES (%s, %s, %s)", [now, since, actor]
    )


async def note_original_stopped(databases: Sequence[Database], now: Instant) -> None:
    for database in databases:
        await database.run("UPDATE restoration SET stopped_at = %s", [now])


async def release(databases: Sequence[Database], copy: str, now: Instant, actor: str) -> None:
    for database in databases:
        await database.run(
            "WITH released AS (UPDATE restoration SET state = 'released'"
            " WHERE state = 'held' AND copy = %s RETURNING 1)"
            " UPDATE losses SET checked_at = %s, checked_by = %s"
            " WHERE checked_at IS NULL AND EXISTS (SELECT FROM released)",
            [copy, now, actor],
        )
