"""One small aggregate straight from the log, which needs neither a writer nor the read models."""

from psycopg import AsyncConnection

from domain.events import Fact, State, fold
from infra.log.mapper import decode


async def folded(connection: AsyncConnection, stream: str, kind: type[State]) -> State | None:
    cursor = await connection.execute(
        "SELECT version, topic, state FROM events WHERE stream = %s ORDER BY version", [stream]
    )
    aggregate = None
    for version, topic, state in await cursor.fetchall():
        aggregate = fold(aggregate, Fact(stream, version, decode(topic, state)))
    return aggregate.state if aggregate and isinstance(aggregate.state, kind) else None
