"""When a process that is not the writer takes its region to hold the lease."""

import asyncio
from types import SimpleNamespace

import pytest

from api.http.region_calls import RegionCalls
from infra.processes import PROCESSES
from infra.regions.region_state import RegionState
from infra.regions.shard_state import Lease
from service import siblings
from tests.devtools.simulation.stores import Simulated

LEASE_SECONDS = 5


@pytest.fixture
def stores(monkeypatch):
    stores = Simulated()
    for module in ("region_state", "shard_state"):
        monkeypatch.setattr(f"infra.regions.{module}.elapsed", lambda: stores.scene.scheduler.now)
    return stores


def new_process(database):
    settings = SimpleNamespace(lease_seconds=LEASE_SECONDS)
    parts = {"database": database, "settings": settings, "lease": Lease()}
    return RegionState([SimpleNamespace(number=0, name="home", peer=None, **parts)])


def renew(database):
    database.log.region_until = database.log.clock() + LEASE_SECONDS


async def holds(process):
    await process.look_for_lease()
    return process.holds_lease


async def process_with_the_lease(stores):
    await stores.become("home")
    database = stores.database
    database.log.region_until = database.log.clock()
    process = new_process(database)
    await process.refresh()
    renew(database)
    assert await holds(process)
    return process


def test_a_database_clock_that_is_set_back_does_not_revive_a_lapsed_lease(stores):
    async def story():
        running = await process_with_the_lease(stores)
        await asyncio.sleep(LEASE_SECONDS + 1)
        stores.database.clock_error -= 4
        assert (await holds(running), await holds(new_process(stores.database))) == (False, False)

    stores.run(story())


def test_a_process_that_starts_between_two_renewals_waits_for_the_second(stores):
    async def story():
        await process_with_the_lease(stores)
        asyncio.get_running_loop().call_later(0.3, renew, stores.database)
        assert await holds(new_process(stores.database))

    stores.run(story())


@pytest.mark.parametrize("stall_seconds", [1, 60])
def test_a_home_has_not_stepped_down_while_a_stalled_process_has_the_lease(
    stores, monkeypatch, stall_seconds
):
    async def story():
        stalled = await process_with_the_lease(stores)

        async def ask_others(*_):
            return [siblings._has_stepped_down(SimpleNamespace(region=stalled))]

        monkeypatch.setattr(PROCESSES, "ask_others", ask_others)
        asyncio.get_running_loop().call_later(stall_seconds, stalled.refresh)
        state = await RegionCalls(None, new_process(stores.database)).on_step_down(2)
        assert (state.shards[0].role, stalled.holds_lease) == ("deposed", False)

    stores.run(story())
