"""Whom an incident affected, and for how much."""

from collections import Counter
from typing import Any, Literal

from domain.core.refusals import not_found
from domain.core.values import SECOND, rfc3339
from finance.reports.report import AMOUNT, CURRENCY, MERCHANT_ID, Column, Layout, Report, listed
from finance.reports.snapshot import LedgerSnapshot
from projections import delayed_work, incident_log

Grouping = Literal["merchant", "total"]

INCIDENT = Layout(
    "incident",
    "Incident",
    "The payments, captures and refunds that were delayed or failed while the incident lasted.",
    (
        Column("incident_id", "Incident", "id"),
        *(Column("from", "From", "time"), Column("to", "To", "time")),
        *(MERCHANT_ID, Column("merchant", "Merchant", "text")),
        *(Column("kind", "Type", "code"), CURRENCY, Column("outcome", "Outcome", "code")),
        *(Column("count", "Count", "count"), AMOUNT),
    ),
)

_GROUP = ("kind", "currency", "outcome")


async def incident(
    snapshot: LedgerSnapshot,
    incident_id: str,
    by: Grouping = "merchant",
    *,
    window_in_rows: bool = False,
) -> Report:
    """`window_in_rows` is for CSV, which has no other place for what a report covers."""
    found = await incident_log.incident(snapshot.house, incident_id)
    if found is None:
        raise not_found("incident")
    since, until = found["started_at"], found["ended_at"] or snapshot.now
    affected, taken = [], 0
    for connection in await snapshot.connections():
        affected += await delayed_work.affected(connection, since, until)
        taken += await delayed_work.payments_taken(connection, since, until)
    if found["affects"] == "refunds":
        affected = [each for each in affected if each.kind == "refund"]

    window = {"incident_id": found["id"], "from": rfc3339(since), "to": rfc3339(until)}
    names = await snapshot.texts.reveal({each.merchant_id: each.merchant for each in affected})
    facts = {
        **window,
        "title": found["title"],
        "status": found["status"],
        "duration_seconds": (until - since) // SECOND,
        "merchants_affected": len(names),
        "payments_affected": sum(each.number for each in affected if each.kind == "payment"),
        "payments_in_window": taken,
    }
    keys = ("merchant_id", *_GROUP) if by == "merchant" else _GROUP
    sums: dict[tuple[Any, ...], Counter[str]] = {}
    for each in affected:
        tally = sums.setdefault(tuple(getattr(each, name) for name in keys), Counter())
        tally.update(count=each.number, amount=each.amount)
    rows = listed(
        {**window, "merchant": names.get(key[0]), **dict(zip(keys, key, strict=True)), **tally}
        for key, tally in sorted(sums.items())
    )
    whose = ("merchant_id", "merchant") if by == "merchant" else ()
    shown = (*(window if window_in_rows else ()), *whose, *_GROUP, "count", "amount")
    columns = tuple(column for column in INCIDENT.columns if column.name in shown)
    return Report(INCIDENT._replace(columns=columns), facts, rows)
