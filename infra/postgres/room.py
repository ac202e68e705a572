"""How many connections the shards' servers have room for."""

from collections import Counter
from contextlib import suppress

from infra.postgres.database import Database, bounded
from infra.settings.installation import Installation
from orchestration.ports import UnavailableError

# The writer, the projector, the self-check and a listener each have a connection of their own.
_OUTSIDE_THE_POOLS = 4


async def room_for_pools(installation: Installation) -> int | None:
    """How many pooled connections one `serve` may have to each shard. None if no server answers.

    It takes at most half of a server's limit, which leaves room for commands and a second `serve`.
    """
    settings = installation.settings.database
    shards = Counter[tuple[object, int]]()
    for number in range(settings.shard_count):
        with installation.database(number) as conninfo, suppress(UnavailableError):
            database = Database(conninfo, settings.schema_of(number))
            async with database.own_connection() as connection:
                with bounded(connection):
                    # Shards that share a server may have different URLs, but not start times.
                    cursor = await connection.execute(
                        "SELECT pg_postmaster_start_time(), current_setting('max_connections')::int"
                    )
                    shards.update(await cursor.fetchall())
    rooms = (most // 2 // count - _OUTSIDE_THE_POOLS for (_, most), count in shards.items())
    return min(rooms, default=None)
