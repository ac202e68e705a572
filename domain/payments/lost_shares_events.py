"""The events of a split payment that has come back from its provider without its splits."""

from typing import NamedTuple

from domain.core.events import Change, Opening
from domain.core.values import Value
from domain.payments.payment import LostShares, Payment
from domain.transfers.splits import Split


class LostSharesChanged(Change[Payment]):
    topic = "payment.lost_shares_changed.v1"

    lost: LostShares | None = None
    """None once its shares are known."""
    splits: tuple[Split, ...] | None = None
    """Those of its request, which has been repeated."""

    def apply(self, payment: Payment) -> Payment:
        if payment.hold:
            return payment._replace(hold=payment.hold._replace(has_lost_splits=True))
        if self.splits:
            request = payment.request.model_copy(update={"splits": self.splits})
            payment = payment._replace(
                requested=payment.requested.model_copy(update={"request": request})
            )
        return payment._replace(lost_shares=self.lost)


class FeeCorrected(Change[Payment]):
    """The merchant's own part has turned out to be different, and so has the fee on it."""

    topic = "payment.fee_corrected.v1"

    fee: int
    fee_returned: int

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(fee=self.fee, fee_returned=self.fee_returned)


class SellerEvidence(Value):
    """What one seller's book had of a payment, and the payment's own book has lost."""

    split: Split
    refunds: dict[str, int]
    """The seller's part of each lost refund."""


class ShareEvidence(NamedTuple):
    """What is known of one payment's lost splits. It may be here before the payment is."""

    splits: dict[str, Split]
    refunds: dict[str, dict[str, int]]
    """By refund, and then by seller."""
    repeated: frozenset[str] = frozenset()
    """The refunds that were repeated or divided again, so that no part is missing."""


class ShareEvidenceOpened(Opening[ShareEvidence]):
    topic = "share_evidence.opened.v1"

    payment_id: str

    def open(self, stream: str) -> ShareEvidence:
        return ShareEvidence({}, {})


class SellerEvidenceFound(Change[ShareEvidence]):
    topic = "share_evidence.found_at_seller.v1"

    found: SellerEvidence

    def apply(self, known: ShareEvidence) -> ShareEvidence:
        split = self.found.split
        refunds = {
            refund_id: {**known.refunds.get(refund_id, {}), split.merchant_id: amount}
            for refund_id, amount in self.found.refunds.items()
        }
        return known._replace(
            splits={**known.splits, split.merchant_id: split}, refunds=known.refunds | refunds
        )


class RefundRepeated(Change[ShareEvidence]):
    topic = "share_evidence.refund_repeated.v1"

    refund_id: str
    parts: dict[str, int]
    """Empty if it was pro rata."""

    def apply(self, known: ShareEvidence) -> ShareEvidence:
        return known._replace(
            refunds={**known.refunds, self.refund_id: self.parts},
            repeated=known.repeated | {self.refund_id},
        )
