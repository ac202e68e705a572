"""Where in the feed keys were revoked, so that one question tells whether any key has been."""

from psycopg import AsyncConnection

from domain.keys import KeyRevoked
from projections.model import Batch, ReadModel, insert

_SCHEMA = "CREATE TABLE revocations (position bigint PRIMARY KEY);"


async def _project(batch: Batch) -> None:
    await insert(batch, "revocations", [{"position": e.position} for e in batch.events(KeyRevoked)])


MODEL = ReadModel(_SCHEMA, _project)


async def stamp_of_keys(connection: AsyncConnection) -> object:
    """While it stays the same, no key has gone. A new term counts: the log may have lost one."""
    cursor = await connection.execute(
        "SELECT epoch, term, (SELECT max(position) FROM revocations) FROM shard"
    )
    return await cursor.fetchone()
