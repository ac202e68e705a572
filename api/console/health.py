"""Provider health and replication lag, for the console's pages."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import psycopg

from domain.core.values import SECOND, Duration
from domain.routing.platform import ProviderMode
from domain.routing.provider_health import ReadProviderHealth
from domain.routing.traffic import FailedCalls, Health, Misconfiguration
from operations.health import Backlog, HealthSnapshot, total
from orchestration.ports import UnavailableError
from projections import console_queries
from service.operations import read_health
from service.parts import Service

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 2.0
_WORST_FIRST = ("open", "half_open", "closed")


class ProviderState(NamedTuple):
    """One provider's mode, health and backlog, combined over all shards."""

    name: str
    mode: ProviderMode
    health: Health | None
    """None if no writer responded."""
    alerts: tuple[str, ...]
    unknown: Backlog
    queued: Backlog
    misconfigurations: tuple[Misconfiguration, ...]
    failures: frozenset[FailedCalls]
    """A set, because a process that writes several shards reports its figures for each."""


async def or_timeout(call: Awaitable[Result]) -> Result | None:
    """Return None after a time-out, because these pages are needed most during an outage."""
    task = asyncio.ensure_future(call)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        return await asyncio.wait_for(asyncio.shield(task), _TIMEOUT_SECONDS)
    except (UnavailableError, TimeoutError):
        return None


async def fresh_health(service: Service) -> HealthSnapshot:
    """Wait briefly for the read models first, so that the figures include the last action."""
    await asyncio.gather(*(or_timeout(shard.reads.catch_up()) for shard in service.shards))
    return await read_health(service)


async def provider_states(service: Service, found: HealthSnapshot) -> list[ProviderState]:
    """Ask each shard's writer, because what it has seen of calls is only in its memory."""
    shards = service.shards if service.region is None or service.region.role == "home" else []
    results = await asyncio.gather(
        *(or_timeout(each.shard.submit(ReadProviderHealth())) for each in shards)
    )
    states = []
    for own in found.providers:
        seen = [result[own.name] for result in results if result and own.name in result]
        state = ProviderState(
            own.name,
            own.mode,
            min(seen, key=lambda each: (_WORST_FIRST.index(each.breaker), -each.p95), default=None),
            tuple(alert for alert in own.alerts if alert != "breaker_open"),
            total(found.attempts(status, own.name) for status in ("unknown", "pending")),
            found.attempts("queued", own.name),
            tuple(fault for health in seen for fault in health.misconfigurations),
            frozenset(failed for health in seen for failed in health.failures),
        )
        states.append(state)
    return states


async def replication_lag(service: Service, found: HealthSnapshot) -> Duration | None:
    """Return None if there is no standby, or it does not respond."""
    if service.region is None or service.region.role != "home":
        seconds = found.replication_lag_seconds
        return None if seconds is None else int(seconds * SECOND)
    other = await or_timeout(service.region.peer.state())
    if other is None or not all(each.role == "standby" for each in other.shards):
        return None
    times = [each.current_at or 0 for each in other.shards]
    return max(found.now - min(times), 0) if all(times) else None


async def every_provider_is_off(service: Service) -> bool:
    """Whether operators have left no provider that takes new payments. False if not known."""

    async def read() -> set[str]:
        with suppress(psycopg.errors.UndefinedTable):
            async with service.database.pooled() as connection:
                modes = await console_queries.provider_modes(connection)
                return {row["provider"] for row in modes if row["mode"] in ("off", "retired")}
        return set()

    off = await or_timeout(read())
    return bool(off and service.providers and off.issuperset(service.providers))
