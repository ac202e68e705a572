"""Reading what is settled: pending money, converted money, and Adyen's downloads."""

import csv
import io
import json

import pytest

from devtools.sandbox.wire import Request
from tests.devtools.sandbox.bench import Bench

REPORT = "/reports/download/MerchantAccount/GammaECOM/settlement_detail_report_batch_1.csv"


def settled(bench):
    return list(csv.DictReader(io.StringIO(bench.control("POST", "settle").body.decode())))


def test_a_capture_is_paid_out_only_once_it_is_available():
    alpha = Bench("alpha")
    alpha.control("POST", "settlement", available_after_seconds=60)
    alpha.pay()

    (pending,) = alpha.get("/v1/balance_transactions")["data"]
    assert (pending["status"], pending["available_on"]) == ("pending", alpha.now + 60)
    assert alpha.get("/v1/balance")["pending"][0]["amount"] == 968
    assert settled(alpha) == []

    alpha.wait(60)
    assert alpha.get("/v1/balance_transactions")["data"][0]["status"] == "available"
    assert [row["net"] for row in settled(alpha)] == ["9.68"]


def test_stripe_converts_a_charge_and_takes_its_fee_on_the_result():
    alpha = Bench("alpha")
    alpha.control("POST", "settlement", currency="USD", rates={"JPY": "0.0065"})
    alpha.pay(amount=10_000, currency="JPY")

    (found,) = alpha.get("/v1/balance_transactions")["data"]
    shown = [found[name] for name in ("currency", "amount", "fee", "exchange_rate")]
    assert shown == ["usd", 6500, 153, 0.65]
    (row,) = settled(alpha)
    assert (row["net"], row["customer_facing_amount"]) == ("63.47", "10000")
    assert alpha.get("/v1/payouts")["data"][0]["amount"] == 6347


def test_adyen_converts_a_charge_and_pays_out_the_result():
    gamma = Bench("gamma")
    gamma.control("POST", "settlement", currency="EUR", rates={"JPY": "0.006"})
    gamma.pay(amount=10_000, currency="JPY")

    sale, payout = settled(gamma)
    columns = ("Gross Currency", "Gross Credit (GC)", "Exchange Rate", "Net Credit (NC)")
    assert [sale[name] for name in columns] == ["JPY", "10000", "0.006", "58.38"]
    assert (payout["Net Currency"], payout["Net Debit (NC)"]) == ("EUR", "58.38")


@pytest.mark.parametrize(
    "terms",
    [{"currency": "XXQ"}, {"rates": {"EUR": "1"}}, {"currency": "USD", "rates": {"EUR": "0"}}],
)
def test_terms_that_cannot_be_kept_are_refused(terms):
    assert Bench("alpha").control("POST", "settlement", **terms).status == 409


def test_transactions_of_an_unknown_payout_are_an_error():
    refusal = Bench("alpha").get("/v1/balance_transactions", payout="po_none")
    assert refusal["error"]["param"] == "payout"


def test_a_report_is_announced_and_only_the_report_user_may_download_it():
    gamma = Bench("gamma")
    provider = gamma.provider
    gamma.control("POST", "webhooks", name="a", url="http://127.0.0.1/", types=["REPORT_AVAILABLE"])
    gamma.pay()
    report = gamma.control("POST", "settle").body

    def get(key, path=REPORT):
        return provider.receive(Request("GET", path, headers={"x-api-key": key})).response

    ((_, webhook),) = provider.backend.outbox.take()
    (item,) = json.loads(webhook.render()[1])["notificationItems"]
    assert item["NotificationRequestItem"]["reason"] == f"http://127.0.0.1{REPORT}"
    assert get(provider.report_api_key).body == report
    assert [get(key).status for key in ("wrong", provider.api_key)] == [401, 403]
    assert get(provider.report_api_key, REPORT.replace("_1.", "_2.")).status == 404
    gamma.control("POST", "rate_limit_reports", count=1)
    assert [get(provider.report_api_key).status for _ in range(2)] == [429, 200]
