"""Stores disputes' evidence, sealed and outside the log, until it is redacted."""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from typing import Protocol

import orjson

from domain.disputes.evidence import Evidence, EvidenceFile
from infra.event_store.routing import for_shard_of
from infra.event_store.shard import Shard
from infra.projector.reads import ShardStorage
from infra.security.keyring import Keyring, KeyringSealer, UnsealError
from infra.security.sealed_text import TextSealer, as_json

_PURPOSE = "dispute evidence"
_PART_BYTES = 60_000
# Payments' keys and webhooks go to the standby in the same queue, and must not wait long.
_PARTS_AT_ONCE = 8

_STORE = """
INSERT INTO dispute_evidence
SELECT item, part, parts, %s, %s, sealed
FROM json_to_recordset(%s::json) AS given (item int, part int, parts int, sealed text)
ON CONFLICT (dispute_id, evidence_id, item, part)
DO UPDATE SET parts = excluded.parts, sealed = excluded.sealed
"""


class WrittenShard(ShardStorage, Protocol):
    """A shard's storage, with the handle through which its tables reach the standby."""

    @property
    def shard(self) -> Shard: ...


def evidence_id(texts: TextSealer, dispute_id: str, evidence: Evidence) -> str:
    """Equal evidence has an equal id, so that a repeated request is recognised."""
    files = [(each.type, each.name, sha256(each.content).hexdigest()) for each in evidence.files]
    whole = as_json([evidence.text, files, evidence.defense_reason])
    return texts.hash(dispute_id, whole)[:12].hex()


class PostgresEvidence:
    def __init__(self, shards: Sequence[WrittenShard], keyring: Keyring) -> None:
        self._shards = shards
        self._sealer = KeyringSealer(keyring, _PURPOSE)

    async def store(self, dispute_id: str, evidence_id: str, evidence: Evidence) -> None:
        """It is durable, in both regions, on return."""
        at = for_shard_of(dispute_id, self._shards)
        names = [(each.type, each.name) for each in evidence.files]
        contents = orjson.dumps([evidence.text, names, evidence.defense_reason])
        for item, content in enumerate([contents, *(each.content for each in evidence.files)]):
            starts = range(0, len(content), _PART_BYTES)
            for first in range(0, len(starts), _PARTS_AT_ONCE):
                rows = [
                    {
                        "item": item,
                        "part": start // _PART_BYTES,
                        "parts": len(starts),
                        "sealed": self._seal(content[start : start + _PART_BYTES]),
                    }
                    for start in starts[first : first + _PARTS_AT_ONCE]
                ]
                await at.database.run(_STORE, [dispute_id, evidence_id, as_json(rows)])
                await at.shard.replicate_tables()

    def _seal(self, content: bytes) -> str:
        return self._sealer.seal(b64encode(content).decode())

    async def load(self, dispute_id: str, evidence_id: str, *, with_files: bool) -> Evidence | None:
        rows = await for_shard_of(dispute_id, self._shards).database.fetch_all(
            "SELECT item, parts, sealed FROM dispute_evidence WHERE dispute_id = %s"
            " AND evidence_id = %s AND (item = 0 OR %s) AND part < parts ORDER BY item, part",
            [dispute_id, evidence_id, with_files],
        )
        items: dict[int, list[bytes]] = defaultdict(list)
        try:
            for item, _, sealed in rows:
                items[item].append(b64decode(self._sealer.unseal(sealed)))
        except UnsealError:
            return None
        # A loss of data may have left some of its rows, and half a file must never be sent.
        if 0 not in items or any(len(items[item]) != parts for item, parts, _ in rows):
            return None
        text, names, reason = orjson.loads(b"".join(items[0]))
        if with_files and len(items) != len(names) + 1:
            return None
        files = (
            EvidenceFile(kind, name, b"".join(items[item]))
            for item, (kind, name) in enumerate(names, start=1)
        )
        return Evidence(text, tuple(files), reason)
