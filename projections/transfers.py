"""Transfers, and the deliveries that are still due to other shards."""

from typing import Any

from psycopg import AsyncConnection

from domain.core.values import rfc3339
from domain.payments.payment import Payment
from domain.transfers.delivery import due_shards
from domain.transfers.transfer import Transfer, TransferDelivery, TransferStatus
from projections.model import Batch, ReadModel, insert, upsert
from projections.paging import Page, PageRequest, fetch_page

_SCHEMA = """
CREATE TABLE transfers (
    created_at bigint NOT NULL,
    -- Digits of the id. They order transfers of the same instant, whatever their shards.
    number     bigint NOT NULL,
    id         text COLLATE "C" PRIMARY KEY,
    sender     text COLLATE "C" NOT NULL,
    recipient  text COLLATE "C" NOT NULL,
    reverses   text COLLATE "C",
    status     text NOT NULL,
    document   json NOT NULL
);
CREATE INDEX ON transfers (created_at, number);
CREATE INDEX ON transfers (sender, created_at, number);
CREATE INDEX ON transfers (recipient, created_at, number);
CREATE INDEX ON transfers (reverses) WHERE reverses IS NOT NULL;
CREATE INDEX ON transfers (created_at, number) WHERE status <> 'succeeded';
CREATE INDEX ON transfers (substr(id, 17));

CREATE TABLE due_deliveries (
    -- Of the earliest entry that is waiting for its other half.
    effective_at bigint NOT NULL,
    to_shard     integer NOT NULL,
    source_id    text COLLATE "C" NOT NULL,
    PRIMARY KEY (source_id, to_shard)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
"""

ORDER = ("created_at", "number")


def transfer_document(transfer: Transfer) -> dict[str, Any]:
    """The `description` in the result is still sealed."""
    terms = transfer.terms
    return {
        "id": transfer.id,
        "from": terms.sender,
        "to": terms.recipient,
        "amount": terms.amount,
        "currency": terms.currency,
        "status": transfer.status,
        "description": terms.description and terms.description.model_dump(),
        "amount_reversed": transfer.reversed,
        "reverses": terms.reverses,
        "requested_by": transfer.requested_by,
        "decided_by": transfer.decided_by,
        "created_at": rfc3339(transfer.created_at),
    }


def _transfer_row(transfer: Transfer) -> dict[str, Any]:
    return {
        "id": transfer.id,
        "created_at": transfer.created_at,
        "number": int(transfer.id[-14:], 16),
        "sender": transfer.terms.sender,
        "recipient": transfer.terms.recipient,
        "reverses": transfer.terms.reverses,
        "status": transfer.status,
        "document": transfer_document(transfer),
    }


async def _project(batch: Batch) -> None:
    # A recipient's copy has a stream of its own.
    sent = [each for stream, each in batch.changed(Transfer).items() if stream == each.id]
    await upsert(batch, "transfers", list(map(_transfer_row, sent)))
    split = [each for each in batch.changed(Payment).values() if each.division]
    sources: list[Transfer | Payment] = [*sent, *split]
    due = {each.id: due_shards(each) for each in sources}
    if due:
        await batch.connection.execute(
            "DELETE FROM due_deliveries WHERE source_id = ANY(string_to_array(%s, ' '))",
            [" ".join(due)],
        )
    rows = [
        {"source_id": source_id, "to_shard": shard, "effective_at": at}
        for source_id, shards in due.items()
        for shard, at in shards.items()
    ]
    await insert(batch, "due_deliveries", rows)


MODEL = ReadModel(_SCHEMA, _project)


async def has_due(connection: AsyncConnection, to_shards: list[int]) -> list[bool]:
    cursor = await connection.execute("SELECT DISTINCT to_shard FROM due_deliveries")
    found = {number for (number,) in await cursor.fetchall()}
    return [number in found for number in to_shards]


async def due_sources(
    connection: AsyncConnection, to_shard: int, after: str, limit: int
) -> list[str]:
    cursor = await connection.execute(
        "SELECT source_id FROM due_deliveries WHERE to_shard = %s AND source_id > %s"
        " ORDER BY source_id LIMIT %s",
        [to_shard, after, limit],
    )
    return [source_id for (source_id,) in await cursor.fetchall()]


async def transfer(connection: AsyncConnection, transfer_id: str) -> dict[str, Any] | None:
    cursor = await connection.execute("SELECT document FROM transfers WHERE id = %s", [transfer_id])
    return next((document for (document,) in await cursor.fetchall()), None)


async def with_same_key(connection: AsyncConnection, transfer_id: str) -> list[str]:
    """The transfers, in any book, that were made with the same idempotency key as this one."""
    query = "SELECT id FROM transfers WHERE substr(id, 17) = %s"
    cursor = await connection.execute(query, [transfer_id[16:]])
    return [found for (found,) in await cursor.fetchall()]


async def arrival(connection: AsyncConnection, transfer_id: str) -> TransferDelivery | None:
    """The transfer's arrival in any book of this shard, which the log finds by its claim."""
    # A claim that is only a kind and a source has the start of its digest as its key in the log.
    query = (
        "SELECT state FROM events WHERE position = (SELECT position FROM event_keys"
        " WHERE claim_key = substr(sha256(%s), 1, 11))"
    )
    cursor = await connection.execute(query, [f"arrival:{transfer_id}".encode()])
    found = (TransferDelivery.model_validate_json(state) for (state,) in await cursor.fetchall())
    return next(found, None)


async def transfers(
    connection: AsyncConnection,
    page: PageRequest,
    *,
    sender: str | None = None,
    recipient: str | None = None,
    reverses: str | None = None,
    status: TransferStatus | None = None,
) -> Page:
    conditions = {
        "sender = %s": sender,
        "recipient = %s": recipient,
        "reverses = %s": reverses,
        "status = %s": status,
    }
    return await fetch_page(connection, "SELECT * FROM transfers", conditions, ORDER, page)
