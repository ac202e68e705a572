"""An order is paid once, even if the log has lost the payment that paid it."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from domain.core.refusals import RefusalError
from domain.core.values import HOUR
from domain.payments.attempt import Attempt
from domain.payments.orders import Order, mask_order, order_stream
from operations.recovery.lost_charges import recovery_from_event
from tests.infra.regions.test_recalling import recall
from tests.memory import SHOP, MemoryBooks
from tests.orchestration.webhooks.rig import Rig

ORDER = order_stream(SHOP, "order-1")


def masked(books, payment_id):
    return mask_order(Mock(book=SHOP, payment=Mock(id=payment_id), policy=books.policy), ORDER)


def assert_paid_by(books, payment_id, **card):
    with pytest.raises(RefusalError, match=f"already paid by {payment_id}"):
        books.pay(order_id="order-1", key="another", **card)


async def test_a_charge_that_stripe_lists_brings_back_its_order():
    rig = Rig("alpha")
    payment_id = rig.ask(order_id="order-1")
    await rig.run_provider_calls()
    restored, now = MemoryBooks(rig.books.policy), rig.clock()

    (report,) = [each async for each in rig.adapter.list_objects(0, now + HOUR)]
    restored.do(replace(recovery_from_event(report, "alpha"), held=True))

    assert report.order != ORDER
    assert_paid_by(restored, payment_id, via=["alpha"])


def test_what_a_provider_is_sent_of_an_order_depends_on_the_installations_key():
    sent = set()
    for key in (b"one", b"one", b"another"):
        books = MemoryBooks(replace(MemoryBooks().policy, order_key=key))
        books.pay(key="key", order_id="order-1")
        sent |= {attempt.instruction.order for attempt in books.all(Attempt)}

    assert len(sent - {ORDER, None}) == 2


def test_a_repeated_key_brings_back_the_order_that_a_settlement_line_could_not():
    books = MemoryBooks()
    payment_id = books.new_id("pay", "key")
    recall(books, payment_id)

    assert [books.pay(key="key", order_id="order-1") for _ in range(2)] == [payment_id] * 2

    assert_paid_by(books, payment_id)
    assert books.open_cases() == []


def test_a_restored_copy_cancels_the_orders_earlier_payment_before_it_can_be_charged():
    books = MemoryBooks()
    books.traffic.down = {"a"}
    earlier, lost = books.pay(order_id="order-1", initiator="recurring"), books.new_id("pay")

    recall(books, lost, order=masked(books, lost), held=True)

    assert (books.status(earlier), books.open_cases()) == ("canceled", [])
    assert_paid_by(books, lost)


def test_an_order_that_was_paid_again_before_its_charge_came_back_is_a_case():
    books = MemoryBooks()
    again, lost = books.charge(order_id="order-1"), books.new_id("pay")

    recall(books, lost, order=masked(books, lost))

    assert books.open_cases() == ["conflicting_reports"]
    assert_paid_by(books, again)


@pytest.mark.parametrize("undone", [True, False])
def test_neither_a_refunded_surplus_nor_another_merchants_order_is_taken(undone):
    books = MemoryBooks()
    lost = books.new_id("pay")
    order = masked(books, lost) if undone else order_stream("mer_00000000f00d", "1")

    assert recall(books, lost, held=True, checked=True, order=order, undone=undone)

    assert not list(books.all(Order))
