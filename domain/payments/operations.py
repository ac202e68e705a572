"""Captures, voids and refunds: durable instructions to the provider that approved the payment."""

from domain.core.ids import book_of, derive_id
from domain.core.money import share
from domain.ledger import payment_rules
from domain.ledger.funds import funds_of
from domain.payments.attempt import (
    Attempt,
    AttemptNotSent,
    AttemptParked,
    AttemptSent,
    OperationOpened,
    OperationRequeued,
)
from domain.payments.capture_events import HoldClosed
from domain.payments.capture_refunds import named_refunds, parts_of_capture
from domain.payments.context import PaymentContext
from domain.payments.payment import AttemptAdded, Payment, RefundFailed, RefundRequested
from domain.payments.providers import Action, Instruction, ProviderResponse, releases_remainder
from domain.payments.request import OperationRequest
from domain.payments.share_events import division_of
from domain.payments.shares import refund_parts, return_parts, take_parts
from domain.transfers.division import OWN


def open_operation(
    context: PaymentContext,
    authorization: Attempt,
    action: Action,
    amount: int,
    *,
    operation_id: str | None = None,
    undoes: bool = False,
    amount_was_given: bool = False,
    made_elsewhere: bool = False,
    asked: OperationRequest | None = None,
) -> Attempt:
    """Queue an operation. A merchant's refund also sets its money aside at once."""
    if operation_id is None:
        earlier = sum(
            a.approval == authorization.id and a.action == action for a in context.state.attempts
        )
        operation_id = f"{authorization.id}-{action[0]}{earlier + 1}"
    merchants_refund = action == "refund" and not undoes
    splits = asked.splits if asked else None
    capture_id = asked.capture_id if asked else None
    if capture_id and not made_elsewhere:
        parts = parts_of_capture(context.state, capture_id, amount, splits)
    else:
        parts = refund_parts(context.payment, amount, splits) if merchants_refund else {}
    own = amount - sum(parts.values())
    fee_share = fee_share_of(context, own, capture_id=capture_id) if merchants_refund else 0
    is_one_of_several = action == "capture" and context.payment.hold is not None
    is_final = is_one_of_several and not made_elsewhere and _is_final(context, amount, asked)
    original, requested_splits = authorization.instruction, context.payment.request.splits
    opened = OperationOpened(
        provider=authorization.provider,
        instruction=Instruction(
            action=action,
            reference=operation_id,
            payment_id=original.payment_id,
            amount=amount,
            currency=original.currency,
            endpoint=original.endpoint,
            account=original.account,
            approval_ref=authorization.provider_ref,
            multiple_captures=is_one_of_several or None,
            final=is_final or None,
            remainder=(action == "void" and releases_remainder(operation_id)) or None,
            split=len(splits) if splits and action == "capture" else None,
            payment_split=len(requested_splits)
            if requested_splits and action == "capture"
            else None,
        ),
        at=context.now,
        approval=authorization.id,
        undoes=undoes,
        amount_was_given=amount_was_given,
        fee_share=fee_share,
        made_elsewhere=made_elsewhere,
        asked=asked,
    )
    operation = context.decision.open(operation_id, opened)
    if not merchants_refund:
        return context.add(AttemptAdded(attempt_id=operation_id), operation)

    payment, currency = context.payment, original.currency
    may_overdraw = made_elsewhere or bool(asked and asked.allow_negative)
    drawn = 0 if may_overdraw else _draw_from_available(context, own - fee_share)
    requested = RefundRequested(
        refund_id=operation_id, amount=amount, fee_share=fee_share, from_available=drawn or None
    )
    context.add(requested, operation)
    take_parts(context, operation_id, parts, may_refuse=not may_overdraw)
    entry = payment_rules.refund_requested(
        currency,
        amount=own,
        fee_share=fee_share,
        balance=payment.balance_account,
        from_available=drawn,
    )
    context.post(operation_id, entry)
    return operation


def _is_final(context: PaymentContext, amount: int, asked: OperationRequest | None) -> bool:
    takes_all = amount == context.state.capturable and context.state.open_capture is None
    return takes_all or not (asked and asked.keeps_hold)


def close_hold(context: PaymentContext, reason: str) -> None:
    """Accept no further capture of a hold that allows several."""
    hold = context.payment.hold
    if hold and not hold.closed:
        context.record(HoldClosed(reason=reason))


def withdraw_captures(context: PaymentContext, reason: str) -> None:
    for attempt in context.state.attempts:
        if (attempt.action, attempt.status) == ("capture", "queued"):
            withdraw(context, attempt, reason)


def dashboard_operation_id(on: Attempt, action: Action, provider_ref: str | None) -> str:
    """Our id for an operation that was made in its provider's dashboard."""
    return derive_id(action[:3], book_of(on.id), f"{on.provider}:{action}:{provider_ref}")


def fee_share_of(
    context: PaymentContext,
    change: int,
    *,
    capture_id: str | None = None,
    refund_id: str | None = None,
) -> int:
    """How much more of the fee is returned when the merchant's own refunds grow by `change`.

    The total returned depends only on the sum of the refunds. It is therefore the same in any
    order, and is the whole fee once everything is refunded. With several captures, the refund
    that changes it may name one of them.
    """
    payment = context.payment
    if payment.hold and not payment.requested.pricing.keep_fee_on_refund:
        named = named_refunds(context.state, OWN, without=refund_id)
        named[capture_id or ""] += max(0, change)
        returned = payment.hold.own.fee_returned(payment.own_refunds + change, named)
        return returned - payment.fee_returned
    captured, fee = payment.captured, payment.fee
    if context.state.retrying_capture:
        captured, fee = payment.reversed_capture, payment.reversed_fee
    captured -= payment.division.sent if payment.division else 0
    if captured <= 0 or payment.requested.pricing.keep_fee_on_refund:
        return 0
    refunds = min(payment.own_refunds + change, captured)
    return share(fee, refunds, captured) - payment.fee_returned


def _fee_kept(context: PaymentContext, failed: Attempt, own: int) -> int:
    """The fee share to take back for a failed refund. Rounding can make it differ from its own."""
    payment = context.payment
    if payment.captured or payment.hold or context.state.retrying_capture:
        return -fee_share_of(context, -own, refund_id=failed.id)
    # The capture has failed, so there is no fee to share out. The last refund takes what is left.
    is_last = payment.own_refunds == own
    return payment.fee_returned if is_last else min(failed.fee_share, payment.fee_returned)


def fraud_refund_id(payment: Payment) -> str:
    return derive_id("ref", payment.book, f"fraud:{payment.id}")


def can_afford_refund(context: PaymentContext, amount: int) -> bool:
    funds = funds_of(context.decision, context.book, context.payment.request.currency)
    own = amount - sum(refund_parts(context.payment, amount, None).values())
    return own - fee_share_of(context, own) <= funds.limit(_own_funds(context))


def _own_funds(context: PaymentContext) -> int:
    payment = context.payment
    if payment.hold:
        return context.held.amount + max(0, payment.pending)
    return context.held.amount if payment.settled else payment.pending


def _draw_from_available(context: PaymentContext, needed: int) -> int:
    """Apply the funds rule to a refund. Returns what an unsettled payment takes from available.

    A chargeback returns none of the fee, so it can leave less pending than the refund needs.
    """
    payment, currency = context.payment, context.payment.request.currency
    funds = funds_of(context.decision, context.book, currency)
    funds.require("refund", needed, currency, _own_funds(context))
    return 0 if payment.settled else max(0, needed - max(0, payment.pending))


def send_queued(context: PaymentContext, operation: Attempt) -> None:
    terms = context.may_send(operation.provider, context.priority)
    if terms:
        moved = terms.endpoint != operation.instruction.endpoint
        sent = AttemptSent(send=context.new_send(terms), endpoint=terms.endpoint if moved else None)
        context.dispatch("send", context.record_attempt(operation, sent))


def requeue(context: PaymentContext, operation: Attempt, response: ProviderResponse) -> None:
    """Queue an operation again, after a send that provably did not run."""
    retries = operation.retries + (not context.is_down(operation.provider))
    until = context.now + context.policy.retry_wait(operation.id, operation.sends - 1)
    requeued = OperationRequeued(code=response.code, until=until, retries=retries)
    operation = context.record_attempt(operation, requeued)
    if retries > context.policy.max_retries:
        context.record_attempt(operation, AttemptParked())


def withdraw(context: PaymentContext, operation: Attempt, reason: str) -> None:
    """Give up a queued operation, which has provably not run."""
    response = ProviderResponse(outcome="not_processed", code=reason)
    context.record_attempt(operation, AttemptNotSent(source="timer", answer=response))
    if operation.action == "refund" and not operation.undoes:
        release_refund(context, operation, after_success=False)


def end_collection(context: PaymentContext, refund: Attempt) -> None:
    """A seller cannot pay its part, so the refund fails, unless the provider has already paid."""
    if refund.status == "queued":
        withdraw(context, refund, "insufficient_funds")
        return
    parts = division_of(context.payment).refunds[refund.id]
    owed = {seller: parts.amounts[seller] for seller in sorted(parts.refused)}
    take_parts(context, refund.id, owed, may_refuse=False)


def release_refund(context: PaymentContext, refund: Attempt, *, after_success: bool) -> None:
    """Give the merchant back what a failed refund took, and make the amount refundable again."""
    currency, amount, fee_share = refund.instruction.currency, refund.amount, refund.fee_share
    payment = context.payment
    own = amount - sum(division_of(payment).counted_for(refund.id).values())
    fee_kept = _fee_kept(context, refund, own)
    repaid = 0 if payment.settled else max(0, min(payment.drawn_from_available, own - fee_kept))
    entry = payment_rules.refund_released(
        currency,
        amount=own,
        fee_share=fee_share,
        fee_kept=fee_kept,
        balance=payment.balance_account,
        to_available=repaid,
    )
    context.record(
        RefundFailed(
            refund_id=refund.id,
            amount=amount,
            fee_share=fee_kept,
            after_success=after_success,
            to_available=repaid or None,
        )
    )
    return_parts(context, refund.id)
    context.post(refund.source, entry)
    if context.payment.screening and refund.id == fraud_refund_id(context.payment):
        context.open_case(
            "fraud_not_refunded", refund, "It was found to be fraud; its refund failed."
        )
