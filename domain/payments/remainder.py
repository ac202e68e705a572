"""Releasing what captures have left of a hold.

Stripe does that with a payment's final capture. An Adyen account that takes several captures never
does, even after a single one, so there the remainder is cancelled by a request of its own.
"""

from domain.operations.cases import Case, case_id, close_case
from domain.payments.attempt import NEVER_RAN, Attempt
from domain.payments.capture_events import HoldEnded, hold_of
from domain.payments.context import PaymentContext
from domain.payments.ending import stop
from domain.payments.hold import FINAL_CAPTURE, Hold
from domain.payments.operations import close_hold, open_operation, withdraw, withdraw_captures
from domain.payments.providers import remainder_reference
from domain.payments.suspense import REFUNDED_WITHOUT_CAPTURE


def end_hold(context: PaymentContext, authorization: Attempt, reason: str) -> None:
    """The provider holds nothing more of this approval, so no waiting capture can succeed."""
    if authorization.id not in hold_of(context.payment).ended:
        context.record(HoldEnded(approval=authorization.id))
    if authorization.id == context.payment.approval and not context.payment.ending:
        close_hold(context, reason)
        withdraw_captures(context, reason)


def review_remainder(context: PaymentContext) -> None:
    payment = context.payment
    if payment.hold and payment.approval:
        review_unfunded_refunds(context)
        if not payment.ending:
            _review_hold(context)
    for authorization in context.state.authorizations:
        if authorization.status == "approved" and (amount := _unwanted(context, authorization)):
            _release(context, authorization, amount)


def _review_hold(context: PaymentContext) -> None:
    payment, hold = context.payment, hold_of(context.payment)
    # The hold of a payment that came back after a loss may be larger than we know.
    if payment.request.tokens and hold.used(payment.approval) >= hold.amount:
        close_hold(context, FINAL_CAPTURE)
    state, reason = context.state, hold_of(context.payment).closed
    if reason and not (payment.captured or state.open_capture or state.retrying_capture):
        if payment.captured_by and reason != "requested_by_merchant":
            stop(context, "failed", "capture_failed")
        else:
            stop(context, "canceled", reason)


def review_unfunded_refunds(context: PaymentContext) -> None:
    """A failed capture may leave too little for the refunds. Those not yet sent then fail too."""
    if not any(each.has_failed for each in hold_of(context.payment).captures):
        return
    refunds = context.state.active_refunds
    for refund in reversed(refunds) if not context.state.retrying_captures else ():
        if refund.status == "queued" and context.payment.is_overrefunded:
            withdraw(context, refund, "capture_failed")
    payment = context.payment
    if not payment.captured_by:
        return
    first = context.state.attempt(payment.captured_by)
    stream = case_id(context.book, REFUNDED_WITHOUT_CAPTURE, first.id)
    if not payment.is_overrefunded:
        close_case(context.decision, stream, "resolved", "The captures cover the refunds again.")
    elif any(each.status != "queued" for each in refunds):
        summary = "A capture failed after a refund of it had been sent."
        if payment.division:
            summary += (
                " A resolution pays its own merchant. Pass on the sellers' parts by transfer."
            )
        case = context.decision.find(stream, Case)
        was_covered = bool(case and case.closed and case.closed.resolution == "resolved")
        context.open_case(REFUNDED_WITHOUT_CAPTURE, first, summary, reopen=was_covered)


def _unwanted(context: PaymentContext, authorization: Attempt) -> int:
    """What the provider may still hold of a partly captured approval, for no capture to come."""
    payment = context.payment
    if payment.hold:
        return _unwanted_of_several(context, authorization, payment.hold)
    is_adopted = authorization.id == payment.approval
    captured = authorization.captured or (payment.captured if is_adopted else 0)
    terms = context.policy.providers.get(authorization.provider)
    if not (captured and terms and terms.multiple_captures) or terms.has_final_capture:
        return 0
    has_expired = payment.authorized_until is None or context.now >= payment.authorized_until
    return 0 if has_expired else authorization.amount - captured


def _unwanted_of_several(context: PaymentContext, authorization: Attempt, hold: Hold) -> int:
    payment, state, captures = context.payment, context.state, hold.of(authorization.id)
    if not captures or authorization.id in hold.ended:
        return 0
    amount = authorization.amount
    if authorization.id == payment.approval:
        # Adyen does not say whether a cancel stops its retry of a failed capture.
        is_waiting = state.open_capture or state.retrying_captures
        if is_waiting or not (hold.closed or payment.ending):
            return 0
        amount = hold.amount
    return max(0, amount - sum(each.amount for each in captures if not each.has_failed))


def _release(context: PaymentContext, authorization: Attempt, amount: int) -> None:
    """A refusal is final. It means that nothing is left, and any hold expires by itself."""
    earlier = [each for each in context.state.voids_of(authorization) if each.releases_remainder]
    for each in earlier:
        if each.is_unfinished or (each.amount >= amount and each.code != NEVER_RAN):
            return
    reference = remainder_reference(authorization.id, len(earlier) + 1)
    open_operation(context, authorization, "void", amount, operation_id=reference, undoes=True)
