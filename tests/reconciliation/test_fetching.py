"""Fetching from outside. The service fetches by itself only at its start, and then each hour."""

from decimal import Decimal

import pytest

from tests.api.console.support import first_admin
from tests.devtools.sandbox.process import SandboxProcess
from tests.reconciliation.support import Sheet, send, upload
from tests.site import Site, eventually


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("site"), sandbox, postgres) as site,
    ):
        with site.edit() as settings:
            for name in sandbox.providers:
                settings["providers"][name]["fetch"] = True
            settings["finance"] = {"auto_close": True, "auto_close_after_seconds": 86_400}
            settings["providers"]["alpha"]["fetch_every_seconds"] = 0.2
        site.serve()
        yield site


def fetch(site, provider, *options, status=0):
    return site.json("fetch", "now", "--provider", provider, *options, status=status)


def held_at(site, provider):
    """What the provider has settled and not paid out, and what it has paid out, in dollars."""
    query = """SELECT coalesce(sum(net), 0), coalesce(-sum(net) FILTER (WHERE kind = 'payout'), 0)
        FROM settlement_lines WHERE provider = %s AND currency = 'USD'"""
    return site.sql(query, provider)[0]


def wait_until_batched(site, provider):
    unbatched = "SELECT 1 FROM settlement_lines WHERE provider = %s AND batch IS NULL"
    eventually(lambda: held_at(site, provider)[0] == 0 and not site.sql(unbatched, provider))


def test_stripes_lines_and_payout_come_by_themselves_and_count_once_with_a_later_file(site, shop):
    site.sandbox.post("alpha/settlement", currency="USD", rates={"JPY": "0.0065"})
    sale = shop.charge(10_000)
    shop.refund(sale, 2_500)
    shop.wait_for(sale, amount_refunded=2_500)
    yen = shop.charge(10_000, "JPY")
    eventually(lambda: (shop.balance(), shop.balance("JPY")) == ((0, 7_500, 0), (0, 10_000, 0)))

    history = site.sandbox.settle("alpha", "balance_history")
    wait_until_batched(site, "alpha")

    payout, *others = Sheet(history).rows
    assert held_at(site, "alpha") == (0, -100 * Decimal(payout["Net"]))
    converted = "SELECT currency, gross, fee FROM settlement_lines WHERE payment_id = %s"
    assert site.sql(converted, yen["id"]) == [("USD", 6_500, 153)]
    again = upload(site, "alpha", history)
    assert (again["matched"], again["already_seen"]) == (0, 1 + len(others))
    assert site.admin.get("/v1/cases")["data"] == []


def test_a_file_that_came_first_is_not_booked_again_and_a_long_list_outlasts_429s(site, shop):
    for payment in [shop.pay(1_000, via=["beta"]) for _ in range(101)]:
        shop.wait_for(payment, "captured")
    upload(site, "beta", report := site.sandbox.settle("beta"))
    site.sandbox.post("beta/rate_limit_reports", count=2)

    assert fetch(site, "beta")["failures"] == []

    wait_until_batched(site, "beta")
    assert held_at(site, "beta") == (
        0,
        100 * sum(Decimal(row["net"]) for row in Sheet(report).rows),
    )
    assert shop.balance() == (0, 101_000, 0)


def test_nothing_is_released_before_it_is_available_even_by_a_file(site, shop):
    site.sandbox.post("alpha/settlement", available_after_seconds=86_400)
    waiting = shop.charge(3_000)
    site.sandbox.post("alpha/settlement")
    shop.charge(500)
    eventually(lambda: shop.balance() == (3_000, 500, 0))

    file = (
        "balance_transaction_id,available_on_utc,currency,gross,fee,net,reporting_category,"
        f"source_id\ntxn_1,2099-01-01,usd,30.00,0.76,29.24,charge,{site.charges(waiting)[0]['id']}\n"
    )
    outcome = upload(site, "alpha", file)

    assert outcome["lines"] == 0 and "not available yet" in outcome["notes"][0]
    assert shop.balance() == (3_000, 500, 0)


def test_pending_money_is_released_once_it_is_available(site, shop):
    site.sandbox.post("alpha/settlement", available_after_seconds=1.5)
    sale = shop.charge(700)
    site.sandbox.post("alpha/settlement")

    eventually(lambda: shop.balance() == (0, 700, 0))

    query = """SELECT claimed_at, (SELECT created_at FROM payments WHERE id = payment_id)
        FROM settlement_lines WHERE payment_id = %s"""
    ((claimed_at, created_at),) = site.sql(query, sale["id"])
    assert claimed_at >= (created_at + 1_500_000) // 10**6 * 10**6


def test_a_cursor_that_is_ahead_of_the_log_is_taken_back(site, shop):
    """As after a promotion that kept the table's last change, and lost the log's."""
    eventually(
        lambda: not site.sql("SELECT 1 FROM fetches WHERE provider = 'beta' AND read_at IS NULL")
    )
    shop.charge(900, via=["beta"])
    site.sql("UPDATE fetches SET due_at = NULL, file_id = 'fil_lost' WHERE provider = 'beta'")

    fetch(site, "beta")

    eventually(lambda: shop.balance() == (0, 900, 0))


def test_adyens_reports_are_downloaded_even_if_a_webhook_is_lost(site, shop):
    site.sandbox.post("gamma/settlement", currency="USD", rates={"EUR": "1.1"})
    reports = []
    for is_lost in (False, True, False):
        shop.charge(1_000, "EUR", via=["gamma"])
        site.sandbox.wait_for_webhooks("gamma")
        site.sandbox.delivery("gamma", drop=is_lost)
        reports.append(site.sandbox.settle("gamma"))
        site.sandbox.delivery("gamma", drop=False)
        if len(reports) == 1:
            eventually(lambda: shop.balance("EUR") == (0, 1_000, 0))

    eventually(lambda: shop.balance("EUR") == (0, 3_000, 0))
    eventually(lambda: held_at(site, "gamma") == (0, 3 * (1_100 - 40)))
    assert upload(site, "gamma", reports[1])["already_seen"] == 2


def test_a_failure_shows_everywhere_until_it_is_given_up(site):
    name = "settlement_detail_report_batch_900.csv"
    failure = f"GammaECOM/{name}: Adyen has no such report (HTTP 404)."
    gauge = 'counterfoil_automatic_work_waiting{provider="gamma",work="fetch"}'

    assert fetch(site, "gamma", "--report", name, status=1)["failures"] == [failure]

    assert failure in site.run("status", status=1).stdout
    assert site.admin.get("/v1/status")["automatic_work"][0]["reasons"] == [failure]
    assert "automatic_work" not in site.merchant().get("/v1/status")
    assert f"{gauge} 1.0" in site.admin.http.get("/metrics").text
    operator = first_admin(site)
    assert failure in operator.read("") and failure in operator.read("/reconciliation")
    found = site.json("doctor", status=1)["findings"]
    assert any(failure in each["detail"] for each in found if each["status"] == "fault")
    assert [each["status"] for each in found if each["check"].startswith("fetch ")] == ["ok"] * 3

    site.run("fetch", "skip", f"GammaECOM/{name}", "--provider", "gamma", "--why", "A typo")
    assert site.admin.get("/v1/status")["automatic_work"] == []
    assert f"{gauge} 0.0" in site.admin.http.get("/metrics").text


def test_the_day_that_closes_next_is_shown(site):
    assert " is next, from " in site.run("status").stdout
    assert " is next. From " in first_admin(site, "closer").read("/close")


def test_a_file_with_an_unreadable_available_on_is_refused_whole(site):
    rows = (f"txn_f{n},{'2024-03-01' if n < 600 else 'soon'},usd,-1,0,-1,fee" for n in range(601))
    header = "balance_transaction_id,available_on_utc,currency,gross,fee,net,reporting_category"

    refusal = send(site, "alpha", "\n".join([header, *rows, ""]))

    assert "line 602: available_on_utc 'soon' is not a date" in refusal.json()["detail"]
    assert site.sql("SELECT id FROM settlement_files WHERE lines = 601") == []
