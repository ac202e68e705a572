"""The queue of webhook deliveries. It is filled from read models, so only with released events."""

from collections.abc import Callable, Collection, Mapping, Sequence

import orjson
from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.ids import HOUSE, book_of
from domain.core.values import MINUTE, Duration, Instant, rfc3339
from domain.merchants.endpoints import SigningSecret
from infra.postgres.database import Database
from infra.security.sealed_text import TextSealer
from orchestration.notifications.deliveries import Delivery, DeliveryAttempt
from projections.merchant_events import merchant_event_document

_EVENTS_PER_FILL = 5_000
_ATTEMPTS_KEPT = 50
# Swapping in rebuilt read models can move them back with no new event, so all endpoints are checked
# periodically.
_FULL_SCAN_INTERVAL = MINUTE

_ENDPOINTS = """
SELECT id, NOT EXISTS (
    SELECT FROM delivery_cursors WHERE endpoint_id = id AND epoch = (SELECT epoch FROM shard)
) FROM endpoints
"""
_WITH_NEW_EVENTS = f"""
WHERE EXISTS (SELECT FROM endpoints) AND book = ANY(
    ARRAY(SELECT DISTINCT book FROM events WHERE position > %s AND position <= %s)
    || '{HOUSE}'::text
)
"""
# An event's id holds its book and its sequence.
_NOTICE = """
SELECT * FROM notices WHERE id = d.event_id AND book = 'mer_' || substr(d.event_id, 5, 12)
AND sequence = ('x' || substr(d.event_id, 17, 12))::bit(48)::bigint LIMIT 1
"""

_DELETE_LOST_EVENTS = f"""
DELETE FROM deliveries d WHERE endpoint_id = ANY(%(ids)s) AND NOT EXISTS ({_NOTICE})
"""
_RESUME_FROM_PROGRESS = f"""
WITH noted AS (
    SELECT id, book, coalesce(through, sequence) AS through, owed
    FROM endpoints LEFT JOIN endpoint_progress ON endpoint_id = id WHERE id = ANY(%(ids)s)
), queued AS (
    INSERT INTO deliveries (endpoint_id, sequence, event_id, at, give_up_at)
    SELECT noted.id, n.sequence, n.id, %(now)s, %(give_up_at)s
    FROM noted JOIN notices n ON n.book = noted.book AND n.sequence = ANY(owed)
    UNION ALL
    SELECT noted.id, position, n.id, %(now)s, %(give_up_at)s
    FROM noted JOIN events e ON noted.book = '{HOUSE}' AND position = ANY(owed)
    JOIN notices n ON n.book = e.book AND n.sequence = e.sequence
    ON CONFLICT DO NOTHING
)
INSERT INTO delivery_cursors SELECT through, (SELECT epoch FROM shard), id FROM noted
ON CONFLICT (endpoint_id) DO UPDATE SET through = excluded.through, epoch = excluded.epoch
"""
_QUEUED = """
    INSERT INTO deliveries (endpoint_id, sequence, event_id, at, give_up_at)
    SELECT endpoint_id, sequence, id, %(now)s, %(give_up_at)s FROM news
    WHERE ARRAY['*', split_part(type, '.', 1) || '.*', type] && (
        SELECT types FROM endpoint_filters f
        WHERE f.endpoint_id = news.endpoint_id AND f.sequence < news.sequence
        ORDER BY f.sequence DESC LIMIT 1
    )
    ON CONFLICT DO NOTHING
"""
_QUEUE = f"""
WITH news AS (
    SELECT endpoint_id, n.* FROM delivery_cursors JOIN endpoints e ON e.id = endpoint_id, LATERAL (
        SELECT sequence, id, type FROM notices
        WHERE book = e.book AND sequence > through ORDER BY sequence LIMIT %(most)s
    ) n WHERE endpoint_id = ANY(%(ids)s)
), queued AS ({_QUEUED})
UPDATE delivery_cursors c SET through = last
FROM (SELECT endpoint_id, max(sequence) AS last, count(*) AS events FROM news GROUP BY 1) seen
WHERE c.endpoint_id = seen.endpoint_id RETURNING c.endpoint_id, events
"""
# Progress is recorded in the log, which would be further progress. So the cursor stops at the last
# merchant event, unless the whole stretch has been read.
_QUEUE_FOR_PLATFORM = f"""
WITH stretch AS (
    SELECT endpoint_id, through AS low,
           least(through + %(most)s, (SELECT max(position) FROM checkpoint)) AS high
    FROM delivery_cursors WHERE endpoint_id = ANY(%(ids)s)
), news AS (
    SELECT endpoint_id, found.* FROM stretch, LATERAL (
        SELECT position AS sequence, n.* FROM events e, LATERAL (
            SELECT id, type FROM notices WHERE book = e.book AND sequence = e.sequence LIMIT 1
        ) n WHERE position > low AND position <= high ORDER BY position
    ) found
), queued AS ({_QUEUED})
UPDATE delivery_cursors c SET through = last FROM stretch, LATERAL (
    SELECT CASE WHEN high - low = %(most)s THEN high ELSE max(sequence) END AS last
    FROM news WHERE news.endpoint_id = stretch.endpoint_id
) seen
WHERE c.endpoint_id = stretch.endpoint_id AND last IS NOT NULL RETURNING c.endpoint_id, high - low
"""
# Skips from endpoint to endpoint through the index, so the size of a backlog costs nothing.
_WAITING = """
WITH RECURSIVE heads AS (
    (SELECT endpoint_id, at FROM deliveries WHERE status = 'pending' ORDER BY 1, 2 LIMIT 1)
    UNION ALL
    SELECT following.* FROM heads, LATERAL (
        SELECT endpoint_id, at FROM deliveries
        WHERE status = 'pending' AND endpoint_id > heads.endpoint_id ORDER BY 1, 2 LIMIT 1
    ) following
)
SELECT endpoint_id FROM heads
WHERE at <= %s AND (SELECT enabled FROM endpoints WHERE id = endpoint_id)
"""
_DUE = f"""
SELECT share.id AS endpoint_id, sealed_url, secrets, d.at, give_up_at, failures,
       d.sequence AS place, n.*
FROM json_to_recordset(%s::json) AS share (id text, most integer, skip bigint[]), LATERAL (
    SELECT * FROM endpoints WHERE id = share.id AND enabled LIMIT 1
) e, LATERAL (
    SELECT * FROM deliveries
    WHERE endpoint_id = share.id AND status = 'pending' AND at <= %s AND sequence <> ALL(skip)
    ORDER BY at, sequence LIMIT most
) d, LATERAL ({_NOTICE}) n
"""
# If a redelivery was requested during the attempt, `at` has changed, and the row stays due.
_RECORD = f"""
UPDATE deliveries d SET
    attempts = jsonb_build_array(attempt) || (attempts - {_ATTEMPTS_KEPT - 1}),
    status = CASE WHEN d.at = due_at THEN tried.status ELSE d.status END,
    failures = CASE WHEN d.at = due_at THEN tried.failures ELSE d.failures END,
    at = CASE WHEN d.at = due_at THEN tried.at ELSE d.at END
FROM json_to_recordset(%s::json) AS tried (
    endpoint_id text, sequence bigint, due_at bigint, at bigint, failures integer, status text,
    attempt jsonb
) WHERE d.endpoint_id = tried.endpoint_id AND d.sequence = tried.sequence
"""


class PostgresOutbox:
    def __init__(
        self,
        database: Database,
        projected: Callable[[], int],
        retry_for: Duration,
        texts: TextSealer,
    ) -> None:
        self._texts = texts
        self._database = database
        self._projected = projected
        self._retry_for = retry_for
        self._seen = 0
        self._next_full_scan_at = 0
        self._behind: set[str] = set()
        self._has_endpoints = True

    async def fill(self, now: Instant) -> None:
        position, full_scan = self._projected(), now >= self._next_full_scan_at
        if position <= self._seen and not full_scan and not self._behind:
            return
        times = {"now": now, "give_up_at": now + self._retry_for}
        async with self._database.pooled(None if full_scan else 10) as connection:
            if full_scan:
                cursor = await connection.execute(_ENDPOINTS)
                self._next_full_scan_at = now + _FULL_SCAN_INTERVAL
            else:
                cursor = await connection.execute(
                    _ENDPOINTS + _WITH_NEW_EVENTS, [self._seen, position]
                )
            endpoints = await cursor.fetchall()
            if endpoints or full_scan:
                self._has_endpoints = bool(endpoints)
            if new := [endpoint_id for endpoint_id, lacks_cursor in endpoints if lacks_cursor]:
                await connection.execute(_DELETE_LOST_EVENTS, {"ids": new})
                await connection.execute(_RESUME_FROM_PROGRESS, {"ids": new, **times})
            if ids := self._behind.union(endpoint_id for endpoint_id, _ in endpoints):
                self._behind = await _queue(connection, list(ids), times)
        self._seen = position

    async def waiting(self, now: Instant) -> list[str]:
        return await self._database.fetch_column(_WAITING, [now]) if self._has_endpoints else []

    async def due(
        self, shares: Mapping[str, int], skip: Mapping[str, Collection[int]], now: Instant
    ) -> list[Delivery]:
        asked = [{"id": each, "most": n, "skip": list(skip[each])} for each, n in shares.items()]
        async with self._database.pooled() as connection:
            cursor = connection.cursor(row_factory=dict_row)
            await cursor.execute(_DUE, [orjson.dumps(asked).decode(), now])
            rows = await cursor.fetchall()
        documents = await self._texts.reveal(list(map(merchant_event_document, rows)))
        return [
            Delivery(
                endpoint_id=row["endpoint_id"],
                sequence=row["place"],
                event_id=row["id"],
                due_at=row["at"],
                give_up_at=row["give_up_at"],
                failures=row["failures"],
                sealed_url=row["sealed_url"],
                secrets=tuple(map(SigningSecret._make, row["secrets"])),
                body=orjson.dumps(document),
            )
            for row, document in zip(rows, documents, strict=True)
        ]

    async def record(self, results: Sequence[DeliveryAttempt]) -> None:
        rows = [
            {
                "endpoint_id": attempt.delivery.endpoint_id,
                "sequence": attempt.delivery.sequence,
                "due_at": attempt.delivery.due_at,
                "at": attempt.retry_at or attempt.ended_at,
                "failures": attempt.delivery.failures + (not attempt.response.accepted),
                "status": attempt.status,
                "attempt": {
                    "at": rfc3339(attempt.began_at),
                    "duration_ms": (attempt.ended_at - attempt.began_at) // 1000,
                    **attempt.response._asdict(),
                },
            }
            for attempt in results
        ]
        await self._database.run(_RECORD, [orjson.dumps(rows).decode()])


async def _queue(connection: AsyncConnection, ids: list[str], times: dict[str, int]) -> set[str]:
    """Queues new events for these endpoints, and returns those that may have more."""
    most, behind = max(10, _EVENTS_PER_FILL // len(ids)), set[str]()
    for statement, for_platform in ((_QUEUE, False), (_QUEUE_FOR_PLATFORM, True)):
        if some := [each for each in ids if (book_of(each) == HOUSE) == for_platform]:
            cursor = await connection.execute(statement, {"ids": some, "most": most, **times})
            behind |= {each for each, events in await cursor.fetchall() if events == most}
    return behind
