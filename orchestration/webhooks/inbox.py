"""The interface to the inbox, which stores providers' webhooks until they are processed."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from domain.core.values import Instant
from orchestration.providers import RawEvent

State = Literal["waiting", "paused", "done", "ignored", "dead", "canceled"]

COMPARISON = "comparison"
"""The type of an event that a sweep made up, for an object that differs from our record."""


class InboundWebhook(NamedTuple):
    """A provider's event in the inbox, with its retry state."""

    number: int
    raw_event: RawEvent
    received_at: Instant
    tries: int = 0
    retry_at: Instant = 0
    """When its backoff ends. Processing it earlier does not count as a try."""
    state: State = "waiting"
    """Any state but `waiting` means that it was finished once and is being processed again."""


class ProcessingResult(NamedTuple):
    """The result of processing a webhook once."""

    number: int
    state: State
    reason: str | None = None
    tries: int = 0
    retry_at: Instant = 0
    due_at: Instant | None = None
    early: bool = False
    """Process it again whenever its subject makes progress, whatever its state by then."""


class Inbox(Protocol):
    """One shard's inbox."""

    async def due(
        self, provider: str, now: Instant, limit: int, busy: Collection[str]
    ) -> list[InboundWebhook]:
        """Return due webhooks, oldest first, except for paused types and `busy` subjects."""

    async def record_results(
        self,
        provider: str,
        results: Sequence[ProcessingResult],
        progressed: Collection[str],
        now: Instant,
    ) -> int:
        """Store results. Make the `progressed` subjects' early webhooks due, and count those."""


class References(Protocol):
    """Looks up our attempts by a provider's ids."""

    async def attempts(self, provider: str, refs: Collection[str]) -> Mapping[str, str | None]:
        """The attempts that the provider's own ids belong to, as of this call or later.

        An id has None if it may be in a shard that is down.
        """
