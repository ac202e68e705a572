"""A provider retries a failed capture after its payment was refunded in part, and given up."""

import pytest

from domain.ledger.chart import PLATFORM_FEES, SUSPENSE
from tests.domain.test_lost_transfers import PARTS, TERMS, LossyBooks

UNFUNDED = "refunded_without_capture"


@pytest.fixture(params=[(), PARTS], ids=["plain", "split"])
def given_up(request):
    books = LossyBooks(**TERMS)
    payment = books.take(10_000, *request.param)
    books.answer("approved", provider_ref="psp")
    capture = books.answer("approved", provider_ref="cap").attempt.id
    books.deliver(payment)
    refund = books.paid_refund(payment, "r", 3_000)
    books.report(capture, "reversed", provider_ref="cap", final=False)
    books.wait(books.policy.provider_retry_window, payment)
    books.answer("declined")
    books.deliver(payment)
    assert sum(books.worth()) == -3_000
    return books, payment, capture, refund


def test_it_pays_back_whoever_bore_the_refund_and_ends_the_cases(given_up):
    books, payment, capture, _ = given_up

    books.report(capture, "approved", provider_ref="cap", retried=True)
    assert books.answer("approved", provider_ref="rest").attempt.amount == 7_000
    books.deliver(payment)

    assert (books.worth(), books.total(PLATFORM_FEES)) == ([0, 0, 0, 0], 0)
    assert books.status(payment) == "failed"
    books.check_recovered()


def test_they_bear_it_again_if_that_capture_fails_too(given_up):
    books, payment, capture, _ = given_up
    borne = books.worth()
    books.report(capture, "approved", provider_ref="cap2", retried=True)

    books.report(capture, "reversed", provider_ref="cap2")
    books.deliver(payment)

    assert (books.worth(), books.account(SUSPENSE)) == (borne, 0)
    assert UNFUNDED in books.open_cases()
    books.check_at_rest()


def test_a_refund_that_then_comes_back_is_owed_to_the_shopper(given_up):
    books, payment, capture, refund = given_up
    books.report(capture, "approved", provider_ref="cap", retried=True)
    books.answer("approved", provider_ref="rest")

    books.report(refund, "reversed", provider_ref=f"re-{refund}")
    assert books.answer("approved", provider_ref="again").attempt.amount == 3_000
    books.deliver(payment)

    assert books.worth() == [0, 0, 0, 0]
    books.check_recovered()
