"""Faults that seeds have found, each cut down to what it takes."""

from types import SimpleNamespace

import pytest

from infra.log.rows import GENESIS, expected_hash
from infra.log.store import FencedError
from infra.regions.tracks import DivergedError, EventTrack
from infra.stream.envelope import to_message
from tests.simulation.stores import on_both
from tests.simulation.test_contract import row


@on_both
async def test_a_deposed_copier_does_not_take_its_successors_events_for_a_divergence(stores):
    await stores.become("standby")
    event = row(1, hash=expected_hash(GENESIS.hash, row(1)))
    tenure, link = await stores.take(), SimpleNamespace(database=stores.database)
    with pytest.raises(DivergedError):
        await EventTrack(link, tenure, 0).take([to_message(row(1))])

    await EventTrack(link, tenure, 0).take([to_message(event)])
    await stores.set_log(term=2)
    with pytest.raises(FencedError):
        await EventTrack(link, tenure, 0).take([to_message(event)])
