"""The finance work that runs by itself once it is switched on."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from finance.auto_close import CLOSER, NextClose, describe, next_close
from finance.payouts.service import Signatory
from infra.observability.workers import Worker
from operations.waiting_work import Waiting, Work, record
from service import finance
from service.wiring import Service

log = structlog.get_logger()


async def upcoming_close(service: Service) -> NextClose:
    async with finance.snapshot_of(service) as snapshot:
        return await next_close(snapshot)


def as_waiting(upcoming: NextClose) -> Waiting | None:
    if not upcoming.waits_for:
        return None
    return Waiting("close", None, upcoming.due_at, describe(upcoming), list(upcoming.waits_for))


async def close_due_days(service: Service) -> Waiting | None:
    """Close each day that is ready, in order. Returns what the next one waits for, if it is due."""
    while (upcoming := await upcoming_close(service)).waits_for == ():
        # The close checks again, since a case may have opened meanwhile.
        closing = await finance.close(service, Signatory("system", CLOSER), upcoming.period)
        if not closing.closed:
            return as_waiting(
                upcoming._replace(waits_for=tuple(x.detail for x in closing.blockers))
            )
        log.info("day_closed", period=upcoming.period.name)
    return as_waiting(upcoming)


async def _keep_doing(
    service: Service,
    work: Work,
    step: Callable[[Service], Awaitable[Waiting | None]],
    seconds: float,
) -> None:
    while True:
        await record(service.database, work, await step(service))
        await asyncio.sleep(seconds)


def back_office_workers(service: Service) -> dict[str, Worker]:
    settings, workers = service.settings, dict[str, Worker]()
    if settings.finance.auto_close:
        pause = settings.reconciliation.sweep_seconds
        workers["auto_close"] = partial(_keep_doing, service, "close", close_due_days, pause)
    return workers
