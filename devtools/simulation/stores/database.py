"""One shard's simulated database, with the methods that the product calls on a real one."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from devtools.simulation.stores import recovery, statements
from devtools.simulation.stores.state import DatabaseState, change_in, line_of
from infra.event_store.rows import Row
from infra.postgres.database import Pooled


class Cursor(NamedTuple):
    rows: list[tuple[Any, ...]]

    @property
    def rowcount(self) -> int:
        return len(self.rows)

    async def fetchall(self) -> list[tuple[Any, ...]]:
        return self.rows

    async def fetchone(self) -> tuple[Any, ...] | None:
        return self.rows[0] if self.rows else None


class Database(DatabaseState, Pooled):
    """It is also its own connection.

    Getting one takes a round trip, and what is then done on it is done at once.
    """

    schema = "simulated"

    @asynccontextmanager
    async def pooled(self, seconds: float | None = None) -> AsyncIterator["Database"]:
        await self.reach()
        yield self

    own_connection = pooled

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """Only carried rows are written before a statement that can fail, so only they wait."""
        self._uncommitted = []
        yield
        for row in self._uncommitted:
            self.inbox.apply(row)

    async def execute(self, query: str, parameters: Any = None, **_: object) -> Cursor:
        if meaning := recovery.meaning_of(query):
            return Cursor(meaning(self, parameters) or [])
        return Cursor(statements.run(self, query, parameters))

    async def feed_position(self) -> int:
        return self.log.position

    async def read_feed(self, after: int, until: int) -> list[Row]:
        return self.log.rows[after:until]

    async def apply_lines(self, tables: object, lines: Iterable[str]) -> None:
        """The inbox is the only table that a run carries to its standby."""
        self._uncommitted += map(change_in, lines)

    def dump_tables(self) -> tuple[int, list[str]]:
        ((parcel,),) = statements.run(self, "SELECT pack()", ())
        return parcel, list(map(line_of, self.inbox.contents()))

    async def load_tables(self, tables: object, dumped: tuple[int, list[str]]) -> int:
        self._uncommitted += [(key, None) for key in self.inbox.spool]
        await self.apply_lines(tables, dumped[1])
        return dumped[0]
