"""Replicates the tables that are not derived from the log, such as the webhook inbox.

At the home a trigger records each changed row as a line, and lines are packed into numbered
replication batches (the table `parcels`). Every table with a primary key is replicated, unless its
comment is `local`.
"""

from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import NamedTuple

import orjson
from psycopg import AsyncConnection, sql

from infra.inbox.replication import PARTITIONED, add_partitions, split_inbox_lines
from infra.postgres.database import Database
from orchestration.ports import UnavailableError

_LOCAL = [
    *("books", "events", "migrations", "shard", "snapshots"),
    *("last_verification", "self_check_findings", "self_check_progress"),
]
_COPY_ROWS = 200
_END = b"end\n"

_TABLES = """
SELECT relname,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = pg_class.oid AND attnum = ANY(indkey) ORDER BY attnum),
       EXISTS (SELECT FROM pg_trigger WHERE tgrelid = pg_class.oid AND tgname = 'carried'),
       ARRAY(SELECT DISTINCT tgenabled <> 'D' FROM pg_trigger
             WHERE tgrelid = pg_class.oid AND NOT tgisinternal)
FROM pg_class JOIN pg_index ON indrelid = pg_class.oid AND indisprimary
WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = %s)
  AND relkind IN ('r', 'p') AND NOT relispartition
  AND relname <> ALL(%s) AND obj_description(pg_class.oid, 'pg_class') IS DISTINCT FROM 'local'
ORDER BY relname
"""

_UNLESS_ROLE = """
DO $$ BEGIN PERFORM FROM shard WHERE role <> {} FOR SHARE; IF FOUND THEN {} END IF; END $$
"""


class Table(NamedTuple):
    name: sql.Identifier
    key: list[str]
    noted: bool
    triggers_on: list[bool]


Tables = dict[str, Table]


async def replicated_tables(connection: AsyncConnection, schema: str) -> Tables:
    cursor = await connection.execute(_TABLES, [schema, _LOCAL])
    rows = await cursor.fetchall()
    return {name: Table(sql.Identifier(schema, name), *more) for name, *more in rows}


async def set_triggers(connection: AsyncConnection, schema: str, *, at_home: bool) -> Tables:
    """Enable the triggers at the home. Disable them at a standby, which copies rows verbatim.

    Nothing changes if the shard has the opposite role by now, as it may for a process that paused.
    """
    tables, changes = await replicated_tables(connection, schema), []
    for table in tables.values():
        if at_home and not table.noted:
            create = sql.SQL(
                "CREATE OR REPLACE TRIGGER carried AFTER INSERT OR UPDATE OR DELETE ON {}"
                " FOR EACH ROW EXECUTE FUNCTION note_change({});"
            )
            changes.append(create.format(table.name, sql.SQL(",").join(table.key)))
        if (not at_home) in table.triggers_on:
            switch = sql.SQL("ENABLE" if at_home else "DISABLE")
            changes.append(sql.SQL("ALTER TABLE {} {} TRIGGER USER;").format(table.name, switch))
    for change in changes:
        # One table at a time, because locking several could deadlock with their writers.
        await connection.execute(
            sql.SQL(_UNLESS_ROLE).format("standby" if at_home else "home", change)
        )
    return tables


async def continue_sequences(connection: AsyncConnection, schema: str) -> None:
    """Advance each sequence past the copied rows, whose numbers it did not issue."""
    for table in (await replicated_tables(connection, schema)).values():
        cursor = await connection.execute(
            "SELECT attname, pg_get_serial_sequence(%(table)s, attname) FROM pg_attribute"
            " WHERE attrelid = %(table)s::regclass AND attnum > 0 AND NOT attisdropped",
            {"table": table.name.as_string()},
        )
        for column, sequence in await cursor.fetchall():
            if sequence:
                query = sql.SQL("SELECT setval(%s, max({})) FROM {}")
                await connection.execute(
                    query.format(sql.Identifier(column), table.name), [sequence]
                )


async def pack(database: Database) -> int:
    ((number,),) = await database.fetch_all("SELECT pack()")
    return int(number)


async def read_batches(database: Database, after: int, most: int) -> list[tuple[int, str]]:
    return await database.fetch_all(
        "SELECT number, lines FROM parcels WHERE number > %s ORDER BY number LIMIT %s",
        [after, most],
    )


async def apply_lines(connection: AsyncConnection, tables: Tables, lines: Iterable[str]) -> None:
    """Each line is a row's complete new state, so applying old lines again, in order, is safe."""
    latest: dict[str, dict[bytes, tuple[str, str]]] = defaultdict(dict)
    for line in split_inbox_lines(lines):
        name, kind, row = line.split(" ", 2)
        if name not in tables:
            raise UnavailableError(f"The home has a table {name}: upgrade the standby first.")
        fields = orjson.loads(row)
        latest[name][orjson.dumps([fields[column] for column in tables[name].key])] = kind, row
    for name, rows in latest.items():
        table = tables[name]
        key = sql.SQL(",").join(map(sql.Identifier, table.key))
        given = sql.SQL("json_populate_recordset(NULL::{}, %s::json)").format(table.name)
        delete = sql.SQL("DELETE FROM {0} WHERE ({1}) IN (SELECT {1} FROM {2})")
        insert = sql.SQL(
            "INSERT INTO {} OVERRIDING SYSTEM VALUE SELECT * FROM {} ON CONFLICT DO NOTHING"
        )
        keys = [dict(zip(table.key, orjson.loads(each), strict=True)) for each in rows]
        kept = ",".join(row for kind, row in rows.values() if kind == "row")
        await connection.execute(
            delete.format(table.name, key, given), [orjson.dumps(keys).decode()]
        )
        if name in PARTITIONED:
            kinds = zip(keys, rows.values(), strict=True)
            numbers = (each["number"] for each, (kind, _) in kinds if kind == "row")
            await add_partitions(connection, name, numbers)
        await connection.execute(insert.format(table.name, given), [f"[{kept}]"])


async def dump_tables(database: Database) -> AsyncIterator[bytes]:
    """Yield a batch number, then a snapshot of every row that is at least as new as that batch."""
    yield b"%d\n" % await pack(database)
    async with database.own_connection() as connection, connection.transaction():
        await connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        for name, table in (await replicated_tables(connection, database.schema)).items():
            query = sql.SQL(r"SELECT translate(to_json(each.*)::text, E'\n\r', '  ') FROM {} each")
            async with connection.cursor("rows") as cursor:
                await cursor.execute(query.format(table.name))
                while rows := await cursor.fetchmany(_COPY_ROWS):
                    yield "".join(f"{name} row {row}\n" for (row,) in rows).encode()
    yield _END


async def load_tables(
    connection: AsyncConnection, tables: Tables, dumped: AsyncIterable[bytes]
) -> int:
    """Replace every row, in the caller's transaction. Returns the batch to continue from."""
    lines = aiter(dumped)
    batch = int(await anext(lines, b""))
    for table in tables.values():
        await connection.execute(sql.SQL("DELETE FROM {}").format(table.name))
    waiting: list[str] = []
    async for line in lines:
        if line == _END or len(waiting) == _COPY_ROWS:
            await apply_lines(connection, tables, waiting)
            waiting = []
        if line == _END:
            return batch
        waiting.append(line.decode())
    raise UnavailableError("The home's copy of its tables broke off.")
