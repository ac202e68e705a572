"""The log is stored packed and in partitions, and neither changes an event or weakens a guard."""

import asyncio
import re
from pathlib import Path

import psycopg
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from infra.event_store.feed import read_feed, read_streams
from infra.event_store.packing import Sample, claim_key, pack, unpack
from infra.event_store.rows import COLUMNS, Row, Written
from infra.event_store.store import BatchRejectedError, FencedError
from infra.postgres.migrations import migrations
from tests.infra.event_store.commands import Credit, take
from tests.infra.event_store.test_fence import next_row

ROOT = Path(__file__).parents[3]
PARTITIONS = "SELECT count(*) FROM pg_inherits WHERE inhparent = 'event_log'::regclass"

TEXT = st.text(st.characters(min_codepoint=1, exclude_categories=["Cs"]), max_size=20)
PIECES = st.tuples(st.binary(max_size=300), st.sampled_from([1, 2, 19, 274, 600]))
BYTES = st.lists(PIECES, max_size=4).map(lambda all_: b"".join(x * times for x, times in all_))


@pytest.fixture(scope="module")
def decoder(postgres):
    function = re.search(rb"CREATE FUNCTION unpack_body.*?END \$\$;", migrations()[71], re.DOTALL)
    with psycopg.connect(postgres) as connection:
        connection.execute(b"SET search_path = pg_temp;" + function[0])
        yield connection


@settings(max_examples=60, deadline=None)
@given(actor=TEXT, claim=TEXT, state=BYTES, sample=st.none() | BYTES)
@example(actor="", claim="", state=bytes(range(256)) + bytes(range(12)), sample=b"")
def test_python_and_sql_both_unpack_what_was_packed(decoder, actor, claim, state, sample):
    stream, sample = "bal_00000000beef", None if sample is None else (sample + state)[:1_024]
    row = Row(7, "mer_00000000beef", 3, 1, 99, stream, 2, "a.v1", actor, True, None, state, b"h")
    row = row._replace(claim=claim or None)

    body = pack(row, 1, None if sample is None else Sample(1, sample))[-1]

    assert unpack((7, 3, 1, 99, stream, 2, "a.v1", True, sample, body, b"h")) == row
    in_sql = decoder.execute("SELECT pg_temp.unpack_body(%s, %s, 99, %s)", [body, stream, sample])
    assert in_sql.fetchone()[0] == [actor.encode(), claim.encode() or None, state]


def test_claims_of_one_kind_and_source_have_keys_of_their_own_that_begin_alike():
    first, *others = map(claim_key, ["share:pay_1", "share:pay_1/1", "share:pay_1/1:2"])
    assert len({first, *others}) == 3
    assert all(key.startswith(first) for key in others)
    assert not claim_key("share:pay_12").startswith(first)


async def test_events_come_back_as_written_from_a_fifth_of_their_bytes(rig):
    writer = await rig.writer_with_a_merchant()
    await writer.submit(take("first"))
    ((start,),) = await rig.sql("SELECT position FROM shard")
    await asyncio.gather(*(writer.submit(take(number, 100 + number)) for number in range(50)))

    written = [row for each in rig.released if isinstance(each, Written) for row in each.rows]
    assert await rig.database.query(read_feed, 0, len(written)) == written
    assert await rig.sql(f"SELECT {COLUMNS} FROM events ORDER BY position") == written
    payment = [row for row in written if row.stream == take(7).payment_id]
    query = f"SELECT {COLUMNS} FROM stream_events(ARRAY[%s]) ORDER BY version"
    assert await rig.sql(query, take(7).payment_id) == payment != []
    ((size,),) = await rig.sql("SELECT sum(length(body)) FROM event_log WHERE position > %s", start)
    assert size < sum(len(row.state) for row in written[start:]) / 5


@pytest.fixture
async def small(rig):
    """A shard with 10 events in a partition."""
    await rig.sql(
        f"DROP TABLE event_log_0, event_log_1; CREATE OR REPLACE FUNCTION {rig.database.schema}"
        ".events_per_partition() RETURNS bigint LANGUAGE sql RETURN 10"
    )
    return rig


async def credit(writer, *sources):
    for source in sources:
        await writer.submit(Credit(source=str(source)))


async def test_partitions_appear_behind_a_long_reader_and_the_guards_span_them(small):
    writer = await small.writer_with_a_merchant()
    await writer.submit(take("old"))
    async with small.database.own_connection() as backup, backup.transaction():
        await backup.execute("LOCK TABLE event_log, event_keys IN ACCESS SHARE MODE")
        await credit(writer, *range(40))
    assert (await small.sql(PARTITIONS))[0][0] >= 5

    lease, fresh = small.held_leases[0], await next_row(small, claim=None)
    for repeated in ({"claim": "adjustment:0"}, {"stream": take("old").payment_id, "version": 1}):
        with pytest.raises(BatchRejectedError, match=r"one_event_per_(claim|version)"):
            await lease.append([fresh._replace(**repeated)])
    with pytest.raises(FencedError):
        await lease.append([fresh._replace(sequence=1)])
    assert (await small.start(await small.take()).submit(take("old"))).replayed


async def test_a_batch_cannot_repeat_a_sequence_on_both_sides_of_a_boundary(small):
    writer = await small.writer_with_a_merchant()
    ((position,),) = await small.sql("SELECT position FROM shard")
    await credit(writer, *range(18 - position))
    row = await next_row(small, claim=None)
    assert row.position == 19

    with pytest.raises(FencedError):
        await small.held_leases[0].append(
            row._replace(position=19 + place, version=99 + place, sequence=row.sequence + step)
            for place, step in enumerate([0, 0, 2])
        )


async def test_the_writer_does_not_wait_for_the_lock_that_a_new_partition_needs(small):
    writer = await small.writer_with_a_merchant()
    async with small.database.own_connection() as other, other.transaction():
        await other.execute("LOCK TABLE ONLY event_log IN SHARE UPDATE EXCLUSIVE MODE")
        await credit(writer, *range(10))
        assert await small.sql(PARTITIONS) == [(2,)]
    await credit(writer, "after")
    assert await small.sql(PARTITIONS) == [(3,)]


async def test_appending_and_loading_open_no_partition_that_they_do_not_need(small):
    writer = await small.writer_with_a_merchant()
    await credit(writer, *range(20))
    await writer.submit(take("recent"))
    stream, lease = take("recent").payment_id, small.held_leases[0]

    async with small.database.own_connection() as mover, mover.transaction():
        await mover.execute("LOCK TABLE event_log_0, event_log_1")
        await writer.submit(take("new"))
        for _ in range(8):
            loaded = await lease.load([stream, take("absent").payment_id])
            assert [each.originator_version for each in loaded.events] == [1, 2]
            assert len(await small.database.query(read_streams, [stream])) == 2


async def test_an_insert_that_names_a_partition_is_fenced_too(rig):
    await rig.writer_with_a_merchant()
    stale = pack(await next_row(rig), 0, None)
    with pytest.raises(psycopg.Error, match="fenced"):
        await rig.sql(f"INSERT INTO event_log_0 VALUES ({','.join(['%s'] * len(stale))})", *stale)


def test_no_query_of_the_product_finds_events_by_a_column_without_an_index():
    """Such a query is right, and quick in a test, but reads the whole log."""
    scan = re.compile(r"FROM events[\s\"f]+WHERE (stream|book|claim) [=>I]")
    packages = ["api", "service", "operations", "finance", "reconciliation", "infra", "projections"]
    files = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    assert files
    assert [path.name for path in files if scan.search(path.read_text())] == []
