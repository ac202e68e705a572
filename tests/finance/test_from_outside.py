"""Finance's day with real processes: the API, the command line and the sandbox's files."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from domain.ledger import AVAILABLE, PENDING, RESERVED
from reconciliation.reports.beancount import account_name
from reconciliation.reports.settlement import working_days_after
from tests.finance.support import IBAN, beancount_balances, net, rows_of
from tests.reconciliation.support import upload
from tests.site import checked


def settle(site, provider, text=None):
    upload(site, provider, text or site.sandbox.settle(provider))


@pytest.fixture(scope="module")
def shops(shared_site):
    """Three merchants, made with only a name, with 50.00 USD available each."""
    shops = [shared_site.merchant() for _ in range(3)]
    for shop in shops:
        shop.charge(5_000)
    settle(shared_site, "alpha")
    return shops


@pytest.fixture(scope="module")
def finance(shared_site):
    issued = checked(shared_site.admin.post("/v1/keys", {"role": "finance"}))
    return shared_site.client(issued["api_key"])


def payout(shop, amount, key=None):
    return shop.post("/v1/payouts", {"amount": amount, "currency": "usd"}, key)


def test_payouts_at_once_never_overdraw_and_wait_visibly_for_bank_details(site, shops, finance):
    shop = shops[0]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda n: payout(shop, 1_000, f"key-{n // 2}"), range(12)))
    assert sorted(answer.status_code for answer in answers) == [201] * 10 + [409] * 2
    assert sum("Idempotent-Replayed" in answer.headers for answer in answers) == 5
    assert shop.balance() == (0, 0, 5_000)

    accepted = next(answer for answer in answers if answer.is_success)
    made = accepted.json()
    assert (made["amount"], made["status"], made["held_for"]) == (
        1_000,
        "pending",
        "no_beneficiary",
    )
    assert shop.get(f"/v1/payouts/{made['id']}") == made
    assert made in shop.everything("/v1/payouts")
    reused = payout(shop, 999, accepted.request.headers["Idempotency-Key"])
    assert (reused.status_code, reused.json()["code"]) == (422, "idempotency_key_reused")
    assert [payout(shop, amount).status_code for amount in (0, -1, 1.5)] == [422] * 3
    assert shops[1].http.get(f"/v1/payouts/{made['id']}").status_code == 404
    assert shops[1].post(f"/v1/payouts/{made['id']}/cancel").status_code == 404

    held = finance.get("/v1/reports/payouts", merchant_id=shop.id, stage="requested")["data"]
    assert [row["held_for"] for row in held] == ["no_beneficiary"] * 5
    canceled = checked(shop.post(f"/v1/payouts/{made['id']}/cancel"))
    assert (canceled["status"], shop.balance()) == ("failed", (0, 1_000, 4_000))


def test_a_payout_goes_to_the_bank_and_comes_back_by_command(site, shops):
    shop, details, out = shops[1], site.root / "bank.toml", site.root / "out"
    made = checked(payout(shop, 3_000))
    give = ("beneficiary", "set", shop.id, "usd", details, "--by", "Ann")
    details.write_text(f'name = "Shop"\niban = "{IBAN[:-1]}1"\n')
    assert site.run(*give, status=2).stderr == (
        "iban: is not an IBAN: its check digits do not match\n"
    )
    details.write_text(f'\ufeffname = "Shop"\r\niban = "{IBAN}"\r\n')
    site.run(*give)

    assert "30.00 USD in 1 payouts: written" in (
        site.run("payouts", "export", "--by", "Ann", "--out", out).stdout
    )
    (file,) = out.iterdir()
    ((row),) = rows_of(file.read_text())
    assert (row["payout_id"], row["amount"], row["iban"]) == (made["id"], "30.00", IBAN)
    again = site.admin.post(f"/v1/payout-batches/{row['batch']}/export", {"by": "Bob"})
    assert (again.content, again.headers["Idempotent-Replayed"]) == (file.read_bytes(), "true")

    today = datetime.now(UTC).date()
    site.run("payouts", "mark", "paid", "--batch", row["batch"], "--date", today, "--by", "Ann")
    assert shop.get(f"/v1/payouts/{made['id']}")["status"] == "succeeded"
    assert shop.balance() == (0, 2_000, 0)
    marks = site.json("payouts", "mark", "returned", made["id"], "pyo_x", "--by", "Ann", status=1)
    assert (marks["marked"][0]["stage"], marks["refused"][0]["code"]) == ("returned", "not_found")
    assert shop.balance() == (0, 5_000, 0)
    assert IBAN not in site.server.log.read_text()


def test_a_large_batch_is_made_approved_and_answered_through_the_api(site, finance):
    shop, admin = site.merchant(), site.admin
    shop.charge(20_000, "EUR", via=("beta",))
    settle(site, "beta")
    checked(shop.post("/v1/payouts", {"amount": 20_000, "currency": "EUR"}))
    path = f"/v1/merchants/{shop.id}/beneficiaries/eur"
    body = {"by": "Ann", "account": {"name": "Shop", "iban": IBAN}}
    assert [who.http.put(path, json=body).status_code for who in (shop, finance)] == [403, 403]
    assert checked(admin.http.put(path, json=body))["data"][0]["account_ends_in"] == "3000"

    (batch,) = checked(admin.post("/v1/payout-batches", {"by": "Ann"}))["data"]
    path = f"/v1/payout-batches/{batch['number']}"
    assert admin.post(f"{path}/export", {"by": "Ann"}).json()["code"] == "approval_needed"
    assert admin.post(f"{path}/approve", {"by": "ANN"}).status_code == 403
    assert finance.post(f"{path}/approve", {"by": "Bob"}).status_code == 403
    assert IBAN not in json.dumps([finance.get(path), finance.get("/v1/payout-batches")])
    assert checked(admin.post(f"{path}/approve", {"by": "Bob"}))["stage"] == "ready"
    assert rows_of(admin.post(f"{path}/export", {"by": "Ann"}).text)[0]["amount"] == "200.00"
    outcome = {"by": "Ann", "batch": batch["number"], "outcome": "failed", "reason": "other"}
    assert checked(admin.post("/v1/payout-outcomes", outcome))["marked"][0]["status"] == "failed"
    assert shop.balance("EUR") == (0, 20_000, 0)


def test_reconciled_unreconciled_and_unsettled_money_stand_apart(site, finance):
    def summed(report, *columns, provider="alpha"):
        rows = finance.get(f"/v1/reports/{report}")["data"]
        ours = [row for row in rows if (row["provider"], row["currency"]) == (provider, "GBP")]
        return [sum(row[column] for row in ours) for column in columns]

    shop = site.merchant()
    shop.charge(10_000, "GBP"), shop.charge(4_000, "GBP")
    forecast = ("unsettled", "estimated_fees", "announced", "settled", "expected")
    assert summed("cash-forecast", *forecast) == [14_000, 328, 0, 0, 13_672]

    text = site.sandbox.settle("alpha")
    assert text.count(",40.00,") and text.count(",39.02,")
    settle(site, "alpha", text.replace(",40.00,", ",41.00,").replace(",39.02,", ",40.02,"))
    assert summed("reconciliation", "reconciled_lines", "gross", "fees", "reconciled") == [
        *(1, 10_000, 230, 9_770)
    ]
    assert summed("reconciliation", "unreconciled_lines", "unreconciled") == [1, 4_002]
    assert summed("providers", "contract_fees", "booked_fees") == [328, 230]
    assert summed("reconciliation", "unsettled_items", "unsettled") == [1, 4_000]
    assert summed("cash-forecast", *forecast) == [0, 0, 13_772, 0, 13_772]

    shop.charge(2_000, "GBP", via=("gamma",))
    site.sandbox.wait_for_webhooks("gamma")
    settle(site, "gamma")
    assert summed("reconciliation", "reconciled", "paid_out", provider="gamma") == [1_938, 1_938]
    assert summed("cash-forecast", "expected", provider="gamma") == [0]


def test_the_exported_journal_has_the_balances_of_the_api(site, shops, finance):
    shops[2].charge(700), checked(payout(shops[2], 1_234))
    balances = beancount_balances(site.run("export", "journal", "--format", "beancount").stdout)
    for shop in shops:
        names = (account_name(account, shop.id) for account in (PENDING, AVAILABLE, RESERVED))
        assert tuple(-100 * balances[name, "USD"] for name in names) == shop.balance()
    trial = net(finance.get("/v1/reports/trial-balance")["data"])
    assert trial == net(site.json("report", "trial-balance")["data"])
    for (account, currency), amount in trial.items():
        assert account.startswith("merchant_") or (
            100 * balances[account_name(account, ""), currency] == amount
        )
    rows = rows_of(site.run("export", "journal", "--format", "csv").stdout)
    assert sum(Decimal(row["amount"]) for row in rows if row["account"] == RESERVED) == (
        Decimal(trial[RESERVED, "USD"]) / 100
    )
    closing = shops[2].get("/v1/statement")["data"][-1]
    assert (closing["pending"], closing["available"], closing["reserved"]) == (700, 3_766, 1_234)


def test_a_day_is_closed_by_command_and_by_api(site, finance):
    today = datetime.now(UTC).date()
    assert "does not end until" in site.run("close", "day", today + timedelta(1), status=2).stderr
    assert site.json("close", "month", "2024-02")["ends_at"] == "2024-03-01T00:00:00.000000Z"
    body = {"period": "2024-03-01", "by": "Ann"}
    assert finance.post("/v1/periods", body).status_code == 403
    assert checked(site.admin.post("/v1/periods", body))["closed_by"] == "Ann"
    assert finance.get("/v1/periods/2024-02")["data"] == []
    assert finance.http.get("/v1/periods/2024-01").status_code == 404
    assert finance.get("/v1/reports/trial-balance", period="2024-03-01")["closed"]
    assert site.json("close", "verify")["ok"]
    assert site.json("audit", "verify")["problems"] == []


REPORTS = ["trial-balance", "reconciliation", "cash-forecast", "providers", "failover", "payouts"]


@pytest.mark.parametrize("report", REPORTS)
def test_a_report_is_the_same_in_each_format_and_closed_to_merchants(shops, finance, report):
    path = f"/v1/reports/{report}"
    count = len(finance.get(path)["data"])
    assert len(rows_of(finance.http.get(path, params={"format": "csv"}).text)) == count
    table = finance.http.get(path, params={"format": "table"}).text
    assert len(table.partition("---\n")[2].splitlines()) == count
    assert shops[0].http.get(path).status_code == 403


@pytest.mark.parametrize(
    ("query", "status"),
    [
        ("trial-balance?period=2024-02-30", 422),
        ("trial-balance?period=2024-02&at=2024-02-01T00:00:00Z", 422),
        ("trial-balance?at=0001-01-01T00:00:00%2B14:00", 422),
        ("trial-balance?at=9999-12-31T23:59:59-14:00", 422),
        ("journal?from=2024-03&to=2024-02", 422),
        ("journal?form=2024-03", 422),
        ("journal?from=1970-01&to=2999-12&format=beancount", 200),
        ("statement?merchant_id=house", 404),
        ("statement?merchant_id=mer_ff0000000001", 404),
    ],
)
def test_an_odd_query_gets_a_plain_answer(finance, query, status):
    assert finance.http.get(f"/v1/reports/{query}").status_code == status


def test_a_merchants_pricing_keeps_its_failover_choice(site):
    shop = site.merchant(pricing={"percent": "1", "pass_on_failover": True})
    assert site.admin.get(f"/v1/merchants/{shop.id}")["pricing"]["pass_on_failover"] is True
    site.sandbox.fault("alpha", "down")
    shop.charge(5_000, via=("alpha", "beta"))
    (row,) = site.admin.get("/v1/reports/failover", merchant_id=shop.id)["data"]
    assert (row["passed_on"], shop.balance()) == (55, (4_895, 0, 0))


@pytest.mark.parametrize(
    ("day", "count", "due"), [(4, 2, 6), (7, 2, 11), (8, 0, 8), (9, 0, 11), (9, 1, 11), (4, 5, 11)]
)
def test_money_is_expected_on_working_days(day, count, due):
    assert working_days_after(date(2024, 3, day), count) == date(2024, 3, due)
