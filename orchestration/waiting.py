"""Holds a merchant's request open for a bounded time, until its provider has answered."""

import asyncio
from collections.abc import Awaitable, Callable

from domain.payments.commands import PaymentCommand, Reply
from domain.payments.file import PaymentFile
from domain.values import SECOND, Duration


class _Waiter:
    __slots__ = ("done", "in_line", "latest", "subject")

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.in_line = False
        self.latest: PaymentFile | None = None
        self.done: asyncio.Future[None] | None = None

    def keeps_waiting(self, file: PaymentFile) -> bool:
        subject = self.subject
        return file.awaits_provider(subject) or (self.in_line and file.is_unsent(subject))

    def wake(self) -> None:
        if self.done and not self.done.done():
            self.done.set_result(None)


class WaitingRoom:
    def __init__(self) -> None:
        self._waiters: dict[str, list[_Waiter]] = {}

    def announce(self, file: PaymentFile) -> None:
        """Called with each payment as a stored decision left it, in the order of the log."""
        for waiter in self._waiters.get(file.payment.id, ()):
            waiter.latest = file
            if waiter.done and not waiter.keeps_waiting(file):
                waiter.wake()

    async def wait(
        self,
        submit: Callable[[PaymentCommand], Awaitable[Reply]],
        command: PaymentCommand,
        patience: Duration,
    ) -> Reply:
        # Seated before the command is sent, so that no announcement can slip by.
        waiter = _Waiter(command.subject)
        self._waiters.setdefault(command.payment_id, []).append(waiter)
        try:
            reply = await submit(command)
            file = waiter.latest or reply.file
            waiter.in_line = reply.in_line
            if waiter.keeps_waiting(file):
                loop = asyncio.get_running_loop()
                waiter.done = loop.create_future()
                alarm = loop.call_later(patience / SECOND, waiter.wake)
                await waiter.done
                alarm.cancel()
            return Reply(waiter.latest or file, reply.replayed)
        finally:
            seated = self._waiters[command.payment_id]
            seated.remove(waiter)
            if not seated:
                del self._waiters[command.payment_id]
