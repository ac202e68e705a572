"""What a person has booked stays true, or is put right, when more becomes known."""

import pytest

from domain.core.decision import Decision
from domain.core.events import fold
from domain.ledger.chart import ADJUSTMENTS, PLATFORM_FEES, SUSPENSE, WRITE_OFFS, receivable
from domain.merchants.pricing import Pricing
from domain.operations.cases import CaseClosed
from tests.domain.support import calls, refused, time_out
from tests.domain.test_by_hand import settle
from tests.reconciliation.memory import SettlingBooks, line
from tests.reconciliation.test_endings import failed_after_a_refund, reported_both_ways, told
from tests.reconciliation.test_resolutions import refusal

UNFUNDED = "refunded_without_capture"


def test_a_refund_that_comes_back_pays_back_its_write_off():
    books = SettlingBooks()
    refund = failed_after_a_refund(books)
    books.remedy("write_off", UNFUNDED, amount=2_000)
    books.report(refund, "reversed", provider_ref="re_1", final=False)
    assert (books.total(WRITE_OFFS), books.balance()) == (2_000, (0, -1_000, 3_000))
    books.skip_to_next_task(books.state(refund).payment_id)
    assert (books.total(WRITE_OFFS), books.balance()) == (0, (0, 0, 0))
    assert UNFUNDED not in books.open_cases()

    books.report(refund, "approved", provider_ref="re_1", retried=True)
    books.remedy("write_off", UNFUNDED, amount=3_000)
    assert (books.total(WRITE_OFFS), books.balance()) == (3_000, (0, 0, 0))


def test_a_further_refund_reopens_the_case_for_no_more_than_its_own_amount():
    books = SettlingBooks()
    payment = books.state(refund := failed_after_a_refund(books)).payment_id
    books.remedy("adjust", UNFUNDED, amount=3_000)
    books.report(refund, "approved", provider_ref="re_2")
    assert refusal(books.remedy, "write_off", UNFUNDED, amount=3_001) == "invalid_request"
    books.remedy("write_off", UNFUNDED, amount=3_000)
    books.settle(payment, line("refund_reversal", 3_000, provider_ref="re_1"))
    assert (books.total(WRITE_OFFS), books.total(ADJUSTMENTS)) == (0, 3_000)
    assert books.balance() == (0, 0, 0)


def test_a_late_capture_returns_what_was_not_refunded_and_repays_the_write_off():
    books = SettlingBooks()
    payment = books.state(failed_after_a_refund(books)).payment_id
    books.remedy("write_off", UNFUNDED, amount=3_000)
    books.report(books.state(payment).captured_by, "approved", provider_ref="cap", retried=True)
    assert books.answer("approved", provider_ref="re_2").attempt.amount == 17_000
    assert (books.total(WRITE_OFFS), books.total(SUSPENSE), books.balance()) == (0, 0, (0, 0, 0))
    assert books.open_cases() == []


def test_a_write_off_by_an_earlier_release_is_reopened_when_its_refund_comes_back():
    books = SettlingBooks()
    refund = failed_after_a_refund(books)
    decision = Decision(books.aggregates.get, books.now, books.policy, books.traffic)
    decision.record(case := books.case(UNFUNDED).id, CaseClosed(resolution="written_off", why=""))
    books.aggregates[case] = fold(books.aggregates[case], decision.facts[0])
    books.report(refund, "reversed")
    books.settle(books.charge(9_000), line("capture", 9_000))
    books.remedy("write_off", UNFUNDED, amount=-3_000)
    books.wait(1, books.state(refund).payment_id)
    assert (UNFUNDED in books.open_cases(), books.total(WRITE_OFFS)) == (False, -3_000)


def test_a_case_that_paid_the_merchant_reopens_when_the_provider_moves_money():
    books = told(reported_both_ways)
    case = books.remedy("write_off", amount=4_000).opened
    books.report(case.subject, "reversed")
    assert "has paid the merchant 40.00 USD" in books.case().opened.summary
    books.remedy("write_off", amount=-4_000)
    books.wait(1, case.payment_id)
    assert (books.total(WRITE_OFFS), sum(books.balance()), books.open_cases()) == (0, 10_000, [])


def wrongly_done(action):
    """Gives books in which an operator has said that an unknown moved money, and that attempt."""
    books = SettlingBooks(pricing=Pricing(rate_ppm=100_000))
    fields = {}
    if action == "refund":
        books.settle(payment := books.charge(10_000), line("capture", 10_000))
        books.refund(payment, 4_000)
    elif action == "capture":
        books.pay(10_000)
        books.answer("approved", provider_ref="psp")
    else:
        books.pay(10_000)
        fields = {"provider_ref": "psp", "captured": 10_000}
    settle(books, attempt := time_out(books), "approved", **fields)
    return books, attempt


def its_line(attempt):
    if attempt.action == "refund":
        return line("refund", -4_000, provider_ref="re_1", operation_reference=attempt.id)
    return line("capture", 10_000, approval_ref="psp")


each_action = pytest.mark.parametrize("action", ["authorize", "capture", "refund"])


@each_action
@pytest.mark.parametrize("outcome", ["declined", "not_done"])
def test_what_was_wrongly_settled_as_done_is_reversed_with_its_fee(action, outcome):
    books, attempt = wrongly_done(action)
    settle(books, attempt, outcome)
    sale, fee = (10_000, 1_000) if action == "refund" else (0, 0)
    assert (books.balance(), books.total(PLATFORM_FEES)) == ((0, sale - fee, 0), -fee)
    assert (books.total(receivable("a")), books.state(attempt.payment_id).refundable) == (0, sale)
    books.check()
    with refused(books, "not_unknown"):
        settle(books, attempt, outcome)


@each_action
def test_the_providers_decline_of_what_was_settled_as_done_is_a_case(action):
    books, attempt = wrongly_done(action)
    books.report(attempt.id, "declined")
    assert books.open_cases() == ["conflicting_reports"]
    settle(books, attempt, "declined")
    assert books.open_cases() == []


@each_action
def test_what_a_line_has_confirmed_cannot_be_reversed(action):
    books, attempt = wrongly_done(action)
    books.settle(attempt.payment_id, its_line(attempt))
    with refused(books, "already_settled"):
        settle(books, attempt, "not_done")


@each_action
@pytest.mark.parametrize("has_webhook", [False, True])
def test_a_reversal_that_was_itself_wrong_comes_to_light(action, has_webhook):
    books, attempt = wrongly_done(action)
    settle(books, attempt, "not_done")
    while books.provider_calls:
        books.answer("rejected")
    if has_webhook:
        ref = {"authorize": "psp", "capture": "cap", "refund": "re_1"}[action]
        books.report(attempt.id, "approved", provider_ref=ref)
    books.settle(attempt.payment_id, its_line(attempt))
    assert books.total(ADJUSTMENTS) == 0
    if action == "refund":
        assert (books.balance(), books.open_cases()) == ((0, 5_400, 0), ["conflicting_reports"])
    elif action == "capture":
        assert (books.total(SUSPENSE), calls(books)) == (-10_000, ["refund a"])
    else:
        assert books.open_cases() == ["unexpected_line"]
