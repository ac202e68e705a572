"""What the documents of a payment with several captures have in addition."""

from typing import Any

from domain.core.values import rfc3339
from domain.payments.attempt import Attempt
from domain.payments.hold import Hold
from domain.payments.state import PaymentState


def hold_fields(state: PaymentState, hold: Hold) -> dict[str, Any]:
    capturable, until = state.capturable, state.payment.authorized_until
    return {
        "amount": hold.amount,
        "multiple_captures": True,
        "amount_capturable": capturable,
        "capture_before": rfc3339(until) if capturable and until else None,
    }


def capture_fields(capture: Attempt, hold: Hold) -> dict[str, Any]:
    fields: dict[str, Any] = {"final": bool(capture.instruction.final)}
    booked = hold.latest(capture.id)
    if booked and booked.is_surplus:
        return fields | {"status": "failed", "failure_code": "refunded_as_surplus"}
    if booked and booked.stands:
        fields["fee"] = booked.fee
    if booked and booked.splits:
        fields["splits"] = [
            {"merchant_id": s.merchant_id, "amount": s.amount, "fee": s.fee, "failure_code": None}
            for s in booked.splits
        ]
    return fields
