"""Rebuilding the read models beside the live ones, and swapping them in."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import psycopg
import structlog
from psycopg import AsyncConnection, sql

from infra.event_store.feed import released_position
from infra.postgres.database import Database
from infra.postgres.locks import exclusive_lock
from infra.projector.chains import DamagedLogError, Problem, recorded_heads
from infra.projector.projector import create_tables
from infra.projector.replay import Progress, Replay
from orchestration.ports import UnavailableError
from projections.catalog import MODELS, VERSION

log = structlog.get_logger()

_CLOSE_ENOUGH = 2_000
_WORTH_ANALYZING = 10_000
_SWAP_RETRY_SECONDS = 1.0


async def checkpoint(connection: AsyncConnection) -> int | None:
    """The read models' position, or `None` if there are none that this release can use."""
    try:
        cursor = await connection.execute(
            "SELECT position FROM checkpoint WHERE version = %s AND position >= 0", [VERSION]
        )
    except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn):
        return None
    row = await cursor.fetchone()
    return int(row[0]) if row else None


@asynccontextmanager
async def frozen_read_models(
    connection: AsyncConnection, schema: str | None = None
) -> AsyncIterator[int]:
    """A transaction in which the read models do not change. It yields their position.

    A snapshot alone is not enough: after a swap it would see tables that were half filled when it
    was taken. So a lock is taken before the snapshot, and only a swap waits for that lock. `schema`
    names the live schema, for a connection whose search path leads elsewhere.
    """
    table = sql.Identifier(*filter(None, (schema, "checkpoint")))
    begin = sql.SQL("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; LOCK {} IN ROW SHARE MODE")
    async with connection.transaction():
        await connection.execute(begin.format(table))
        query = sql.SQL("SELECT coalesce(max(position), 0) FROM {}").format(table)
        ((position,),) = await (await connection.execute(query)).fetchall()
        yield position


async def rebuild(
    database: Database, progress: Progress | None = None, *, only_if_needed: bool = False
) -> int:
    """Returns how many events the read models then hold. Refuses a damaged log."""
    fresh, retired = f"{database.schema}_rebuild", f"{database.schema}_retired"
    async with exclusive_lock(database, "rebuild") as lock, lock.connection() as connection:
        projected = await checkpoint(connection)
        if only_if_needed and projected is not None:
            return projected
        await drop_schema(connection, retired)
        await new_schema(connection, fresh)
        try:
            async with AsyncExitStack() as stack:
                outputs = [await stack.enter_async_context(lock.connection()) for _ in MODELS]
                for output in outputs:
                    await database.use_models(output, fresh)
                    # The swap's commit flushes all that went before it.
                    await output.execute("SET synchronous_commit = off")
                await create_tables(outputs[0])
                replay = Replay(connection, {c: [m] for c, m in zip(outputs, MODELS, strict=True)})
                await _load(connection, replay, projected, progress)
                if replay.position > _WORTH_ANALYZING:
                    await _analyze(connection, fresh)
                while not await _swap(connection, replay, database.read_schema, fresh, retired):
                    log.warning("swap_waiting", why="a report or an audit is reading the models")
                    await asyncio.sleep(_SWAP_RETRY_SECONDS)
        except DamagedLogError:
            await drop_schema(connection, fresh)
            raise
        await drop_schema(connection, retired)
        return replay.position


async def _load(
    connection: AsyncConnection, replay: Replay, projected: int | None, progress: Progress | None
) -> None:
    position, heads = await recorded_heads(connection)
    await replay.run(position, progress)
    replay.chains.compare_heads(heads)
    replay.chains.raise_first()
    if projected is not None and projected > position:
        raise DamagedLogError(ahead_of_log(projected, position))


def ahead_of_log(projected: int, position: int) -> Problem:
    detail = (
        f"The read models hold {projected:,} events and the log only {position:,}: the log has "
        "lost its end, or else their table `checkpoint` is wrong and should be emptied."
    )
    return Problem("broken_feed", detail, table="checkpoint")


async def _analyze(connection: AsyncConnection, schema: str) -> None:
    """Collect statistics from a small sample, so that the first queries get good plans."""
    await connection.execute("SET default_statistics_target = 5")
    for table in await _tables(connection, schema):
        await connection.execute(sql.SQL("ANALYZE {}").format(table))


async def _swap(
    connection: AsyncConnection, replay: Replay, live: str, fresh: str, retired: str
) -> bool:
    """Returns False if a long read blocks the swap. Waiting would stall the live projector."""
    lock, rename = sql.SQL("LOCK {} IN {} MODE"), sql.SQL("ALTER SCHEMA {} RENAME TO {}")
    live_checkpoint = sql.Identifier(live, "checkpoint")
    while True:
        began_at = replay.position
        await replay.run(await released_position(connection, began_at))
        if replay.position - began_at <= _CLOSE_ENOUGH:
            break
    try:
        async with connection.transaction():
            # If this process freezes, the server drops its locks before waiting reads time out.
            await connection.execute(
                "SET LOCAL lock_timeout = '500ms';"
                "SET LOCAL idle_in_transaction_session_timeout = '4s'"
            )
            cursor = await connection.execute(
                "SELECT to_regclass(%s) IS NOT NULL, to_regnamespace(%s) IS NOT NULL",
                [live_checkpoint.as_string(), sql.Identifier(live).as_string()],
            )
            ((has_checkpoint, has_schema),) = await cursor.fetchall()
            if has_checkpoint:
                # Stops the live projector, so that the new tables cannot be behind the old ones.
                await connection.execute(lock.format(live_checkpoint, sql.SQL("EXCLUSIVE")))
                query = sql.SQL("SELECT least(max(c.position), max(s.position)) FROM {} c, shard s")
                cursor = await connection.execute(query.format(live_checkpoint))
                ((projected,),) = await cursor.fetchall()
                await replay.run(projected or 0)
            # PostgreSQL announces a rename before it frees locks. With this lock, nobody reads the
            # new position while another connection may still be using the old tables.
            await connection.execute(
                lock.format(sql.Identifier(fresh, "checkpoint"), sql.SQL("ACCESS EXCLUSIVE"))
            )
            for old, new in [(live, retired), (fresh, live)] if has_schema else [(fresh, live)]:
                await connection.execute(rename.format(sql.Identifier(old), sql.Identifier(new)))
    except psycopg.errors.LockNotAvailable:
        return False
    except psycopg.errors.IdleInTransactionSessionTimeout as error:
        raise UnavailableError("The swap took too long, so nothing was changed.") from error
    return True


async def new_schema(connection: AsyncConnection, schema: str) -> None:
    await drop_schema(connection, schema)
    await connection.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(schema)))


async def drop_schema(connection: AsyncConnection, schema: str) -> None:
    """Drop one view or table at a time: locking several could deadlock with a read."""
    cursor = await connection.execute(
        "SELECT viewname FROM pg_views WHERE schemaname = %s", [schema]
    )
    for (view,) in await cursor.fetchall():
        drop = sql.SQL("DROP VIEW IF EXISTS {} CASCADE")
        await connection.execute(drop.format(sql.Identifier(schema, view)))
    for table in await _tables(connection, schema):
        await connection.execute(sql.SQL("DROP TABLE IF EXISTS {} CASCADE").format(table))
    await connection.execute(
        sql.SQL("DROP SCHEMA IF EXISTS {} CASCADE").format(sql.Identifier(schema))
    )


async def _tables(connection: AsyncConnection, schema: str) -> list[sql.Identifier]:
    cursor = await connection.execute(
        "SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema]
    )
    return [sql.Identifier(schema, table) for (table,) in await cursor.fetchall()]
