from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domain.core.decision import Decision
from domain.core.refusals import RefusalError
from domain.core.values import DAY
from domain.ledger.chart import BANK, FX, SUSPENSE
from domain.merchants.pricing import Pricing
from domain.payments.context import PaymentContext
from domain.settlement.allocation import Target
from domain.settlement.applying import apply_line
from domain.settlement.claiming import ClaimLines, ImportedLine
from domain.settlement.gaps import Gap, explain
from domain.settlement.matching import match_line
from tests.memory import two_providers_and_one_without_lookup
from tests.reconciliation.memory import SettlingBooks, line


@pytest.fixture
def books():
    return SettlingBooks()


def with_contract(**terms):
    policy = two_providers_and_one_without_lookup()
    contract = replace(policy.providers["a"], fee=Pricing(rate_ppm=20_000), **terms)
    return SettlingBooks(replace(policy, providers={"a": contract}))


def held(books, amount=10_000):
    payment = books.pay(amount, capture="manual")
    books.answer("approved", provider_ref="pi_1")
    return payment


@pytest.mark.parametrize("kind", ["refund", "chargeback"])
def test_only_applying_a_line_changes_its_payment(books, kind):
    payment = books.charge(10_000)
    claimed = books.claim(line(kind, -4_000, provider_ref="new_to_us"), payment).to_post
    decision = Decision(books.aggregates.get, books.now, books.policy, books.traffic)
    match = match_line(PaymentContext(decision, books.state(payment)), claimed)
    assert decision.facts == []
    match = apply_line(match)
    applied = list(decision.facts)
    assert [(item.kind, item.amount) for item in match.items()] == [(kind, -4_000)]
    assert decision.facts == applied != []


def test_a_captures_line_releases_what_is_left_of_its_pending(books):
    payment = books.charge(10_000)
    books.refunded(payment, 4_000)
    books.settle(payment, line("capture", 10_000, 230))
    assert books.balance() == (0, 6_000, 0)
    assert books.total("provider_fees:a") == 230
    assert books.total("provider_receivable:a") == -4_000


def test_a_refund_under_way_at_settlement_comes_back_to_available_if_it_fails(books):
    payment = books.charge(10_000)
    books.refund(payment, 4_000)
    books.settle(payment, line("capture", 10_000))
    assert books.balance() == (0, 6_000, 4_000)
    books.answer("declined")
    assert books.balance() == (0, 10_000, 0)


@settings(max_examples=120)
@given(st.data(), st.booleans())
def test_lines_and_webhooks_in_any_order_book_everything_once(data, ids_are_shared):
    books = SettlingBooks()
    payment = books.pay(10_000)
    attempt = books.answer("unknown").attempt.id

    def dispute_line(kind, gross, fee, key):
        if ids_are_shared:
            return line(kind, gross, fee, key=key, aliases=(key,), provider_ref="dp_1")
        return line(kind, gross, fee)

    waiting = [
        lambda: books.report(attempt, "approved", provider_ref="pi_1", captured=10_000),
        lambda: books.dispute(payment, "dp_1", ("txn_out", 3_000)),
        lambda: books.dispute(payment, "dp_1", ("txn_out", 3_000), ("txn_in", -3_000), stage=2),
    ]
    for each in (
        line("capture", 10_000, 230, approval_ref="pi_1"),
        line("refund", -1_000, provider_ref="re_1"),
        line("refund", -2_000, provider_ref="re_2"),
        line("refund_reversal", 2_000, provider_ref="re_2"),
        dispute_line("chargeback", -3_000, 1_500, "txn_out"),
        dispute_line("chargeback_reversal", 3_000, 0, "txn_in"),
    ):
        claimed = books.claim(each, payment).to_post
        waiting += 2 * [lambda claimed=claimed: books.post(claimed, may_defer=True)]

    def must_wait(step):
        try:
            return step() == "wait"
        except RefusalError as refusal:
            return refusal.code == "too_early"
        finally:
            books.check()

    waiting = data.draw(st.permutations(waiting))
    # A reversal may wait for its chargeback, and that for its capture.
    for _ in range(3):
        waiting = list(filter(must_wait, waiting))
    assert not waiting
    assert books.open_cases() == []
    assert books.balance() == (0, 9_000, 0)
    assert books.total("provider_receivable:a") == 0
    assert books.total("provider_settled:a") == 9_000 - 230 - 1_500
    assert len(books.state(payment).disputes) == 1


@pytest.mark.parametrize("days_after_its_line", [-1, 1])
def test_nothing_is_settled_on_an_earlier_day_than_it_is_booked(books, days_after_its_line):
    """The line tells of an unknown attempt, or its file counts days in another time zone."""
    lines_day = books.now - days_after_its_line * DAY
    payment = books.pay(10_000)
    if days_after_its_line < 0:
        books.answer("unknown")
    else:
        books.answer("approved", provider_ref="pi_1", captured=10_000)
    books.now += 2 * DAY
    imported = ImportedLine(
        line("capture", 10_000, approval_ref="pi_1"), lines_day, Target(payment)
    )
    books.post(books.do(ClaimLines(provider="a", file_id="", lines=(imported,)))[0].to_post)
    at = {entry.kind: entry.effective_at for entry in books.entries()}
    assert at["capture"] <= at["release"] == at["settlement"]


def test_a_line_with_another_amount_is_one_case_and_settles_nothing(books):
    payment = books.pay(10_000)
    books.answer("unknown")
    books.settle(payment, line("capture", 10_100, approval_ref="pi_1"))
    assert (books.case().opened.kind, books.case().opened.amount) == ("amount_mismatch", 100)
    assert books.status(payment) == "pending"
    assert books.total("unmatched:a") == -10_100


def test_a_line_that_one_importer_made_a_case_cannot_be_posted_by_another(books):
    payment = books.pay(10_000)
    claimed = books.claim(line("refund", -1_000, provider_ref="re_1"), payment).to_post
    assert books.post(claimed) == "rejected"
    books.answer("approved", provider_ref="pi_1", captured=10_000)
    assert books.post(claimed) == "rejected"
    assert books.total("provider_settled:a") == -1_000


def test_a_second_charge_goes_to_suspense_and_is_refunded_by_its_own_id(books):
    payment = books.charge(10_000)
    books.settle(payment, line("capture", 10_000, 230, approval_ref="pi_second"))
    assert books.open_cases() == ["duplicate_charge"]
    assert (books.balance(), books.total(SUSPENSE)) == ((10_000, 0, 0), -10_000)
    refund = books.answer("approved", provider_ref="re_1").attempt
    assert (refund.action, refund.instruction.approval_ref) == ("refund", "pi_second")
    books.settle(payment, line("refund", -10_000, approval_ref="pi_second", provider_ref="re_1"))
    assert (books.open_cases(), books.total(SUSPENSE)) == ([], 0)
    assert books.total("provider_receivable:a") == 10_000


def test_a_second_line_for_the_same_charge_is_a_case_and_refunds_nothing(books):
    payment = books.charge(10_000)
    books.settle(payment, *(line("capture", 10_000, approval_ref=f"ref-{payment}") for _ in "12"))
    assert (books.open_cases(), books.provider_calls) == (["duplicate_charge"], [])
    assert books.balance() == (0, 10_000, 0)


def test_a_charge_id_is_no_proof_of_a_second_charge_where_we_know_only_the_payments_id(books):
    payment = books.charge(10_000)
    books.settle(payment, line("capture", 10_000, approval_ref="ch_1", aliases=("ch_1",)))
    assert (books.open_cases(), books.provider_calls, books.balance()) == ([], [], (0, 10_000, 0))


def test_a_webhook_after_a_line_that_named_only_the_charge_is_no_second_charge(books):
    payment = books.pay(10_000)
    attempt = books.answer("unknown").attempt.id
    books.settle(payment, line("capture", 10_000, approval_ref="ch_1", aliases=("ch_1",)))
    books.report(attempt, "approved", provider_ref="pi_1", aliases=("ch_1",), captured=10_000)
    assert (books.open_cases(), books.provider_calls, books.balance()) == ([], [], (0, 10_000, 0))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", ["partial_capture_reversal", "refund_or_partial_capture_reversal"])
def test_a_partial_capture_may_settle_as_the_whole_and_a_reversal(books, kind, order):
    payment = held(books)
    books.capture(payment, 7_000)
    books.answer("approved", captured=7_000)
    first, second = [line("capture", 10_000), line(kind, -3_000, provider_ref="re_1")][::order]
    books.settle(payment, first)
    assert books.total("provider_receivable:a") == second.gross
    books.settle(payment, second)
    assert (books.open_cases(), books.balance()) == ([], (0, 7_000, 0))
    assert (books.state(payment).refunded, books.total(SUSPENSE)) == (0, 0)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("in_one_step", [True, False])
def test_a_capture_that_is_taken_back_leaves_the_merchant_nothing(books, in_one_step, order):
    payment = books.charge(10_000) if in_one_step else held(books)
    if not in_one_step:
        books.capture(payment)
    lines = [line("capture", 10_000, 230), line("capture_reversal", -10_000, -230)]
    books.settle(payment, *lines[::order])
    assert (books.open_cases(), books.balance()) == ([], (0, 0, 0))
    assert books.state(payment).ending == "failed"
    assert books.total("provider_settled:a") == books.total("provider_receivable:a") == 0


@pytest.mark.parametrize("in_one_step", [True, False])
def test_a_capture_that_is_taken_back_after_a_refund_is_a_case(books, in_one_step):
    payment = books.charge(10_000) if in_one_step else held(books)
    if not in_one_step:
        books.capture(payment)
    books.settle(payment, line("capture", 10_000), line("refund", -4_000, provider_ref="re_1"))
    books.settle(payment, line("capture_reversal", -10_000))
    assert (books.open_cases(), books.balance()) == (["refunded_without_capture"], (0, -4_000, 0))


def unknown_refund(books):
    refund = books.refund(payment := books.charge(10_000), 4_000)
    books.answer("unknown")
    return payment, refund


def test_a_line_with_our_reference_settles_an_unknown_refund(books):
    payment, refund = unknown_refund(books)
    books.settle(payment, line("refund", -4_000, provider_ref="re_1", operation_reference=refund))
    assert (books.state(refund).status, books.balance()) == ("approved", (6_000, 0, 0))


@pytest.mark.parametrize("provider_ref", ["re_1", None])
def test_an_equal_amount_alone_settles_no_unknown_refund(books, provider_ref):
    payment, refund = unknown_refund(books)
    books.settle(payment, line("refund", -4_000, provider_ref=provider_ref))
    assert (books.state(refund).status, books.open_cases()) == ("unknown", ["ambiguous_refund"])


def test_a_dashboard_refund_beside_our_unknown_one_is_booked_as_a_second(books):
    payment, refund = unknown_refund(books)
    ours = line("refund", -4_000, provider_ref="re_2", operation_reference=refund)
    books.settle(payment, line("refund", -4_000, provider_ref="re_1"), ours)
    assert (books.state(payment).refunded, books.open_cases()) == (8_000, [])


def test_a_line_brings_back_a_lost_capture_under_its_key(books):
    payment = books.pay(10_000, capture="manual")
    books.answer("approved", provider_ref=f"ref-{payment}")
    books.settle(payment, line("capture", 4_000, operation_reference=books.new_id("cap", "key")))
    books.capture(payment, 4_000, key="key")
    assert (books.provider_calls, books.open_cases(), books.balance()) == ([], [], (0, 4_000, 0))


def test_no_line_refunds_more_than_was_captured_or_one_refund_twice(books):
    payment = books.charge(10_000)
    refund = books.refunded(payment, 4_000)
    books.settle(
        payment,
        line("refund", -4_000, provider_ref="re_2", operation_reference=refund),
        line("refund", -6_001, provider_ref="re_3"),
    )
    assert books.open_cases() == ["duplicate_line", "unexpected_line"]
    assert books.state(payment).refunded == 4_000


def test_a_chargeback_above_the_payment_is_booked_in_full_but_only_once(books):
    payment = books.charge(10_000)
    twice = [line("chargeback", -10_150, 1_500, provider_ref="dp_1") for _ in "12"]
    books.settle(payment, *twice, line("capture", 10_000))
    assert (books.balance(), books.open_cases()) == ((0, -150, 0), ["unexpected_line"])


@pytest.mark.parametrize(
    "shown", [{"presentment_amount": 10_000, "presentment_currency": "USD"}, {}]
)
def test_a_converted_capture_passes_through_fx(books, shown):
    payment = books.charge(10_000)
    books.settle(payment, line("capture", 9_200, 200, "EUR", **shown))
    assert (books.balance(), books.balance("EUR")) == ((0, 10_000, 0), (0, 0, 0))
    assert (books.total(FX), books.total(FX, "EUR")) == (10_000, -9_200)
    assert books.total("provider_settled:a", "EUR") == 9_000


@pytest.mark.parametrize(
    ("gross", "presented", "currency"),
    [(9_200, 9_999, "USD"), (9_200, 10_000, "GBP"), (10_000, None, None), (-9_200, None, None)],
)
def test_a_conversion_hides_no_wrong_amount(books, gross, presented, currency):
    shown = {"presentment_amount": presented, "presentment_currency": currency}
    books.settle(books.charge(10_000), line("capture", gross, 0, "EUR", **shown))
    assert books.open_cases() == ["amount_mismatch"]


@pytest.mark.parametrize(
    ("fee", "cases"), [(200, []), (201, ["fee_mismatch"]), (0, ["fee_mismatch"])]
)
def test_a_fee_off_the_contract_is_a_case_that_does_not_hold_up_the_merchant(fee, cases):
    books = with_contract()
    books.settle(books.charge(10_000), line("capture", 10_000, fee))
    assert (books.open_cases(), books.balance()) == (cases, (0, 10_000, 0))


@pytest.mark.parametrize(("fee", "cases"), [(200, []), (300, ["fee_mismatch"])])
def test_a_fee_may_be_rounded_to_the_providers_own_unit(fee, cases):
    books = with_contract(cannot_carry=lambda amount, _: "not_exact" if amount % 100 else None)
    books.settle(books.charge(11_100), line("capture", 11_100, fee))
    assert books.open_cases() == cases


@pytest.mark.parametrize(
    ("kind", "account"),
    [
        ("fee", "provider_fees:a"),
        ("payout", BANK),
        ("reserve", "provider_reserve:a"),
        ("transfer", "provider_transfers:a"),
        ("adjustment", "adjustments"),
    ],
)
def test_an_accounts_own_line_is_booked_in_the_house_book(books, kind, account):
    books.settle(None, line(kind, -700))
    assert (books.total(account), books.total("provider_settled:a")) == (700, -700)
    assert (books.open_cases(), books.account(account)) == ([], 0)


def test_a_corrected_line_ends_its_case_and_the_wrong_one_does_not_come_back(books):
    payment = books.charge(10_000)
    wrong, right = (line("capture", gross, key="txn_1") for gross in (10_100, 10_000))
    for each in (wrong, right, wrong):
        books.settle(payment, each)
    assert (books.open_cases(), books.total("provider_settled:a")) == ([], 10_000)


def test_a_posted_line_stands_when_a_later_file_gives_it_other_amounts(books):
    payment = books.charge(10_000)
    books.settle(payment, *(line("capture", gross, key="txn_1") for gross in (10_000, 10_100)))
    assert (books.open_cases(), books.total("provider_settled:a")) == (["amount_mismatch"], 10_000)


def test_a_remainder_is_explained_by_cases_first_and_then_by_the_fewest_absent_items():
    small, other, large = (Gap("pay", name) for name in "abc")
    absent = {small: 300, other: 400, large: 700}
    assert explain(100, [(100, 5_000), (900, 900)], absent) == ()
    assert explain(-700, [], absent) == (large,)
    assert explain(-200, [(100, 5_000)], absent) == (small,)
    assert explain(-1_100, [], absent) == (other, large)
    assert explain(-350, [(100, 5_000)], absent) is None


def test_two_equal_chargebacks_are_not_taken_for_each_other_where_their_ids_differ(books):
    payment = books.charge(10_000)
    first, second = (
        line("chargeback", -3_000, key=f"txn_{n}", aliases=(f"txn_{n}",), provider_ref=f"dp_{n}")
        for n in "12"
    )
    books.settle(payment, first)
    books.dispute(payment, "dp_2", ("txn_2", 3_000))
    books.dispute(payment, "dp_1", ("txn_1", 3_000))
    books.settle(payment, second)
    assert (books.state(payment).disputed, books.open_cases()) == (6_000, [])


def test_a_capture_that_failed_before_it_settled_is_not_missed_and_may_still_get_lines(books):
    payment = held(books)
    books.report(books.capture(payment), "reversed", provider_ref="cap_1")
    assert books.miss(payment) == []
    books.settle(payment, line("capture", 10_000), line("capture_reversal", -10_000))
    assert (books.open_cases(), books.balance(), books.total("adjustments")) == ([], (0, 0, 0), 0)


def test_a_line_of_an_attempt_that_the_log_lacks_is_not_taken_for_an_earlier_ones(books):
    payment = books.pay(10_000)
    books.answer("not_processed")
    books.settle(payment, line("capture", 10_000, approval_ref="pi_1", reference=f"{payment}-a-2"))
    assert (books.open_cases(), books.provider_calls) == (["unexpected_line"], [])
