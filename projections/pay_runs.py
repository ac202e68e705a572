"""Queries on pay runs, and on the merchants that one has to pay."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.values import Instant, rfc3339
from domain.ledger.chart import AVAILABLE
from domain.merchants.payout_schedule import PayoutSchedule
from domain.payouts.pay_runs import PayRun
from projections.paging import Page, PageRequest, fetch_page

_SCHEDULED = f"""
SELECT id, (profile -> 'payout_schedule')::text, (
    SELECT json_object_agg(currency, -amount) FROM account_totals AS t
    WHERE book = m.id AND account = '{AVAILABLE}' AND amount < 0 AND (
        SELECT digest FROM beneficiary_changes WHERE book = t.book AND currency = t.currency
        ORDER BY sequence DESC LIMIT 1
    ) IS NOT NULL
) FROM merchants AS m
WHERE scheduled_at > %s AND id > %s AND profile ->> 'payouts_enabled' IS NULL
ORDER BY id LIMIT %s
"""
_BATCHES = """
SELECT run, number, stage, currency, total, payouts, made_by, approved_by, bank_shortfall
FROM payout_batches WHERE run = ANY(%s) ORDER BY number
"""
_STAGES = ("awaiting_approval", "ready", "exported")


class Scheduled(NamedTuple):
    """A merchant with a payout schedule, whose payouts are not suspended."""

    book: str
    schedule: PayoutSchedule
    available: dict[str, int]
    """In each currency for which it has bank details."""


async def scheduled(
    connection: AsyncConnection, set_after: Instant, after: str, limit: int
) -> list[Scheduled]:
    cursor = await connection.execute(_SCHEDULED, [set_after, after, limit], prepare=False)
    return [
        Scheduled(book, PayoutSchedule.model_validate_json(schedule), available or {})
        for book, schedule, available in await cursor.fetchall()
    ]


async def latest(connection: AsyncConnection) -> PayRun | None:
    cursor = await connection.execute(
        "SELECT number, day, since, started_at, batches, closed FROM pay_runs"
        " ORDER BY number DESC LIMIT 1"
    )
    row = await cursor.fetchone()
    return PayRun._make(row)._replace(batches=tuple(row[4])) if row else None


async def pay_runs(connection: AsyncConnection, page: PageRequest, only: int | None = None) -> Page:
    """The documents of the runs that found something to pay."""
    conditions = {"number = %s": only, "json_array_length(batches) > %s": 0}
    select = "SELECT * FROM pay_runs"
    found = await fetch_page(connection, select, conditions, ("number",), page, "started_at")
    batches: dict[int, list[dict[str, Any]]] = {row["number"]: [] for row in found.rows}
    cursor = await connection.cursor(row_factory=dict_row).execute(_BATCHES, [list(batches)])
    for batch in await cursor.fetchall():
        batches[batch["run"]].append(batch)
    return found._replace(rows=[_document(row, batches[row["number"]]) for row in found.rows])


def _document(run: dict[str, Any], batches: Sequence[dict[str, Any]]) -> dict[str, Any]:
    totals: Counter[str] = Counter()
    for batch in batches:
        totals[batch["currency"]] += batch["total"]
    stages = {batch["stage"] for batch in batches}
    least_advanced = next((stage for stage in _STAGES if stage in stages), "empty")
    return {
        "number": run["number"],
        "day": run["day"],
        "stage": least_advanced if run["closed"] else "drafted",
        "totals": dict(totals),
        "payouts": sum(batch["payouts"] for batch in batches),
        "approved_by": sorted({batch["approved_by"] for batch in batches} - {None}),
        "created_at": rfc3339(run["started_at"]),
        "batches": list(batches),
    }
