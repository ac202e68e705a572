"""Prices, fees and refunds. A balance is (pending, available, reserved)."""

from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.core.money import MAX_AMOUNT
from domain.ledger.chart import PLATFORM_FEES, receivable
from domain.merchants.merchant import UpdateMerchant
from domain.merchants.pricing import Pricing, Quote
from domain.payments.operation_commands import MAX_OPERATIONS
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import DisputeEvent, DisputeMovement
from domain.payments.state import operation_status
from tests.domain.support import calls, hold, refused, settle, time_out, until_a_call
from tests.memory import SHOP, MemoryBooks, provider_terms

CARD_PRICE = Quote(percent="2.9", fixed={"USD": 30}).pricing()


@pytest.fixture
def books():
    return MemoryBooks(pricing=CARD_PRICE)


def refund_done(books, payment_id, amount=None):
    refund_id = books.refund(payment_id, amount)
    books.answer("approved", provider_ref=f"ref-{refund_id}")
    return refund_id


def charge_back(books, payment_id, amount):
    report = DisputeEvent(
        dispute_ref=f"dispute-{payment_id}",
        status="lost",
        stage=1,
        amount=amount,
        currency="USD",
        movements=(DisputeMovement(key="chargeback", amount=amount),),
    )
    books.do(
        ApplyProviderEvent(attempt_id=books.state(payment_id).approval, provider="a", report=report)
    )


@pytest.mark.parametrize(
    ("amount", "currency", "fee"),
    [
        (10_000, "USD", 320),
        (499, "USD", 44),  # 14.471 is rounded down
        (500, "USD", 45),  # 14.5 is rounded up
        (10_000, "JPY", 290),  # 30 cents are not 30 yen
        (20, "USD", 20),  # never more than the payment
        (MAX_AMOUNT, "USD", 29_000_000_030),
    ],
)
def test_a_capture_owes_the_merchant_its_amount_less_the_fee(books, amount, currency, fee):
    books.charge(amount, currency=currency)
    assert books.account(receivable("a"), currency) == amount
    assert books.account(PLATFORM_FEES, currency) == -fee
    assert books.balance(currency) == (amount - fee, 0, 0)


@given(st.integers(1, MAX_AMOUNT), st.integers(0, 1_000_000))
def test_a_percentage_is_rounded_to_the_nearest_unit_and_a_half_goes_up(amount, rate_ppm):
    error = Pricing(rate_ppm=rate_ppm).fee(amount, "USD") - Fraction(amount * rate_ppm, 1_000_000)
    assert Fraction(-1, 2) < error <= Fraction(1, 2)


def test_a_payment_keeps_the_price_that_it_was_taken_at(books):
    payment = hold(books)
    books.do(UpdateMerchant(merchant_id=SHOP, patch={"pricing": {"rate_ppm": 500_000}}))
    books.capture(payment)
    books.answer("approved")
    assert books.state(payment).fee == 320


def test_a_refund_is_set_aside_when_it_is_asked_for_and_paid_when_it_is_done(books):
    payment = books.charge(10_000)
    books.refund(payment, 2_500)
    assert books.balance() == (7_260, 0, 2_420)
    books.answer("approved")
    assert books.balance() == (7_260, 0, 0)
    assert books.account(PLATFORM_FEES) == -240
    assert books.account(receivable("a")) == 7_500


def test_a_fee_shared_over_three_refunds_of_an_odd_amount_adds_up(books):
    payment = books.charge(1_001)
    refunds = [refund_done(books, payment, amount) for amount in (334, 334, 333)]
    assert books.state(payment).fee == 59
    assert [books.state(refund).fee_share for refund in refunds] == [20, 19, 20]
    assert (books.account(PLATFORM_FEES), books.balance()) == (0, (0, 0, 0))


@given(
    parts=st.lists(st.tuples(st.integers(1, 5_000), st.booleans()), min_size=1, max_size=8),
    rate_ppm=st.integers(0, 1_000_000),
    fixed=st.integers(0, 100),
    data=st.data(),
)
def test_refunds_return_exactly_the_fee_however_they_overlap_and_fail(parts, rate_ppm, fixed, data):
    books = MemoryBooks(pricing=Pricing(rate_ppm=rate_ppm, fixed={"USD": fixed}))
    payment = books.charge(sum(amount for amount, _ in parts))
    for amount, _ in parts:
        refund = books.refund(payment, amount)
        assert 0 <= books.state(refund).fee_share <= amount
    sent = list(zip(books.provider_calls, parts, strict=True))
    books.provider_calls.clear()
    for provider_call, (_, works) in data.draw(st.permutations(sent)):
        books.answer("approved" if works else "declined", provider_call)
        assert min(books.balance()) >= 0
    if books.state(payment).refundable:
        refund_done(books, payment)
    assert books.balance() == (0, 0, 0)
    assert books.account(PLATFORM_FEES) == books.account(receivable("a")) == 0


def test_refunds_under_way_count_against_what_was_captured(books):
    payment = books.charge(10_000)
    books.refund(payment, 6_000)
    with refused(books, "amount_too_large"):
        books.refund(payment, 6_000)
    assert books.state(books.refund(payment)).amount == 4_000
    with refused(books, "amount_too_large"):
        books.refund(payment)


@pytest.mark.parametrize("amount", [0, -1, 10_001])
def test_a_refund_is_of_one_unit_up_to_the_capture(books, amount):
    payment = books.charge(10_000)
    with refused(books, "amount_too_large"):
        books.refund(payment, amount)


def test_only_a_captured_payment_can_be_refunded(books):
    for payment in (hold(books), books.pay()):
        with refused(books, "payment_not_refundable"):
            books.refund(payment)


def test_a_repeated_refund_is_made_once_and_its_key_serves_no_other(books):
    payment, other = books.charge(), books.charge()
    books.refund(payment, 100, key="once")
    books.refund(payment, 100, key="once")
    assert calls(books) == ["refund a"]
    for target, amount in ((payment, 200), (payment, None), (other, 100)):
        with refused(books, "idempotency_key_reused"):
            books.refund(target, amount, key="once")


def test_a_payment_takes_a_bounded_number_of_operations(books):
    payment = books.charge()
    for _ in range(MAX_OPERATIONS):
        books.refund(payment, 1)
    with refused(books, "too_many_operations"):
        books.refund(payment, 1)


def test_a_settled_payment_is_refunded_from_available_and_cannot_overdraw_it(books):
    payment, disputed = books.charge(10_000), books.charge(1_000)
    settle(books, payment)
    settle(books, disputed)
    charge_back(books, disputed, 1_150)
    assert books.balance() == (0, 9_471, 0)
    with refused(books, "insufficient_funds"):
        books.refund(payment)
    books.refund(payment, 5_000)
    assert books.balance() == (0, 4_631, 4_840)


def test_a_refund_that_fails_pays_back_what_it_drew_from_available(books):
    settle(books, books.charge(1_000))
    payment = books.charge(10_000)
    charge_back(books, payment, 5_000)
    books.refund(payment)
    assert books.balance() == (0, 781, 4_840)
    books.answer("declined")
    assert (books.balance(), books.state(payment).pending) == ((4_680, 941, 0), 4_680)


@given(
    sales=st.lists(
        st.tuples(st.integers(100, 5_000), st.booleans(), st.just(0) | st.integers(1, 6_000)),
        min_size=1,
        max_size=5,
    ),
    data=st.data(),
)
def test_a_refund_is_taken_exactly_when_the_funds_rule_covers_it(sales, data):
    books, payments = MemoryBooks(pricing=Pricing(rate_ppm=100_000)), []
    for amount, settled, charged_back in sales:
        payments.append(books.charge(amount * 10))
        if settled:
            settle(books, payments[-1])
        if charged_back:
            charge_back(books, payments[-1], charged_back * 10)
    for payment_id in data.draw(st.permutations(payments)):
        payment, (pending, available, _) = books.state(payment_id), books.balance()
        if not payment.refundable:
            continue
        needed, own = payment.refundable * 9 // 10, max(0, payment.pending)
        if needed > own + max(0, available) or needed > pending + available:
            with refused(books, "insufficient_funds"):
                books.refund(payment_id)
            continue
        refund_done(books, payment_id)
        drawn = max(0, needed - own)
        assert books.balance() == (pending - needed + drawn, available - drawn, 0)
        assert books.balance()[0] == sum(books.state(each).pending for each in payments)


def test_a_refund_after_a_chargeback_cannot_overdraw_pending(books):
    payment = books.charge(10_000)
    charge_back(books, payment, 5_000)
    assert books.balance() == (4_680, 0, 0)
    with refused(books, "amount_too_large"):
        books.refund(payment, 5_001)
    with refused(books, "insufficient_funds"):
        books.refund(payment, 5_000)
    refund_done(books, payment, 4_835)
    assert books.balance() == (0, 0, 0)


@pytest.mark.parametrize("outcome", ["rejected", "declined"])
def test_a_refund_that_can_never_be_made_fails_and_is_refundable_again(books, outcome):
    payment = books.charge(10_000)
    refund = books.refund(payment)
    books.answer(outcome, code="no_approval_ref")
    assert operation_status(books.state(refund)) == "failed"
    assert (books.state(payment).refundable, books.balance()) == (10_000, (9_680, 0, 0))
    assert not list(books.payment_state(payment).due_tasks())


def test_a_refund_that_may_have_run_is_not_freed_by_a_rejected_resend(books):
    payment = books.charge(10_000, via="c")
    refund = books.refund(payment)
    time_out(books)
    until_a_call(books, payment)
    books.answer("rejected")
    assert (books.state(refund).status, books.state(payment).refundable) == ("unknown", 0)


def test_a_refund_that_fails_days_later_is_reversed(books):
    payment = books.charge(10_000)
    books.report(refund_done(books, payment, 4_000), "reversed")
    assert (books.state(payment).refundable, books.balance()) == (10_000, (9_680, 0, 0))
    assert (books.account(receivable("a")), books.account(PLATFORM_FEES)) == (10_000, -320)


def test_a_refund_is_refused_if_the_provider_cannot_carry_it_exactly(books):
    in_tens = provider_terms("a", cannot_carry=lambda amount, _: "step" if amount % 10 else None)
    books.policy = replace(books.policy, providers={"a": in_tens})
    payment = books.charge(5_120, currency="KWD")
    with refused(books, "amount_not_supported"):
        books.refund(payment, 1_001)


def test_a_refund_is_refused_if_its_provider_is_no_longer_configured(books):
    payment = books.charge()
    books.policy = replace(books.policy, providers={})
    with refused(books, "provider_not_configured"):
        books.refund(payment)
