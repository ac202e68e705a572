"""The proof of funds from the journal alone: its rules, its days, its closes and its audit."""

import random
from collections import Counter
from dataclasses import replace
from datetime import date, timedelta
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.bank.funds import LedgerFigures, Reconciliation, prove
from domain.core.ids import HOUSE
from domain.core.values import HOUR
from domain.ledger import chart
from domain.ledger.chart import AVAILABLE, BANK, FX, HELD, PENDING, SUSPENSE
from domain.ledger.entries import move
from finance import closing
from finance.audit.export import export_books, verify_export
from finance.audit.shard import verify_shards
from finance.proof_of_funds import proofs_at
from finance.reports import balances, funds, statements
from finance.reports.calendar import parse_period
from operations.funds_watch import check_funds, shortfalls
from service import finance
from tests.finance.audit.support import kinds
from tests.finance.support import at, net

DUE, SETTLED, UNMATCHED = chart.receivable("a"), chart.provider_settled("a"), chart.unmatched("a")


async def post(firm, book, amount, debit, credit, currency="USD", effective_at=None):
    await firm.post(book, move(amount, currency, debit=debit, credit=credit), effective_at)


async def exported(firm, file):
    with file.open("wb") as opened:
        await export_books([x.database for x in firm.service.shards], "firm", None, opened.write)
    return file


async def test_debts_are_not_set_off_and_other_peoples_money_is_no_cover(firm):
    paid, indebted = await firm.merchant(), await firm.merchant()
    await post(firm, paid, 10_000, DUE, PENDING)
    await post(firm, paid, 5_000, BANK, HELD)
    await post(firm, paid, 1_000, AVAILABLE, DUE)
    await post(firm, indebted, 700, AVAILABLE, DUE)
    await post(firm, HOUSE, 30, DUE, SUSPENSE)
    await post(firm, HOUSE, 200, SETTLED, UNMATCHED)
    await post(firm, HOUSE, 150, UNMATCHED, SETTLED)
    await post(firm, HOUSE, 4, SETTLED, chart.other_system("shop"))
    await post(firm, HOUSE, 600, BANK, chart.PLATFORM_FEES)

    expected = {
        "currency": "USD",
        "owed": 14_000,
        "merchant_debts": 700,
        "at_bank": 5_600,
        "on_its_way_in": 0,
        "on_its_way_out": 0,
        "at_providers": 8_384,
        "suspense": 30,
        "unmatched_credits": 200,
        "other_systems": 4,
        "surplus": 600 - 700 - 150,
        "converted": 0,
        "shortfall": 250,
        "statement_day": None,
    }
    assert await firm.report(funds.funds) == [expected]
    assert await firm.report(funds.funds, day=date(2024, 3, 1)) == [expected]
    assert await firm.report(funds.funds, day=date(2024, 2, 29)) == []
    [account] = await firm.report(funds.bank_reconciliation)
    assert (account["source"], account["cash_book"]) == ("cash_book", 5_600)

    check = partial(check_funds, partial(finance.snapshot_of, firm.service), firm.service.database)
    await check()
    assert await firm.service.database.query(shortfalls) == {"USD": 250}
    await post(firm, indebted, 700, BANK, AVAILABLE)
    await check()
    assert await firm.service.database.query(shortfalls) == {"USD": 0}


@given(spent=st.integers(0, 12_000))
def test_a_conversion_explains_a_shortfall_as_far_as_its_proceeds_are_left(spent):
    """A merchant is owed 100.00 USD, which the provider settled as 80.00 EUR."""
    totals = {(AVAILABLE, "USD"): -10_000, (FX, "USD"): 10_000, (FX, "EUR"): -8_000}
    left = 8_000 - spent
    cash = Reconciliation(
        account=BANK, currency="EUR", source="cash_book", bank_balance=left, cash_book=left
    )
    euros, dollars = prove(LedgerFigures(Counter(totals), Counter(USD=10_000)), [cash]).funds
    assert (euros.surplus, euros.converted, dollars.surplus) == (left, 0, -10_000)
    assert dollars.converted == max(0, left) * 10 // 8
    assert dollars.converted + dollars.shortfall == 10_000


@pytest.mark.parametrize("settings", [{"finance": {"time_zone": "America/New_York"}}])
async def test_every_day_agrees_with_the_other_reports_and_with_the_audit(firm, tmp_path):
    """Entries come late, and days are closed out of order."""
    chance, books = random.Random(7), [await firm.merchant() for _ in range(3)]
    days = [date(2024, 2, 27) + timedelta(number) for number in range(12)]
    for period in ("2024-03-01", None, "2024-03-03", "2024-03-02", "2024-02", None):
        for _ in range(12):
            firm.clock.now += 3 * HOUR
            accounts = chance.sample([AVAILABLE, PENDING, BANK, DUE, UNMATCHED], 2)
            dated = firm.clock.now - chance.randrange(60) * HOUR
            await post(
                firm, chance.choice(books), chance.randrange(1, 999), *accounts, "USD", dated
            )
        assert period is None or (await firm.close(period)).closed

    async with finance.snapshot_of(firm.service) as snapshot:
        ends = list(map(snapshot.calendar.end_of, days))
        together = await proofs_at(snapshot, ends)
    for day, end in list(zip(days, ends, strict=True))[3::2]:
        [row] = await firm.report(funds.funds, day=day)
        assert [row] == list(funds.funds_rows(together[end]))
        *_, merchants = await firm.report(statements.merchant_balances, day=day)
        assert (row["owed"], row["merchant_debts"]) == (merchants["owed"], merchants["debt"])
        totals = net(await firm.report(balances.trial_balance, when=day))
        assert (row["at_bank"], row["at_providers"]) == (totals[BANK, "USD"], totals[DUE, "USD"])

    checked = verify_export(await exported(firm, tmp_path / "books"), period="2024-03-02")
    assert (checked.result.problems, checked.proof) == ([], together[ends[4]])


def flattering(proof):
    return {"funds": (proof.funds[0].model_copy(update={"owed": 0, "surplus": 100}),)}


def with_an_invented_statement(proof):
    invented = {"source": "statement", "statement_day": "2024-03-01"}
    return {"accounts": (proof.accounts[0].model_copy(update=invented),)}


@pytest.mark.parametrize("forge", [flattering, with_an_invented_statement])
async def test_the_audit_finds_a_frozen_proof_that_the_log_does_not_bear_out(firm, tmp_path, forge):
    await firm.fund(await firm.merchant(), 100)
    firm.clock.now = at("2024-03-02T12:00Z")
    async with finance.snapshot_of(firm.service) as snapshot:
        plan = await closing.plan_close(snapshot, parse_period("2024-03-01", ""), "test", "Ann")
    await firm.do(replace(plan, proof=plan.proof.model_copy(update=forge(plan.proof))))
    offline = verify_export(await exported(firm, tmp_path / "books"), period="2024-03-01")
    assert (kinds(offline.result), offline.proof) == (["wrong_proof_of_funds"], None)
    live = await verify_shards([each.database for each in firm.service.shards])
    assert kinds(live) == ["wrong_proof_of_funds"]
