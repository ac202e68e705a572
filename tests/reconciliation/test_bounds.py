"""What a line may move, cost and be dated, given what else is known of its payment."""

from dataclasses import replace
from itertools import permutations

import pytest

from domain.core.values import DAY
from domain.merchants.pricing import Pricing
from domain.settlement.allocation import Retry, RetryLines, Target
from domain.settlement.claiming import ClaimLines, ImportedLine
from tests.memory import two_providers_and_one_without_lookup
from tests.reconciliation.memory import SettlingBooks, line

REFUND_FEE = {"refund_fee": Pricing(fixed={"USD": 25})}
DISPUTE_FEE = {"dispute_fee": Pricing(fixed={"USD": 1_500})}


@pytest.fixture
def books():
    return SettlingBooks()


@pytest.mark.parametrize("taken", [0, 2_999])
def test_a_reversal_gives_back_no_more_than_was_charged_back(books, taken):
    payment = books.charge(10_000)
    if taken:
        books.settle(payment, line("chargeback", -taken, provider_ref="dp_1"))
    books.settle(payment, line("chargeback_reversal", 3_000, provider_ref="dp_1"))
    assert (books.open_cases(), books.balance()) == (["unexpected_line"], (10_000 - taken, 0, 0))


def test_a_reversals_case_ends_once_its_chargeback_has_come(books):
    payment, reversal = books.charge(10_000), line("chargeback_reversal", 3_000)
    books.settle(payment, reversal)
    books.settle(payment, line("chargeback", -3_000))
    held = books.claimed(reversal)
    retry = Retry(held.id, held.revision, Target(payment))
    (again,) = books.do(RetryLines(provider="a", retries=(retry,)))
    assert books.post(again) == "posted"
    assert (books.open_cases(), books.balance()) == ([], (10_000, 0, 0))


@pytest.mark.parametrize("amounts", sorted(set(permutations([-3_000, 3_000, -3_000]))))
def test_a_won_dispute_and_its_second_chargeback_may_come_in_any_order(books, amounts):
    payment = books.charge(10_000)
    kinds = {-3_000: "chargeback", 3_000: "chargeback_reversal"}
    books.settle(payment, *(line(kinds[n], n, provider_ref="dp_1") for n in amounts))
    assert (books.open_cases(), books.balance()) == ([], (7_000, 0, 0))


@pytest.mark.parametrize(
    ("terms", "kind", "fee", "excess"),
    [
        ({}, "refund", 0, 0),
        ({}, "refund", -2, 0),
        ({}, "refund", -200, 0),
        ({}, "refund", -201, -1),
        ({}, "refund", 50_000, 50_000),
        (REFUND_FEE, "refund", 25, 0),
        (REFUND_FEE, "refund", 26, 1),
        ({}, "refund_reversal", 2, 0),
        ({}, "refund_reversal", 50_000, 49_800),
        ({}, "capture_reversal", -200, 0),
        ({}, "capture_reversal", 50_000, 50_000),
        ({}, "chargeback", 1_500, 0),
        (DISPUTE_FEE, "chargeback", 1_500, 0),
        (DISPUTE_FEE, "chargeback", 0, 0),
        (DISPUTE_FEE, "chargeback", 2_500, 1_000),
        (DISPUTE_FEE, "chargeback_reversal", -1_500, 0),
        (DISPUTE_FEE, "chargeback_reversal", 1_500, 1_500),
    ],
)
def test_every_kind_of_line_is_held_to_its_contract_fee(terms, kind, fee, excess):
    policy = two_providers_and_one_without_lookup()
    contract = replace(policy.providers["a"], fee=Pricing(rate_ppm=20_000), **terms)
    books = SettlingBooks(replace(policy, providers={"a": contract}))
    payment = books.charge(10_000)
    if kind == "chargeback_reversal":
        books.dispute(payment, "dp_1", ("txn_1", 100))
    gross = {"capture_reversal": -10_000, "refund": -100, "chargeback": -100}.get(kind, 100)
    books.settle(payment, line(kind, gross, fee, provider_ref="ref_1"))
    assert books.open_cases() == ["fee_mismatch"] * bool(excess)
    if excess:
        assert books.case().opened.amount == -excess


@pytest.mark.parametrize("dismissed", [False, True])
def test_a_line_in_a_wrong_currency_is_replaced_by_the_true_one(books, dismissed):
    payment = books.charge(10_000)
    wrong, right = (line("capture", 10_000, 0, code, key="txn_1") for code in ("EUR", "USD"))
    books.settle(payment, wrong)
    if dismissed:
        books.remedy("dismiss")
    for each in (right, wrong):
        books.settle(payment, each)
    assert (books.open_cases(), books.balance()) == ([], (0, 10_000, 0))
    assert [books.total("provider_settled:a", code) for code in ("USD", "EUR")] == [10_000, 0]


def settle_on(books, day, payment, each):
    imported = ImportedLine(each, day, Target(payment))
    (claim,) = books.do(ClaimLines(provider="a", file_id="", lines=(imported,)))
    assert books.post(claim.to_post) == "posted"
    return {entry.kind: entry.effective_at for entry in books.entries()}


def test_an_unknown_that_is_resolved_after_its_lines_day_is_settled_when_it_was_resolved(books):
    payment, lines_day = books.pay(10_000), books.now
    attempt = books.answer("unknown").attempt.id
    books.now += DAY
    books.report(attempt, "approved", provider_ref="pi_1", captured=10_000)
    books.now += DAY
    at = settle_on(books, lines_day, payment, line("capture", 10_000, approval_ref="pi_1"))
    assert at["capture"] == at["release"] == at["settlement"] == lines_day + DAY


@pytest.mark.parametrize("kind", ["chargeback", "refund"])
def test_what_a_line_is_the_first_to_tell_of_is_booked_on_the_lines_day(books, kind):
    payment, lines_day = books.charge(10_000), books.now + DAY
    books.now += 3 * DAY
    at = settle_on(books, lines_day, payment, line(kind, -3_000, provider_ref="theirs"))
    assert at[kind] == at["settlement"] == lines_day


def test_a_capture_that_only_its_line_tells_of_is_booked_on_the_lines_day(books):
    payment, lines_day = books.pay(10_000), books.now + DAY
    books.answer("unknown")
    books.now += 3 * DAY
    at = settle_on(books, lines_day, payment, line("capture", 10_000, approval_ref="pi_1"))
    assert at["capture"] == at["release"] == at["settlement"] == lines_day


def test_a_line_dates_no_chargeback_before_its_capture(books):
    lines_day = books.now
    books.now += DAY
    payment = books.charge(10_000)
    books.now += DAY
    at = settle_on(books, lines_day, payment, line("chargeback", -3_000, provider_ref="dp_1"))
    assert at["capture"] == at["chargeback"] == at["settlement"]


def test_a_chargeback_that_we_hear_of_after_midnight_is_not_settled_before_it(books):
    payment, lines_day = books.charge(10_000), books.now
    books.now += 1
    books.dispute(payment, "dp_1", ("txn_1", 3_000))
    books.now += DAY
    at = settle_on(books, lines_day, payment, line("chargeback", -3_000, provider_ref="dp_1"))
    assert at["chargeback"] == at["settlement"]


def test_a_refund_and_its_return_are_each_settled_no_sooner_than_booked(books):
    payment, lines_day = books.charge(10_000), books.now
    refund = books.refund(payment, 4_000)
    books.answer("unknown")
    for outcome in ("approved", "reversed"):
        books.now += DAY
        books.report(refund, outcome, provider_ref="re_1")
    books.now += DAY
    for kind, gross, entry in (
        ("refund", -4_000, "refund"),
        ("refund_reversal", 4_000, "refund_reversed"),
    ):
        at = settle_on(books, lines_day, payment, line(kind, gross, provider_ref="re_1"))
        assert at[entry] == at["settlement"]


def test_the_rest_of_a_partial_capture_is_not_settled_before_it_was_found(books):
    payment, lines_day = books.pay(10_000, capture="manual"), books.now
    books.answer("approved", provider_ref="pi_1")
    books.capture(payment, 7_000)
    books.answer("approved", captured=7_000)
    books.now += DAY
    settle_on(books, lines_day, payment, line("capture", 10_000))
    at = settle_on(books, lines_day, payment, line("partial_capture_reversal", -3_000))
    assert at["uncaptured_reversed"] == at["settlement"]
