"""Streams that are loaded ahead of their commands are never older than what was written."""

from unittest import mock

import pytest

from domain.ledger.journal import balance_id
from domain.routing.platform import OpenPlatform
from tests.infra.event_store.commands import Credit
from tests.memory import SHOP

BALANCE = balance_id(SHOP)


async def second_writer(rig, **limits):
    """One that has nothing cached, of a balance of 1."""
    first = await rig.take("first", seconds=0)
    await (await rig.writer_with_a_merchant(first)).submit(Credit(source="first"))
    lease = await rig.take("second")
    return lease, rig.start(lease, **limits)


async def test_a_prefetched_stream_is_not_loaded_again(rig):
    lease, writer = await second_writer(rig)
    await writer.prefetch([BALANCE, "pay_absent"])
    with mock.patch.object(lease, "load", side_effect=AssertionError):
        assert await writer.submit(Credit(source="second")) == 2


@pytest.mark.parametrize("cache", [1_000, 0], ids=["cached", "evicted"])
async def test_a_slow_prefetch_does_not_hide_what_was_written_meanwhile(rig, cache):
    lease, writer = await second_writer(rig, cache=cache)
    prefetch = lease.prefetch

    async def slowly(streams):
        loaded = await prefetch(streams)
        assert loaded.events
        await writer.submit(Credit(source="meanwhile"))
        for _ in range(3):
            await writer.submit(OpenPlatform())
        return loaded

    with mock.patch.object(lease, "prefetch", slowly):
        await writer.prefetch([BALANCE])
    assert await writer.submit(Credit(source="last")) == 3


@pytest.mark.parametrize("change", ["term = term + 1", "position = position - 1"])
async def test_nothing_is_prefetched_from_a_database_that_the_writer_does_not_know(rig, change):
    lease, _ = await second_writer(rig)
    await rig.sql(f"UPDATE shard SET {change}")
    assert await lease.prefetch([BALANCE]) == ([], [])
