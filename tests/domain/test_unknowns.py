"""Never sent is not unanswered: what it takes to leave a provider, and what if it charges late."""

from dataclasses import replace

import pytest

from domain.core.values import DAY, HOUR, MINUTE, SECOND
from domain.ledger.chart import SUSPENSE, receivable
from domain.payments.operators import ResolveUnknownOutcome
from tests.domain.support import (
    calls,
    find_absent_for_good,
    history,
    hold,
    refused,
    time_out,
    until_a_call,
)
from tests.memory import START, provider_terms


def settle_unknown(books, attempt, outcome, evidence="Seen in the dashboard.", **fields):
    ids = {"payment_id": attempt.payment_id, "attempt_id": attempt.id}
    books.do(ResolveUnknownOutcome(outcome=outcome, evidence=evidence, **ids, **fields))


def charged_at_b_after_leaving_a(books, **fields):
    payment = books.pay(8_400, via="ab", **fields)
    time_out(books)
    abandoned = find_absent_for_good(books, payment)
    books.answer("approved", provider_ref="at-b", captured=0 if fields else 8_400)
    return payment, abandoned


@pytest.mark.parametrize("outcome", ["not_processed", "rejected"])
def test_a_send_that_provably_did_not_run_moves_to_the_next_provider_at_once(books, outcome):
    books.pay(via="ab")
    books.answer(outcome)
    assert calls(books) == ["authorize b"]


@pytest.mark.parametrize("via", ["ab", "cb"])
def test_no_timer_fails_an_unknown_or_sends_it_elsewhere(books, via):
    books.traffic.down = {"b"}
    payment = books.pay(via=via)
    books.traffic.down = set()
    for wait in (MINUTE, HOUR, DAY, 400 * DAY):
        while books.provider_calls:
            assert books.answer("unknown").attempt.provider == via[0]
        books.wait(wait, payment)
    assert (books.status(payment), history(books, payment)) == ("pending", [(via[0], "unknown")])


@pytest.mark.parametrize("outcome", ["not_processed", "rejected", "unknown"])
def test_an_error_on_a_resend_leaves_it_unknown(books, outcome):
    payment = books.pay(via="ab")
    first = time_out(books)
    until_a_call(books, payment)
    books.answer("absent")
    resend = books.answer(outcome).attempt
    assert (resend.instruction, resend.sends) == (first.instruction, 2)
    assert (history(books, payment), calls(books)) == ([("a", "unknown")], [])


@pytest.mark.parametrize("action", ["capture", "refund"])
def test_an_operation_whose_key_another_charge_has_used_gets_one_key_of_its_own(books, action):
    payment = books.pay(capture="manual")
    books.answer("approved", provider_ref="second", captured=10_000 * (action == "refund"))
    operation, keys = getattr(books, action)(payment, 500), []
    books.answer("unknown", code="idempotency_error")
    while len(keys) < 2:
        until_a_call(books, payment)
        if books.provider_calls[0].kind == "look_up":
            books.answer("absent")
        else:
            # A crash loses the answer.
            keys.append(books.provider_calls.pop().attempt.instruction.key)
    assert keys == [f"{operation}-second"] * 2


def test_a_decline_on_a_resend_is_the_result(books):
    payment = books.pay(via="c")
    time_out(books)
    until_a_call(books, payment)
    books.answer("declined", decline="hard")
    assert books.status(payment) == "failed"


def test_a_send_whose_answer_a_crash_lost_is_looked_up_after_its_deadline(books):
    payment = books.pay(via="ab")
    books.provider_calls.clear()
    until_a_call(books, payment)
    assert (books.now - START, calls(books)) == (4 * SECOND, ["look_up a"])
    books.answer("approved", captured=10_000)
    assert books.status(payment) == "captured"


def test_a_late_word_that_the_first_send_did_not_run_says_nothing_of_the_resend(books):
    payment = books.pay(via="c")
    first = books.provider_calls.pop()
    until_a_call(books, payment)
    books.answer("not_processed", first)
    assert history(books, payment) == [("c", "unknown")]


def test_lookups_double_from_2_to_120_seconds(books):
    payment = books.pay()
    time_out(books)
    books.cancel(payment)
    waits = []
    for _ in range(8):
        before = books.now
        until_a_call(books, payment)
        waits.append((books.now - before) / SECOND)
        books.answer("unknown")
    assert waits == [2, 4, 8, 16, 32, 64, 120, 120]


def test_absent_is_final_only_ten_minutes_past_the_last_sends_deadline(books):
    payment = books.pay(via="ab")
    time_out(books)
    attempt = books.state(find_absent_for_good(books, payment))
    assert (attempt.sends, books.now - attempt.deadline) == (3, 10 * MINUTE)
    assert calls(books) == ["authorize b"]


def test_a_lookup_that_began_too_early_is_not_final_however_late_it_answers(books):
    payment = books.pay(via="ab")
    time_out(books)
    until_a_call(books, payment)
    books.now += 20 * MINUTE
    books.answer("absent")
    assert history(books, payment) == [("a", "unknown")]


def test_absent_at_another_endpoint_proves_nothing_and_the_key_is_not_used_there(books):
    payment = books.pay(via="ab")
    time_out(books)
    moved = provider_terms("a", endpoint="https://elsewhere.example")
    books.policy = replace(books.policy, providers={**books.policy.providers, "a": moved})
    books.wait(20 * MINUTE, payment)
    books.answer("absent")
    assert (history(books, payment), calls(books)) == ([("a", "unknown")], [])


@pytest.mark.parametrize("action", ["capture", "refund"])
def test_absent_never_fails_an_operation_or_gives_it_a_new_key(books, action):
    payment = hold(books) if action == "capture" else books.charge()
    operation = getattr(books, action)(payment)
    first = time_out(books)
    books.wait(5 * HOUR, payment)
    books.answer("absent")
    assert time_out(books).instruction == first.instruction
    books.wait(20 * DAY, payment)
    books.answer("absent")
    assert (books.state(operation).status, calls(books)) == ("unknown", [])


@pytest.mark.parametrize(("age", "resent"), [(DAY - 3 * SECOND, True), (DAY - 2 * SECOND, False)])
def test_a_resend_goes_only_if_it_will_arrive_while_the_key_is_kept(books, age, resent):
    payment = books.pay(via="c")
    books.answer("unknown")
    books.wait(age, payment)
    assert (bool(books.provider_calls), history(books, payment)) == (resent, [("c", "unknown")])


def test_an_unknown_becomes_a_case_at_900_seconds_which_its_result_closes(books):
    payment = books.pay(via="c")
    attempt = time_out(books)
    books.traffic.down = {"c"}
    books.wait(897 * SECOND, payment)
    assert books.open_cases() == []
    books.wait(SECOND, payment)
    assert (books.open_cases(), books.status(payment)) == (["unresolved_unknown"], "pending")
    books.report(attempt.id, "approved", captured=10_000)
    assert (books.open_cases(), books.status(payment)) == ([], "captured")


def test_an_answer_lost_in_a_crash_needs_no_provider_to_become_a_case(books):
    payment = books.pay(via="c")
    books.provider_calls.clear()
    books.set_mode("c", "off")
    assert [task.providers for task in books.payment_state(payment).due_tasks()] == [()]
    books.wait(900 * SECOND, payment)
    assert (books.open_cases(), calls(books)) == (["unresolved_unknown"], [])


@pytest.mark.parametrize(("action", "alert_after"), [("capture", HOUR), ("refund", 3 * DAY)])
def test_a_receipt_whose_webhook_never_comes_becomes_a_case(books, action, alert_after):
    payment = hold(books, via="c") if action == "capture" else books.charge(via="c")
    getattr(books, action)(payment)
    books.answer("pending")
    books.skip_to_next_task(payment)
    assert (books.now - START, books.open_cases()) == (alert_after, ["unresolved_unknown"])


def test_an_answer_that_a_webhook_overtook_still_gives_the_saved_card(books):
    payment = books.pay(via="c", capture="manual")
    provider_call = books.provider_calls.pop()
    books.report(provider_call.attempt.id, "approved", provider_ref="at-c")
    card = {"saved_token": "kept", "network_transaction_id": "123"}
    books.answer("approved", provider_call, provider_ref="at-c", **card)
    assert books.payment_state(payment).attempts[0].answer.model_dump(include=set(card)) == card


def test_a_surplus_charge_goes_to_suspense_and_is_refunded(books):
    payment, abandoned = charged_at_b_after_leaving_a(books)
    books.report(abandoned, "approved", provider_ref="at-a", captured=8_400)
    books.report(abandoned, "approved", provider_ref="at-a", captured=8_400)
    assert (books.account(SUSPENSE), calls(books)) == (-8_400, ["refund a"])
    assert books.answer("approved").attempt.instruction.approval_ref == "at-a"
    assert books.account(SUSPENSE) == books.account(receivable("a")) == 0
    assert (books.status(payment), books.balance()) == ("captured", (8_400, 0, 0))
    assert books.state(payment).refundable == 8_400


def test_an_abandoned_attempt_is_watched_and_a_late_hold_is_voided(books):
    payment, _ = charged_at_b_after_leaving_a(books)
    until_a_call(books, payment)
    assert books.answer("approved", provider_ref="at-a").kind == "look_up"
    assert books.answer("approved").attempt.action == "void"
    assert history(books, payment) == [("a", "voided"), ("b", "approved")]


def test_the_watch_on_an_abandoned_attempt_ends(books):
    payment, _ = charged_at_b_after_leaving_a(books)
    while list(books.payment_state(payment).due_tasks()):
        until_a_call(books, payment)
        books.answer("absent")
    assert DAY < books.now - START < 3 * DAY


def test_a_late_approval_is_surplus_even_before_the_next_attempt_is_answered(books):
    payment = books.pay(via="ab")
    time_out(books)
    books.report(find_absent_for_good(books, payment), "approved", provider_ref="at-a")
    assert (books.state(payment).approval, calls(books)) == (None, ["authorize b", "void a"])


def test_a_surplus_that_cannot_be_undone_is_a_case_and_does_not_hold_up_the_capture(books):
    payment, abandoned = charged_at_b_after_leaving_a(books, capture="manual")
    books.report(abandoned, "approved", provider_ref="at-a")
    books.answer("declined")
    assert (books.open_cases(), books.payment_state(payment).is_dead_letter) == (
        ["undo_failed"],
        True,
    )
    assert books.status(payment) == "authorized"
    books.capture(payment)
    assert calls(books) == ["capture b"]


def test_an_earlier_attempts_failure_leaves_the_payment_captured(books):
    payment = books.pay(via="ab")
    first = books.answer("declined", decline="soft", provider_ref="at-a").attempt
    books.answer("approved", captured=10_000)
    assert not books.report(first.id, "declined", decline="hard", provider_ref="at-a")
    assert books.status(payment) == "captured"


def test_an_operator_settles_an_unknown_only_with_evidence_and_after_its_deadline(books):
    payment = books.pay()
    attempt = books.answer("unknown").attempt
    with refused(books, "send_in_flight"):
        settle_unknown(books, attempt, "not_done")
    books.now += MINUTE
    with refused(books, "evidence_required"):
        settle_unknown(books, attempt, "not_done", evidence=" ")
    with refused(books, "provider_ref_required"):
        settle_unknown(books, attempt, "approved")
    settle_unknown(books, attempt, "approved", provider_ref="ref", captured=10_000)
    assert books.status(payment) == "captured"
    with refused(books, "not_unknown"):
        settle_unknown(books, attempt, "approved", provider_ref="ref", captured=10_000)


def test_a_charge_that_an_operator_wrongly_ruled_out_is_undone(books):
    payment = books.pay(via="ab")
    attempt = time_out(books)
    books.now += SECOND
    settle_unknown(books, attempt, "not_done")
    books.answer("approved", provider_ref="at-b", captured=10_000)
    books.report(attempt.id, "approved", provider_ref="at-a", captured=10_000)
    assert (books.status(payment), calls(books)) == ("captured", ["refund a"])


def test_a_refund_that_an_operator_wrongly_ruled_out_is_booked_when_it_shows(books):
    payment = books.charge(10_000)
    books.refund(payment, 4_000)
    refund = time_out(books)
    books.now += SECOND
    settle_unknown(books, refund, "not_done")
    books.report(refund.id, "approved", provider_ref="refund")
    books.report(refund.id, "approved", provider_ref="refund")
    assert (books.balance(), books.open_cases()) == ((6_000, 0, 0), ["conflicting_reports"])


def test_a_void_that_an_operator_finds_never_ran_is_made_afresh(books):
    books.cancel(hold(books))
    void = time_out(books)
    books.now += SECOND
    settle_unknown(books, void, "not_done")
    assert (calls(books), books.open_cases()) == (["void a"], [])


def test_a_charge_that_a_resend_makes_after_the_payments_lifetime_is_undone(books):
    payment = books.pay(via="c")
    time_out(books)
    books.traffic.down = {"c"}
    books.wait(6 * HOUR, payment)
    books.traffic.down = set()
    books.wait(SECOND, payment)
    assert books.status(payment) == "pending"
    books.answer("approved", provider_ref="at-c")
    assert books.answer("approved").attempt.action == "void"
    assert (books.status(payment), books.state(payment).reason) == ("failed", "expired")
    assert books.balance() == (0, 0, 0)
