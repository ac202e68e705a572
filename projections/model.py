"""A read model is a set of tables, and a function that writes a batch of events into them.

The rows must not depend on where one batch ends and the next begins. A rebuild splits the log
differently, and `audit verify` compares the two results.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import orjson
from psycopg import AsyncConnection

from domain.core.events import Event, State
from domain.core.values import Instant

Kind = TypeVar("Kind", bound=Event)
Kind_co = TypeVar("Kind_co", bound=Event, covariant=True)


class Logged(NamedTuple, Generic[Kind_co]):
    """An event, with its position in the log and its other metadata."""

    position: int
    book: str
    sequence: int
    recorded_at: Instant
    stream: str
    actor: str
    event: Kind_co
    version: int
    """Its place in its stream."""


class Batch(Protocol):
    """The events that a read model is given in one transaction."""

    @property
    def connection(self) -> AsyncConnection: ...

    def events(self, *kinds: type[Kind]) -> list[Logged[Kind]]:
        """The batch's events of these classes and their subclasses, in order."""

    def only(self, kind: type[Event]) -> set[str]:
        """The streams whose events in this batch are all of exactly this class."""

    def changed(self, kind: type[State]) -> Mapping[str, State]:
        """The final state of each aggregate of this kind that the batch changed, except
        balances and reserves.
        """

    async def states(self, streams: Collection[str]) -> Mapping[str, Any]:
        """The state of any aggregates, except balances and reserves, at the end of the batch."""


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
