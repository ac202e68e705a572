"""The events of a capture or refund that failed, and that its provider may try again by itself."""

from domain.core.events import Change
from domain.core.values import Instant
from domain.payments.attempt import Attempt, ResponseRecorded
from domain.payments.payment import Payment
from domain.payments.providers import ProviderResponse


class AttemptRetried(ResponseRecorded):
    """The provider's own retry of a reversed attempt has succeeded."""

    topic = "attempt.retried.v1"
    status = "approved"

    at: Instant
    fee_share: int | None = None
    """Set for a refund whose money had been released, and is set aside afresh."""

    def apply(self, attempt: Attempt) -> Attempt:
        changed = super().apply(attempt)
        return changed._replace(
            earlier=(*attempt.earlier, attempt._replace(retry_until=None)),
            approved_at=self.at,
            reversed_at=None,
            retry_until=None,
            left_standing=False,
            fee_share=attempt.fee_share if self.fee_share is None else self.fee_share,
        )


class RetryGivenUp(Change[Attempt]):
    """We no longer wait for the provider to retry it."""

    topic = "attempt.retry_given_up.v1"

    answer: ProviderResponse | None = None
    """Set if the provider itself has ruled out a retry."""

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(retry_until=None, answer=self.answer or attempt.answer)


class RefundRetrying(Change[Payment]):
    """A refund came back. Its money stays reserved, since the provider may send it again."""

    topic = "payment.refund_retrying.v1"

    refund_id: str
    amount: int

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            returned_refunds=(*payment.returned_refunds, self.refund_id),
            retrying_refunds=(*payment.retrying_refunds, self.refund_id),
            refunding=payment.refunding + self.amount,
            refunded=payment.refunded - self.amount,
        )


class RefundRetried(Change[Payment]):
    """A refund's retry succeeded. It has its own topic, so that totals count the refund once."""

    topic = "payment.refund_retried.v1"

    refund_id: str
    amount: int

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            retrying_refunds=tuple(r for r in payment.retrying_refunds if r != self.refund_id),
            refunding=payment.refunding - self.amount,
            refunded=payment.refunded + self.amount,
        )


class RefundReopened(Change[Payment]):
    """The provider retried a refund that had been given up, so its money is taken again."""

    topic = "payment.refund_reopened.v1"

    refund_id: str
    amount: int
    fee_share: int

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            refunding=payment.refunding + self.amount,
            fee_returned=payment.fee_returned + self.fee_share,
        )


class RefundsCovered(Change[Payment]):
    """A late retry of its capture pays for refunds that had no capture. Negative if that fails."""

    topic = "payment.refunds_covered.v1"

    amount: int

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(refunds_covered=payment.refunds_covered + self.amount)
