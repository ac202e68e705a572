"""Several captures of one hold, and saving a card without a charge, from outside."""

from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest

from tests.site import checked, eventually, payment_body

both_protocols = pytest.mark.parametrize("provider", ["alpha", "gamma"])
IN_PARTS = {"capture": "manual", "multiple_captures": True}


def hold(shop, provider, **fields):
    return shop.wait_for(shop.pay(1000, via=(provider,), **IN_PARTS | fields), "authorized")


def post(shop, payment, kind, key=None, **body):
    return shop.post(f"/v1/payments/{payment['id']}/{kind}", body, key)


def ship(shop, payment, amount, key=None, final=False):
    return checked(post(shop, payment, "captures", key, amount=amount, final=final))


def books(site, payment):
    (charge,) = site.charges(payment)
    return [each["amount"] for each in charge["captures"]], charge["held"]


def refusal(response):
    return response.status_code, response.json()["code"]


@both_protocols
def test_each_capture_is_made_once_and_the_final_one_releases_the_rest(site, shop, provider):
    payment = hold(shop, provider)
    first = ship(shop, payment, 300, "parcel-1")
    assert ship(shop, payment, 300, "parcel-1")["id"] == first["id"]
    second = ship(shop, payment, 300)
    shop.wait_for(payment, "captured", amount_captured=600, amount_capturable=400)
    assert refusal(post(shop, payment, "captures", amount=401)) == (422, "amount_too_large")

    last = ship(shop, payment, 100, final=True)
    shop.wait_for(payment, amount_captured=700, amount_capturable=0, capture_before=None)
    eventually(lambda: books(site, payment) == ([300, 300, 100], 0))
    assert refusal(post(shop, payment, "captures")) == (409, "payment_not_capturable")
    assert shop.balance() == (700, 0, 0)
    events = [x["data"] for x in shop.everything("/v1/events") if x["type"] == "payment.captured"]
    assert {each["capture_id"] for each in events} == {first["id"], second["id"], last["id"]}


@both_protocols
@pytest.mark.parametrize("ending", ["cancel", "expiry"])
def test_a_cancel_or_an_expiry_releases_only_the_rest(site, shop, provider, ending):
    payment = hold(shop, provider)
    capture = ship(shop, payment, 400)
    shop.wait_for(payment, amount_captured=400)
    if ending == "cancel":
        shop.cancel(payment)
    else:
        site.sandbox.post(f"{provider}/charges/{site.charges(payment)[0]['id']}/expire")
    shop.wait_for(payment, "captured", amount_captured=400, amount_capturable=0)
    eventually(lambda: books(site, payment) == ([400], 0))
    assert checked(post(shop, payment, "refunds", capture_id=capture["id"]))["amount"] == 400
    shop.wait_for(payment, amount_refunded=400)


def test_a_capture_can_fail_while_another_stands(site, shop):
    payment = hold(shop, "gamma")
    ship(shop, payment, 300), ship(shop, payment, 200)
    shop.wait_for(payment, amount_captured=500)
    (charge,) = site.charges(payment)
    first = charge["captures"][0]["id"]
    site.sandbox.post(f"gamma/charges/{charge['id']}/fail_capture", capture=first, final=True)
    after = shop.wait_for(payment, "captured", amount_captured=200)
    assert [each["status"] for each in after["captures"]] == ["failed", "succeeded"]
    assert shop.balance() == (200, 0, 0)


def test_a_single_partial_capture_releases_the_rest_at_adyen(site, shop):
    payment = hold(shop, "gamma", multiple_captures=False)
    refused = post(shop, payment, "captures", amount=400, final=False)
    assert refusal(refused) == (422, "multiple_captures_not_requested")
    shop.capture(payment, 400)
    eventually(lambda: books(site, payment) == ([400], 0))
    assert "amount_capturable" not in shop.wait_for(payment, "captured", amount_captured=400)


def test_a_card_that_allows_one_capture_says_so(shop):
    payment = hold(shop, "alpha", token="pm_card_unionpay")
    refused = post(shop, payment, "captures", amount=400, final=False)
    assert refusal(refused) == (409, "multiple_captures_unavailable")
    ship(shop, payment, 400, final=True)
    shop.wait_for(payment, amount_captured=400)


def set_up(shop, provider, token):
    method = {"provider_tokens": {provider: token}, "provider_customers": {provider: "cus_ann"}}
    body = {"currency": "USD", "save_for": "recurring", "return_url": "https://shop.example/back"}
    return checked(shop.post("/v1/card_setups", body | {"payment_method": method}))


@both_protocols
def test_a_card_is_saved_after_3d_secure_and_charged_later(site, shop, provider):
    setup = set_up(shop, provider, "pm_card_authenticationRequiredOnSetup")
    url = shop.wait_for(setup, "requires_action")["next_action"]["url"]
    page = httpx.post(url, data={"outcome": "approve"}, trust_env=False, verify=False)
    details = dict(parse_qsl(urlsplit(page.headers["Location"]).query))
    checked(post(shop, setup, "complete", details=details))
    card = shop.wait_for(setup, "saved", amount=0)["card"]
    assert (site.charges(setup), shop.balance()) == ([], (0, 0, 0))
    assert refusal(post(shop, setup, "captures")) == (409, "payment_not_capturable")
    assert "payment.saved" in {each["type"] for each in shop.everything("/v1/events")}

    body = payment_body(via=(provider,), token=card["saved_token"], initiator="recurring")
    body["payment_method"] |= {
        "provider_customers": {provider: "cus_ann"},
        "network_transaction_id": card["network_transaction_id"],
    }
    shop.wait_for(checked(shop.post("/v1/payments", body)), "captured")


@both_protocols
def test_a_declined_card_is_not_saved(shop, provider):
    setup = set_up(shop, provider, "pm_card_chargeDeclinedStolenCard")
    shop.wait_for(setup, "failed", card=None)


@both_protocols
def test_a_setup_can_be_canceled_during_its_challenge(shop, provider):
    setup = set_up(shop, provider, "pm_card_threeDSecure2Required")
    shop.cancel(shop.wait_for(setup, "requires_action"))
    shop.wait_for(setup, "canceled")
