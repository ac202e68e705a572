"""Faults that seeds have found, each cut down to what it takes."""

from types import SimpleNamespace

import pytest

from domain.values import DAY, MINUTE
from infra.log.rows import GENESIS, expected_hash
from infra.log.store import FencedError
from infra.regions.tracks import DivergedError, EventTrack
from infra.stream.envelope import to_message
from tests.memory import MemoryBooks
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


def test_an_unknown_that_is_a_day_old_only_because_we_were_down_is_asked_about_soon():
    books = MemoryBooks()
    payment_id = books.pay()
    books.errands.clear()
    books.wait(2 * DAY, payment_id)
    books.answer("unknown", code="timeout")

    books.wait(MINUTE, payment_id)
    books.answer("approved", provider_ref="found", captured=10_000)
    assert books.status(payment_id) == "captured"
