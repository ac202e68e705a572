"""Queries for checking a settlement file's origin, reversing its import and closing its days."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from datetime import date
from typing import Any, NamedTuple

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.values import Instant, rfc3339
from domain.ledger.chart import receivable
from domain.ledger.entries import Posting
from domain.settlement.claims import BATCH_MISMATCH, FEE_MISMATCH, batch_id
from domain.settlement.items import CAPTURE_REVERSALS, CAPTURES, REFUND_REVERSALS, REFUNDS
from domain.settlement.unposting import PostedEntry
from projections.keys import keys_named_by


async def _rows(connection: AsyncConnection, query: str, **values: Any) -> list[Any]:
    return await (await connection.execute(query, values)).fetchall()


def file_document(row: dict[str, Any]) -> dict[str, Any]:
    shown = ("id", "provider", "name", "sha256", "format", "lines", "actor", "status")
    return {name: row[name] for name in (*shown, "proposal", "reversal")} | {
        "first_day": row["first_day"] and str(row["first_day"]),
        "last_day": row["last_day"] and str(row["last_day"]),
        "created_at": rfc3339(row["received_at"]),
        "complete": row["status"] == "imported",
    }


async def _files(connection: AsyncConnection, rest: str, *values: Any) -> list[dict[str, Any]]:
    cursor = connection.cursor(row_factory=dict_row)
    await cursor.execute(f"SELECT f.* FROM settlement_files AS f {rest}", values)
    return [file_document(row) for row in await cursor.fetchall()]


async def file(connection: AsyncConnection, file_id: str) -> dict[str, Any]:
    return (await _files(connection, "WHERE id = %s", file_id))[0]


async def being_reversed(connection: AsyncConnection) -> list[dict[str, Any]]:
    return await _files(connection, "WHERE status = 'reversing' ORDER BY position")


async def latest(connection: AsyncConnection, provider: str) -> dict[str, Any] | None:
    """The completely imported file that has the latest last day."""
    which = "WHERE provider = %s AND status = 'imported'"
    order = "ORDER BY last_day DESC NULLS LAST, position DESC LIMIT 1"
    return next(iter(await _files(connection, f"{which} {order}", provider)), None)


async def reach_past(
    connection: AsyncConnection, provider: str, day: date, ends_at: Instant
) -> bool:
    """Whether a file has lines of a later day, or has this day's and came after it had ended."""
    rest = """WHERE provider = %s AND status = 'imported'
        AND (last_day > %s OR (last_day = %s AND received_at >= %s)) LIMIT 1"""
    return bool(await _files(connection, rest, provider, day, day, ends_at))


async def overlapping(connection: AsyncConnection, file_id: str) -> list[dict[str, Any]]:
    """Other files that cover the same days."""
    rest = """JOIN settlement_files AS its ON its.id = %s AND its.provider = f.provider
        WHERE f.status = 'imported' AND f.id <> its.id
          AND coalesce(f.first_day <= its.last_day AND f.last_day >= its.first_day, true)
        ORDER BY f.position"""
    return await _files(connection, rest, file_id)


async def merchants_accounts(connection: AsyncConnection, provider: str) -> list[str]:
    query = """SELECT DISTINCT profile->'provider_accounts'->>%(provider)s::text FROM merchants"""
    return [name for (name,) in await _rows(connection, query, provider=provider) if name]


class Size(NamedTuple):
    lines: int
    amounts: dict[str, int]
    """By currency: the larger of its credits and its debits."""

    @classmethod
    def of(cls, sums: Iterable[tuple[str, int, int, int]]) -> "Size":
        lines, credits, debits = 0, Counter[str](), Counter[str]()
        for currency, count, credit, debit in sums:
            lines += count
            credits[currency] += credit
            debits[currency] += debit
        return cls(lines, dict(sorted((credits | debits).items())))


async def sums(connection: AsyncConnection, file_id: str) -> list[tuple[str, int, int, int]]:
    """By currency: the count, credits and debits of the lines that this file first imported."""
    query = """
        SELECT currency, count(*), sum(greatest(gross, net, 0)) FILTER (WHERE posted),
               -sum(least(gross, net, 0)) FILTER (WHERE posted)
        FROM (SELECT *, state NOT IN ('earlier', 'dismissed') AS posted FROM settlement_lines
              WHERE file_id = %(file_id)s AND state <> 'reversed') AS lines GROUP BY 1"""
    rows = await _rows(connection, query, file_id=file_id)
    return [(code, count, int(credit or 0), int(debit or 0)) for code, count, credit, debit in rows]


async def unreversed_lines(
    connection: AsyncConnection, file_id: str, *, after: int, most: int
) -> list[tuple[int, str]]:
    query = """SELECT position, id FROM settlement_lines WHERE file_id = %(file_id)s
        AND position > %(after)s AND state <> 'reversed' ORDER BY position LIMIT %(most)s"""
    return await _rows(connection, query, file_id=file_id, after=after, most=most)


def _entries(rows: list[Any]) -> list[PostedEntry]:
    return [
        PostedEntry(kind, source, at, tuple(map(Posting._make, ps)))
        for kind, source, at, ps in rows
    ]


async def posted_by_lines(
    connection: AsyncConnection, payment_ids: Collection[str], sources: Collection[str]
) -> list[PostedEntry]:
    query = """SELECT kind, source, effective_at, postings FROM entries
        WHERE payment_key = ANY(%(keys)s::uuid[]) AND source = ANY(%(sources)s) ORDER BY sequence"""
    keys = keys_named_by(payment_ids)
    return _entries(await _rows(connection, query, keys=keys, sources=[*sources]))


async def booked_with_lines(
    connection: AsyncConnection, payment_ids: Collection[str], sources: Collection[str]
) -> list[dict[str, Any]]:
    """The captures, refunds and failures that were booked in one commit with these lines."""
    query = """
        SELECT payment_id, kind, postings FROM entries AS e
        WHERE payment_key = ANY(%(keys)s::uuid[]) AND kind = ANY(%(kinds)s) AND EXISTS (
            SELECT FROM entries WHERE payment_key = e.payment_key AND recorded_at = e.recorded_at
              AND kind = 'settlement' AND source = ANY(%(sources)s))
        ORDER BY sequence"""
    kinds = [*CAPTURES, *CAPTURE_REVERSALS, *REFUNDS, *REFUND_REVERSALS]
    keys = keys_named_by(payment_ids)
    rows = await _rows(connection, query, keys=keys, sources=[*sources], kinds=kinds)
    return [
        {"payment_id": payment_id, "kind": kind, "currency": currency, "amount": abs(amount)}
        for payment_id, kind, postings in rows
        for account, currency, amount in postings
        if receivable.name_in(account)
    ]


async def resolution_entries(
    connection: AsyncConnection, case_ids: Collection[str]
) -> list[PostedEntry]:
    """The entries that resolved these house-book cases, and have not been reversed."""
    query = """
        WITH own AS (SELECT * FROM entries
                     WHERE book = 'house' AND split_part(source, '/', 1) = ANY(%(ids)s))
        SELECT kind, source, effective_at, postings FROM own WHERE kind <> 'import_reversal'
          AND source || '/' || kind NOT IN (SELECT source FROM own) ORDER BY sequence"""
    return _entries(await _rows(connection, query, ids=[*case_ids])) if case_ids else []


async def batches(connection: AsyncConnection, file_id: str) -> list[tuple[str, int]]:
    """The batches of this file's lines, each with the number of them that still count."""
    query = """SELECT provider, provider_account, batch, currency,
               count(*) FILTER (WHERE state NOT IN ('dismissed', 'reversed'))
        FROM settlement_lines WHERE file_id = %(file_id)s AND batch IS NOT NULL
        GROUP BY 1, 2, 3, 4"""
    return [(batch_id(*key), own) for *key, own in await _rows(connection, query, file_id=file_id)]


async def house_cases(
    connection: AsyncConnection, file_id: str, lines_by_batch: Mapping[str, int]
) -> list[tuple[str, str, int]]:
    """Returns (id, kind, closings) for this file's cases that do not hold a line.

    They are the cases about its lines, and those about batches that contain only its lines.
    """
    query = f"""
        SELECT c.id, c.kind, closings FROM cases AS c
        JOIN settlement_lines AS l ON l.id = split_part(subject, '/', 1)
        WHERE file_id = %(file_id)s
          AND (c.kind = '{FEE_MISMATCH}' OR (is_open AND subject <> l.id))
        UNION ALL
        SELECT c.id, kind, closings FROM cases AS c
        JOIN unnest(%(batches)s::text[], %(own)s::bigint[]) AS its (id, lines) ON evidence = its.id
        JOIN settlement_batches AS b ON b.id = its.id AND b.lines = its.lines
        WHERE kind = '{BATCH_MISMATCH}'"""
    batches, own = [*lines_by_batch], [*lines_by_batch.values()]
    return await _rows(connection, query, file_id=file_id, batches=batches, own=own)
