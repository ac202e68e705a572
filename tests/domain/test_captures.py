"""Keys, captures, cancels and orders."""

import pytest

from domain.core.values import DAY
from domain.ledger.chart import SUSPENSE, receivable
from domain.payments.state import operation_status
from tests.domain.support import (
    calls,
    ending,
    find_absent_for_good,
    history,
    hold,
    refused,
    time_out,
    until_a_call,
)

CANCELED = ("canceled", "requested_by_merchant")


def test_a_repeated_payment_is_sent_once_and_its_key_serves_no_other(books):
    books.pay(100, key="once")
    with refused(books, "idempotency_key_reused"):
        books.pay(200, key="once")
    books.pay(100, key="once")
    assert calls(books) == ["authorize a"]


def test_a_hold_moves_no_money_until_its_capture_is_done(books):
    payment = hold(books)
    books.capture(payment)
    assert (books.status(payment), books.entries()) == ("authorized", [])
    books.answer("approved")
    assert (books.status(payment), books.balance()) == ("captured", (10_000, 0, 0))


def test_a_partial_capture_is_the_only_one_and_bounds_the_refunds(books):
    payment = hold(books, 10_000)
    with refused(books, "amount_too_large"):
        books.capture(payment, 10_001)
    books.capture(payment, 6_000)
    with refused(books, "payment_not_capturable"):
        books.capture(payment, 4_000)
    books.answer("approved")
    with refused(books, "payment_not_capturable"):
        books.capture(payment, 4_000)
    with refused(books, "amount_too_large"):
        books.refund(payment, 6_001)
    assert books.balance() == (6_000, 0, 0)


def test_an_automatic_payment_that_was_only_held_is_captured_where_it_was_approved(books):
    payment = books.pay(via="c")
    books.answer("approved", provider_ref="psp")
    capture = books.answer("pending", provider_ref="psp-capture").attempt
    assert (capture.action, capture.instruction.approval_ref) == ("capture", "psp")
    assert (books.status(payment), books.entries()) == ("pending", [])
    books.report(capture.id, "approved")
    assert books.status(payment) == "captured"


def test_a_refused_manual_capture_leaves_the_hold_for_another_try(books):
    payment = hold(books, via="ab")
    first = books.capture(payment)
    books.answer("declined")
    assert operation_status(books.state(first)) == "failed"
    books.capture(payment)
    assert calls(books) == ["capture a"]


def test_a_refused_automatic_capture_fails_the_payment_once_the_hold_is_released(books):
    payment = books.pay(via="ab")
    books.answer("approved", provider_ref="ref")
    books.answer("declined")
    assert (books.status(payment), calls(books)) == ("pending", ["void a"])
    books.answer("approved")
    assert (ending(books, payment), calls(books)) == (("failed", "capture_failed"), [])


def test_a_capture_made_in_the_dashboard_first_is_booked_once(books):
    payment = hold(books)
    books.capture(payment)
    books.answer("declined", code="already_captured", captured=7_000)
    assert (books.status(payment), books.balance()) == ("captured", (7_000, 0, 0))


def test_a_capture_that_fails_later_is_reversed_and_the_hold_released(books):
    payment = hold(books)
    capture = books.capture(payment)
    books.answer("approved")
    books.report(capture, "reversed")
    books.answer("approved")
    assert ending(books, payment) == ("failed", "capture_failed")
    assert (books.balance(), books.account(receivable("a"))) == ((0, 0, 0), 0)


def test_a_void_that_keeps_meeting_a_reversed_capture_is_not_repeated(books):
    payment = hold(books)
    capture = books.capture(payment)
    books.answer("approved")
    books.report(capture, "reversed")
    books.answer("declined", code="already_captured", captured=10_000)
    assert (books.status(payment), calls(books)) == ("needs_attention", [])


def test_a_queued_payment_is_canceled_at_once_and_never_sent(books):
    books.traffic.down = {"a"}
    payment = books.pay()
    books.cancel(payment)
    books.traffic.down = set()
    books.wait(DAY, payment)
    assert (ending(books, payment), calls(books)) == (CANCELED, [])


def test_a_hold_is_canceled_once_its_void_is_done(books):
    payment = hold(books)
    books.cancel(payment)
    books.cancel(payment)
    assert (books.status(payment), calls(books)) == ("pending", ["void a"])
    with refused(books, "payment_not_capturable"):
        books.capture(payment)
    books.answer("approved")
    assert (ending(books, payment), books.entries()) == (CANCELED, [])


def test_a_cancel_withdraws_a_capture_that_was_never_sent(books):
    payment = hold(books)
    books.traffic.down = {"a"}
    capture = books.capture(payment)
    books.cancel(payment)
    books.traffic.down = set()
    until_a_call(books, payment)
    assert (operation_status(books.state(capture)), calls(books)) == ("failed", ["void a"])


@pytest.mark.parametrize("outcome", [None, "unknown", "pending", "approved"])
def test_a_payment_whose_capture_may_have_run_cannot_be_canceled(books, outcome):
    payment = hold(books)
    books.capture(payment)
    if outcome:
        books.answer(outcome)
    with refused(books, "payment_not_cancelable"):
        books.cancel(payment)


def test_a_failed_payment_cannot_be_canceled(books):
    payment = books.pay()
    books.answer("declined", decline="hard")
    with refused(books, "payment_not_cancelable"):
        books.cancel(payment)


@pytest.mark.parametrize("outcome", ["not_processed", "declined"])
def test_a_payment_canceled_in_flight_goes_to_no_other_provider(books, outcome):
    payment = books.pay(via="ab")
    books.cancel(payment)
    assert books.status(payment) == "pending"
    books.answer(outcome, decline="soft")
    assert (ending(books, payment), calls(books)) == (CANCELED, [])


@pytest.mark.parametrize(("via", "question"), [("a", "look_up a"), ("c", "authorize c")])
def test_a_canceled_unknown_stays_pending_until_its_hold_is_found_and_voided(books, via, question):
    payment = books.pay(via=via)
    time_out(books)
    books.cancel(payment)
    until_a_call(books, payment)
    assert (books.status(payment), calls(books)) == ("pending", [question])
    books.answer("approved", provider_ref="ref")
    assert (books.status(payment), calls(books)) == ("pending", [f"void {via}"])
    books.answer("approved")
    assert (ending(books, payment), books.entries()) == (CANCELED, [])


def test_a_canceled_unknown_that_was_charged_is_refunded_through_suspense(books):
    payment = books.pay(8_400)
    time_out(books)
    books.cancel(payment)
    until_a_call(books, payment)
    books.answer("approved", provider_ref="ref", captured=8_400)
    assert (books.status(payment), calls(books)) == ("pending", ["refund a"])
    assert (books.account(SUSPENSE), books.balance()) == (-8_400, (0, 0, 0))
    books.answer("approved")
    assert (ending(books, payment), books.account(SUSPENSE)) == (CANCELED, 0)


def test_a_canceled_unknown_is_not_resent_where_it_can_be_looked_up(books):
    payment = books.pay(via="ab")
    time_out(books)
    books.cancel(payment)
    attempt = find_absent_for_good(books, payment)
    assert (ending(books, payment), books.state(attempt).sends) == (CANCELED, 1)
    assert history(books, payment) == [("a", "abandoned")]


def test_a_void_that_meets_a_capture_becomes_a_refund(books):
    payment = hold(books)
    books.cancel(payment)
    books.answer("declined", code="already_captured", captured=10_000)
    assert calls(books) == ["refund a"]
    books.answer("approved")
    assert (ending(books, payment), books.account(receivable("a"))) == (CANCELED, 0)


@pytest.mark.parametrize("outcome", [None, "unknown", "requires_action", "approved"])
def test_an_order_admits_no_second_payment_while_its_first_is_open(books, outcome):
    books.pay(order_id="17", capture="manual")
    if outcome:
        books.answer(outcome)
    with refused(books, "order_has_payment"):
        books.pay(order_id="17")
    books.pay(order_id="18")


def test_a_paid_order_admits_no_second_payment_even_after_a_refund(books):
    books.refund(books.charge(order_id="17"))
    books.answer("approved")
    with refused(books, "order_has_payment"):
        books.pay(order_id="17")


def test_an_order_is_free_again_once_its_payment_has_ended_and_not_before(books):
    books.pay(order_id="17")
    books.answer("declined", decline="hard")
    books.cancel(hold(books, order_id="17"))
    with refused(books, "order_has_payment"):
        books.pay(order_id="17", key="third")
    books.answer("approved")
    assert books.status(books.charge(order_id="17", key="third")) == "captured"


def test_a_charge_first_known_by_an_alias_keeps_the_providers_id_as_another(books):
    payment = books.pay()
    provider_call = books.answer("approved", provider_ref="charge", captured=10_000)
    books.answer(
        "approved", provider_call, provider_ref="intent", aliases=("charge",), captured=10_000
    )
    assert (books.payment_state(payment).attempts[0].aliases, len(books.entries())) == (
        ("intent",),
        1,
    )
