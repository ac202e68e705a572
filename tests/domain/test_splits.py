"""A split payment's shares: exact division, refunds that collect first, and chargebacks."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domain.core.money import apportion
from domain.core.refusals import RefusalError
from domain.core.values import SECOND
from domain.ledger.journal import balance_id
from domain.merchants.merchant import UpdateMerchant
from domain.merchants.pricing import Pricing, RollingReserve
from domain.payments.liability import AssignChargeback
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, ProviderResponse
from domain.transfers.share import share_id
from projections.documents import payment_document
from tests.domain.marketplace import FAR, FARTHER, NEAR, SELLERS, Marketplace, splits
from tests.domain.support import refused
from tests.memory import SHOP
from tests.reconciliation.memory import line
from tests.reconciliation.test_reversal_rules import reverse

TEN_PERCENT = Pricing(rate_ppm=100_000)


@pytest.fixture
def books():
    return Marketplace(pricing=TEN_PERCENT)


def refunds_of(books, payment):
    return payment_document(books.payment_state(payment))["refunds"]


@given(st.lists(st.integers(0, 10**12), min_size=1, max_size=101), st.data())
def test_parts_add_up_and_each_is_within_a_unit_of_its_quota(weights, data):
    amount = data.draw(st.integers(0, sum(weights)))
    parts = list(apportion(amount, dict(enumerate(weights))).values())
    assert sum(parts) == amount
    for part, weight in zip(parts, weights, strict=True):
        assert part <= weight
        assert abs(part - Fraction(amount * weight, sum(weights) or 1)) < 1


def test_the_largest_remainders_get_the_odd_units():
    assert apportion(10, {"a": 14, "b": 47, "c": 39}) == {"a": 1, "b": 5, "c": 4}


def test_shares_are_pending_until_settlement_and_each_pays_its_own_fee(books):
    payment = books.sell(10_000, (NEAR, 3_000), (FAR, 5_000, 7), (FARTHER, 1_000, 0))
    assert [books.funds(each)[:2] for each in (SHOP, NEAR, FAR)] == [
        (900, 0),
        (2_700, 0),
        (4_993, 0),
    ]
    capture = books.release(payment)
    assert (books.funds(NEAR), books.funds(FAR)) == ((0, 2_700, 0), (4_993, 0, 0))
    books.deliver(payment)
    assert [books.funds(each)[1] for each in (SHOP, *SELLERS)] == [900, 2_700, 4_993, 1_000]

    reverse(books, capture)
    books.deliver(payment)
    assert [books.funds(each)[0] for each in (SHOP, *SELLERS)] == [900, 2_700, 4_993, 1_000]
    books.check_at_rest()


def test_a_hundred_sellers_share_a_refund_of_one_unit_less_than_their_number():
    sellers = [f"mer_{number % 3:02x}{number + 1:010x}" for number in range(100)]
    books = Marketplace(sellers)
    payment = books.sell(100, *((seller, 1) for seller in sellers))
    books.split_refund(payment, 99)
    books.deliver(payment)
    books.answer("approved")
    assert books.worth() == [0] * 100 + [1]


@pytest.mark.parametrize(
    ("parts", "code"),
    [
        ([(NEAR, 600), (FAR, 401)], "splits_exceed_amount"),
        ([(NEAR, 1), (NEAR, 1)], "repeated_seller"),
        ([(SHOP, 1)], "repeated_seller"),
        ([(FAR, 10, 11)], "fee_exceeds_share"),
        ([("mer_00ffffffffff", 1)], "unknown_merchant"),
        ([("mer_01ffffffffff", 1)], "unknown_merchant"),
        ([(FARTHER, 1)], "payments_suspended"),
    ],
)
def test_bad_splits_are_refused_on_a_payment_and_on_a_capture(books, parts, code):
    held = books.take(1_000, capture="manual")
    books.answer("approved", provider_ref="hold")
    books.do(UpdateMerchant(merchant_id=FARTHER, patch={"payments_enabled": False}))
    with refused(books, code):
        books.take(1_000, *parts)
    with refused(books, code):
        books.split_capture(held, None, *parts)


def test_a_repeat_is_known_by_its_splits_whatever_has_become_of_the_sellers(books):
    payment = books.take(1_000, (FAR, 400), key="k")
    books.answer("approved", provider_ref="r", captured=1_000)
    books.do(UpdateMerchant(merchant_id=FAR, patch={"payments_enabled": False}))
    assert books.take(1_000, (FAR, 400), key="k") == payment
    with refused(books, "idempotency_key_reused"):
        books.take(1_000, (FAR, 401), key="k")
    refund = books.split_refund(payment, None, (FAR, 100), key="r")
    assert books.split_refund(payment, None, (FAR, 100), key="r") == refund
    with refused(books, "idempotency_key_reused"):
        books.split_refund(payment, None, (FAR, 100), key="r", allow_negative=True)


@pytest.mark.parametrize(
    ("parts", "worth"), [((), [45, 270, 130, 0]), (((FARTHER, 500),), [0, 0, 0, 450])]
)
def test_a_partial_capture_has_its_own_splits_or_else_the_payments_pro_rata(books, parts, worth):
    payment = books.take(1_000, (NEAR, 600), (FAR, 300, 40), capture="manual")
    assert books.answer("approved", provider_ref="hold").attempt.instruction.split
    books.split_capture(payment, 500, *parts)
    books.answer("approved")
    books.deliver(payment)
    assert books.worth() == worth


def test_a_refund_goes_to_the_provider_only_when_every_part_has_arrived(books):
    payment = books.sell(10_000, (FAR, 5_000), (FARTHER, 3_000))
    books.split_refund(payment, 1_000)
    first, second = books.due(payment)
    books.note(*books.receive(first))
    books.wait(60 * SECOND, payment)
    assert (books.provider_calls, refunds_of(books, payment)[0]["status"]) == ([], "pending")
    assert books.state(payment).refundable == 9_000
    books.note(*books.receive(second))
    books.answer("approved")
    assert books.worth() == [1_620, 0, 4_050, 2_430]
    books.check_at_rest()


@pytest.mark.parametrize("short", SELLERS)
def test_if_one_seller_cannot_pay_the_parts_go_back_and_the_refund_fails(books, short):
    payment = books.sell(10_000, *((seller, 3_000) for seller in SELLERS))
    books.release(payment)
    books.deliver(payment)
    books.empty(short)
    before = books.worth()
    books.split_refund(payment, 5_000)
    for delivery in books.due(payment):
        books.note(*books.receive(delivery))
    books.deliver(payment)

    (refund,) = refunds_of(books, payment)
    assert (refund["status"], refund["failure_code"]) == ("failed", "insufficient_funds")
    assert [each["merchant_id"] for each in refund["splits"] if each["failure_code"]] == [short]
    assert (books.provider_calls, books.worth(), books.state(payment).refundable) == (
        [],
        before,
        10_000,
    )

    books.split_refund(payment, None, (short, 3_000), allow_negative=True)
    books.deliver(payment)
    books.answer("approved")
    assert books.worth() == [900, *(-2_700 if each == short else 2_700 for each in SELLERS)]
    books.check_at_rest()


def test_a_refund_that_the_provider_has_paid_is_taken_from_a_seller_who_refused(books):
    payment = books.sell(1_000, (FAR, 1_000, 0))
    books.release(payment)
    books.deliver(payment)
    books.empty(FAR)
    books.report(books.split_refund(payment, 400), "approved", provider_ref="re_1")
    books.deliver(payment)
    assert books.worth() == [0, 0, -400, 0]
    books.check_at_rest()


@pytest.mark.parametrize(
    ("amount", "part", "code"),
    [
        (None, (FAR, 601), "amount_too_large"),
        (502, (FAR, 101), "amount_too_large"),
        (100, (FAR, 101), "splits_exceed_amount"),
        (None, (NEAR, 1), "unknown_merchant"),
    ],
)
def test_a_refund_takes_no_more_from_anybody_than_is_left(books, amount, part, code):
    payment = books.sell(1_000, (FAR, 600))
    with refused(books, code):
        books.split_refund(payment, amount, part)


def test_a_shares_refund_draws_on_its_own_part_of_the_rolling_reserve():
    books = Marketplace(reserve=RollingReserve(rate_ppm=100_000, days=90))
    payment = books.sell(1_000, (FAR, 800))
    books.release(payment)
    books.deliver(payment)
    assert (books.funds(SHOP), books.funds(FAR)) == ((0, 180, 20), (0, 720, 80))
    books.empty(FAR)
    books.split_refund(payment, None, (FAR, 80))
    books.deliver(payment)
    assert (books.funds(SHOP), books.funds(FAR)) == ((0, 180, 20), (0, 0, 0))
    books.answer("declined")
    books.deliver(payment)
    assert books.funds(FAR) == (0, 0, 80)


@pytest.mark.parametrize("is_retried", [False, True])
def test_a_failed_capture_comes_back_from_the_shares(books, is_retried):
    payment = books.take(1_000, (NEAR, 300), (FAR, 500), capture="manual")
    books.answer("approved", provider_ref="hold")
    capture = books.split_capture(payment, None)
    books.answer("approved", provider_ref="c1")
    books.report(capture, "reversed", provider_ref="c1", final=not is_retried)
    books.deliver(payment)
    assert books.worth() == [0, 0, 0, 0]
    if is_retried:
        books.report(capture, "approved", provider_ref="c1", retried=True)
        books.deliver(payment)
        assert books.worth() == [180, 270, 450, 0]
    books.check_at_rest()


def test_a_refund_that_is_paid_after_it_came_back_is_taken_from_the_same_seller(books):
    payment = books.sell(1_000, (NEAR, 300), (FAR, 500))
    refund = books.split_refund(payment, None, (FAR, 200))
    books.deliver(payment)
    books.answer("approved", provider_ref="r1")
    books.report(refund, "reversed", provider_ref="r1", final=True)
    books.deliver(payment)
    assert books.worth() == [180, 270, 450, 0]
    books.report(refund, "approved", provider_ref="r1", retried=True)
    books.deliver(payment)
    assert books.worth() == [180, 270, 270, 0]
    books.check_at_rest()


def test_the_platform_names_who_bears_a_chargeback_beyond_the_shares():
    books = Marketplace()
    payment = books.sell(1_000, (NEAR, 300), (FAR, 500))

    def assign(*parts):
        books.do(AssignChargeback(payment_id=payment, splits=splits(*parts) or ()))
        books.deliver(payment)
        return books.worth()

    with refused(books, "nothing_to_assign"):
        assign((FAR, 1))
    books.split_refund(payment, None, (NEAR, 300))
    books.answer("approved")
    books.dispute(payment, "d", ("taken", 1_000))
    assert assign() == [-300, 0, 0, 0]
    with refused(books, "splits_exceed_amount"):
        assign((FAR, 301))
    assert assign((FAR, 300)) == [0, 0, -300, 0]
    assert assign((NEAR, 200)) == assign((NEAR, 200)) == [-100, -200, 0, 0]
    books.dispute(payment, "d", ("won", -1_000))
    books.deliver(payment)
    assert books.worth() == [200, 0, 500, 0]
    books.check_at_rest()


def test_reversing_an_import_gives_back_a_chargeback_that_only_it_reported(books):
    payment = books.sell(1_000, (NEAR, 300), (FAR, 500))
    books.settle(payment, chargeback := line("chargeback", -100))
    books.deliver(payment)
    assert books.worth() == [160, 240, 400, 0]
    reverse(books, chargeback)
    books.deliver(payment)
    assert books.worth() == [180, 270, 450, 0]


def test_a_book_that_lost_steps_gets_them_again_with_the_outcomes_that_they_had(books):
    payment = books.sell(1_000, (FAR, 1_000, 0))
    books.release(payment)
    books.deliver(payment)
    books.empty(FAR)
    backup = {each: books.aggregates[each] for each in (balance_id(FAR), share_id(FAR, payment))}
    claims = set(books.claims)
    books.transfer("platform", FAR, 400)
    books.split_refund(payment, 400)
    books.deliver(payment)
    books.aggregates |= backup
    books.claims = claims
    books.note(*books.receive(*books.due(payment, again=True)))
    assert books.funds(FAR) == (0, -400, 0)


def test_a_share_refuses_steps_that_differ_from_those_it_has_applied(books):
    payment = books.sell(1_000, (FAR, 1_000))
    (delivery,) = books.due(payment, again=True)
    other = delivery.steps[0].model_copy(update={"amount": 999})
    with refused(books, "share_diverged"):
        books.receive(delivery.model_copy(update={"steps": (other,)}))


def refund_at_provider(books, payment, amount):
    ref = f"dashboard{len(books.log)}"
    answer = ProviderResponse(outcome="approved", provider_ref=ref)
    event = AttemptEvent(action="refund", answer=answer, amount=amount, currency="USD")
    approval = books.state(payment).attempts[0]
    books.do(ApplyProviderEvent(attempt_id=approval, provider="a", report=event))


ACTIONS = st.sampled_from(
    [
        *("refund", "refund an item", "refund at the provider", "approve", "decline"),
        *("charge back", "win", "settle", "pay out", "send", "arrive", "note"),
    ]
)


@settings(max_examples=150)
@given(
    amounts=st.lists(st.integers(1, 999), min_size=3, max_size=3),
    rest=st.integers(0, 999),
    pricing=st.sampled_from([Pricing(), Pricing(rate_ppm=29_000, fixed={"USD": 30})]),
    reserve=st.sampled_from([None, RollingReserve(rate_ppm=100_000, days=90)]),
    actions=st.lists(st.tuples(ACTIONS, st.integers(0, 10**6)), min_size=8, max_size=30),
    captured=st.integers(0, 10**6),
    ends_by_refund=st.booleans(),
)
def test_any_order_that_returns_the_whole_leaves_every_share_at_exactly_zero(
    amounts, rest, pricing, reserve, actions, captured, ends_by_refund
):
    """Deliveries and their receipts are delayed, repeated and reordered meanwhile."""
    books = Marketplace(pricing=pricing, reserve=reserve)
    total = sum(amounts) + rest
    payment = books.take(total, *zip(SELLERS, amounts, strict=True), capture="manual")
    books.answer("approved", provider_ref="hold")
    books.split_capture(payment, total - captured % total)
    books.answer("approved")
    sent, receipts, paid_out = [], [], dict.fromkeys((SHOP, *SELLERS), 0)

    def dispute(amount):
        books.dispute(payment, "d", (str(len(books.log)), amount))

    for action, number in actions:
        books.now += 1
        state, seller = books.state(payment), SELLERS[number % 3]
        some = number % max(1, state.refundable) + 1
        try:
            match action:
                case "refund":
                    books.split_refund(payment, some)
                case "refund an item":
                    books.split_refund(payment, None, (seller, some // 3 + 1))
                case "refund at the provider" if state.refundable:
                    refund_at_provider(books, payment, some)
                case "approve" | "decline" if books.provider_calls:
                    books.answer(f"{action}d", provider_ref=str(len(books.log)))
                case "charge back":
                    dispute(number % state.captured + 1)
                case "win" if state.disputed:
                    dispute(-(number % state.disputed + 1))
                case "settle" if not state.settled:
                    books.release(payment)
                case "pay out":
                    before = sum(books.funds(seller))
                    books.empty(seller)
                    paid_out[seller] += before - sum(books.funds(seller))
                case "send":
                    sent += books.due(payment)
                case "arrive" if sent:
                    receipts += books.receive(sent[number % len(sent)])
                case "note" if receipts:
                    books.note(receipts[number % len(receipts)])
        except RefusalError as refusal:
            assert refusal.code in ("amount_too_large", "insufficient_funds", "unknown_merchant")
        state = books.state(payment)
        left = state.division.left(state.refunds).values()
        assert min(left) >= 0
        assert sum(left) == state.refundable
        books.check()

    def finish():
        books.deliver(payment)
        while books.provider_calls:
            books.answer("approved", provider_ref=str(len(books.log)))
        books.deliver(payment)
        return books.state(payment)

    state = finish()
    if (too_much := state.refunded + state.disputed - state.captured) > 0:
        dispute(-too_much)
    elif too_much and ends_by_refund:
        books.split_refund(payment, None, allow_negative=True)
    elif too_much:
        dispute(-too_much)
    state = finish()

    books.check_at_rest()
    assert state.refunded + state.disputed == state.captured
    kept = dict.fromkeys(SELLERS, 0) | {SHOP: state.fee - state.fee_returned}
    for seller in state.division.parts:
        share = books.share(payment, seller)
        assert share.refunded + share.disputed == share.captured
        # Only a chargeback leaves the platform any of its fee.
        assert share.fee_kept <= (share.split.fee if share.disputed else 0)
        kept[seller] = share.fee_kept
    for book, fee in kept.items():
        assert sum(books.funds(book)) + paid_out[book] + fee == 0
        assert books.funds(book)[2] == 0


def test_a_transfer_that_is_delivered_twice_arrives_once_with_its_departures_date(books):
    books.transfer("platform", NEAR, 500)
    transfer = books.transfer(NEAR, FAR, 300)
    (delivery,) = books.due(transfer)
    assert (books.state(transfer).status, books.worth()) == ("pending", [0, 200, 0, 0])
    books.now += SECOND
    books.note(*books.receive(delivery), *books.receive(delivery))
    assert (books.due(transfer), books.worth()) == ([], [0, 200, 300, 0])
    books.check_at_rest()


def test_a_capture_that_leaves_the_sellers_nothing_shows_no_splits(books):
    payment = books.take(10_000, (NEAR, 1), capture="manual")
    books.answer("approved")
    assert "splits" in payment_document(books.payment_state(payment))

    books.split_capture(payment, 100)
    books.answer("approved", captured=100)

    assert "splits" not in payment_document(books.payment_state(payment))
