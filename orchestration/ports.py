"""What use cases need from the infrastructure: a command bus, a clock and encryption."""

from collections.abc import Callable
from typing import Protocol

from domain.core.decision import Command, Result
from domain.core.values import Duration, Instant
from domain.payments.commands import PaymentCommand, Reply

Clock = Callable[[], Instant]


class UnavailableError(Exception):
    """The outcome is unknown: a command may or may not have been stored. Repeat it."""


class UnansweredError(UnavailableError):
    """The writer did not answer in time, and may still have the command in its queue."""


class CommandBus(Protocol):
    """Sends a command to its shard's writer, which decides and commits it."""

    async def submit(self, command: Command[Result]) -> Result:
        """Return the result, or raise the refusal, once the decision is durable."""

    async def submit_and_wait(self, command: PaymentCommand, max_wait: Duration) -> Reply:
        """Submit, wait this long at most for the provider's response, and return the state."""


class Sealer(Protocol):
    """Encrypts the few secrets that must travel in events, such as a challenge's URL."""

    def seal(self, text: str) -> str: ...

    def unseal(self, sealed: str) -> str: ...
