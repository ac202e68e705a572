"""Each shard rescores its own payments, and erases its own shoppers' details."""

import asyncio
from functools import partial

from prometheus_client import Gauge

from api.service import Service
from domain.values import SECOND
from infra.fraud.store import PostgresChecks, ProjectedQueue, erase_old, erase_unneeded
from infra.settings.base import duration
from infra.shard import Duty
from orchestration.fraud.rescoring import Rescorer
from projections import risk

_UPKEEP_SECONDS = 30

_BACKLOG = Gauge("counterfoil_fraud_backlog", "Payments that await a rescore", ["shard"])
_AGE = Gauge("counterfoil_fraud_backlog_age_seconds", "Of the oldest of them", ["shard"])


def shard_duties(service: Service) -> dict[str, Duty]:
    # Also without a vendor, for there may have been one.
    duties: dict[str, Duty] = {"fraud_upkeep": partial(_keep_up, service)}
    if service.fraud:
        screener, keys = service.fraud
        checks = PostgresChecks(service.database, keys, service.policy.risk.rules)
        queue = ProjectedQueue(service.reads, keys)
        duties["rescoring"] = Rescorer(
            service.books, queue, checks, screener.gate, service.clock
        ).run
    return duties


async def _keep_up(service: Service) -> None:
    keep_details_for = duration(service.settings.fraud.keep_details_seconds)
    while True:
        now = service.clock()
        await erase_old(service.database, now, keep_details_for)
        await erase_unneeded(service.reads, now)
        async with service.database.pooled() as connection:
            count, since = await risk.backlog(connection)
        _BACKLOG.labels(service.number).set(count)
        _AGE.labels(service.number).set((now - (since or now)) / SECOND)
        await asyncio.sleep(_UPKEEP_SECONDS)
