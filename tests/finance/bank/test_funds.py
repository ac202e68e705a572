"""The proof of funds against the bank's statements, and batches that its balance does not cover."""

import json
import re
from datetime import date

import pytest
from typer.testing import CliRunner

from api.cli import build_app
from domain.core.ids import HOUSE
from domain.core.refusals import RefusalError
from domain.ledger import chart
from domain.ledger.entries import move
from finance.reports import funds
from service.workers.bank import bank_importer
from tests.finance.bank.support import OUR_IBAN
from tests.finance.support import ANN, BOB, at
from tests.finance.test_proof_of_funds import exported
from tests.reconciliation.readers.bank.samples import mt940_of

MAIN = chart.bank("main")


async def import_statement(treasury, day, opening, *amounts):
    text = mt940_of(opening, amounts).replace("12030000/202051", OUR_IBAN)
    path = treasury.folder / f"{day}.sta"
    path.write_text(text.replace("2503040304", f"24030{day}").replace("250304", f"24030{day}"))
    await bank_importer(treasury.firm.service, "test").take([(path, path.name)])


async def in_euros(firm, report, names, day=None):
    rows = await firm.report(report, day=day and date(2024, 3, day))
    [row] = [each for each in rows if each["currency"] == "EUR"]
    return [row[name] for name in names.split()]


async def test_only_what_a_statement_shows_is_at_the_bank_and_a_close_freezes_that(firm, treasury):
    figures = "owed at_bank on_its_way_in unmatched_credits surplus statement_day"
    await firm.post(await firm.merchant(), move(900, "EUR", debit=MAIN, credit=chart.AVAILABLE))
    assert await in_euros(firm, funds.funds, figures) == [900, 0, 900, 0, 0, None]
    assert await in_euros(firm, funds.outstanding_items, "date amount") == ["2024-03-01", 900]

    firm.set_time("2024-03-02T12:00Z")
    await import_statement(treasury, 1, 5_000)
    assert (await firm.close("2024-03-01")).closed
    frozen = [900, 5_000, 900, 0, 5_000, "2024-03-01"]
    assert await in_euros(firm, funds.funds, figures, day=1) == frozen

    # A credit and a debit come that nobody knows. Then a statement is missing.
    firm.set_time("2024-03-05T12:00Z")
    await import_statement(treasury, 2, 5_000, 70, -30)
    await import_statement(treasury, 4, 5_000)
    late = move(11, "EUR", debit=MAIN, credit=chart.ADJUSTMENTS)
    await firm.post(HOUSE, late, effective_at=at("2024-03-01T15:00Z"))
    assert await in_euros(firm, funds.funds, figures, day=1) == frozen
    second = [900, 5_040, 911, 70, 4_981, "2024-03-02"]
    assert await in_euros(firm, funds.funds, figures, day=3) == second
    assert await in_euros(firm, funds.funds, "at_bank surplus") == [5_000, 4_941]
    reconciled = "bank_balance on_its_way_in cash_book unexplained"
    assert await in_euros(firm, funds.bank_reconciliation, reconciled, 2) == [5_040, 911, 5_951, 0]
    assert await in_euros(firm, funds.bank_reconciliation, reconciled) == [5_000, 911, 5_951, -40]

    books = str(await exported(firm, treasury.folder / "books"))
    offline = ["audit", "verify-export", books, "--closed", "2024-03-01"]
    document = json.loads(CliRunner().invoke(build_app("audit"), [*offline, "--json"]).stdout)
    assert document["problems"] == []
    assert document["funds"] == await firm.report(funds.funds, day=date(2024, 3, 1))
    assert re.search(r"At bank +50\.00 EUR", CliRunner().invoke(build_app("audit"), offline).stdout)


async def test_what_comes_after_a_days_close_is_reconciled_as_booked_later(firm, treasury):
    firm.set_time("2024-03-04T12:00Z")
    await import_statement(treasury, 1, 5_000)
    assert (await firm.close("2024-03-03")).closed
    await import_statement(treasury, 2, 5_000, -30)
    figures = "bank_balance booked_later cash_book unexplained"
    assert await in_euros(firm, funds.bank_reconciliation, figures, 2) == [4_970, -30, 5_000, 0]
    assert await in_euros(firm, funds.funds, "surplus", 2) == [5_000]


async def results(treasury):
    return [(each["result"], each["bank_shortfall"]) for each in await treasury.export()]


async def test_a_batch_that_the_balance_does_not_cover_needs_an_approver_who_is_told(
    firm, treasury
):
    payouts, seller = firm.payout_service, await treasury.seller("EUR")
    firm.set_time("2024-03-05T12:00Z")
    await import_statement(treasury, 1, 1_000)
    await firm.payout(seller, 700, "EUR")
    assert await results(treasury) == [("written", None)]

    # The first batch is at the bank, and will take most of the balance.
    await firm.payout(seller, 500, "EUR")
    assert [each.bank_shortfall for each in await payouts.preview_gather(ANN)] == [200]
    assert await results(treasury) == [("awaiting_approval", 200)]
    with pytest.raises(RefusalError, match=r"2\.00 EUR short"):
        await payouts.export(ANN, 2)

    await import_statement(treasury, 2, 1_000, -10)
    with pytest.raises(RefusalError, match=r"2\.10 EUR short"):
        await payouts.approve(BOB, 2)
    assert (await payouts.approve(BOB, 2))["bank_shortfall"] == 210

    await import_statement(treasury, 3, 990, -20)
    assert await results(treasury) == [("awaiting_approval", 230)]
    await payouts.approve(BOB, 2)
    assert await results(treasury) == [("written", 230)]

    await firm.payout(seller, 100, "EUR")
    assert await results(treasury) == [("awaiting_approval", 100)]
    await import_statement(treasury, 4, 970, 330)
    assert await results(treasury) == [("written", None)]
