"""A promotion or a rejoin of two shards is killed or frozen before each of its steps in turn.

Another run then finishes the work, and the frozen one wakes: at once, or after one more change of
home. To save time several runs are stopped in a row, each a step further on.
"""

from contextlib import AsyncExitStack
from itertools import product

import pytest

from api.http import region_calls
from infra.postgres.database import Database
from infra.postgres.migrations import migrate
from infra.regions import promotion, replica, role_changes
from infra.regions.paired_shard import PairedShard
from infra.regions.tail import tails
from infra.settings.installation import Installation, keep_secret
from tests.infra.regions import pair as real
from tests.infra.regions.in_process import Region, Stream
from tests.infra.regions.stepping import Run, step_through_statements
from tests.site import Site

IN_A_ROW = 30


@pytest.fixture
async def regions(postgres, tmp_path, monkeypatch):
    """The home and its standby."""
    stream = Stream()
    for name in ("publisher", "subscriber"):
        monkeypatch.setattr(PairedShard, name, lambda _: stream)
    # No server runs, so there is nothing to wait for. `outlast_timeouts` stands in for silence.
    monkeypatch.setattr(promotion, "fencing_wait", lambda _: 0)
    monkeypatch.setattr(promotion, "_SERVICE_SECONDS", 0)
    monkeypatch.setattr(region_calls, "POLL_SECONDS", 0)
    monkeypatch.setattr(replica, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(role_changes, "_SILENCE_SECONDS", 3600)
    step_through_statements(monkeypatch)

    first = Site(tmp_path, None, postgres)
    second = real.Region(first.folder, None, None, 0).copy_to(tmp_path / "second")
    async with AsyncExitStack() as stack:
        made = []
        for name, site in (("first", first), ("second", second)):
            with site.edit() as document:
                document["database"]["more_shards"] = [{}]
                document["kafka"] = {"servers": ["127.0.0.1:1"]}
                document["region"] = {
                    "name": name,
                    "peer_url": "http://127.0.0.1:1",
                    "witness": keep_secret(site.folder, "witness", postgres),
                    "peer_wait_seconds": 60,
                }
            schemas = map(site.settings.database.schema_of, range(2))
            databases = [Database(postgres, schema, pool_size=100) for schema in schemas]
            for database in databases:
                await migrate(database)
                await stack.enter_async_context(database)
            made.append(Region(Installation.load(site.folder), databases))
        home, standby = made
        home.peer.other, standby.peer.other = standby, home
        await home.become_first_home()
        await home.write()
        await standby.catch_up()
        yield home, standby


class Interruptions:
    def __init__(self, how, regions):
        self._how, self._regions = how, regions
        self._frozen, self._planned = [], set()
        self.tried, self.is_done = set(), False

    async def promote(self, region):
        await self._interrupt(lambda: region.promote(lambda: self._planned.add(self._latest)))
        await region.promote()

    async def rejoin(self, region):
        await self._interrupt(region.rejoin)
        self._planned.update(self._frozen)
        await region.rejoin()

    async def _interrupt(self, command):
        for _ in range(IN_A_ROW):
            run = self._latest = Run(command, self.tried)
            if not await run.stops():
                self.is_done = True
                return
            if self._how == "killed":
                await run.kill()
            else:
                await run.outlast_timeouts()
                self._frozen.append(run)

    async def wake(self, *, at_last=False):
        """A promotion that froze before it had a plan is a new one, so none is kept for later."""
        before = [await region.snapshot() for region in self._regions]
        for run in self._frozen.copy():
            if at_last or self._how == "frozen" or run not in self._planned:
                self._frozen.remove(run)
                await run.wake()
        assert [await region.snapshot() for region in self._regions] == before


async def switch_over(home, standby, runs):
    await home.write()
    acknowledged = await home.contents()
    await runs.promote(standby)
    await took_over(standby, home, acknowledged, runs)
    return standby, home


async def fail_over(home, standby, runs):
    acknowledged = await lose(home)
    await runs.promote(standby)
    await took_over(standby, home, acknowledged, runs)
    return standby, home


async def fail_back(home, standby, runs):
    await lose(home)
    await standby.promote()
    acknowledged = await lose(standby)
    await runs.promote(home)
    await took_over(home, standby, acknowledged, runs)
    return home, standby


async def rejoin(home, standby, runs):
    await lose(home)
    await standby.promote()
    await standby.write()
    ends = await home.states()
    await runs.rejoin(home)
    await home.catch_up()
    await runs.wake()

    home.answers = True
    assert await home.contents() == await standby.contents()
    for shard, end in zip(home.shards, ends, strict=True):
        tail = (await tails(shard.database))[-1]
        assert (tail["epoch"], tail["after_position"]) == (end.epoch, end.position - tail["events"])
    assert any(epoch == ends[0].epoch for epoch, *_ in standby.void_writes)
    return standby, home


async def lose(home):
    """Returns what it had acknowledged. It leaves a tail that nobody else has."""
    await home.write()
    acknowledged = await home.contents()
    await home.write(acknowledged=False)
    home.answers = False
    return acknowledged


async def took_over(new, old, acknowledged, runs):
    epoch = (await old.states())[0].epoch + 1
    assert [own.stage for own in await new.states()] == [("home", epoch, epoch)] * 2
    assert await new.contents() == acknowledged
    await new.write()
    await runs.wake()
    old.answers = new.answers = True
    await old.rejoin()
    await old.catch_up()
    assert await old.contents() == await new.contents()


REACHES = {
    switch_over: "fetch_to",
    fail_over: "_become_home",
    fail_back: "_follow",
    rejoin: "become_standby",
}
# A failback takes nearly every step of the other promotions, and a frozen run leaves all that a
# killed one would.
QUICK = [(fail_back, "frozen"), (rejoin, "frozen")]


@pytest.mark.parametrize(
    ("change", "how"),
    [
        pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.long])
        for case in product(REACHES, ["killed", "frozen", "frozen for long"])
    ],
)
async def test_another_run_finishes_and_the_stopped_one_does_no_harm(regions, change, how):
    (home, standby), runs = regions, Interruptions(how, regions)
    while not runs.is_done:
        home, standby = await change(home, standby, runs)
        if how == "frozen for long":
            await standby.promote()
            await standby.write()
            await home.rejoin()
            await home.catch_up()
            home, standby = standby, home
            await runs.wake(at_last=True)
    assert any(REACHES[change] in callers for callers, _ in runs.tried)
