"""A shortfall from outside: its metric, its pages, and the payout batch that it holds up."""
# ruff: noqa: F811

import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from api.console import charts
from tests.api.console.test_browser import confirm, enter, page, pytestmark, tab  # noqa: F401
from tests.devtools.sandbox.process import SandboxProcess
from tests.finance.bank.support import ACCOUNTS
from tests.finance.served import make_batch, payee, payout
from tests.site import Site, checked, eventually


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    """The bank has 100.00 USD. The provider's fee on a sale is more, and the seller pays none."""
    folder, cut_over = tmp_path_factory.mktemp("funds"), datetime.now(UTC) - timedelta(9)
    account = {"currency": "USD", "cut_over": str(cut_over.date()), "opening_balance": 10_000}
    with SandboxProcess() as sandbox, Site(folder, sandbox, postgres) as site:
        with site.edit() as settings:
            settings["bank_accounts"] = {"main": ACCOUNTS["main"] | account}
        site.serve()
        shop, _ = payee(site, 900_000)
        checked(payout(shop, 25_000))
        # The funds are checked at the start, and then only once a minute.
        site.server.stop()
        site.serve()
        yield site
        assert [error for server in site.servers for error in server.errors()] == []


def test_a_shortfall_is_a_metric_and_leads_from_the_overview_to_its_proof(site, root, page):
    metric = r'^counterfoil_funds_shortfall\{currency="USD"\} [1-9]'
    eventually(lambda: re.search(metric, site.admin.http.get("/metrics").text, re.MULTILINE))
    [funds] = site.admin.get("/v1/reports/funds")["data"]
    assert (funds["owed"], funds["at_bank"]) == (900_000, 10_000)

    enter(page, root, "viewer", "")
    page.get_by_role("link", name="See the proof of funds").click()
    expect(page.get_by_role("alert")).to_contain_text("of what merchants are owed is not there")
    expect(page.get_by_role("table", name="Proof")).to_contain_text("\N{MINUS SIGN}9,000.00")
    page.get_by_role("group", name="The surplus by day").locator(".column").nth(-4).click()
    expect(page.get_by_text("at the end of")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    assert root.http.get("/console/funds?day=2999-01-01").status_code == 422


def test_the_approver_of_a_batch_is_told_what_the_bank_lacks(site, root, page):
    number, told = make_batch(site), "it is 150.00 USD short"
    assert site.admin.get(f"/v1/payout-batches/{number}")["bank_shortfall"] == 15_000
    assert told in site.run("payouts", "show", str(number)).stdout
    enter(page, root, "finance", f"/payouts/batch-{number}")
    page.get_by_role("button", name="Approve").click()
    confirm(page, "Approve", preview=told)
    expect(page.get_by_role("button", name="Export for the bank")).to_be_visible()


@given(st.lists(st.integers(-(10**15), 10**15), min_size=4, max_size=6))
def test_a_chart_of_amounts_has_room_for_each_and_a_line_at_zero(amounts):
    chart = charts.amount_lines(list(map(str, amounts)), {"Surplus": amounts}, str, str)
    assert "0" in [text for _, text in chart.grid]
    assert all(-0.01 < y < chart.height + 0.01 for mark in chart.marks for y in (mark.y1, mark.y2))
