"""A refund that names one of its payment's captures, and is paid by those who had that capture."""

from collections import Counter
from collections.abc import Sequence

from domain.core.money import apportion, format_money
from domain.core.refusals import conflict, invalid
from domain.payments.share_events import division_of
from domain.payments.state import PaymentState
from domain.transfers.division import OWN
from domain.transfers.splits import Split


def named_refunds(state: PaymentState, who: str, without: str | None = None) -> Counter[str]:
    """By capture: what this seller, or `OWN`, pays of the active refunds that name it."""
    division, totals = division_of(state.payment), Counter[str]()
    for refund in state.active_refunds:
        if refund.capture_id and refund.id != without:
            parts = division.counted_for(refund.id)
            own = refund.amount - sum(parts.values())
            totals[refund.capture_id] += own if who == OWN else parts.get(who, 0)
    return totals


def left_of_capture(state: PaymentState, capture_id: str) -> dict[str, int]:
    """What each seller, and `OWN`, can still refund of this capture."""
    payment = state.payment
    if payment.hold is None:
        detail = "Only a payment with multiple_captures is refunded by capture. Leave it out."
        raise invalid("unknown_capture", detail, "capture_id")
    if capture_id not in payment.attempts or state.attempt(capture_id).action != "capture":
        raise invalid("unknown_capture", "The payment has no such capture.", "capture_id")
    capture = payment.hold.latest(capture_id)
    if capture is None or not capture.stands:
        raise conflict("payment_not_refundable", "That capture is pending, or has failed.")
    left = division_of(payment).left(payment.refunds)
    return {
        who: max(0, min(amount - named_refunds(state, who)[capture_id], left[who]))
        for who, amount in capture.shares.items()
    }


def parts_of_capture(
    state: PaymentState, capture_id: str, amount: int, splits: Sequence[Split] | None
) -> dict[str, int]:
    """What each seller pays of such a refund: as its splits say, or else pro rata."""
    left, book = left_of_capture(state, capture_id), state.payment.book
    if not splits:
        return {who: part for who, part in apportion(amount, left).items() if part and who != OWN}
    named = {each.merchant_id: each.amount for each in splits if each.merchant_id != book}
    for who, part in {**named, OWN: amount - sum(named.values())}.items():
        if part > (most := left.get(who, 0)):
            size = format_money(most, state.payment.request.currency)
            whose = book if who == OWN else who
            detail = f"At most {size} of that capture is left to refund from {whose}."
            raise invalid("amount_too_large", detail, "splits")
    return named
