"""Loads small aggregates straight from the log, without the writer or the read models."""

from collections.abc import Callable

from psycopg import AsyncConnection

from domain.core.decision import Decision, NotLoadedError, Result
from domain.core.events import Aggregate, Fact, State, fold
from domain.core.policy import Policy
from domain.core.values import Instant
from infra.event_store.feed import select_rows
from infra.event_store.mapper import decode
from orchestration.traffic import NoTraffic


async def folded(connection: AsyncConnection, stream: str, kind: type[State]) -> State | None:
    aggregate = await _load(connection, stream)
    return aggregate.state if aggregate and isinstance(aggregate.state, kind) else None


async def ask(
    connection: AsyncConnection, question: Callable[[Decision], Result], now: Instant
) -> Result:
    """Run a read-only domain function that needs no settings, loading each stream that it reads."""
    loaded: dict[str, Aggregate | None] = {}

    def read(stream: str) -> Aggregate | None:
        if stream not in loaded:
            raise NotLoadedError([stream])
        return loaded[stream]

    while True:
        try:
            return question(Decision(read, now, Policy(providers={}), NoTraffic()))
        except NotLoadedError as error:
            for stream in error.streams:
                loaded[stream] = await _load(connection, stream)


async def _load(connection: AsyncConnection, stream: str) -> Aggregate | None:
    aggregate = None
    for row in await select_rows(connection, "SELECT * FROM stream_rows(ARRAY[%s])", [stream]):
        aggregate = fold(aggregate, Fact(stream, row.version, decode(row.topic, row.state)))
    return aggregate
