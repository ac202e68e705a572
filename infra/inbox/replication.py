"""What a pair of regions does for the inbox, beyond copying its rows."""

from collections.abc import Iterable, Iterator

import orjson
from psycopg import AsyncConnection

from domain.core.values import Instant
from infra.inbox.payloads import unpack
from infra.inbox.store import NUMBERS_A_DAY, WITH_PAYLOAD, PostgresInbox
from infra.postgres.database import Database

PARTITIONED = ("inbox_payloads", "inbox_events")

RECEIVED_SINCE = f"""
SELECT provider, id, type, subject, payload, format FROM inbox_events AS webhook {WITH_PAYLOAD}
WHERE received_at >= %s AND payload IS NOT NULL
UNION ALL SELECT provider, id, type, subject, payload, NULL FROM inbox_spool
"""

_KEPT_AT_ONCE = 100
_KEYS = "SELECT * FROM unnest(%s::text[], %s::text[])"
# Both regions may have stored one webhook, each under a number of its own.
_DROP_DUPLICATES = f"""
WITH later AS (
    SELECT unnest((array_agg(number ORDER BY number))[2:]) AS number FROM inbox_events
    WHERE (provider, id) IN ({_KEYS}) GROUP BY provider, id
), unfinished AS (DELETE FROM inbox_unfinished WHERE number = ANY(ARRAY(TABLE later))
), bodies AS (DELETE FROM inbox_payloads WHERE number = ANY(ARRAY(TABLE later)))
DELETE FROM inbox_events WHERE number = ANY(ARRAY(TABLE later))
"""


async def store_kept(database: Database, now: Instant) -> None:
    """Stores again the webhooks that a replaced home set aside when it was promoted again."""
    while kept := await database.fetch_all("SELECT * FROM inbox_kept LIMIT %s", [_KEPT_AT_ONCE]):
        keys = [[row[0] for row in kept], [row[1] for row in kept]]
        await database.run(_DROP_DUPLICATES, keys)
        events = [(provider, unpack(*stored)) for provider, *stored in kept]
        await PostgresInbox(database).store_all(events, now)
        await database.run(f"DELETE FROM inbox_kept WHERE (provider, id) IN ({_KEYS})", keys)


async def add_partitions(connection: AsyncConnection, table: str, numbers: Iterable[int]) -> None:
    for day in sorted({number // NUMBERS_A_DAY for number in numbers}):
        await connection.execute("SELECT add_inbox_partition(%s, %s)", [table, day * NUMBERS_A_DAY])


def split_inbox_lines(lines: Iterable[str]) -> Iterator[str]:
    """Translates the changes of a home that still has one table `inbox`, as release 0.2.0 does."""
    for line in lines:
        if not line.startswith("inbox "):
            yield line
            continue
        _, kind, row = line.split(" ", 2)
        fields = orjson.loads(row)
        has_ended = fields.get("state") in ("done", "ignored", "canceled")
        is_open = kind == "row" and not (has_ended and fields["due_at"] is None)
        yield f"inbox_unfinished {'row' if is_open or fields.get('early') else 'gone'} {row}"
        if kind == "row" and (is_open or fields["early"]):
            fields |= {"state": None, "reason": None, "tries": None}
        yield f"inbox_events {kind} {orjson.dumps(fields).decode()}"
