"""Listing, redelivering and purging webhook deliveries to merchants."""

from collections.abc import Mapping
from typing import Any

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.ids import HOUSE, book_of
from domain.core.values import Instant
from domain.merchants.endpoints import DeliveryCheckpoint
from infra.postgres.database import Database
from projections.merchant_events import event_bounds
from projections.paging import Page, PageRequest, fetch_page
from projections.platform_reads import Stretch

_MAX_PENDING = 200
_ROWS_PER_STATEMENT = 5_000

_PROGRESS = """
SELECT id, c.through, coalesce(p.through, sequence), coalesce(p.owed, '{}'), ARRAY(
    SELECT d.sequence FROM deliveries d
    WHERE d.endpoint_id = id AND status = 'pending' AND d.sequence <= c.through
    ORDER BY 1 LIMIT %(most)s
) FROM endpoints
JOIN delivery_cursors c ON c.endpoint_id = id AND c.epoch = (SELECT epoch FROM shard)
LEFT JOIN endpoint_progress p ON p.endpoint_id = id
WHERE %(only)s::text IS NULL OR id = %(only)s
"""
_GIVE_UP = """
UPDATE deliveries SET status = 'failed', at = %(now)s WHERE status = 'pending' AND ctid = ANY(ARRAY(
    SELECT ctid FROM deliveries WHERE status = 'pending' AND give_up_at < %(now)s AND (
        endpoint_id = ANY(%(down)s) OR endpoint_id NOT IN (SELECT id FROM endpoints WHERE enabled)
    ) LIMIT %(most)s
))
"""
_PURGE = """
DELETE FROM deliveries WHERE status <> 'pending' AND ctid = ANY(ARRAY(
    SELECT ctid FROM deliveries WHERE status <> 'pending' AND at < %(before)s LIMIT %(most)s
))
"""


async def deliveries(
    connection: AsyncConnection, endpoint_id: str, status: str | None, page: PageRequest
) -> Page:
    conditions = {"endpoint_id = %s": endpoint_id, "status = %s": status}
    select = "SELECT * FROM deliveries"
    page = await event_bounds(connection, book_of(endpoint_id), page)
    return await fetch_page(connection, select, conditions, ["sequence"], page, "sequence")


async def platform_deliveries(
    connection: AsyncConnection, high: int, page: PageRequest, endpoint_id: str, status: str | None
) -> Stretch:
    """One shard's deliveries to a platform's endpoint, from the position `high` down."""
    conditions = {"endpoint_id = %s": endpoint_id, "status = %s": status, "sequence <= %s": high}
    select = (
        "SELECT * FROM deliveries d,"
        " LATERAL (SELECT position, recorded_at FROM events WHERE position = d.sequence) e"
    )
    first = page._replace(cursor=None)
    rows, more = await fetch_page(
        connection, select, conditions, ["sequence"], first, "recorded_at"
    )
    return Stretch(rows, rows[-1]["position"] - 1 if more else 0)


async def redeliver(
    connection: AsyncConnection,
    endpoint_id: str,
    merchant_event: Mapping[str, Any],
    *,
    now: Instant,
    give_up_at: Instant,
) -> dict[str, Any]:
    place = merchant_event["sequence"]
    if book_of(endpoint_id) == HOUSE:
        query = (
            "SELECT position FROM events WHERE book_key(stream) = book_key(%s) AND sequence = %s"
        )
        found = await connection.execute(query, [merchant_event["book"], place])
        ((place,),) = await found.fetchall()
    cursor = await connection.cursor(row_factory=dict_row).execute(
        "INSERT INTO deliveries (endpoint_id, sequence, event_id, at, give_up_at)"
        " VALUES (%s, %s, %s, %s, %s) ON CONFLICT (endpoint_id, sequence) DO UPDATE"
        " SET status = 'pending', failures = 0, at = excluded.at, event_id = excluded.event_id,"
        " give_up_at = excluded.give_up_at RETURNING *",
        [endpoint_id, place, merchant_event["id"], now, give_up_at],
    )
    (row,) = await cursor.fetchall()
    return row


async def unrecorded_progress(
    connection: AsyncConnection, only: str | None = None
) -> list[DeliveryCheckpoint]:
    """The progress of each endpoint that has advanced since it was last recorded in the log."""
    cursor = await connection.execute(_PROGRESS, {"most": _MAX_PENDING + 1, "only": only})
    moved = []
    for endpoint_id, through, noted_through, noted_owed, owed in await cursor.fetchall():
        if len(owed) > _MAX_PENDING:
            through = owed.pop() - 1
        if (through, owed) != (noted_through, noted_owed):
            moved.append(DeliveryCheckpoint(endpoint_id, through, tuple(owed)))
    return moved


async def expire_and_purge(
    database: Database, down: list[str], *, now: Instant, before: Instant
) -> None:
    """Fails expired deliveries to endpoints that are down or disabled, and purges old ones.

    Any other delivery fails only after an attempt, so an outage on our side drops none.
    """
    values = {"now": now, "before": before, "down": down, "most": _ROWS_PER_STATEMENT}
    for statement in (_GIVE_UP, _PURGE):
        rows = _ROWS_PER_STATEMENT
        while rows == _ROWS_PER_STATEMENT:
            async with database.pooled(60) as connection:
                rows = (await connection.execute(statement, values)).rowcount
