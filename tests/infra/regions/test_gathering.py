"""How long a standby lets Kafka's messages gather before it commits them."""

import asyncio
from types import SimpleNamespace

import pytest

from infra.regions.peer import PeerState
from infra.regions.region_state import RegionState
from infra.regions.replica import gather_after
from infra.regions.shard_state import Lease, ShardState
from tests.devtools.simulation.stores import Simulated


def simulated_seconds(messages, *, with_a_reader=False):
    stores = Simulated()

    async def story():
        await stores.become("standby")
        shard = SimpleNamespace(number=0, peer=None, database=stores.database, lease=Lease())
        ahead = PeerState("home", [ShardState("home", 1, 1, 9, 0, 0, None)])
        reading = asyncio.create_task(RegionState([shard]).catches_up_with(ahead, 60))
        if not with_a_reader:
            reading.cancel()
        began = stores.scene.scheduler.now
        await gather_after(messages)
        reading.cancel()
        return stores.scene.scheduler.now - began

    return stores.run(story())


@pytest.mark.parametrize(("messages", "with_a_reader"), [(10, True), (2_000, False)])
def test_it_waits_less_for_a_reader_or_when_it_is_far_behind(messages, with_a_reader):
    assert simulated_seconds(messages, with_a_reader=with_a_reader) < simulated_seconds(10) / 2
