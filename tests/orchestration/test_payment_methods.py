"""iDEAL, Bancontact, SEPA debits and wallets at both protocols, from the request to the files."""

# ruff: noqa: F811

import json

import httpx
import pytest
from playwright.sync_api import expect

from tests.api.console.support import from_command_line
from tests.api.console.test_browser import pytestmark as needs_chromium
from tests.api.console.test_browser import tab  # noqa: F401
from tests.orchestration.test_with_the_sandbox import (  # noqa: F401
    both_protocols,
    browser,
    captured,
    checkout,
)
from tests.reconciliation.support import upload
from tests.site import checked, eventually

IBAN, FAILING, SLOW = "AT611904300234573201", "AT861904300235473202", "AT321904300235473204"
HOLDER, BROWSER = "Wilhelmina Quist", {"ip_address": "192.0.2.77", "user_agent": "Teapot/4.18"}


def body(kind, provider=None, amount=5_000, method=(), **fields):
    method = {"type": kind, "providers": provider and [provider], **dict(method)}
    fields = {"currency": "EUR", "return_url": "https://shop.invalid/back"} | fields
    return {"amount": amount, "payment_method": method, **fields}


def debit(provider=None, iban=IBAN, method=(), **fields):
    account = {"iban": iban, "account_holder": HOLDER, "mandate": BROWSER, **dict(method)}
    fields = {"shopper": {"email": "w@example.com"}} | fields
    return body("sepa_debit", provider, method=account, **fields)


def take(shop, asked, key=None):
    return checked(shop.post("/v1/payments", asked, key))


def at_the_bank(browser, payment, outcome="approve"):
    url = payment["next_action"]["url"]
    back = browser.post(url, data={"outcome": outcome}, follow_redirects=False)
    return dict(httpx.URL(back.headers["Location"]).params)


def kept(site, payment):
    return sum(each["captured"] - each["refunded"] for each in site.charges(payment))


def collected(site, shop, payment):
    """Stripe's bank takes its time over a debit, unless it is told to collect it."""
    if payment["attempts"][0]["provider"] == "alpha":
        (charge,) = eventually(lambda: site.charges(payment))
        site.sandbox.post(f"alpha/charges/{charge['id']}/collect")
    return shop.wait_for(payment, "captured")


def assert_it_reconciles(site, provider):
    site.sandbox.wait_for_webhooks(provider)
    assert upload(site, provider, site.sandbox.settle(provider))["cases"] == []


@both_protocols
def test_redirects_are_paid_refunded_and_settled(site, shop, browser, provider):
    for kind in ("ideal", "bancontact"):
        payment = take(shop, body(kind, provider))
        details = at_the_bank(browser, payment)
        # The other shopper never comes back, and the webhook has to do.
        if kind == "ideal":
            checked(shop.post(f"/v1/payments/{payment['id']}/complete", {"details": details}))
        paid = shop.wait_for(payment, "captured")
        assert (paid["payment_method"]["type"], paid["card"]) == (kind, None)
        shop.refund(payment, 1_000)
        shop.wait_for(payment, amount_refunded=1_000)
        assert kept(site, payment) == 4_000
    assert_it_reconciles(site, provider)
    assert shop.balance("EUR") == (0, 8_000, 0)


@both_protocols
def test_a_shopper_who_pays_after_the_end_is_refunded(site, shop, browser, provider):
    payment = take(shop, body("ideal", provider))
    at_the_bank(browser, payment, "fail")
    shop.wait_for(payment, "failed")
    at_the_bank(browser, payment)
    eventually(lambda: captured(site, payment) and not kept(site, payment))
    assert_it_reconciles(site, provider)
    assert (shop.read(payment)["status"], shop.balance("EUR")) == ("failed", (0, 0, 0))


def test_a_shopper_who_pays_in_two_tabs_is_charged_once(site, shop, browser):
    payment = take(shop, body("ideal", "gamma"))
    for outcome in ("approve", "again"):
        details = at_the_bank(browser, payment, outcome)
        checked(shop.post(f"/v1/payments/{payment['id']}/complete", {"details": details}))
    eventually(lambda: captured(site, payment) == [5_000] * 2 and kept(site, payment) == 5_000)
    assert_it_reconciles(site, "gamma")
    assert (shop.read(payment)["status"], shop.balance("EUR")) == ("captured", (0, 5_000, 0))


@both_protocols
def test_a_debit_stays_pending_once_settled_and_may_come_back(site, shop, provider):
    payment = collected(site, shop, take(shop, debit(provider, SLOW)))
    method = payment["payment_method"]
    assert (method["last4"], method["account_holder"]) == ("3204", HOLDER)
    assert method["release_at"] and method["mandate"].items() >= BROWSER.items()
    assert_it_reconciles(site, provider)
    assert shop.balance("EUR") == (5_000, 0, 0)

    (charge,) = site.charges(payment)
    site.sandbox.post(f"{provider}/charges/{charge['id']}/return")
    shop.wait_for(payment, amount_disputed=5_000)
    assert [each["status"] for each in shop.everything("/v1/disputes")] == ["lost"]
    assert_it_reconciles(site, provider)
    assert shop.balance("EUR")[0] == 0


def test_a_file_that_credits_a_pending_debit_does_not_pay_the_merchant(site, shop):
    good, bad = payments = [take(shop, debit("alpha", SLOW)) for _ in range(2)]
    assert shop.wait_for(good, reason="awaiting_bank")["status"] == "pending"
    assert shop.post(f"/v1/payments/{good['id']}/cancel").status_code == 409
    assert_it_reconciles(site, "alpha")
    assert shop.balance("EUR") == (0, 0, 0)
    site.run("audit", "verify")

    for payment, result in zip(payments, ("collect", "fail"), strict=True):
        site.sandbox.post(f"alpha/charges/{site.charges(payment)[0]['id']}/{result}")
    shop.wait_for(good, "captured")
    shop.wait_for(bad, "failed")
    assert_it_reconciles(site, "alpha")
    assert shop.balance("EUR") == (5_000, 0, 0)
    site.run("audit", "verify")


@both_protocols
def test_a_saved_mandate_is_debited_again_without_the_iban(site, shop, provider):
    customers = {"provider_customers": {provider: f"cus_{shop.id}"}}
    first = take(shop, debit(provider, SLOW, customers, save_for="recurring"))
    token = collected(site, shop, first)["payment_method"]["saved_token"]
    saved = customers | {"provider_tokens": {provider: token}}
    again = take(shop, body("sepa_debit", method=saved, initiator="recurring"))
    assert captured(site, collected(site, shop, again)) == [5_000]


def test_the_account_is_in_no_table_and_a_redaction_erases_it(site, shop):
    payment = shop.wait_for(take(shop, debit("gamma"), "once"), "captured")
    assert take(shop, debit("gamma"), "once")["id"] == payment["id"]
    assert shop.post("/v1/payments", debit("gamma", FAILING), "once").status_code == 422
    page = from_command_line(site, "admin").read(f"/payments/{payment['id']}")
    assert "SEPA Direct Debit" in page and HOLDER in page

    tables = (
        "SELECT table_schema, table_name FROM information_schema.tables WHERE table_schema ~ %s"
    )
    for schema, table in site.sql(tables, f"^{site.schema}"):
        rows = str(site.sql(f'SELECT t::text FROM "{schema}"."{table}" AS t'))
        for text in (IBAN, HOLDER, *BROWSER.values()):
            assert text not in rows and text.encode().hex() not in rows, table

    redacted = checked(shop.post(f"/v1/payments/{payment['id']}/redact"))
    assert redacted["payment_method"]["last4"] is None
    assert not [text for text in (HOLDER, *BROWSER.values()) if text in json.dumps(redacted)]


@both_protocols
def test_a_wallets_token_is_held_and_captured_like_a_card(site, shop, provider):
    field = "wallet_tokens" if provider == "gamma" else "provider_tokens"
    for wallet in ("apple_pay", "google_pay"):
        token = site.sandbox.post(f"{provider}/wallet_tokens", wallet=wallet)["token"]
        asked = body(wallet, method={field: {provider: token}}, capture="manual")
        payment = shop.wait_for(take(shop, asked), "authorized")
        shop.capture(payment, 4_000)
        assert shop.wait_for(payment, "captured")["payment_method"]["type"] == wallet
        assert take(shop, asked)["status"] == "failed"
    assert_it_reconciles(site, provider)
    assert shop.balance("EUR") == (0, 8_000, 0)


@pytest.mark.parametrize(
    ("asked", "code", "says"),
    [
        (body("ideal", currency="USD"), "currency_not_allowed", "only EUR"),
        (body("ideal", shopper={"billing_country": "DE"}), "country_not_allowed", "only NL"),
        (debit(iban="BR1800360305000010009795493C1"), "country_not_allowed", "BR"),
        (debit("alpha", amount=1_000_001), "no_eligible_provider", "alpha"),
        (body("ideal", "nobody"), "no_eligible_provider", "nobody"),
        (body("ideal", return_url=None), "invalid_request", "return_url"),
        (debit(iban="AT611904300234573202"), "invalid_request", "IBAN"),
        (debit(method={"mandate": None}), "invalid_request", "mandate"),
        (debit(shopper=None), "invalid_request", "shopper.email"),
        (body("card", method={"iban": IBAN}), "invalid_request", "iban"),
        (
            body("apple_pay", method={"wallet_tokens": {"alpha": "e30="}}),
            "wallet_token_not_supported",
            "alpha",
        ),
    ],
)
def test_a_refusal_says_what_is_not_allowed(shop, asked, code, says):
    refusal = shop.post("/v1/payments", asked)
    assert (refusal.status_code, refusal.json()["code"]) == (422, code)
    assert says in refusal.json()["detail"] and "1904300234" not in refusal.text
    assert shop.everything("/v1/payments") == []


def test_the_methods_on_offer_are_listed_with_their_providers(shop):
    offers = shop.get("/v1/payment_methods", amount=1_000_001, currency="EUR", country="NL")["data"]
    providers = {each["type"]: each["providers"] for each in offers}
    assert list(providers) == ["card", "ideal", "sepa_debit", "apple_pay", "google_pay"]
    assert providers["sepa_debit"] == ["gamma"]


@needs_chromium
@pytest.mark.parametrize(
    ("method", "provider"), [("card", "gamma"), ("ideal", "gamma"), ("sepa_debit", "alpha")]
)
def test_the_example_checkout_takes_each_method_in_a_browser(site, checkout, tab, provider, method):
    url, shop = checkout
    tab.goto(url)
    tab.locator("[name=method]").select_option(method)
    tab.locator("[name=provider]").select_option(provider)
    tab.get_by_role("button", name="Pay").click()
    if method != "sepa_debit":
        tab.get_by_role("button", name="Approve").click()
    expect(tab.get_by_role("heading", name="Paid", exact=True)).to_be_visible()

    (payment,) = shop.everything("/v1/payments", order_id=tab.url.rpartition("/")[2])
    assert payment.get("payment_method", {"type": "card"})["type"] == method
    assert captured(site, payment) == [8_400]
