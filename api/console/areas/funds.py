"""The proof of funds and the bank reconciliation for a day, with the days before it as a chart."""

from collections.abc import Callable, Sequence
from datetime import date, timedelta
from typing import Any

from api.console import charts
from api.console.request import ConsoleRequest
from api.console.routing import Area, View
from api.http.downloads import report_slot
from domain.bank.funds import CurrencyProof, Proof
from domain.core.ids import HOUSE
from domain.core.money import format_money, major_units
from domain.core.refusals import invalid
from finance.proof_of_funds import outstanding, proofs_at
from finance.reports import funds as reports
from finance.reports.calendar import parse_day
from projections import proof_of_funds
from projections.journal import END_OF_TIME
from service import finance

area = Area("funds")

RANGES = {"14d": 14, "30d": 30, "90d": 90}
_ITEMS_SHOWN = 20


@area.page("/funds")
async def funds_page(request: ConsoleRequest) -> View:
    chosen = request.choice("range", RANGES, "30d")
    async with report_slot(HOUSE), finance.snapshot_of(request.service) as snapshot:
        today = snapshot.calendar.day_of(snapshot.now)
        day = parse_day(request.line("day"), "day") if request.line("day") else today
        if day > today:
            raise invalid("invalid_request", "day: is in the future", "day")
        days = [day - timedelta(back) for back in reversed(range(RANGES[chosen]))]
        ends = [END_OF_TIME if x == today else snapshot.calendar.end_of(x) for x in days]
        proofs = await proofs_at(snapshot, ends)
        is_frozen = bool(await proof_of_funds.frozen(snapshot.house, ends[-1:]))
        items = await outstanding(snapshot, ends[-1])
    proof = proofs[ends[-1]]
    rows = {row["currency"]: row for row in reports.funds_rows(proof)}
    first = max(
        rows, key=lambda code: (rows[code]["shortfall"] > 0, rows[code]["owed"]), default=""
    )
    currency = request.line("currency") if request.line("currency") in rows else first
    items = [item for item in items if item.currency == currency]
    context: dict[str, Any] = {
        "day": day,
        "today": today,
        "days": days,
        "is_frozen": is_frozen,
        "ranges": RANGES,
        "chosen": chosen,
        "rows": rows,
        "currency": currency,
        "columns": {column.name: column for column in reports.FUNDS.columns},
        "accounts": [x for x in reports.reconciliation_rows(proof) if x["currency"] == currency],
        "items": list(map(reports.item_row, items[:_ITEMS_SHOWN])),
        "item_count": len(items),
    }
    if currency:
        context |= _charts(days, [proofs[each] for each in ends], currency)
    return View("funds", context)


def _charts(days: Sequence[date], proofs: Sequence[Proof], currency: str) -> dict[str, Any]:
    history = [next((x for x in each.funds if x.currency == currency), None) for each in proofs]

    def chart(**figures: Callable[[CurrencyProof], int]) -> charts.Chart:
        return charts.amount_lines(
            [f"{day.day} {day:%b}" for day in days],
            {name: [of(x) if x else 0 for x in history] for name, of in figures.items()},
            lambda amount: charts.compact(major_units(amount, currency)),
            lambda amount: format_money(amount, currency),
        )

    return {
        "cover_chart": chart(Cover=lambda x: x.cover, Owed=lambda x: x.owed),
        "surplus_chart": chart(Surplus=lambda x: x.surplus),
    }
