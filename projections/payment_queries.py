"""Queries on payments. Those that a merchant can run are restricted to its own book."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import orjson
from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.values import Instant
from orchestration.recovery import WorkQuery
from projections import provider_refs
from projections.keys import PAYMENT_ID, key_named_by, keys_named_by, operation
from projections.paging import Page, PageRequest, fetch_page, merged_page
from projections.stored_documents import COLUMNS, document_of


class Lookup(NamedTuple):
    """Text to find payments by, with the keyed hashes that stand for it where it is sealed."""

    text: str
    digest: str
    folded: str
    """This one ignores letter case, as the indexes do for the console's search."""


class PaymentFilter(NamedTuple):
    status: str | None = None
    reference: Lookup | None = None
    order_id: Lookup | None = None
    customer: Lookup | None = None
    currency: str | None = None
    created_after: Instant | None = None
    created_before: Instant | None = None


_DOCUMENTS = f"""
SELECT found.* FROM unnest(%s::uuid[]) AS key,
LATERAL (SELECT {COLUMNS} FROM payments WHERE payment_key = key LIMIT 1) AS found
"""


async def documents(
    connection: AsyncConnection, payment_ids: list[str]
) -> list[dict[str, Any] | None]:
    """In the order asked. The caller must check that it owns each id's book."""
    cursor = await connection.cursor(row_factory=dict_row).execute(
        _DOCUMENTS, [keys_named_by(payment_ids)]
    )
    found: dict[str, list[dict[str, Any]]] = {}
    # An id that is asked for twice has two rows, so that each caller may change its own document.
    for row in await cursor.fetchall():
        found.setdefault(row["id"], []).append(row)
    return [document_of(found[each].pop()) if each in found else None for each in payment_ids]


def _having(column: str, wanted: Lookup | None) -> list[dict[str, object]]:
    if wanted is None:
        return [{}]
    # The indexes fold only ASCII letters.
    spellings = {wanted.text.encode().lower().decode(), wanted.folded}
    exact = f"coalesce(unusual->'{column}'->>'digest', {column}) = ANY(%s)"
    return [
        {f"{column} IS NOT NULL AND lower({column}) = %s": spelling, exact: [*wanted[:2]]}
        for spelling in spellings
    ]


def alternatives_of(wanted: PaymentFilter) -> list[dict[str, object]]:
    """Each payment that is wanted meets exactly one of these sets of conditions.

    To save a sort, the planner would go through a large book in order. So each set has a single
    spelling, whose index gives that order too, and a customer's payments are found beforehand.
    """
    by_customer = "SELECT payment_key FROM payments WHERE customers && %s::text[]"
    common = {
        "status = %s": wanted.status,
        f"payment_key = ANY(ARRAY({by_customer}))": wanted.customer and [*wanted.customer[:2]],
        "currency = %s": wanted.currency,
        "created_at > %s": wanted.created_after,
        "created_at < %s": wanted.created_before,
    }
    return [
        {**common, **reference, **order}
        for reference in _having("reference", wanted.reference)
        for order in _having("order_id", wanted.order_id)
    ]


async def payments(
    connection: AsyncConnection, book: str, wanted: PaymentFilter, page: PageRequest
) -> Page:
    select, order = f"SELECT sequence, {COLUMNS} FROM payments", ("created_at", "sequence")

    async def fetch(each: PageRequest) -> list[dict[str, Any]]:
        pages = [
            await fetch_page(connection, select, {"book = %s": book} | conditions, order, each)
            for conditions in alternatives_of(wanted)
        ]
        return [row for found in pages for row in found.rows]

    found = await merged_page(fetch, order, page)
    return found._replace(rows=with_documents(found.rows))


def with_documents(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row | {"document": document_of(row)} for row in rows]


async def attempts_by_ref(
    connection: AsyncConnection, provider: str, refs: Collection[str]
) -> dict[str, str]:
    """Maps the provider's ids to our attempts, and omits the ids that are unknown."""
    found = await provider_refs.owners(connection, provider, refs)
    return {ref: attempt_id for ref, _, attempt_id in found}


_NAMED = f"""
SELECT wanted, found.* FROM json_each_text(%s::json) AS asked (wanted, key), LATERAL (
    SELECT payment_id, id, provider FROM attempts WHERE payment_key = key::uuid AND id = wanted
    UNION ALL
    SELECT {PAYMENT_ID}, name, provider FROM {operation("wanted")}
    UNION ALL
    SELECT id, NULL, NULL FROM payments WHERE payment_key = key::uuid AND id = wanted
    LIMIT 1
) AS found
"""


class Named(NamedTuple):
    payment_id: str
    attempt_id: str | None
    provider: str | None


async def by_id(connection: AsyncConnection, texts: Collection[str]) -> dict[str, Named]:
    """Those of the texts that are the id of an attempt or of a payment."""
    if not texts:
        return {}
    asked = orjson.dumps({text: key_named_by(text) for text in texts}).decode()
    cursor = await connection.execute(_NAMED, [asked])
    return {text: Named(*found) for text, *found in await cursor.fetchall()}


async def due_payments(
    connection: AsyncConnection, queries: Sequence[WorkQuery], now: Instant, skip: Collection[str]
) -> list[str]:
    queues, priorities, limits = zip(*queries, strict=True)
    cursor = await connection.execute(
        """
        SELECT due.payment_id
        FROM unnest(%s::text[], %s::int[], %s::int[]) AS ask (queue, priority, most)
        CROSS JOIN LATERAL (
            SELECT payment_id, due_at FROM due_work
            WHERE queue = ask.queue AND priority = ask.priority AND due_at <= %s
              AND payment_id <> ALL(%s::text[])
            ORDER BY due_at, payment_id LIMIT ask.most
        ) AS due
        ORDER BY ask.priority, due.due_at, due.payment_id
        """,
        [list(queues), list(map(int, priorities)), list(limits), now, list(skip)],
    )
    return [payment_id for (payment_id,) in await cursor.fetchall()]


_EACH_BOOKS_OLDEST = """
WITH RECURSIVE books (queue, priority, most, book, place) AS (
    SELECT *, %(start)s::text COLLATE "C", 0
    FROM unnest(%(queues)s::text[], %(priorities)s::int[], %(limits)s::int[])
    UNION ALL
    SELECT queue, priority, most, coalesce((
        SELECT min(substr(payment_id, 5, 12)) FROM due_work AS work
        WHERE (work.queue, work.priority) = (books.queue, books.priority) AND work.queue <> ''
          AND substr(payment_id, 5, 12) > books.book
    ), ''), place + 1
    FROM books WHERE place < %(books)s
), turns AS (
    SELECT queue, priority, most, book, min(place) AS place FROM books GROUP BY 1, 2, 3, 4
), found AS (
    SELECT payment_id, priority, most,
           row_number() OVER (PARTITION BY queue, priority ORDER BY rank, place) AS turn
    FROM turns CROSS JOIN LATERAL (
        SELECT payment_id, row_number() OVER (ORDER BY due_at) AS rank FROM due_work AS work
        WHERE (work.queue, work.priority) = (turns.queue, turns.priority) AND work.queue <> ''
          AND substr(payment_id, 5, 12) = turns.book AND due_at <= %(now)s
          AND payment_id <> ALL(%(skip)s::text[])
        ORDER BY due_at LIMIT turns.most
    ) AS due
)
SELECT payment_id FROM found WHERE turn <= most ORDER BY priority, turn
"""
_BOOKS_AT_A_TIME = 20


async def due_payments_by_book(
    connection: AsyncConnection,
    queries: Sequence[WorkQuery],
    now: Instant,
    skip: Collection[str],
    start: str,
) -> list[str]:
    """The oldest due payments, round-robin by book, so no merchant waits behind another's backlog.

    One call examines only a few books, beginning after `start` and wrapping around.
    """
    queues, priorities, limits = zip(*queries, strict=True)
    cursor = await connection.execute(
        _EACH_BOOKS_OLDEST,
        {
            "queues": list(queues),
            "priorities": list(map(int, priorities)),
            "limits": list(limits),
            "start": start,
            "books": _BOOKS_AT_A_TIME,
            "now": now,
            "skip": list(skip),
        },
    )
    return [payment_id for (payment_id,) in await cursor.fetchall()]


class Unfinished(NamedTuple):
    provider: str
    status: str
    attempts: int
    oldest_at: Instant


async def unfinished_attempts(connection: AsyncConnection) -> list[Unfinished]:
    cursor = await connection.execute(
        "SELECT provider, status, count(*), min(created_at) FROM attempts"
        " WHERE status IN ('unknown', 'pending', 'queued') GROUP BY provider, status"
    )
    return list(map(Unfinished._make, await cursor.fetchall()))
