"""What each process of a `serve` tells the others, so that any of them can answer for all."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from prometheus_client import REGISTRY
from prometheus_client.core import Metric

from infra.observability.workers import PROCESS_WORKERS
from infra.processes import PROCESSES
from orchestration.ports import UnavailableError
from orchestration.traffic import Alert
from service.parts import Service

_ANSWER_SECONDS = 3.0
_ASK_AGAIN_SECONDS = 0.05
_STATE, _METRICS, _LEASE = "state", "metrics", "lease"


class ShardState(NamedTuple):
    is_holder: bool
    is_reachable: bool
    backlog: int
    failing: set[str]
    """The workers that have just crashed."""


class ServeState(NamedTuple):
    """What one process, or all of them together, know only in memory."""

    shards: list[ShardState]
    failing: set[str]
    alerts: set[Alert]
    is_complete: bool = True
    """False if a process did not answer."""


def _own_state(service: Service) -> ServeState:
    shards = (each.shard for each in service.shards)
    return ServeState(
        [ShardState(x.is_holder, x.is_reachable, x.backlog, x.workers.failing) for x in shards],
        PROCESS_WORKERS.failing,
        set(service.traffic.alerts(service.clock(), service.policy.slow_p95)),
    )


def _has_stepped_down(service: Service) -> bool:
    region = service.region
    return region is not None and region.role != "home" and not region.holds_lease


@asynccontextmanager
async def answering_siblings(current: Callable[[], Service]) -> AsyncIterator[None]:
    with (
        PROCESSES.answering(_STATE, lambda: _own_state(current())),
        PROCESSES.answering(_LEASE, lambda: _has_stepped_down(current())),
        PROCESSES.answering(_METRICS, lambda: list(REGISTRY.collect())),
    ):
        yield


async def state_of_all(service: Service) -> ServeState:
    others = await PROCESSES.ask_others(_STATE, _ANSWER_SECONDS)
    states: list[ServeState] = [_own_state(service), *filter(None, others)]
    shards = [
        _together([state.shards[number] for state in states if number < len(state.shards)])
        for number in range(len(service.shards))
    ]
    failing = {name for state in states for name in state.failing}
    alerts = {alert for state in states for alert in state.alerts}
    return ServeState(shards, failing, alerts, is_complete=all(others))


def _together(states: list[ShardState]) -> ShardState:
    return ShardState(
        any(state.is_holder for state in states),
        all(state.is_reachable for state in states),
        sum(state.backlog for state in states),
        {name for state in states for name in state.failing},
    )


async def until_others_lose_the_lease(lease_seconds: float) -> None:
    """A process that has not learnt of a step-down calls providers until its lease ends."""
    with suppress(TimeoutError):
        async with asyncio.timeout(lease_seconds):
            while not all(await PROCESSES.ask_others(_LEASE, _ANSWER_SECONDS)):  # noqa: ASYNC110
                await asyncio.sleep(_ASK_AGAIN_SECONDS)


async def metrics_of_all() -> list[Metric]:
    others = await PROCESSES.ask_others(_METRICS, _ANSWER_SECONDS)
    if not all(others):
        # Prometheus would take the lower sums for a restart, and the next ones for a burst.
        raise UnavailableError("One of the service's processes does not answer.")
    return [*REGISTRY.collect(), *(metric for metrics in others for metric in metrics)]
