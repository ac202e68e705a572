"""The read models against a fresh replay of the log."""

from psycopg import AsyncConnection, sql

from domain.ledger import PENDING
from infra.database import Database
from infra.reading.projector import Projector, create_tables
from infra.reading.rebuild import Progress, project_up_to
from reconciliation.audit.problems import Problem

_SHOWN_CHARACTERS = 120


async def replay_aside(
    database: Database, connection: AsyncConnection, until: int, progress: Progress | None
) -> None:
    """Fill temporary tables, which from then on hide the live ones from this connection."""
    await database.use_models(connection, "pg_temp")
    await create_tables(connection)
    await project_up_to(Projector(connection, 0), until, progress)
    await connection.execute("SET enable_seqscan = on")


async def compare_with_replay(database: Database, connection: AsyncConnection) -> list[Problem]:
    cursor = await connection.execute(
        "SELECT relname FROM pg_class WHERE relnamespace = pg_my_temp_schema() AND relkind = 'r'"
        " ORDER BY relname"
    )
    problems = []
    for (table,) in await cursor.fetchall():
        live = sql.Identifier(database.read_schema, table)
        cursor = await connection.execute("SELECT to_regclass(%s)", [live.as_string()])
        if await cursor.fetchone() == (None,):
            problems.append(Problem("read_model_differs", f"The table {table} is missing."))
            continue
        # As text, because `json` columns have no equality.
        difference = sql.SQL(
            "WITH live AS (SELECT t::text AS line FROM {} t),"
            " fresh AS (SELECT t::text AS line FROM {} t)"
            " SELECT count(*), min(line) FROM"
            " ((TABLE live EXCEPT ALL TABLE fresh) UNION ALL (TABLE fresh EXCEPT ALL TABLE live)) d"
        ).format(live, sql.Identifier("pg_temp", table))
        ((rows, example),) = await (await connection.execute(difference)).fetchall()
        if rows:
            detail = (
                f"The table {table} differs from the log in {rows:,} rows, such as "
                f"{example[:_SHOWN_CHARACTERS]}. `counterfoil replay` rebuilds it."
            )
            problems.append(Problem("read_model_differs", detail))
    return problems


async def compare_payments_with_ledger(connection: AsyncConnection) -> list[Problem]:
    """Two separate tallies of the same money: each payment's own, and the journal's."""
    cursor = await connection.execute(
        """
        SELECT book, currency, coalesce(owed, 0), coalesce(-amount, 0)
        FROM (SELECT book, currency, sum(pending) AS owed FROM payments GROUP BY 1, 2) AS payments
        FULL JOIN (SELECT book, currency COLLATE "default", amount FROM account_totals
                   WHERE account = %s) AS journal USING (book, currency)
        WHERE coalesce(owed, 0) <> coalesce(-amount, 0)
        """,
        [PENDING],
    )
    return [
        Problem(
            "pending_differs",
            f"The payments of {book} hold {owed} {currency} pending; its journal says {booked}.",
            book,
        )
        for book, currency, owed, booked in await cursor.fetchall()
    ]
