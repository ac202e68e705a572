"""What may and may not follow an error that a provider keeps under its key."""

import pytest

from domain.core.values import DAY, HOUR, SECOND
from domain.payments.providers import ProviderResponse
from infra.providers.stripe import responses
from infra.providers.stripe.objects import Error, Intent
from tests.infra.providers.builders import call
from tests.memory import MemoryBooks
from tests.orchestration.webhooks.rig import Rig

HELD = {
    "id": "pi_1",
    "status": "requires_capture",
    "amount": 1000,
    "amount_capturable": 1000,
    "amount_received": 0,
}


def unconfirmed():
    """Books whose payment has its intent's cancel on the way."""
    books = MemoryBooks()
    payment = books.pay(via="ab")
    books.answer("unknown", code="http_500", error_is_stored=True)
    books.skip_to_next_task(payment)
    books.answer("unknown", code="not_confirmed", provider_ref="pi_1")
    (void,) = books.provider_calls
    assert void.attempt.instruction.approval_ref == "pi_1"
    return books, payment, books.state(payment).attempts[0]


async def test_a_capture_that_keeps_meeting_500s_is_sent_ever_less_often_until_it_runs():
    rig = Rig("alpha")
    payment = rig.ask(capture="manual")
    await rig.run_provider_calls()
    rig.control("faults", mode="error_500_before")
    rig.books.capture(payment)
    await rig.run_provider_calls()
    await rig.run_for(6 * HOUR // SECOND, payment)
    assert 10 < rig.bench.provider.received["capture"] < 20
    rig.control("faults", mode="none")
    await rig.run_for(2 * HOUR // SECOND, payment)
    assert (rig.books.status(payment), rig.books.open_cases()) == ("captured", [])
    assert rig.bench.rows()[0]["captured"] == 10_000


async def test_a_refund_that_met_a_stored_500_is_never_sent_again():
    rig = Rig("alpha")
    payment = await rig.charge()
    rig.control("faults", mode="error_500_before", count=1)
    refund = rig.books.refund(payment, 3_000)
    await rig.run_provider_calls()
    await rig.run_for(HOUR // SECOND, payment)
    assert (rig.bench.provider.received["refund"], rig.books.state(refund).status) == (1, "unknown")
    assert rig.books.open_cases() == ["unresolved_unknown"]


def test_a_capture_whose_key_has_expired_goes_under_a_new_one_only_if_that_is_safe():
    books = MemoryBooks()
    payment = books.pay(capture="manual")
    books.answer("approved", provider_ref="pi_1")
    capture = books.capture(payment)
    books.answer("unknown")
    books.wait(2 * DAY, payment)
    books.answer("absent")
    assert books.provider_calls == []
    books.skip_to_next_task(payment)
    books.answer("absent", new_key_is_safe=True)
    assert books.provider_calls[0].attempt.instruction.key == f"{capture}-k2"


@pytest.mark.parametrize(("multicapture", "is_safe"), [("unavailable", True), ("available", None)])
def test_an_intent_that_takes_several_captures_gets_no_new_key(multicapture, is_safe):
    instruction = call("capture").instruction
    card = {"card": {"multicapture": {"status": multicapture}}}
    charge = {"id": "ch_1", "payment_method_details": card}
    intent = Intent.model_validate(
        HELD | {"currency": instruction.currency, "latest_charge": charge}
    )
    assert responses.of_intent(instruction, intent).new_key_is_safe is is_safe


def test_no_provider_is_tried_until_the_unconfirmed_intent_is_cancelled():
    books, payment, attempt = unconfirmed()
    # Stripe confirms it after all, and our cancel then releases that hold.
    books.report(attempt, "approved", provider_ref="pi_1")
    assert (books.status(payment), len(books.provider_calls)) == ("pending", 1)
    books.answer("approved")
    assert [provider_call.attempt.provider for provider_call in books.provider_calls] == ["b"]


def test_an_intent_that_is_charged_before_its_cancel_arrives_is_the_payments_charge():
    books, payment, _ = unconfirmed()
    books.answer("declined", code="already_captured", captured=10_000)
    assert (books.status(payment), books.provider_calls, books.open_cases()) == ("captured", [], [])


async def test_a_905_after_a_send_that_may_have_run_leaves_the_payment_unknown():
    rig = Rig("gamma")
    payment = rig.ask()
    rig.record(rig.books.provider_calls.pop(), ProviderResponse(outcome="unknown", code="timeout"))
    rig.control("faults", mode="misconfigured")
    await rig.run_for(60, payment)
    (attempt,) = rig.books.payment_state(payment).attempts
    assert (attempt.status, attempt.code) == ("unknown", "905")


@pytest.mark.parametrize(
    ("status", "fields", "outcome", "fault"),
    [
        (402, {}, "rejected", "account"),
        (400, {"code": "testmode_charges_only"}, "rejected", "account"),
        (400, {"code": "amount_too_small"}, "rejected", None),
        (402, {"code": "payment_intent_authentication_failure"}, "declined", None),
        (402, {"decline_code": "stolen_card"}, "declined", None),
    ],
)
def test_a_stripe_refusal_is_a_decline_only_if_it_is_about_the_card(status, fields, outcome, fault):
    error = Error(type="invalid_request_error", **fields)
    answer = responses.failed_authorization(call().instruction, error, status)
    assert (answer.outcome, answer.setup_fault) == (outcome, fault)
