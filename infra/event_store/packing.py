"""How an event is stored in `event_log`. This is a storage format, so it can never change.

An event's actor, claim and state are joined by NUL bytes into its `body`. The body is an LZ4 block
whose dictionary is the event's stream and time, and then a sample of earlier events of its topic.
What is left is mostly what is new in the event. The topic is the sample's, and the book follows
from the stream. An event that has no sample yet has its `topic` in the row, and a plain body.

LZ4 is simple enough for the SQL function `unpack_body` to decode, so `events` can be a view.
"""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from lz4.block import LZ4BlockError, compress, decompress
from psycopg import DataError

from domain.core.ids import book_of
from domain.core.values import Instant
from infra.event_store.rows import Row, make_row

PACKED_COLUMNS = {
    **dict.fromkeys(["position", "sequence", "recorded_at", "version"], "int8"),
    **dict.fromkeys(["term", "epoch", "sample"], "int4"),
    "ends_commit": "bool",
    **dict.fromkeys(["stream", "topic"], "text"),
    **dict.fromkeys(["claim_key", "hash", "body"], "bytea"),
}
"""What `pack` gives, with each column's type."""

TO_UNPACK = """
SELECT position, sequence, epoch, recorded_at, stream, version,
       coalesce(nullif(topic, ''), sample_topic, ''), ends_commit,
       CASE WHEN sample <> 0 THEN coalesce(content, '') END, body, hash
FROM ({}) AS packed LEFT JOIN LATERAL (
    SELECT topic AS sample_topic, content FROM event_samples WHERE number = sample LIMIT 1
) AS its_sample ON true
"""
"""Wraps a query for rows of `event_log`, and gives what `unpack` needs."""

_KIND_AND_SOURCE = re.compile(r"[^:]*:?[^/:]*")
_DIGEST_BYTES = 11
_BEST_LZ4_RATIO = 255


class Sample(NamedTuple):
    """A row of `event_samples`."""

    number: int
    content: bytes


def claim_key(claim: str | None) -> bytes:
    """A claim's digest. The keys of all claims of one kind and source begin with the same bytes."""
    if not claim:
        return b""
    end = match.end() if (match := _KIND_AND_SOURCE.match(claim)) else 0
    key = sha256(claim[:end].encode()).digest()[:_DIGEST_BYTES]
    return key + sha256(claim.encode()).digest()[:_DIGEST_BYTES] if claim[end:] else key


def plain_body(row: Row) -> bytes:
    names = f"{row.actor}\0{row.claim or ''}\0"
    # The database refuses NUL in text, which the hash relies on, but cannot see into a body.
    if names.count("\0") != 2:
        raise DataError("An actor or a claim cannot hold NUL.")
    return names.encode() + row.state


def pack(row: Row, term: int, sample: Sample | None) -> tuple[Any, ...]:
    position, _, sequence, epoch, at, stream, version, topic, _, ends_commit, claim, _, digest = row
    body, number = plain_body(row), 0
    if sample:
        body = compress(body, store_size=False, dict=f"{stream}{at}".encode() + sample.content)
        topic, number = "", sample.number
    numbers = position, sequence, at, version, term, epoch, number
    return (*numbers, ends_commit, stream, topic, claim_key(claim), digest, body)


def unpack_body(
    body: bytes, stream: str, at: Instant, sample: bytes | None
) -> tuple[str, str | None, bytes]:
    """Return an event's actor, claim and state.

    A damaged body gives an empty event, which then fails its hash like any other damage.
    """
    try:
        if sample is not None:
            dictionary = f"{stream}{at}".encode() + sample
            body = decompress(body, _BEST_LZ4_RATIO * len(body), dict=dictionary)
        actor, claim, state = body.split(b"\0", 2)
        return actor.decode(), claim.decode() or None, state
    except (LZ4BlockError, ValueError, TypeError, AttributeError):
        return "", None, b""


def unpack(values: Sequence[Any]) -> Row:
    position, sequence, epoch, at, stream, version, topic, is_last, sample, body, digest = values
    actor, claim, state = unpack_body(body, stream, at, sample)
    place = position, book_of(stream or ""), sequence, epoch, at, stream, version
    return make_row((*place, topic, actor, is_last, claim, state, digest))
