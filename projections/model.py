"""What a read model is: some tables, and a function from a stretch of the feed to their rows.

The rows must not depend on where one batch ends and the next begins. A rebuild cuts the feed
differently, and `audit verify` compares the two.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import orjson
from psycopg import AsyncConnection

from domain.events import Event, State
from domain.values import Instant

Kind = TypeVar("Kind", bound=Event)
Kind_co = TypeVar("Kind_co", bound=Event, covariant=True)


class Logged(NamedTuple, Generic[Kind_co]):
    position: int
    book: str
    sequence: int
    recorded_at: Instant
    stream: str
    actor: str
    event: Kind_co


class Batch(Protocol):
    @property
    def connection(self) -> AsyncConnection: ...

    def events(self, *kinds: type[Kind]) -> list[Logged[Kind]]:
        """The batch's events of these classes and their subclasses, in order."""

    def changed(self, kind: type[State]) -> Mapping[str, State]:
        """The aggregates of one kind that the batch changed, as it left them. Not balances."""

    async def states(self, streams: Collection[str]) -> Mapping[str, Any]:
        """Any aggregates but balances, as they stood at the batch's end."""


class ReadModel(NamedTuple):
    schema: str
    project: Callable[[Batch], Awaitable[None]]
    revision: int = 1
    """Raise it when the same log would give other rows. A change of `schema` counts by itself."""


async def insert(
    batch: Batch, table: str, rows: Sequence[Mapping[str, Any]], on_conflict: str = ""
) -> None:
    if rows:
        await batch.connection.execute(
            f"INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, %b::json)"
            f" {on_conflict}",
            [orjson.dumps(rows).decode()],
        )


async def upsert(
    batch: Batch,
    table: str,
    rows: Sequence[Mapping[str, Any]],
    *,
    key: Sequence[str] = ("id",),
    first_only: Collection[str] = (),
) -> None:
    """Insert or replace rows. The columns in `first_only` keep the value they were first given."""
    if rows:
        changing = (column for column in rows[0] if column not in key and column not in first_only)
        assignments = ", ".join(f"{column} = excluded.{column}" for column in changing)
        await insert(
            batch, table, rows, f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {assignments}"
        )
