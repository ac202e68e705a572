"""Files against two shards in this process: whose they are, and whether they are all in."""

import itertools
from unittest import mock

import pytest

from api.duties.settlement import clerk_of
from domain.ledger import BANK, move, receivable
from reconciliation.audit import verify_shards
from reconciliation.importing.clerk import Clerk
from reconciliation.importing.importer import check_file, import_files
from reconciliation.readers import ReadOptions, SettlementFileError
from tests.finance.conftest import firm, settings

__all__ = ["firm", "settings"]

HEADER = (
    "balance_transaction_id,created_utc,currency,gross,fee,net,reporting_category,"
    "payment_intent_id,automatic_payout_id"
)


def fee(key, day="2024-03-01"):
    return f"txn_{key},{day} 10:00:00,usd,-1.00,0.00,-1.00,fee,,"


def capture(payment, currency="usd"):
    return f"txn_c,2024-03-01 12:00:00,{currency},100.00,2.30,97.70,charge,{payment},po_1"


@pytest.fixture
def take(firm, tmp_path):
    numbers = itertools.count()

    async def take(provider, *rows, **options):
        path = tmp_path / f"{next(numbers)}.csv"
        path.write_text("\n".join([HEADER, *rows, ""]))
        file = check_file(path, "stripe", ReadOptions())
        return await import_files(clerk_of(firm.service, provider), [file], **options)

    return take


async def problems(firm):
    verdict = await verify_shards([each.database for each in firm.service.shards])
    return [problem.kind for problem in verdict.problems]


async def test_what_one_provider_has_is_refused_under_another_unless_it_was_a_mistake(firm, take):
    payment = await firm.charge(await firm.merchant(), 10_000)
    for provider in "ab":
        assert (await take(provider)).lines == 0
    await take("b", fee(1))
    many = [fee(f"x{n}") for n in range(260)]
    for rows, options, cause in (
        ([fee(1)], {}, "it was imported under b"),
        ([fee(1)], {"mistaken_provider": "c"}, "it was imported under b"),
        ([*many, fee(1)], {}, "txn_1 was imported under b"),
        ([capture(payment), *many, fee(1)], {}, "txn_1 was imported under b"),
    ):
        with pytest.raises(SettlementFileError, match=cause):
            await take("a", *rows, **options)
    with pytest.raises(SettlementFileError, match="made at a"):
        await take("c", *many, capture(payment), mistaken_provider="a")
    assert await firm.sql("SELECT provider FROM settlement_lines") == [("b",)]
    assert (await take("a", fee(1), mistaken_provider="b")).matched == 1
    assert (await take("a", fee(1))).already_seen == 1


@pytest.mark.parametrize("order", [1, -1], ids=["the same file", "exported anew"])
async def test_a_half_imported_file_holds_its_days_open(firm, take, order):
    rows = [fee(1, "2024-03-02"), fee(2, "2024-03-03")]
    firm.set_time("2024-03-05T09:00Z")
    with mock.patch.object(Clerk, "post", side_effect=OSError), pytest.raises(OSError):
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
    with mock.patch.object(Clerk, "post", return_value=[]):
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
