"""Promise P4: the database itself refuses a deposed writer, and any change to what is written."""

import asyncio

import psycopg
import pytest

from infra.event_store.postgres import PostgresLease
from infra.event_store.rows import COLUMNS, Row
from infra.event_store.store import BatchRejectedError, FencedError, HeldElsewhere
from infra.postgres.migrations import MigrationError, migrate
from orchestration.ports import UnavailableError
from tests.infra.event_store.commands import Credit, take
from tests.memory import SHOP


async def next_row(rig, **changes):
    """A row that continues the merchant's book, and would be accepted as it is."""
    (last,) = await rig.sql(f"SELECT {COLUMNS} FROM events ORDER BY position DESC LIMIT 1")
    row = Row(*last)
    assert row.book == SHOP
    following = {"position": row.position + 1, "sequence": row.sequence + 1, "version": 99}
    return row._replace(**following | changes)


async def test_a_live_holder_keeps_the_lease_and_others_learn_its_address(rig):
    await rig.take("first")
    assert await rig.take("second") == HeldElsewhere("first")


async def test_a_command_line_holder_gives_way_to_a_service_but_not_the_reverse(rig):
    await rig.take("command", serving=False)
    assert await rig.take("other command", serving=False) == HeldElsewhere("command")
    assert (await rig.take("service")).term == 2
    assert await rig.take("command", serving=False) == HeldElsewhere("service")


async def test_of_several_that_reach_for_a_free_lease_one_gets_it(rig):
    takers = (rig.take(f"taker {n}") for n in range(6))
    results = await asyncio.gather(*takers, return_exceptions=True)
    assert sum(isinstance(result, PostgresLease) for result in results) == 1


async def test_a_taker_ends_an_expired_holders_connection(rig):
    first = await rig.take("first", seconds=0)
    await rig.take("second")
    with pytest.raises(UnavailableError):
        await first.check_fence()


@pytest.mark.parametrize("deposal", ["term = term + 1", "epoch = epoch + 1", "holder = NULL"])
@pytest.mark.parametrize("command", [Credit(source="late"), take(1)], ids=["write", "repeat"])
async def test_a_deposed_writer_with_a_working_connection_answers_nothing(rig, deposal, command):
    writer = await rig.writer_with_a_merchant()
    await writer.submit(take(1))
    before = await rig.sql("SELECT count(*) FROM events")

    await rig.sql(f"UPDATE shard SET {deposal}")

    with pytest.raises(UnavailableError):
        await writer.submit(command)
    assert await rig.sql("SELECT count(*) FROM events") == before
    with pytest.raises(FencedError):
        await rig.tasks[0]


async def test_a_stale_term_is_fenced_even_where_its_successor_has_written(rig):
    await rig.writer_with_a_merchant()
    stale_row, stale = await next_row(rig), rig.held_leases[0]
    await rig.start(await rig.take()).submit(Credit(source="successor"))

    async with rig.database.own_connection() as connection:
        revived = PostgresLease(connection, stale.term, stale.epoch, 0)
        for row in (stale_row, await next_row(rig, claim=None)):
            with pytest.raises(FencedError):
                await revived.append([row])


@pytest.mark.parametrize(
    "fault", [{"position": 500}, {"sequence": 500}, {"epoch": 0}, {"epoch": 2}, {"recorded_at": 1}]
)
async def test_even_the_holder_cannot_leave_a_gap_or_go_back(rig, fault):
    await rig.writer_with_a_merchant()
    lease = rig.held_leases[0]

    with pytest.raises(FencedError):
        await lease.append([await next_row(rig, **fault)])
    with pytest.raises(BatchRejectedError):
        await lease.append([await next_row(rig, version=1)])
    await lease.append([await next_row(rig)])


async def test_a_book_under_a_higher_epoch_refuses_the_shards_lower_one(rig):
    await rig.writer_with_a_merchant()
    await rig.sql("UPDATE books SET epoch = 2 WHERE book = %s", SHOP)
    with pytest.raises(FencedError):
        await rig.held_leases[0].append([await next_row(rig)])


@pytest.mark.parametrize("change", ["UPDATE {} SET {} = DEFAULT", "DELETE FROM {}", "TRUNCATE {}"])
async def test_events_cannot_be_changed(rig, change):
    await rig.writer_with_a_merchant()
    tables = dict.fromkeys(["event_log", "event_log_0", "event_keys"], "position")
    tables |= {"event_samples": "topic"} | ({} if "TRUNCATE" in change else {"events": "hash"})
    for table, column in tables.items():
        with pytest.raises(psycopg.errors.RaiseException, match="append-only"):
            await rig.sql(change.format(table, column))


async def test_migrating_twice_changes_nothing_and_a_newer_database_is_refused(rig):
    applied = await rig.sql("SELECT * FROM migrations")
    await asyncio.gather(migrate(rig.database), migrate(rig.database))
    assert await rig.sql("SELECT * FROM migrations") == applied

    await rig.sql("INSERT INTO migrations (number) VALUES (9999)")
    with pytest.raises(MigrationError, match="later release"):
        await migrate(rig.database)
