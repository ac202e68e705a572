"""The cash forecast, the providers report and the statements all agree with the journal."""

from collections import Counter

import pytest

from domain.core.ids import book_of, derive_id
from domain.merchants.pricing import Pricing
from domain.payments.operation_commands import RefundPayment
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import DisputeEvent, DisputeMovement
from domain.payments.request import MethodChoice
from domain.payouts.commands import ReportedOutcome
from domain.settlement.allocation import Target
from domain.settlement.claiming import ClaimLines, ImportedLine
from finance.reports import costs, statements
from finance.reports.balances import trial_balance
from finance.reports.calendar import Span, parse_span
from finance.reports.forecast import CASH_FORECAST, cash_forecast
from finance.reports.journal import postings
from infra.security.beneficiaries import BankDetails
from service.workers.settlement import line_poster_for
from tests.finance.support import ANN, IBAN, net
from tests.reconciliation.memory import line

AT_PROVIDER = ("receivable", "settled", "reserve", "transfers")


async def settle(firm, *lines):
    """Each is a line of provider `a`, or a payment's id and a line."""
    pairs = [(None, each) if len(each) > 2 else each for each in lines]
    imported = tuple(ImportedLine(each, firm.clock(), to and Target(to)) for to, each in pairs)
    claims = await firm.do(ClaimLines(provider="a", file_id="", lines=imported))
    await line_poster_for(firm.service, "a").post(c.to_post for c in claims if c.to_post)


async def refund(firm, payment_id, amount, ref):
    refund_id = derive_id("ref", book_of(payment_id), ref)
    await firm.do(RefundPayment(payment_id=payment_id, operation_id=refund_id, amount=amount))
    await firm.answer(payment_id, "approved", provider_ref=ref)


async def charge_back(firm, payment_id, amount):
    ((attempt_id,),) = await firm.sql(
        "SELECT id FROM attempts WHERE payment_id = %s AND action = 'authorize'", payment_id
    )
    moved = (DisputeMovement(key="txn_1", amount=amount),)
    report = DisputeEvent(
        dispute_ref="dp_1", status="open", stage=1, amount=amount, currency="USD", movements=moved
    )
    await firm.do(ApplyProviderEvent(attempt_id=attempt_id, provider="a", report=report))


async def forecast(firm):
    """Its sums by column and currency, once they are seen to be the trial balance's."""
    sums, in_journal = Counter(), Counter()
    for row in await firm.report(cash_forecast):
        for column in CASH_FORECAST.columns[3:]:
            sums[column.name, row["currency"]] += row[column.name]
        in_journal[row["provider"], row["currency"]] += row["in_journal"]
    for (account, currency), amount in net(await firm.report(trial_balance)).items():
        group, _, provider = account.partition(":")
        if group.removeprefix("provider_") in AT_PROVIDER:
            in_journal[provider, currency] -= amount
    assert not any(in_journal.values()), in_journal
    return {key: amount for key, amount in sums.items() if amount and key[0] != "in_journal"}


@pytest.fixture
async def book(firm):
    """On Friday: sales, a refund, a chargeback, a conversion, fees, a reserve and two payouts."""
    book = await firm.merchant(pricing=Pricing(rate_ppm=30_000))
    sold, disputed = await firm.charge(book, 10_000), await firm.charge(book, 4_000)
    abroad = await firm.charge(book, 5_000, "EUR")
    await firm.charge(await firm.merchant("Other"), 2_000)
    await firm.answer(await firm.pay(book, 7_000, capture="manual"), "approved", provider_ref="x")
    await refund(firm, sold, 1_000, "re_1")
    await charge_back(firm, disputed, 4_000)
    in_euros = {"presentment_amount": 5_000, "presentment_currency": "EUR"}
    await settle(
        firm,
        (sold, line("capture", 10_000, 230)),
        (sold, line("refund", -1_000, provider_ref="re_1")),
        (disputed, line("capture", 4_000, 98)),
        (disputed, line("chargeback", -4_000, 1_500, provider_ref="dp_1")),
        (abroad, line("capture", 5_500, 131, **in_euros)),
        line("fee", -200),
        line("reserve", -1_000),
        line("transfer", -300),
        line("payout", -6_000, payout_date="2024-03-04"),
    )
    await firm.payout_service.set_beneficiary(ANN, book, "USD", BankDetails(name="Shop", iban=IBAN))
    payout = await firm.payout(book, 3_000)
    (batch,) = [batch async for batch in firm.payout_service.gather(ANN)]
    await firm.payout_service.export(ANN, batch.number)
    await firm.outcomes.mark(ANN, [payout], ReportedOutcome("paid"))
    return book


async def test_the_forecast_accounts_for_all_that_the_journal_has_at_providers(firm, book):
    still_there = {
        ("settled", "USD"): 5_041,
        ("unsettled", "USD"): 2_000,
        ("estimated_fees", "USD"): 54,
        ("held_back", "USD"): 1_300,
    }
    coming = {("announced", "USD"): 6_000, ("expected", "USD"): 12_987}
    assert await forecast(firm) == still_there | coming
    firm.set_time("2024-03-06T12:00Z")
    late = {("expected", "USD"): 5_041, ("overdue", "USD"): 1_946}
    assert await forecast(firm) == still_there | late


async def test_the_forecast_estimates_each_methods_own_fee(firm):
    book = await firm.merchant()
    await firm.charge(book, 2_000, "EUR")
    for _ in range(2):
        await firm.charge(book, 50_000, "EUR", method=MethodChoice(type="ideal"))
    assert (await forecast(firm))["estimated_fees", "EUR"] == 54 + 2 * 29


async def test_a_payout_that_has_a_date_and_no_line_stays_in_the_forecast(firm):
    sold = await firm.charge(await firm.merchant(), 1_000)
    await settle(firm, (sold, line("capture", 1_000, 32, batch="po_1", payout_date="2024-03-04")))
    assert await forecast(firm) == {("announced", "USD"): 968, ("expected", "USD"): 968}
    firm.set_time("2024-03-05T12:00Z")
    assert await forecast(firm) == {("presumed_paid", "USD"): 968}
    await settle(firm, line("payout", -968, batch="po_1", payout_date="2024-03-04"))
    assert await forecast(firm) == {}


async def test_each_line_with_a_case_stands_for_one_item_of_its_own_kind(firm):
    sold = await firm.charge(await firm.merchant(), 10_000)
    await settle(firm, (sold, line("capture", 10_000)))
    await refund(firm, sold, 1_000, "re_1"), await refund(firm, sold, 1_000, "re_2")
    await charge_back(firm, sold, 1_001)
    await settle(firm, *((sold, line("refund", -1_001, provider_ref=f"re_{n}")) for n in (1, 2)))
    assert await forecast(firm) == {
        ("settled", "USD"): 7_998,
        ("unsettled", "USD"): -1_001,
        ("expected", "USD"): 6_997,
        ("in_cases", "USD"): -2_000,
    }


async def test_the_providers_report_has_the_journals_figures_beside_its_approvals(firm, book):
    booked = Counter()
    for row in await firm.report(postings, span=Span()):
        if row["account"] == "provider_fees:a":
            booked["booked_fees", row["currency"]] += row["amount"]
        elif row["account"] == "provider_receivable:a":
            booked[row["kind"], row["currency"]] += abs(row["amount"])
    euros, dollars = await firm.report(costs.providers, span=Span())
    shown = ("captured", "refunded", "charged_back", "booked_fees")
    for row in (euros, dollars):
        kinds = ("capture", "refund", "chargeback", "booked_fees")
        assert [row[name] for name in shown] == [booked[kind, row["currency"]] for kind in kinds]
    assert [dollars[name] for name in ("volume", *shown)] == [23_000, 16_000, 1_000, 4_000, 2_159]
    assert [euros[name] for name in ("volume", *shown)] == [5_000, 5_000, 0, 0, 0]
    assert await firm.report(costs.providers, span=parse_span("2024-03-02", None)) == []


async def test_a_statement_has_gross_fees_and_net_and_its_totals_are_its_rows(firm, book):
    rows = await firm.report(statements.statement, book=book, span=Span())
    figures = ("gross", "fee", "net")
    moved = [row for row in rows if row["currency"] == "USD" and row["gross"]]
    assert [(row["kind"], *(row[name] for name in figures)) for row in moved] == [
        ("capture", 10_000, 300, 9_700),
        ("capture", 4_000, 120, 3_880),
        ("refund", -1_000, -30, -970),
        ("chargeback", -4_000, 0, -4_000),
        ("payout_paid", -3_000, 0, -3_000),
    ]
    totals = await firm.report(statements.statement_totals, book=book, span=Span())
    assert [(row["currency"], row["kind"], *(row[name] for name in figures)) for row in totals] == [
        ("EUR", "capture", 5_000, 150, 4_850),
        ("EUR", "total", 5_000, 150, 4_850),
        ("USD", "capture", 14_000, 420, 13_580),
        ("USD", "chargeback", -4_000, 0, -4_000),
        ("USD", "payout_paid", -3_000, 0, -3_000),
        ("USD", "refund", -1_000, -30, -970),
        ("USD", "total", 6_000, 390, rows[-1]["balance"]),
    ]
    text = await firm.render("csv", statements.statement, book=book, span=Span())
    released = (
        "date,kind,source,payment_id,reference,currency,fee,pending,available,reserved,balance"
    )
    assert text.splitlines()[0] == f"{released},gross,net,held"


async def test_debts_stand_apart_from_what_merchants_are_owed(firm):
    rich, poor, _ = [await firm.merchant(name) for name in ("Rich", "Poor", "Idle")]
    await firm.fund(rich, 900), await firm.fund(rich, -50, "EUR"), await firm.fund(poor, 500)
    await firm.payout(poor, 500)
    firm.set_time("2024-03-02T12:00Z")
    await firm.fund(poor, -200)

    async def balances(day=None):
        rows = await firm.report(statements.merchant_balances, day=day)
        return {(r["merchant_name"], r["currency"]): (r["owed"], r["debt"]) for r in rows}

    assert await balances() == {
        ("Rich", "EUR"): (0, 50),
        ("Rich", "USD"): (900, 0),
        ("Poor", "USD"): (500, 200),
        (None, "EUR"): (0, 50),
        (None, "USD"): (1_400, 200),
    }
    assert net(await firm.report(trial_balance))["bank", "USD"] == 1_400 - 200
    assert (await balances(parse_span("2024-03-01", None).first_day))[None, "USD"] == (1_400, 0)
