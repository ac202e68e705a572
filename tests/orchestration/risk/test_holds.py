"""What a hold stops, and each way in which it ends."""

import pytest

from domain.core.refusals import RefusalError
from domain.core.values import DAY, HOUR, MINUTE
from domain.payments.commands import TakePayment
from domain.payments.request import PaymentRequest
from domain.risk.commands import GiveUpRescore, Rescore, ReviewPayment
from domain.risk.policy import Band, RiskPolicy
from projections.documents import payment_document
from tests.memory import START, MemoryBooks, two_providers_and_one_without_lookup
from tests.orchestration.risk.support import BAD, DOUBTFUL, GOOD, missed, taking


class Books(MemoryBooks):
    def __init__(self, **band):
        super().__init__(
            two_providers_and_one_without_lookup(risk=RiskPolicy(bands=(Band(**band),)))
        )

    def take(self, evidence, key=None, **fields):
        return self.do(taking(self.new_id("pay", key), evidence=evidence, **fields))

    def held(self, evidence=None, expires_at=None, **fields):
        payment = self.take(evidence or missed(), **fields).state.payment.id
        provider_call = self.answer("approved", provider_ref="ref", expires_at=expires_at)
        assert not provider_call.attempt.instruction.capture
        return payment

    def rescore(self, payment, score):
        self.do(Rescore(payment_id=payment, score_ppm=score))

    def review(self, payment, outcome):
        return self.do(ReviewPayment(payment_id=payment, outcome=outcome, by="Ada", why="Called."))

    def sent(self):
        """Approves whatever is at the provider, and says what that was."""
        actions = []
        while self.provider_calls:
            actions.append(self.answer("approved").attempt.action)
        return actions

    def shown(self, payment):
        document = payment_document(self.payment_state(payment))
        return document["status"], document["reason"]


@pytest.fixture
def books():
    return Books()


@pytest.mark.parametrize("found", [{"score_ppm": GOOD}, {"cached_ppm": GOOD}])
def test_a_good_score_fresh_or_cached_is_captured_in_one_step(books, found):
    assert not books.take(missed(**found)).state.payment.wants_score
    assert books.provider_calls[0].attempt.instruction.capture


def test_a_declined_payment_reaches_no_provider(books):
    payment = books.take(missed(score_ppm=BAD)).state.payment.id
    assert (books.shown(payment), books.provider_calls) == (("failed", "fraud_suspected"), [])


def test_a_repeat_is_replayed_whatever_the_score_would_now_be(books):
    first = books.take(missed(), key="k")
    again = books.take(missed(score_ppm=BAD), key="k")
    assert again.replayed and again.state == first.state


def test_stepping_up_asks_for_a_challenge_and_still_holds_the_capture():
    books = Books(default="step_up")
    books.take(missed(), return_url="https://shop.example")
    instruction = books.provider_calls[0].attempt.instruction
    assert (instruction.challenge, instruction.capture) == (True, False)


@pytest.mark.parametrize(
    ("score", "sent", "shown"),
    [
        (GOOD, ["capture"], ("captured", None)),
        (DOUBTFUL, [], ("pending", "held_for_review")),
        (BAD, ["void"], ("canceled", "fraud_suspected")),
    ],
)
def test_a_rescore_captures_reviews_or_voids_and_counts_once(books, score, sent, shown):
    payment = books.held()
    books.wait(DAY, payment)
    assert (books.sent(), books.shown(payment)) == ([], ("pending", "held_for_fraud_check"))
    books.rescore(payment, score)
    books.rescore(payment, GOOD)
    assert (books.sent(), books.shown(payment)) == (sent, shown)


@pytest.mark.parametrize(("score", "sent", "kept"), [(GOOD, "capture", 700), (BAD, "void", 0)])
def test_a_merchants_own_capture_waits_for_the_hold(books, score, sent, kept):
    payment = books.held(capture="manual")
    books.capture(payment, 700)
    books.wait(DAY, payment)
    assert (books.sent(), books.shown(payment)) == ([], ("authorized", "held_for_fraud_check"))
    books.rescore(payment, score)
    assert (books.sent(), books.state(payment).captured) == ([sent], kept)


def test_a_good_score_captures_no_manual_payment_unasked(books):
    payment = books.held(capture="manual")
    books.rescore(payment, GOOD)
    assert (books.sent(), books.shown(payment)) == ([], ("authorized", None))


@pytest.mark.parametrize(
    ("lifetime", "hold"), [(7 * DAY, 3 * DAY), (2 * DAY, 36 * HOUR), (HOUR, 30 * MINUTE)]
)
def test_a_hold_ends_by_policy_before_the_authorization_expires(books, lifetime, hold):
    payment = books.held(expires_at=START + lifetime)
    books.do(GiveUpRescore(payment_id=payment, reason="details_gone"))
    books.skip_to_next_task(payment)
    assert (books.now - START, books.sent()) == (hold, ["capture"])


@pytest.mark.parametrize(
    ("band", "found"),
    [({"if_unscored": "cancel"}, {}), ({}, {"score_ppm": DOUBTFUL}), ({}, {"account_age": 0})],
)
def test_time_alone_never_captures_what_is_in_doubt(band, found):
    books = Books(**band)
    payment = books.held(missed(**found))
    books.skip_to_next_task(payment)
    assert (books.sent(), books.shown(payment)) == (["void"], ("canceled", "fraud_check_timed_out"))


@pytest.mark.parametrize(("outcome", "then"), [("approved", "refund"), ("not_processed", "void")])
def test_a_bad_score_waits_for_the_result_of_a_capture_that_was_sent(books, outcome, then):
    payment = books.held()
    books.skip_to_next_task(payment)
    books.rescore(payment, BAD)
    assert books.answer(outcome).attempt.action == "capture"
    assert (books.sent(), books.balance()) == ([then], (0, 0, 0))


def test_a_bad_score_refunds_what_is_left_and_a_failure_of_that_is_a_case(books):
    payment = books.held()
    books.skip_to_next_task(payment)
    books.sent()
    books.refund(payment, 4_000)
    books.sent()
    books.rescore(payment, BAD)
    assert books.answer("declined").attempt.amount == 6_000
    assert (books.sent(), books.open_cases()) == ([], ["fraud_not_refunded"])


def test_a_refund_for_fraud_overdraws_no_merchant(books):
    payment = books.held()
    books.skip_to_next_task(payment)
    books.sent()
    # As if it had settled and been paid out: nothing is available.
    books.aggregates[payment] = books.aggregates[payment]._replace(
        state=books.state(payment)._replace(settled=True)
    )
    books.rescore(payment, BAD)
    assert (books.sent(), books.open_cases()) == ([], ["fraud_not_refunded"])


@pytest.mark.parametrize(
    ("outcome", "other", "sent"),
    [("approved", "rejected", "capture"), ("rejected", "approved", "void")],
)
def test_a_review_can_be_repeated_but_not_reversed(books, outcome, other, sent):
    payment = books.held(missed(score_ppm=DOUBTFUL))
    assert [books.review(payment, outcome).replayed for _ in range(2)] == [False, True]
    with pytest.raises(RefusalError, match="awaits no review"):
        books.review(payment, other)
    assert books.sent() == [sent]


@pytest.mark.parametrize(("score", "moves"), [(GOOD, True), (DOUBTFUL, False), (BAD, False)])
def test_only_a_cleared_payment_is_authorized_again_at_a_backup(score, moves):
    books = MemoryBooks(reauthorize=True)
    saved = {"tokens": {"a": "token", "b": "token"}, "customers": {"a": "at-a", "b": "at-b"}}
    request = PaymentRequest(amount=10_000, currency="USD", **saved)
    payment = books.new_id("pay")
    books.traffic.down = {"b"}
    books.do(TakePayment(payment_id=payment, request=request, evidence=missed()))
    books.answer("approved", provider_ref="ref")
    books.traffic.down = {"a"}
    books.wait(3 * DAY, payment)
    assert books.payment_state(payment).open_capture and not books.state(payment).is_held

    books.wait(4 * DAY - HOUR, payment)
    assert books.provider_calls == []
    books.do(Rescore(payment_id=payment, score_ppm=score))
    books.wait(10 * MINUTE, payment)
    assert [provider_call.attempt.provider for provider_call in books.provider_calls] == [
        "b"
    ] * moves


def test_a_held_card_setup_shows_no_card_until_it_is_cleared(books):
    setup = books.held(amount=0, capture="manual")
    assert books.shown(setup) == ("pending", "held_for_fraud_check")
    assert payment_document(books.payment_state(setup))["card"] is None
    books.rescore(setup, GOOD)
    assert (books.shown(setup), books.sent()) == (("saved", None), [])
    assert payment_document(books.payment_state(setup))["card"]["provider"] == "a"


@pytest.mark.parametrize("reason", ["fraud_suspected", "fraud_check_timed_out"])
def test_a_doubtful_card_setup_that_nobody_approves_is_not_saved(books, reason):
    setup = books.held(missed(score_ppm=DOUBTFUL), amount=0, capture="manual")
    assert books.shown(setup) == ("pending", "held_for_review")
    if reason == "fraud_suspected":
        books.review(setup, "rejected")
    else:
        books.wait(3 * DAY, setup)
    assert (books.shown(setup), books.sent()) == (("canceled", reason), [])
    assert payment_document(books.payment_state(setup))["card"] is None
