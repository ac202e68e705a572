"""Claims over two shards: each line counts once, wherever it is claimed and whatever interrupts."""

import asyncio
import itertools
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.core.refusals import RefusalError
from domain.ledger.chart import provider_settled, unmatched
from domain.settlement.claiming import ClaimLines, ImportedLine
from domain.settlement.claims import claim_stream, line_id
from domain.settlement.reversal import FinishReversal, ReverseLines
from domain.settlement.spreading import shards_of_line
from operations.recovery.lost_lines import recover_lines
from orchestration.ports import UnavailableError
from reconciliation.importing.gaps import check_batches
from reconciliation.importing.importer import check_file, import_files, preview_files
from reconciliation.importing.reversal import SettlementReversal
from reconciliation.importing.shards import Shards
from reconciliation.readers.files import read
from reconciliation.readers.options import ReadOptions
from service.workers.settlement import line_poster_for, reversal_of
from tests.finance.conftest import firm, settings
from tests.reconciliation.test_whole_files import HEADER, problems

__all__ = ["firm", "settings"]

NET = 9_770
KEYS = (f"txn_{number}" for number in itertools.count())


def key_in(shard):
    return next(key for key in KEYS if shards_of_line(line_id("a", key), 2)[-1] == shard)


def row(key, payment="", money="100.00,2.30,97.70", kind="charge", batch="po_1"):
    return f"{key},2024-03-01 12:00:00,usd,{money},{kind},{payment},{batch}"


class Importing:
    def __init__(self, firm, folder):
        self.firm, self.folder, self.numbers = firm, folder, itertools.count()
        self.poster = line_poster_for(firm.service, "a")

    async def payments(self, count):
        merchant = await self.firm.merchant()
        return [await self.firm.charge(merchant, 10_000) for _ in range(count)]

    def file(self, *rows):
        path = self.folder / f"{next(self.numbers)}.csv"
        path.write_text("\n".join([HEADER, *rows, ""]))
        return check_file(path, "stripe", ReadOptions())

    async def take(self, *rows, poster=None):
        return await import_files(poster or self.poster, [self.file(*rows)])

    def before(self, name, action, shard=None):
        """A poster that awaits the action before the first such command."""
        bus, pending = self.poster.bus, [action]

        class Bus:
            async def submit(self, command):
                is_it = type(command).__name__ == name
                if is_it and pending and shard in (None, getattr(command, "shard", None)):
                    await pending.pop()()
                return await bus.submit(command)

        return replace(self.poster, bus=Bus())

    def with_one_shard(self):
        first = self.firm.service.shards[0]
        return replace(
            self.poster,
            shards=Shards([(first.reads, first.database)], mock.AsyncMock(return_value=1)),
        )

    async def rows(self, query):
        """The rows of each shard."""
        for each in self.firm.service.shards:
            await each.reads.catch_up()
        return [await each.database.fetch_all(query) for each in self.firm.service.shards]

    async def states(self):
        query = "SELECT state FROM settlement_lines WHERE state <> 'reversed' ORDER BY 1"
        return [[state for (state,) in own] for own in await self.rows(query)]

    async def total(self, account):
        query = f"SELECT amount FROM account_totals WHERE account = '{account}'"
        return sum(amount for own in await self.rows(query) for (amount,) in own)

    async def recover(self):
        service = self.firm.service
        with mock.patch("operations.recovery.lost_lines.start_of_loss", return_value=0):
            return await recover_lines(service.bus, service.shards)

    async def batch(self):
        return (await self.rows("SELECT lines, remainder FROM settlement_batches"))[0]


@pytest.fixture
def books(firm, tmp_path):
    return Importing(firm, tmp_path)


async def reverse(firm, file_id):
    await (await reversal_of(firm.service, file_id, "test")).propose(by="Ada", why="Wrong")
    return await (await reversal_of(firm.service, file_id, "test:bob")).approve(by="Bob")


async def kill():
    raise UnavailableError("killed")


@given(st.text(), st.integers(1, 255))
def test_a_new_shard_moves_lines_only_to_itself(key, shards):
    before, after = (shards_of_line(line_id("a", key), n) for n in (shards, shards + 1))
    assert after in (before, [*before, shards])


def test_lines_are_spread_evenly_and_for_ever_in_the_same_way():
    found = Counter(shards_of_line(line_id("a", str(key)), 8)[-1] for key in range(8_000))
    assert [found[shard] for shard in range(8)] == [940, 1047, 1016, 983, 992, 986, 1050, 986]


async def test_a_line_that_matches_leaves_nothing_in_the_first_shard(books):
    rows = [row(key_in(1), payment) for payment in await books.payments(3)]
    payout = row(key_in(1), money="-293.10,0.00,-293.10", kind="payout")
    preview = await preview_files(books.poster, [books.file(*rows, payout)])
    assert (preview["matched"], await books.states()) == (4, [[], []])

    assert (await books.take(*rows, payout))[:4] == (4, 4, 0, 0)
    assert await books.states() == [["booked"], ["matched"] * 3]
    assert await books.batch() == [(4, 0)]
    assert (await books.take(payout, *rows))[:4] == (4, 0, 4, 0)
    assert await problems(books.firm) == []


@pytest.mark.parametrize("order", [(0, 1), (1, 0), "at once"])
async def test_a_line_counts_once_whether_or_not_a_file_names_its_payment(books, order):
    (payment,), key = await books.payments(1), key_in(1)
    versions = row(key), row(key, payment)
    if order == "at once":
        await asyncio.gather(*map(books.take, versions))
    else:
        for version in order:
            await books.take(versions[version])

    assert [state for own in await books.states() for state in own] == ["matched"]
    assert await books.total(provider_settled("a")) == NET
    assert await books.total(unmatched("a")) == 0


@pytest.mark.parametrize("has_layout", [False, True])
async def test_a_claim_from_before_a_shard_was_added_still_counts(books, has_layout):
    (payment,) = await books.payments(1)
    old = row(key_in(1), payment)
    if has_layout:
        await books.take(old, poster=books.with_one_shard())
    else:
        (line,) = read(books.file(old).path)
        imported = ImportedLine(line, 0, *await books.poster.targets([line]))
        await books.firm.do(ClaimLines(provider="a", file_id="", lines=(imported,)))

    assert (await books.take(old))[:4] == (1, 0, 1, 0)
    assert await books.states() == [["matched"], []]


async def test_an_import_that_knows_too_few_shards_claims_nothing_more(books):
    fee = row(key_in(1), money="-1.00,0.00,-1.00", kind="fee")
    late = books.before("ClaimLines", lambda: books.take(row(key_in(1), kind="fee")))
    with pytest.raises(UnavailableError, match="shard has been added"):
        await books.take(fee, poster=replace(late, shards=books.with_one_shard().shards))
    assert (await books.take(fee))[:4] == (1, 1, 0, 0)


@pytest.mark.parametrize("step", ["TakeOverLines", "FinishHandover", "CountBatchParts"])
async def test_a_sweep_finishes_a_handover_that_was_interrupted(books, step):
    right, wrong = await books.payments(2)
    rows = row(key_in(1), right), row(key_in(1), wrong, money="101.00,2.30,98.70")
    with pytest.raises(UnavailableError, match="killed"):
        await books.take(*rows, poster=books.before(step, kill))

    await books.poster.finish_claimed()
    await check_batches(books.poster)
    assert await books.states() == [["case"], ["matched"]]
    assert await books.total(unmatched("a")) == -NET - 100
    assert await books.batch() == [(2, 2 * NET + 100)]
    assert await problems(books.firm) == []


async def test_a_later_file_with_another_amount_opens_a_case_and_books_nothing(books):
    (payment,), key = await books.payments(1), key_in(1)
    await books.take(row(key, payment))
    outcome = await books.take(row(key, payment, money="101.00,2.30,98.70"))

    assert [case["kind"] for case in outcome.cases] == ["amount_mismatch"]
    assert (await books.states(), await books.batch()) == ([["matched"], []], [(1, NET)])
    assert await books.total(provider_settled("a")) == NET


async def test_a_reversal_takes_back_every_shards_lines_and_they_can_be_booked_again(books):
    payments, keys = await books.payments(3), [key_in(0), key_in(1), key_in(1)]
    rows = list(map(row, keys, payments))
    reversal = await reverse(books.firm, (await books.take(*rows)).files[0]["id"])
    assert (reversal["lines_reversed"], await books.states()) == (3, [[], []])
    assert (await books.total(provider_settled("a")), await books.batch()) == (0, [(0, 0)])

    # The last line now names no payment, so the house book takes it over as it was reversed.
    assert (await books.take(*rows[:2], row(keys[2])))[:4] == (3, 2, 0, 1)
    assert (await books.take(*rows))[:4] == (3, 0, 3, 0)
    assert await books.states() == [["matched"] * 2, ["matched"]]
    assert (await books.total(provider_settled("a")), await books.batch()) == (
        3 * NET,
        [(3, 3 * NET)],
    )
    assert await problems(books.firm) == []


async def test_a_reversal_stops_an_import_that_is_still_claiming_in_another_shard(books):
    file = books.file(row(key_in(1), *await books.payments(1)))

    async def reverse_it():
        ((file_id,),), _ = await books.rows("SELECT id FROM settlement_files")
        await reverse(books.firm, file_id)

    with pytest.raises(RefusalError, match="being reversed"):
        await import_files(books.before("ClaimLines", reverse_it, shard=1), [file])
    assert await books.states() == [[], []]
    assert (await import_files(books.poster, [file]))[:4] == (1, 1, 0, 0)


async def test_a_reversal_that_a_lines_shard_has_lost_is_resumed(books):
    file_id = (await books.take(row(key_in(1), *await books.payments(1)))).files[0]["id"]
    with mock.patch.object(SettlementReversal, "_reverse_lines", return_value=False):
        await reverse(books.firm, file_id)
    await books.firm.do(FinishReversal(file_id=file_id, imports=1))

    await books.recover()
    await (await reversal_of(books.firm.service, file_id, "system")).finish()
    assert (await books.states(), await books.total(provider_settled("a"))) == ([[], []], 0)


async def test_a_reversal_that_the_house_book_has_lost_is_undone_in_the_lines_shard(books):
    key = key_in(1)
    await books.take(row(key, *await books.payments(1)))
    await books.firm.do(ReverseLines(revisions={claim_stream(line_id("a", key), 1): 1}))

    assert (await books.recover(), await books.recover()) == (1, 0)
    await books.poster.finish_claimed()
    assert await books.recover() == 0
    assert await books.states() == [["matched"], []]
    assert await books.total(provider_settled("a")) == NET
    assert await problems(books.firm) == []


async def test_an_unknown_line_does_not_have_its_chunk_decided_twice(books):
    (payment,) = await books.payments(1)
    with mock.patch.object(
        ClaimLines, "decide", autospec=True, side_effect=ClaimLines.decide
    ) as spy:
        assert (await books.take(row(key_in(0), payment), row(key_in(0))))[:4] == (2, 1, 0, 1)
    assert spy.call_count == 1
