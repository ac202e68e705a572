"""Files against two shards in this process: whose they are, and whether they are all in."""

import asyncio
import itertools
from unittest import mock

import pytest

from domain.core.refusals import RefusalError
from domain.ledger.chart import BANK, receivable
from domain.ledger.entries import move
from finance.audit.shard import verify_shards
from finance.closing import periods_that_moved
from reconciliation.importing.importer import check_file, import_files
from reconciliation.importing.line_poster import LinePoster
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import ReadOptions
from service import finance
from service.workers.settlement import line_poster_for, reversal_of
from tests.finance.conftest import firm, settings

__all__ = ["firm", "settings"]

HEADER = (
    "balance_transaction_id,created_utc,currency,gross,fee,net,reporting_category,"
    "payment_intent_id,automatic_payout_id"
)


def posting(**behavior):
    return mock.patch.object(LinePoster, "submit_to_merchants", **behavior)


def fee(key, day="2024-03-01"):
    return f"txn_{key},{day} 10:00:00,usd,-1.00,0.00,-1.00,fee,,"


def capture(payment, currency="usd"):
    return f"txn_c,2024-03-01 12:00:00,{currency},100.00,2.30,97.70,charge,{payment},po_1"


@pytest.fixture
def take(firm, tmp_path):
    numbers = itertools.count()

    async def take(provider, *rows):
        path = tmp_path / f"{next(numbers)}.csv"
        path.write_text("\n".join([HEADER, *rows, ""]))
        file = check_file(path, "stripe", ReadOptions())
        return await import_files(line_poster_for(firm.service, provider), [file])

    return take


async def problems(firm):
    verdict = await verify_shards([each.database for each in firm.service.shards])
    return [problem.kind for problem in verdict.problems]


async def reverse(firm, file_id):
    return await (await reversal_of(firm.service, file_id, "test")).propose(by="Ada", why="Wrong")


async def test_what_one_provider_has_is_refused_under_another_until_it_is_reversed(firm, take):
    payment = await firm.charge(await firm.merchant(), 10_000)
    for provider in "ab":
        assert (await take(provider)).lines == 0
    (wrong,) = (await take("b", fee(1))).files
    many = [fee(f"x{n}") for n in range(260)]
    for rows, cause in (
        ([fee(1)], "it was imported under b"),
        ([*many, fee(1)], "txn_1 was imported under b"),
        ([capture(payment), *many, fee(1)], "txn_1 was imported under b"),
    ):
        with pytest.raises(SettlementFileError, match=cause):
            await take("a", *rows)
    with pytest.raises(SettlementFileError, match="made at a"):
        await take("c", *many, capture(payment))
    assert await firm.sql("SELECT provider FROM settlement_lines") == [("b",)]
    await reverse(firm, wrong["id"])
    assert (await take("a", fee(1))).matched == 1
    with pytest.raises(SettlementFileError, match="imported under a"):
        await take("b", fee(1))


@pytest.mark.parametrize("more", [[], [fee(2)]], ids=["the same file", "one line in common"])
async def test_two_imports_at_once_under_two_providers_book_a_line_once(firm, take, more):
    imports = take("a", fee(1)), take("b", fee(1), *more)
    outcomes = await asyncio.gather(*imports, return_exceptions=True)
    assert sum("imported under" in str(each) for each in outcomes) == 1
    fees = await firm.sql("SELECT 1 FROM account_totals WHERE account LIKE 'provider_fees%'")
    assert len(fees) == 1


async def test_a_half_finished_import_can_be_abandoned(firm, take):
    book = await firm.merchant()
    rows = (
        capture(await firm.charge(book, 5_000)).replace("100.00,2.30,97.70", "50,1.2,48.8"),
        fee(1),
    )
    await firm.sql("SELECT 1")
    with posting(side_effect=OSError) as post, pytest.raises(OSError):
        await take("a", *rows)
    firm.set_time("2024-03-02T09:00Z")
    (file_id,) = [
        each.id for each in (await firm.close("2024-03-01")).blockers if "fil_" in each.id
    ]
    assert (await reverse(firm, file_id))["lines_reversed"] == 2

    # An importer that was only slow comes too late.
    await line_poster_for(firm.service, "a").post(post.call_args.args[0])
    assert await firm.balance(book) == (5_000, 0, 0)
    assert (await firm.close("2024-03-01")).closed
    assert (await take("a", *rows)).matched == 2
    assert (await firm.balance(book), await problems(firm)) == ((0, 5_000, 0), [])


async def test_a_file_corrects_a_wrong_line_whose_import_was_interrupted(firm, take):
    book = await firm.merchant()
    row = capture(await firm.charge(book, 10_000))
    await firm.sql("SELECT 1")
    with posting(side_effect=OSError), pytest.raises(OSError):
        await take("a", row.replace("100.00,2.30,97.70", "101.00,2.30,98.70"))

    await take("a", row)

    assert await firm.balance(book) == (0, 10_000, 0)
    assert await firm.sql("SELECT kind FROM cases WHERE closed_at IS NULL") == []


@pytest.mark.parametrize("step", ["ReverseLines", "FinishReversal"])
async def test_a_reversal_that_is_cut_short_is_finished_and_leaves_closed_days(firm, take, step):
    book = await firm.merchant()
    payment = await firm.charge(book, 10_000)
    (file,) = (await take("a", capture(payment), fee(1))).files
    firm.set_time("2024-03-03T09:00Z")
    assert (await firm.close("2024-03-01")).closed
    cut = mock.patch(f"reconciliation.importing.reversal.{step}", side_effect=OSError)
    with cut, pytest.raises(OSError):
        await reverse(firm, file["id"])
    assert not (await firm.close("2024-03-02")).closed
    with pytest.raises(RefusalError, match="is reversing"):
        await take("a", capture(payment), fee(1))

    assert (await reverse(firm, file["id"]))["status"] == "reversed"
    assert (await firm.close("2024-03-02")).closed
    async with finance.snapshot_of(firm.service) as moment:
        assert await periods_that_moved(moment) == []
    assert (await firm.balance(book), await problems(firm)) == ((10_000, 0, 0), [])
    assert (await take("a", capture(payment).replace("po_1", "po_2"))).matched == 1
    assert (await firm.balance(book), await problems(firm)) == ((0, 10_000, 0), [])


@pytest.mark.parametrize("order", [1, -1], ids=["the same file", "exported anew"])
async def test_a_half_imported_file_holds_its_days_open(firm, take, order):
    rows = [fee(1, "2024-03-02"), fee(2, "2024-03-03")]
    firm.set_time("2024-03-05T09:00Z")
    with posting(side_effect=OSError), pytest.raises(OSError):
        await take("a", *rows)
    await take("a", fee(3, "2024-03-03"), fee(4, "2024-03-04"))
    assert (await firm.close("2024-03-01")).closed
    for day in ("2024-03-02", "2024-03-04"):
        assert [each.kind for each in (await firm.close(day)).blockers] == ["unfinished_import"]
    await take("a", *rows[::order])
    assert (await firm.close("2024-03-04")).closed


async def test_a_line_that_is_not_posted_yet_holds_its_day_open_and_alarms_no_audit(firm, take):
    row = capture(await firm.charge(await firm.merchant(), 10_000))
    await firm.sql("SELECT 1")
    with posting(return_value=[]):
        await take("a", row)
    firm.set_time("2024-03-02T09:00Z")
    assert [each.kind for each in (await firm.close("2024-03-01")).blockers] == [
        "unfinished_import"
    ]
    assert await problems(firm) == []
    await take("a", row)
    assert (await firm.close("2024-03-01")).closed


async def test_a_corrected_currency_moves_its_line_to_the_true_batch_in_a_replay_too(firm, take):
    payment = await firm.charge(await firm.merchant(), 10_000)
    assert (await take("a", capture(payment, "eur"))).case_count == 1
    firm.clock.now += 1
    assert (await take("a", capture(payment))).case_count == 0
    assert await firm.sql("SELECT currency, state FROM settlement_lines") == [("USD", "matched")]
    batches = await firm.sql("SELECT currency, lines, remainder FROM settlement_batches ORDER BY 1")
    assert batches == [("EUR", 0, 0), ("USD", 1, 9_770)]
    assert await problems(firm) == []


async def test_an_audit_finds_a_receivable_that_is_not_what_is_unsettled(firm):
    await firm.post(await firm.merchant(), move(1, "USD", debit=receivable("a"), credit=BANK))
    assert await problems(firm) == ["receivable_differs"]
