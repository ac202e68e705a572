"""A command is repeated soon after an outage, and ever more slowly to a writer that is busy."""

import asyncio

import pytest

from orchestration.ports import UnansweredError, UnavailableError
from orchestration.retrying import with_retries
from tests.orchestration.virtual_time import on_virtual_time


async def tries_until(error, seconds, *, limit=90):
    """When each try was made, against a writer that fails in this way for so long."""
    now, times = asyncio.get_running_loop().time, []
    began = now()

    async def attempt():
        times.append(now() - began)
        if times[-1] < seconds:
            raise error

    await with_retries(attempt, limit)
    return times


@on_virtual_time
async def test_a_slow_writer_gets_few_copies():
    assert await tries_until(UnansweredError, 30) == pytest.approx([0, 1, 5, 21, 37], abs=0.01)


@on_virtual_time
async def test_a_writer_that_was_away_gets_the_command_as_soon_as_it_is_back():
    assert (await tries_until(UnavailableError, 30))[-1] < 30.3


@on_virtual_time
async def test_the_last_try_is_at_the_limit_and_its_error_is_raised():
    assert (await tries_until(UnansweredError, 9, limit=10))[-1] == pytest.approx(10, abs=0.01)
    with pytest.raises(UnansweredError):
        await tries_until(UnansweredError, 11, limit=10)
