"""Making API keys, and recognising them."""

import asyncio
import re
import secrets
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from domain.ids import HOUSE, is_merchant_id, singleton_id
from domain.keys import Role
from infra.reading.reads import Reads
from infra.routing import place_of
from projections import merchants
from projections.merchants import Caller

TRUST_SECONDS = 1.0
"""How long a process trusts a key without asking again. A revocation waits this long to answer."""

_KEY = re.compile(r"cf_(?P<domain>[a-z0-9-]{1,20})_[a-z]{1,16}_(?P<book>[0-9a-f]{12})[0-9a-f]{64}")
_MAX_TRUSTED = 50_000


class NewKey(NamedTuple):
    secret: str
    digest: str


def new_key(domain: str, role: Role, book: str = HOUSE) -> NewKey:
    """A key names its residency domain and its book, so any region knows where to look for it."""
    secret = f"cf_{domain}_{singleton_id(role, book)}{secrets.token_hex(32)}"
    return NewKey(secret, _digest(secret))


def domain_of(secret: str) -> str | None:
    match = _KEY.fullmatch(secret)
    return match["domain"] if match else None


def _digest(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()


class KeyChecker:
    def __init__(self, shards: Sequence[Reads]) -> None:
        self._shards = shards
        self._trusted: dict[str, tuple[float, Caller]] = {}
        self._asking: dict[str, asyncio.Task[Caller | None]] = {}
        self._parents: dict[str, str] = {}

    async def caller(self, secret: str) -> Caller | None:
        if not (match := _KEY.fullmatch(secret)):
            return None
        digest = _digest(secret)
        until, caller = self._trusted.get(digest, (0.0, None))
        left = until - asyncio.get_running_loop().time()
        if left > 0:
            # Renewed ahead of time, so that a busy merchant's requests never all stall on it.
            if left < TRUST_SECONDS / 2:
                self._ask(digest, match["book"])
            return caller
        return await asyncio.shield(self._ask(digest, match["book"]))

    async def owns(self, owner: str, book: str) -> bool:
        """Whether the book is the owner's own or its sub-account's. A parent never changes."""
        if owner in (book, self._parents.get(book)):
            return True
        if not is_merchant_id(book):
            return False
        async with place_of(book, self._shards).fresh() as connection:
            account = await merchants.merchant(connection, book)
        if account is None or account.parent_id != owner:
            return False
        if len(self._parents) >= _MAX_TRUSTED:
            self._parents.clear()
        self._parents[book] = owner
        return True

    def _ask(self, digest: str, book_token: str) -> asyncio.Task[Caller | None]:
        task = self._asking.get(digest)
        if task is None:
            reads = place_of(f"key_{book_token}", self._shards)
            task = self._asking[digest] = asyncio.create_task(self._look_up(digest, reads))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def _look_up(self, digest: str, reads: Reads) -> Caller | None:
        try:
            # Timed from before the question, so no answer is trusted past a revocation's wait.
            until = asyncio.get_running_loop().time() + TRUST_SECONDS
            async with reads.fresh() as connection:
                caller = await merchants.caller(connection, digest)
            if caller is None:
                self._trusted.pop(digest, None)
                return None
            if len(self._trusted) >= _MAX_TRUSTED:
                self._trusted.clear()
            self._trusted[digest] = (until, caller)
            return caller
        finally:
            del self._asking[digest]
