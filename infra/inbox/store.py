"""One shard's inbox, for the receiver and the workers. Migration 0050 describes its tables."""

from collections.abc import AsyncGenerator, Collection, Sequence

import orjson
from psycopg import sql

from domain.core.values import Instant
from infra.inbox import payloads
from infra.postgres.database import Database
from orchestration.providers import RawEvent
from orchestration.webhooks.inbox import COMPARISON, InboundWebhook, ProcessingResult

NUMBERS_A_DAY = 10**9
FIRST_DATED_NUMBER = 7_000 * NUMBERS_A_DAY
"""Lower numbers are from releases that kept every webhook in the first shard."""

WITH_PAYLOAD = """
LEFT JOIN LATERAL (
    SELECT payload, format FROM inbox_payloads WHERE number = webhook.number LIMIT 1
) AS body ON true
"""
"""Follows a table named `webhook`. A plain join could search every partition."""

IS_FINISHED = "state IN ('done', 'ignored', 'canceled') AND due_at IS NULL"

CLOSE = """
WITH closed AS (DELETE FROM inbox_unfinished WHERE {which} RETURNING *)
UPDATE inbox_events SET state = {state}, reason = closed.reason, tries = closed.tries FROM closed
WHERE inbox_events.number = closed.number
  AND inbox_events.number = ANY(ARRAY(SELECT number FROM closed))
"""

_NUMBERS = "number = ANY(string_to_array(%s, ' ')::bigint[])"

_PAUSES = f"""
SELECT FROM inbox_pauses AS pause
WHERE pause.provider = webhook.provider AND webhook.type IN (pause.type, '{COMPARISON}')
"""

_DUE = f"""
SELECT number, id, type, subject, payload, format, received_at, tries, retry_at, state,
       EXISTS ({_PAUSES})
FROM (
    SELECT * FROM inbox_unfinished WHERE provider = %s AND due_at <= %s
      AND subject NOT IN (SELECT json_array_elements_text(%s::json))
    ORDER BY due_at, number LIMIT %s
) AS webhook {WITH_PAYLOAD}
ORDER BY due_at, number
"""

# The lock makes a concurrent resume wait, so that it sees these webhooks paused and releases them.
_HOLD = f"""
UPDATE inbox_unfinished AS webhook SET state = 'paused', due_at = NULL, early = false
WHERE number = ANY(%s::bigint[]) AND due_at IS NOT NULL AND EXISTS ({_PAUSES} FOR SHARE)
"""

_FORGET = f"""
DELETE FROM inbox_unfinished AS webhook
WHERE {_NUMBERS} AND (SELECT true FROM inbox_redacted WHERE subject = webhook.subject) IS NULL
RETURNING number
"""

# A redacted payment's webhook keeps its payload only until it has been processed.
_RECORD_RESULTS = """
WITH recorded AS (
    UPDATE inbox_unfinished
    SET state = result->>1, reason = result->>2, tries = (result->>3)::int,
        retry_at = (result->>4)::bigint, due_at = (result->>5)::bigint, early = (result->>6)::bool
    FROM jsonb_array_elements(%s::jsonb) AS result
    WHERE number = (result->>0)::bigint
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
_CLOSE_FINISHED = CLOSE.format(
    which=f"{_NUMBERS} AND NOT early AND {IS_FINISHED}", state="closed.state"
)

_MAKE_DUE = """
UPDATE inbox_unfinished SET due_at = least(due_at, %s)
WHERE early AND provider = %s AND subject = ANY(ARRAY(SELECT json_array_elements_text(%s::json)))
"""

_KNOWN = """
SELECT given->>0, given->>1 FROM json_array_elements(%s::json) AS given
WHERE (SELECT true FROM inbox_events WHERE id = given->>1 AND provider = given->>0 LIMIT 1)
"""

_USUAL = ProcessingResult(0, "done")[1:]
_VACUUM_AFTER = 500


def _json(value: object) -> str:
    return orjson.dumps(value).decode()


class PostgresInbox:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._changes = 0

    async def store(self, provider: str, raw_events: Sequence[RawEvent], now: Instant) -> int:
        return sum(await self.store_all([(provider, each) for each in raw_events], now))

    async def store_all(self, events: Sequence[tuple[str, RawEvent]], now: Instant) -> list[bool]:
        """Returns for each whether it is new."""
        places = {(provider, each.id): place for place, (provider, each) in enumerate(events)}
        rows, bodies, start = [], [], 1
        for place in places.values():
            provider, event = events[place]
            bodies.append(body := payloads.pack(event))
            names = {"provider": provider, "id": event.id, "type": event.type}
            span = {"subject": event.subject, "place": place, "start": start, "size": len(body)}
            rows.append(names | span)
            start += len(body)
        ((stored,),) = await self._database.fetch_all(
            "SELECT store_webhooks(%s::json, %b, %s::smallint, %s::bigint)",
            [_json(rows), b"".join(bodies), payloads.FORMAT, now],
        )
        if events and not stored:
            # Nothing was written, so nothing has waited for the database's replica.
            await self._database.confirm()
        new = set(stored)
        return [place in new for place in range(len(events))]

    async def known(self, ids: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        """Those of these providers' events that are stored here."""
        return set(await self._database.fetch_all(_KNOWN, [_json(list(ids))]))

    async def last_before_sharding(self) -> Instant:
        """When the last webhook arrived that was stored here whatever its payment's shard, or 0."""
        row = await self._database.fetch_one(
            "SELECT received_at FROM inbox_events WHERE number < %s ORDER BY number DESC LIMIT 1",
            [FIRST_DATED_NUMBER],
        )
        return int(row[0]) if row else 0

    async def due(
        self, provider: str, now: Instant, limit: int, busy: Collection[str]
    ) -> list[InboundWebhook]:
        values = [provider, now, _json(list(busy)), limit]
        while True:
            async with self._database.pooled() as connection:
                rows = await (await connection.execute(_DUE, values, binary=True)).fetchall()
                if any(row[4] is None for row in rows):
                    # The query may have been planned just before the day's partition was made.
                    rows = await (await connection.execute(_DUE, values, binary=True)).fetchall()
                if paused := [row[0] for row in rows if row[10]]:
                    await connection.execute(_HOLD, [paused])
            if len(paused) < len(rows) or not rows:
                return [
                    InboundWebhook(row[0], payloads.unpack(*row[1:6]), *row[6:10])
                    for row in rows
                    if not row[10]
                ]

    async def record_results(
        self,
        provider: str,
        results: Sequence[ProcessingResult],
        progressed: Collection[str],
        now: Instant,
    ) -> int:
        self._changes += len(results)
        async with self._database.pooled() as connection:
            # The usual result needs no record, because `inbox_events` implies it.
            if usual := " ".join([str(each.number) for each in results if each[1:] == _USUAL]):
                rows = await (await connection.execute(_FORGET, [usual])).fetchall()
                forgotten = {number for (number,) in rows}
                results = [each for each in results if each.number not in forgotten]
            if results:
                await connection.execute(_RECORD_RESULTS, [_json(list(map(tuple, results)))])
                numbers = " ".join(str(each.number) for each in results)
                await connection.execute(_CLOSE_FINISHED, [numbers])
            if not progressed:
                return 0
            return (
                await connection.execute(_MAKE_DUE, [now, provider, _json([*progressed])])
            ).rowcount

    async def vacuum(self) -> None:
        """Every webhook leaves a dead row. Autovacuum would let a minute's worth slow `due`."""
        if self._changes >= _VACUUM_AFTER:
            self._changes = 0
            async with self._database.pooled(None) as connection:
                await connection.execute("VACUUM (SKIP_LOCKED, TRUNCATE false) inbox_unfinished")

    async def arrivals(self) -> AsyncGenerator[str, None]:
        """Yields a provider's name whenever any process stores one of its webhooks."""
        channel = sql.Identifier(f"{self._database.schema}_inbox")
        async with self._database.own_connection() as connection:
            await connection.execute(sql.SQL("LISTEN {}").format(channel))
            async for notification in connection.notifies():
                yield notification.payload
