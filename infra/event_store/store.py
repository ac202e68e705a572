"""The protocols that the writer needs from a store. `postgres.py` implements them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from eventsourcing.persistence import StoredEvent

from infra.event_store.rows import Head, Row
from orchestration.ports import UnavailableError


class FencedError(UnavailableError):
    """Another writer holds the shard, or its epoch has moved on. Nothing was written."""


class BatchRejectedError(Exception):
    """The store refused something in the batch, such as a second claim. Nothing was written."""


class Loaded(NamedTuple):
    snapshots: list[StoredEvent]
    events: list[StoredEvent]
    """Each stream's events after its snapshot, in order."""


class WriterLease(Protocol):
    """One term of a shard's lease. Any `UnavailableError` ends it."""

    @property
    def epoch(self) -> int: ...

    @property
    def position(self) -> int:
        """The feed's position when the term began."""

    async def load(self, streams: Collection[str]) -> Loaded: ...

    async def prefetch(self, streams: Collection[str]) -> Loaded:
        """Like `load`, but it can run during an append, and may leave streams out."""

    async def heads(self, books: Collection[str]) -> dict[str, Head]: ...

    async def append(self, rows: Iterable[Row]) -> None:
        """Commit all rows or none, if the term, the epoch and each book's head are still current.

        `rows` can be iterated once. Commands are decided during that iteration, so a store that
        sends each row on at once works in parallel with the writer.
        """

    async def check_fence(self) -> None: ...

    async def renew(self) -> None: ...

    async def save_snapshots(self, snapshots: Sequence[StoredEvent]) -> None: ...

    async def end(self) -> None:
        """Give the lease back, if it is still ours. Never raises."""


@runtime_checkable
class Standby(Protocol):
    """One term of a shard's lease at a standby, which copies the log and decides nothing."""

    async def run(self, on_position: Callable[[int], None]) -> None: ...

    async def end(self) -> None: ...


@runtime_checkable
class ReplicatedLease(WriterLease, Protocol):
    """A writer's lease at a home, where a commit is not enough to release a batch."""

    async def confirm(self, position: int) -> None:
        """Return once the log can be released up to this committed position."""

    async def replicate_tables(self) -> None:
        """Return once the changes committed to the tables outside the log can be released."""


class HeldElsewhere(NamedTuple):
    """Another process holds the lease, and accepts forwarded commands at this address."""

    address: str


class Leases(Protocol):
    async def take(self, address: str, *, serving: bool) -> WriterLease | Standby | HeldElsewhere:
        """Commit a higher term, unless a live holder has the lease."""
