"""Canceling or failing a payment, and voiding or refunding the approvals that it does not want."""

from domain.ledger import payment_rules
from domain.operations.cases import Case, case_id, close_case
from domain.payments.attempt import AT_PROVIDER, OPEN, Attempt, AttemptAbandoned, AttemptUnparked
from domain.payments.context import PaymentContext
from domain.payments.operations import close_hold, open_operation, withdraw, withdraw_captures
from domain.payments.payment import (
    Ending,
    PaymentCanceled,
    PaymentFailed,
    PaymentStopping,
    RefundFeeReversed,
)
from domain.payments.providers import ProviderResponse
from domain.payments.retry_events import RetryGivenUp


def stop(
    context: PaymentContext, ending: Ending, reason: str, *, replaced_by: str | None = None
) -> None:
    """Begin to end the payment. `undo_unwanted` finishes once no attempt is active or unknown."""
    if context.payment.ending:
        return
    if context.payment.hold and (context.payment.captured or context.state.retrying_capture):
        # What was captured stays, and only the rest of the hold ends.
        close_hold(context, reason)
        withdraw_captures(context, reason)
        return
    for attempt in context.state.attempts:
        if attempt.status == "queued" and not attempt.undoes:
            withdraw(context, attempt, reason)
    if capture := context.state.retrying_capture:
        context.record_attempt(capture, RetryGivenUp())
    _reverse_refund_fees(context)
    if any(a.status in OPEN or a.status == "approved" for a in context.state.authorizations):
        context.record(PaymentStopping(ending=ending, reason=reason, replaced_by=replaced_by))
    else:
        _end(context, ending, reason)


def _reverse_refund_fees(context: PaymentContext) -> None:
    """A failed capture returns the whole fee, so the refunds' shares must not be returned too."""
    payment = context.payment
    if (amount := payment.fee_returned) and not payment.captured:
        entry = payment_rules.refund_fee_reversed(
            payment.request.currency, amount=amount, balance=payment.balance_account
        )
        context.record(RefundFeeReversed(amount=amount))
        context.post(payment.id, entry)


def fail_capture(context: PaymentContext, capture: Attempt) -> None:
    """End a payment whose capture was reversed.

    Its order stays taken until the hold is voided, in case the provider still captures it. Where
    the provider has ruled that out, the payment ends at once and the void follows.
    """
    stop(context, "failed", "capture_failed")
    payment = context.payment
    if capture.answer and capture.answer.final and not payment.ended:
        _end(context, payment.ending or "failed", payment.reason or "capture_failed")


def undo_unwanted(context: PaymentContext) -> None:
    """Void or refund every unwanted approval, and end a stopping payment once that is done."""
    unfinished = False
    for attempt in context.state.attempts:
        if attempt.action != "authorize":
            unfinished |= attempt.action == "capture" and attempt.status in AT_PROVIDER
        elif attempt.status in AT_PROVIDER:
            unfinished = True
        elif attempt.status == "requires_action" and context.payment.ending:
            unfinished |= _cancel_challenge(context, attempt)
        elif attempt.status == "approved" and (
            context.payment.ending
            or context.is_surplus(attempt)
            # One of several captures can be a surplus while the others stand.
            or (context.payment.hold and attempt.captured)
        ):
            unfinished |= _undo(context, attempt)
    payment = context.payment
    if payment.ending and payment.reason and not payment.ended and not unfinished:
        _end(context, payment.ending, payment.reason)


def _end(context: PaymentContext, ending: Ending, reason: str) -> None:
    ended = PaymentCanceled if ending == "canceled" else PaymentFailed
    context.record(ended(reason=reason))


def _undo_operations(context: PaymentContext, authorization: Attempt) -> list[Attempt]:
    return [a for a in context.state.attempts if a.undoes and a.approval == authorization.id]


def _undo(context: PaymentContext, authorization: Attempt) -> bool:
    """Void or refund an approval, and return whether any of it is still active."""
    undos = _undo_operations(context, authorization)
    if any(undo.is_unfinished for undo in undos):
        return True
    if context.payment.request.only_saves_card:
        # Nothing is held on the card, and neither provider can cancel its verification.
        return False
    hold = context.payment.hold
    is_captured = authorization.captured or (hold and hold.of(authorization.id))
    owed = _unreturned(context, authorization, undos) if is_captured else 0
    if is_captured and owed <= 0:
        if authorization.parked:
            context.record_attempt(authorization, AttemptUnparked())
        close_undo_cases(context, authorization, "The charge was returned.")
        return False
    if authorization.left_standing:
        # It is still on the shopper's card, so the payment stays open as long as its case.
        case = context.decision.find(case_id(context.book, "undo_failed", authorization.id), Case)
        return case is not None and case.is_open
    if authorization.parked:
        return True
    if owed:
        open_operation(context, authorization, "refund", owed, undoes=True)
    else:
        open_operation(context, authorization, "void", authorization.amount, undoes=True)
    return True


def close_undo_cases(context: PaymentContext, authorization: Attempt, why: str) -> None:
    streams = [
        case_id(context.book, k, authorization.id) for k in ("duplicate_charge", "undo_failed")
    ]
    context.decision.need(streams)
    for stream in streams:
        close_case(context.decision, stream, "resolved", why)


def _unreturned(context: PaymentContext, authorization: Attempt, undos: list[Attempt]) -> int:
    payment, captured = context.payment, authorization.captured
    if payment.hold:
        captures = payment.hold.of(authorization.id)
        captured = sum(each.amount for each in captures if each.is_surplus and not each.has_failed)
    elif not context.is_surplus(authorization):
        return 0
    refunded = sum(a.amount for a in undos if a.action == "refund" and a.status == "approved")
    if authorization.id == context.payment.approval:
        # The merchant may have refunded a part before the capture failed and was retried.
        refunded += max(0, payment.refunds - payment.captured)
    charged_back = sum(
        movement.amount
        for dispute in context.payment.disputes
        if dispute.latest.approval == authorization.id
        for movement in dispute.movements
        if movement.surplus or not payment.captured
    )
    return captured - refunded - max(0, charged_back)


def _cancel_challenge(context: PaymentContext, authorization: Attempt) -> bool:
    """Void a pending challenge so it cannot be completed later. Return whether that is ongoing."""
    undos = _undo_operations(context, authorization)
    if any(undo.status in OPEN for undo in undos):
        return True
    if authorization.provider_ref and not undos:
        open_operation(context, authorization, "void", authorization.amount, undoes=True)
        return True
    # It cannot be voided. Should the shopper complete it after all, the approval is surplus.
    abandoned = AttemptAbandoned(
        source="timer",
        answer=ProviderResponse(outcome="absent", code="challenge_abandoned"),
        due_at=authorization.due_at and context.now,
    )
    context.record_attempt(authorization, abandoned)
    return False
