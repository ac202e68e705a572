"""What a standby's server notes of a home that has stopped renewing its lease."""

import asyncio
from types import SimpleNamespace

import pytest

from domain.core.values import SECOND
from domain.recovery.regions import WitnessRecord
from infra.regions.silence import keep_timing_silence, silent_for
from tests.devtools.simulation.stores import Simulated


@pytest.mark.parametrize(("is_earlier", "counted"), [(False, 2), (True, 0)])
def test_silence_counts_unless_the_home_runs_the_earlier_release(monkeypatch, is_earlier, counted):
    stores, record = Simulated(), WitnessRecord(1, "a")
    monkeypatch.setattr("infra.regions.silence.elapsed", lambda: stores.scene.scheduler.now)

    async def story():
        witness = await stores.witness(record)
        shard = SimpleNamespace(
            database=stores.database,
            settings=SimpleNamespace(lease_seconds=3),
            peer=SimpleNamespace(is_earlier=is_earlier),
            witness=lambda: witness,
        )
        timing = asyncio.create_task(keep_timing_silence(shard))
        await asyncio.sleep(2.9)
        timing.cancel()
        assert await silent_for(shard, record) // SECOND == counted

    stores.run(story())
