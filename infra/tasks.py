"""Cancels asyncio tasks reliably."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any

_AGAIN_SECONDS = 1.0


def ends_this_task(error: BaseException) -> bool:
    """Whether this task is being cancelled, rather than something that it was awaiting."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0


async def end_tasks(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel the tasks repeatedly until they end.

    One cancellation is not enough: a cancelled query may surface as an outage, which loops retry.
    If the caller is cancelled meanwhile, that is raised only afterwards, so no task is left behind.
    """
    loop, pending = asyncio.get_running_loop(), set(tasks)
    again_at, cancellation = loop.time(), None
    while pending:
        if loop.time() >= again_at:
            again_at = loop.time() + _AGAIN_SECONDS
            for task in pending:
                task.cancel()
        try:
            done, pending = await asyncio.wait(pending, timeout=again_at - loop.time())
        except asyncio.CancelledError as error:
            cancellation = error
            continue
        again_at = loop.time()
        for task in done:
            if not task.cancelled():
                task.exception()
    if cancellation:
        raise cancellation


async def run_together(*work: Coroutine[Any, Any, None]) -> None:
    """Run until one coroutine ends, then cancel the rest and raise its error, if any."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await end_tasks(tasks)
    done.pop().result()
