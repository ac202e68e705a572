"""The journal by booking time, which reports and period closes use.

An entry is booked at its effective time. If that period was already closed, it is booked at the
first instant that was still open.

`journal_days` sums each book's entries by day. A query reads individual entries only for a day that
is split by the requested time, or by a close's cut-off.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from itertools import count
from typing import Any

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.values import DAY, Instant
from domain.ledger.chart import MERCHANT_ACCOUNTS
from domain.ledger.journal import EntryPosted
from domain.ledger.periods import Cut
from projections.costs import QUARTER
from projections.ledger import COLUMNS
from projections.merchants import NAME
from projections.model import Batch, ReadModel, upsert

END_OF_TIME: Instant = 2**62

Totals = dict[tuple[str, str], int]
"""Debits less credits, by account and currency."""

# Days are in UTC, since rows must not depend on a setting. Without `recorded_day`, one backdated
# entry would stretch an old day's range of sequences over every entry since.
_SCHEMA = """
CREATE TABLE journal_days (
    begins_at      bigint NOT NULL,
    recorded_day   bigint NOT NULL,
    first_sequence bigint NOT NULL,
    last_sequence  bigint NOT NULL,
    book           text COLLATE "C" NOT NULL,
    postings       json NOT NULL,
    PRIMARY KEY (book, begins_at, recorded_day)
) WITH (fillfactor = 70);
"""
_KEY = ("book", "begins_at", "recorded_day")
_FETCH_SIZE = 500
_cursor_numbers = count()


class _Day:
    __slots__ = ("first", "last", "sums")

    def __init__(self, sequence: int) -> None:
        self.first = self.last = sequence
        self.sums: Totals = defaultdict(int)


async def _project(batch: Batch) -> None:
    days: dict[tuple[str, int, int], _Day] = {}
    for _, book, sequence, recorded_at, _, _, entry, _ in batch.events(EntryPosted):
        key = (book, entry.effective_at // DAY * DAY, recorded_at // DAY)
        day = days.get(key) or days.setdefault(key, _Day(sequence))
        day.last, sums = sequence, day.sums
        for account, currency, amount in entry.postings:
            sums[account, currency] += amount
    if not days:
        return
    cursor = await batch.connection.execute(
        "SELECT book, begins_at, recorded_day, first_sequence, postings"
        " FROM unnest(string_to_array(%s, ' '), string_to_array(%s, ' ')::bigint[],"
        " string_to_array(%s, ' ')::bigint[]) AS wanted (b, e, r),"
        " LATERAL (SELECT * FROM journal_days"
        " WHERE book = b AND begins_at = e AND recorded_day = r LIMIT 1) AS known",
        [" ".join(map(str, column)) for column in zip(*days, strict=True)],
    )
    for book, begins_at, recorded_day, first, postings in await cursor.fetchall():
        day = days[book, begins_at, recorded_day]
        day.first = first
        for account, currency, amount in postings:
            day.sums[account, currency] += int(amount)
    rows = [
        dict(zip(_KEY, key, strict=True))
        | {
            "first_sequence": day.first,
            "last_sequence": day.last,
            # As text, because a sum can pass 64 bits.
            "postings": [(*held, str(amount)) for held, amount in sorted(day.sums.items())],
        }
        for key, day in days.items()
    ]
    await upsert(batch, "journal_days", rows, key=_KEY)


MODEL = ReadModel(_SCHEMA, _project)

_OPEN_FROM = "(SELECT coalesce(max(ends_at), 0) FROM closes)"


def booking_time(effective_at: str, book: str, sequence: str) -> str:
    """SQL for when an entry is booked, given SQL for these facts of it."""
    return f"""greatest({effective_at}, coalesce(
        (SELECT floor FROM book_cuts WHERE book = {book} AND sequence >= {sequence}
         ORDER BY sequence LIMIT 1), {_OPEN_FROM}))"""


_BOOKED_AT = booking_time("e.effective_at", "e.book", "e.sequence")


def _days(book: str | None, *times: str) -> str:
    """SQL that selects the days before `until`.

    For each named time, a `TIME_cut` column gives the book's last sequence that can be booked
    before that time.
    """
    only = "true" if book is None else "book = %(book)s"
    cuts = ", ".join(
        f"max(sequence) FILTER (WHERE floor < %({time})s) AS {time}_sequence" for time in times
    )
    bounds = ", ".join(
        f"CASE WHEN %({time})s > {_OPEN_FROM} THEN last_sequence"
        f" ELSE coalesce({time}_sequence, 0) END AS {time}_cut"
        for time in times
    )
    return f"""
        SELECT d.*, begins_at + {DAY} AS ends_at, {bounds} FROM journal_days AS d
        LEFT JOIN (SELECT book, {cuts} FROM book_cuts WHERE {only} GROUP BY book) AS c USING (book)
        WHERE {only} AND begins_at < %(until)s
    """


def _totals_query(book: str | None, by: str) -> str:
    return f"""
        WITH days AS (
            SELECT *, ends_at <= %(until)s AND last_sequence <= until_cut AS whole
            FROM ({_days(book, "until")}) AS days WHERE first_sequence <= until_cut
        ), counted AS (
            SELECT book, postings FROM days WHERE whole
            UNION ALL
            SELECT book, e.postings FROM days, LATERAL (
                SELECT postings FROM entries WHERE book = days.book
                AND sequence BETWEEN first_sequence AND least(last_sequence, until_cut)
                AND effective_at >= begins_at AND effective_at < least(ends_at, %(until)s)
                AND recorded_at / {DAY} = recorded_day OFFSET 0
            ) AS e WHERE NOT whole
        )
        SELECT {by}, sum(amount) AS amount FROM counted, LATERAL (
            SELECT (p->>0) COLLATE "C" AS account, p->>1 AS currency, (p->>2)::numeric AS amount
            FROM json_array_elements(postings) AS p
        ) AS posting GROUP BY {by} ORDER BY {by}
    """


async def totals(connection: AsyncConnection, until: Instant, book: str | None = None) -> Totals:
    """The totals of entries booked before `until`, in one book or in all."""
    query = _totals_query(book, "account, currency")
    cursor = await connection.execute(query, {"until": until, "book": book}, prepare=False)
    return {(name, currency): int(n) for name, currency, n in await cursor.fetchall()}


def totals_by_book(
    connection: AsyncConnection, until: Instant, book: str | None = None
) -> AsyncIterator[dict[str, Any]]:
    query = _totals_query(book, "book, account, currency")
    return stream(connection, query, {"until": until, "book": book})


def merchant_balances(connection: AsyncConnection, until: Instant) -> AsyncIterator[dict[str, Any]]:
    """Each merchant's balances in each currency, of the entries booked before `until`."""
    parts = ", ".join(
        f"-coalesce(sum(amount) FILTER (WHERE account = '{account}'), 0) AS {part}"
        for account, part in MERCHANT_ACCOUNTS.items()
    )
    query = f"""
        SELECT m.id AS merchant_id, {NAME} AS merchant_name, currency, {parts}
        FROM ({_totals_query(None, "book, account, currency")}) AS totals
        JOIN merchants AS m ON m.id = book GROUP BY m.id, currency ORDER BY 1, 3
    """
    return stream(connection, query, {"until": until})


def _runs(book: str | None) -> str:
    """SQL for each book's range of sequences that holds what is booked from `since` to `until`."""
    return f"""(
        SELECT book, min(first_sequence) AS first, max(least(last_sequence, until_cut)) AS last
        FROM ({_days(book, "since", "until")}) AS days
        WHERE first_sequence <= until_cut AND (ends_at > %(since)s OR last_sequence > since_cut)
        GROUP BY book
    ) AS runs"""


_ENTRIES_OF_RUN = f"""LATERAL (
    SELECT {COLUMNS}, payment_key, {_BOOKED_AT} AS booked_at FROM entries AS e
    WHERE book = runs.book AND sequence BETWEEN first AND last OFFSET 0
) AS e"""


def entries(
    connection: AsyncConnection,
    since: Instant,
    until: Instant,
    book: str | None = None,
) -> AsyncIterator[dict[str, Any]]:
    """The entries booked from `since` and before `until`, in booking order."""
    query = f"""
        SELECT e.{COLUMNS}, booked_at, m.name AS merchant_name, count(*) OVER () AS out_of, (
            SELECT unusual->'reference' FROM payments WHERE payment_key = e.payment_key
              AND (book = e.book AND reference IS NOT NULL) IS TRUE
        ) AS reference
        FROM {_runs(book)}
        LEFT JOIN LATERAL (
            SELECT {NAME} AS name FROM merchants WHERE id = runs.book OFFSET 0
        ) AS m ON true
        CROSS JOIN {_ENTRIES_OF_RUN}
        WHERE booked_at >= %(since)s AND booked_at < %(until)s
        ORDER BY booked_at, e.book, sequence
    """
    return stream(connection, query, {"since": since, "until": until, "book": book})


def sums(
    connection: AsyncConnection,
    since: Instant,
    until: Instant,
    book: str | None = None,
    kinds: Collection[str] | None = None,
) -> AsyncIterator[dict[str, Any]]:
    """The postings of those entries, summed by quarter-hour, kind, account and currency."""
    query = f"""
        SELECT booked_at / {QUARTER} * {QUARTER} AS quarter, kind,
            p->>0 AS account, p->>1 AS currency, sum((p->>2)::numeric) AS amount
        FROM {_runs(book)}, {_ENTRIES_OF_RUN}, json_array_elements(postings) AS p
        WHERE booked_at >= %(since)s AND booked_at < %(until)s
            AND {"true" if kinds is None else "kind = ANY(%(kinds)s)"}
        GROUP BY 1, 2, 3, 4
    """
    values = {"since": since, "until": until, "book": book, "kinds": list(kinds or ())}
    return stream(connection, query, values)


async def next_cuts(connection: AsyncConnection, until: Instant) -> tuple[Cut, ...]:
    """The cut-offs that include every entry, so far, that is effective before `until`."""
    cursor = await connection.execute(
        """
        SELECT book, max(last_sequence) FROM journal_days AS d WHERE begins_at < %s GROUP BY book
        HAVING max(last_sequence)
            > (SELECT coalesce(max(sequence), 0) FROM book_cuts WHERE book = d.book)
        ORDER BY book
        """,
        [until],
    )
    return tuple(map(Cut._make, await cursor.fetchall()))


def movements(connection: AsyncConnection, ends: list[Instant]) -> AsyncIterator[dict[str, Any]]:
    """Sums by `span`: the index of the first of the sorted `ends` that an entry is booked before.

    It reads the entries and not the daily sums, so it can verify results computed from those sums.
    """
    query = f"""
        SELECT width_bucket(booked_at, %(ends)s::bigint[]) AS span,
               p->>0 AS account, p->>1 AS currency, sum((p->>2)::numeric) AS amount
        FROM (SELECT postings, {_BOOKED_AT} AS booked_at FROM entries AS e OFFSET 0) AS e,
             json_array_elements(postings) AS p
        GROUP BY 1, 2, 3
    """
    return stream(connection, query, {"ends": ends})


async def stream(
    connection: AsyncConnection, query: str, values: Mapping[str, Any]
) -> AsyncIterator[dict[str, Any]]:
    """Yields a query's rows in chunks. It needs a transaction, whose end closes the cursor."""
    cursor = connection.cursor(f"rows_{next(_cursor_numbers)}", row_factory=dict_row)
    await cursor.execute(query, values)
    while rows := await cursor.fetchmany(_FETCH_SIZE):
        for row in rows:
            yield row
    await cursor.close()


async def first_effective_at(connection: AsyncConnection) -> Instant | None:
    """Only the entries of the journal's first day are read."""
    cursor = await connection.execute(
        """SELECT min(effective_at) FROM journal_days JOIN entries USING (book)
           WHERE begins_at = (SELECT min(begins_at) FROM journal_days)
             AND sequence BETWEEN first_sequence AND last_sequence"""
    )
    first: Instant | None = (await cursor.fetchall())[0][0]
    return first
