"""The sandbox refuses what the providers refuse of the methods other than cards."""

import pytest

from tests.devtools.sandbox.bench import Bench

IBAN = "AT611904300234573201"
DATA, ACCEPTANCE = "payment_method_data", "mandate_data[customer_acceptance]"
START = {"amount": 1000, "currency": "eur", "confirm": "true"}
IDEAL = START | {f"{DATA}[type]": "ideal", "return_url": "http://127.0.0.1/back"}
DEBIT = START | {
    f"{DATA}[type]": "sepa_debit",
    f"{DATA}[sepa_debit][iban]": IBAN,
    f"{DATA}[billing_details][name]": "Ada",
    f"{DATA}[billing_details][email]": "ada@example.com",
    f"{ACCEPTANCE}[type]": "offline",
}


@pytest.mark.parametrize(
    ("good", "changes"),
    [
        (IDEAL, {"currency": "usd"}),
        (IDEAL, {"capture_method": "manual"}),
        (IDEAL, {"return_url": None}),
        (IDEAL, {"allowed_payment_method_types[0]": "card"}),
        (DEBIT, {"amount": 1_000_001}),
        (DEBIT, {f"{ACCEPTANCE}[type]": None}),
        (DEBIT, {f"{ACCEPTANCE}[type]": "online"}),
        (DEBIT, {f"{DATA}[billing_details][email]": None}),
        (DEBIT, {f"{DATA}[sepa_debit][iban]": IBAN[:-1] + "2"}),
        (DEBIT, {f"{DATA}[sepa_debit][iban]": "CH9300762011623852957"}),
    ],
)
def test_stripe_refuses(good, changes):
    bench = Bench("alpha")
    bad = {name: value for name, value in (good | changes).items() if value is not None}
    assert (bench.post("payment_intents", bad).response.status, bench.rows()) == (400, [])
    assert bench.post("payment_intents", good).response.status == 200


@pytest.mark.parametrize(
    ("method", "currency"),
    [
        ({"type": "ideal"}, "USD"),
        ({"type": "sepadirectdebit", "iban": IBAN}, "EUR"),
        ({"type": "sepadirectdebit", "iban": IBAN[:-1] + "2", "ownerName": "Ada"}, "EUR"),
        ({"type": "applepay", "applePayToken": "e30="}, "EUR"),
    ],
)
def test_adyen_refuses(method, currency):
    bench = Bench("gamma")
    refusal = bench.pay(currency=currency, paymentMethod=method).response
    assert (refusal.status >= 400, bench.rows()) == (True, [])
    assert bench.pay(paymentMethod={"type": "ideal"}).response.status == 200
