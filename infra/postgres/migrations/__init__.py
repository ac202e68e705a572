"""Numbered migrations of a shard's schema. Read models are not migrated: they are rebuilt."""

from importlib.resources import files

from psycopg import sql

from infra.event_store.compacting import ConversionError, compact_log
from infra.postgres.database import Database

MINIMUM_SERVER = 150000
_COMPACT_LOG = 70


class MigrationError(Exception):
    pass


def migrations() -> dict[int, bytes]:
    scripts = (script for script in files(__name__).iterdir() if script.name.endswith(".sql"))
    return {int(script.name[:4]): script.read_bytes() for script in scripts}


async def migrate(database: Database) -> None:
    scripts = migrations()
    schema = sql.Identifier(database.schema)
    async with database.own_connection() as connection, connection.transaction():
        if connection.info.server_version < MINIMUM_SERVER:
            raise MigrationError("Counterfoil needs PostgreSQL 15 or later.")
        if connection.info.parameter_status("server_encoding") != "UTF8":
            raise MigrationError("Counterfoil needs a database whose encoding is UTF8.")
        # A process that froze here would otherwise keep every other one from starting.
        await connection.execute("SET LOCAL idle_in_transaction_session_timeout = '30s'")
        # A limit that was set for the role would stop a large log's conversion at every start.
        await connection.execute("SET LOCAL statement_timeout = 0")
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [database.schema])
        await connection.execute(
            sql.SQL(
                "CREATE SCHEMA IF NOT EXISTS {0}; SET LOCAL search_path = {0};"
                "CREATE TABLE IF NOT EXISTS migrations"
                " (number integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
            ).format(schema)
        )
        cursor = await connection.execute("SELECT number FROM migrations")
        applied = {number for (number,) in await cursor.fetchall()}
        if newer := applied - scripts.keys():
            raise MigrationError(
                f"This database has migration {max(newer)}, from a later release of Counterfoil. "
                "Run that release or a newer one."
            )
        for number in sorted(scripts.keys() - applied):
            await connection.execute(scripts[number])
            if number == _COMPACT_LOG:
                try:
                    await compact_log(connection, database.schema)
                except ConversionError as error:
                    raise MigrationError(
                        f"The log in {database.schema} cannot be converted, and was left as it "
                        f"is: {error}"
                    ) from None
            await connection.execute("INSERT INTO migrations (number) VALUES (%s)", [number])
