"""Processes one webhook: parses it, confirms it with the provider, and schedules any retry."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import structlog
from pydantic import TypeAdapter

from domain.core.ids import PPM, stable_random
from domain.core.refusals import RefusalError
from domain.core.values import DAY, SECOND, Duration
from domain.payments.provider_events import TOO_EARLY, UNRECORDED
from domain.payments.providers import DisputeEvent, ProviderEvent
from domain.routing.traffic import Priority, Traffic
from orchestration.ports import Clock, UnavailableError
from orchestration.providers import (
    Provider,
    ProviderUnreachableError,
    RawEvent,
    UnreadableWebhookError,
)
from orchestration.webhooks.applying import ApplyResult, EventApplier
from orchestration.webhooks.inbox import COMPARISON, InboundWebhook, ProcessingResult, State

log = structlog.get_logger()

PROVIDER_EVENT: TypeAdapter[ProviderEvent] = TypeAdapter(ProviderEvent)

_BACKOFF_FACTOR = 4
_LONGEST_OUTAGE_WAIT = 30 * SECOND
_WAITS_FOR_OWN_RESPONSE = (0.1, 0.2, 0.4, 0.8)
_PERMIT_POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class RetryRules:
    retries: int = 8
    retry_first: Duration = SECOND
    outage_timeout: Duration = 3 * DAY
    concurrent_reads: int = 16


async def wait_for_permit(
    traffic: Traffic, provider: str, priority: Priority, clock: Clock
) -> None:
    """Wait for a rate-limit permit. A read moves no money, so it ignores the breaker."""
    while not traffic.admit(provider, priority, clock(), past_breaker=True):  # noqa: ASYNC110
        await asyncio.sleep(_PERMIT_POLL_SECONDS)


@dataclass(eq=False, repr=False)
class WebhookProcessor:
    name: str
    provider: Provider
    applier: EventApplier
    traffic: Traffic
    rules: RetryRules
    clock: Clock
    take_report: Callable[[RawEvent], Awaitable[bool]] | None = None
    """Queues the report that a webhook announces, and returns whether there is one."""
    on_change: Callable[[str], None] = lambda _: None
    """Is given the subject of each webhook that has changed its payment."""

    def __post_init__(self) -> None:
        self._reads = asyncio.Semaphore(self.rules.concurrent_reads)

    async def process(self, webhook: InboundWebhook, progressed: set[str]) -> ProcessingResult:
        """Adds to `progressed` the subjects whose early webhooks may now apply."""
        try:
            outcomes = await self._apply(webhook.raw_event, progressed)
        except UnreadableWebhookError as error:
            return ProcessingResult(webhook.number, "dead", f"poison: {error}", webhook.tries)
        except UnavailableError:
            return self._postponed(webhook, "books_unavailable", SECOND)
        except ProviderUnreachableError as error:
            age = self.clock() - webhook.received_at
            if age < self.rules.outage_timeout:
                wait = min(max(SECOND, age // 4), _LONGEST_OUTAGE_WAIT)
                return self._postponed(webhook, str(error), wait)
            return self._failed(webhook, str(error))
        except RefusalError as refusal:
            return self._failed(webhook, refusal.code)
        except Exception as error:
            log.exception("webhook_crashed", provider=self.name, notice=webhook.raw_event.id)
            return self._failed(webhook, f"internal_error: {type(error).__name__}")

        if "too_early" in outcomes:
            return self._failed(webhook, TOO_EARLY, early=True)
        if "unrecorded" in outcomes:
            return self._failed(webhook, UNRECORDED)
        if "unmatched" in outcomes:
            return self._failed(webhook, "not_ours", early=True)._replace(state="ignored")
        if "no_effect_yet" in outcomes and "changed" not in outcomes:
            return ProcessingResult(webhook.number, "done", None, webhook.tries, early=True)
        if "changed" in outcomes or "known" in outcomes:
            progressed.add(webhook.raw_event.subject)
            return ProcessingResult(webhook.number, "done", None, webhook.tries)
        reason = "not_ours" if outcomes else "no_use"
        return ProcessingResult(webhook.number, "ignored", reason, webhook.tries)

    async def _apply(self, raw_event: RawEvent, progressed: set[str]) -> list[ApplyResult]:
        events: Sequence[ProviderEvent]
        if self.take_report and await self.take_report(raw_event):
            return ["known"]
        if raw_event.type == COMPARISON:
            events = [PROVIDER_EVENT.validate_json(raw_event.payload)]
        elif not self.provider.has_lookup:
            events = await self.provider.confirm(raw_event)
        else:
            outcomes = await self._dry_run(self.provider.parse(raw_event))
            if "changed" not in outcomes and "response_awaited" not in outcomes:
                return outcomes
            async with self._reads:
                await wait_for_permit(self.traffic, self.name, Priority.UNKNOWN, self.clock)
                events = await self.provider.confirm(raw_event)
        outcomes = [await self.applier.apply(event, dry_run=False) for event in events]
        for event, outcome in zip(events, outcomes, strict=True):
            if outcome != "changed":
                continue
            self.on_change(raw_event.subject)
            # A dispute's later events may name only the dispute, and so have it as their subject.
            if isinstance(event, DisputeEvent):
                progressed.add(event.dispute_ref)
                self.on_change(event.dispute_ref)
        return outcomes

    async def _dry_run(self, parsed: Sequence[ProviderEvent]) -> list[ApplyResult]:
        outcomes = [await self.applier.apply(each, dry_run=True) for each in parsed]
        # A webhook often arrives before the response to the request that caused it. Waiting briefly
        # saves a read from the provider.
        for seconds in _WAITS_FOR_OWN_RESPONSE:
            if "response_awaited" not in outcomes:
                break
            await asyncio.sleep(seconds)
            outcomes = [await self.applier.apply(each, dry_run=True) for each in parsed]
        return outcomes

    def _postponed(self, webhook: InboundWebhook, reason: str, wait: Duration) -> ProcessingResult:
        """Retry later without counting a try, since the webhook is not the cause."""
        due_at = self.clock() + wait
        return ProcessingResult(
            webhook.number, "waiting", reason, webhook.tries, webhook.retry_at, due_at
        )

    def _failed(
        self, webhook: InboundWebhook, reason: str, *, early: bool = False
    ) -> ProcessingResult:
        now, tries, retry_at = self.clock(), webhook.tries, webhook.retry_at
        if now >= retry_at and tries <= self.rules.retries:
            longest = self.rules.retry_first * _BACKOFF_FACTOR**tries
            jitter = longest * stable_random(f"{webhook.raw_event.id}:{tries}") // (2 * PPM)
            retry_at, tries = now + longest - jitter, tries + 1
        spent = tries > self.rules.retries
        state: State = "dead" if spent else "waiting"
        due_at = None if spent else retry_at
        return ProcessingResult(webhook.number, state, reason, tries, retry_at, due_at, early)
