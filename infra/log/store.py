"""What the writer needs of a store. PostgreSQL is the one that ships."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from eventsourcing.persistence import StoredEvent

from infra.log.rows import Head, Row
from orchestration.books import UnavailableError


class FencedError(UnavailableError):
    """Another writer holds the shard, or its epoch has moved on. Nothing was written."""


class BatchRejectedError(Exception):
    """The store refused something in the batch, such as a second claim. Nothing was written."""


class Loaded(NamedTuple):
    snapshots: list[StoredEvent]
    events: list[StoredEvent]
    """Each stream's events after its snapshot, in order."""


class Tenure(Protocol):
    """One term of a shard's lease. Any `UnavailableError` ends it."""

    @property
    def epoch(self) -> int: ...

    @property
    def position(self) -> int:
        """Where the feed stood when the term began."""

    async def load(self, streams: Collection[str]) -> Loaded: ...

    async def heads(self, books: Collection[str]) -> dict[str, Head]: ...

    async def append(self, rows: Sequence[Row]) -> None:
        """Commit all or none, if the term, the epoch and each book's head are still current."""

    async def check_fence(self) -> None: ...

    async def renew(self) -> None: ...

    async def save_snapshots(self, snapshots: Sequence[StoredEvent]) -> None: ...

    async def end(self) -> None:
        """Give the lease back, if it is still ours. Never raises."""


class HeldElsewhere(NamedTuple):
    address: str


class Leases(Protocol):
    async def take(self, address: str, *, serving: bool) -> Tenure | HeldElsewhere:
        """Commit a higher term, unless a live holder has the lease."""
