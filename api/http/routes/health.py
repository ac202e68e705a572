"""Whether the process is alive, whether it can serve, and its metrics."""

from collections.abc import Iterator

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

public = APIRouter(tags=["Health"])
private = guarded_router("Health", "admin")
routers = [public, private]


class Health(BaseModel):
    status: str = "ok"


@public.get("/healthz")
async def alive() -> Health:
    """The process is running. It says nothing of the database."""
    return Health()


@public.get("/readyz", responses=documented(503))
async def ready(request: Request) -> Health:
    """A writer can be reached, the workers are running, and the read models are current."""
    service = service_of(request)
    if not service.shard.is_reachable:
        raise UnavailableError("No writer can be reached.")
    if failing := service.shard.failing_duties:
        raise UnavailableError(f"Workers keep failing ({', '.join(sorted(failing))}).")
    await service.reads.catch_up()
    return Health()


class _Gauges:
    def __init__(self, service: Service, lag: int, unfinished: list[Unfinished]) -> None:
        self._service = service
        self._lag = lag
        self._unfinished = unfinished

    def collect(self) -> Iterator[Metric]:
        service, now = self._service, self._service.clock()
        yield _gauge("lease_held", "Whether this process is the writer", service.shard.is_holder)
        yield _gauge("writer_backlog", "Commands waiting for the writer", service.shard.backlog)
        yield _gauge("projection_lag_events", "Events not yet in the read models", self._lag)

        labels = ["provider", "status"]
        count = _gauge("unfinished_attempts", "Attempts with no result yet", labels=labels)
        age = _gauge("unfinished_attempt_age_seconds", "Age of the oldest", labels=labels)
        for provider, status, attempts, oldest_at in self._unfinished:
            count.add_metric([provider, status], attempts)
            age.add_metric([provider, status], (now - oldest_at) / SECOND)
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
    committed, projected = await service.reads.positions()
    async with service.database.pooled() as connection:
        gauges = _Gauges(service, committed - projected, await unfinished_attempts(connection))
    text = generate_latest(REGISTRY) + generate_latest(gauges)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
