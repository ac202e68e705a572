"""Reads one payment's history directly from the log."""

from psycopg import AsyncConnection

from domain.core.values import Instant
from infra.event_store.feed import select_rows
from infra.event_store.rows import Row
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
    rows = await select_rows(
        connection,
        """
        SELECT * FROM stream_rows(
            %(id)s::text || ARRAY(SELECT id FROM attempts WHERE payment_key = %(key)s))
        WHERE position <= (SELECT position FROM checkpoint)
          AND (%(before)s::bigint IS NULL OR sequence < %(before)s)
          AND recorded_at BETWEEN coalesce(%(since)s::bigint, recorded_at)
                              AND coalesce(%(until)s::bigint, recorded_at)
        ORDER BY sequence DESC LIMIT %(limit)s
        """,
        {
            "id": payment_id,
            "key": key_named_by(payment_id),
            "before": before_sequence,
            "limit": limit,
            "since": since,
            "until": until,
        },
    )
    return rows[::-1]
