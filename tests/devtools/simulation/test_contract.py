"""What the product relies on of its stores. The real ones and the simulated both pass it."""

import asyncio
import uuid

import pytest
from eventsourcing.persistence import StoredEvent

from domain.recovery.regions import WitnessRecord
from infra.event_store.rows import Head, Row
from infra.event_store.store import BatchRejectedError, FencedError, HeldElsewhere
from infra.kafka.ports import GapError, Message
from orchestration.ports import UnavailableError
from orchestration.webhooks.inbox import ProcessingResult
from orchestration.webhooks.sweeps import Progress
from tests.devtools.simulation.stores import on_both
from tests.infra.inbox.test_store import due, notice

# A stream's id names its book.
BOOK, OTHER_BOOK = "mer_000000000001", "mer_000000000002"
STREAM, OTHER_STREAM = "bal_000000000001", "bal_000000000002"


def row(number, **changes):
    """The shard's, the book's and the stream's event of this number."""
    plain = Row(
        number, BOOK, number, 1, 10 * number, STREAM, number, "t", "a", True, None, b"{}", b"h"
    )
    return plain._replace(**changes)


def versions(stored):
    return sorted((each.originator_id, each.originator_version) for each in stored)


@on_both
async def test_what_one_term_appends_the_next_loads_after_its_latest_snapshot(stores):
    first = await stores.take()
    other = row(
        4,
        book=OTHER_BOOK,
        sequence=1,
        stream=OTHER_STREAM,
        version=1,
        state=b"\0\xff",
        hash=b"other",
    )
    await first.append(iter([row(1), row(2), row(3), other]))
    await first.save_snapshots([StoredEvent(STREAM, n, "snapshot", b"%d" % n) for n in (1, 2)])
    await first.end()

    second = await stores.take("second")
    assert (second.term, second.epoch, second.position) == (2, 1, 4)
    snapshots, events = await second.load([STREAM, OTHER_STREAM, "absent"])
    assert snapshots == [StoredEvent(STREAM, 2, "snapshot", b"2")]
    assert versions(events) == [(STREAM, 3), (OTHER_STREAM, 1)]
    assert StoredEvent(OTHER_STREAM, 1, "t", b"\0\xff") in events
    heads = {BOOK: Head(3, 30, b"h"), OTHER_BOOK: Head(1, 40, b"other")}
    assert await second.heads([BOOK, OTHER_BOOK, "absent"]) == heads


@on_both
async def test_a_batch_with_one_bad_row_writes_nothing_and_says_whose_fault_it_is(stores):
    lease = await stores.take()
    await lease.append([row(1, claim="once")])
    for fault in ({"position": 9}, {"sequence": 9}, {"epoch": 0}, {"epoch": 2}, {"recorded_at": 1}):
        with pytest.raises(FencedError):
            await lease.append([row(2), row(3, **fault)])
    for repeat in ({"version": 1}, {"version": 2}, {"sequence": 2}, {"claim": "once"}):
        with pytest.raises(BatchRejectedError):
            await lease.append([row(2), row(3, **repeat)])
    await lease.append([row(2), row(3)])


@on_both
async def test_a_live_holder_keeps_the_lease_unless_it_is_taken_by_force_or_by_a_service(stores):
    await stores.take("command", serving=False)
    assert await stores.take("another", serving=False) == HeldElsewhere("command")
    assert (await stores.take("service")).term == 2
    assert await stores.take("another") == HeldElsewhere("service")
    assert (await stores.take("service")).term == 3
    assert (await stores.take("promotion", by_force=True)).term == 4


@on_both
async def test_of_several_that_reach_for_a_free_lease_one_gets_it(stores):
    takers = (stores.take(f"taker {number}") for number in range(4))
    await asyncio.gather(*takers, return_exceptions=True)
    assert [lease.term for lease in stores.held_leases] == [1]


@on_both
async def test_a_holder_whose_lease_ran_out_and_was_taken_can_do_nothing(stores):
    first = await stores.take(seconds=0)
    second = await stores.take("second")
    for step in (first.check_fence, first.renew, lambda: first.append([row(1)])):
        with pytest.raises(UnavailableError):
            await step()
    await first.end()
    await second.append([row(1)])


@on_both
async def test_a_new_term_or_epoch_or_no_holder_fences_a_writer_that_is_still_connected(stores):
    for deposal in ({"term": 50}, {"holder": None}, {"epoch": 2}):
        lease = await stores.take()
        await stores.set_log(**deposal)
        for step in (lease.check_fence(), lease.renew(), lease.append([row(1)])):
            with pytest.raises(FencedError):
                await step


@on_both
async def test_no_region_appends_without_a_lease_but_a_standby_that_copies(stores):
    lease = await stores.take()
    for role in ("home", "deposed", "standby"):
        await stores.become(role)
        with pytest.raises(FencedError):
            await lease.append([row(1)])
    await lease.allow_copying(2)
    await lease.append([row(1, epoch=2)])
    await lease.allow_copying(1)
    with pytest.raises(FencedError):
        await lease.append([row(2)])
    await stores.become("home")
    with pytest.raises(FencedError):
        await lease.allow_copying(3)


@on_both
async def test_an_id_is_stored_once_for_each_provider_with_its_exact_bytes(stores):
    inbox = stores.inbox
    first, second = notice("first"), notice("the second")
    assert await inbox.store("a", [first, second, first], 1) == 2
    assert await inbox.store("a", [first._replace(payload=b"other")], 2) == 0
    assert await inbox.store("b", [first], 2) == 1
    assert {letter.raw_event for letter in (await due(inbox)).values()} == {first, second}


@on_both
async def test_webhooks_come_longest_due_first_and_not_for_a_busy_subject(stores):
    inbox = stores.inbox
    for at, name in enumerate("zyx", start=1):
        await inbox.store("a", [notice(name)], at)
    assert list(await due(inbox, now=2)) == ["z", "y"]
    assert list(await due(inbox, busy={"z"})) == ["y", "x"]


@on_both
async def test_an_early_webhook_is_due_again_when_its_subject_moves_on(stores):
    inbox = stores.inbox
    await inbox.store("a", [notice(name, subject="s") for name in ("early", "late")], 1)
    letters = await due(inbox)
    verdicts = [
        ProcessingResult(letters["early"].number, "waiting", "too_early", 3, 900, 900, early=True),
        ProcessingResult(letters["late"].number, "waiting", "down", 0, 0, 900),
    ]
    assert await inbox.record_results("a", verdicts, {"another"}, 10) == 0
    assert await due(inbox) == {}
    assert await inbox.record_results("a", [], {"s"}, 20) == 1
    assert await due(inbox) == {"early": letters["early"]._replace(tries=3, retry_at=900)}


@on_both
async def test_a_sweeps_progress_is_kept(stores):
    for reached in (1, 2):
        await stores.bookmarks.record("a", "backfill", Progress(reached, 9))
    assert await stores.bookmarks.progress("a", "backfill") == (2, 9)
    assert await stores.bookmarks.progress("a", "comparison") is None


@on_both
async def test_no_change_at_the_witness_is_lost_to_another_made_at_once(stores):
    witness = await stores.witness(WitnessRecord(1, "a"))
    await witness.read()
    changes = (
        witness.change(
            lambda witness_record: witness_record._replace(epoch=witness_record.epoch + 1)
        )
        for _ in range(5)
    )
    assert sorted(witness_record.epoch for witness_record in await asyncio.gather(*changes)) == [
        2,
        3,
        4,
        5,
        6,
    ]
    assert await witness.read() == WitnessRecord(6, "a")
    await witness.aclose()


@on_both
async def test_a_topic_is_read_in_order_from_any_offset_that_it_has(stores):
    (publisher, subscriber), topic = stores.stream(), f"test.{uuid.uuid4().hex}"
    messages = [Message(b"book", b"%d" % number, {"n": str(number)}) for number in range(3)]
    try:
        assert await subscriber.bounds(topic) == (0, 0)
        await publisher.publish(topic, messages)
        assert await subscriber.bounds(topic) == (0, 3)
        received = []
        while len(received) < 2:
            received += await subscriber.read(topic, 1 + len(received))
        assert received == list(enumerate(messages))[1:]
        with pytest.raises(GapError):
            await subscriber.read(topic, 9, 30)
    finally:
        await publisher.close()
        await subscriber.close()
