"""An order can have one open or successful payment, whatever idempotency keys are used."""

import hmac
from typing import NamedTuple

from domain.core.decision import Decision
from domain.core.events import Change, Opening
from domain.core.ids import book_of, derive_id, singleton_id
from domain.core.refusals import conflict
from domain.payments.context import PaymentContext
from domain.payments.payment import Payment
from domain.payments.results import CONFLICT


class Order(NamedTuple):
    """A merchant's order id, and the payment that holds it now."""

    payment_id: str


class OrderOpened(Opening[Order]):
    topic = "order.opened.v1"

    payment_id: str

    def open(self, stream: str) -> Order:
        return Order(self.payment_id)


class OrderPassedOn(Change[Order]):
    topic = "order.passed_on.v1"

    payment_id: str

    def apply(self, order: Order) -> Order:
        return Order(self.payment_id)


def order_stream(book: str, order_id: str) -> str:
    return derive_id("ord", book, order_id)


def mask_order(context: PaymentContext, stream: str) -> str:
    """Encrypt an order's id for one payment's provider. Masking the result gives the id back.

    In earlier releases the id is a plain hash, from which a provider could guess the `order_id`.
    """
    prefix = singleton_id("ord", context.book)
    digest = bytes.fromhex(stream[len(prefix) :].partition("-")[0])
    pad = hmac.digest(context.policy.order_key, context.payment.id.encode(), "sha256")
    return prefix + bytes(a ^ b for a, b in zip(digest, pad, strict=False)).hex()


def holder_of(decision: Decision, stream: str) -> Payment | None:
    """The order's open or successful payment."""
    order = decision.find(stream, Order)
    holder = decision.get(order.payment_id, Payment) if order else None
    return holder if holder and not holder.ended else None


def refuse_taken_order(decision: Decision, order_id: str, payment_id: str) -> None:
    holder = holder_of(decision, order_stream(book_of(payment_id), order_id))
    if holder and holder.replaced_by != payment_id:
        state = "is already paid by" if holder.captured else "has an open payment,"
        raise conflict("order_has_payment", f"This order {state} {holder.id}.")


def take_order(decision: Decision, order_id: str, payment_id: str) -> None:
    refuse_taken_order(decision, order_id, payment_id)
    _give(decision, order_stream(book_of(payment_id), order_id), payment_id)


def recover_order(context: PaymentContext, stream: str) -> None:
    """Give a payment that was recovered after a loss its order back, so that it is paid once."""
    payment, holder = context.payment, holder_of(context.decision, stream)
    if payment.ending or (holder and holder.id == payment.id):
        return
    if holder is None or holder.ending:
        _give(context.decision, stream, payment.id)
    else:
        summary = f"This payment was lost, and its order has another, {holder.id}. Undo one."
        context.open_case(CONFLICT, context.state.attempts[0], summary)


def _give(decision: Decision, stream: str, payment_id: str) -> None:
    if decision.find(stream, Order) is None:
        decision.open(stream, OrderOpened(payment_id=payment_id))
    else:
        decision.record(stream, OrderPassedOn(payment_id=payment_id))
