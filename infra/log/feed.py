"""Reading the log: the shard's feed in order, or the history of a few aggregates."""

import asyncio
from collections.abc import AsyncIterator, Collection

from psycopg import AsyncConnection

from infra.log.rows import COLUMNS, Row


async def feed_position(connection: AsyncConnection) -> int:
    cursor = await connection.execute("SELECT position FROM shard")
    ((position,),) = await cursor.fetchall()
    return int(position)


async def released_position(connection: AsyncConnection) -> int:
    """The feed's position, once a home's writer is no longer holding it back for the stream.

    The writer appends or renews its lease only after it has released the batch before.
    """
    query = (
        "SELECT position, lease_until::text,"
        " role = 'home' AND holder IS NOT NULL AND lease_until > clock_timestamp() FROM shard"
    )
    ((position, lease, may_be_held),) = await (await connection.execute(query)).fetchall()
    latest_lease = lease
    while may_be_held and latest_lease == lease:
        await asyncio.sleep(0.05)
        ((_, latest_lease, may_be_held),) = await (await connection.execute(query)).fetchall()
    return int(position)


async def read_feed(connection: AsyncConnection, after: int, until: int) -> list[Row]:
    cursor = await connection.execute(
        f"SELECT {COLUMNS} FROM events WHERE position > %s AND position <= %s ORDER BY position",
        [after, until],
        binary=True,
    )
    return list(map(Row._make, await cursor.fetchall()))


async def stream_feed(
    connection: AsyncConnection, after: int, until: int, step: int = 5_000
) -> AsyncIterator[list[Row]]:
    for start in range(after, until, step):
        yield await read_feed(connection, start, min(start + step, until))


async def read_streams(
    connection: AsyncConnection, streams: Collection[str], until: int
) -> list[Row]:
    # The bound is kept from the planner, which would otherwise be tempted by the feed's index.
    cursor = await connection.execute(
        f"SELECT {COLUMNS} FROM events WHERE stream = ANY(string_to_array(%s, ' '))"
        " AND position + 0 <= %s",
        [" ".join(streams), until],
        binary=True,
    )
    return sorted(map(Row._make, await cursor.fetchall()))
