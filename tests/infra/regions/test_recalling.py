"""Bringing back a charge that only a lost home knew of."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from domain.core.refusals import RefusalError
from domain.core.values import DAY, MINUTE
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, ProviderResponse
from domain.recovery.losses import VOID_WRITE, LostWrite, OpenLostWriteCases, RecoverCharge
from operations.recovery.lost_charges import LostCharges
from tests.memory import MemoryBooks


def recall(books, payment_id, amount=10_000, captured=None, provider="b", number=1, **more):
    captured = amount if captured is None else captured
    return books.do(
        RecoverCharge(
            attempt_id=f"{payment_id}-{provider}-{number}",
            provider=provider,
            answer=ProviderResponse(outcome="approved", provider_ref="lost", captured=captured),
            amount=amount,
            currency="USD",
            source="webhook",
            **more,
        )
    )


def undoings(books):
    return [(e.attempt.provider, e.attempt.action, e.attempt.amount) for e in books.provider_calls]


def test_a_lost_payment_comes_back_once_and_its_retried_key_charges_nobody():
    books = MemoryBooks()
    payment_id = books.new_id("pay", "key")

    assert [recall(books, payment_id), recall(books, payment_id)] == [True, False]

    assert books.pay(via="ab", key="key") == payment_id
    assert (books.status(payment_id), books.balance()) == ("captured", (10_000, 0, 0))
    assert books.provider_calls == []
    with pytest.raises(RefusalError, match="different request"):
        books.pay(9_999, key="key")


@pytest.mark.parametrize(("captured", "undoing"), [(10_000, "refund"), (0, "void")])
def test_a_lost_approval_of_a_payment_that_was_charged_again_is_undone(captured, undoing):
    books = MemoryBooks()
    payment_id = books.charge(via="a")

    recall(books, payment_id, captured=captured)

    assert undoings(books) == [("b", undoing, 10_000)]
    assert books.balance() == (10_000, 0, 0)


def test_a_payment_that_is_still_waiting_adopts_the_charge_that_the_lost_home_made():
    books = MemoryBooks()
    books.traffic.down = {"b"}
    payment_id = books.pay(via="b", initiator="recurring")
    books.traffic.down = set()

    recall(books, payment_id)

    assert (books.status(payment_id), books.provider_calls) == ("captured", [])


def test_a_new_attempt_does_not_take_the_id_of_a_charge_that_came_back():
    books = MemoryBooks()
    books.traffic.down = {"b"}
    payment_id = books.pay(via="b", initiator="recurring")
    recall(books, payment_id, number=2, undone=True)
    books.traffic.down = set()

    books.wait(MINUTE, payment_id)

    attempts = [each.id for each in books.payment_state(payment_id).authorizations]
    assert attempts == [f"{payment_id}-b-2", f"{payment_id}-b-3"]


def test_a_lost_hold_comes_back_uncaptured_and_its_retried_key_holds_nothing_more():
    books = MemoryBooks()
    payment_id = books.new_id("pay", "key")

    assert recall(books, payment_id, captured=0)
    books.pay(via="ab", key="key", capture="manual")

    assert (books.status(payment_id), books.provider_calls) == ("authorized", [])


def test_a_lost_hold_stays_out_where_every_payment_begins_as_one():
    books = MemoryBooks()
    assert not recall(books, books.new_id("pay"), captured=0, provider="c")


@pytest.mark.parametrize("hold_is_known", [True, False])
def test_a_lost_capture_comes_back_under_its_key_and_no_other(hold_is_known):
    books = MemoryBooks()
    payment_id, capture_id = books.new_id("pay", "key"), books.new_id("cap", "key")
    report = AttemptEvent(
        action="authorize",
        answer=ProviderResponse(outcome="approved", provider_ref="lost", captured=4_000),
        amount=10_000,
        currency="USD",
        capture_reference=capture_id,
    )
    if hold_is_known:
        recall(books, payment_id, captured=0)
    else:
        recall(books, payment_id, captured=4_000, capture_reference=capture_id)
    books.do(ApplyProviderEvent(attempt_id=f"{payment_id}-b-1", provider="b", report=report))

    books.capture(payment_id, 4_000, key="key")

    assert (books.balance(), books.provider_calls, books.open_cases()) == ((4_000, 0, 0), [], [])
    with pytest.raises(RefusalError, match="is captured"):
        books.capture(payment_id, 4_000, key="another")


def test_a_surplus_does_not_open_its_payment_while_the_kept_charge_may_yet_come():
    books = MemoryBooks()
    payment_id = books.new_id("pay")

    assert not recall(books, payment_id, provider="a", undone=True)
    assert recall(books, payment_id)
    assert recall(books, payment_id, provider="a", undone=True)

    assert (books.balance(), undoings(books)) == ((10_000, 0, 0), [("a", "refund", 10_000)])


def test_once_the_loss_is_checked_a_surplus_brings_its_payment_back_as_canceled():
    books = MemoryBooks()
    payment_id = books.new_id("pay")

    assert recall(books, payment_id, provider="a", undone=True, checked=True)
    assert undoings(books) == [("a", "refund", 10_000)]
    books.answer("approved")

    assert (books.status(payment_id), books.balance()) == ("canceled", (0, 0, 0))


@pytest.mark.parametrize("has_kept_charge", [True, False])
async def test_a_thawed_region_waits_for_files_before_a_surplus_cancels_a_payment(has_kept_charge):
    books = MemoryBooks()
    payment_id, lost_at = books.new_id("pay"), books.now
    bus = SimpleNamespace(submit=AsyncMock(side_effect=books.do))
    lost = LostCharges(bus, [], {}, None, None, AsyncMock(), files_take=7 * DAY)
    lost._had_a_loss = AsyncMock(side_effect=lambda within: books.now - lost_at < within)

    async def hear_of(provider):
        answer = ProviderResponse(outcome="approved", provider_ref=provider, captured=10_000)
        charge = {"answer": answer, "amount": 10_000, "currency": "USD", "source": "settlement"}
        attempt_id = f"{payment_id}-{provider}-1"
        lost._gather(RecoverCharge(attempt_id=attempt_id, provider=provider, **charge))
        await lost._look_again()

    lost.undone.add(f"{payment_id}-a-1")
    await hear_of("a")
    assert undoings(books) == []
    if has_kept_charge:
        await hear_of("c")
    books.now += 7 * DAY
    await lost._look_again()

    assert undoings(books) == [("a", "refund", 10_000)]
    assert books.balance() == (10_000 * has_kept_charge, 0, 0)


def test_a_held_copy_gives_up_the_attempt_that_a_later_charge_shows_was_given_up():
    books = MemoryBooks()
    payment_id = books.pay(via="a")
    books.answer("unknown")

    recall(books, payment_id, held=True)
    assert (books.status(payment_id), books.provider_calls) == ("captured", [])

    books.report(f"{payment_id}-a-1", "approved", provider_ref="late", captured=10_000)
    assert (books.balance(), undoings(books)) == ((10_000, 0, 0), [("a", "refund", 10_000)])


def test_a_surplus_that_was_adopted_all_the_same_is_put_to_a_person():
    books = MemoryBooks()
    payment_id = books.charge()

    report_refund(books, payment_id, f"{payment_id}-a-1-r1")

    assert books.open_cases() == ["conflicting_reports"]


def report_refund(books, payment_id, reference, outcome="approved", provider_ref="re_lost"):
    report = AttemptEvent(
        action="refund",
        answer=ProviderResponse(outcome=outcome, provider_ref=provider_ref),
        reference=reference,
        amount=4_000,
        currency="USD",
    )
    books.do(ApplyProviderEvent(attempt_id=f"{payment_id}-a-1", provider="a", report=report))


@pytest.mark.parametrize("outcome", ["approved", "pending"])
@pytest.mark.parametrize("amount", [4_000, None])
def test_a_lost_refund_comes_back_under_its_key_so_its_retry_refunds_nothing(outcome, amount):
    books = MemoryBooks()
    payment_id = books.charge()

    report_refund(books, payment_id, books.new_id("ref", "key"), outcome)
    books.refund(payment_id, amount, key="key")

    assert (books.provider_calls, books.state(payment_id).refundable) == ([], 6_000)
    with pytest.raises(RefusalError, match="different request"):
        books.refund(payment_id, 3_999, key="key")


def test_a_second_refund_under_a_known_reference_is_booked_apart():
    books = MemoryBooks()
    payment_id, reference = books.charge(), books.new_id("ref", "key")

    report_refund(books, payment_id, reference)
    report_refund(books, payment_id, reference, provider_ref="re_again")

    assert books.state(payment_id).refunded == 8_000


@pytest.mark.parametrize(("released", "still_open"), [(True, [VOID_WRITE]), (False, [])])
def test_a_tail_needs_a_person_only_if_it_may_have_been_acknowledged(released, still_open):
    books = MemoryBooks()
    write = LostWrite(books.new_id("pay"), 2, 11, 12, "attempt.sent.v1")
    note = OpenLostWriteCases(epoch=1, kept_in="aside", released=released, writes=(write,))

    books.do(note)
    written = len(books.log)
    books.do(note)

    assert (books.open_cases(), len(books.log)) == (still_open, written)
