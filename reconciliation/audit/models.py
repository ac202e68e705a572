"""What must hold within the read models, whichever copy of them a connection sees."""

from collections.abc import Collection

from psycopg import AsyncConnection

from domain.ledger import PENDING
from infra.reading.chains import Problem


async def unbalanced_books(
    connection: AsyncConnection, books: Collection[str] | None = None
) -> list[Problem]:
    """Each book balances alone, so the shard does, and two errors cannot cancel out."""
    where = "" if books is None else "WHERE book = ANY(%(books)s)"
    cursor = await connection.execute(
        f"SELECT book, currency, sum(amount) FROM account_totals {where}"
        " GROUP BY book, currency HAVING sum(amount) <> 0",
        {"books": list(books or ())},
    )
    return [
        Problem("unbalanced_book", f"Debits less credits in {book} are {off} {currency}.", book)
        for book, currency, off in await cursor.fetchall()
    ]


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
