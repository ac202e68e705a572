"""Processes inbound webhooks. Each provider has its own workers, so none delays another."""

from collections.abc import Callable
from functools import partial

from prometheus_client import Counter, Histogram

from domain.core.values import SECOND
from infra.inbox.maintenance import PostgresBookmarks
from infra.inbox.store import PostgresInbox, ProjectedReferences
from infra.observability.workers import Worker
from infra.providers.registry import webhook_types
from orchestration.ports import Clock
from orchestration.webhooks.applying import EventApplier
from orchestration.webhooks.inbox import COMPARISON, InboundWebhook, ProcessingResult
from orchestration.webhooks.processing import WebhookProcessor
from orchestration.webhooks.sweeps import ScheduledSweep, Sweeper
from orchestration.webhooks.worker import InboxWorker
from service.wiring import Service
from service.workers import upkeep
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
    references = ProjectedReferences([each.reads for each in service.shards])
    return EventApplier(name, service.bus, references, service.sealer)


def sweeper_for(service: Service, name: str) -> Sweeper:
    inbox, applier = PostgresInbox(service.database), event_applier(service, name)
    return Sweeper(name, service.providers[name], inbox, applier, service.traffic, service.clock)


def first_shard_workers(service: Service) -> dict[str, Worker]:
    inbox, bookmarks = PostgresInbox(service.database), PostgresBookmarks(service.database)
    settings, clock = service.settings.webhooks, service.clock
    inbox_workers: dict[str, InboxWorker] = {}
    work: dict[str, Worker] = {
        "webhook_arrivals": partial(_wake_on_arrival, inbox, inbox_workers),
        "webhook_purge": partial(upkeep.purge_inbox, service.database, settings, clock),
    }
    for name, provider in service.providers.items():
        applier = event_applier(service, name)
        rules, reports = settings.retry_rules(), report_taker(service, name)
        processor = WebhookProcessor(
            name, provider, applier, service.traffic, rules, clock, reports
        )
        gather = _GATHER_SECONDS_WITH_A_LOOKUP if provider.has_lookup else _GATHER_SECONDS
        count = _counter(name, service.settings.providers[name].protocol, clock)
        inbox_workers[name] = InboxWorker(
            name, inbox, processor, clock, gather_seconds=gather, on_concluded=count
        )
        work[f"webhooks:{name}"] = inbox_workers[name].run
        for schedule in settings.schedules() if provider.has_lookup else ():
            sweep = ScheduledSweep(sweeper_for(service, name), schedule, bookmarks, clock)
            work[f"{schedule.kind}:{name}"] = sweep.run
    return work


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
