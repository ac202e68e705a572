import asyncio
import itertools

import pytest

from domain.core.events import BrokenInvariantError
from domain.core.refusals import RefusalError
from domain.payments.context import ProviderCall
from domain.payments.operation_commands import CancelPayment
from infra.event_store.aggregates import SNAPSHOT_EVERY
from orchestration.ports import UnavailableError
from tests.infra.event_store.commands import Credit, take


async def one_batch(writer, *commands):
    return await asyncio.gather(*map(writer.submit, commands), return_exceptions=True)


async def test_waiting_commands_share_one_transaction_and_see_each_other(rig):
    writer = await rig.writer_with_a_merchant()

    results = await one_batch(writer, *(Credit(source=str(n)) for n in range(50)))

    assert results == list(range(1, 51))
    query = "SELECT count(DISTINCT xmin::text) FROM event_log WHERE claim_key > ''"
    assert await rig.sql(query) == [(1,)]


@pytest.mark.parametrize(
    ("offender", "error"),
    [
        (Credit(source="x", then="refuse"), RefusalError),
        (Credit(source="x", then="crash"), ZeroDivisionError),
        (Credit(source="\ud800"), ValueError),
        (Credit(source="x" * 300_000), BrokenInvariantError),
        # These only the database can refuse: a NUL, a claim of this batch, and an older claim.
        (Credit(source="x", actor="a\0b"), BrokenInvariantError),
        (Credit(source="0"), BrokenInvariantError),
        (Credit(source="earlier"), BrokenInvariantError),
    ],
    ids=["refusal", "crash", "surrogate", "huge", "nul", "repeat", "claimed"],
)
async def test_a_failing_command_leaves_no_trace_and_harms_no_neighbour(rig, offender, error):
    writer = await rig.writer_with_a_merchant()
    await writer.submit(Credit(source="earlier"))
    good = [Credit(source=str(n)) for n in range(6)]

    results = await one_batch(writer, *good[:3], offender, *good[3:])

    assert isinstance(results.pop(3), error)
    assert results == [2, 3, 4, 5, 6, 7]
    assert await rig.count("balance.entry_posted.v1") == 7
    assert await rig.sql("SELECT max(position) = count(*) FROM events") == [(True,)]


async def test_a_batch_that_is_decided_again_calls_each_provider_once(rig):
    writer = await rig.writer_with_a_merchant()

    await one_batch(writer, take(1), Credit(source="x"), Credit(source="x"), take(2))

    assert len([effect for effect in rig.released if isinstance(effect, ProviderCall)]) == 2


async def test_nothing_leaves_before_the_commit_not_even_a_repeat_or_a_refusal(rig):
    writer = await rig.writer_with_a_merchant()
    rig.released.clear()
    async with rig.database.own_connection() as blocker, blocker.transaction():
        await blocker.execute("SELECT FROM shard FOR UPDATE")
        futures = [writer.submit(command) for command in (take(1), take(1), take(1, amount=5))]
        while not await rig.sql("SELECT 1 FROM pg_locks WHERE NOT granted"):  # noqa: ASYNC110
            await asyncio.sleep(0.01)

        assert not any(future.done() for future in futures)
        assert rig.released == []

    first, repeat, other = await asyncio.gather(*futures, return_exceptions=True)
    assert (first.replayed, repeat.replayed, other.code) == (False, True, "idempotency_key_reused")


async def test_a_key_is_still_known_when_its_payment_has_left_the_cache(rig):
    writer = await rig.writer_with_a_merchant(cache=2)
    await one_batch(writer, *map(take, range(30)))

    repeats = await one_batch(writer, *map(take, range(30)))

    assert all(reply.replayed and len(reply.state.attempts) == 1 for reply in repeats)
    assert await rig.count("attempt.started.v1") == 30


async def test_a_new_writer_starts_from_the_snapshot_and_the_events_after_it(rig):
    writer = await rig.writer_with_a_merchant()
    await one_batch(writer, *(Credit(source=str(n)) for n in range(SNAPSHOT_EVERY)))
    await one_batch(writer, Credit(source="a"), Credit(source="b"))

    lease = await rig.take()
    loaded = await lease.load(Credit(source="").streams())

    assert (len(loaded.snapshots), len(loaded.events)) == (1, 2)
    assert await rig.start(lease).submit(Credit(source="c")) == SNAPSHOT_EVERY + 3


async def test_a_books_time_never_runs_backward_though_the_clock_does(rig):
    clock = itertools.count(2_000_000_000_000_000, -1_000_000)
    writer = await rig.writer_with_a_merchant(clock=lambda: next(clock))

    await one_batch(writer, Credit(source="a"), Credit(source="b"))

    query = "SELECT count(DISTINCT recorded_at) FROM events WHERE book <> 'house'"
    assert await rig.sql(query) == [(1,)]


async def test_a_full_queue_turns_callers_away_at_once(rig):
    writer = await rig.writer_with_a_merchant(queue=3)
    waiting = [writer.submit(Credit(source=str(n))) for n in range(3)]

    with pytest.raises(UnavailableError):
        writer.submit(Credit(source="too many"))
    assert await asyncio.gather(*waiting) == [1, 2, 3]


async def test_text_that_cannot_be_an_id_is_not_found_and_the_writer_goes_on(rig):
    writer = await rig.writer_with_a_merchant()
    for bad in ("pay_\0", "pay_a b"):
        with pytest.raises(RefusalError):
            await writer.submit(CancelPayment(payment_id=bad))
    assert await writer.submit(Credit(source="a")) == 1


async def test_an_event_from_a_later_release_fails_only_those_who_read_it(rig):
    writer = await rig.writer_with_a_merchant()
    await one_batch(writer, take(1), take(2))
    await rig.sql("ALTER TABLE event_log DISABLE TRIGGER append_only")
    future = "UPDATE event_log SET topic = 'payment.routed.v9' WHERE stream = %s AND version = 2"
    await rig.sql(future, take(1).payment_id)

    unreadable, readable = await one_batch(rig.start(await rig.take()), take(1), take(2))

    assert "payment.routed.v9" in str(unreadable)
    assert readable.replayed
