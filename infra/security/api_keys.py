"""Making API keys, and recognising them."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from psycopg import AsyncConnection

from domain.core.ids import HOUSE, is_merchant_id, singleton_id
from domain.merchants.keys import Role
from infra.event_store.routing import for_shard_of
from infra.postgres.backups.confirmations import UNPRIVILEGED, require_confirmed
from infra.postgres.batcher import QueryBatcher
from infra.postgres.database import Database
from infra.postgres.outages import OutageGuard
from infra.projector.reads import Reads
from infra.security.platform_keys import PlatformKey, read_copies
from orchestration.ports import UnavailableError
from projections import merchants
from projections.merchants import Caller

TRUST_SECONDS = 1.0
"""How long a process trusts a key without asking again. A revocation waits this long to answer."""

_KEY = re.compile(
    r"cf_(?P<domain>[a-z0-9-]{1,20})_(?P<role>[a-z]{1,16})_(?P<book>[0-9a-f]{12})[0-9a-f]{64}"
)
_MAX_TRUSTED = 50_000


class NewKey(NamedTuple):
    secret: str
    digest: str


def new_key(domain: str, role: Role, book: str = HOUSE, entropy: bytes | None = None) -> NewKey:
    """A key names its residency domain and its book, so any region knows where to look for it."""
    secret = f"cf_{domain}_{singleton_id(role, book)}{(entropy or secrets.token_bytes(32)).hex()}"
    return NewKey(secret, _digest(secret))


def domain_of(secret: str) -> str | None:
    match = _KEY.fullmatch(secret)
    return match["domain"] if match else None


def _digest(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()


async def _look_up(connection: AsyncConnection, digest: str) -> Caller | None:
    caller = await merchants.caller(connection, digest)
    if caller and caller.role not in UNPRIVILEGED:
        await require_confirmed(connection, caller.key_id)
    return caller


class _KnownKeys:
    """A cache of one shard's API keys. One query for revocations revalidates all of them."""

    def __init__(
        self, query: Callable[..., Awaitable[Any]], marker: Callable[[], Awaitable[object]]
    ) -> None:
        """`query` makes a fresh read, as `Reads.query` does."""
        self._query = query
        self._marker = marker
        self._callers: dict[str, Caller] = {}
        self._stamp: object = None
        self._trusted_until = 0.0
        self._renewing: asyncio.Task[None] | None = None
        self.invalidations = 0
        self._renewed_after = 0

    async def caller(self, digest: str) -> Caller | None:
        now, invalidations = asyncio.get_running_loop().time(), self.invalidations
        while self._trusted_until <= now or self._renewed_after < invalidations:
            await asyncio.shield(self._renew_soon())
        # Renew early, so that a busy merchant's requests never all stall on it.
        if self._trusted_until - now < TRUST_SECONDS / 2:
            self._renew_soon()
        # If a key is revoked during the lookup, the result goes into the dict that was discarded.
        callers = self._callers
        if caller := callers.get(digest):
            return caller
        if caller := await self._query(_look_up, digest):
            if len(callers) >= _MAX_TRUSTED:
                callers.clear()
            callers[digest] = caller
        return caller

    def _renew_soon(self) -> asyncio.Task[None]:
        if self._renewing is None or self._renewing.done():
            self._renewing = asyncio.create_task(self._renew())
            self._renewing.add_done_callback(lambda done: done.cancelled() or done.exception())
        return self._renewing

    async def _renew(self) -> None:
        # Timed from before the query, so that no key is trusted after its revocation has returned.
        until = asyncio.get_running_loop().time() + TRUST_SECONDS
        invalidations = self.invalidations
        stamp = await self._marker()
        if stamp != self._stamp:
            self._stamp, self._callers = stamp, {}
        self._trusted_until, self._renewed_after = until, invalidations


class _CopiedKeys:
    """A cache of the other shards' copies of the platform keys."""

    def __init__(self, shards: Sequence[tuple[Database, OutageGuard]]) -> None:
        self._shards = shards
        self._keys: dict[str, PlatformKey] = {}
        self._trusted_until = 0.0
        self._renewing = QueryBatcher(self._renew)

    async def find(self, digest: str) -> PlatformKey | None:
        if self._trusted_until <= asyncio.get_running_loop().time():
            await self._renewing.ask(None)
        return self._keys.get(digest)

    async def _renew(self, askers: list[None]) -> list[None]:
        until = asyncio.get_running_loop().time() + TRUST_SECONDS
        self._keys, self._trusted_until = await read_copies(self._shards), until
        return askers


class KeyChecker:
    """Authenticates API keys, using a cache for each shard."""

    def __init__(
        self, reads: Sequence[Reads], shards: Sequence[tuple[Database, OutageGuard]]
    ) -> None:
        self._reads = reads
        self._shards = [_KnownKeys(each.query, each.revocation_marker) for each in reads]
        # These have the copies to turn to, so they do not wait for a shard that is down.
        guarded, first = shards[0][1].call, reads[0]
        self._platform = _KnownKeys(
            partial(guarded, first.query), partial(guarded, first.revocation_marker)
        )
        self._copies = _CopiedKeys(shards[1:])
        self._owners: dict[str, str] = {}

    async def caller(self, secret: str) -> Caller | None:
        if not (match := _KEY.fullmatch(secret)):
            return None
        digest = _digest(secret)
        if match["role"] != "platform":
            return await for_shard_of(f"key_{match['book']}", self._shards).caller(digest)
        try:
            return await self._platform.caller(digest)
        except UnavailableError:
            if (copy := await self._copies.find(digest)) is None:
                raise
        return None if copy.is_revoked else Caller(copy.id, HOUSE, "platform", HOUSE)

    def invalidate(self) -> None:
        """Make the next check ask the database. A standby may have been behind at the last one."""
        for shard in (*self._shards, self._platform):
            shard.invalidations += 1

    async def owner_of(self, book: str) -> str | None:
        """The merchant itself, or its parent, which never changes. None if there is no such one."""
        if book not in self._owners and is_merchant_id(book):
            account = await for_shard_of(book, self._reads).query(merchants.merchant, book)
            if account is None:
                return None
            if len(self._owners) >= _MAX_TRUSTED:
                self._owners.clear()
            self._owners[book] = account.parent_id or book
        return self._owners.get(book)
