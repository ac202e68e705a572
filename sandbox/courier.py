"""Carries webhooks over HTTP, and wakes the providers when put-off work is due."""

import asyncio
from collections.abc import Sequence

import aiohttp

from sandbox.outbox import Endpoint, Letter, Outbox
from sandbox.world import World

_ANSWER_SECONDS = 10


class Courier:
    def __init__(self, world: World, outboxes: Sequence[Outbox]) -> None:
        self._world = world
        self._outboxes = outboxes
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Runs until cancelled."""
        session = aiohttp.ClientSession(
            # Each endpoint has its own bound, so that a slow one cannot starve another.
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=_ANSWER_SECONDS),
        )
        async with session, asyncio.TaskGroup() as deliveries:
            while True:
                self._woken.clear()
                self._world.run_due()
                for outbox in self._outboxes:
                    for endpoint, letter in outbox.take():
                        deliveries.create_task(self._deliver(session, outbox, endpoint, letter))
                await self._rest()

    async def _rest(self) -> None:
        times = [self._world.next_due(), *(outbox.next_due() for outbox in self._outboxes)]
        due = min((time for time in times if time is not None), default=None)
        if due is None:
            await self._woken.wait()
            return
        # The loop's timers count whole milliseconds, and would spin on less.
        seconds = max(due - self._world.now(), 0.001)
        alarm = asyncio.get_running_loop().call_later(seconds, self.wake)
        await self._woken.wait()
        alarm.cancel()

    async def _deliver(
        self, session: aiohttp.ClientSession, outbox: Outbox, endpoint: Endpoint, letter: Letter
    ) -> None:
        headers, body = letter.seal()
        try:
            # A redirect could lead off loopback, and the real providers follow none.
            async with session.post(
                endpoint.url, data=body, headers=headers, allow_redirects=False
            ) as response:
                await response.read()
                status = response.status
        except (aiohttp.ClientError, OSError, ValueError):
            status = None
        outbox.report(endpoint, letter, status)
        self.wake()
