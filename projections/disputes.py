"""Disputes, with their deadlines and the work that is due on them."""

from typing import Any

from psycopg import AsyncConnection

from domain.core.values import Instant
from domain.disputes.commands import next_due
from domain.payments.payment import DisputeUpdated, Payment
from projections.documents import dispute_document
from projections.model import Batch, ReadModel, upsert
from projections.paging import Page, PageRequest, fetch_page

_SCHEMA = """
CREATE TABLE disputes (
    sequence       bigint NOT NULL,
    created_at     bigint NOT NULL,
    -- Only while it needs a response.
    respond_by     bigint,
    due_at         bigint,
    needs_response boolean NOT NULL,
    id             text COLLATE "C" PRIMARY KEY,
    book           text COLLATE "C" NOT NULL,
    payment_id     text COLLATE "C" NOT NULL,
    status         text NOT NULL,
    document       json NOT NULL
);
CREATE INDEX ON disputes (book, sequence);
CREATE INDEX ON disputes (created_at);
CREATE INDEX ON disputes (respond_by) WHERE needs_response;
CREATE INDEX ON disputes (due_at) WHERE due_at IS NOT NULL;
"""

ORDER = ("created_at", "place")
"""For a list over many books. Rows can share a time, so the end of the id breaks ties."""


async def _project(batch: Batch) -> None:
    found = [(x, dispute) for x in batch.changed(Payment).values() for dispute in x.disputes]
    if not found:
        return
    charges = await batch.states({dispute.latest.approval for _, dispute in found})
    first = {
        each.event.dispute_id: {"sequence": each.sequence, "created_at": each.recorded_at}
        for each in reversed(batch.events(DisputeUpdated))
    }
    rows = [
        {
            "id": dispute.id,
            "book": payment.book,
            "payment_id": payment.id,
            **first.get(dispute.id, {"sequence": 0, "created_at": 0}),
            "status": dispute.latest.status,
            "needs_response": dispute.needs_response,
            "respond_by": dispute.deadline if dispute.needs_response else None,
            "due_at": next_due(dispute),
            "document": dispute_document(payment, dispute)
            | {"provider": charges[dispute.latest.approval].provider},
        }
        for payment, dispute in found
    ]
    await upsert(batch, "disputes", rows, first_only=("sequence", "created_at"))


MODEL = ReadModel(_SCHEMA, _project)


async def disputes(
    connection: AsyncConnection, /, page: PageRequest, book: str | None = None, **equal: Any
) -> Page:
    """One book's, or else all of this shard's. `equal` gives values for further columns."""
    conditions = {f"{name} = %s": value for name, value in {"book": book, **equal}.items()}
    select = (
        "SELECT * FROM (SELECT *, ('x' || right(id, 15))::bit(60)::bigint AS place FROM disputes) d"
    )
    return await fetch_page(connection, select, conditions, ("sequence",) if book else ORDER, page)


async def due(connection: AsyncConnection, now: Instant, most: int) -> list[tuple[str, str]]:
    """Payments' and disputes' ids. It is too late to warn of a deadline that has passed."""
    cursor = await connection.execute(
        "SELECT payment_id, id FROM disputes WHERE due_at <= %(now)s"
        " AND coalesce(respond_by > %(now)s, true) ORDER BY due_at LIMIT %(most)s",
        {"now": now, "most": most},
    )
    return await cursor.fetchall()
