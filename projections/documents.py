"""The JSON that a merchant sees for a payment and its parts, after both writes and reads."""

from typing import Any

from domain.core.sealed import Sealed
from domain.core.values import rfc3339
from domain.payments.attempt import AT_PROVIDER, Attempt
from domain.payments.hold import Hold
from domain.payments.payment import Dispute, Payment
from domain.payments.request import PLAIN_OPERATION, MethodChoice
from domain.payments.state import PaymentState, PaymentStatus, operation_status
from domain.transfers.division import Division
from projections.captures import capture_fields, hold_fields
from projections.shopper_messages import shopper_message


def payment_document(state: PaymentState) -> dict[str, Any]:
    """The `next_action` in the result is still encrypted, and free text is still sealed."""
    payment, status = state.payment, state.status
    request, reason = payment.request, _reason(state, status)
    challenge = state.open_authorization if status == "requires_action" else None
    reference, order_id, metadata = text_of(payment)
    attempts, captures, refunds = [], [], []
    for attempt in state.attempts:
        action = attempt.action
        if action == "authorize":
            attempts.append(_attempt_document(attempt))
        elif action == "capture":
            captures.append(operation_document(attempt, hold=payment.hold))
        elif action == "refund" and not attempt.undoes:
            refunds.append(operation_document(attempt, payment.division))
    document = {
        "id": payment.id,
        "status": status,
        "reason": reason,
        "shopper_message": shopper_message(payment, status, reason),
        "amount": request.amount,
        "currency": request.currency,
        "amount_captured": payment.captured,
        "amount_refunded": payment.refunded,
        "amount_refundable": payment.refundable,
        "amount_disputed": payment.disputed,
        "fee": payment.fee,
        "capture": request.capture,
        "initiator": request.initiator,
        "reference": reference,
        "order_id": order_id,
        "metadata": metadata or {},
        "created_at": rfc3339(payment.requested.at),
        "capture_before": rfc3339(payment.authorized_until)
        if status == "authorized" and payment.authorized_until
        else None,
        "next_action": challenge.answer.next_action if challenge and challenge.answer else None,
        "card": _card_document(state),
        "replaces": payment.requested.replaces,
        "replaced_by": payment.replaced_by,
        "attempts": attempts,
        "captures": captures,
        "refunds": refunds,
    }
    if payment.hold:
        document |= hold_fields(state, payment.hold)
    if redaction := payment.redactions.get(payment.id):
        document["redaction"] = "completed" if redaction.completed else "pending"
    if request.method:
        document["payment_method"] = _method_document(state, request.method)
    # A small capture can leave every seller with nothing.
    is_split = payment.division or (request.splits and not payment.captured)
    if is_split:
        document |= _splits_document(payment)
    if redaction and not redaction.completed:
        # Its keys still exist, so its text could be opened.
        document = _without_sealed(document)
    return document


def _without_sealed(part: Any) -> Any:
    if isinstance(part, dict):
        return None if "ciphertext" in part else {x: _without_sealed(y) for x, y in part.items()}
    return list(map(_without_sealed, part)) if isinstance(part, list) else part


def text_of(payment: Payment) -> tuple[Any, Any, Any]:
    """Its reference, order id and metadata. Earlier releases stored them in the clear."""
    request = payment.request
    if payment.id in payment.redactions:
        return None, None, None
    if (sealed := request.sealed) is None:
        return request.reference, request.order_id, request.metadata
    return _dumped(sealed.reference), _dumped(sealed.order_id), _dumped(sealed.metadata)


def _dumped(sealed: Sealed | None) -> dict[str, Any] | None:
    return None if sealed is None else dict(vars(sealed))


def _method_document(state: PaymentState, method: MethodChoice) -> dict[str, Any]:
    payment = state.payment
    document: dict[str, Any] = {"type": method.type, "country": method.country}
    if payment.request.rules.flow != "debit":
        return document
    sent = state.authorizations
    debit = state.attempt(payment.approval) if payment.approval else sent[-1] if sent else None
    answer, mandate = debit.answer if debit else None, method.mandate
    terms: dict[str, Any] = {"reference": answer.mandate if answer else None}
    if mandate:
        texts = mandate.model_dump()
        document |= {name: texts[name] for name in ("last4", "account_holder")}
        terms |= {name: texts[name] for name in ("ip_address", "user_agent")}
        terms["accepted_at"] = rfc3339(mandate.accepted_at or payment.requested.at)
    release_at = None
    if debit and payment.captured and not payment.settled:
        release_at = rfc3339((debit.approved_at or 0) + (payment.requested.release_after or 0))
    saved_token = answer.saved_token if answer else None
    return document | {"mandate": terms, "saved_token": saved_token, "release_at": release_at}


def _splits_document(payment: Payment) -> dict[str, Any]:
    """Until the capture, these are the splits that were asked for."""
    division, currency = payment.division or Division(0, {}), payment.request.currency
    splits = [part.split for part in division.parts.values()] or payment.request.splits or ()
    left = division.left(payment.refunds)
    rows = [
        {
            "merchant_id": (seller := split.merchant_id),
            "amount": split.amount,
            "fee": split.fee_in(currency),
            "reference": split.reference and split.reference.model_dump(),
            "amount_refunded": division.parts[seller].refunded if division.parts else 0,
            "amount_disputed": division.charged_back(seller),
            "amount_refundable": min(left.get(seller, 0), payment.refundable),
        }
        for split in splits
    ]
    beyond = division.beyond_shares(payment.disputed)
    return {"splits": rows, "amount_disputed_beyond_shares": beyond}


def later_status(payment: Payment) -> str | None:
    """What became of a payment that the API calls `captured`, unless it was simply paid in full."""
    if not payment.captured:
        return None
    disputes = {dispute.latest.status for dispute in payment.disputes}
    if disputes & {"open", "under_review"}:
        return "disputed"
    if "lost" in disputes:
        if payment.request.rules.flow == "debit":
            return "returned"
        is_all = payment.disputed + payment.refunded >= payment.captured
        return "charged_back" if is_all else "partly_charged_back"
    if payment.refunded >= payment.captured:
        return "refunded"
    if "inquiry" in disputes:
        return "inquiry"
    if payment.refunded:
        return "partly_refunded"
    return "partly_captured" if payment.captured < payment.request.amount else None


def _reason(state: PaymentState, status: PaymentStatus) -> str | None:
    payment = state.payment
    if status == "needs_attention":
        return "undo_failed" if payment.ending else "retries_exhausted"
    screening = payment.screening
    if (
        screening
        and screening.held
        and screening.held_until
        and not (payment.ending or payment.captured)
    ):
        return "held_for_fraud_check" if payment.wants_score else "held_for_review"
    if status != "pending":
        return payment.reason
    if payment.ending:
        return "stopping"
    if state.retrying_capture:
        return "capture_retrying"
    if payment.request.method and any(attempt.awaits_bank for attempt in state.attempts):
        return "awaiting_bank"
    if any(attempt.status in AT_PROVIDER for attempt in state.attempts):
        return "awaiting_provider"
    return "provider_unavailable"


def _card_document(state: PaymentState) -> dict[str, Any] | None:
    approval = state.attempt(state.payment.approval) if state.payment.approval else None
    if approval is None or approval.answer is None or state.payment.request.rules.flow != "card":
        return None
    if state.payment.is_saved and state.status != "saved":
        # The fraud check holds it or has rejected it, so its token must not be used.
        return None
    return {
        "provider": approval.provider,
        "brand": approval.answer.card_brand,
        "country": approval.answer.card_country,
        "saved_token": approval.answer.saved_token,
        "network_transaction_id": approval.answer.network_transaction_id,
    }


def _attempt_document(attempt: Attempt) -> dict[str, Any]:
    return {
        "id": attempt.id,
        "provider": attempt.provider,
        "status": attempt.status,
        "decline_code": attempt.code if attempt.status == "declined" else None,
        "provider_reference": attempt.provider_ref,
    }


def operation_document(
    operation: Attempt, division: Division | None = None, hold: Hold | None = None
) -> dict[str, Any]:
    status, asked = operation_status(operation), operation.asked or PLAIN_OPERATION
    document: dict[str, Any] = {
        "id": operation.id,
        "payment_id": operation.payment_id,
        "amount": operation.amount,
        "currency": operation.instruction.currency,
        "status": status,
        "failure_code": operation.code if status == "failed" else None,
        "created_at": rfc3339(operation.created_at),
    }
    texts = {"reason": asked.reason, "reference": asked.reference}
    document |= {name: sealed.model_dump() for name, sealed in texts.items() if sealed}
    parts = division.refunds.get(operation.id) if division else None
    if parts and not parts.is_counted and status != "failed":
        # It was divided again after a loss, and its sellers turned out to pay none of it.
        parts = None
    amounts = parts.amounts if parts else {s.merchant_id: s.amount for s in asked.splits or ()}
    if amounts:
        codes = dict.fromkeys(parts.refused if parts else (), "insufficient_funds")
        document["splits"] = [
            {"merchant_id": seller, "amount": amount, "failure_code": codes.get(seller)}
            for seller, amount in amounts.items()
        ]
    if asked.capture_id:
        document["capture_id"] = asked.capture_id
    if hold and operation.action == "capture":
        document |= capture_fields(operation, hold)
    return document


def dispute_document(payment: Payment, dispute: Dispute) -> dict[str, Any]:
    news = dispute.latest
    return {
        "id": dispute.id,
        "payment_id": payment.id,
        "status": news.status,
        "amount": news.amount,
        "currency": news.currency,
        "amount_withdrawn": sum(movement.amount for movement in dispute.movements),
        "reason": news.reason,
        "needs_response": dispute.needs_response,
        "respond_by": rfc3339(dispute.deadline) if dispute.deadline else None,
        "response": _response_document(payment, dispute) if dispute.responses else None,
        "provider_reference": news.provider_ref,
    }


def _response_document(payment: Payment, dispute: Dispute) -> dict[str, Any]:
    response = dispute.responses[-1]
    redactions = filter(None, map(payment.redactions.get, (payment.id, dispute.id)))
    is_redacted = any(each.at >= response.at for each in redactions)
    return {
        "kind": response.kind,
        "status": response.status,
        "code": response.code,
        "evidence_id": None if is_redacted else response.evidence_id,
        "created_at": rfc3339(response.at),
    }
