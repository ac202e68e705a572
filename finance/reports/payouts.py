"""The payout report: each payout's status, and the reason for any hold."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from psycopg import AsyncConnection

from domain.core.values import rfc3339
from domain.payouts.payout import Stage
from finance.reports.report import AMOUNT, CURRENCY, MERCHANT_ID, Column, Layout, Report
from finance.reports.snapshot import LedgerSnapshot
from infra.event_store.routing import for_shard_of
from projections import payout_queries

PAYOUTS = Layout(
    "payouts",
    "Payouts",
    "Every payout to a merchant, where it stands now, and why it is held back or has failed.",
    (
        Column("id", "Payout", "id"),
        *(MERCHANT_ID, Column("created_at", "Requested", "time"), CURRENCY, AMOUNT),
        Column("stage", "Status", "code"),
        Column("held_for", "Held back for", "code"),
        Column("batch", "Payout batch", "count"),
        Column("reason", "Failed because", "code"),
    ),
)

_ROWS_AT_ONCE = 1_000


async def payouts(
    snapshot: LedgerSnapshot, book: str | None = None, stage: Stage | None = None
) -> Report:
    if book is not None:
        await snapshot.merchant(book)

    @asynccontextmanager
    async def connect(other: str) -> AsyncIterator[AsyncConnection]:
        yield for_shard_of(other, await snapshot.connections(book if other == book else None))

    async def chunks() -> AsyncIterator[list[dict[str, Any]]]:
        chunk = []
        async for row in snapshot.rows(
            lambda shard: payout_queries.every_payout(shard, book, stage), book
        ):
            chunk.append(
                row | {"merchant_id": row["book"], "created_at": rfc3339(row["created_at"])}
            )
            if len(chunk) == _ROWS_AT_ONCE:
                yield chunk
                chunk = []
        yield chunk

    rows = (
        row async for chunk in chunks() for row in await payout_queries.with_holds(connect, chunk)
    )
    return Report(PAYOUTS, {"merchant_id": book, "stage": stage}, rows)
