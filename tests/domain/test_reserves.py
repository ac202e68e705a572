"""Rolling and fixed reserves, dispute fees, and the fee on refunds."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domain.core.events import Fact, fold
from domain.core.refusals import RefusalError
from domain.core.values import DAY
from domain.ledger.chart import AVAILABLE, HELD, PENDING, PLATFORM_FEES, RESERVED
from domain.ledger.funds import Funds
from domain.merchants.merchant import UpdateMerchant
from domain.merchants.pricing import Pricing, RollingReserve
from domain.payouts.commands import RequestPayout
from domain.payouts.payout import PAYOUT
from domain.reserves.commands import HoldReserve, ReleaseDueReserve, ReleaseReserve
from domain.reserves.reserve import Reserve
from domain.reserves.rolling import Withholding
from domain.settlement.unposting import PostedEntry, UnpostLines
from infra.event_store.mapper import decode, encode
from tests.domain.support import refused
from tests.memory import SHOP
from tests.reconciliation.memory import SettlingBooks, line

TEN_FOR_90 = RollingReserve(rate_ppm=100_000, days=90)


class Books(SettlingBooks):
    def parts(self):
        """Pending, available and held, having checked that the reserves explain what is held."""
        assert sum(each.held for each in self.all(Reserve)) == -self.account(HELD)
        return tuple(-self.account(name) for name in (PENDING, AVAILABLE, HELD))

    def settled(self, amount=10_000):
        payment_id = self.charge(amount)
        self.settle(payment_id, line("capture", amount))
        return payment_id

    def unpost(self, each):
        claimed = self.claimed(each)
        entries = tuple(
            PostedEntry(e.kind, e.source, e.effective_at, e.postings)
            for e in self.entries()
            if e.source == claimed.posting_key
        )
        self.do(UnpostLines(book=SHOP, lines=(claimed,), entries=entries))

    def pass_days(self, days):
        self.now += days * DAY
        return sum(self.do(ReleaseDueReserve(reserve_id=each.id)) for each in self.all(Reserve))

    def pay_out(self, amount):
        self.do(RequestPayout(payout_id=self.new_id(PAYOUT), amount=amount, currency="USD"))

    def hold(self, amount, key=None):
        command = HoldReserve(reserve_id=self.new_id("rsv", key), amount=amount, currency="USD")
        return self.do(command).reserve.id

    def release(self, reserve_id, amount=None, key=None):
        release_id = self.new_id("rel", key)
        return self.do(ReleaseReserve(reserve_id=reserve_id, release_id=release_id, amount=amount))

    def change(self, **patch):
        self.do(UpdateMerchant(merchant_id=SHOP, patch=patch))


@pytest.fixture
def books():
    return Books(reserve=TEN_FOR_90)


def test_a_days_payments_are_held_together_and_released_by_one_entry(books):
    for _ in range(3):
        books.settled()
    books.pass_days(1)
    books.settled(5_000)
    assert books.parts() == (0, 31_500, 3_500)
    assert books.pass_days(88) == 0
    events = len(books.log)
    assert books.pass_days(1) == 1
    assert (books.parts(), len(books.log) - events) == ((0, 34_500, 500), 2)
    assert (books.pass_days(1), books.pass_days(0), books.parts()) == (1, 0, (0, 35_000, 0))


def test_a_refund_draws_on_its_own_held_part_and_on_no_other(books):
    first, second = books.settled(), books.settled()
    books.pay_out(18_000)
    with refused(books, "insufficient_funds"):
        books.pay_out(1)
    with refused(books, "insufficient_funds"):
        books.refund(first, 1_001)
    books.refund(first, 1_000)
    assert books.parts() == (0, 0, 1_000)
    books.answer("declined")
    assert books.parts() == (0, 0, 2_000)
    books.refunded(second, 400)
    assert (books.pass_days(90), books.parts()) == (1, (0, 1_600, 0))


def test_what_is_released_pays_a_debt_first(books):
    first, _ = books.settled(), books.settled(200_000)
    books.pay_out(189_000)
    books.dispute(first, "dp", ("taken", 10_000))
    assert books.parts() == (0, -9_000, 20_000)
    books.pass_days(90)
    with refused(books, "insufficient_funds"):
        books.pay_out(11_001)
    books.dispute(first, "dp", ("won", -10_000), stage=2)
    assert books.parts() == (0, 21_000, 0)


def test_held_money_counts_against_a_debt_but_cannot_be_spent():
    funds = Funds(pending=0, available=-300, held=1_000)
    assert (funds.debt, funds.limit(), funds.limit(1_000)) == (0, 0, 700)


def test_a_payment_keeps_the_terms_that_it_was_made_on(books):
    before = books.charge()
    books.change(reserve={"days": 30}, pricing={"dispute_fee": {"USD": 1_500}})
    books.settled()
    books.change(reserve=None)
    books.settled()
    books.settle(before, line("capture", 10_000))
    assert books.parts() == (0, 28_000, 2_000)
    assert (books.pass_days(30), books.parts()) == (1, (0, 29_000, 1_000))
    books.dispute(before, "dp", ("taken", 600))
    assert books.parts() == (0, 29_000, 400)
    with refused(books, "invalid_request"):
        books.change(reserve={"days": 30})


@pytest.mark.parametrize("days", [1, 90])
def test_reversing_the_import_makes_held_money_pending_again(books, days):
    payment_id, first = books.charge(), line("capture", 10_000)
    books.settle(payment_id, first)
    books.refunded(payment_id, 300)
    books.pass_days(days)
    books.unpost(first)
    assert books.parts() == (9_700, 0, 0)
    books.settle(payment_id, line("capture", 10_000))
    assert books.parts() == (0, 8_730, 970)


def test_a_day_that_is_released_early_starts_afresh(books):
    first = books.settled()
    (day,) = books.all(Reserve)
    with refused(books, "amount_not_supported"):
        books.release(day.id, 999)
    books.release(day.id)
    books.settled()
    books.refunded(first, 500)
    assert books.parts() == (0, 18_500, 1_000)
    day = books.state(day.id)
    snapshot = decode("reserve.opened.v1", encode(day.snapshot()))
    assert fold(None, Fact(day.id, 9, snapshot)).state == day


def test_a_fixed_reserve_takes_available_money_and_is_released_in_parts():
    books = Books()
    payment_id = books.settled()
    with refused(books, "insufficient_funds"):
        books.hold(10_001)
    reserve_id = books.hold(10_000, key="once")
    with refused(books, "insufficient_funds"):
        books.refund(payment_id, 1)
    assert not books.release(reserve_id, 4_000, key="part").replayed
    assert books.release(reserve_id, 4_000, key="part").replayed
    assert books.hold(10_000, key="once") == reserve_id
    assert (books.pass_days(1_000), books.parts()) == (0, (0, 4_000, 6_000))
    with refused(books, "idempotency_key_reused"):
        books.release(reserve_id, key="part")
    with refused(books, "idempotency_key_reused"):
        books.hold(6_000, key="once")
    with refused(books, "amount_too_large"):
        books.release(reserve_id, 6_001)
    books.release(reserve_id)
    with refused(books, "reserve_released"):
        books.release(reserve_id)
    assert books.parts() == (0, 10_000, 0)


def test_a_dispute_costs_its_fee_once_and_a_win_does_not_return_it():
    books = Books(pricing=Pricing(dispute_fee={"*": 1_500, "EUR": 1}))
    payment_id = books.settled()
    books.dispute(payment_id, "dp", ("taken", 4_000))
    books.dispute(payment_id, "dp", ("taken", 4_000), ("won", -4_000), stage=2)
    assert books.parts() == (0, 8_500, 0)
    books.dispute(payment_id, "dp", ("taken again", 4_000), stage=3)
    books.dispute(payment_id, "another", ("its own", 1_000))
    assert (books.parts(), books.account(PLATFORM_FEES)) == ((0, 2_000, 0), -3_000)


def test_a_chargeback_that_only_a_reversed_file_reported_costs_nothing():
    books = Books(pricing=Pricing(dispute_fee={"USD": 1_500}), reserve=TEN_FOR_90)
    payment_id, chargeback = books.settled(), line("chargeback", -4_000)
    books.settle(payment_id, chargeback)
    assert books.parts() == (0, 4_500, 0)
    books.unpost(chargeback)
    assert (books.parts(), books.account(PLATFORM_FEES)) == ((0, 9_000, 1_000), 0)


def test_a_fee_that_is_kept_on_a_refund_comes_from_the_merchant():
    books = Books(pricing=Pricing(rate_ppm=30_000, keep_fee_on_refund=True))
    payment_id = books.charge()
    with refused(books, "insufficient_funds"):
        books.refund(payment_id)
    books.settled()
    books.change(pricing={"keep_fee_on_refund": None})
    books.refunded(payment_id, None)
    assert (books.parts(), books.account(PLATFORM_FEES)) == ((0, 9_400, 0), -600)


STEPS = ("settle", "reverse", "refund", "failed_refund", "chargeback", "win", "wait", "early")


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 1), st.integers(1, 900)), max_size=14)
)
def test_a_reserve_never_changes_what_a_merchant_is_owed_and_ends_empty(steps):
    books = Books(reserve=TEN_FOR_90, pricing=Pricing(rate_ppm=29_000))
    payments, lines = [books.charge(3_333), books.charge(777)], {}
    for number, (step, which, amount) in enumerate(steps):
        payment = books.state(payments[which])
        with suppress(RefusalError):
            if step == "settle" and not payment.settled:
                lines[which] = line("capture", payment.captured)
                books.settle(payment.id, lines[which])
            elif step == "reverse" and payment.settled:
                books.unpost(lines[which])
            elif step in ("refund", "failed_refund"):
                books.refund(payment.id, amount)
                outcome = "approved" if step == "refund" else "declined"
                books.answer(outcome, provider_ref=f"re_{number}")
            elif step == "chargeback" or (step == "win" and payment.disputed >= amount):
                moved = amount if step == "chargeback" else -amount
                books.dispute(payment.id, f"dp{which}", (str(number), moved))
            elif step == "wait":
                books.pass_days(amount // 10)
            elif step == "early" and (reserves := books.all(Reserve)):
                books.release(reserves[-1].id)
        owed = sum(books.state(each).net for each in payments)
        assert (sum(books.parts()), books.account(RESERVED)) == (owed, 0)
        for day in books.all(Reserve):
            current = (day.id, day.releases)
            assert day.held == sum(x.left for x in books.all(Withholding) if x[:2] == current)
    books.pass_days(90)
    assert books.parts()[2] == 0
