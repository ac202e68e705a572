"""How many processes `serve` runs, and how they start and stop as one.

The parent decides when to serve: it migrates, waits out a hold and follows the region's role. Each
time that it opens the service is a numbered run, and the children serve for as long as that lasts.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog

from infra.cores import usable_cores
from infra.postgres.room import room_for_pools
from infra.processes import MAX_PROCESSES, PROCESSES, SharedNumbers
from infra.settings import Settings
from infra.settings.base import SettingsError
from infra.settings.installation import Installation

log = structlog.get_logger()

_SOON_SECONDS = 0.01
_POLL_SECONDS = 0.1
_SMALLEST_POOL = 2
_SMALLEST_DEFAULT_POOL = 4

# Only the parent writes these.
_CONTROL = SharedNumbers(5)
_RUN, _IS_OVER, _IS_LEAVING, _COUNT, _POOL = range(5)
_TAKING_REQUESTS = SharedNumbers(MAX_PROCESSES)
"""For each process, the run in which it has requests, or may get some."""


def default_count(settings: Settings) -> int:
    """A shard has one writer, and the HTTP side of its payments is less work than that."""
    return min(usable_cores(), 2 * settings.database.shard_count, MAX_PROCESSES)


class Run:
    """One period of serving. It is made by `begin_run` in the parent, and `next_run` in a child."""

    def __init__(self, number: float) -> None:
        self.number = number
        self._is_over = False

    @property
    def is_over(self) -> bool:
        if self._is_over or PROCESSES.is_parent:
            return self._is_over
        return bool(_CONTROL.cells[_IS_OVER] or _CONTROL.cells[_RUN] != self.number)

    def end(self) -> None:
        self._is_over = True
        if PROCESSES.is_parent:
            _CONTROL.cells[_IS_OVER] = 1

    def take_requests(self) -> None:
        _TAKING_REQUESTS.cells[PROCESSES.number] = self.number

    async def until_all_take_requests(self) -> None:
        taking = _TAKING_REQUESTS.cells[: PROCESSES.count]
        await _until(lambda: all(run == self.number for run in taking), _SOON_SECONDS)

    async def until_over(self) -> None:
        """In the parent, this raises `ChildEndedError` if a child ends."""
        if PROCESSES.count == 1:
            await asyncio.Event().wait()
        await _until(lambda: self.is_over, _POLL_SECONDS)

    async def finish_requests(self, seconds: float) -> None:
        """Wait for the other processes too, because their requests may need this one's writers."""
        taking = _TAKING_REQUESTS.cells[: PROCESSES.count]
        taking[PROCESSES.number] = 0
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.number in taking:
                    for number in PROCESSES.ended_children():
                        taking[number] = 0
                    await asyncio.sleep(_SOON_SECONDS)


async def fit_to_the_database(installation: Installation, *, was_chosen: bool) -> None:
    """Shrink the pools, and then a default number of processes, to what the servers allow."""
    wanted, pool = PROCESSES.count, installation.settings.database.pool_size
    room = await room_for_pools(installation) if wanted > 1 else None
    if room is None:
        return
    smallest = _SMALLEST_POOL if was_chosen else min(pool, _SMALLEST_DEFAULT_POOL)
    count = max(1, min(wanted, room // smallest))
    if count < wanted:
        why = f"PostgreSQL's max_connections leaves room for {count} of {wanted} processes."
        if was_chosen:
            raise SettingsError(f"{why} Raise it, or run fewer.")
        log.warning("fewer_processes_than_cores", why=why)
    PROCESSES.count = count
    if count > 1:
        PROCESSES.max_pool_size = room // count


def begin_run() -> Run:
    control = _CONTROL.cells
    control[_COUNT], control[_POOL] = PROCESSES.count, PROCESSES.max_pool_size
    control[_RUN] += 1
    control[_IS_OVER] = 0
    return Run(control[_RUN])


async def next_run(last: Run | None) -> Run | None:
    """Wait for the parent to serve. Returns None if this process should end instead."""
    control, served = _CONTROL.cells, last.number if last else 0

    def has_orders() -> bool:
        return is_leaving() or (not control[_IS_OVER] and control[_RUN] > served)

    await _until(has_orders, _POLL_SECONDS / 4)
    if is_leaving() or PROCESSES.number >= control[_COUNT]:
        return None
    PROCESSES.count, PROCESSES.max_pool_size = int(control[_COUNT]), int(control[_POOL])
    return Run(control[_RUN])


def leave() -> None:
    """Tell the children to finish and end."""
    _CONTROL.cells[_IS_LEAVING] = _CONTROL.cells[_IS_OVER] = 1


def is_leaving() -> bool:
    return bool(_CONTROL.cells[_IS_LEAVING])


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    while not condition():
        PROCESSES.check_children()
        await asyncio.sleep(seconds)
