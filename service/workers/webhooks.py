"""Processes a shard's webhooks. Each provider has its own workers, so none delays another."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from prometheus_client import Counter, Histogram

from domain.core.values import DAY, SECOND
from infra.event_store.shard import INBOX_PURGE
from infra.inbox.controls import InboxControls
from infra.inbox.maintenance import PostgresBookmarks, purge
from infra.inbox.store import PostgresInbox
from infra.observability.workers import Worker
from infra.providers.registry import webhook_types
from infra.tasks import run_together
from orchestration.ports import Clock, UnavailableError
from orchestration.webhooks.applying import EventApplier
from orchestration.webhooks.inbox import COMPARISON, InboundWebhook, ProcessingResult
from orchestration.webhooks.other_shards import OtherShards
from orchestration.webhooks.processing import WebhookProcessor
from orchestration.webhooks.sweeps import ScheduledSweep, Sweeper
from orchestration.webhooks.worker import InboxWorker
from service.inbox import inbox_of, references_in
from service.parts import Service
from service.workers.fetching import report_taker

# Where there is a lookup, events seldom say anything new, so large batches matter more than speed.
_GATHER_SECONDS_WITH_A_LOOKUP = 0.1
_GATHER_SECONDS = 0.005

_PROCESSED = Counter("counterfoil_webhooks_processed", "Events concluded", ["provider", "type"])
_SECONDS = Histogram(
    "counterfoil_webhook_processing_seconds",
    "From storing an event to concluding it",
    ["provider", "result"],
    buckets=(0.25, 1, 5, 15, 60, 300, 3600),
)


def event_applier(service: Service, name: str) -> EventApplier:
    return EventApplier(name, service.bus, references_in(service.shards), service.sealer)


def sweeper_for(service: Service, name: str) -> Sweeper:
    store, applier = service.intake.store, event_applier(service, name)
    return Sweeper(name, service.providers[name], store, applier, service.traffic, service.clock)


def other_shards_of(service: Service, name: str) -> OtherShards:
    async def make_due(shard: Service, subjects: Collection[str]) -> None:
        await shard.guard.call(inbox_of(shard).record_results, name, (), subjects, shard.clock())

    return OtherShards([partial(make_due, x) for x in service.shards if x is not service])


def shard_workers(service: Service) -> dict[str, Worker]:
    inbox, settings, clock = inbox_of(service), service.settings.webhooks, service.clock
    inbox_workers: dict[str, InboxWorker] = {}
    knows_pauses = asyncio.Event()
    work: dict[str, Worker] = {
        "webhook_arrivals": partial(_wake_on_arrival, inbox, inbox_workers),
        "webhook_vacuum": partial(_keep_vacuuming, inbox),
        INBOX_PURGE: partial(_keep_purging, service),
    }
    if len(service.shards) > 1:
        work["webhook_spool"] = partial(keep_handing_over, service)
    if service.number:
        work["webhook_pauses"] = partial(_follow_pauses, service, knows_pauses)
    else:
        knows_pauses.set()
    for name, provider in service.providers.items():
        applier, others = event_applier(service, name), other_shards_of(service, name)
        rules, reports = settings.retry_rules(), report_taker(service.shards[0], name)
        processor = WebhookProcessor(
            name, provider, applier, service.traffic, rules, clock, reports, others.note
        )
        gather = _GATHER_SECONDS_WITH_A_LOOKUP if provider.has_lookup else _GATHER_SECONDS
        count = _counter(name, service.settings.providers[name].protocol, clock)
        inbox_workers[name] = InboxWorker(
            name, inbox, processor, clock, gather_seconds=gather, on_concluded=count
        )
        work[f"webhooks:{name}"] = partial(_process, inbox_workers[name], others, knows_pauses)
        # A provider lists the events of all shards together.
        for schedule in settings.schedules() if provider.has_lookup and not service.number else ():
            bookmarks = PostgresBookmarks(service.database)
            sweep = ScheduledSweep(sweeper_for(service, name), schedule, bookmarks, clock)
            work[f"{schedule.kind}:{name}"] = sweep.run
    return work


async def keep_handing_over(service: Service) -> None:
    while True:
        stayed = 0
        with suppress(UnavailableError):
            stayed = await service.intake.empty_spool(service.number)
        await asyncio.sleep(min(1 + stayed / 200, 30))


async def _process(worker: InboxWorker, others: OtherShards, knows_pauses: asyncio.Event) -> None:
    await knows_pauses.wait()
    await run_together(worker.run(), others.run())


async def _follow_pauses(service: Service, has_tried: asyncio.Event) -> None:
    controls = InboxControls([each.database for each in service.shards], service.clock)
    while True:
        with suppress(UnavailableError):
            await service.shards[0].guard.call(controls.copy_pauses, service.number)
        has_tried.set()
        await asyncio.sleep(10)


async def _keep_purging(service: Service) -> None:
    settings = service.settings.webhooks
    payloads, ids = settings.keep_payloads_days * DAY, settings.keep_ids_days * DAY
    while True:
        now = service.clock()
        await purge(service.database, payloads_before=now - payloads, ids_before=now - ids)
        await asyncio.sleep(60)


async def _keep_vacuuming(inbox: PostgresInbox) -> None:
    loop = asyncio.get_running_loop()
    while True:
        began = loop.time()
        await inbox.vacuum()
        # Behind a large backlog it takes longer, and so it rests for longer.
        await asyncio.sleep(1 + 20 * (loop.time() - began))


async def _wake_on_arrival(inbox: PostgresInbox, inbox_workers: dict[str, InboxWorker]) -> None:
    async for provider in inbox.arrivals():
        if provider in inbox_workers:
            inbox_workers[provider].wake()


def _counter(name: str, protocol: str, clock: Clock) -> Callable[..., None]:
    types = (*webhook_types(protocol), COMPARISON, "other")
    count = {kind: _PROCESSED.labels(name, kind).inc for kind in types}
    time = {state: _SECONDS.labels(name, state).observe for state in ("done", "ignored", "dead")}

    def concluded(webhook: InboundWebhook, result: ProcessingResult) -> None:
        count.get(webhook.raw_event.type, count["other"])()
        time[result.state](max(clock() - webhook.received_at, 0) / SECOND)

    return concluded
