"""The keys to sealed text, in the table `text_keys`. Deleting a key erases its text."""

import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple, Protocol

import orjson

from domain.core.refusals import conflict
from infra.event_store.shard import Shard
from infra.postgres.batcher import QueryBatcher
from infra.postgres.database import Database
from infra.security.keyring import Keyring, KeyringSealer, UnsealError

_PURPOSE = "text keys"
_FEWEST_SPARES, _MOST_SPARES = 8, 512
# A database cannot be restored, or a region promoted and promoted back, in this time. Either could
# lose the rows of keys that are still in a process's stock.
_SPARES_LAST_SECONDS = 5.0
_MOST_REMEMBERED = 4096

_RESTOCK = """
WITH unused AS (DELETE FROM text_keys WHERE subject = ANY(string_to_array(%s, ' ')))
INSERT INTO text_keys SELECT * FROM json_each_text(%s::json)
"""


class TextKey(NamedTuple):
    id: str
    secret: bytes


class TextKeys(Protocol):
    """One shard's keys. Each is durable, in both regions, before it is returned."""

    async def create(self, subject: str) -> bytes:
        """Return the key of this object, making it first if need be."""

    async def take_spare(self) -> TextKey:
        """Return a key that nothing has used, and that has an id of its own."""

    def put_back(self, key_id: str) -> None:
        """A spare key sealed nothing that was stored, so its row can go."""

    async def find(self, subjects: Collection[str]) -> dict[str, bytes]: ...


class PostgresTextKeys:
    """Spare keys are stored ahead, many at a time, so that a payment waits for no extra commit."""

    def __init__(self, number: int, database: Database, shard: Shard, keyring: Keyring) -> None:
        self._number = number
        self._database = database
        self._shard = shard
        self._sealer = KeyringSealer(keyring, _PURPOSE)
        self._spares: list[TextKey] = []
        self._stocked, self._stocked_at = 0, 0.0
        self._unused: list[str] = []
        # A redacted payment's documents no longer name its key, so remembering it shows nothing.
        self._taken: dict[str, bytes] = {}
        self._restocking = QueryBatcher(self._take_for_all)
        self._finding = QueryBatcher(self._find_for_all)

    async def create(self, subject: str) -> bytes:
        ((sealed,),) = await self._database.fetch_all(
            "INSERT INTO text_keys VALUES (%s, %s)"
            " ON CONFLICT (subject) DO UPDATE SET sealed = text_keys.sealed RETURNING sealed",
            [subject, self._sealer.seal(secrets.token_hex(32))],
        )
        # Otherwise the event could survive the loss of this region while its key did not.
        await self._shard.replicate_tables()
        try:
            return bytes.fromhex(self._sealer.unseal(sealed))
        except UnsealError:
            detail = (
                f"The key to the text of {subject} cannot be read. Put its secret back or, if that "
                "is lost, delete its row in `text_keys`."
            )
            raise conflict("text_key_unreadable", detail) from None

    async def take_spare(self) -> TextKey:
        key = self._spares.pop() if self._has_spares(1) else await self._restocking.ask(None)
        if len(self._taken) == _MOST_REMEMBERED:
            self._taken = dict(list(self._taken.items())[_MOST_REMEMBERED // 2 :])
        self._taken[key.id] = key.secret
        return key

    def put_back(self, key_id: str) -> None:
        if self._taken.pop(key_id, None):
            self._unused.append(key_id)

    async def find(self, subjects: Collection[str]) -> dict[str, bytes]:
        keys = {each: self._taken[each] for each in subjects if each in self._taken}
        if len(keys) < len(subjects):
            keys |= await self._finding.ask([each for each in subjects if each not in keys])
        return keys

    def _has_spares(self, count: int) -> bool:
        is_fresh = time.monotonic() < self._stocked_at + _SPARES_LAST_SECONDS
        return is_fresh and len(self._spares) >= count

    async def _take_for_all(self, askers: list[None]) -> list[TextKey]:
        if not self._has_spares(len(askers)):
            used = self._stocked - len(self._spares)
            await self._restock(len(askers) + min(max(2 * used, _FEWEST_SPARES), _MOST_SPARES))
        return [self._spares.pop() for _ in askers]

    async def _restock(self, count: int) -> None:
        unused = [*self._unused, *(each.id for each in self._spares)]
        self._spares, self._unused, self._stocked = [], [], 0
        # The first two digits name the shard, as in every id. Neighbours share an index page.
        prefix = f"txt_{self._number:02x}{secrets.token_hex(8)}"
        spares = [TextKey(f"{prefix}{n:x}", secrets.token_bytes(32)) for n in range(count)]
        rows = {each.id: self._sealer.seal(each.secret.hex()) for each in spares}
        await self._database.run(_RESTOCK, [" ".join(unused), orjson.dumps(rows).decode()])
        await self._shard.replicate_tables()
        self._spares, self._stocked, self._stocked_at = spares, count, time.monotonic()

    async def _find_for_all(self, askers: list[list[str]]) -> list[dict[str, bytes]]:
        rows = await self._database.fetch_all(
            "SELECT subject, sealed FROM text_keys WHERE subject = ANY(string_to_array(%s, ' '))",
            [" ".join({subject for subjects in askers for subject in subjects})],
        )
        keys = {}
        for subject, sealed in rows:
            with suppress(UnsealError):
                keys[subject] = bytes.fromhex(self._sealer.unseal(sealed))
        return [{each: keys[each] for each in subjects if each in keys} for subjects in askers]
