"""What must hold within the read models, whichever copy of them a connection sees."""

from collections.abc import Collection

from psycopg import AsyncConnection

from domain.ledger import PENDING, receivable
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


async def compare_receivables_with_items(connection: AsyncConnection) -> list[Problem]:
    """An item leaves `unsettled` in the commit that takes it out of the receivable."""
    cursor = await connection.execute(
        """
        SELECT provider, currency, sum(booked), sum(waiting) FROM (
            SELECT split_part(account, ':', 2) COLLATE "C" AS provider,
                   currency COLLATE "C" AS currency, amount AS booked, 0 AS waiting
            FROM account_totals WHERE starts_with(account, %s)
            UNION ALL
            SELECT provider COLLATE "C", currency COLLATE "C", 0, amount FROM unsettled
        ) AS tallies GROUP BY 1, 2 HAVING sum(booked) <> sum(waiting) ORDER BY 1, 2
        """,
        [receivable("")],
    )
    return [
        Problem(
            "receivable_differs",
            f"The receivable of {provider} is {booked} {currency}, but {waiting} is unsettled.",
        )
        for provider, currency, booked, waiting in await cursor.fetchall()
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
