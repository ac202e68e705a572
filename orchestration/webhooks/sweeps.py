"""Finds events whose webhooks never arrived, at providers that can list their data.

A backfill checks the provider's events against the inbox. A comparison checks its objects against
our records. Both only add to the inbox, where each item is retried and dead-lettered separately.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Literal, NamedTuple, Protocol, TypeVar

import structlog

from domain.core.values import MINUTE, SECOND, Duration, Instant
from domain.payments.providers import ProviderEvent
from domain.routing.traffic import Priority, Traffic
from orchestration.ports import Clock, UnavailableError
from orchestration.providers import Provider, ProviderUnreachableError, RawEvent
from orchestration.webhooks.applying import EventApplier
from orchestration.webhooks.inbox import COMPARISON
from orchestration.webhooks.processing import PROVIDER_EVENT, wait_for_permit

log = structlog.get_logger()

Kind = Literal["backfill", "comparison"]
Item = TypeVar("Item")

_SLICE = 10 * MINUTE
_PAGE = 100
_LONGEST_REST = 30 * SECOND
_AGREED = ("known", "no_effect_yet", "foreign")


class Swept(NamedTuple):
    """How many items a sweep read from the provider, and how many it added to the inbox."""

    listed: int
    stored: int


class Progress(NamedTuple):
    """A pass is under way while `reached` is short of `until`."""

    reached: Instant
    until: Instant


class Bookmarks(Protocol):
    """Stores how far each scheduled sweep has got."""

    async def progress(self, provider: str, kind: Kind) -> Progress | None: ...

    async def record(self, provider: str, kind: Kind, progress: Progress) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Schedule:
    kind: Kind
    every: Duration
    overlap: Duration
    """How far a pass reaches back into the one before it."""


def slices(since: Instant, until: Instant) -> Iterator[tuple[Instant, Instant]]:
    """Split a period into slices short enough that a failure repeats little work."""
    return ((start, min(start + _SLICE, until)) for start in range(since, until, _SLICE))


@dataclass(eq=False, repr=False)
class Sweeper:
    name: str
    provider: Provider
    store: Callable[[str, Sequence[RawEvent]], Awaitable[int]]
    """Adds a provider's events to the inbox, and returns how many are new."""
    applier: EventApplier
    traffic: Traffic
    clock: Clock

    async def sweep(self, kind: Kind, since: Instant, until: Instant) -> Swept:
        if kind == "backfill":
            return await self._in_pages(self.provider.list_events(since, until), self._store)
        return await self._in_pages(self.provider.list_objects(since, until), self._compare)

    async def _in_pages(
        self, items: AsyncIterator[Item], take: Callable[[Sequence[Item]], Awaitable[int]]
    ) -> Swept:
        listed = stored = 0
        page: list[Item] = []
        await self._wait_for_permit()
        try:
            async for item in items:
                page.append(item)
                listed += 1
                if len(page) == _PAGE:
                    stored += await take(page)
                    page = []
                    await self._wait_for_permit()
        except ProviderUnreachableError:
            await take(page)
            raise
        return Swept(listed, stored + await take(page))

    def _wait_for_permit(self) -> Awaitable[None]:
        return wait_for_permit(self.traffic, self.name, Priority.BACKLOG, self.clock)

    async def _store(self, raw_events: Sequence[RawEvent]) -> int:
        return await self.store(self.name, raw_events) if raw_events else 0

    async def _compare(self, events: Sequence[ProviderEvent]) -> int:
        dry_runs = (self.applier.apply(event, dry_run=True) for event in events)
        outcomes = await asyncio.gather(*dry_runs, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, UnavailableError):
                raise outcome
        # An event whose dry run failed is stored too, so that the failure shows in the inbox.
        pairs = zip(events, outcomes, strict=True)
        return await self._store([_raw_event(event) for event, h in pairs if h not in _AGREED])


def _raw_event(event: ProviderEvent) -> RawEvent:
    payload = PROVIDER_EVENT.dump_json(event)
    notice_id = f"{COMPARISON}:{sha256(payload).hexdigest()[:32]}"
    subject = event.approval_ref or notice_id
    return RawEvent(notice_id, COMPARISON, subject, payload, event.reference)


class ScheduledSweep:
    """Each pass begins where the last one ended, so that no outage leaves a gap."""

    def __init__(
        self, sweeper: Sweeper, schedule: Schedule, bookmarks: Bookmarks, clock: Clock
    ) -> None:
        self._sweeper = sweeper
        self._schedule = schedule
        self._bookmarks = bookmarks
        self._clock = clock

    async def run(self) -> None:
        name, kind = self._sweeper.name, self._schedule.kind
        while True:
            try:
                await self.step()
            except (ProviderUnreachableError, UnavailableError) as error:
                log.warning("sweep_interrupted", provider=name, kind=kind, why=str(error))
            await asyncio.sleep(min(self._schedule.every, _LONGEST_REST) / SECOND)

    async def step(self) -> None:
        """Finish the pass that is under way, or make one if it is time."""
        name, kind, now = self._sweeper.name, self._schedule.kind, self._clock()
        progress = await self._bookmarks.progress(name, kind)
        if progress is None:
            await self._bookmarks.record(name, kind, Progress(now, now))
            return
        if progress.reached >= progress.until:
            if now < progress.until + self._schedule.every:
                return
            progress = Progress(progress.until - self._schedule.overlap, now)
        for since, until in slices(*progress):
            swept = await self._sweeper.sweep(kind, since, until)
            await self._bookmarks.record(name, kind, Progress(until, progress.until))
            if swept.stored:
                log.info("sweep_found", provider=name, kind=kind, webhooks=swept.stored)
