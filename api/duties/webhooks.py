"""For each provider a processor and its sweeps, so that none waits for another; and upkeep."""

import asyncio
from functools import partial

from prometheus_client import Gauge

from api.service import Service
from domain.values import DAY, SECOND
from infra.inbox.store import PostgresInbox, ProjectedReferences
from infra.inbox.upkeep import PostgresBookmarks, purge, unfinished
from infra.shard import Duty
from orchestration.webhooks.examiner import Examiner
from orchestration.webhooks.hearing import Hearing
from orchestration.webhooks.processor import Processor
from orchestration.webhooks.sweeps import ScheduledSweep, Sweeper

# Where there is a lookup, events seldom say anything new, so large batches matter more than speed.
_GATHER_SECONDS_WITH_A_LOOKUP = 0.1
_GATHER_SECONDS = 0.005
_PURGE_EVERY_SECONDS = 60
_MEASURE_EVERY_SECONDS = 10

_LABELS = ["provider", "state"]
_LETTERS = Gauge("counterfoil_webhooks_unfinished", "Webhooks waiting, paused or dead", _LABELS)
_AGE = Gauge("counterfoil_webhooks_unfinished_age_seconds", "Age of the oldest", _LABELS)


def hearing_for(service: Service, name: str) -> Hearing:
    references = ProjectedReferences([each.reads for each in service.shards])
    return Hearing(name, service.books, references, service.sealer)


def sweeper_for(service: Service, name: str) -> Sweeper:
    inbox, hearing = PostgresInbox(service.database), hearing_for(service, name)
    return Sweeper(name, service.providers[name], inbox, hearing, service.traffic, service.clock)


def duties(service: Service) -> dict[str, Duty]:
    inbox, bookmarks = PostgresInbox(service.database), PostgresBookmarks(service.database)
    settings, clock = service.settings.webhooks, service.clock
    processors: dict[str, Processor] = {}
    work: dict[str, Duty] = {
        "webhook_arrivals": partial(_wake_on_arrival, inbox, processors),
        "webhook_purge": partial(_purge, service),
        "webhook_metrics": partial(_measure, service),
    }
    for name, provider in service.providers.items():
        hearing = hearing_for(service, name)
        examiner = Examiner(name, provider, hearing, service.traffic, settings.retry_rules(), clock)
        gather = _GATHER_SECONDS_WITH_A_LOOKUP if provider.has_lookup else _GATHER_SECONDS
        processors[name] = Processor(name, inbox, examiner, clock, gather_seconds=gather)
        work[f"webhooks:{name}"] = processors[name].run
        for schedule in settings.schedules() if provider.has_lookup else ():
            sweep = ScheduledSweep(sweeper_for(service, name), schedule, bookmarks, clock)
            work[f"{schedule.kind}:{name}"] = sweep.run
    return work


async def _wake_on_arrival(inbox: PostgresInbox, processors: dict[str, Processor]) -> None:
    async for provider in inbox.arrivals():
        if provider in processors:
            processors[provider].wake()


async def _purge(service: Service) -> None:
    settings = service.settings.webhooks
    while True:
        now = service.clock()
        await purge(
            service.database,
            payloads_before=now - settings.keep_payloads_days * DAY,
            ids_before=now - settings.keep_ids_days * DAY,
        )
        await asyncio.sleep(_PURGE_EVERY_SECONDS)


async def _measure(service: Service) -> None:
    try:
        while True:
            rows = await unfinished(service.database)
            _forget_measures()
            for provider, state, letters, oldest_at in rows:
                _LETTERS.labels(provider, state).set(letters)
                _AGE.labels(provider, state).set((service.clock() - oldest_at) / SECOND)
            await asyncio.sleep(_MEASURE_EVERY_SECONDS)
    finally:
        _forget_measures()


def _forget_measures() -> None:
    _LETTERS.clear()
    _AGE.clear()
