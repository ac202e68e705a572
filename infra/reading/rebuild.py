"""Rebuilding the read models beside the live ones, and swapping them in."""

from collections.abc import Callable

import psycopg
from psycopg import AsyncConnection, sql

from infra.database import Database
from infra.log.feed import feed_position
from infra.reading.projector import Projector, create_tables
from projections.catalog import VERSION

Progress = Callable[[int, int], None]

_CLOSE_ENOUGH = 2_000


async def checkpoint(connection: AsyncConnection) -> int | None:
    """How far the read models are, or `None` if there are none that this release can use."""
    try:
        async with connection.transaction():
            cursor = await connection.execute(
                "SELECT position FROM checkpoint WHERE version = %s AND position >= 0", [VERSION]
            )
            row = await cursor.fetchone()
    except psycopg.errors.UndefinedTable:
        return None
    return int(row[0]) if row else None


async def project_up_to(projector: Projector, until: int, progress: Progress | None) -> None:
    while projector.position < until:
        await projector.step(until)
        if progress:
            progress(projector.position, until)


async def rebuild(
    database: Database, progress: Progress | None = None, *, only_if_needed: bool = False
) -> int:
    """Returns how many events the read models then hold."""
    live = sql.Identifier(database.read_schema)
    fresh_name = f"{database.schema}_rebuild"
    fresh, retired = sql.Identifier(fresh_name), sql.Identifier(f"{database.schema}_retired")
    async with database.own_connection() as connection:
        await connection.execute("SELECT pg_advisory_lock(hashtext(%s))", [fresh_name])
        if only_if_needed and (position := await checkpoint(connection)) is not None:
            return position
        leftovers = sql.SQL("DROP SCHEMA IF EXISTS {0}, {1} CASCADE; CREATE SCHEMA {0}")
        await connection.execute(leftovers.format(fresh, retired))
        await database.use_models(connection, fresh_name)
        await create_tables(connection)

        projector = Projector(connection, 0)
        while (until := await feed_position(connection)) - projector.position > _CLOSE_ENOUGH:
            await project_up_to(projector, until, progress)

        async with connection.transaction():
            cursor = await connection.execute(
                "SELECT to_regclass(%s) IS NOT NULL, to_regnamespace(%s) IS NOT NULL",
                [f"{live.as_string()}.checkpoint", live.as_string()],
            )
            ((has_checkpoint, has_schema),) = await cursor.fetchall()
            if has_checkpoint:
                # Stops the live projector, so that the new tables cannot be behind the old ones,
                # and makes a batch that it has waiting fail rather than land in the new tables.
                await connection.execute(
                    sql.SQL("UPDATE {}.checkpoint SET position = -1").format(live)
                )
            await project_up_to(projector, await feed_position(connection), progress)
            rename = sql.SQL("ALTER SCHEMA {} RENAME TO {}")
            if has_schema:
                await connection.execute(rename.format(live, retired))
            await connection.execute(rename.format(fresh, live))
        await _drop_tables(connection, f"{database.schema}_retired")
        return projector.position


async def _drop_tables(connection: AsyncConnection, schema: str) -> None:
    """One at a time: holding one table while waiting for another could deadlock with a read."""
    cursor = await connection.execute(
        "SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema]
    )
    for (table,) in await cursor.fetchall():
        await connection.execute(sql.SQL("DROP TABLE {}").format(sql.Identifier(schema, table)))
    await connection.execute(sql.SQL("DROP SCHEMA IF EXISTS {}").format(sql.Identifier(schema)))
