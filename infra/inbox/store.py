"""The inbox's tables, for the receiver and the workers. Each batch is one statement."""

from collections.abc import AsyncGenerator, Collection, Iterable, Sequence

import orjson
from psycopg import sql

from domain.core.values import Instant
from infra.postgres.database import Database
from infra.projector.reads import Reads
from orchestration.providers import RawEvent
from orchestration.webhooks.inbox import COMPARISON, InboundWebhook, ProcessingResult
from projections.payment_queries import attempts_by_ref

# The payloads travel as one run of bytes, which costs far less to send than an array.
_STORE = """
WITH given AS (
    SELECT * FROM json_to_recordset(%(notices)s::json)
    AS given (provider text, id text, type text, subject text, start int, size int)
), stored AS (
    INSERT INTO inbox (received_at, due_at, provider, id, type, subject)
    SELECT %(now)s::bigint, %(now)s::bigint, provider, id, type, subject FROM given
    ON CONFLICT (provider, id) DO NOTHING
    RETURNING number, provider, id
), kept AS (
    INSERT INTO inbox_payloads
    SELECT number, substring(%(payloads)b::bytea FROM start FOR size)
    FROM stored JOIN given USING (provider, id)
)
SELECT count(*), pg_notify(%(channel)s, provider) FROM stored GROUP BY provider
"""

_PAUSES = f"""
SELECT FROM inbox_pauses AS pause
WHERE pause.provider = inbox.provider AND inbox.type IN (pause.type, '{COMPARISON}')
"""

_DUE = f"""
SELECT number, id, type, subject,
       (SELECT payload FROM inbox_payloads WHERE number = inbox.number),
       received_at, tries, retry_at, state, EXISTS ({_PAUSES})
FROM inbox
WHERE provider = %s AND due_at <= %s
  AND subject NOT IN (SELECT json_array_elements_text(%s::json))
ORDER BY due_at, number LIMIT %s
"""

# The lock makes a concurrent resume wait, so that it sees these webhooks paused and releases them.
_HOLD = f"""
UPDATE inbox SET state = 'paused', due_at = NULL, early = false
WHERE number = ANY(%s::bigint[]) AND due_at IS NOT NULL AND EXISTS ({_PAUSES} FOR SHARE)
"""

# A redacted payment's webhook keeps its payload only until it has been processed.
_RECORD_RESULTS = """
WITH recorded AS (
    UPDATE inbox
    SET state = result->>1, reason = result->>2, tries = (result->>3)::int,
        retry_at = (result->>4)::bigint, due_at = (result->>5)::bigint, early = (result->>6)::bool
    FROM jsonb_array_elements(%s::jsonb) AS result
    WHERE number = (result->>0)::bigint AND state <> 'canceled'
    RETURNING number, subject, early, state IN ('done', 'ignored') AS is_finished
), kept AS (
    UPDATE inbox_redacted SET has_payload = true
    WHERE subject = ANY(ARRAY(SELECT subject FROM recorded WHERE is_finished AND early))
)
DELETE FROM inbox_payloads WHERE number = ANY(ARRAY(
    SELECT number FROM recorded
    WHERE is_finished AND NOT early
      AND (SELECT true FROM inbox_redacted WHERE subject = recorded.subject)
))
"""

_MAKE_DUE = """
UPDATE inbox SET due_at = least(due_at, %s)
WHERE early AND provider = %s AND subject = ANY(ARRAY(SELECT json_array_elements_text(%s::json)))
"""


def _json(value: object) -> str:
    return orjson.dumps(value).decode()


class PostgresInbox:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._channel = f"{database.schema}_inbox"

    async def store(self, provider: str, raw_events: Sequence[RawEvent], now: Instant) -> int:
        return await self.store_all(((provider, raw_event) for raw_event in raw_events), now)

    async def store_all(self, raw_events: Iterable[tuple[str, RawEvent]], now: Instant) -> int:
        distinct = {(provider, raw_event.id): raw_event for provider, raw_event in raw_events}
        rows, payloads, start = [], [], 1
        # Sorted, so that two processes storing the same webhooks cannot deadlock.
        for (provider, _), (notice_id, kind, subject, payload) in sorted(distinct.items()):
            row = {"provider": provider, "id": notice_id, "type": kind, "subject": subject}
            rows.append(row | {"start": start, "size": len(payload)})
            payloads.append(payload)
            start += len(payload)
        values = {
            "notices": _json(rows),
            "payloads": b"".join(payloads),
            "now": now,
            "channel": self._channel,
        }
        stored = sum(count for count, _ in await self._database.fetch_all(_STORE, values))
        if distinct and not stored:
            # Nothing was written, so nothing has waited for the database's replica.
            await self._database.confirm()
        return stored

    async def due(
        self, provider: str, now: Instant, limit: int, busy: Collection[str]
    ) -> list[InboundWebhook]:
        values = [provider, now, _json(list(busy)), limit]
        while True:
            async with self._database.pooled() as connection:
                rows = await (await connection.execute(_DUE, values, binary=True)).fetchall()
                if paused := [row[0] for row in rows if row[9]]:
                    await connection.execute(_HOLD, [paused])
            if len(paused) < len(rows) or not rows:
                return [InboundWebhook(r[0], RawEvent(*r[1:5]), *r[5:9]) for r in rows if not r[9]]

    async def record_results(
        self,
        provider: str,
        results: Sequence[ProcessingResult],
        progressed: Collection[str],
        now: Instant,
    ) -> int:
        async with self._database.pooled() as connection:
            await connection.execute(_RECORD_RESULTS, [_json(list(map(tuple, results)))])
            if not progressed:
                return 0
            return (
                await connection.execute(_MAKE_DUE, [now, provider, _json([*progressed])])
            ).rowcount

    async def arrivals(self) -> AsyncGenerator[str, None]:
        """Yields a provider's name whenever any process stores one of its webhooks."""
        async with self._database.own_connection() as connection:
            await connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(self._channel)))
            async for notification in connection.notifies():
                yield notification.payload


class ProjectedReferences:
    """Finds attempts by their provider's references, in every shard's read models."""

    def __init__(self, shards: Sequence[Reads]) -> None:
        self._shards = shards

    async def attempts(self, provider: str, refs: Collection[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for reads in self._shards:
            found |= await reads.query(attempts_by_ref, provider, refs)
            if len(found) == len(refs):
                break
        return found
