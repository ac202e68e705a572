"""The finance work that runs by itself once it is switched on."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from domain.core.events import BrokenInvariantError
from domain.core.refusals import RefusalError
from finance.auto_close import CLOSER, NextClose, describe, next_close
from finance.payouts.exporting import Signatory
from finance.payouts.payout_folder import write_ready_batches
from infra.observability.workers import Worker
from operations.waiting_work import Waiting, Work, record
from service import finance
from service.parts import Service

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
        try:
            # It checks for blockers again, since a case may have opened meanwhile.
            closing = await finance.close(service, Signatory("system", CLOSER), upcoming.period)
            reasons = tuple(each.detail for each in closing.blockers)
        except (RefusalError, BrokenInvariantError) as error:
            # A worker that keeps crashing would make the whole service unready.
            reasons = (f"The close failed: {error}",)
        if reasons:
            return as_waiting(upcoming._replace(waits_for=reasons))
        log.info("day_closed", period=upcoming.period.name)
    return as_waiting(upcoming)


async def write_payout_files(service: Service) -> Waiting | None:
    folder = service.installation.folder / (service.settings.finance.payout_folder or "")
    try:
        problems = await write_ready_batches(finance.payout_service_of(service), folder)
    except (OSError, BrokenInvariantError) as error:
        problems = [str(error)]
    summary = "A payout file cannot be written."
    return Waiting("payout_files", None, service.clock(), summary, problems) if problems else None


async def _keep_doing(
    service: Service,
    work: Work,
    step: Callable[[Service], Awaitable[Waiting | None]],
    seconds: float,
) -> None:
    while True:
        await record(service.database, work, waiting := await step(service))
        await asyncio.sleep(service.settings.reconciliation.sweep_seconds if waiting else seconds)


def back_office_workers(service: Service) -> dict[str, Worker]:
    wanted, pauses = service.settings.finance, service.settings.reconciliation
    keep_doing, workers = partial(_keep_doing, service), dict[str, Worker]()
    if wanted.auto_close:
        workers["auto_close"] = partial(keep_doing, "close", close_due_days, pauses.sweep_seconds)
    if wanted.payout_folder:
        writing = partial(keep_doing, "payout_files", write_payout_files, pauses.watch_seconds)
        workers["payout_files"] = writing
    return workers
