"""The fraud review queue and the chargeback report, across all shards."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal, get_args

from pydantic import BaseModel, Field

from domain.core.ids import is_id
from domain.core.refusals import not_found
from domain.core.values import Instant
from domain.operations.consequences import Consequences
from domain.payments.commands import Reply
from domain.risk.commands import PreviewReview, ReviewPayment
from domain.risk.screening import Source
from infra.projector.reads import ShardStorage, page_of_all
from infra.settings.base import duration
from infra.settings.payments import PaymentSettings
from orchestration.ports import CommandBus
from projections import risk
from projections.paging import Page, PageRequest

ReviewOutcome = Literal["approved", "rejected"]

_FOR_EVER = 2**62


class Review(BaseModel):
    payment_id: str
    merchant_id: str
    amount: int
    currency: str
    score: float | None = Field(description="The vendor's, 0.01 to 99. Null if none can be had.")
    source: Source = Field(description="What decided at checkout.")
    captured: bool
    held_until: datetime | None = Field(description="When the policy decides, if nobody has.")
    created_at: datetime


class SourceLine(BaseModel):
    source: Source
    decided: int
    rejected: int = Field(description="At checkout, by a later score, or by a reviewer.")
    captured: int
    charged_back: int
    chargeback_percent: float | None = Field(description="Of those captured.")


class ChargebackReport(BaseModel):
    data: list[SourceLine]


async def review_queue(shards: Sequence[ShardStorage], page: PageRequest) -> Page:
    reads = [shard.reads for shard in shards]
    return await page_of_all(reads, risk.in_review, risk.REVIEW_ORDER, page)


async def review(
    bus: CommandBus,
    settings: PaymentSettings,
    payment_id: str,
    outcome: ReviewOutcome,
    *,
    actor: str,
    by: str,
    why: str,
) -> Reply:
    command = _review_command(payment_id, outcome, actor, by, why)
    return await bus.submit_and_wait(command, duration(settings.answer_wait_seconds))


async def preview_review(
    bus: CommandBus, payment_id: str, outcome: ReviewOutcome, *, actor: str, by: str, why: str
) -> Consequences:
    command = PreviewReview(review=_review_command(payment_id, outcome, actor, by, why))
    return (await bus.submit(command)).consequences


def _review_command(
    payment_id: str, outcome: ReviewOutcome, actor: str, by: str, why: str
) -> ReviewPayment:
    if not is_id(payment_id, "pay"):
        raise not_found("payment")
    return ReviewPayment(actor=actor, payment_id=payment_id, outcome=outcome, by=by, why=why)


async def chargeback_report(
    shards: Sequence[ShardStorage], since: Instant | None, until: Instant | None
) -> ChargebackReport:
    period = since or 0, _FOR_EVER if until is None else until
    tallies = []
    for shard in shards:
        async with shard.reads.fresh(120) as connection:
            tallies += await risk.tallies(connection, *period)
    lines = []
    for source in get_args(Source):
        own = [tally[1:] for tally in tallies if tally[0] == source]
        decided, rejected, captured, charged_back = map(sum, zip((0, 0, 0, 0), *own, strict=True))
        line = SourceLine(
            source=source,
            decided=decided,
            rejected=rejected,
            captured=captured,
            charged_back=charged_back,
            chargeback_percent=round(100 * charged_back / captured, 3) if captured else None,
        )
        lines.append(line)
    return ChargebackReport(data=lines)
