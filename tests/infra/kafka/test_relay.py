"""The relay on a real shard, with a publisher that fails when told to."""

import asyncio
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from infra import tasks
from infra.event_store.feed import feed_position, read_feed
from infra.kafka.envelope import to_message, to_row
from infra.kafka.ports import StreamDownError
from infra.kafka.relay import EVENTS, REPORTING, Feed, Relay, progress, start_after
from infra.kafka.reporting import Pseudonymizer
from orchestration.ports import UnavailableError
from tests.infra.event_store.commands import Credit
from tests.infra.event_store.conftest import rig as rig
from tests.infra.kafka.support import without_repeats


class Recorder:
    def __init__(self):
        self.topics = {}
        self.is_down = False

    async def publish(self, topic, messages):
        await asyncio.sleep(0)
        arrived = messages[:1] if self.is_down else messages
        self.topics.setdefault(topic, []).extend(map(to_row, arrived))
        if self.is_down:
            raise StreamDownError("down")

    async def close(self):
        pass


@pytest.fixture
def broker():
    return Recorder()


@pytest.fixture
def relay(rig, broker):
    return Relay(rig.database, broker, Feed(EVENTS, "epoch-{}".format, to_message))


@asynccontextmanager
async def running(relay):
    task = asyncio.create_task(relay.run())
    try:
        async with asyncio.timeout(60):
            yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def write(rig, writer, sources):
    """Returns the whole log."""
    await asyncio.gather(*(writer.submit(Credit(source=str(each))) for each in sources))
    async with rig.database.pooled() as connection:
        return await read_feed(connection, 0, await feed_position(connection))


async def until(probe):
    while not await probe():  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def saved(rig, position):
    async with rig.database.pooled() as connection:
        return (await progress(connection, EVENTS))[0] == position


async def test_a_relay_that_is_told_nothing_publishes_the_whole_log(rig, broker, relay):
    writer = await rig.writer_with_a_merchant()
    await write(rig, writer, range(1500))
    async with running(relay):
        await relay.reached(1)
        log = await write(rig, writer, ["later"])
        await until(lambda: saved(rig, len(log)))
    assert broker.topics == {"epoch-1": log}


async def test_offered_rows_save_a_read_and_a_hole_in_them_is_read_from_the_log(rig, broker, relay):
    writer = await rig.writer_with_a_merchant()
    log = await write(rig, writer, range(9))
    marked = [row._replace(actor="offered") for row in log]
    for rows in (marked[:3], marked[2:4], marked[6:]):
        relay.offer(rows)
    async with running(relay):
        await relay.reached(len(log))
    assert broker.topics["epoch-1"] == marked[:4] + log[4:]


async def test_nothing_counts_as_published_until_all_of_its_batch_is(rig, broker, relay):
    log = await write(rig, await rig.writer_with_a_merchant(), range(5))
    broker.is_down = True
    async with running(relay):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(relay.reached(1), 0.7)
        assert (relay.published, await saved(rig, 0)) == (0, True)
        await until(lambda: asyncio.sleep(0, relay.last_error == "down"))
        broker.is_down = False
        await relay.reached(len(log))
        assert relay.last_error is None
    assert without_repeats(broker.topics["epoch-1"]) == log


async def test_a_busy_database_delays_the_relay_and_does_not_end_it(
    rig, broker, relay, monkeypatch
):
    writer, refusals = await rig.writer_with_a_merchant(), []

    def refuse():
        refusals.append(1)
        raise UnavailableError("busy")

    async with running(relay):
        await relay.reached(1)
        log = await write(rig, writer, range(5))
        with monkeypatch.context() as patch:
            patch.setattr(rig.database, "pooled", refuse)
            relay.mark_committed(len(log))
            await until(lambda: asyncio.sleep(0, len(refusals) > 3))
        await until(lambda: saved(rig, len(log)))
    assert broker.topics == {"epoch-1": log}


async def test_a_restarted_relay_goes_on_from_what_it_saved(rig, broker, relay):
    writer = await rig.writer_with_a_merchant()
    earlier = len(await write(rig, writer, range(5)))
    async with running(relay):
        await until(lambda: saved(rig, earlier))
    broker.topics.clear()
    log = await write(rig, writer, range(5, 10))
    async with running(relay):
        await relay.reached(len(log))
    assert broker.topics == {"epoch-1": log[earlier:]}


async def test_each_epoch_has_its_own_topic_and_may_start_at_a_position(rig, broker, relay):
    cut = len(await write(rig, await rig.writer_with_a_merchant(), range(5)))
    await rig.sql("UPDATE shard SET epoch = 2")
    log = await write(rig, rig.start(await rig.take()), range(5, 10))
    async with rig.database.pooled() as connection:
        await start_after(connection, cut - 2)
    async with running(relay):
        await relay.reached(len(log))
    assert broker.topics == {"epoch-1": log[cut - 2 : cut], "epoch-2": log[cut:]}


async def test_a_running_relay_does_not_overwrite_a_move_of_its_place(rig, broker, relay):
    log = await write(rig, await rig.writer_with_a_merchant(), range(5))
    async with running(relay) as task:
        await until(lambda: saved(rig, len(log)))
        async with rig.database.pooled() as connection:
            await start_after(connection, 3)
        with pytest.raises(UnavailableError, match="moved"):
            await task
    async with running(relay):
        await relay.reached(len(log))
    assert broker.topics["epoch-1"] == log + log[3:]


async def test_the_reporting_feed_marks_where_an_epoch_began_though_it_leaves_that_event_out(rig):
    """A reader could not otherwise tell which of the last epoch's events are void."""
    topics = {}

    class Headers(Recorder):
        async def publish(self, topic, messages):
            topics.setdefault(topic, []).extend(message.headers for message in messages)

    earlier = len(await write(rig, await rig.writer_with_a_merchant(), range(2)))
    async with rig.database.pooled() as connection:
        await connection.execute("UPDATE shard SET epoch = 2, term = term + 1, holder = NULL")
    log = await write(rig, rig.start(await rig.take()), range(2, 4))
    began = Pseudonymizer(b"key", "eu").epoch_began
    relay = Relay(rig.database, Headers(), Feed(REPORTING, str, lambda _: None, began))
    async with running(relay):
        await relay.reached(len(log))

    (mark,) = topics["2"]
    assert (mark["ce_type"], int(mark["ce_position"])) == ("reporting.epoch.began.v1", earlier + 1)
    assert topics["1"] == []


async def test_it_ends_whole_though_a_cancelled_query_looks_like_an_outage(broker, monkeypatch):
    """A home's next writer starts only when the last one's relay has ended."""
    monkeypatch.setattr(tasks, "_AGAIN_SECONDS", 0.01)
    saving = asyncio.get_running_loop().create_future()

    @asynccontextmanager
    async def hanging():
        if saving.done():
            await asyncio.Event().wait()
        saving.set_result(asyncio.current_task())
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        raise UnavailableError("The database is unavailable.")
        yield

    async def no_progress(*_):
        return 0, 0

    database = SimpleNamespace(query=no_progress, pooled=hanging)
    task = asyncio.create_task(Relay(database, broker, Feed(EVENTS, str, to_message)).run())
    saver = await saving
    ending = asyncio.create_task(tasks.end_tasks([task]))
    await asyncio.wait([ending], timeout=30)
    assert not saver.cancel()
