import asyncio

import pytest

from infra.event_store.postgres import PostgresLease
from infra.event_store.rows import COLUMNS, Written
from infra.projector import projector
from infra.projector.follower import Follower
from infra.projector.reads import Reads
from infra.projector.rebuild import rebuild
from orchestration.ports import UnavailableError
from projections import ledger
from projections.model import ReadModel
from tests.infra.event_store.commands import Credit
from tests.infra.event_store.test_fence import next_row
from tests.memory import SHOP


class Reader:
    def __init__(self, rig, max_wait=30):
        self.rig = rig
        self.follower = Follower(rig.database)
        self.reads = Reads(rig.database, self.follower, max_wait)

    async def release_all(self):
        self.follower.released((await self.rig.sql("SELECT position FROM shard"))[0][0])

    async def pending(self):
        await self.release_all()
        async with self.reads.fresh() as connection:
            return (await ledger.balances(connection, SHOP))[0].pending


async def test_projections_skip_nothing_and_do_not_stall_around_troubled_commits(rig):
    reader = Reader(rig)
    rig.tasks.append(asyncio.create_task(reader.follower.run()))
    writer = await rig.writer_with_a_merchant()
    await writer.submit(Credit(source="first"))
    assert await reader.pending() == 1

    async with rig.database.own_connection() as unrelated, unrelated.transaction():
        await unrelated.execute("SELECT pg_current_xact_id()")

        # One append stalls before its commit, with a later one behind it, and then rolls back.
        row, lease = await next_row(rig, claim=None), rig.held_leases[0]
        async with (
            rig.database.own_connection() as stalled,
            stalled.transaction(force_rollback=True),
        ):
            await PostgresLease(stalled, lease.term, lease.epoch, 0).append([row])
            later = writer.submit(Credit(source="later"))
            assert await reader.pending() == 1
            assert not later.done()

        assert await later == 2
        assert await reader.pending() == 2
    assert len(await rig.sql(f"SELECT {COLUMNS} FROM events")) == reader.follower.position


async def test_the_read_models_are_the_same_whichever_batches_the_writer_hands_over(rig):
    reader = Reader(rig)
    rig.tasks.append(asyncio.create_task(reader.follower.run()))
    writer = await rig.writer_with_a_merchant()
    total = 0
    for handed_over in ("y", "nyy", "yny", "yyn", "nn", "yyy"):
        for choice in handed_over:
            total = await writer.submit(Credit(source=f"credit-{total}"))
            if choice == "y":
                reader.follower.offer(next(e for e in rig.released[::-1] if type(e) is Written))
        assert await reader.pending() == total

    live = await rig.sql("SELECT * FROM balance_history ORDER BY sequence")
    await rebuild(rig.database)
    assert await rig.sql("SELECT * FROM balance_history ORDER BY sequence") == live


async def test_a_batch_that_this_database_does_not_hold_is_not_projected(rig):
    writer = await rig.writer_with_a_merchant()
    position = await rebuild(rig.database)
    await writer.submit(Credit(source="first"))
    written = next(each for each in rig.released[::-1] if type(each) is Written)
    of_another_log = written._replace(rows=[row._replace(hash=bytes(32)) for row in written.rows])

    async with rig.database.own_connection() as connection:
        with pytest.raises(projector.CheckpointMovedError):
            await projector.Projector(connection, position).take([of_another_log])
        assert await ledger.balances(connection, SHOP) == []

        await projector.Projector(connection, position).take([written])
        assert await ledger.balances(connection, SHOP) == [("USD", 1, 0, 0, 0)]


async def test_a_home_swaps_in_no_rebuild_while_its_last_batch_may_be_waiting_for_the_stream(rig):
    await rig.writer_with_a_merchant()
    await rig.sql("UPDATE shard SET role = 'home', released = position - 1")
    exists = "SELECT 1 FROM pg_namespace WHERE nspname = %s"

    rebuilding = asyncio.create_task(rebuild(rig.database))
    await asyncio.wait([rebuilding], timeout=2)
    assert await rig.sql(exists, rig.database.read_schema) == []

    await rig.sql("UPDATE shard SET released = position")
    assert [(await rebuilding,)] == await rig.sql("SELECT position FROM shard")


async def test_a_read_is_refused_rather_than_answered_stale(rig):
    reader = Reader(rig)
    following = asyncio.create_task(reader.follower.run())
    writer = await rig.writer_with_a_merchant()
    await writer.submit(Credit(source="first"))
    assert await reader.pending() == 1

    following.cancel()
    await writer.submit(Credit(source="second"))

    with pytest.raises(UnavailableError):
        await Reader(rig, max_wait=0.1).pending()


async def test_a_holder_that_froze_while_projecting_does_not_stop_its_successor(rig, monkeypatch):
    old = Reader(rig)
    rig.tasks.append(asyncio.create_task(old.follower.run()))
    writer = await rig.writer_with_a_merchant()
    await writer.submit(Credit(source="first"))
    assert await old.pending() == 1
    frozen = asyncio.Event()

    async def freeze_once(_):
        if not frozen.is_set():
            frozen.set()
            await asyncio.Future()

    monkeypatch.setattr(projector, "MODELS", [*projector.MODELS, ReadModel("", freeze_once)])
    await writer.submit(Credit(source="second"))
    await old.release_all()
    await frozen.wait()

    new = Reader(rig, max_wait=10)
    rig.tasks.append(asyncio.create_task(new.follower.run()))

    assert await new.pending() == 2
