"""An event as the log holds it, and the hash that chains it to the one before it in its book."""

from collections.abc import Callable, Iterable
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from domain.core.events import Aggregate, Event
from domain.core.values import Instant


class Head(NamedTuple):
    """The last event of a book's hash chain."""

    sequence: int
    recorded_at: Instant
    hash: bytes


GENESIS = Head(0, 0, bytes(32))


class Row(NamedTuple):
    position: int
    """Its position in this shard's feed. That is local to one database, so it is not hashed."""
    book: str
    sequence: int
    epoch: int
    recorded_at: Instant
    stream: str
    version: int
    topic: str
    actor: str
    ends_commit: bool
    """Whether this is the last event that its command wrote in this book."""
    claim: str | None
    state: bytes
    hash: bytes


COLUMNS = ", ".join(Row._fields)

# This runs for every event, and is faster than the named tuple's own constructor.
make_row: Callable[[Iterable[Any]], Row] = partial(tuple.__new__, Row)


class Written(NamedTuple):
    """A released batch, handed to the projector in this process so that it need not decode it."""

    rows: list[Row]
    events: list[Event]
    """One for each row."""
    aggregates: dict[str, Aggregate]
    """The aggregates that the batch changed, in their new state."""


def chain_hash(
    previous: bytes,
    book: str,
    sequence: int,
    epoch: int,
    recorded_at: Instant,
    stream: str,
    version: int,
    topic: str,
    actor: str,
    ends_commit: bool,
    claim: str | None,
    state: bytes,
) -> bytes:
    # PostgreSQL's text cannot hold NUL, so the boundaries between fields are unambiguous.
    fields = (
        f"{book}\0{sequence}\0{epoch}\0{recorded_at}\0{stream}\0{version}\0"
        f"{topic}\0{actor}\0{int(ends_commit)}\0{claim or ''}\0"
    )
    return sha256(previous + fields.encode() + state).digest()


def expected_hash(previous: bytes, row: Row) -> bytes:
    return chain_hash(previous, *row[1:-1])
