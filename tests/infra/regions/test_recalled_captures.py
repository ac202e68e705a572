"""Captures and holds that a loss took, where a line or a replay tells only a part of them."""

import pytest

from domain.core.policy import Policy
from domain.ledger.chart import SUSPENSE
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, ProviderResponse
from domain.recovery.losses import RecoverCharge
from tests.memory import provider_terms
from tests.orchestration.webhooks.rig import Rig
from tests.reconciliation.memory import SettlingBooks, line


def new_books():
    terms = provider_terms("a", has_lookup=False, retries_failures=True)
    return SettlingBooks(Policy(providers={"a": terms}))


def recall_from_line(books, amount, capture_reference=None, number=1):
    payment_id = books.new_id("pay", "key")
    recall = RecoverCharge(
        attempt_id=f"{payment_id}-a-{number}",
        provider="a",
        answer=ProviderResponse(outcome="approved", provider_ref="psp", captured=amount),
        amount=amount,
        currency="USD",
        source="settlement",
        capture_reference=capture_reference,
    )
    assert books.do(recall)
    return payment_id


def webhook(books, payment_id, action, amount, ref, reference=None, outcome="approved", **more):
    report = AttemptEvent(
        action=action,
        answer=ProviderResponse(outcome=outcome, provider_ref=ref, **more),
        amount=amount,
        currency="USD",
        reference=reference,
        approval_ref="psp",
    )
    return books.do(ApplyProviderEvent(attempt_id=f"{payment_id}-a-1", provider="a", report=report))


def test_its_late_webhook_is_not_a_second_capture():
    books = new_books()
    payment_id = recall_from_line(books, 10_000)

    webhook(books, payment_id, "capture", 10_000, "cap", f"{payment_id}-a-1-c1")

    assert (books.balance(), books.open_cases()) == ((10_000, 0, 0), [])
    assert len(books.payment_state(payment_id).attempts) == 1


def test_an_automatic_one_can_still_fail_and_be_retried():
    books = new_books()
    capture_id = f"{books.new_id('pay', 'key')}-a-1-c1"
    payment_id = recall_from_line(books, 10_000, capture_id)

    webhook(books, payment_id, "capture", 10_000, "cap", capture_id, "reversed", final=False)
    assert books.status(payment_id) == "pending"
    webhook(books, payment_id, "capture", 10_000, "cap", capture_id, retried=True)

    assert (books.status(payment_id), books.balance()) == ("captured", (10_000, 0, 0))


def test_a_partial_one_may_have_had_a_larger_hold():
    books = new_books()
    payment_id = recall_from_line(books, 4_000, books.new_id("cap", "key"))

    webhook(books, payment_id, "authorize", 10_000, "psp")

    assert books.pay(10_000, key="key", capture="manual") == payment_id
    assert (books.balance(), books.provider_calls, books.open_cases()) == ((4_000, 0, 0), [], [])


def test_a_line_brings_it_back_under_its_key_and_at_its_amount():
    books = new_books()
    payment_id = books.pay(capture="manual")
    books.answer("approved", provider_ref="psp")
    named = {"approval_ref": "psp", "operation_reference": books.new_id("cap", "key")}

    books.settle(payment_id, line("capture", 4_000, provider_ref="cap", **named))
    books.capture(payment_id, 4_000, key="key")

    assert (books.balance(), books.provider_calls, books.open_cases()) == ((0, 4_000, 0), [], [])


async def test_stripe_s_replay_of_a_lost_hold_does_not_hide_that_the_hold_has_ended():
    rig = Rig("alpha")
    rig.ask(capture="manual")
    (send,) = rig.books.provider_calls
    assert (await rig.call(send)).outcome == "approved"

    rig.on_charge("expire")

    assert (await rig.call(send)).outcome == "voided"


@pytest.mark.parametrize("capture", ["automatic", "manual"])
def test_a_surplus_one_can_still_fail_and_be_retried(capture):
    books = new_books()
    payment_id = books.pay(key="key", capture=capture)
    books.answer("approved", provider_ref="kept", captured=10_000)
    lost = f"{payment_id}-a-2"
    reference = f"{lost}-c1" if capture == "automatic" else books.new_id("cap", "lost")
    recall_from_line(books, 10_000, reference, number=2)
    assert books.answer("approved", provider_ref="refund").attempt.action == "refund"

    named = {"approval_ref": "psp", "reference": lost, "operation_reference": reference}
    for kind, amount, ref in (
        ("capture", 10_000, "first"),
        ("capture_reversal", -10_000, "first"),
        ("capture", 10_000, "second"),
        ("capture_reversal", -10_000, "second"),
        ("capture", 10_000, "second"),
    ):
        books.settle(payment_id, line(kind, amount, provider_ref=ref, **named))

    assert (books.total(SUSPENSE), books.open_cases()) == (0, [])
    assert (books.status(payment_id), books.balance()) == ("captured", (10_000, 0, 0))


@pytest.mark.parametrize("answered", [False, True])
@pytest.mark.parametrize("amount", [4_000, 10_000])
def test_its_line_is_not_taken_for_a_later_capture_under_another_key(answered, amount):
    books = new_books()
    payment_id = books.pay(capture="manual")
    books.answer("approved", provider_ref="psp")
    books.capture(payment_id, 10_000, key="later")
    lost, later = books.new_id("cap", "lost"), books.new_id("cap", "later")
    if answered:
        books.answer("pending", provider_ref="refused")

    named = {"approval_ref": "psp", "operation_reference": lost}
    books.settle(payment_id, line("capture", amount, provider_ref="cap", **named))
    webhook(books, payment_id, "capture", 10_000, "refused", later, "declined")

    assert [books.state(each).status for each in (lost, later)] == ["approved", "declined"]
    assert (books.balance(), books.open_cases()) == ((0, amount, 0), [])
