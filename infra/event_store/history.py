"""Reads one payment's history directly from the log."""

from psycopg import AsyncConnection

from domain.core.values import Instant
from infra.event_store.rows import COLUMNS, Row
from projections.keys import key_named_by


async def payment_history(
    connection: AsyncConnection,
    payment_id: str,
    before_sequence: int | None = None,
    limit: int | None = None,
    since: Instant | None = None,
    until: Instant | None = None,
) -> list[Row]:
    """Newest first. It stops at the read models' checkpoint, to show only released events."""
    cursor = await connection.execute(
        f"""
        SELECT {COLUMNS} FROM events
        WHERE stream = ANY(
            %(id)s::text || ARRAY(SELECT id FROM attempts WHERE payment_key = %(key)s))
          AND position + 0 <= (SELECT position FROM checkpoint)
          AND (%(before)s::bigint IS NULL OR sequence + 0 < %(before)s)
          AND recorded_at BETWEEN coalesce(%(since)s::bigint, recorded_at)
                              AND coalesce(%(until)s::bigint, recorded_at)
        ORDER BY sequence + 0 DESC LIMIT %(limit)s
        """,
        {
            "id": payment_id,
            "key": key_named_by(payment_id),
            "before": before_sequence,
            "limit": limit,
            "since": since,
            "until": until,
        },
        binary=True,
    )
    return list(map(Row._make, await cursor.fetchall()))
