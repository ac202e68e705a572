"""Cascades, the card networks' rules, and 3-D Secure challenges."""

import pytest

from domain.core.policy import NetworkRules
from domain.core.values import DAY, HOUR, MINUTE
from domain.payments.commands import CompleteChallenge
from tests.domain.support import (
    books_with,
    calls,
    ending,
    history,
    refused,
    time_out,
    until_a_call,
)

BACK = "https://shop.example/back"
SAVED = {"customers": {"a": "customer"}}


def renew(books, **fields):
    return books.pay(initiator="recurring", **{**SAVED, **fields})


def challenged(books, via="a", provider_ref="ref"):
    payment = books.pay(via=via, return_url=BACK)
    books.answer("requires_action", provider_ref=provider_ref, next_action="sealed")
    return payment


def come_back(books, payment):
    books.do(CompleteChallenge(payment_id=payment, details="sealed"))


def test_a_soft_decline_cascades_and_no_provider_is_asked_twice(books):
    payment = books.pay(via="ab")
    books.answer("declined", decline="soft")
    books.answer("declined", decline="soft")
    assert history(books, payment) == [("a", "declined"), ("b", "declined")]
    assert ending(books, payment) == ("failed", "declined")


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_cascades_stop_at_their_limit(limit):
    books = books_with(max_cascades=limit)
    payment = books.pay(via="abc")
    while books.provider_calls:
        books.answer("declined", decline="soft")
    assert len(history(books, payment)) == limit + 1


@pytest.mark.parametrize(
    "decline",
    [
        {"decline": "hard"},
        {"decline": None},
        {"decline": "soft", "network_code": "41"},
        {"decline": "soft", "advice_code": "03"},
        {"decline": "soft", "advice_code": "24"},
        {"decline": "authenticate", "network_code": "R1"},
    ],
)
def test_a_hard_decline_or_one_that_the_network_bars_never_cascades(books, decline):
    payment = books.pay(via="abc", return_url=BACK)
    books.answer("declined", **decline)
    assert (books.status(payment), calls(books)) == ("failed", [])


def test_a_request_that_never_reached_the_card_is_no_cascade():
    books = books_with(max_cascades=0)
    payment = books.pay(via="abc")
    books.answer("rejected")
    books.answer("not_processed")
    books.answer("approved", captured=10_000)
    assert books.status(payment) == "captured"


def test_a_payment_that_every_provider_rejects_fails(books):
    payment = books.pay(via="ab")
    books.answer("rejected")
    books.answer("rejected")
    assert ending(books, payment) == ("failed", "rejected_by_provider")


def test_the_issuers_no_is_the_reason_even_if_the_backup_then_rejects_the_request(books):
    payment = books.pay(via="ab")
    books.answer("declined", decline="soft")
    books.answer("rejected")
    assert ending(books, payment) == ("failed", "declined")


def test_a_declined_shopper_does_not_wait_out_the_backups_outage(books):
    books.traffic.down = {"b"}
    payment = books.pay(via="ab")
    books.answer("declined", decline="soft")
    assert ending(books, payment) == ("failed", "declined")


@pytest.mark.parametrize("initiator", ["recurring", "shopper"])
def test_a_saved_card_that_must_not_be_retried_is_not_renewed_at_any_provider(books, initiator):
    books.pay(initiator=initiator, **SAVED)
    books.answer("declined", decline="hard", network_code="43")
    books.now += 90 * DAY
    payment = renew(books, via="ab", customers={"a": "customer", "b": "other"})
    assert (ending(books, payment), calls(books)) == (("failed", "card_must_not_be_retried"), [])

    books.pay(**SAVED)
    renew(books, customers={"a": "somebody_else"})
    assert calls(books) == ["authorize a", "authorize a"]


@pytest.mark.parametrize(("advice", "wait"), [("24", HOUR), ("25", DAY), ("30", 10 * DAY)])
def test_a_renewal_waits_as_long_as_the_networks_advice_says(books, advice, wait):
    renew(books)
    books.answer("declined", decline="hard", advice_code=advice)
    books.now += wait - 1
    assert ending(books, renew(books)) == ("failed", "card_retry_too_soon")
    books.now += 1
    renew(books)
    assert calls(books) == ["authorize a"]


@pytest.mark.parametrize(("pace", "allowed", "window"), [(MINUTE, 10, DAY), (DAY, 15, 30 * DAY)])
def test_a_card_takes_10_declines_a_day_and_15_in_30_days(books, pace, allowed, window):
    first_at = books.now
    for _ in range(allowed):
        renew(books)
        books.answer("declined", decline="hard", network_code="51")
        books.now += pace
    assert ending(books, renew(books)) == ("failed", "card_retry_limit_reached")
    books.now = first_at + window
    renew(books)
    assert calls(books) == ["authorize a"]


def test_the_networks_rules_are_configuration():
    books = books_with(network=NetworkRules(never_retry_codes=frozenset({"05"})))
    renew(books)
    books.answer("declined", decline="hard", network_code="43")
    renew(books)
    books.answer("declined", decline="soft", network_code="05")
    assert ending(books, renew(books)) == ("failed", "card_must_not_be_retried")


def test_a_completed_challenge_finishes_the_same_attempt(books):
    payment = challenged(books, via="ab")
    assert (books.status(payment), calls(books)) == ("requires_action", [])
    come_back(books, payment)
    come_back(books, payment)
    assert books.answer("approved", captured=10_000).attempt.details == "sealed"
    assert (history(books, payment), calls(books)) == ([("a", "approved")], [])
    assert books.status(payment) == "captured"


def test_an_issuer_that_wants_authentication_is_asked_again_with_one_challenge(books):
    payment = books.pay(via="ab", return_url=BACK)
    books.answer("declined", decline="authenticate")
    again = books.answer("declined", decline="authenticate").attempt
    assert (again.provider, again.instruction.challenge) == ("a", True)
    assert (ending(books, payment), calls(books)) == (("failed", "authentication_required"), [])


@pytest.mark.parametrize("fields", [{}, {"return_url": BACK, "initiator": "recurring"}])
def test_with_nobody_to_challenge_it_fails_and_does_not_cascade(books, fields):
    payment = books.pay(via="ab", **fields)
    assert books.answer("declined", decline="authenticate").attempt.instruction.return_url is None
    assert (ending(books, payment), calls(books)) == (("failed", "authentication_required"), [])


def test_a_shopper_who_fails_a_challenge_gets_no_other(books):
    payment = challenged(books, via="ab")
    come_back(books, payment)
    books.answer("declined", decline="authenticate")
    assert (ending(books, payment), calls(books)) == (("failed", "authentication_required"), [])


def test_details_that_are_refused_leave_the_challenge_open(books):
    payment = challenged(books, via="c")
    come_back(books, payment)
    books.answer("rejected")
    assert books.status(payment) == "requires_action"
    assert books.payment_state(payment).open_authorization.answer.next_action == "sealed"


def test_details_that_are_refused_on_a_resend_do_not_leave_the_payment_unknown(books):
    payment = challenged(books, via="c")
    come_back(books, payment)
    books.answer("not_processed")
    until_a_call(books, payment)
    books.answer("rejected")
    assert books.status(payment) == "requires_action"


@pytest.mark.parametrize("outcome", ["not_processed", "unknown"])
def test_a_completion_that_gets_no_result_never_moves_the_payment_elsewhere(books, outcome):
    payment = challenged(books, via="ab")
    come_back(books, payment)
    books.answer(outcome)
    assert (history(books, payment), calls(books)) == ([("a", "unknown")], [])


def test_a_completion_during_an_outage_can_be_sent_again(books):
    payment = challenged(books, via="c")
    books.traffic.down = {"c"}
    with refused(books, "provider_unavailable"):
        come_back(books, payment)
    books.traffic.down = set()
    come_back(books, payment)
    time_out(books)
    until_a_call(books, payment)
    assert books.answer("approved", captured=10_000).attempt.details == "sealed"


def test_a_challenge_left_for_30_minutes_is_voided_and_fails(books):
    payment = challenged(books, via="c")
    began_at = books.now
    until_a_call(books, payment)
    assert (books.now - began_at, calls(books)) == (30 * MINUTE, ["void c"])
    books.answer("approved")
    assert ending(books, payment) == ("failed", "authentication_abandoned")


def test_a_shopper_who_comes_back_too_late_is_not_charged(books):
    payment = challenged(books, via="c", provider_ref=None)
    books.now += 30 * MINUTE
    come_back(books, payment)
    assert (ending(books, payment), calls(books)) == (("failed", "authentication_abandoned"), [])


@pytest.mark.parametrize("provider_ref", [None, "ref"])
def test_a_canceled_challenge_ends_even_if_it_cannot_be_voided(books, provider_ref):
    payment = challenged(books, via="c", provider_ref=provider_ref)
    books.cancel(payment)
    if provider_ref:
        books.answer("declined")
    come_back(books, payment)
    assert (books.status(payment), calls(books)) == ("canceled", [])
    books.report(books.state(payment).attempts[0], "approved", provider_ref="ref")
    assert calls(books) == ["void c"]


def test_a_challenge_that_is_passed_as_it_is_canceled_is_refunded(books):
    payment = challenged(books)
    books.cancel(payment)
    books.answer("declined", code="already_captured", captured=10_000)
    assert calls(books) == ["refund a"]
    books.answer("approved")
    assert (books.status(payment), books.balance()) == ("canceled", (0, 0, 0))
