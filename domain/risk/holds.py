"""What a fraud check does to a payment: decline it, hold or release its capture, or undo it."""

from domain.core.values import Instant
from domain.payments.attempt import Attempt
from domain.payments.context import PaymentContext
from domain.payments.ending import stop
from domain.payments.operations import can_afford_refund, fraud_refund_id, open_operation
from domain.risk.assessing import Evidence, assess
from domain.risk.events import (
    CaptureHeld,
    HoldTimedOut,
    RejectionEnforced,
    RiskDecided,
    screening_of,
)

FRAUD_SUSPECTED = "fraud_suspected"


def decide_risk(context: PaymentContext, evidence: Evidence) -> None:
    policy, request = context.policy.risk, context.payment.request
    band = policy.band(context.merchant.mcc, request.amount, request.currency)
    # Nobody authenticates the holder of an account that is debited.
    can_step_up = (
        request.rules.flow != "debit" and request.shopper_present and request.has_return_url
    )
    assessment = assess(policy, band, evidence, can_step_up=can_step_up)
    decided = RiskDecided(
        action=assessment.action,
        source=assessment.source,
        band=band.name,
        if_unscored="cancel" if assessment.suspect else band.if_unscored,
        check_id=evidence.check_id,
        score_ppm=assessment.score_ppm,
        rule=assessment.rule,
        miss=evidence.miss,
    )
    context.record(decided)
    if assessment.action == "decline":
        stop(context, "failed", FRAUD_SUSPECTED)


def hold_capture(context: PaymentContext, expires_at: Instant) -> None:
    policy = context.policy.risk
    # Even a short authorization leaves half of its time for the score and half for the capture.
    margin = min(policy.end_hold_before_expiry, (expires_at - context.now) // 2)
    context.record(CaptureHeld(until=min(context.now + policy.hold_for, expires_at - margin)))


def resume_capture(context: PaymentContext) -> None:
    """Capture after a fraud hold. A manual capture is already queued, and simply becomes due."""
    payment = context.payment
    if payment.request.capture == "automatic" and not (payment.captured_by or payment.ending):
        authorization = _approval(context)
        open_operation(context, authorization, "capture", authorization.amount)


def time_out_hold(context: PaymentContext) -> None:
    screening = screening_of(context.payment)
    in_review = screening.stage == "in_review"
    outcome = context.policy.risk.if_unreviewed if in_review else screening.if_unscored
    context.record(HoldTimedOut(outcome=outcome))
    if outcome == "capture":
        resume_capture(context)
    else:
        stop(context, "canceled", "fraud_check_timed_out")


def enforce_rejection(context: PaymentContext) -> None:
    context.record(RejectionEnforced())
    payment = context.payment
    if payment.hold or not payment.captured:
        # With several captures this releases the rest, and what was captured is refunded below.
        stop(context, "canceled", FRAUD_SUSPECTED)
    if not payment.captured:
        return
    if payment.refunds_are_barred:
        summary = "It was found to be fraud, and a chargeback of a part bars refunding the rest."
        context.open_case("fraud_not_refunded", _approval(context), summary)
    elif not payment.refundable:
        return
    elif can_afford_refund(context, payment.refundable):
        refund_id = fraud_refund_id(payment)
        open_operation(
            context, _approval(context), "refund", payment.refundable, operation_id=refund_id
        )
    else:
        summary = "It was found to be fraud, and the merchant's funds do not cover its refund."
        context.open_case("fraud_not_refunded", _approval(context), summary)


def _approval(context: PaymentContext) -> Attempt:
    return context.state.attempt(context.payment.approval or "")
