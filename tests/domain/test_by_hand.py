"""An operator's word on an unknown, and the ways in which it is put right."""

import pytest

from domain.core.values import MINUTE
from domain.payments.operators import CorrectProviderRef, ResolveUnknownOutcome
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, ProviderResponse
from tests.domain.support import calls, ending, hold, refused, time_out, until_a_call


def settle(books, attempt, outcome, **fields):
    books.now += MINUTE
    ids = {"payment_id": attempt.payment_id, "attempt_id": attempt.id}
    return books.do(ResolveUnknownOutcome(outcome=outcome, evidence="seen", **ids, **fields))


def correct(books, attempt, provider_ref):
    ids = {"payment_id": attempt.payment_id, "attempt_id": attempt.id}
    return books.do(CorrectProviderRef(provider_ref=provider_ref, evidence="seen", **ids))


def mistyped(books, **fields):
    books.pay(via="c", **fields)
    settle(books, attempt := time_out(books), "approved", provider_ref="typo")
    return attempt


@pytest.mark.parametrize(
    ("kind", "then", "renewal"),
    [
        (None, 0, "pending"),
        ("hard", 0, "pending"),
        ("do_not_retry", 0, "failed"),
        ("soft", 1, "pending"),
    ],
)
def test_the_kind_of_a_decline_decides_what_is_tried_next(books, kind, then, renewal):
    card = {"via": "ab", "initiator": "recurring", "customers": {"a": "cus", "b": "cus"}}
    books.pay(**card)
    settle(books, time_out(books), "declined", decline=kind)
    assert calls(books) == ["authorize b"] * then
    assert books.status(books.pay(**card)) == renewal


@pytest.mark.parametrize(
    ("outcome", "fields"),
    [("not_done", {"decline": "hard"}), ("declined", {"captured": 1})],
)
def test_an_outcome_that_contradicts_its_details_is_refused(books, outcome, fields):
    books.pay()
    attempt = time_out(books)
    with refused(books, "invalid_request"):
        settle(books, attempt, outcome, **fields)


@pytest.mark.parametrize("outcome", ["approved", "declined", "not_done"])
def test_a_dry_run_changes_nothing_and_says_what_the_real_one_does(books, outcome):
    books.pay(via="ab")
    attempt, events = time_out(books), len(books.log)
    preview = settle(books, attempt, outcome, provider_ref="ref", dry_run=True)
    assert (len(books.log), books.provider_calls) == (events, [])
    assert settle(books, attempt, outcome, provider_ref="ref").consequences == preview.consequences


@pytest.mark.parametrize(
    ("outcome", "then", "status"),
    [("not_done", ["void a"], "pending"), ("declined", [], "needs_attention")],
)
def test_a_void_is_made_afresh_only_if_it_never_ran(books, outcome, then, status):
    books.cancel(payment := hold(books))
    settle(books, time_out(books), outcome)
    assert (calls(books), books.status(payment)) == (then, status)


def test_a_void_that_failed_for_a_wrong_id_is_sent_again_for_the_right_one(books):
    attempt = mistyped(books)
    books.answer("rejected")
    books.answer("rejected")
    correct(books, attempt, "true")
    assert books.answer("approved").attempt.instruction.approval_ref == "true"
    assert (ending(books, attempt.payment_id)[0], books.open_cases()) == ("failed", [])


def test_what_was_already_done_under_a_wrong_id_becomes_a_case(books):
    attempt = mistyped(books)
    books.answer("approved")
    correct(books, attempt, "true")
    assert books.open_cases() == ["conflicting_reports"]


def test_an_id_that_the_provider_gave_cannot_be_changed(books):
    attempt = books.payment_state(books.charge()).attempts[0]
    with refused(books, "not_typed"):
        correct(books, attempt, "other")


def test_the_providers_own_id_replaces_a_typed_one_and_is_no_second_charge(books):
    attempt = mistyped(books, capture="manual")
    books.report(attempt.id, "approved", provider_ref="true")
    assert (calls(books), books.state(attempt.id).provider_ref) == ([], "true")
    assert books.open_cases() == ["conflicting_reports"]


def test_a_refund_that_names_only_its_payment_never_settles_an_unknown_one(books):
    payment = books.charge(via="c")
    books.refund(payment, 3_000)
    for _ in range(4):
        refund = time_out(books)
        until_a_call(books, payment)
    time_out(books)
    approval = books.state(payment).approval
    answer = ProviderResponse(outcome="approved", provider_ref="re_1")
    report = AttemptEvent(
        action="refund", answer=answer, reference=approval, amount=3_000, currency="USD"
    )
    webhook = ApplyProviderEvent(attempt_id=approval, provider="c", report=report)
    with refused(books, "too_early"):
        books.do(webhook)
    settle(books, refund, "approved")
    books.do(webhook)
    assert (books.state(payment).refunded, books.state(refund.id).provider_ref) == (3_000, "re_1")
