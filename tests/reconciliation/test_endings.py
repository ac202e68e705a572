"""Every kind of case, ended in every way that it offers, leaves the books true."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domain.core.decision import Decision
from domain.core.ids import book_of
from domain.core.refusals import RefusalError
from domain.ledger.chart import PLATFORM_FEES, SUSPENSE, WRITE_OFFS
from domain.merchants.pricing import Pricing
from domain.operations.cases import Case
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, DisputeEvent, DisputeMovement, ProviderResponse
from domain.settlement.previews import resolution_options
from tests.memory import SHOP
from tests.reconciliation.memory import SettlingBooks, line
from tests.reconciliation.test_matching import unknown_refund, with_contract
from tests.reconciliation.test_resolutions import refusal, rematch

SECOND = {"approval_ref": "pi_second"}


def failed_after_a_refund(books):
    """It was captured in two steps, and the void of what is left of its hold is refused."""
    payment = books.pay(20_000)
    books.answer("approved", provider_ref="psp")
    books.answer("approved", provider_ref="cap")
    refund = books.refunded(payment, 3_000)
    books.settle(payment, line("capture", 20_000), line("capture_reversal", -20_000))
    books.answer("declined")
    return refund


def second_charge(books):
    books.settle(payment := books.charge(10_000), line("capture", 10_000, **SECOND))
    return payment


def second_charge_not_refunded(books):
    second_charge(books)
    books.answer("rejected")


def second_charge_refunded_and(kind):
    def story(books):
        payment = second_charge(books)
        books.answer("approved", provider_ref="re_1")
        books.settle(payment, line(kind, -10_000, provider_ref="dp_1", **SECOND))

    return story


def missing_and_then_reversed(books):
    payment = books.pay(10_000)
    books.answer("approved", provider_ref="psp")
    capture = books.answer("approved", provider_ref="cap").attempt
    books.miss(payment)
    books.report(capture.id, "reversed")


def ambiguous(books):
    books.settle(unknown_refund(books)[0], line("refund", -4_000, provider_ref="re_1"))


def reported_both_ways(books):
    books.report(books.refunded(books.charge(), 4_000), "declined", provider_ref="re_1")


def dear(books):
    books.settle(books.charge(10_000), line("capture", 10_000, 260))


def stray(kind, gross, **fields):
    return lambda books: books.settle(None, line(kind, gross, **fields))


def short(books):
    books.settle(books.charge(10_000), line("capture", 9_900, 200))


def late(books):
    books.miss(books.charge(10_000))


# A story, one of its cases, the platform's loss if that is written off, and if it can be dismissed.
STORIES = [
    (failed_after_a_refund, "undo_failed", None, True),
    (failed_after_a_refund, "refunded_without_capture", 3_000, True),
    (second_charge, "duplicate_charge", None, False),
    (second_charge_not_refunded, "duplicate_charge", -10_000, False),
    (second_charge_not_refunded, "undo_failed", -10_000, False),
    (second_charge_refunded_and("capture_reversal"), "refunded_without_capture", 10_000, False),
    (second_charge_refunded_and("chargeback"), "suspense_balance", 10_000, False),
    (missing_and_then_reversed, "missing_from_settlement", None, True),
    (late, "missing_from_settlement", 10_000, False),
    (ambiguous, "ambiguous_refund", None, True),
    (reported_both_ways, "conflicting_reports", 3_000, True),
    (dear, "fee_mismatch", 60, True),
    (short, "amount_mismatch", 100, True),
    (stray("capture", 5_000), "unknown_line", -5_000, True),
    (stray("payout", -5_000, net=-4_000, problem="it is off"), "wrong_arithmetic", None, True),
]


def told(story):
    books = with_contract() if story is dear else SettlingBooks()
    story(books)
    while story is not second_charge and books.provider_calls:
        books.answer("approved")
    return books


def offered(books, kind):
    decision = Decision(books.aggregates.get, books.now, books.policy, books.traffic)
    return resolution_options(decision, books.case(kind))


def amount_for(story, kind):
    is_stated = story in (failed_after_a_refund, reported_both_ways) and kind != "undo_failed"
    return {"amount": 3_000} if is_stated else {}


@pytest.mark.parametrize(("story", "kind", "loss", "dismissable"), STORIES)
def test_an_ending_books_what_happened_or_is_refused(story, kind, loss, dismissable):
    books = told(story)
    with suppress(RefusalError):
        books.remedy("write_off", kind, **amount_for(story, kind))
    assert (books.total(WRITE_OFFS), kind in books.open_cases()) == (loss or 0, loss is None)
    assert books.total(SUSPENSE) == (-10_000 if story is second_charge else 0)

    books = told(story)
    with suppress(RefusalError):
        books.remedy("dismiss", kind)
    assert (kind not in books.open_cases()) == dismissable


@pytest.mark.parametrize(("story", "kind"), [each[:2] for each in STORIES])
def test_whatever_a_case_offers_can_be_carried_out(story, kind):
    for ending in offered(told(story), kind):
        assert ending.takes_amount == bool(amount_for(story, kind) and ending.action != "dismiss")
        for account in ending.accounts or [None]:
            books = told(story)
            fields = amount_for(story, kind) if ending.takes_amount else {}
            if account == "merchant_available" and not books.case(kind).opened.payment_id:
                books.settle(payment := books.charge(9_000), line("capture", 9_000))
                fields["payment_id"] = payment
            try:
                assert not books.remedy(ending.action, kind, account=account, **fields).is_open
            except RefusalError as refused:
                assert (refused.code, account) == ("insufficient_funds", "merchant_available")
            else:
                assert books.total(SUSPENSE) == 0


@pytest.mark.parametrize("amount", [3_001, 20_000, 0, -1])
def test_a_merchant_is_made_good_for_no_more_than_it_lost(amount):
    books, kind = told(failed_after_a_refund), "refunded_without_capture"
    assert refusal(books.remedy, "write_off", kind, amount=amount) == "invalid_request"


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_failed_capture_earns_no_fee_and_returns_none(comes_back):
    books = SettlingBooks(pricing=Pricing(rate_ppm=100_000))
    refund = failed_after_a_refund(books)
    if comes_back:
        books.report(refund, "reversed")
    assert (books.total(PLATFORM_FEES), sum(books.balance())) == (0, 0 if comes_back else -3_000)


def test_nothing_is_written_off_while_the_provider_may_still_capture():
    books = SettlingBooks()
    payment = books.pay(20_000)
    books.answer("approved", provider_ref="psp")
    capture = books.answer("approved", provider_ref="cap").attempt
    books.refunded(payment, 3_000)
    books.report(capture.id, "reversed", final=False)
    assert refusal(books.remedy, "write_off", amount=3_000) == "remedy_does_not_fit"
    assert refusal(books.remedy, "dismiss") == "remedy_does_not_fit"


def test_no_remedy_waits_for_an_approval_that_could_not_carry_it_out():
    books = told(dear)
    proposal = {"account": "merchant_available", "threshold": 0}
    assert refusal(books.remedy, "adjust", **proposal) == "remedy_does_not_fit"


def test_a_person_can_say_that_an_ambiguous_line_is_our_refund():
    books = SettlingBooks()
    payment, refund = unknown_refund(books)
    books.settle(payment, held := line("refund", -4_000, provider_ref="re_1"))
    rematch(books, held, payment)
    assert (books.state(refund).status, books.open_cases()) == ("approved", [])


def test_a_line_that_was_written_off_in_error_can_still_be_matched():
    books = SettlingBooks()
    books.settle(None, held := line("capture", 10_000))
    books.remedy("write_off")
    rematch(books, held, books.charge(10_000))
    assert (books.total(WRITE_OFFS), books.balance()) == (0, (0, 10_000, 0))


STEPS = ("done", "refused", "chargeback", "won", "dashboard", "failed", "write_off", "dismiss")


@settings(max_examples=300)
@given(st.lists(st.sampled_from(STEPS), max_size=8))
def test_whatever_befalls_a_second_charge_its_suspense_is_explained_and_can_be_cleared(steps):
    books = SettlingBooks()
    payment = second_charge(books)
    charge = books.state(payment).attempts[1]

    def hear(report):
        books.do(ApplyProviderEvent(attempt_id=charge, provider="a", report=report))

    def open_cases():
        return [case for case in books.all(Case) if case.is_open and book_of(case.id) == SHOP]

    for number, step in enumerate(steps):
        about = {"amount": 4_000, "currency": "USD", **SECOND}
        with suppress(RefusalError):
            if step in ("done", "refused") and books.provider_calls:
                books.answer("approved" if step == "done" else "rejected")
            elif step in ("chargeback", "won"):
                moved = DisputeMovement(key=f"m{number}", amount=4_000 if step != "won" else -4_000)
                news = {"status": "open", "stage": 1, "movements": (moved,)}
                hear(DisputeEvent(dispute_ref="dp", **news, **about))
            elif step == "dashboard":
                answer = ProviderResponse(outcome="approved", provider_ref=f"re_{number}")
                hear(AttemptEvent(action="refund", answer=answer, **about))
            elif step == "failed":
                books.settle(payment, line("capture_reversal", -10_000, **SECOND))
            elif step in ("write_off", "dismiss") and open_cases():
                books.remedy(step, open_cases()[0].opened.kind)
        assert not books.total(SUSPENSE) or books.provider_calls or open_cases()

    while books.provider_calls:
        books.answer("approved")
    while cases := open_cases():
        kind = cases[0].opened.kind
        books.remedy(offered(books, kind)[0].action, kind)
    assert books.total(SUSPENSE) == 0
