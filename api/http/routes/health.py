"""Whether the process is alive, whether it can serve, and its metrics."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from pydantic import BaseModel

from api.http.guard import guarded_router, service_of
from api.http.problems import documented
from api.service import Service
from domain.values import SECOND
from orchestration.books import UnavailableError
from projections.payment_queries import Unfinished, unfinished_attempts

_READY_WITHIN_SECONDS = 3

public = APIRouter(tags=["Health"])
private = guarded_router("Health", "admin")
routers = [public, private]


class Health(BaseModel):
    status: str = "ok"


class Readiness(Health):
    shards_down: list[int] | None = None


@public.get("/healthz")
async def alive() -> Health:
    """The process is running. It says nothing of the database."""
    return Health()


@public.get("/readyz", responses=documented(503), response_model_exclude_none=True)
async def ready(request: Request) -> Readiness:
    """Each shard's writer can be reached, its workers are running, and its read models are current.

    Once that has been so, losing some of the shards only makes it `degraded`: to take every
    process out of service would stop the other shards' merchants too.
    """
    state, shards = request.app.state, service_of(request).shards
    troubles = await asyncio.gather(*map(_trouble, shards))
    down = [number for number, trouble in enumerate(troubles) if trouble]
    if not down:
        state.was_ready = True
        return Readiness()
    if len(down) == len(shards) or not hasattr(state, "was_ready"):
        raise UnavailableError(troubles[down[0]])
    return Readiness(status="degraded", shards_down=down)


async def _trouble(service: Service) -> str | None:
    if not service.shard.is_reachable:
        return "No writer can be reached."
    if failing := service.shard.failing_duties:
        return f"Workers keep failing ({', '.join(sorted(failing))})."
    try:
        # Not cancelled when time is up, since cancelling a query waits for a frozen server too.
        reading = asyncio.ensure_future(service.reads.catch_up())
        reading.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait_for(asyncio.shield(reading), _READY_WITHIN_SECONDS)
    except UnavailableError as error:
        return str(error)
    except TimeoutError:
        return "The database or the read models are too slow."
    return None


class _Reading(NamedTuple):
    lag: int
    unfinished: list[Unfinished]


async def _read(service: Service) -> _Reading | None:
    try:
        committed, projected = await service.reads.positions()
        async with service.database.pooled() as connection:
            return _Reading(committed - projected, await unfinished_attempts(connection))
    except UnavailableError:
        return None


class _Gauges:
    def __init__(self, service: Service, readings: list[_Reading | None]) -> None:
        self._service = service
        self._readings = readings

    def collect(self) -> Iterator[Metric]:
        service, now = self._service, self._service.clock()
        shards = [each.shard for each in service.shards]
        readings = list(filter(None, self._readings))
        held, backlog = sum(s.is_holder for s in shards), sum(s.backlog for s in shards)
        lag = sum(reading.lag for reading in readings)
        yield _gauge("lease_held", "Of how many shards this process is the writer", held)
        yield _gauge("writer_backlog", "Commands waiting for this process's writers", backlog)
        yield _gauge("projection_lag_events", "Events not yet in the read models", lag)

        up = _gauge("shard_up", "Whether the sums count this shard", labels=["shard"])
        own = _gauge("shard_lease_held", "Whether this process is its writer", labels=["shard"])
        for number, shard in enumerate(shards):
            up.add_metric([str(number)], self._readings[number] is not None)
            own.add_metric([str(number)], shard.is_holder)
        yield from (up, own)

        unfinished: dict[tuple[str, str], list[Unfinished]] = defaultdict(list)
        for row in chain.from_iterable(reading.unfinished for reading in readings):
            unfinished[row.provider, row.status].append(row)
        labels = ["provider", "status"]
        count = _gauge("unfinished_attempts", "Attempts with no result yet", labels=labels)
        age = _gauge("unfinished_attempt_age_seconds", "Age of the oldest", labels=labels)
        for kind, rows in unfinished.items():
            count.add_metric(kind, sum(row.attempts for row in rows))
            age.add_metric(kind, (now - min(row.oldest_at for row in rows)) / SECOND)
        alerts = _gauge("provider_alert", "A provider needs a look", labels=["provider", "kind"])
        for alert in service.traffic.alerts(now, service.policy.slow_p95):
            alerts.add_metric(alert, 1)
        yield from (count, age, alerts)


def _gauge(
    name: str, meaning: str, value: float | None = None, labels: list[str] | None = None
) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"counterfoil_{name}", meaning, value=value, labels=labels)


@private.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    service = service_of(request)
    gauges = _Gauges(service, await asyncio.gather(*map(_read, service.shards)))
    text = generate_latest(REGISTRY) + generate_latest(gauges)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
