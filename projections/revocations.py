"""The log positions of key revocations, so that one query shows whether a cached key is stale."""

from psycopg import AsyncConnection

from domain.merchants.keys import KeyRevoked
from projections.model import Batch, ReadModel, insert

_SCHEMA = "CREATE TABLE revocations (position bigint PRIMARY KEY);"

_MOST_UNPROJECTED = 20_000
# A packed event has its topic in its sample.
_MARKER = """
SELECT epoch, term, greatest((SELECT max(position) FROM revocations), (
    SELECT max(position) FROM event_log
    WHERE position > checkpoint.position AND position <= shard.position AND (
        topic = %(topic)s
        OR sample = ANY(ARRAY(SELECT number FROM event_samples WHERE topic = %(topic)s))
    )
)) FROM shard, checkpoint
WHERE checkpoint.version = %(version)s AND shard.position - checkpoint.position <= %(most)s
"""


async def _project(batch: Batch) -> None:
    await insert(batch, "revocations", [{"position": e.position} for e in batch.events(KeyRevoked)])


MODEL = ReadModel(_SCHEMA, _project)


async def revocation_marker(connection: AsyncConnection, version: str) -> object | None:
    """A value that changes whenever a key may have become invalid.

    It includes the epoch and term, because a key can also be lost with the end of the log. It needs
    no fresh read, but is None unless read models of this version are close to the log's end.
    """
    values = {"version": version, "topic": KeyRevoked.topic, "most": _MOST_UNPROJECTED}
    return await (await connection.execute(_MARKER, values)).fetchone()
