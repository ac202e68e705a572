"""Invariants of the read models. They apply to the live tables and to a replayed copy."""

from collections.abc import Collection
from typing import get_args

from psycopg import AsyncConnection

from domain.core.ids import HOUSE, singleton_id
from domain.core.money import format_money
from domain.ledger.chart import HELD, PENDING, bank, receivable, unmatched
from domain.manual_entries.entry import ManualKind
from domain.payments.attempt import OPEN
from domain.payments.lost_shares import SHARES_UNKNOWN
from domain.payments.suspense import SURPLUS_CASES, SUSPENSE_BALANCE
from domain.settlement.items import CREDITED
from infra.projector.chains import Problem
from projections import suspense

_MOST = 100


async def unbalanced_books(
    connection: AsyncConnection, books: Collection[str] | None = None
) -> list[Problem]:
    """Check each book separately, so that errors in two books cannot cancel out."""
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
        [receivable.prefix],
    )
    return [
        Problem(
            "receivable_differs",
            f"The receivable of {provider} is {booked} {currency}, but {waiting} is unsettled.",
        )
        for provider, currency, booked, waiting in await cursor.fetchall()
    ]


async def compare_payments_with_ledger(connection: AsyncConnection) -> list[Problem]:
    """Compare two independent totals of the same money: the payments' and the journal's."""
    cursor = await connection.execute(
        """
        SELECT book, currency, coalesce(owed, 0), coalesce(-amount, 0)
        FROM (SELECT book, currency, sum(pending) AS owed FROM (
                  SELECT book, currency, pending FROM payments
                  UNION ALL SELECT book, currency, pending FROM shares
              ) AS earned GROUP BY 1, 2) AS payments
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


async def compare_reserves_with_ledger(connection: AsyncConnection) -> list[Problem]:
    """A book's held balance is the sum of its reserves, so all of it can be released."""
    cursor = await connection.execute(
        """
        SELECT book, currency, sum(held), sum(booked) FROM (
            SELECT book, currency, held, 0 AS booked FROM reserves WHERE held > 0
            UNION ALL
            SELECT book, currency, 0, -amount FROM account_totals WHERE account = %s
        ) AS tallies GROUP BY 1, 2 HAVING sum(held) <> sum(booked) ORDER BY 1, 2 LIMIT %s
        """,
        [HELD, _MOST],
    )
    return [
        Problem(
            "held_differs",
            f"The reserves of {book} hold {held} {currency}; its journal says {booked}.",
            book,
        )
        for book, currency, held, booked in await cursor.fetchall()
    ]


async def compare_manual_entries_with_ledger(connection: AsyncConnection) -> list[Problem]:
    """The journal has each manual entry that is booked, as it was proposed, and no other."""
    cursor = await connection.execute(
        """
        SELECT book, id FROM (
            SELECT book, id, document->>'kind' AS kind, (
                SELECT jsonb_agg(jsonb_build_array(p->'account', p->'currency', p->'amount'))
                FROM json_array_elements(document->'postings') AS p
            ) AS postings FROM manual_entries WHERE status IN ('booked', 'reversed')
            UNION ALL
            SELECT book, source, kind, postings::jsonb FROM entries WHERE kind = ANY(%s)
        ) AS both_sides GROUP BY book, id, kind, postings HAVING count(*) <> 2
        ORDER BY 1, 2 LIMIT %s
        """,
        [list(get_args(ManualKind)), _MOST],
    )
    return [
        Problem("manual_entry_differs", f"The journal does not have {entry} as approved.", book)
        for book, entry in dict.fromkeys(await cursor.fetchall())
    ]


async def compare_suspense_with_cases(connection: AsyncConnection) -> list[Problem]:
    """A payment's suspense is a surplus charge with a refund or case open, or is a case itself."""
    cursor = await connection.execute(
        f"""
        SELECT book, payment_id, currency, held FROM (
            SELECT book, payment_key, payment_id, currency, sum(held) AS held,
                   bool_or(kind = 'surplus_charge') AS is_surplus
            FROM ({suspense.POSTINGS}) AS postings
            -- A direct debit that a line has credited waits here until its outcome is known.
            WHERE NOT (kind = ANY(%(credited)s) AND EXISTS (
                SELECT FROM attempts WHERE payment_key = postings.payment_key AND id = source
                  AND status NOT IN ('approved', 'declined')))
            GROUP BY 1, 2, 3, 4
        ) AS s CROSS JOIN LATERAL (
            SELECT coalesce(sum(amount) FILTER (WHERE kind = ANY(%(own)s)), 0) AS stated,
                   count(*) FILTER (WHERE kind = ANY(%(surplus)s)) AS surplus_cases
            FROM cases WHERE is_open AND payment_id = s.payment_id AND book = s.book
                         AND currency = s.currency
        ) AS c
        WHERE held <> stated AND NOT (is_surplus AND (surplus_cases > 0 OR EXISTS (
            SELECT FROM attempts
            WHERE payment_key = s.payment_key AND action = 'refund' AND (
                status = ANY(%(open)s)
                -- One that came back is under way until the wait for the provider's retry ends.
                OR status = 'reversed' AND EXISTS (
                    SELECT FROM due_work WHERE payment_id = s.payment_id)))))
        ORDER BY 1, 2, 3 LIMIT %(most)s
        """,
        {
            "own": [SUSPENSE_BALANCE, SHARES_UNKNOWN],
            "surplus": [*SURPLUS_CASES],
            "open": [*OPEN],
            "credited": [*CREDITED],
            "most": _MOST,
        },
    )
    return [
        Problem(
            "suspense_unexplained",
            f"Suspense holds {format_money(int(held), currency)} for {payment_id or 'no payment'}, "
            "which no open case or refund explains. The service opens a case when it starts.",
            book,
        )
        for book, payment_id, currency, held in await cursor.fetchall()
    ]


async def compare_unmatched_with_cases(connection: AsyncConnection) -> list[Problem]:
    """Each `unmatched` account holds the net of the lines that have an open case, and no more."""
    cursor = await connection.execute(
        """
        SELECT provider, currency, sum(booked), sum(held) FROM (
            SELECT split_part(account, ':', 2) COLLATE "C" AS provider,
                   currency COLLATE "C" AS currency, -amount AS booked, 0 AS held
            FROM account_totals WHERE starts_with(account, %s)
            UNION ALL
            SELECT line.provider, line.currency COLLATE "C", 0, net
            FROM settlement_lines AS line JOIN cases ON cases.id = case_id
            WHERE state = 'case' AND is_open
            UNION ALL
            SELECT provider COLLATE "C", entry.currency COLLATE "C", 0, rest
            FROM bank_entries AS entry JOIN cases ON subject = entry.id
            WHERE state = 'case' AND is_open
        ) AS tallies GROUP BY 1, 2 HAVING sum(booked) <> sum(held) ORDER BY 1, 2
        """,
        [unmatched.prefix],
    )
    return [
        Problem(
            "unmatched_unexplained",
            f"{unmatched(provider)} holds {format_money(int(booked), currency)}, but the lines "
            f"with an open case come to {format_money(int(held), currency)}.",
        )
        for provider, currency, booked, held in await cursor.fetchall()
    ]


async def compare_statements_with_cash_book(connection: AsyncConnection) -> list[Problem]:
    """The house book has each statement entry once, and beside them only what is on its way."""
    cursor = await connection.execute(
        """
        SELECT account, currency, sum(booked), sum(shown) FROM (
            SELECT account, currency, amount AS booked, 0 AS shown FROM account_totals
            WHERE book = %(house)s AND starts_with(account, %(prefix)s)
            UNION ALL
            SELECT %(prefix)s || account, currency COLLATE "C", 0, in_house FROM bank_entries
            UNION ALL
            SELECT account, currency, 0, amount FROM cash_book WHERE substr(item, 4, 13) = %(token)s
            UNION ALL
            SELECT account, currency, 0, coalesce((cut_over->>'booked')::numeric, 0) + (
                SELECT coalesce(sum((value->>0)::numeric), 0) FROM json_each(gaps)
                WHERE value->>2 IS NOT NULL) FROM cash_accounts
        ) AS tallies WHERE starts_with(account, %(prefix)s)
        GROUP BY 1, 2 HAVING sum(booked) <> sum(shown) ORDER BY 1, 2
        """,
        {"house": HOUSE, "prefix": bank.prefix, "token": singleton_id("", HOUSE)},
    )
    return [
        Problem(
            "cash_book_differs",
            f"{account} holds {format_money(int(booked), currency)} in the house book, but its "
            f"statements and what is on its way come to {format_money(int(shown), currency)}.",
            HOUSE,
        )
        for account, currency, booked, shown in await cursor.fetchall()
    ]
