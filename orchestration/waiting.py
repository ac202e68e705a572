"""Holds a merchant's request open for a bounded time, until its provider has answered."""

import asyncio
from collections.abc import Awaitable, Callable

from domain.core.values import SECOND, Duration
from domain.payments.commands import PaymentCommand, Reply
from domain.payments.state import PaymentState
from orchestration.tracing import note_wait


class _Waiter:
    __slots__ = ("done", "latest", "rate_limited", "since", "subject", "waited")

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.rate_limited = False
        self.latest: PaymentState | None = None
        self.done: asyncio.Future[None] | None = None
        self.since: float | None = None
        """When the wait for a provider began. None while we are storing its response."""
        self.waited = 0.0

    def stop_timing(self) -> None:
        if self.done and self.since is not None:
            self.waited += self.done.get_loop().time() - self.since
            self.since = None

    def keeps_waiting(self, state: PaymentState) -> bool:
        subject = self.subject
        if state.awaits_provider(subject) or state.is_delivering:
            return True
        return self.rate_limited and state.is_unsent(subject)

    def wake(self) -> None:
        if self.done and not self.done.done():
            self.stop_timing()
            self.done.set_result(None)


class ResponseWaiters:
    """The requests that are waiting for a provider's response, by payment."""

    def __init__(self) -> None:
        self._waiters: dict[str, list[_Waiter]] = {}

    def count(self) -> int:
        return len(self._waiters)

    def announce(self, state: PaymentState) -> None:
        """Called with a payment's state after each committed decision, in log order."""
        for waiter in self._waiters.get(state.payment.id, ()):
            waiter.latest = state
            if waiter.done and not waiter.keeps_waiting(state):
                waiter.wake()
            elif waiter.done and waiter.since is None:
                waiter.since = waiter.done.get_loop().time()

    def answered(self, payment_id: str) -> None:
        """A provider's response has arrived and is about to be stored."""
        for waiter in self._waiters.get(payment_id, ()):
            waiter.stop_timing()

    def dismiss(self) -> None:
        """Wake every waiter: the lease is lost, so this process will announce nothing more."""
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.wake()

    async def wait(
        self,
        submit: Callable[[PaymentCommand], Awaitable[Reply]],
        command: PaymentCommand,
        max_wait: Duration,
    ) -> Reply:
        # Register before submitting the command, so that no announcement is missed.
        waiter = _Waiter(command.subject)
        self._waiters.setdefault(command.payment_id, []).append(waiter)
        try:
            reply = await submit(command)
            file = waiter.latest or reply.state
            waiter.rate_limited = reply.rate_limited
            if waiter.keeps_waiting(file):
                loop = asyncio.get_running_loop()
                waiter.done, waiter.since = loop.create_future(), loop.time()
                timer = loop.call_later(max_wait / SECOND, waiter.wake)
                await waiter.done
                timer.cancel()
                note_wait(waiter.waited)
            return Reply(waiter.latest or file, reply.replayed)
        finally:
            waiters = self._waiters[command.payment_id]
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[command.payment_id]
