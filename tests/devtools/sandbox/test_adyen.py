"""Provider gamma, driven by Adyen's own SDK."""

import pytest
from Adyen.exceptions import AdyenError

from tests.devtools.sandbox.clients import unique

CHALLENGED = "pm_card_threeDSecure2Required"
RENEWAL = {"shopperInteraction": "ContAuth", "recurringProcessingModel": "Subscription"}


def refusal(action, *args, **params):
    with pytest.raises(AdyenError) as raised:
        action(*args, **params)
    return raised.value.status_code, raised.value.error_code


def test_a_payment_is_captured_at_once_with_no_capture_webhook(gamma):
    payment = gamma.pay(reference="a:b\\c", metadata={"payment_id": "pay_1"})
    assert payment["resultCode"] == "Authorised"
    (charge,) = gamma.sandbox.charges("gamma", id=payment["pspReference"])
    assert (charge["payment_id"], charge["reference"], charge["captured"]) == (
        "pay_1",
        "a:b\\c",
        1000,
    )
    (item,) = gamma.webhooks()
    assert (item["eventCode"], item["merchantReference"]) == ("AUTHORISATION", "a:b\\c")
    assert item["additionalData"]["metadata.payment_id"] == "pay_1"


def test_a_decline_is_a_200(gamma):
    payment = gamma.pay("pm_card_chargeDeclinedInsufficientFunds")
    assert (payment["resultCode"], payment["refusalReasonCode"]) == ("Refused", "12")
    assert gamma.books(payment["pspReference"]) == ("declined", 0, 0)
    assert gamma.outcomes() == [("AUTHORISATION", "false")]


def test_an_account_with_multiple_captures_keeps_the_rest_until_it_is_cancelled(gamma):
    psp = gamma.hold()
    receipts = [gamma.capture(psp, value) for value in (600, 401, 100)]
    receipts += [gamma.cancel(psp), gamma.capture(psp, 100)]
    success = {item["pspReference"]: item["success"] == "true" for item in gamma.webhooks()}
    assert [success[each["pspReference"]] for each in receipts] == [True, False, True, True, False]
    assert gamma.books(psp) == ("captured", 700, 0)


def test_a_modification_gets_a_receipt_and_its_result_by_webhook(gamma):
    gamma.control("account", multiple_partial_captures=False)
    psp = gamma.hold()
    gamma.control("account")
    receipts = [
        (gamma.refund(psp, 1), "REFUND", "false"),
        (gamma.capture(psp, 1001), "CAPTURE", "false"),
        (gamma.capture(psp, 600, "USD"), "CAPTURE", "false"),
        (gamma.capture(psp, 600), "CAPTURE", "true"),
        (gamma.capture(psp, 400), "CAPTURE", "false"),
        (gamma.cancel(psp), "CANCELLATION", "false"),
        (gamma.refund(psp, 400), "REFUND", "true"),
        (gamma.refund(psp, 201), "REFUND", "false"),
    ]
    items = {item["pspReference"]: item for item in gamma.webhooks()}
    for receipt, event_code, success in receipts:
        item = items[receipt["pspReference"]]
        assert receipt["status"] == "received"
        assert (item["eventCode"], item["success"]) == (event_code, success)
        assert item["originalReference"] == psp
        assert item["merchantReference"] == receipt.get(
            "reference", items[psp]["merchantReference"]
        )
    assert gamma.books(psp) == ("captured", 600, 400)


def test_a_reversal_cancels_a_hold_and_refunds_a_capture(gamma):
    held, captured = gamma.hold(), gamma.pay()["pspReference"]
    gamma.reverse(held)
    gamma.reverse(captured)
    assert (gamma.books(held), gamma.books(captured)) == (
        ("voided", 0, 0),
        ("captured", 1000, 1000),
    )


def test_a_cancel_by_reference_does_not_stop_a_later_payment(gamma):
    reference = unique()
    gamma.cancel_by_reference(reference)
    psp = gamma.hold(reference=reference)
    assert gamma.outcomes() == [("AUTHORISATION", "true"), ("TECHNICAL_CANCEL", "false")]
    assert gamma.books(psp) == ("authorized", 0, 0)
    gamma.cancel_by_reference(reference)
    assert gamma.outcomes() == [("TECHNICAL_CANCEL", "true")]
    assert gamma.books(psp) == ("voided", 0, 0)


def test_only_the_key_prevents_a_duplicate_and_it_ignores_a_changed_request(gamma):
    key, reference = unique(), unique()
    first = gamma.pay(key=key, reference=reference)
    assert gamma.pay(key=key, amount={"value": 5, "currency": "EUR"}) == first
    gamma.pay(reference=reference)
    assert len(gamma.sandbox.charges("gamma", reference=reference)) == 2


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"colour": "red"}, (400, "702")),
        ({"key": "k" * 65}, (422, "702")),
        ({"amount": {"value": 10.5, "currency": "EUR"}}, (400, "702")),
        ({"amount": {"value": -1, "currency": "EUR"}}, (422, "137")),
        ({"amount": {"value": 1, "currency": "eur"}}, (422, "138")),
        ({"merchantAccount": "SomeoneElse"}, (403, "901")),
        ({"metadata": {"payment_id": "x" * 81}}, (422, "177")),
        ({"reference": "x" * 81}, (422, "130")),
        ({"returnUrl": ""}, (422, "14_030")),
        ({"token": "pm_nobody"}, (422, "800")),
    ],
)
def test_a_bad_request_is_refused_and_charges_nothing(gamma, changes, expected):
    assert refusal(gamma.pay, **changes) == expected
    assert gamma.webhooks() == []


def test_payment_methods_checks_the_key(gamma):
    methods = gamma.payments.payment_methods(dict(gamma.merchant)).message["paymentMethods"]
    assert [method["type"] for method in methods][:2] == ["scheme", "ideal"]
    gamma.adyen.client.xapikey = "wrong"
    assert refusal(gamma.payments.payment_methods, dict(gamma.merchant))[0] == 401


def test_a_payment_belongs_to_the_merchant_account_that_took_it(gamma):
    psp = gamma.hold(merchantAccount="GammaECOM_Shoes")
    assert gamma.webhooks()[0]["merchantAccountCode"] == "GammaECOM_Shoes"
    assert refusal(gamma.cancel, psp) == refusal(gamma.cancel, "NOSUCHPAYMENT123") == (422, "167")


def test_a_challenge_is_authorised_once_when_its_details_arrive(gamma):
    payment = gamma.pay(CHALLENGED)
    assert (payment["resultCode"], gamma.webhooks()) == ("RedirectShopper", [])
    first, again = gamma.complete(payment, "approve"), gamma.complete(payment, "approve")
    assert (first["resultCode"], again) == ("Authorised", first)
    assert gamma.outcomes() == [("AUTHORISATION", "true")]


def test_a_challenge_that_fails_or_cannot_be_shown_is_a_refusal(gamma):
    asked = gamma.pay(authenticationData={"attemptAuthentication": "always"})
    assert gamma.complete(asked, "fail")["refusalReasonCode"] == "11"
    linked = {"additionalData": {"networkTxReference": "1" * 15}, "shopperReference": "ann"}
    assert gamma.pay(CHALLENGED, **RENEWAL, **linked)["refusalReasonCode"] == "38"


def test_a_saved_card_serves_only_its_shopper(gamma):
    first = gamma.pay(
        shopperReference="ann", storePaymentMethod=True, recurringProcessingModel="Subscription"
    )
    token = first["additionalData"]["tokenization.storedPaymentMethodId"]
    assert gamma.pay(token, shopperReference="ann", **RENEWAL)["resultCode"] == "Authorised"
    assert refusal(gamma.pay, token, shopperReference="bob", **RENEWAL) == (422, "800")
    assert refusal(gamma.pay, token, shopperReference="ann") == (422, "217")


def test_a_renewal_on_a_card_saved_elsewhere_needs_its_shopper_and_first_transaction(gamma):
    network_id = gamma.pay("pm_card_mastercard")["additionalData"]["networkTxReference"]

    def renew(reference, **changes):
        card = {"storedPaymentMethodId": "pm_card_mastercard", "networkPaymentReference": reference}
        return gamma.pay(paymentMethod=card, **RENEWAL, **changes)

    assert renew(network_id, shopperReference="ann")["resultCode"] == "Authorised"
    assert refusal(renew, network_id) == (422, "217")
    assert refusal(renew, "not an id", shopperReference="ann") == (422, "217")
    assert refusal(gamma.pay, shopperReference="ann", **RENEWAL) == (422, "217")


def test_a_failed_capture_says_success_and_leaves_the_hold(gamma):
    psp = gamma.hold()
    receipt = gamma.capture(psp, 600)
    gamma.webhooks()
    gamma.control(f"charges/{psp}/fail_capture")
    (item,) = gamma.webhooks()
    assert (item["eventCode"], item["success"]) == ("CAPTURE_FAILED", "true")
    assert (item["pspReference"], item["amount"]["value"]) == (receipt["pspReference"], 600)
    assert gamma.books(psp) == ("authorized", 0, 0)


@pytest.mark.parametrize(("back", "code"), [(False, "REFUND_FAILED"), (True, "REFUNDED_REVERSED")])
def test_a_failed_refund_says_success_and_returns_the_money(gamma, back, code):
    psp = gamma.pay()["pspReference"]
    receipt = gamma.refund(psp, 300)
    gamma.webhooks()
    gamma.control(f"refunds/{receipt['pspReference']}/fail", reversed=back)
    assert gamma.outcomes() == [(code, "true")]
    assert gamma.books(psp) == ("captured", 1000, 0)


def test_a_chargeback_uses_up_what_can_be_refunded(gamma):
    psp = gamma.pay()["pspReference"]
    gamma.control(f"charges/{psp}/dispute", amount=800)
    gamma.refund(psp, 201)
    assert {("CHARGEBACK", "true"), ("REFUND", "false")} <= set(gamma.outcomes())
