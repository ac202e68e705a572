"""What the relay and a standby need of a stream. Kafka is the one that ships.

A topic is one ordered sequence: everything goes to its first partition. A shard's one writer cannot
outrun a partition, and a reader gets the feed in the order in which it was committed.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from orchestration.books import UnavailableError


class StreamDownError(UnavailableError):
    """The brokers did not answer in time, or refused. Some first messages may have arrived."""


class GapError(Exception):
    """The topic no longer has, or never had, the offset asked for. Get the rest elsewhere."""


class Message(NamedTuple):
    key: bytes
    value: bytes
    headers: Mapping[str, str]


class Received(NamedTuple):
    offset: int
    message: Message


class Bounds(NamedTuple):
    first: int
    """The oldest offset that is still kept."""
    end: int
    """The offset that the next message will get."""


class Publisher(Protocol):
    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        """Return once every in-sync replica has all of them, in order, or raise `StreamDownError`.

        Calls may overlap. A missing topic is created.
        """

    async def close(self) -> None:
        """Drop the connections, and whatever is unsent. It can be used again afterwards."""


class Subscriber(Protocol):
    """Keeps no place of its own: the reader stores its offset with what it has read."""

    async def read(self, topic: str, offset: int, wait_seconds: float = 0.25) -> list[Received]:
        """The next messages from `offset` on, as soon as there are any, or none after the wait.

        Raises `GapError` if the offset has expired or lies past the end, and `StreamDownError`.
        None may also mean that the brokers are silent: only `bounds` proves that all was read.
        Reading on is cheap and jumping is not, so follow each topic with a subscriber of its own.
        """

    async def bounds(self, topic: str) -> Bounds:
        """Asks the brokers now; raises `StreamDownError`. A topic not yet created has (0, 0)."""

    async def close(self) -> None: ...
