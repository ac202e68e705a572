"""Reads the log, either as the feed (all of a shard's events in order) or by stream."""

import asyncio
from collections.abc import AsyncIterator, Collection

from psycopg import AsyncConnection
from psycopg.abc import Params

from infra.event_store.packing import TO_UNPACK, unpack
from infra.event_store.rows import Row


async def feed_position(connection: AsyncConnection) -> int:
    cursor = await connection.execute("SELECT position FROM shard")
    ((position,),) = await cursor.fetchall()
    return int(position)


async def released_position(connection: AsyncConnection, at_least: int) -> int:
    """How far the feed may be shown, once that is as far as the committed position `at_least`.

    A home's writer holds committed batches back until Kafka has them.
    """
    query = (
        "SELECT position, least(released, position),"
        " role = 'home' AND holder IS NOT NULL AND lease_until > clock_timestamp() FROM shard"
    )
    while True:
        ((position, released, may_be_held),) = await (await connection.execute(query)).fetchall()
        if not may_be_held:
            return int(position)
        if released >= min(at_least, position):
            return int(released)
        await asyncio.sleep(0.05)


async def read_feed(connection: AsyncConnection, after: int, until: int) -> list[Row]:
    query = "SELECT * FROM event_log WHERE position > %s AND position <= %s"
    return await select_rows(connection, query, [after, until])


async def read_rows(connection: AsyncConnection, after: int, most: int) -> list[Row]:
    """The next rows of the feed. It does not check for gaps."""
    query = "SELECT * FROM event_log WHERE position > %s ORDER BY position LIMIT %s"
    return await select_rows(connection, query, [after, most])


async def stream_feed(
    connection: AsyncConnection, after: int, until: int, step: int = 5_000
) -> AsyncIterator[list[Row]]:
    for start in range(after, until, step):
        yield await read_feed(connection, start, min(start + step, until))


async def read_streams(
    connection: AsyncConnection, streams: Collection[str], until: int | None = None
) -> list[Row]:
    query = (
        "SELECT * FROM stream_rows(string_to_array(%s, ' '))"
        " WHERE position <= coalesce(%s::bigint, position)"
    )
    return await select_rows(connection, query, [" ".join(streams), until])


async def select_rows(connection: AsyncConnection, query: str, values: Params) -> list[Row]:
    """The events, in the feed's order, for a query that gives rows of `event_log`."""
    cursor = connection.cursor(binary=True, row_factory=lambda _: unpack)
    await cursor.execute(TO_UNPACK.format(query), values)
    return sorted(await cursor.fetchall())
