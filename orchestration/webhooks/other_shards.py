"""Tells the other shards' inboxes of the subjects whose payments a webhook has changed.

Nearly all of a payment's webhooks are in its own shard. One without our reference is elsewhere if
it came before the provider's id was known, and it may be waiting for this one.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress

from orchestration.ports import UnavailableError

_GATHER_SECONDS = 1.0
# Beyond this, the webhooks in a shard that is down rely on their own retries.
_MOST_UNTOLD = 10_000

MakeDue = Callable[[Collection[str]], Awaitable[object]]


class OtherShards:
    """Collects changed subjects, and makes their waiting webhooks due in the other shards."""

    def __init__(self, shards: Sequence[MakeDue]) -> None:
        self._shards = shards
        self._changed: set[str] = set()
        self._has_news = asyncio.Event()

    def note(self, subject: str) -> None:
        if self._shards:
            self._changed.add(subject)
            self._has_news.set()

    async def run(self) -> None:
        untold: list[set[str]] = [set() for _ in self._shards]
        while True:
            if not any(untold):
                await self._has_news.wait()
            self._has_news.clear()
            changed, self._changed = self._changed, set()
            # This also lets a webhook that was being processed meanwhile be recorded as early.
            await asyncio.sleep(_GATHER_SECONDS)
            for make_due, subjects in zip(self._shards, untold, strict=True):
                if len(subjects) < _MOST_UNTOLD:
                    subjects |= changed
                with suppress(UnavailableError):
                    if subjects:
                        await make_due(sorted(subjects))
                        subjects.clear()
