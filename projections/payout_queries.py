"""Reading payouts, their batches and merchants' bank details, and showing them as JSON."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import orjson
from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.ids import HOUSE, book_of
from domain.core.values import rfc3339
from domain.payouts.batches import (
    BatchLine,
    PayoutBatch,
)
from domain.payouts.commands import PayoutReply
from domain.payouts.files import PayoutFile
from domain.payouts.payout import (
    STATUS,
    HoldReason,
    Payout,
    PayoutMarked,
    hold_reason,
)
from domain.payouts.proposals import OutcomeProposal, OutcomeProposed
from projections.funds import Connect, read_funds
from projections.journal import stream
from projections.paging import Page, PageRequest, fetch_page
from projections.payouts import PAYOUT_FIELDS


def payout_document(row: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON that a merchant sees for a payout."""
    shown = {
        name: row[name] for name in ("id", "amount", "currency", "stage", "held_for", "reason")
    }
    return shown | {"status": STATUS[row["stage"]], "created_at": rfc3339(row["created_at"])}


def reply_document(reply: PayoutReply) -> dict[str, Any]:
    return payout_document(reply.payout._asdict() | {"held_for": reply.held_for})


def batch_document(batch: PayoutBatch) -> dict[str, Any]:
    fields = ("number", "stage", "currency", "total", "made_by", "approved_by", "run")
    more = {"payouts": len(batch.lines), "bank_shortfall": batch.bank_shortfall}
    return {name: getattr(batch, name) for name in fields} | more


def proposal_document(proposal: OutcomeProposal) -> dict[str, Any]:
    proposed = proposal.proposed
    return proposed.marking._asdict() | {
        "id": proposal.id,
        "status": proposal.status,
        "effective_at": proposed.effective_at and rfc3339(proposed.effective_at),
        "payouts": len(proposed.payouts),
        "totals": proposed.totals,
        "proposed_by": proposed.by,
        "proposed_at": rfc3339(proposed.at),
        "decided_by": proposal.decided_by,
    }


# Those of a batched payout are the details that it was batched with.
_FLAGGED = """EXISTS (
    SELECT FROM flagged_details AS f WHERE f.book = p.book
    AND f.digest = CASE p.stage WHEN 'requested' THEN latest.beneficiary ELSE p.paid_to END)"""
_PAYOUTS = f"""
SELECT *, {_FLAGGED} AS flagged,
    (SELECT profile ->> 'payouts_enabled' = 'false' FROM merchants WHERE id = p.book) IS TRUE
        AS suspended
FROM payouts AS p LEFT JOIN LATERAL (
    SELECT digest AS beneficiary FROM beneficiary_changes
    WHERE book = p.book AND currency = p.currency ORDER BY sequence DESC LIMIT 1
) AS latest ON true
"""


def waits_for(row: Mapping[str, Any]) -> HoldReason | None:
    """Why a batched payout would leave its batch and wait for another."""
    if row["suspended"]:
        return "payouts_suspended"
    return "bank_details_flagged" if row["flagged"] else None


async def with_holds(connect: Connect, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Adds `held_for` to rows of payouts. It depends on books that may be in other shards."""
    funds = await read_funds(connect, {row["book"] for row in rows if row["stage"] == "requested"})
    unsent: set[int] = set()
    if numbers := [row["batch"] for row in rows if row["stage"] == "batched" and waits_for(row)]:
        async with connect(HOUSE) as connection:
            unsent = set(await unexported(connection, numbers))

    def held_for(row: dict[str, Any]) -> str | None:
        if row["stage"] == "requested":
            own = funds.of(row["book"], row["currency"])
            return hold_reason(
                row["beneficiary"], own, suspended=row["suspended"], flagged=row["flagged"]
            )
        return waits_for(row) if row["stage"] == "batched" and row["batch"] in unsent else None

    return [row | {"held_for": held_for(row)} for row in rows]


def payout_from(row: dict[str, Any]) -> Payout:
    marks = tuple(PayoutMarked.model_validate(mark) for mark in row["marks"])
    return Payout(
        **{name: row[name] for name in PAYOUT_FIELDS}, marks=marks, sources=tuple(row["sources"])
    )


async def select_rows(
    connection: AsyncConnection, query: str, *values: Any
) -> list[dict[str, Any]]:
    cursor = await connection.cursor(row_factory=dict_row).execute(query, values)
    return await cursor.fetchall()


async def payouts(
    connection: AsyncConnection, book: str, stage: str | None, page: PageRequest
) -> Page:
    conditions = {"book = %s": book, "stage = %s": stage}
    return await fetch_page(connection, _PAYOUTS, conditions, ("sequence",), page)


async def in_batch(connection: AsyncConnection, batch: int) -> list[dict[str, Any]]:
    """A batch's payouts, including those that were later removed from it."""
    return await select_rows(
        connection, "SELECT * FROM payouts WHERE batch = %s ORDER BY id", batch
    )


async def stages_of(connection: AsyncConnection, ids: list[str]) -> list[dict[str, Any]]:
    """The stages that these payouts are in, for each batch."""
    query = "SELECT DISTINCT batch, stage FROM payouts WHERE id = ANY(%s)"
    return await select_rows(connection, query, ids)


async def every_payout(
    connection: AsyncConnection, book: str | None, stage: str | None
) -> AsyncIterator[dict[str, Any]]:
    filters = {"book": book, "stage": stage}
    where = " AND ".join(f"{name} = %({name})s" for name, value in filters.items() if value)
    query = f"{_PAYOUTS} WHERE {where or 'true'} ORDER BY created_at, book, sequence"
    async for row in stream(connection, query, filters):
        yield row


async def payouts_by_id(connection: AsyncConnection, ids: list[str]) -> list[dict[str, Any]]:
    return await select_rows(connection, f"{_PAYOUTS} WHERE id = ANY(%s) ORDER BY id", ids)


async def waiting(
    connection: AsyncConnection, after: tuple[str, str], limit: int
) -> list[dict[str, Any]]:
    """Payouts that are not yet in a batch, ordered by currency and id, starting after `after`."""
    where = "stage = 'requested' AND (currency, id) > (%s, %s)"
    query = f"{_PAYOUTS} WHERE {where} ORDER BY currency, id LIMIT %s"
    return await select_rows(connection, query, *after, limit)


async def batched_after(connection: AsyncConnection, number: int) -> list[dict[str, Any]]:
    query = "SELECT id, batch FROM payouts WHERE batch > %s AND stage = 'batched' ORDER BY id"
    return await select_rows(connection, query, number)


async def removed_from_batches(
    connection: AsyncConnection, number: int | None = None
) -> dict[str, dict[str, Any]]:
    """Each payout's latest removal from a batch, or its removal from this one."""
    if number is None:
        rows = await select_rows(connection, "SELECT * FROM struck_payouts ORDER BY batch")
    else:
        rows = await select_rows(
            connection, "SELECT * FROM struck_payouts WHERE batch = %s", number
        )
    return {row["id"]: row for row in rows}


async def unexported(connection: AsyncConnection, numbers: list[int]) -> list[int]:
    query = "SELECT number FROM payout_batches WHERE number = ANY(%s) AND file_digest IS NULL"
    return [row["number"] for row in await select_rows(connection, query, numbers)]


def _proposal_from(row: dict[str, Any]) -> OutcomeProposal:
    proposed = OutcomeProposed.model_validate_json(orjson.dumps(row["proposed"]))
    return OutcomeProposal(row["id"], proposed, row["status"], row["decided_by"])


async def proposal(connection: AsyncConnection, proposal_id: str) -> OutcomeProposal | None:
    rows = await select_rows(
        connection, "SELECT * FROM payout_proposals WHERE id = %s", proposal_id
    )
    return _proposal_from(rows[0]) if rows else None


async def open_proposals(connection: AsyncConnection) -> list[OutcomeProposal]:
    query = "SELECT * FROM payout_proposals WHERE status IN ('awaiting_approval', 'approved')"
    found = map(_proposal_from, await select_rows(connection, query))
    return sorted(found, key=lambda each: -each.proposed.at)


def batch_from(row: dict[str, Any]) -> PayoutBatch:
    batch = PayoutBatch._make(row[field] for field in PayoutBatch._fields)
    file = row["file"] and PayoutFile.model_validate(row["file"], strict=False)
    return batch._replace(file=file, lines=tuple(map(BatchLine._make, row["lines"])))


async def batches(connection: AsyncConnection, page: PageRequest, only: int | None = None) -> Page:
    select = "SELECT * FROM payout_batches"
    return await fetch_page(connection, select, {"number = %s": only}, ("number",), page)


async def undelivered(connection: AsyncConnection, *, only_ready: bool = False) -> list[int]:
    stages = "IN ('ready', 'exported')" if only_ready else "NOT IN ('drafted', 'empty')"
    where = f"NOT delivered AND stage {stages}"
    query = f"SELECT number FROM payout_batches WHERE {where} ORDER BY number"
    return [row["number"] for row in await select_rows(connection, query)]


async def beneficiaries(connection: AsyncConnection, book: str) -> list[dict[str, Any]]:
    """The latest change in each currency, unless that removed the details."""
    latest = (
        "SELECT DISTINCT ON (currency) * FROM beneficiary_changes WHERE book = %s"
        " ORDER BY currency, sequence DESC"
    )
    return [row for row in await select_rows(connection, latest, book) if row["digest"]]


async def approved_before(connection: AsyncConnection, batch: PayoutBatch) -> list[int]:
    query = (
        "SELECT number FROM payout_batches"
        " WHERE approved_by IS NOT NULL AND currency = %s AND number < %s"
    )
    return [
        row["number"] for row in await select_rows(connection, query, batch.currency, batch.number)
    ]


async def latest_in_batches(
    connection: AsyncConnection, batch: PayoutBatch, numbers: list[int]
) -> dict[str, int]:
    """Maps each of this batch's merchants' latest payout in the batches `numbers` to its batch."""
    cursor = await connection.execute(
        "SELECT DISTINCT ON (book) id, batch FROM payouts"
        " WHERE book = ANY(%s) AND batch = ANY(%s) AND stage <> 'failed' ORDER BY book, batch DESC",
        [[book_of(line.payout_id) for line in batch.lines], numbers],
    )
    return dict(await cursor.fetchall())


async def needing_approval(connection: AsyncConnection, currency: str) -> list[int]:
    query = "SELECT number FROM payout_batches WHERE needs_approval AND currency = %s"
    return [row["number"] for row in await select_rows(connection, query, currency)]


async def totals_outside(
    connection: AsyncConnection, books: list[str], batch: PayoutBatch, numbers: list[int]
) -> list[int]:
    """Each merchant's total in this batch and in those other than `numbers`.

    Failed and returned payouts count too, because one person may record a small one as such. This
    batch's payouts count even before they have joined it, so that a preview agrees.
    """
    cursor = await connection.execute(
        "SELECT sum(amount)::bigint FROM payouts WHERE book = ANY(%s) AND currency = %s"
        " AND (batch IS NOT NULL AND batch <> ALL(%s)"
        "      OR stage = 'requested' AND id = ANY(%s)) GROUP BY book",
        [books, batch.currency, numbers, [line.payout_id for line in batch.lines]],
    )
    return [total for (total,) in await cursor.fetchall()]


async def lines_of(connection: AsyncConnection, numbers: set[int]) -> list[BatchLine]:
    query = "SELECT * FROM payout_batches WHERE number = ANY(%s)"
    rows = await select_rows(connection, query, list(numbers))
    return [line for row in rows for line in batch_from(row).lines]


async def changes_for(connection: AsyncConnection, batch: PayoutBatch) -> list[dict[str, Any]]:
    """Every change to the details of a batch's merchants in its currency, oldest first."""
    return await select_rows(
        connection,
        "SELECT * FROM beneficiary_changes WHERE book = ANY(%s) AND currency = %s"
        " ORDER BY sequence",
        [book_of(line.payout_id) for line in batch.lines],
        batch.currency,
    )
