"""A home's writer goes on while Kafka confirms, and releases nothing before it has."""

import asyncio

import pytest

from domain.core.events import BrokenInvariantError
from domain.core.refusals import RefusalError
from domain.payments.context import ProviderCall
from infra.event_store import releases
from infra.event_store.feed import feed_position
from infra.event_store.store import FencedError
from orchestration.ports import UnavailableError
from tests.infra.event_store.commands import Credit, take


class Home:
    """A real lease, whose batches are confirmed only as far as the test allows."""

    def __init__(self, lease):
        self.epoch, self.position = lease.epoch, lease.position
        self.prefetch = lease.prefetch
        for name in ("load", "heads", "append", "check_fence", "renew", "save_snapshots", "end"):
            setattr(self, name, getattr(lease, name))
        self._confirmed, self._changed = float("inf"), asyncio.Event()

    def allow(self, position):
        """None ends the region's lease."""
        self._confirmed = position
        self._changed.set()

    async def confirm(self, position):
        while self._confirmed is not None and self._confirmed < position:
            self._changed.clear()
            await self._changed.wait()
        if self._confirmed is None:
            raise FencedError("This region's lease has lapsed.")

    async def replicate_tables(self):
        raise NotImplementedError


@pytest.fixture
async def home(rig):
    home = Home(await rig.take())
    home.writer = await rig.writer_with_a_merchant(home)
    home.allow(0)
    rig.released.clear()
    return home


async def in_batches(home, *commands):
    """Each command gets a batch of its own. Returns once all of them are committed."""
    futures, held = [], home.writer._releases
    for command in commands:
        count = len(held.unconfirmed)
        futures.append(home.writer.submit(command))
        async with asyncio.timeout(60):
            while len(held.unconfirmed) == count:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
    return futures


def payments_sent(rig):
    return [each.attempt.payment_id for each in rig.released if isinstance(each, ProviderCall)]


async def test_batches_are_committed_ahead_and_released_in_order_as_far_as_confirmed(rig, home):
    (first,) = await in_batches(home, take(1))
    end_of_first = await rig.database.query(feed_position)
    later = await in_batches(home, take(2), take(3))
    assert await rig.count("attempt.started.v1") == 3
    assert (first.done(), rig.released) == (False, [])

    home.allow(end_of_first)
    await first
    await rig.database.query(feed_position)
    assert payments_sent(rig) == [take(1).payment_id]
    assert not any(each.done() for each in later)

    home.allow(float("inf"))
    await asyncio.gather(*later)
    assert payments_sent(rig) == [take(n).payment_id for n in (1, 2, 3)]


async def test_a_repeat_or_a_refusal_waits_for_the_batch_that_it_depends_on(rig, home):
    commands = take(1), take(1), take(1, amount=5), Credit(source="x"), Credit(source="x")
    futures = await in_batches(home, *commands)
    assert not any(each.done() for each in futures)

    home.allow(float("inf"))
    _, repeat, reused, _, claimed = await asyncio.gather(*futures, return_exceptions=True)
    assert repeat.replayed
    assert isinstance(reused, RefusalError)
    assert isinstance(claimed, BrokenInvariantError)


@pytest.mark.parametrize(("limit", "batches"), [("MOST_BATCHES", 3), ("MOST_EVENTS", 1)])
async def test_the_writer_stops_while_too_much_is_unconfirmed(
    rig, home, monkeypatch, limit, batches
):
    monkeypatch.setattr(releases, limit, batches)
    await in_batches(home, *map(take, range(batches)))
    beyond = home.writer.submit(take("beyond"))
    assert await rig.count("attempt.started.v1") == batches
    assert home.writer.backlog == 1

    home.allow(float("inf"))
    assert not (await beyond).replayed


async def test_a_lost_lease_leaves_every_unconfirmed_outcome_unknown(rig, home):
    futures = await in_batches(home, take(1), take(1, amount=5), take(2))

    home.allow(None)

    errors = await asyncio.gather(*futures, return_exceptions=True)
    assert [type(each) for each in errors] == [UnavailableError] * 3
    assert rig.released == []
    with pytest.raises(FencedError):
        await rig.tasks[0]
