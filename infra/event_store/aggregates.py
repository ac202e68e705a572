"""The writer's in-memory aggregates, built on `eventsourcing`'s Repository.

The library's own PostgreSQL recorder locks the table for each save and has no fence. So the library
is given an in-memory recorder instead, which the writer fills and commits.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import reduce
from typing import Any
from uuid import UUID

from eventsourcing.application import Repository
from eventsourcing.persistence import AggregateRecorder, EventStore, StoredEvent

from domain.core.decision import NotLoadedError
from domain.core.events import Aggregate, Fact, fold
from infra.event_store.mapper import EventMapper
from infra.event_store.store import Loaded

SNAPSHOT_EVERY = 1_000


class BatchRecorder(AggregateRecorder):
    """The library's view of storage: the events loaded for one batch, and those just encoded."""

    def __init__(self) -> None:
        self.loaded: dict[UUID | str, list[StoredEvent]] = {}
        self.inserted: Sequence[StoredEvent] = ()

    def fill(self, streams: Iterable[str], stored_events: Iterable[StoredEvent]) -> None:
        self.loaded = {stream: [] for stream in streams}
        for stored in stored_events:
            self.loaded[stored.originator_id].append(stored)

    def insert_events(self, stored_events: Sequence[StoredEvent], **kwargs: Any) -> None:
        self.inserted = stored_events

    def select_events(
        self,
        originator_id: UUID | str,
        *,
        gt: int | None = None,
        lte: int | None = None,
        desc: bool = False,
        limit: int | None = None,
    ) -> Sequence[StoredEvent]:
        # A stream that was not loaded must never look empty, or an idempotency key could charge
        # twice.
        if originator_id not in self.loaded:
            raise NotLoadedError([str(originator_id)])
        selected = [
            stored
            for stored in self.loaded[originator_id]
            if (gt is None or stored.originator_version > gt)
            and (lte is None or stored.originator_version <= lte)
        ]
        return (selected[::-1] if desc else selected)[:limit]


def _project(initial: Any, facts: Iterable[Any]) -> Any:
    return reduce(fold, facts, initial)


class Aggregates:
    """A bounded cache of committed aggregates, overlaid with the current batch's changes."""

    def __init__(self, cache_size: int) -> None:
        self._mapper = EventMapper()
        self._events, self._snapshots = BatchRecorder(), BatchRecorder()
        self._event_store = EventStore(self._mapper, self._events)
        self._repository: Repository[str] = Repository(
            self._event_store,
            snapshot_store=EventStore(self._mapper, self._snapshots),
        )
        # The cache has two generations, because the library's LRU cache costs more than replaying.
        self._cache_size = cache_size
        self._young: dict[str, Aggregate] = {}
        self._old: dict[str, Aggregate] = {}
        self._pinned: dict[str, Aggregate | None] = {}
        self.changed: dict[str, Aggregate] = {}
        self._snapshots_due: set[str] = set()

    def begin(self, streams: Iterable[str]) -> list[str]:
        """Start a batch from committed state. Returns the streams that must be loaded."""
        self._pinned, self.changed, self._snapshots_due = {}, {}, set()
        self._events.loaded = self._snapshots.loaded = {}
        if 2 * len(self._young) > self._cache_size:
            self._old, self._young = self._young, {}
        missing = []
        for stream in streams:
            if cached := self._young.get(stream) or self._old.get(stream):
                self._pinned[stream] = self._young[stream] = cached
            else:
                missing.append(stream)
        return missing

    def fill(self, streams: Sequence[str], loaded: Loaded) -> None:
        """Events are decoded only when read, so a damaged stream fails only the commands that read
        it.
        """
        found = {str(stored.originator_id) for stored in (*loaded.snapshots, *loaded.events)}
        self._events.fill(found, loaded.events)
        self._snapshots.fill(found, loaded.snapshots)
        self._pinned.update((stream, None) for stream in streams if stream not in found)

    def read(self, stream: str) -> Aggregate | None:
        try:
            return self._pinned[stream]
        except KeyError:
            cached = self._young.get(stream) or self._old.get(stream)
            aggregate: Aggregate = cached or self._repository.get(stream, projector_func=_project)
            self._pinned[stream] = self._young[stream] = aggregate
            return aggregate

    async def prefetch(
        self, streams: Iterable[str], load: Callable[[list[str]], Awaitable[Loaded]]
    ) -> None:
        """Cache these streams, while batches are being decided and committed."""
        generation = self._young
        missing = [each for each in streams if each not in generation and each not in self._old]
        if not missing:
            return
        loaded, fetched = await load(missing), dict[str, Aggregate]()
        try:
            for stored in (*loaded.snapshots, *loaded.events):
                fact = self._mapper.to_domain_event(stored)
                fetched[fact[0]] = fold(fetched.get(fact[0]), fact)
        except Exception:
            # A damaged stream is left to fail the command that reads it.
            return
        # Whatever was written meanwhile is newer. It is in the cache as long as that generation is.
        if generation is self._young or generation is self._old:
            for stream, aggregate in fetched.items():
                if stream not in self._old:
                    self._young.setdefault(stream, aggregate)

    def encode(self, facts: Sequence[Fact]) -> Sequence[StoredEvent]:
        self._event_store.put(facts)
        return self._events.inserted

    def adopt(self, changed: dict[str, Aggregate], facts: Sequence[Fact]) -> None:
        self._pinned.update(changed)
        self.changed.update(changed)
        for stream, version, _ in facts:
            if version % SNAPSHOT_EVERY == 0 and hasattr(changed[stream].state, "snapshot"):
                self._snapshots_due.add(stream)

    def committed(self) -> list[StoredEvent]:
        """Cache the batch's state, and return the snapshots that have become due."""
        self._young.update(self.changed)
        due = (self.changed[stream] for stream in self._snapshots_due)
        return [
            self._mapper.to_stored_event(Fact(a.id, a.version, a.state.snapshot())) for a in due
        ]
