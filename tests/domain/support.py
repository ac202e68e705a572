from contextlib import contextmanager

import pytest

from domain.core.decision import Decision
from domain.core.refusals import RefusalError
from domain.ledger import settlement_rules
from domain.ledger.journal import post
from domain.payments.payment import ItemsSettled
from tests.memory import MemoryBooks, two_providers_and_one_without_lookup


@contextmanager
def refused(books, code):
    """The command in the block is refused with this code, and leaves no trace."""
    events, provider_calls = len(books.log), len(books.provider_calls)
    with pytest.raises(RefusalError) as caught:
        yield
    assert (caught.value.code, len(books.log), len(books.provider_calls)) == (
        code,
        events,
        provider_calls,
    )


def books_with(**policy):
    return MemoryBooks(two_providers_and_one_without_lookup(**policy))


def calls(books):
    """The calls to providers that are still out, such as `authorize a` or `look_up a`."""
    return [
        f"{provider_call.attempt.action if provider_call.kind == 'send' else provider_call.kind}"
        f" {provider_call.attempt.provider}"
        for provider_call in books.provider_calls
    ]


def history(books, payment_id):
    return [(each.provider, each.status) for each in books.payment_state(payment_id).authorizations]


def ending(books, payment_id):
    return books.status(payment_id), books.state(payment_id).reason


def hold(books, amount=10_000, expires_at=None, **fields):
    payment_id = books.pay(amount, capture="manual", **fields)
    books.answer("approved", provider_ref=f"ref-{payment_id}", expires_at=expires_at)
    return payment_id


def time_out(books):
    """The oldest call that is out gets no answer by its deadline."""
    provider_call = books.provider_calls[0]
    books.now = max(books.now, provider_call.decided_at + provider_call.timeout)
    return books.answer("unknown", code="timeout", outage=True).attempt


def until_a_call(books, payment_id):
    """Lets time pass until the payment calls a provider."""
    while not books.provider_calls:
        assert books.skip_to_next_task(payment_id)


def find_absent_for_good(books, payment_id):
    """Nothing that is sent arrives and every lookup finds nothing, until that is final."""
    attempt_id = books.payment_state(payment_id).open_authorization.id
    while books.state(attempt_id).status != "abandoned":
        until_a_call(books, payment_id)
        if books.provider_calls[0].kind == "send":
            time_out(books)
        else:
            books.answer("absent")
    return attempt_id


def settle(books, payment_id):
    """As its settlement line would: what is pending of the payment becomes available."""
    payment = books.state(payment_id)
    decision = Decision(books.aggregates.get, books.now, books.policy, books.traffic)
    release = settlement_rules.release(payment.request.currency, amount=payment.pending)
    post(decision, payment.book, payment_id, release)
    decision.record(payment_id, ItemsSettled(items=(), by="a line", releases=True))
    books.aggregates |= decision.changed
