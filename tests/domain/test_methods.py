"""The rules of the methods other than cards, and of money that is late, doubled or returned."""

from itertools import permutations

import pytest

from domain.core.policy import MethodTerms, Policy
from domain.core.values import DAY
from domain.ledger.chart import AVAILABLE, PENDING, SUSPENSE, receivable
from domain.payments.commands import TakePayment
from domain.payments.methods import METHODS
from domain.payments.offers import on_offer
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import (
    AWAITING_BANK,
    DisputeEvent,
    DisputeMovement,
    ProviderResponse,
)
from domain.payments.request import MethodChoice, PaymentRequest
from domain.recovery.losses import RecoverCharge
from domain.routing.platform import PLATFORM_ID
from tests.domain.marketplace import FAR, NEAR, Marketplace, splits
from tests.domain.support import calls, ending, refused, time_out
from tests.memory import SHOP, provider_terms
from tests.reconciliation.memory import line
from tests.reconciliation.test_reversal_rules import reverse

ALL = dict.fromkeys(METHODS, MethodTerms())
LIMITED = MethodTerms(max_amount=50_000, refund_period=180 * DAY)
DELAY = 56 * DAY


@pytest.fixture
def books():
    """`a` credits debits early, as Stripe does, and `c` takes only cards."""
    early = frozenset({"sepa_debit"})
    terms = [
        provider_terms("a", methods=ALL | {"sepa_debit": LIMITED}, credited_early=early),
        provider_terms("b", methods=ALL),
        provider_terms("c"),
    ]
    books = Marketplace()
    books.policy = Policy(providers={each.name: each for each in terms}, warm_ppm=0)
    return books


def pay(books, kind, via="a", amount=10_000, currency="EUR", country=None, **fields):
    method, tokens = MethodChoice(type=kind, country=country), dict.fromkeys(via, kind)
    request = PaymentRequest(
        amount=amount, currency=currency, tokens=tokens, method=method, **fields
    )
    payment_id = books.new_id("pay")
    books.do(TakePayment(payment_id=payment_id, request=request, sellers=books._sellers()))
    return payment_id


def at_the_bank(books, via="a"):
    payment = pay(books, "ideal", via)
    return payment, books.answer("requires_action", next_action="{}").attempt.id


def pending_debit(books, **fields):
    payment = pay(books, "sepa_debit", **fields)
    sent = books.answer("pending", code=AWAITING_BANK, provider_ref="pi_1", aliases=("py_1",))
    return payment, sent.attempt.id


def collect(books, attempt_id):
    books.report(attempt_id, "approved", provider_ref="pi_1", captured=10_000, aliases=("py_1",))


def credit():
    return line("capture", 10_000, 35, "EUR", provider_ref="py_1")


@pytest.mark.parametrize(
    ("kind", "fields", "code"),
    [
        ("ideal", {"currency": "USD"}, "currency_not_allowed"),
        ("ideal", {"country": "BE"}, "country_not_allowed"),
        ("sepa_debit", {"country": "BR"}, "country_not_allowed"),
        ("bancontact", {"capture": "manual"}, "manual_capture_not_allowed"),
        ("bancontact", {"initiator": "recurring"}, "shopper_required"),
        ("sepa_debit", {"amount": 0, "save_for": "recurring"}, "amount_required"),
        ("sepa_debit", {"amount": 50_001}, "no_eligible_provider"),
        ("apple_pay", {"via": "c"}, "no_eligible_provider"),
    ],
)
def test_what_a_method_does_not_allow_is_refused_before_anything_is_sent(books, kind, fields, code):
    with refused(books, code):
        pay(books, kind, **fields)


def test_the_offers_follow_the_currency_the_country_and_each_providers_limit(books):
    def offers(*asked):
        return on_offer(*asked, books.state(SHOP).profile, books.state(PLATFORM_ID), books.policy)

    assert list(offers(100, "USD", None)) == ["card", "apple_pay", "google_pay"]
    assert offers(100, "EUR", None).keys() == METHODS.keys()
    belgian = offers(50_001, "EUR", "BE")
    assert "ideal" not in belgian
    assert (belgian["bancontact"], belgian["sepa_debit"]) == (["a", "b"], ["b"])
    books.set_mode("b", "off")
    assert "sepa_debit" not in offers(50_001, "EUR", "BE")


@pytest.mark.parametrize("kind", ["ideal", "sepa_debit"])
def test_neither_a_no_from_the_bank_nor_a_time_out_goes_to_another_provider(books, kind):
    declined = pay(books, kind, "ab")
    books.answer("declined", decline="soft")
    assert (ending(books, declined), calls(books)) == (("failed", "declined"), [])
    unknown = pay(books, kind, "ab")
    time_out(books)
    assert len(books.payment_state(unknown).authorizations) == 1


@pytest.mark.parametrize("first", ["declined", "voided", "canceled"])
def test_money_that_comes_after_the_end_is_refunded_and_never_the_merchants(books, first):
    payment, attempt = at_the_bank(books)
    if first == "canceled":
        books.cancel(payment)
    else:
        books.report(attempt, first, provider_ref="offer")
    books.now += 3 * DAY
    books.provider_calls.clear()
    books.report(attempt, "approved", provider_ref="late")
    assert calls(books) == ["refund a"]
    assert books.answer("approved", provider_ref="re_1").attempt.amount == 10_000
    assert books.status(payment) in ("failed", "canceled")
    assert (books.balance("EUR"), books.total(SUSPENSE, "EUR")) == ((0, 0, 0), 0)


def test_of_two_tabs_the_first_pays_and_the_second_is_refunded_once(books):
    payment, attempt = at_the_bank(books)
    for ref in ("first", "second", "first", "second"):
        books.report(attempt, "approved", provider_ref=ref)
    assert calls(books) == ["refund a"]
    assert books.answer("approved").attempt.instruction.approval_ref == "second"
    assert (books.status(payment), books.balance("EUR")) == ("captured", (10_000, 0, 0))


def test_a_debit_is_no_case_until_its_bank_is_overdue_and_cannot_be_canceled(books):
    payment, _ = pending_debit(books)
    with refused(books, "payment_not_cancelable"):
        books.cancel(payment)
    for days, cases in ((21, 0), (2, 1)):
        books.wait(days * DAY, payment)
        while books.provider_calls:
            books.answer("pending", code=AWAITING_BANK, provider_ref="pi_1")
        assert (books.status(payment), len(books.open_cases())) == ("pending", cases)


@pytest.mark.parametrize("order", [*permutations(("line", "webhook"))])
def test_a_debit_is_released_only_after_the_delay_and_so_are_its_shares(books, order):
    payment, attempt = pending_debit(books, splits=splits((NEAR, 3_000), (FAR, 2_000)))

    def balances():
        books.deliver(payment)
        return [
            tuple(-books.account(name, "EUR", book) for name in (PENDING, AVAILABLE))
            for book in (SHOP, NEAR, FAR)
        ]

    for step in order:
        assert books.status(payment) == ("pending" if order[0] in (step, "line") else "captured")
        books.deliver(payment)
        if step == "line":
            books.post(books.claim(credit(), payment).to_post)
        else:
            collect(books, attempt)
    assert books.total(SUSPENSE, "EUR") == books.total(receivable("a"), "EUR") == 0
    books.wait(DELAY - 1, payment)
    assert balances() == [(5_000, 0), (3_000, 0), (2_000, 0)]
    books.wait(1, payment)
    assert balances() == [(0, 5_000), (0, 3_000), (0, 2_000)]


def test_a_debit_that_no_file_has_settled_is_not_released(books):
    payment, attempt = pending_debit(books)
    collect(books, attempt)
    books.wait(2 * DELAY, payment)
    assert books.balance("EUR") == (10_000, 0, 0)
    books.settle(payment, credit())
    assert books.balance("EUR") == (0, 10_000, 0)


@pytest.mark.parametrize("order", [*permutations(("credit", "failure", "webhook"))])
def test_a_failed_debit_leaves_nothing_in_whatever_order_it_is_heard_of(books, order):
    payment, attempt = pending_debit(books)
    lines = {
        "credit": credit(),
        "failure": line("capture_reversal", -10_000, 0, "EUR", provider_ref="py_1"),
    }
    for step in order:
        if step == "webhook":
            books.report(attempt, "declined", provider_ref="pi_1", decline="hard")
        else:
            books.settle(payment, lines[step])
        assert books.balance("EUR") == (0, 0, 0)
    assert (books.status(payment), books.open_cases()) == ("failed", [])
    assert books.total(SUSPENSE, "EUR") == books.total(receivable("a"), "EUR") == 0


@pytest.mark.parametrize("waited", [0, DELAY])
def test_reversing_the_import_takes_back_the_release_and_its_timer(books, waited):
    payment, attempt = pending_debit(books)
    books.settle(payment, early := credit())
    collect(books, attempt)
    books.wait(waited, payment)
    reverse(books, early)
    books.wait(DELAY, payment)
    assert books.balance("EUR") == (10_000, 0, 0)
    books.settle(payment, early)
    assert books.balance("EUR") == (0, 10_000, 0)


def test_a_returned_debit_is_lost_at_once_and_paid_from_the_pending_money(books):
    payment, attempt = pending_debit(books)
    collect(books, attempt)
    books.settle(payment, credit())
    books.wait(40 * DAY, payment)
    movements = (DisputeMovement(key="back", amount=10_000),)
    report = DisputeEvent(
        dispute_ref="dp_1",
        status="open",
        stage=1,
        amount=10_000,
        currency="EUR",
        movements=movements,
    )
    books.do(ApplyProviderEvent(attempt_id=attempt, provider="a", report=report))
    assert books.state(payment).disputes[0].latest.status == "lost"
    books.wait(DELAY, payment)
    assert books.balance("EUR") == (0, 0, 0)


def test_a_refund_after_the_providers_period_is_refused(books):
    payment, attempt = pending_debit(books)
    collect(books, attempt)
    books.now += 181 * DAY
    with refused(books, "refund_period_ended"):
        books.refund(payment)


def recovered_from_a_line(books, attempt_id, **fields):
    """In books that have never heard of its payment."""
    after = Marketplace()
    after.policy = books.policy
    answer = ProviderResponse(outcome="approved", provider_ref="psp", captured=10_000)
    found = {"amount": 10_000, "currency": "EUR", "source": "settlement", **fields}
    assert after.do(RecoverCharge(attempt_id=attempt_id, provider="a", answer=answer, **found))
    return after


def test_a_lost_debit_comes_back_from_its_line_with_its_delay_and_waits_for_its_splits(books):
    payment, attempt = pending_debit(books, splits=splits((NEAR, 3_000)))
    after = recovered_from_a_line(books, attempt)
    assert after.state(payment).requested.release_after == DELAY
    assert after.open_cases() == ["shares_unknown"]


def test_lost_money_that_came_late_and_was_refunded_is_not_the_merchants(books):
    payment, attempt = at_the_bank(books)
    after = recovered_from_a_line(books, attempt, undone=True)
    assert after.answer("approved").attempt.id == f"{attempt}-r1"
    assert (after.status(payment), after.balance("EUR")) == ("canceled", (0, 0, 0))
