"""Finds the payment that a provider's event is about, and applies the event to it."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Literal

from domain.core.ids import is_id
from domain.core.refusals import RefusalError
from domain.payments.provider_events import (
    RESPONSE_AWAITED,
    TOO_EARLY,
    UNRECORDED,
    WOULD_CHANGE,
    ApplyProviderEvent,
)
from domain.payments.providers import AttemptEvent, DisputeEvent, ProviderEvent
from orchestration.dispatch import seal_response
from orchestration.ports import CommandBus, Sealer, UnavailableError
from orchestration.webhooks.inbox import References

ApplyResult = Literal[
    # The payment already reflects it.
    "known",
    # An authorization was voided. That changes nothing now, but would if the capture failed.
    "no_effect_yet",
    # The event changed the payment, or would have in a dry run.
    "changed",
    # It would change the payment, but a response that is in flight may say the same.
    "response_awaited",
    # It depends on an earlier event that has not arrived yet.
    "too_early",
    # It refers to an unknown payment: another system's, or ours with no response yet.
    "unmatched",
    # It is another system's payment.
    "foreign",
    # It names one of our merchants and an attempt that the log lacks, as after a restore.
    "unrecorded",
]

_REFUSALS: dict[str, ApplyResult] = {
    WOULD_CHANGE: "changed",
    RESPONSE_AWAITED: "response_awaited",
    TOO_EARLY: "too_early",
    UNRECORDED: "unrecorded",
}
ATTEMPT_KINDS = ("pay", "att", "cap", "ref")


class EventApplier:
    def __init__(
        self, provider: str, bus: CommandBus, references: References, sealer: Sealer
    ) -> None:
        self._provider = provider
        self._bus = bus
        self._references = references
        self._sealer = sealer
        self._pending_refs: set[str] = set()
        self._lookup: asyncio.Task[Mapping[str, str | None]] | None = None

    async def apply(self, event: ProviderEvent, *, dry_run: bool) -> ApplyResult:
        """Find the payment by our reference, or else by the provider's ids, and apply the event."""
        if isinstance(event, AttemptEvent) and event.answer.next_action:
            event = event.model_copy(update={"answer": seal_response(event.answer, self._sealer)})
        by_reference = None
        if event.reference and is_id(event.reference, *ATTEMPT_KINDS):
            by_reference = await self._submit(event.reference, event, dry_run)
            if by_reference and by_reference != "unrecorded":
                return by_reference
        refs = _refs_in(event)
        attempts = await self._attempts(refs)
        found = [attempts[ref] for ref in refs if ref in attempts]
        for attempt_id in filter(None, found):
            if applied := await self._submit(attempt_id, event, dry_run):
                return applied
        if None in found:
            raise UnavailableError("Its payment may be in a shard that is down.")
        if _is_authorization(event) and not event.amount:
            # A loss has taken a request that only saved a card. No money moved, so it stays lost.
            return "foreign"
        return by_reference or ("foreign" if _is_authorization(event) else "unmatched")

    async def _submit(
        self, attempt_id: str, event: ProviderEvent, dry_run: bool
    ) -> ApplyResult | None:
        command = ApplyProviderEvent(
            actor=f"provider:{self._provider}",
            attempt_id=attempt_id,
            provider=self._provider,
            report=event,
            dry_run=dry_run,
        )
        try:
            changed = await self._bus.submit(command)
        except RefusalError as refusal:
            if refusal.code in _REFUSALS:
                return _REFUSALS[refusal.code]
            if refusal.kind == "not_found":
                return None
            raise
        return "changed" if changed else "no_effect_yet" if _is_void(event) else "known"

    def _attempts(self, refs: list[str]) -> Awaitable[Mapping[str, str | None]]:
        """Look up attempts by the provider's ids. Concurrent events share one query."""
        self._pending_refs.update(refs)
        if self._lookup is None:
            self._lookup = asyncio.create_task(self._look_up())
        return asyncio.shield(self._lookup)

    async def _look_up(self) -> Mapping[str, str | None]:
        refs, self._pending_refs, self._lookup = self._pending_refs, set(), None
        return await self._references.attempts(self._provider, refs)


def _refs_in(event: ProviderEvent) -> list[str]:
    if isinstance(event, DisputeEvent):
        return [ref for ref in (event.approval_ref, event.dispute_ref) if ref]
    response = event.answer
    return [ref for ref in (event.approval_ref, response.provider_ref, *response.aliases) if ref]


def _is_authorization(event: ProviderEvent) -> bool:
    """Whether this is an authorization. Ours carry our reference, but later events may not."""
    return isinstance(event, AttemptEvent) and event.action == "authorize" and not _is_void(event)


def _is_void(event: ProviderEvent) -> bool:
    return isinstance(event, AttemptEvent) and event.answer.outcome == "voided"
