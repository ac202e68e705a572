"""Group commit: the deliveries that arrive while one statement runs share the next."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice

from infra.postgres.batcher import QueryBatcher
from orchestration.ports import UnavailableError
from orchestration.providers import RawEvent

MOST_WAITING_EVENTS = 10_000
MOST_WAITING_BYTES = 32 * 1024 * 1024

_GATHER_SECONDS = 0.005
_GATHER_UNTIL = 16

Events = Sequence[tuple[str, RawEvent]]
"""Each with the name of its provider."""


class Intake:
    """Stores incoming webhooks in batches, and refuses more when too many are waiting."""

    def __init__(self, store_all: Callable[[Events], Awaitable[Sequence[bool]]]) -> None:
        """`store_all` says of each event whether it is new."""
        self._store = store_all
        self._raw_events = 0
        self._bytes = 0
        self._deliveries = QueryBatcher(self._store_all, _GATHER_SECONDS, _GATHER_UNTIL)

    def store(self, events: Events) -> asyncio.Future[int]:
        """Gives the number of new ones, once all are on disk by this delivery or an earlier one."""
        if self._raw_events >= MOST_WAITING_EVENTS or self._bytes >= MOST_WAITING_BYTES:
            raise UnavailableError("Too many webhooks are waiting to be stored.")
        self._raw_events += len(events)
        for _, raw_event in events:
            self._bytes += len(raw_event.payload)
        return self._deliveries.ask(events)

    async def _store_all(self, deliveries: list[Events]) -> list[int]:
        self._raw_events = self._bytes = 0
        is_new = iter(await self._store([event for events in deliveries for event in events]))
        return [sum(islice(is_new, len(events))) for events in deliveries]
