"""Holds a home's committed batches until the other region is sure to get them."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from infra.event_store.store import ReplicatedLease

Batch = TypeVar("Batch")

# The writer begins no batch while this much is unconfirmed. Commands wait, and batches grow.
MOST_BATCHES = 8
MOST_EVENTS = 5_000


class ReleaseQueue(Generic[Batch]):
    """Releases batches in the order of their commits, while the writer decides the next ones."""

    def __init__(self, lease: ReplicatedLease, release: Callable[[Batch], None]) -> None:
        self._lease = lease
        self._release = release
        self._held: deque[tuple[Batch, int]] = deque()
        self._committed = self._released = lease.position
        self._added, self._removed = asyncio.Event(), asyncio.Event()

    @property
    def unconfirmed(self) -> list[Batch]:
        return [batch for batch, _ in self._held]

    def add(self, batch: Batch, position: int) -> None:
        """`position` is the log's end, also for a batch that only read it."""
        self._held.append((batch, position))
        self._committed = position
        self._added.set()

    async def wait_for_room(self) -> None:
        while len(self._held) >= MOST_BATCHES or self._committed - self._released >= MOST_EVENTS:
            self._removed.clear()
            await self._removed.wait()

    async def run(self) -> None:
        """Runs until a batch cannot be confirmed, and then releases none that follow it."""
        while True:
            self._added.clear()
            while self._held:
                batch, position = self._held[0]
                await self._lease.confirm(position)
                self._release(batch)
                self._held.popleft()
                self._released = position
                self._removed.set()
            await self._added.wait()
