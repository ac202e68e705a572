"""Holds webhooks that one shard has accepted for another, until that one is back."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from domain.core.values import Instant
from infra.postgres.database import Database
from orchestration.providers import RawEvent

UNKNOWN_SHARD = -1

Key = tuple[int, str, str]


class Spooled(NamedTuple):
    shard: int
    provider: str
    raw_event: RawEvent

    @property
    def key(self) -> Key:
        return self.shard, self.provider, self.raw_event.id


class PostgresSpool:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, webhooks: Sequence[Spooled], now: Instant) -> None:
        rows = {each.key: (each.shard, each.provider, *each.raw_event) for each in webhooks}
        # Sorted, so that two processes cannot deadlock. Updating a duplicate makes its delivery
        # wait for the database's replica too.
        columns = zip(*(rows[key] for key in sorted(rows)), strict=True)
        await self._database.run(
            "INSERT INTO inbox_spool SELECT %s, * FROM unnest(%s::int[], %s::text[], %s::text[],"
            " %s::text[], %s::text[], %b::bytea[], %s::text[])"
            " ON CONFLICT (shard, provider, id) DO UPDATE SET type = excluded.type",
            [now, *map(list, columns)],
        )

    async def page(self, shards: Collection[int], after: Key, most: int) -> list[Spooled]:
        rows = await self._database.fetch_all(
            "SELECT shard, provider, id, type, subject, payload, reference FROM inbox_spool"
            " WHERE shard = ANY(%s::int[]) AND (shard, provider, id) > (%s, %s, %s)"
            " ORDER BY shard, provider, id LIMIT %s",
            [list(shards), *after, most],
        )
        return [Spooled(shard, provider, RawEvent(*event)) for shard, provider, *event in rows]

    async def remove(self, keys: Collection[Key]) -> None:
        await self._database.run(
            "DELETE FROM inbox_spool WHERE (shard, provider, id)"
            " IN (SELECT * FROM unnest(%s::int[], %s::text[], %s::text[]))",
            list(map(list, zip(*keys, strict=True))),
        )
