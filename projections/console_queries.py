"""The console's queries across all merchants. Only operators may run them."""

from collections.abc import Collection
from typing import Any

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.values import Duration, Instant
from projections.costs import QUARTER
from projections.keys import key_of, key_range, keys_named_by, operation
from projections.merchants import NAME
from projections.paging import PageRequest, cursor_values, fetch_page
from projections.payment_queries import Lookup
from projections.provider_refs import keys_like
from projections.search import HAS_ID, Term

Row = dict[str, Any]

PAYMENT_ORDER = ("created_at", "sequence", "place")
"""`place` is the book's number. It orders payments that have the same time and sequence."""

_BOOK_NUMBER = "('x' || substr(book, 5))::bit(48)::bigint"
_COLUMNS = (
    f"payment_key, id, book, created_at, sequence, {_BOOK_NUMBER} AS place, amount, currency,"
    " status, later_status"
)
_BEFORE = f"""(created_at, sequence) <= (%(created_at)s, %(sequence)s)
    AND (created_at, sequence, {_BOOK_NUMBER}) < (%(created_at)s, %(sequence)s, %(place)s)"""
_WITH_PROVIDER = """
SELECT *, (SELECT provider FROM attempts WHERE payment_key = found.payment_key
           ORDER BY created_at + 0 DESC LIMIT 1) AS provider,
       (SELECT unusual->'reference' FROM payments
        WHERE payment_key = found.payment_key) AS reference
FROM (SELECT * FROM ({}) AS some_more
      ORDER BY created_at DESC, sequence DESC, place DESC LIMIT %(limit)s) AS found
"""

# An index across all books would slow every payment. Instead, probe each merchant for its newest
# payment, and read a page from only those merchants that have the newest ones.
_LATEST = f"""
SELECT own.* FROM (
    SELECT merchants.id FROM merchants, LATERAL (
        SELECT created_at, sequence FROM payments WHERE book = merchants.id AND {{where}}
        ORDER BY created_at DESC, sequence DESC LIMIT 1
    ) AS newest
    WHERE {{books}}
    ORDER BY newest.created_at DESC, newest.sequence DESC, number DESC LIMIT %(limit)s
) AS busiest, LATERAL (
    SELECT {_COLUMNS} FROM payments WHERE book = busiest.id AND {{where}}
    ORDER BY created_at DESC, sequence DESC LIMIT %(limit)s
) AS own
"""

_BY_ANY_ID = f"""
SELECT own.* FROM (
    SELECT payment_key FROM payments
    WHERE payment_key BETWEEN %(first_key)s AND %(last_key)s AND id LIKE %(pattern)s
    UNION SELECT payment_key FROM payments WHERE customers && %(customers)s::text[]
    UNION SELECT payment_key FROM stored_attempts WHERE name >= '0'
        AND right(name, 7) = right(%(digits)s, 7) AND name LIKE %(pattern)s
    UNION SELECT {key_of("payment_id")} FROM disputes WHERE {HAS_ID}
    UNION SELECT payment_key FROM provider_refs WHERE ref_key BETWEEN %(first_ref)s AND %(last_ref)s
    UNION SELECT coalesce(
        (SELECT payment_key FROM {operation("attempt_id")}), {key_of("attempt_id")}
    ) FROM dispute_refs WHERE lower(ref) = lower(%(text)s COLLATE "C")
) AS named, LATERAL (
    SELECT * FROM (
        SELECT {_COLUMNS} FROM payments WHERE payment_key = named.payment_key LIMIT 1
    ) AS found WHERE {{where}}
) AS own
"""

ATTEMPT_ORDER = ("created_at", "place")
# Rows can share a time, so a hash of the id breaks ties.
_PLACE = "('x' || left(md5(id), 15))::bit(60)::bigint AS place"

# The tallies say which quarter-hours have any, so a rare provider or currency needs no long scan.
# The cursor's own quarter-hour may have none left, hence one more than the limit.
_ANSWERED = f"""
SELECT own.* FROM (
    SELECT DISTINCT begins_at FROM provider_tallies
    WHERE begins_at >= %(since)s AND begins_at < %(until)s AND begins_at <= %(created_at)s
      AND {{where}} AND {{tally}} > 0
    ORDER BY begins_at DESC LIMIT %(limit)s + 1
) AS quarters, LATERAL (
    SELECT * FROM (SELECT *, {_PLACE} FROM attempts WHERE approved OR declined) AS answered
    WHERE created_at >= begins_at AND created_at < begins_at + {QUARTER}
      AND created_at <= %(created_at)s AND (created_at, place) < (%(created_at)s, %(place)s)
      AND {{where}} AND {{flag}}
    ORDER BY created_at DESC, place DESC LIMIT %(limit)s
) AS own
"""

# This goes queue by queue, so that it never scans the timers of open authorizations.
DUE_WORK = """(
    WITH RECURSIVE queues (name) AS (
        SELECT min(queue) FROM due_work
        UNION ALL
        SELECT (SELECT min(queue) FROM due_work WHERE queue > name) FROM queues
        WHERE name IS NOT NULL
    )
    SELECT due.* FROM queues, generate_series(0, 2) AS rank, LATERAL (
        SELECT * FROM due_work WHERE queue = name AND priority = rank AND due_at <= %(now)s OFFSET 0
    ) AS due
) AS due"""
"""The work that is due at `now`, to select from."""

BACKLOG_ORDER = ("due_at", "place")
_BACKLOG = f"""
SELECT page.*, amount, currency, status, ARRAY(
    SELECT DISTINCT action FROM attempts
    WHERE payment_key = own.payment_key AND (status IN ('queued', 'unknown', 'pending')) IS TRUE
) AS requests FROM (
    SELECT * FROM (
        SELECT *, {_PLACE} FROM (
            SELECT payment_id AS id, min(due_at) AS due_at,
                   array_remove(array_agg(DISTINCT queue), '') AS providers
            FROM {DUE_WORK} GROUP BY 1
        ) AS each
    ) AS placed
    WHERE (due_at, place) < (%(due_at)s, %(place)s)
    ORDER BY due_at DESC, place DESC LIMIT %(limit)s
) AS page, LATERAL (SELECT * FROM payments WHERE payment_key = {key_of("page.id")} LIMIT 1) AS own
"""


def _bounds(page: PageRequest, order: tuple[str, ...]) -> dict[str, int]:
    before = cursor_values(page.cursor, len(order)) if page.cursor else [2**62] * len(order)
    return dict(zip(order, before, strict=True)) | {"limit": page.limit}


async def _rows(connection: AsyncConnection, query: str, **values: Any) -> list[Row]:
    # Planned each time, because which partial index applies depends on the values.
    cursor = await connection.cursor(row_factory=dict_row).execute(query, values, prepare=False)
    return await cursor.fetchall()


async def payments(
    connection: AsyncConnection,
    page: PageRequest,
    *,
    lookup: Lookup | None = None,
    book: str | None = None,
    status: str | None = None,
) -> list[Row]:
    """`lookup` is one of our ids, full or short, a reference, an order, a customer or a provider's
    id. Each row's reference is still sealed.
    """
    where = (
        _BEFORE + " AND status = %(status)s" * bool(status) + " AND book = %(book)s" * bool(book)
    )
    books = "merchants.id = %(book)s" if book else "true"
    query = _LATEST.format(where=where, books=books)
    values: dict[str, Any] = _bounds(page, PAYMENT_ORDER) | {"book": book, "status": status}
    if lookup:
        text, values["customers"] = lookup.text, [*lookup[:2]]
        # The indexes fold only ASCII letters, so other letters are tried in each case.
        spellings = {each.encode().lower().decode() for each in (text, text.lower(), text.upper())}
        named = {
            f"spelling{number}": each for number, each in enumerate([*spellings, lookup.folded])
        }
        term = Term.parse(text)
        keys = key_range(term.digits[::-1]) if term.digits else (None, None)
        ranges = ("first_key", "last_key", "first_ref", "last_ref")
        values |= term._asdict() | named | dict(zip(ranges, keys + keys_like(text), strict=True))
        parts = [
            _LATEST.format(where=f"{where} AND lower({column}) = %({name})s", books=books)
            for column in ("reference", "order_id")
            for name in named
        ]
        query = " UNION ".join(f"({part})" for part in (_BY_ANY_ID.format(where=where), *parts))
    return await _rows(connection, _WITH_PROVIDER.format(query), **values)


async def answered_authorizations(
    connection: AsyncConnection, page: PageRequest, outcomes: Collection[str], **wanted: Any
) -> list[Row]:
    """The rows that `tallies` counts. `wanted` has `since`, `until`, `provider` and `currency`."""
    columns = [name for name in ("approved", "declined") if name in outcomes]
    filters = [f"{name} = %({name})s" for name in ("provider", "currency") if wanted[name]]
    query = _ANSWERED.format(
        where=" AND ".join(["true", *filters]),
        tally=" + ".join(columns),
        flag=f"({' OR '.join(columns)})",
    )
    return await _rows(connection, query, **wanted, **_bounds(page, ATTEMPT_ORDER))


async def unfinished_attempts(
    connection: AsyncConnection, page: PageRequest, statuses: list[str], provider: str | None
) -> list[Row]:
    select = f"SELECT * FROM (SELECT *, {_PLACE} FROM attempts) AS placed"
    conditions = {"status = ANY(%s)": statuses, "provider = %s": provider}
    return (await fetch_page(connection, select, conditions, ATTEMPT_ORDER, page)).rows


async def backlog(connection: AsyncConnection, page: PageRequest, now: Instant) -> list[Row]:
    """The payments that have work due."""
    return await _rows(connection, _BACKLOG, now=now, **_bounds(page, BACKLOG_ORDER))


async def merchant_names(connection: AsyncConnection, ids: Collection[str]) -> list[Row]:
    query = f"SELECT id, {NAME} AS name FROM merchants WHERE id = ANY(%(ids)s)"
    return await _rows(connection, query, ids=list(ids))


async def unsent_operations(connection: AsyncConnection, payment_ids: Collection[str]) -> list[Row]:
    query = """SELECT payment_id, action, provider, amount FROM attempts
               WHERE payment_key = ANY(%(keys)s::uuid[]) AND status = 'queued'"""
    return await _rows(connection, query, keys=keys_named_by(payment_ids))


async def lines(connection: AsyncConnection, ids: Collection[str]) -> list[Row]:
    query = "SELECT * FROM settlement_lines WHERE id = ANY(%(ids)s)"
    return await _rows(connection, query, ids=list(ids))


async def batch(connection: AsyncConnection, batch_id: str) -> list[Row]:
    return await _rows(
        connection, "SELECT * FROM settlement_batches WHERE id = %(id)s", id=batch_id
    )


async def tallies(connection: AsyncConnection, since: Instant, step: Duration) -> list[Row]:
    """Totals by provider, currency and `bucket`, which is the number of steps after `since`."""
    query = """
        SELECT (begins_at - %(since)s) / %(step)s AS bucket, provider, currency,
               sum(approved) AS approved, sum(declined) AS declined, sum(volume) AS volume
        FROM provider_tallies WHERE begins_at >= %(since)s GROUP BY 1, 2, 3"""
    return await _rows(connection, query, since=since, step=step)


async def provider_modes(connection: AsyncConnection) -> list[Row]:
    return await _rows(connection, "SELECT * FROM provider_modes")


async def writer(connection: AsyncConnection) -> Row:
    """This shard's role, epoch, term and position, and whether a writer holds its lease."""
    query = """SELECT role, epoch, term, position,
                      holder IS NOT NULL AND lease_until > now() AS is_held FROM shard"""
    return (await _rows(connection, query))[0]
