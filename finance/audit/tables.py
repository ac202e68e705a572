"""Comparing a live table with a replayed one, a slice of its primary key at a time.

Each slice needs a snapshot, and one that stayed open for a whole table would keep PostgreSQL from
cleaning up after the rows that every payment updates.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psycopg
from psycopg import AsyncConnection, sql

from domain.core.ids import singleton_id
from infra.projector.chains import Problem

Key = Sequence[str]

_EXAMPLES = 20
_SHOWN_CHARACTERS = 80
# Every id names its book.
_ID_COLUMNS = ("payment_id", "attempt_id", "id")
# These tables' keys mean nothing to a person.
_KNOWN_BY = {
    "payments": ("id",),
    "attempts": ("id",),
    "unsettled": ("source", "kind"),
    "provider_refs": ("payment_id",),
}
_WHOLE_ROW = sql.SQL("ROW(x.*)::text")
_EVERY_ROW = sql.SQL("true")

# A table that has a view is compared through that, since it is what queries read.
_TABLES = """
SELECT shown.relname::text,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = shown.oid AND attnum > 0 AND atttypid = 'text'::regtype),
       ARRAY(SELECT attname::text FROM pg_index, unnest(indkey) WITH ORDINALITY AS k (number, place)
             JOIN pg_attribute ON attrelid = stored.oid AND attnum = number
             WHERE indrelid = stored.oid AND indisprimary AND place <= indnkeyatts ORDER BY place)
FROM pg_class AS stored JOIN pg_class AS shown ON shown.relnamespace = stored.relnamespace
    AND shown.relname = regexp_replace(stored.relname, '^stored_', '')::name
WHERE stored.relkind = 'r' AND stored.relname <> 'checkpoint'
  AND stored.relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = %s::regclass)
ORDER BY shown.relname
"""

# Rows are compared as text, because `json` columns have no equality operator.
_DIFFERING_KEYS = """
SELECT count(*) OVER (), {as_text} FROM (
    SELECT DISTINCT {names} FROM (
        SELECT {key}, sha256(convert_to(ROW(x.*)::text, 'UTF8')), 1 FROM {live} x WHERE {where}
        UNION ALL
        SELECT {key}, sha256(convert_to(ROW(x.*)::text, 'UTF8')), -1 FROM {replayed} x WHERE {where}
    ) AS sides ({names}, digest, side)
    GROUP BY {names}, digest HAVING sum(side) <> 0
) AS differing ORDER BY {names} LIMIT {limit}
"""


class Table(NamedTuple):
    """A read model's table, with its columns and primary key."""

    schema: str
    name: str
    text_columns: list[str]
    key_columns: list[str]

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)

    @property
    def key(self) -> sql.Composable:
        columns = [sql.Identifier("x", column) for column in self.key_columns]
        return sql.SQL(", ").join(columns) if columns else _WHOLE_ROW

    def rows_of(self, book: str | None) -> sql.Composable | None:
        """Return an SQL condition for one book's rows, or None if the rows do not name a book."""
        if book is None:
            return _EVERY_ROW
        if "book" in self.text_columns:
            return sql.SQL("x.book = {}").format(book)
        for column in _ID_COLUMNS:
            if column in self.text_columns:
                owner = sql.SQL("substr({}, 5, 12) = substr({}, 5)")
                return owner.format(sql.Identifier("x", column), singleton_id("any", book))
        return None

    def key_is(self, operator: str, key: Key) -> sql.Composable:
        values = sql.SQL(", ").join(map(sql.Literal, key))
        return sql.SQL("({}) {} ({})").format(self.key, sql.SQL(operator), values)


class RowDifference(NamedTuple):
    key: Key
    live: dict[str, Any] | None
    replayed: dict[str, Any] | None
    """Where both sides have the row, each holds only the columns that differ."""

    def __str__(self) -> str:
        name = _short(" ".join(map(str, self.key)))
        if self.live is None or self.replayed is None:
            return f"{name} is only in the {'replay' if self.live is None else 'live table'}"
        changes = (
            f"{column} is {_short(json.dumps(self.live.get(column)))},"
            f" not {_short(json.dumps(self.replayed.get(column)))}"
            for column in self.live | self.replayed
        )
        return f"{name}: {'; '.join(changes) or 'is repeated, or spelt otherwise'}"


@dataclass
class TableDifference:
    """How a live table differs from its replayed copy."""

    table: str
    rows: int = 0
    examples: list[RowDifference] = field(default_factory=list)
    unreadable: str | None = None

    def __bool__(self) -> bool:
        return bool(self.rows or self.unreadable)

    @property
    def problem(self) -> Problem:
        how = (
            f"cannot be read ({self.unreadable})"
            if self.unreadable
            else f"differs from the log in {self.rows:,} of its rows ({self.examples[0]})"
        )
        detail = f"The table {self.table} {how}. `counterfoil replay` rebuilds it."
        return Problem("read_model_differs", detail, table=self.table)


async def tables_in(connection: AsyncConnection, schema: str) -> list[Table]:
    """Read the definitions from a replay's schema, because the live ones may have been altered."""
    cursor = await connection.execute(_TABLES, [sql.Identifier(schema, "checkpoint").as_string()])
    return [Table(schema, *row) for row in await cursor.fetchall()]


async def compare_slice(
    connection: AsyncConnection,
    table: Table,
    live_schema: str,
    found: TableDifference,
    *,
    after: Key | None,
    rows: int,
    only: sql.Composable = _EVERY_ROW,
) -> Key | None:
    """Add what differs in the next `rows` rows to `found`. Returns where to go on, if anywhere."""
    conditions = [only, table.key_is(">", after)] if after else [only]
    last = await _nth_key(connection, table, sql.SQL(" AND ").join(conditions), rows)
    if last:
        conditions.append(table.key_is("<=", last))
    live = sql.Identifier(live_schema, table.name)
    names = [sql.Identifier(f"key{number}") for number in range(len(table.key_columns) or 1)]
    query = sql.SQL(_DIFFERING_KEYS).format(
        as_text=sql.SQL(", ").join(sql.SQL("{}::text AS text").format(name) for name in names),
        names=sql.SQL(", ").join(names),
        key=table.key,
        live=live,
        replayed=table.identifier,
        where=sql.SQL(" AND ").join(conditions),
        limit=_EXAMPLES,
    )
    try:
        async with connection.transaction():
            differing = await (await connection.execute(query)).fetchall()
            found.rows += differing[0][0] if differing else 0
            for _, *key in differing[: _EXAMPLES - len(found.examples)]:
                found.examples.append(await _explain(connection, table, live, key))
    except (psycopg.ProgrammingError, psycopg.DataError) as error:
        found.unreadable = error.diag.message_primary or type(error).__name__
        return None
    return last


async def _nth_key(
    connection: AsyncConnection, table: Table, where: sql.Composable, number: int
) -> Key | None:
    if not table.key_columns:
        return None
    as_text = (sql.SQL("{}::text").format(sql.Identifier("x", c)) for c in table.key_columns)
    query = sql.SQL("SELECT {} FROM {} x WHERE {} ORDER BY {} OFFSET {} LIMIT 1")
    cursor = await connection.execute(
        query.format(sql.SQL(", ").join(as_text), table.identifier, where, table.key, number - 1)
    )
    return await cursor.fetchone()


async def _explain(
    connection: AsyncConnection, table: Table, live: sql.Identifier, key: Key
) -> RowDifference:
    side = sql.SQL("(SELECT to_json(x.*) FROM {} x WHERE {} LIMIT 1)")
    sides = (side.format(each, table.key_is("=", key)) for each in (live, table.identifier))
    cursor = await connection.execute(sql.SQL("SELECT {}, {}").format(*sides))
    ((theirs, ours),) = await cursor.fetchall()
    if table.name in _KNOWN_BY:
        key = [str((ours or theirs).get(column)) for column in _KNOWN_BY[table.name]]
    if theirs and ours:
        return RowDifference(key, _differing_fields(theirs, ours), _differing_fields(ours, theirs))
    return RowDifference(key, theirs, ours)


def _differing_fields(row: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """The fields of `row` that differ in `other`, including those in nested documents."""
    return {
        name: _differing_fields(value, other[name])
        if isinstance(value, dict) and isinstance(other.get(name), dict)
        else value
        for name, value in row.items()
        if name not in other or other[name] != value
    }


def _short(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
