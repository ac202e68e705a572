"""A batch that the bank's balance does not cover waits for an approver, who is told by how much."""

from dataclasses import dataclass

from domain.core.decision import Decision
from domain.core.events import Change
from domain.core.money import format_money
from domain.payouts.batches import OnBatch, PayoutBatch


class ShortfallChanged(Change[PayoutBatch]):
    topic = "payout_batch.shortfall_changed.v1"

    shortfall: int | None = None
    """None once the balance covers the batch."""

    def apply(self, batch: PayoutBatch) -> PayoutBatch:
        # Whoever approved it before was not told of this.
        approved_by = None if self.shortfall else batch.approved_by
        return batch._replace(bank_shortfall=self.shortfall, approved_by=approved_by)


def is_news(batch: PayoutBatch, shortfall: int | None) -> bool:
    """An approval holds for as long as no more is missing than its approver was told."""
    if batch.file_digest or shortfall == batch.bank_shortfall:
        return False
    return not batch.approved_by or (shortfall or 0) > (batch.bank_shortfall or 0)


@dataclass(frozen=True, kw_only=True)
class RecordShortfall(OnBatch):
    shortfall: int | None

    def decide(self, decision: Decision) -> PayoutBatch:
        batch = self.batch(decision)
        if not is_news(batch, self.shortfall):
            return batch
        return self.record(decision, ShortfallChanged(shortfall=self.shortfall))


def shortfall_text(number: int, shortfall: int, currency: str) -> str:
    return (
        f"The bank balance does not cover payout batch {number}: it is "
        f"{format_money(shortfall, currency)} short, after earlier payouts that it has yet to pay."
    )
