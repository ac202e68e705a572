"""Copies the platform keys to the other shards, so that a marketplace can do without the first.

The copies are asked only while the first shard does not answer. A revocation is acknowledged only
once every shard has it, so any one of them may vouch for a key. A revoked copy stays revoked.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from psycopg import AsyncConnection

from domain.core.ids import HOUSE
from infra.event_store.shard_identity import registered_shards
from infra.postgres.backups.confirmations import unconfirmed
from infra.postgres.database import Database
from infra.postgres.outages import OutageGuard, if_available
from infra.security.evidence import WrittenShard
from orchestration.ports import UnavailableError

_RETRY_SECONDS = 0.5
_RECHECK_SECONDS = 10.0

_COPIES = """
SELECT digest, id, is_revoked, (platform_keys.epoch = shard.epoch) IS TRUE FROM platform_keys, shard
"""
_WRITE = """
INSERT INTO platform_keys SELECT digest, id, is_revoked, CASE WHEN works THEN %s::bigint END
FROM unnest(%s::text[], %s::text[], %s::bool[], %s::bool[]) AS given (digest, id, is_revoked, works)
ON CONFLICT (digest) DO UPDATE
SET is_revoked = platform_keys.is_revoked OR excluded.is_revoked, epoch = excluded.epoch
"""


class PlatformKey(NamedTuple):
    digest: str
    id: str
    is_revoked: bool
    works: bool
    """A key that awaits confirmation after a loss of data neither works nor is revoked."""


async def _originals(house: AsyncConnection) -> list[PlatformKey]:
    cursor = await house.execute(
        "SELECT digest, id, revoked_at IS NOT NULL FROM api_keys"
        " WHERE book = %s AND role = 'platform' ORDER BY digest",
        [HOUSE],
    )
    rows = await cursor.fetchall()
    off = await unconfirmed(house, [key_id for _, key_id, _ in rows])
    return [
        PlatformKey(digest, key_id, is_revoked, not is_revoked and key_id not in off)
        for digest, key_id, is_revoked in rows
    ]


async def _write(shard: WrittenShard, epoch: int | None, keys: Sequence[PlatformKey]) -> None:
    await shard.database.run(_WRITE, [epoch, *map(list, zip(*keys, strict=True))])
    await shard.shard.replicate_tables()


async def _update(shards: Sequence[WrittenShard], number: int) -> None:
    first, shard = shards[0], shards[number]
    if number >= await registered_shards(first.database):
        # A process that does not have this shard yet could revoke a key without telling it.
        raise UnavailableError("The shard is still being added.")
    (epoch,) = await shard.database.fetch_column("SELECT epoch FROM shard")
    copies = set(await shard.database.fetch_all(_COPIES))
    if changed := [each for each in await first.reads.query(_originals) if each not in copies]:
        await _write(shard, epoch, changed)


async def copy_to_all(shards: Sequence[WrittenShard]) -> None:
    """A shard that is down is left to `keep_copying`."""
    await asyncio.gather(*(if_available(_update(shards, n)) for n in range(1, len(shards))))


async def keep_copying(shards: Sequence[WrittenShard], number: int) -> None:
    while True:
        seconds = _RETRY_SECONDS
        with suppress(UnavailableError):
            await _update(shards, number)
            seconds = _RECHECK_SECONDS
        await asyncio.sleep(seconds)


async def revoke_copies(shards: Sequence[WrittenShard], key_id: str) -> None:
    """Follows a key's revocation, and raises unless every shard has it. Other keys have no copy."""
    revoked = [each for each in await shards[0].reads.query(_originals) if each.id == key_id]

    async def is_told(shard: WrittenShard) -> bool:
        with suppress(UnavailableError):
            await _write(shard, None, revoked)
            return True
        return False

    if revoked and not all(told := await asyncio.gather(*map(is_told, shards[1:]))):
        raise UnavailableError(
            f"The key is revoked, but shard {told.index(False) + 1} is down, and could accept it "
            "if the first shard went down. Revoke it again once that shard is back."
        )


async def read_copies(shards: Sequence[tuple[Database, OutageGuard]]) -> dict[str, PlatformKey]:
    """The keys that work or are revoked, by digest. A revocation in any shard counts."""
    asked = (if_available(guard.call(database.fetch_all, _COPIES)) for database, guard in shards)
    copies = [PlatformKey(*row) for rows in await asyncio.gather(*asked) for row in rows or ()]
    working = {each.digest: each for each in copies if each.works}
    return working | {each.digest: each for each in copies if each.is_revoked}
