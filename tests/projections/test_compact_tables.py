"""The compact read models: their size, what a lookup reads, and that they lose nothing."""

import asyncio
from collections import Counter

import pytest

from benchmarks.seeding import MERCHANTS, Seed, facts_of
from domain.core.ids import book_of
from domain.ledger.chart import MERCHANT_ACCOUNTS
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from infra.projector import follower
from infra.projector.reads import Reads
from infra.projector.rebuild import rebuild
from projections import console_queries, ledger, payment_queries, platform_reads, settlement_queries
from projections.documents import payment_document
from projections.keys import FULL_NAME, payment_key, short_name
from projections.paging import PageRequest
from projections.payment_queries import Lookup, PaymentFilter
from projections.stored_documents import document_columns, document_of
from tests.infra.event_store.commands import Credit
from tests.infra.event_store.conftest import rig as rig
from tests.memory import SHOP, MemoryBooks

_BYTES = """SELECT sum(pg_total_relation_size(format('%%I.%%I', schemaname, tablename)))::bigint
    FROM pg_tables WHERE schemaname = %s"""
_ROWS_READ = """SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables
    WHERE starts_with(relname, 'stored_')"""


async def seed(rig, count):
    writer = await rig.writer_with_a_merchant()
    for book in set(MERCHANTS) - {SHOP}:
        profile = MerchantProfile(name="Shop")
        await writer.submit(CreateMerchant(merchant_id=book, profile=profile, key_digest=book))
    await rebuild(rig.database)
    ((empty,),) = await rig.sql(_BYTES, rig.database.read_schema)
    await writer.submit(Seed(payments=[facts_of(number) for number in range(count)]))
    await rebuild(rig.database)
    return (await rig.sql(_BYTES, rig.database.read_schema))[0][0] - empty


async def test_payments_are_small_and_each_way_of_finding_one_reads_few_rows(rig):
    # These have a reference too. With every id as text and the whole document, each took 3,900.
    assert await seed(rig, 1_000) < 1_000 * 2_000
    payment_id, _, ref = facts_of(500)
    attempt_id, book, page = f"{payment_id}-alpha-1", book_of(payment_id), PageRequest(5)

    def search(text):
        return lambda c: console_queries.payments(c, page, lookup=Lookup(text, text, text))

    def listed(**texts):
        wanted = PaymentFilter(**{name: Lookup(x, "?", "?") for name, x in texts.items()})
        return lambda c: payment_queries.payments(c, book, wanted, page)

    def target(name):
        return lambda c: settlement_queries.targets(c, "alpha", [name], thorough=True)

    lookups = [
        lambda c: payment_queries.documents(c, [payment_id]),
        lambda c: payment_queries.attempts_by_ref(c, "alpha", [f"ch_{ref}"]),
        lambda c: ledger.entries(c, book, page, payment_id=payment_id, for_merchant=True),
        *map(search, (payment_id, payment_id[-10:], attempt_id, f"PI_{ref}", f"Order-{ref}")),
        listed(reference=f"order-{ref}"),
        lambda c: platform_reads.payments(
            c, page, PaymentFilter(reference=Lookup(f"order-{ref}", "?", "?"))
        ),
        *map(target, (f"txn_{ref}", payment_id, attempt_id)),
    ]
    lists = [
        lambda c: payment_queries.payments(c, book, PaymentFilter(), page),
        lambda c: payment_queries.payments(c, book, PaymentFilter(status="failed"), page),
        listed(order_id="unheard of"),
        listed(customer="unheard of"),
        lambda c: console_queries.payments(c, page, book=book),
        lambda c: console_queries.unfinished_attempts(c, page, ["unknown"], None),
        lambda c: settlement_queries.providers_knowing(c, [f"pi_{ref}"]),
        lambda c: ledger.holdings(c, [(book, 2**62)]),
        payment_queries.unfinished_attempts,
    ]
    await rig.sql("ANALYZE stored_payments")
    async with rig.database.pooled() as connection, connection.transaction():
        # The planner takes these for a hundred million payments.
        await connection.execute(
            "UPDATE pg_class SET reltuples = 1e8 WHERE oid = 'stored_payments'::regclass"
        )

        async def rows_read():
            return (await (await connection.execute(_ROWS_READ)).fetchone())[0]

        for number, ask in enumerate([*lookups, *lists]):
            before = await rows_read()
            answer = await ask(connection)
            assert await rows_read() - before < 30, number
            assert payment_id in str(answer) or ask in lists, number


async def test_a_source_comes_back_whole_however_it_goes_on_from_its_payments_id(rig):
    payment_id = facts_of(0)[0]
    query = f'SELECT {FULL_NAME} FROM (SELECT %s::uuid, %s COLLATE "C") AS x (payment_key, name)'
    for source in (*(payment_id + end for end in ("", "-alpha-1", "/2", "@7", ":x")), "lin_1"):
        stored = payment_key(payment_id), short_name(source, payment_id)
        assert await rig.sql(query, *stored) == [(source,)]


async def test_a_providers_id_finds_nothing_at_another_provider_or_in_another_case(rig):
    await seed(rig, 1)
    ref = f"pi_{facts_of(0)[2]}"
    async with rig.database.pooled() as connection:
        assert list(await payment_queries.attempts_by_ref(connection, "alpha", [ref])) == [ref]
        assert await payment_queries.attempts_by_ref(connection, "beta", [ref]) == {}
        assert await payment_queries.attempts_by_ref(connection, "alpha", [ref.upper()]) == {}
        assert await settlement_queries.providers_knowing(connection, [ref]) == ["alpha"]
        assert await settlement_queries.providers_knowing(connection, [ref.upper()]) == []


async def test_the_balance_at_every_time_is_the_sum_of_the_entries_until_then(rig):
    writer = await rig.writer_with_a_merchant()
    for number in range(40):
        await writer.submit(Credit(source=f"credit-{number}"))
    await rebuild(rig.database)
    entries = await rig.sql("SELECT recorded_at, postings FROM entries WHERE book = %s", SHOP)
    times = [None, *(at + shift for at, _ in entries for shift in (-1, 0))]
    found = await rig.database.query(ledger.holdings, [(SHOP, time) for time in times])
    for time, holdings in zip(times, found, strict=True):
        owed = Counter()
        for at, postings in entries:
            for account, currency, amount in postings if time is None or at <= time else ():
                if account in MERCHANT_ACCOUNTS:
                    owed[currency] -= amount
        assert {each.currency: each.pending for each in holdings.balances} == owed
    assert found[0].balances[0].pending == 40
    assert len(await rig.sql("SELECT 1 FROM balance_history WHERE book = %s", SHOP)) == 2


@pytest.mark.parametrize("outcome", [None, "approved", "declined"])
@pytest.mark.parametrize("capture", ["automatic", "manual"])
def test_a_document_comes_back_from_its_columns_in_the_same_order(outcome, capture):
    books = MemoryBooks()
    payment_id = books.pay(capture=capture, reference="order-1")
    if outcome:
        books.answer(outcome)
    state = books.payment_state(payment_id)
    document = payment_document(state)
    for provider in (None, state.attempts[0].provider):
        row = document_columns(document, state.payment.requested.at, provider)
        assert list(document_of(row).items()) == list(document.items())


async def test_a_reader_does_not_wait_while_a_batch_is_gathered(rig, monkeypatch):
    monkeypatch.setattr(follower, "_GATHER_SECONDS", 3_600)
    following = follower.Follower(rig.database)
    reads = Reads(rig.database, following, 30)
    rig.tasks.append(asyncio.create_task(following.run()))
    writer = await rig.writer_with_a_merchant()
    for number in range(3):
        total = await writer.submit(Credit(source=f"credit-{number}"))
        following.released((await rig.sql("SELECT position FROM shard"))[0][0])
        assert (await reads.query(ledger.balances, SHOP))[0].pending == total
