"""What is told of the rarer turns, from a log made in memory and projected in one late batch."""

import uuid

import psycopg
import pytest

from domain.core.ids import book_of
from domain.payments.operators import CancelDeadLetter
from domain.payouts.payout import PayoutMarked, PayoutRequested
from domain.risk.commands import Rescore, ReviewPayment
from projections.merchant_events import MODEL, events_after, merchant_event_document
from projections.model import Logged
from tests.memory import SHOP, MemoryBooks
from tests.orchestration.risk.support import DOUBTFUL, GOOD, missed, taking


class WholeLog:
    def __init__(self, books, connection):
        self.books, self.connection = books, connection
        self.log = [
            Logged(n, book_of(stream), n, 0, stream, "test", event, version)
            for n, (stream, version, event) in enumerate(books.log, 1)
        ]

    def events(self, *kinds):
        return [each for each in self.log if isinstance(each.event, kinds)]

    def changed(self, kind):
        return {state.id: state for state in self.books.all(kind)}

    async def states(self, streams):
        return {stream: self.books.state(stream) for stream in streams}


@pytest.fixture
def books():
    return MemoryBooks()


@pytest.fixture
def told(books, postgres):
    async def project():
        async with await psycopg.AsyncConnection.connect(postgres) as connection:
            batch = WholeLog(books, connection)
            await connection.execute(
                "CREATE SCHEMA IF NOT EXISTS {0}; SET search_path = {0};".format(
                    f"s{uuid.uuid4().hex}"
                )
                + "CREATE TABLE events (position int, stream text, topic text);"
                "CREATE FUNCTION stream_events(text[]) RETURNS SETOF events LANGUAGE sql"
                " AS 'SELECT * FROM events WHERE stream = ANY($1)';"
                f"{MODEL.schema}"
            )
            await connection.cursor().executemany(
                "INSERT INTO events VALUES (%s, %s, %s)",
                [(each.position, each.stream, each.event.topic) for each in batch.log],
            )
            await MODEL.project(batch)
            events = map(merchant_event_document, await events_after(connection, SHOP, 0, 100))
        return [(e["type"], e["data"]["reason"], e["data"]["after_success"]) for e in events]

    return project


async def test_a_capture_that_fails_after_it_succeeded_is_told(books, told):
    payment = books.pay()
    books.answer("approved", provider_ref="ref")
    capture = books.answer("approved", provider_ref="capture").attempt
    books.report(capture.id, "reversed", provider_ref="capture", code="late")
    while books.provider_calls:
        books.answer("approved")

    assert books.status(payment) == "failed"
    assert await told() == [
        ("payment.captured", None, False),
        ("capture.failed", "late", True),
        ("payment.failed", "capture_failed", False),
    ]


async def test_attention_that_was_needed_is_told_though_the_payment_has_since_ended(books, told):
    payment = books.pay(capture="manual")
    books.answer("approved", provider_ref="ref")
    books.capture(payment)
    books.answer("declined", code="refused")
    books.cancel(payment)
    books.answer("declined")
    assert books.status(payment) == "needs_attention"
    books.do(CancelDeadLetter(payment_id=payment, why="it will lapse"))
    books.report(books.state(payment).approval, "voided")

    assert [each[:2] for each in await told()] == [
        ("payment.authorized", None),
        ("capture.failed", "refused"),
        ("payment.needs_attention", "undo_failed"),
        ("payment.canceled", books.state(payment).reason),
    ]


async def test_a_payout_that_the_bank_returns_is_told(books, told):
    payout = books.new_id("pyo")

    class Pay:
        def decide(self, decision):
            decision.open(payout, PayoutRequested(amount=500, currency="USD", at=0))
            decision.record(payout, PayoutMarked(outcome="paid", effective_at=0))
            returned = PayoutMarked(outcome="returned", effective_at=0, reason="account_closed")
            decision.record(payout, returned)

    books.do(Pay())

    assert await told() == [
        ("payout.succeeded", None, False),
        ("payout.failed", "account_closed", True),
    ]


def held(books, evidence, capture="manual"):
    payment = books.new_id("pay")
    books.do(taking(payment, evidence=evidence, capture=capture))
    books.answer("approved", provider_ref="ref")
    return payment


async def test_a_hold_is_told_as_it_began_and_so_is_its_release(books, told):
    held(books, missed(score_ppm=GOOD))
    books.do(Rescore(payment_id=held(books, missed()), score_ppm=GOOD))
    doubted = held(books, missed(cached_ppm=DOUBTFUL))
    books.do(ReviewPayment(payment_id=doubted, outcome="approved", by="Ada", why="Called."))
    books.do(Rescore(payment_id=held(books, missed()), score_ppm=DOUBTFUL))
    books.do(Rescore(payment_id=held(books, missed(), "automatic"), score_ppm=GOOD))

    assert [each[:2] for each in await told()] == [
        ("payment.authorized", None),
        ("payment.authorized", "held_for_fraud_check"),
        ("payment.hold_released", None),
        ("payment.authorized", "held_for_review"),
        ("payment.hold_released", None),
        ("payment.authorized", "held_for_fraud_check"),
    ]


async def test_a_hold_that_policy_ended_is_not_released_again_by_its_score(books, told):
    payment = held(books, missed())
    books.skip_to_next_task(payment)
    books.do(Rescore(payment_id=payment, score_ppm=GOOD))

    assert [each[:2] for each in await told()] == [
        ("payment.authorized", "held_for_fraud_check"),
        ("payment.hold_released", "fraud_check_timed_out"),
    ]
