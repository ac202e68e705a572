"""Settling a payment's items, and making its money available: at once, or after a delay."""

from domain.core.events import Change
from domain.core.values import Instant
from domain.ledger import settlement_rules
from domain.ledger.chart import Account
from domain.ledger.journal import post
from domain.payments.context import PaymentContext
from domain.payments.multiple_captures import release_capture
from domain.payments.payment import ItemsSettled, Payment
from domain.payments.shares import follow_settlement
from domain.settlement.items import Item, booked_at


class FundsReleased(Change[Payment]):
    """The delay of a settled direct debit has ended."""

    topic = "payment.funds_released.v1"

    def apply(self, payment: Payment) -> Payment:
        # The release counts as its settlement's, so that reversing the import takes it back.
        settlements = tuple(
            each.model_copy(update={"releases": True}) if each.release_at else each
            for each in payment.settlements
        )
        return payment._replace(settlements=settlements, settled=True)


def settle_items(
    context: PaymentContext,
    items: list[Item],
    by: str,
    effective_at: Instant,
    *,
    case: str | None = None,
    borne_by: Account | None = None,
) -> None:
    """Mark items as settled. Settling a capture makes the payment's pending money available."""
    payment, first = context.payment, items[0]
    # A capture that only cancels out against its failure does not release the money of its retry.
    is_retried = payment.recaptures or context.state.retrying_capture
    releases = first.kind == "capture" and not payment.settled and not (is_retried and items[1:])
    releases &= payment.hold is None
    release_at = None
    if releases and (delay := payment.requested.release_after) is not None:
        releases, release_at = False, max(booked_at(payment, first) + delay, effective_at)
    ids = tuple([item.id for item in items])
    context.record(
        ItemsSettled(
            items=ids,
            by=by,
            releases=releases,
            borne_by=borne_by,
            case_id=case,
            release_at=release_at,
        )
    )
    if payment.hold and first.kind == "capture":
        for capture in payment.hold.standing:
            if capture.source == first.source and capture.id not in payment.hold.own.settled:
                release_capture(context, capture, effective_at)
    if releases:
        _release(context, payment.pending, effective_at)
    elif release_at is not None and release_at <= context.now:
        release_delayed(context)


def release_delayed(context: PaymentContext) -> None:
    pending = context.payment.pending
    context.record(FundsReleased())
    _release(context, pending, context.now)


def _release(context: PaymentContext, amount: int, effective_at: Instant) -> None:
    payment = context.payment
    again = payment.reversed_releases
    post(
        context.decision,
        context.book,
        f"{payment.id}/{again + 1}" if again else payment.id,
        settlement_rules.release(payment.request.currency, amount=amount),
        payment_id=payment.id,
        effective_at=effective_at,
    )
    if payment.requested.reserve:
        context.held_part.withhold(amount, effective_at)
    follow_settlement(context, effective_at)
