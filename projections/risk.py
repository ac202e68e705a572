"""Payments that were checked for fraud: the rescoring queue, the review queue, and chargebacks."""

from typing import Any

from psycopg import AsyncConnection

from domain.core.ids import book_of
from domain.core.values import Instant, rfc3339
from domain.payments.payment import Payment
from domain.risk.events import RiskDecided, screening_of
from projections.model import Batch, ReadModel, upsert
from projections.paging import Page, PageRequest, fetch_page

_SCHEMA = """
CREATE TABLE screenings (
    created_at   bigint NOT NULL,
    position     bigint NOT NULL,
    amount       bigint NOT NULL,
    held_until   bigint,
    score_ppm    integer,
    wants_score  boolean NOT NULL,
    queued       boolean NOT NULL,
    in_review    boolean NOT NULL,
    captured     boolean NOT NULL,
    charged_back boolean NOT NULL,
    payment_id   text COLLATE "C" PRIMARY KEY,
    check_id     text COLLATE "C" NOT NULL,
    currency     text NOT NULL,
    source       text NOT NULL,
    stage        text NOT NULL
);
CREATE INDEX ON screenings (created_at);
CREATE INDEX ON screenings (created_at, position) WHERE queued;
CREATE INDEX ON screenings (created_at, position) WHERE in_review;
CREATE INDEX ON screenings (check_id) WHERE wants_score;
"""


async def _project(batch: Batch) -> None:
    if screened := [payment for payment in batch.changed(Payment).values() if payment.screening]:
        decided = {logged.stream: logged.position for logged in batch.events(RiskDecided)}
        rows = [screening_row(payment, decided.get(payment.id, 0)) for payment in screened]
        await upsert(batch, "screenings", rows, key=("payment_id",), first_only=("position",))


def screening_row(payment: Payment, position: int) -> dict[str, Any]:
    screening = screening_of(payment)
    is_authorized = payment.approval is not None and not payment.ending
    return {
        "payment_id": payment.id,
        "position": position,
        "created_at": payment.requested.at,
        "amount": payment.request.amount,
        "currency": payment.request.currency,
        "check_id": screening.check_id,
        "source": screening.source,
        "stage": screening.stage,
        "score_ppm": screening.score_ppm,
        "held_until": screening.held_until if screening.held else None,
        "wants_score": payment.wants_score,
        # The vendor charges for each call, so rescoring waits for the issuer's approval.
        "queued": is_authorized and payment.wants_score,
        "in_review": is_authorized
        and (screening.stage == "in_review" or (screening.stage == "unscored" and screening.held)),
        "captured": payment.captured > 0,
        "charged_back": any(
            dispute.latest.approval == payment.approval
            and (dispute.latest.status != "inquiry" or bool(dispute.movements))
            for dispute in payment.disputes
        ),
    }


MODEL = ReadModel(_SCHEMA, _project)

REVIEW_ORDER = ("created_at", "position")


async def in_review(connection: AsyncConnection, page: PageRequest) -> Page:
    select = "SELECT * FROM (SELECT * FROM screenings WHERE in_review) AS waiting"
    return await fetch_page(connection, select, {}, REVIEW_ORDER, page)


def review_document(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "payment_id": row["payment_id"],
        "merchant_id": book_of(row["payment_id"]),
        "amount": row["amount"],
        "currency": row["currency"],
        "score": None if row["score_ppm"] is None else row["score_ppm"] / 10_000,
        "source": row["source"],
        "captured": row["captured"],
        "held_until": row["held_until"] and rfc3339(row["held_until"]),
        "created_at": rfc3339(row["created_at"]),
    }


async def tallies(
    connection: AsyncConnection, since: Instant, until: Instant
) -> list[tuple[str, int, int, int, int]]:
    """For each source of decisions, the payments decided, rejected, captured and charged back."""
    cursor = await connection.execute(
        "SELECT source, count(*), count(*) FILTER (WHERE stage = 'rejected'),"
        " count(*) FILTER (WHERE captured), count(*) FILTER (WHERE captured AND charged_back)"
        " FROM screenings WHERE created_at >= %s AND created_at < %s AND amount > 0"
        " GROUP BY source",
        [since, until],
    )
    return await cursor.fetchall()
