"""Group commit: the deliveries that arrive while one statement runs share the next."""

import asyncio
from collections.abc import Sequence

from infra.inbox.store import PostgresInbox
from orchestration.books import Clock, UnavailableError
from orchestration.providers import Notice

MOST_WAITING_NOTICES = 10_000
MOST_WAITING_BYTES = 32 * 1024 * 1024

_GATHER_SECONDS = 0.004


class Intake:
    def __init__(self, inbox: PostgresInbox, clock: Clock) -> None:
        self._inbox = inbox
        self._clock = clock
        self._notices: list[tuple[str, Notice]] = []
        self._bytes = 0
        self._senders: list[asyncio.Future[None]] = []
        self._storing: asyncio.Task[None] | None = None

    def store(self, provider: str, notices: Sequence[Notice]) -> asyncio.Future[None]:
        """Done once all of them are on disk, whether by this delivery or an earlier one."""
        if len(self._notices) >= MOST_WAITING_NOTICES or self._bytes >= MOST_WAITING_BYTES:
            raise UnavailableError("Too many webhooks are waiting to be stored.")
        for notice in notices:
            self._notices.append((provider, notice))
            self._bytes += len(notice.payload)
        stored: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._senders.append(stored)
        if self._storing is None or self._storing.done():
            self._storing = asyncio.create_task(self._store_waiting())
        return stored

    async def _store_waiting(self) -> None:
        while self._senders:
            notices, senders = self._notices, self._senders
            self._notices, self._senders, self._bytes = [], [], 0
            failure = None
            try:
                await self._inbox.store_all(notices, self._clock())
            except Exception as error:
                failure = error
            for sender in senders:
                if sender.done():
                    continue
                if failure:
                    sender.set_exception(failure)
                else:
                    sender.set_result(None)
            # Only a crowd is made to gather: a provider that sends one at a time never waits.
            if len(senders) > 1 or self._senders:
                await asyncio.sleep(_GATHER_SECONDS)
