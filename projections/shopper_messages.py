"""The messages that a shopper may be shown while a payment has no result.

None says that the card has not been charged, since it may have been. None distinguishes a fraud
check from other delays, since that would show a fraudster what triggers one.
"""

from domain.payments.payment import Payment
from domain.payments.state import PaymentStatus

PROCESSING = "Your payment is being processed. Please do not pay again."
DELAYED = (
    "Your payment is taking longer than usual. We will keep trying, so please do not pay again."
)
AT_THE_BANK = "Your payment is with your bank, which can take some days. Please do not pay again."
STALLED = "Your payment is delayed and is being looked into. Please do not pay again."
ENDING = "This payment will not go ahead. Any amount that was held or taken will be returned."


def shopper_message(payment: Payment, status: PaymentStatus, reason: str | None) -> str | None:
    if status not in ("pending", "needs_attention"):
        return None
    if payment.ending:
        # Another payment has taken its place, and will be charged.
        return PROCESSING if payment.replaced_by else ENDING
    if status == "needs_attention":
        return STALLED
    if reason == "awaiting_bank":
        return AT_THE_BANK
    return DELAYED if reason == "provider_unavailable" else PROCESSING
