"""What is to be fetched from one provider. Each step is one statement, and may be repeated.

The table is beside the log, and travels to the standby apart from it. After a loss it may be
behind the log, which only repeats work, or ahead of it, which `reopen_lost` puts right.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from psycopg import AsyncConnection

from domain.core.values import HOUR, Instant, rfc3339
from infra.postgres.database import Database

Kind = Literal["hour", "payout", "report"]

LISTED_WITHIN = HOUR
"""Stripe may list a transaction this long after the time that it gives as its creation."""

_ADD = """
INSERT INTO fetches (kind, provider, id, since, url, due_at)
SELECT %(kind)s, %(provider)s, id, since, %(url)s, %(now)s
FROM unnest(%(ids)s::text[], %(times)s::bigint[]) AS given (id, since)
ON CONFLICT (provider, id) DO"""
_AGAIN = """UPDATE SET due_at = excluded.due_at, url = excluded.url,
    file_id = NULL, read_at = NULL, skipped = NULL"""
_COLUMNS = "kind, id, since, url, file_id, failures, failing_since, error"


class Fetch(NamedTuple):
    """An hour of balance transactions, a payout's lines, or a report."""

    kind: Kind
    id: str
    since: Instant
    url: str | None
    file_id: str | None
    failures: int
    failing_since: Instant | None
    error: str | None


@dataclass(frozen=True)
class FetchQueue:
    database: Database
    provider: str

    async def add(
        self,
        kind: Kind,
        since_by_id: dict[str, Instant],
        now: Instant,
        *,
        url: str | None = None,
        again: bool = False,
    ) -> None:
        """What is listed already stays as it is, unless it is wanted `again`."""
        conflict = "NOTHING"
        if again:
            conflict = _AGAIN
        elif url is not None:
            # A report's webhook may come after a gap has implied it, and Adyen did not have it.
            conflict = f"{_AGAIN} WHERE fetches.url IS NULL AND fetches.file_id IS NULL"
        values = {"ids": [*since_by_id], "times": [*since_by_id.values()], "url": url, "now": now}
        if since_by_id:
            await self.database.run(
                f"{_ADD} {conflict}", values | {"kind": kind, "provider": self.provider}
            )

    async def last_hour(self) -> Instant | None:
        """The cursor: the start of the latest hour that has been listed for reading."""
        query = "SELECT max(since) FROM fetches WHERE provider = %s AND kind = 'hour'"
        since: Instant | None = (await self.database.fetch_one(query, [self.provider]))[0]
        return since

    async def ids_beginning(self, prefix: str) -> list[str]:
        query = "SELECT id FROM fetches WHERE provider = %s AND starts_with(id, %s)"
        return await self.database.fetch_column(query, [self.provider, prefix])

    async def due(self, now: Instant) -> list[Fetch]:
        rows = await self.database.fetch_all(
            f"SELECT {_COLUMNS} FROM fetches WHERE provider = %s AND due_at <= %s"
            " ORDER BY since, id",
            [self.provider, now],
        )
        return list(map(Fetch._make, rows))

    async def hurry(self, now: Instant) -> None:
        await self._update("due_at = %s", "due_at > %s", now, now)

    async def read_payouts_again(self, since: Instant, now: Instant) -> None:
        await self._update(
            "due_at = %s, file_id = NULL", "kind = 'payout' AND since >= %s", now, since
        )

    async def reopen_lost(self, now: Instant) -> None:
        """The read models must have caught up. The log loses only its end, so a file whose last
        event is there has all of its lines, and so have the files before it.
        """
        await self._update(
            "due_at = %s, read_at = NULL, file_id = NULL",
            "file_id IS NOT NULL AND NOT EXISTS ("
            " SELECT FROM settlement_files WHERE id = fetches.file_id AND is_claimed)",
            now,
        )

    async def succeeded(
        self, fetch: Fetch, read_at: Instant, file_id: str | None, due_at: Instant | None
    ) -> None:
        await self._update(
            "read_at = %s, file_id = %s, due_at = %s, failures = 0, failing_since = NULL,"
            " error = NULL",
            "id = %s",
            *(read_at, file_id, due_at, fetch.id),
        )

    async def failed(self, fetch: Fetch, error: str, now: Instant, due_at: Instant) -> None:
        await self._update(
            "failures = failures + 1, failing_since = coalesce(failing_since, %s), error = %s,"
            " due_at = %s",
            "id = %s AND due_at IS NOT NULL",
            *(now, error, due_at, fetch.id),
        )

    async def skip(self, fetch_id: str, who_and_why: str) -> bool:
        """Give up a fetch that is failing. Returns whether there was one."""
        return await self._update(
            "due_at = NULL, failures = 0, failing_since = NULL, skipped = %s",
            "id = %s AND failures > 0",
            *(who_and_why, fetch_id),
        )

    async def _update(self, changes: str, which: str, *values: Any) -> bool:
        async with self.database.pooled() as connection:
            statement = f"UPDATE fetches SET {changes} WHERE {which} AND provider = %s"
            return (await connection.execute(statement, [*values, self.provider])).rowcount > 0


async def failing(connection: AsyncConnection, provider: str, most: int) -> list[Fetch]:
    """Those that have failed for longest."""
    cursor = await connection.execute(
        f"SELECT {_COLUMNS} FROM fetches WHERE provider = %s AND due_at IS NOT NULL"
        " AND failures > 0 ORDER BY failing_since, id LIMIT %s",
        [provider, most],
    )
    return list(map(Fetch._make, await cursor.fetchall()))


async def progress(connection: AsyncConnection, providers: Sequence[str]) -> list[dict[str, Any]]:
    cursor = await connection.execute(
        "SELECT name, max(read_at), min(due_at) FROM unnest(%s::text[]) AS name"
        ' LEFT JOIN fetches ON provider = name COLLATE "C" GROUP BY 1 ORDER BY 1',
        [list(providers)],
    )
    return [
        {"provider": name, "read_at": read and rfc3339(read), "due_at": due and rfc3339(due)}
        for name, read, due in await cursor.fetchall()
    ]


async def outstanding(connection: AsyncConnection, provider: str, ends_at: Instant) -> str | None:
    """The first fetch that may still bring lines from before that time."""
    cursor = await connection.execute(
        """SELECT id FROM fetches WHERE provider = %(provider)s AND due_at IS NOT NULL
             AND (since < %(ends_at)s OR kind = 'report')
             AND (read_at IS NULL OR failures > 0 OR due_at < %(ends_at)s
                  OR (kind = 'hour' AND read_at < since + %(complete_after)s))
           ORDER BY since, id LIMIT 1""",
        {"provider": provider, "ends_at": ends_at, "complete_after": HOUR + LISTED_WITHIN},
    )
    return next((fetch_id for (fetch_id,) in await cursor.fetchall()), None)


async def lists_hours_until(connection: AsyncConnection, provider: str, ends_at: Instant) -> bool:
    query = "SELECT FROM fetches WHERE provider = %s AND kind = 'hour' AND since >= %s LIMIT 1"
    return bool(await (await connection.execute(query, [provider, ends_at - HOUR])).fetchall())
