"""The rules for a provider's own retry of a failed capture or refund."""

from contextlib import suppress
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.core.policy import Policy
from domain.core.refusals import RefusalError
from domain.core.values import DAY
from domain.ledger.chart import PLATFORM_FEES, SUSPENSE, receivable
from domain.merchants.pricing import Quote
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, ProviderResponse
from domain.settlement.gaps import Gap, ReportMissing
from infra.providers.adyen.retries import is_final
from tests.memory import provider_terms
from tests.orchestration.webhooks.rig import Rig
from tests.reconciliation.memory import SettlingBooks, line

WINDOW = Policy().provider_retry_window
PRICING = Quote(percent="2", fixed={"USD": 0}).pricing()


def captured():
    """Books with a capture of 10,000 that the provider knows as `first`."""
    terms = provider_terms("a", has_lookup=False, retries_failures=True)
    books = SettlingBooks(Policy(providers={"a": terms}), pricing=PRICING)
    payment = books.pay(capture="manual", order_id="order")
    books.answer("approved", provider_ref="psp")
    capture = books.capture(payment)
    books.answer("pending", provider_ref="first")
    return books, payment, capture


def refunded():
    books, payment, capture = captured()
    books.report(capture, "approved", provider_ref="first")
    books.settle(payment, line("capture", 10_000, provider_ref="first"))
    refund = books.refund(payment, 6_000)
    books.answer("pending", provider_ref="re-first")
    return books, payment, refund


def fail(books, operation, ref, final=False):
    books.report(operation, "reversed", provider_ref=ref, final=final)


def is_taken(books):
    with suppress(RefusalError):
        books.pay(order_id="order")
        return False
    return True


@given(
    action=st.sampled_from(["capture", "refund"]),
    is_new=st.booleans(),
    order=st.permutations(range(9)),
)
def test_webhooks_and_lines_of_a_retry_end_alike_in_any_order(action, is_new, order):
    books, payment, operation = captured() if action == "capture" else refunded()
    first, amount = ("first", 10_000) if action == "capture" else ("re-first", -6_000)
    second = "second" if is_new else first
    webhooks = [
        ("approved", {"provider_ref": first}),
        ("reversed", {"provider_ref": first, "final": False}),
        ("approved", {"provider_ref": second, "retried": True}),
    ]
    lines = [
        line(kind, gross, provider_ref=ref, operation_reference=operation)
        for kind, gross, ref in (
            (action, amount, first),
            (f"{action}_reversal", -amount, first),
            (action, amount, second),
        )
    ]
    # Each webhook comes twice. Whatever is too early is tried again after the rest.
    news = [*webhooks, *webhooks, *(books.claim(each, payment).to_post for each in lines)]

    def waits(each):
        if each not in webhooks:
            return books.post(each, may_defer=True) == "wait"
        try:
            books.report(operation, each[0], **each[1])
        except RefusalError as refusal:
            return refusal.code == "too_early"
        return False

    waiting = [news[place] for place in order]
    for _ in range(3):
        waiting = [each for each in waiting if waits(each)]

    books.check()
    kept = 10_000 if action == "capture" else 4_000
    assert (waiting, books.open_cases(), books.status(payment)) == ([], [], "captured")
    assert books.balance() == (0, kept * 98 // 100, 0)
    assert (books.account(PLATFORM_FEES), books.account(receivable("a"))) == (-kept // 50, 0)


@pytest.mark.parametrize("second", ["dashboard", "new"])
def test_a_retried_refund_from_the_dashboard_stands_once_in_any_order(second):
    done = ProviderResponse(outcome="approved", provider_ref="dashboard")
    failed = ProviderResponse(outcome="reversed", provider_ref="dashboard", final=False)
    again = ProviderResponse(outcome="approved", provider_ref=second, retried=True)

    def waits(books, payment, answer):
        event = AttemptEvent(action="refund", answer=answer, amount=6_000, currency="USD")
        approval = books.state(payment).approval
        try:
            books.do(ApplyProviderEvent(attempt_id=approval, provider="a", report=event))
        except RefusalError as refusal:
            return refusal.code == "too_early"
        return False

    for order in permutations((done, failed, again)):
        books, payment, capture = captured()
        books.report(capture, "approved", provider_ref="first")
        waiting = order
        for _ in range(3):
            waiting = [each for each in waiting if waits(books, payment, each)]

        books.check()
        assert (waiting, books.state(payment).refunded) == ([], 6_000), order


@pytest.mark.parametrize("action", ["capture", "refund"])
def test_a_second_failure_that_a_line_has_booked_is_not_booked_again_by_its_webhook(action):
    books, payment, operation = captured() if action == "capture" else refunded()
    first, amount = ("first", 10_000) if action == "capture" else ("re-first", -6_000)
    books.report(operation, "approved", provider_ref=first)
    fail(books, operation, first)
    books.report(operation, "approved", provider_ref="third", retried=True)
    done, failed = (action, amount), (f"{action}_reversal", -amount)
    rows = [(done, first), (failed, first), (done, "second"), (failed, "second"), (done, "third")]
    lines = (line(*row, provider_ref=ref, operation_reference=operation) for row, ref in rows)
    books.settle(payment, *lines)

    books.report(operation, "approved", provider_ref="second", retried=True)
    fail(books, operation, "second")

    assert (books.state(operation).status, books.open_cases()) == ("approved", [])
    assert books.account(receivable("a")) == 0


def test_when_the_window_ends_the_order_is_free_once_the_hold_is_voided():
    books, payment, capture = captured()
    fail(books, capture, "first")
    books.wait(WINDOW - 1, payment)
    assert (books.status(payment), books.provider_calls, is_taken(books)) == ("pending", [], True)
    books.wait(1, payment)
    assert is_taken(books)
    assert books.answer("approved").attempt.action == "void"
    assert (books.status(payment), is_taken(books)) == ("failed", False)


def test_a_final_reason_ends_a_window_that_is_open():
    books, payment, capture = captured()
    fail(books, capture, "first")
    fail(books, capture, "first", final=True)
    assert (books.status(payment), is_taken(books)) == ("failed", False)


def test_a_capture_that_is_retried_while_its_void_is_on_the_way_is_refunded():
    books, payment, capture = captured()
    fail(books, capture, "first")
    books.wait(WINDOW, payment)
    books.report(capture, "approved", provider_ref="first", retried=True)
    assert books.answer("declined").attempt.action == "void"
    assert books.answer("approved").attempt.action == "refund"
    assert (books.status(payment), books.open_cases()) == ("failed", [])
    assert (books.balance(), books.account(SUSPENSE)) == ((0, 0, 0), 0)
    books.check()


def test_a_queued_refund_waits_for_the_retry_of_its_capture():
    books, payment, capture = captured()
    books.report(capture, "approved", provider_ref="first")
    books.traffic.down = {"a"}
    refund = books.refund(payment, 6_000)
    fail(books, capture, "first")
    books.traffic.down = set()
    books.wait(DAY, payment)
    assert (books.provider_calls, books.open_cases()) == ([], [])
    books.report(capture, "approved", provider_ref="second")
    assert books.answer("approved").attempt.id == refund
    assert books.balance() == (3_920, 0, 0)


def test_a_refund_is_released_when_its_window_ends_and_is_a_case_if_it_is_paid_later():
    books, payment, refund = refunded()
    fail(books, refund, "re-first")
    assert (books.balance(), books.state(payment).refundable) == ((0, 3_920, 5_880), 4_000)
    books.wait(WINDOW, payment)
    assert (books.balance(), books.state(payment).refundable) == ((0, 9_800, 0), 10_000)

    books.report(refund, "approved", provider_ref="re-first", retried=True)
    assert (books.balance(), books.state(payment).refunded) == ((0, 3_920, 0), 6_000)
    assert books.open_cases() == ["conflicting_reports"]
    books.check()


def test_a_capture_that_failed_before_it_was_settled_needs_only_the_line_of_its_retry():
    books, payment, capture = captured()
    fail(books, capture, "first")
    books.report(capture, "approved", provider_ref="first", retried=True)
    assert books.do(ReportMissing(gaps=(Gap(payment, f"capture:{capture}"),), why="late")) == []
    assert books.balance() == (9_800, 0, 0)
    books.settle(payment, line("capture", 10_000, provider_ref="first"))
    assert (books.balance(), books.account(receivable("a"))) == ((0, 9_800, 0), 0)


@pytest.mark.parametrize("failed", [False, True])
def test_a_further_line_is_a_retry_only_after_a_failure(failed):
    books, payment, _ = captured()
    lines = [line("capture", 10_000, provider_ref="first") for _ in range(2)]
    failures = [line("capture_reversal", -10_000, provider_ref="first")] * failed
    books.settle(payment, *lines, *failures)
    assert books.open_cases() == ([] if failed else ["duplicate_charge"])
    assert books.balance() == (0, 9_800, 0)


@pytest.mark.parametrize(
    ("reason", "final"),
    [
        ("Capture Failed", False),
        (None, False),
        ("Capture rejected by card scheme because of a technical issue.", False),
        ("Capture rejected by card scheme: 30 (incorrect request).", False),
        ("Capture rejected by card scheme: 03 (account configuration error).", False),
        ("Capture rejected by card scheme: 54 (capture expired).", True),
        ("Capture rejected by card scheme: 57. This capture cannot be re-captured.", True),
        ("Capture rejected by card scheme because the shopper cancelled the recurring", True),
    ],
)
def test_only_a_reason_that_rules_out_a_retry_is_final(reason, final):
    assert is_final("CAPTURE_FAILED", reason) == is_final("REFUND_FAILED", reason) == final


async def test_a_reversed_chargeback_is_won_only_once_the_issuer_has_let_it_stand():
    rig = Rig("gamma")
    payment = await rig.charge()
    dispute = rig.on_charge("dispute")
    for outcome, status in (("reversed", "under_review"), ("won", "won")):
        rig.control(f"disputes/{dispute['id']}", outcome=outcome)
        await rig.deliver(*rig.post())
        (seen,) = rig.document(payment)["disputes"]
        assert (seen["status"], seen["amount_withdrawn"]) == (status, 0)
