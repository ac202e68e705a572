"""Repeats a command whose outcome is unknown, without overloading a writer that is only slow."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from orchestration.ports import UnansweredError, UnavailableError

Result = TypeVar("Result")

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 16.0
_GROWTH = 4


async def with_retries(attempt: Callable[[], Awaitable[Result]], seconds: float) -> Result:
    """Raises the last `UnavailableError` once `seconds` have passed.

    A try that timed out is probably still in the writer's queue, and another would only lengthen
    it, so the pause grows. Any other failure leaves nothing queued, and is retried soon.
    """
    loop = asyncio.get_running_loop()
    give_up_at, pause = loop.time() + seconds, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return await attempt()
        except UnavailableError as error:
            if loop.time() >= give_up_at:
                raise
            longer = min(_GROWTH * pause, _LONGEST_PAUSE_SECONDS)
            pause = longer if isinstance(error, UnansweredError) else _FIRST_PAUSE_SECONDS
        await asyncio.sleep(min(pause, give_up_at - loop.time()))
