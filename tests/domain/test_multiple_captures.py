"""Settling a hold that is captured in parts."""

import pytest

from domain.core.policy import Policy
from domain.ledger.chart import SUSPENSE, WRITE_OFFS
from tests.domain.marketplace import NEAR, Marketplace
from tests.memory import SHOP, provider_terms
from tests.reconciliation.memory import line


@pytest.fixture
def books():
    books, terms = Marketplace(), provider_terms("a", multiple_captures=True, retries_failures=True)
    books.policy = Policy(providers={"a": terms}, warm_ppm=0)
    return books


def hold_in_parts(books, *parts):
    payment = books.take(10_000, *parts, capture="manual", multiple_captures=True)
    books.answer("approved", provider_ref="ref")
    return payment


def capture_part(books, payment, amount):
    capture = books.split_capture(payment, amount, keeps_hold=True)
    books.answer("approved", provider_ref=f"ref-{capture}")
    return capture


def settle_a_surplus(books):
    """A capture fails for good, and only a line says that its provider then took it after all."""
    payment = hold_in_parts(books)
    capture_part(books, payment, 2_000)
    capture = capture_part(books, payment, 3_000)
    books.report(capture, "reversed", provider_ref=f"ref-{capture}", final=True)
    named = {"operation_reference": capture, "provider_ref": f"ref-{capture}"}
    books.settle(
        payment, line("capture", 3_000, **named), line("capture_reversal", -3_000, **named)
    )
    books.settle(payment, line("capture", 3_000, **named))
    assert (books.case("duplicate_charge").opened.amount, books.total(SUSPENSE)) == (3_000, -3_000)


def test_the_case_of_a_surplus_capture_ends_with_its_refund(books):
    settle_a_surplus(books)
    books.answer("approved", provider_ref="refund")
    assert (books.open_cases(), books.total(SUSPENSE)) == ([], 0)


def test_a_surplus_capture_that_cannot_be_refunded_is_written_off_by_its_case(books):
    settle_a_surplus(books)
    books.answer("rejected")
    books.remedy("write_off", "duplicate_charge")
    assert (books.open_cases(), books.total(SUSPENSE), books.total(WRITE_OFFS)) == ([], 0, -3_000)


def test_a_chargeback_that_a_later_capture_covers_is_repaid_once_that_settles(books):
    payment = hold_in_parts(books, (NEAR, 10_000))
    first = capture_part(books, payment, 2_000)
    books.settle(payment, line("capture", 2_000, operation_reference=first))
    books.dispute(payment, "dp_1", ("withdrawal", 5_000))
    second = capture_part(books, payment, 3_000)
    assert (books.funds(SHOP), books.funds(NEAR)) == ((3_000, -3_000, 0), (0, 0, 0))
    books.settle(payment, line("capture", 3_000, operation_reference=second))
    assert (books.funds(SHOP), books.funds(NEAR)) == ((0, 0, 0), (0, 0, 0))
