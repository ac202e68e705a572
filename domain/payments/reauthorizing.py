"""Charging at a backup provider when an outage would delay a capture past its expiry."""

from domain.core.events import Change
from domain.core.ids import derive_id
from domain.core.values import MINUTE, Instant
from domain.erasure.redactions import RedactionRequested
from domain.payments.attempt import Attempt
from domain.payments.authorizing import open_payment
from domain.payments.cards import network_retry_block
from domain.payments.context import PaymentContext
from domain.payments.ending import stop
from domain.payments.payment import Payment, ReauthorizationRuledOut
from domain.payments.request import PaymentRequest
from domain.payments.shares import splits_for
from domain.routing.ranking import exclusions

_RECONSIDER_AFTER = 5 * MINUTE


class ReauthorizationPutOff(Change[Payment]):
    topic = "payment.reauthorization_put_off.v1"

    until: Instant

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(reauthorize_at=self.until)


def replace_authorization(context: PaymentContext, capture: Attempt) -> PaymentContext | None:
    """Replace the authorization with a linked payment. The queued capture has not run."""
    payment = context.payment
    request = _replacement(context, capture)
    excluded = exclusions(request, context.merchant, context.platform, context.policy)
    backups = [provider for provider in request.tokens if provider not in excluded]
    if not backups or network_retry_block(context.decision, context.book, request):
        context.record(ReauthorizationRuledOut())
        return None
    # Keep the current authorization if possible, since a new one could be declined.
    stuck = capture.parked or context.is_down(capture.provider)
    # The linked payment has no fraud check, so a bad score that came later could not undo it.
    awaits_fraud_check = payment.screening is not None and payment.screening.stage != "cleared"
    if awaits_fraud_check or not stuck or all(map(context.is_down, backups)):
        context.record(ReauthorizationPutOff(until=context.now + _RECONSIDER_AFTER))
        return None
    linked_id = derive_id("pay", context.book, f"replaces:{payment.id}")
    stop(context, "canceled", "reauthorized", replaced_by=linked_id)
    pricing, reserve = payment.requested.pricing, payment.requested.reserve
    linked = open_payment(
        context.decision, linked_id, request, pricing, reserve=reserve, replaces=payment.id
    )
    if payment.id in payment.redactions:
        redacted = RedactionRequested(subject=linked_id, at=context.now)
        linked = context.decision.record(linked_id, redacted)
    return PaymentContext(context.decision, linked, context.priority)


def _replacement(context: PaymentContext, capture: Attempt) -> PaymentRequest:
    """The shopper has gone, so only a card that is saved at the backup can be charged there."""
    original = context.payment.request
    saved = original.saved_at - {capture.provider}
    approval = context.state.attempt(capture.approval or "").answer
    return PaymentRequest(
        **{
            **dict(original),
            "amount": capture.amount,
            "tokens": {name: token for name, token in original.tokens.items() if name in saved},
            "capture": "automatic",
            "initiator": "unscheduled",
            "save_for": None,
            "encrypted_for": None,
            "details_id": None,
            "splits": splits_for(context.state, capture, capture.amount) or None,
            "instant_goods": False,
            "network_transaction_id": original.network_transaction_id
            or (approval.network_transaction_id if approval else None),
        }
    )
