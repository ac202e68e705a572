"""Where each payout stands, and why those that are held back are."""

from domain.payouts.payout import Stage
from domain.values import rfc3339
from projections import payouts as projected
from reconciliation.reports.moment import Moment
from reconciliation.reports.report import Report


async def payouts(moment: Moment, book: str | None = None, stage: Stage | None = None) -> Report:
    if book is not None:
        await moment.merchant(book)
    rows = (
        row | {"merchant_id": row["book"], "created_at": rfc3339(row["created_at"])}
        async for row in moment.rows(lambda shard: projected.every_payout(shard, book, stage), book)
    )
    what = ("id", "merchant_id", "created_at", "currency", "amount")
    columns = (*what, "stage", "held_for", "batch", "reason")
    return Report("payouts", {"merchant_id": book, "stage": stage}, columns, ("amount",), rows)
