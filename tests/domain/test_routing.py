"""Eligibility, expected value, and the shares that keep a provider warm or ramp it up."""

from collections import Counter
from dataclasses import replace

import pytest

from domain.core.ids import PPM
from domain.core.policy import Policy
from domain.core.values import MILLISECOND
from domain.merchants.pricing import Quote
from domain.payments.payment import PaymentRouted
from domain.payments.request import PaymentRequest
from domain.routing.ranking import rank
from domain.routing.traffic import CardKind, Health
from tests.domain.support import calls, refused
from tests.memory import MemoryBooks, provider_terms

FEES = {"a": ("2.2", 10), "b": ("2.9", 30), "c": ("2.5", 12)}
PRICED = Policy(
    providers={
        name: provider_terms(name, fee=Quote(percent=percent, fixed={"*": fixed}).pricing())
        for name, (percent, fixed) in FEES.items()
    }
)


def health(approval_percent=90, p95_ms=300, share_percent=100):
    return Health("closed", approval_percent * 10_000, p95_ms * MILLISECOND, share_percent * 10_000)


def ranking(amount, payment_id="pay", warm_ppm=0, **providers):
    request = PaymentRequest(amount=amount, currency="EUR", tokens=dict.fromkeys(providers, "t"))
    return rank(payment_id, request, providers, replace(PRICED, warm_ppm=warm_ppm))


def values(amount, **providers):
    return [(each.provider, each.expected_value) for each in ranking(amount, **providers)]


def winners(**options):
    return Counter(ranking(10_000, f"pay_{n}", **options)[0].provider for n in range(5_000))


def test_a_better_approval_rate_outweighs_a_higher_fee():
    # a: 88% of 10000, less 230. b: 93% of 10000, less 320.
    assert values(10_000, a=health(88), b=health(93)) == [("b", 8_980), ("a", 8_570)]


def test_on_a_small_payment_the_fixed_fee_decides():
    # a: 88% of 200, less 14. b: 93% of 200, less 36.
    assert values(200, a=health(88), b=health(93)) == [("a", 162), ("b", 150)]


def test_a_p95_of_1500_ms_costs_5_percent_of_the_amount():
    assert values(10_000, a=health(88), b=health(93, 1_499))[0] == ("b", 8_980)
    assert values(10_000, a=health(88), b=health(93, 1_500)) == [("a", 8_570), ("b", 8_480)]


def test_3_percent_of_payments_keep_every_other_provider_warm():
    won = winners(warm_ppm=Policy().warm_ppm, a=health(), b=health(), c=health())
    assert won["b"] + won["c"] == pytest.approx(150, rel=0.2)
    assert min(won["b"], won["c"]) > 50


def test_a_payment_that_keeps_one_warm_has_the_best_as_its_backup():
    order = ranking(10_000, warm_ppm=PPM, a=health(), b=health())
    assert [(each.provider, each.moved) for each in order] == [("b", "kept_warm"), ("a", None)]


@pytest.mark.parametrize("share", [10, 55, 100])
def test_a_recovering_provider_wins_only_its_share(share):
    assert winners(a=health(share_percent=share), b=health())["a"] / 50 == pytest.approx(
        share, abs=2
    )


@pytest.mark.parametrize(
    ("terms", "why"),
    [
        ({"currencies": frozenset({"EUR"})}, "currency_not_enabled"),
        ({"countries": frozenset({"DE"})}, "merchant_country_not_enabled"),
        ({"card_brands": frozenset({"visa"})}, "card_brand_not_enabled"),
        ({"blocked_mccs": frozenset({"7995"})}, "merchant_category_blocked"),
        ({"needs_merchant_account": True}, "no_merchant_account"),
        ({"cannot_carry": lambda *_: "inexact_amount"}, "inexact_amount"),
    ],
)
def test_eligibility_comes_before_value_and_is_kept_with_the_attempt(terms, why):
    providers = {"a": provider_terms("a", **terms), "b": PRICED.providers["b"]}
    books = MemoryBooks(Policy(providers=providers, warm_ppm=PPM), country="US", mcc="7995")
    with refused(books, "no_eligible_provider"):
        books.pay(via="a", card=CardKind(brand="amex"))
    books.pay(via="abz", card=CardKind(brand="amex"))
    assert calls(books) == ["authorize b"]
    (routed,) = (fact.event for fact in books.log if isinstance(fact.event, PaymentRouted))
    assert routed.routing.excluded == {"a": why, "z": "not_configured"}


def test_a_provider_gets_the_merchants_own_account_or_else_the_platforms():
    providers = {name: provider_terms(name, account=f"platform-{name}") for name in "ab"}
    books = MemoryBooks(
        Policy(providers=providers), provider_accounts={"a": "own"}, mcc="5661", descriptor="SHOES"
    )
    books.pay(via="a")
    books.pay(via="b")
    sent = [provider_call.attempt.instruction for provider_call in books.provider_calls]
    assert [(each.account, each.mcc, each.descriptor) for each in sent] == [
        ("own", "5661", "SHOES"),
        ("platform-b", "5661", "SHOES"),
    ]
