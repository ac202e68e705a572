"""Several processes with the real traffic control share their breakers, on virtual time."""

import asyncio
from contextlib import AsyncExitStack
from itertools import pairwise

import pytest

from devtools.simulation.stores.breakers import MemoryBreakers
from domain.routing.traffic import Priority
from infra.tasks import end_tasks
from orchestration.ports import UnavailableError
from orchestration.shared_breakers import SharedBreakers
from tests.orchestration.rig import Rig, approve, hang, refuse_connections, seconds
from tests.orchestration.virtual_time import clock, on_virtual_time


async def answer():
    await asyncio.sleep(0.002)


async def refuse():
    raise UnavailableError("down")


async def freeze():
    await asyncio.sleep(3600)


class Region(AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.shards = [answer, answer]
        self.stores = [MemoryBreakers({}, lambda n=n: self.shards[n]()) for n in range(2)]

    async def start(self, on_send=approve, is_standby=False):
        rig = Rig("ab")
        rig.providers["a"].on_send = on_send
        shared = SharedBreakers(rig.traffic, clock, lambda: is_standby)
        shared.stores += self.stores
        await shared.load()
        rig.sharing = asyncio.create_task(shared.run())
        self.push_async_callback(end_tasks, [rig.sharing])
        return await self.enter_async_context(rig.running())


async def trip(rig):
    rig.providers["a"].on_send = refuse_connections
    while rig.breaker("a") == "closed":
        await rig.pay_steadily(20, 0.05, via="ab")


def first_sends(rigs, since):
    firsts = {}
    for number, rig in enumerate(rigs):
        for each in rig.providers["a"].sends:
            firsts.setdefault((number, each.instruction.reference), each.at)
    return sorted(at for at in firsts.values() if at > since)


@pytest.mark.parametrize("first_shard", [answer, refuse, freeze])
@on_virtual_time
async def test_a_provider_that_one_process_found_down_is_avoided_by_all(first_shard):
    async with Region() as region:
        one, other = await region.start(), await region.start()
        region.shards[0] = first_shard
        await asyncio.sleep(1)
        await trip(one)
        await asyncio.sleep(1)
        await other.pay_steadily(10, 1, via="ab")
        assert (other.breaker("a"), other.providers["a"].sends) == ("open", [])

        region.shards[0] = answer
        await end_tasks([one.sharing, other.sharing])
        assert (await region.start()).breaker("a") == "open"


@pytest.mark.parametrize("first_shard", [answer, refuse])
@on_virtual_time
async def test_one_probe_is_out_at_a_time_and_its_success_closes_every_breaker(first_shard):
    async with Region() as region:
        rigs = [await region.start() for _ in range(4)]
        region.shards[0] = first_shard
        await trip(rigs[0])
        for rig in rigs:
            rig.providers["a"].on_send = hang
        await asyncio.sleep(1)
        since = seconds()
        await asyncio.gather(*(rig.pay_steadily(1, 100, via="ab") for rig in rigs))
        probes = first_sends(rigs, since)
        assert len(probes) > 1
        assert min(later - earlier for earlier, later in pairwise(probes)) >= 30

        for rig in rigs:
            rig.providers["a"].on_send = approve
        await rigs[3].pay_steadily(0.2, 200, via="ab")
        assert [rig.breaker("a") for rig in rigs] == ["closed"] * 4


@pytest.mark.parametrize("trouble", ["no shard answers", "the prober has stopped"])
@on_virtual_time
async def test_a_provider_is_used_again_even_if(trouble):
    async with Region() as region:
        one, other = await region.start(), await region.start()
        await trip(one)
        await asyncio.sleep(1)
        if trouble == "no shard answers":
            region.shards[:] = refuse, freeze
        else:
            await end_tasks([one.sharing])
        assert other.breaker("a") == "open"
        await other.pay_steadily(1, 20, via="ab")
        assert other.breaker("a") == "closed"


@on_virtual_time
async def test_processes_that_each_have_a_rare_resend_do_not_keep_the_turn_from_each_other():
    async with Region() as region:
        rigs = [await region.start(), await region.start()]
        await trip(rigs[0])
        await asyncio.sleep(11)
        for rig in rigs * 3:
            assert rig.breaker("a") == "half_open"
            assert rig.traffic.admit("a", Priority.UNKNOWN, clock(), past_breaker=False)
            assert not rig.traffic.admit("a", Priority.UNKNOWN, clock(), past_breaker=False)
            await asyncio.sleep(20)


@on_virtual_time
async def test_a_former_home_forgets_what_it_found_of_providers():
    async with Region() as region:
        await trip(await region.start())
        await asyncio.sleep(1)
        standby = await region.start(is_standby=True)
        await asyncio.sleep(1)
        assert standby.alerts() == []
