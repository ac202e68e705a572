"""The overview page: current problems, and recent payment volume and approval rates."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import psycopg

from api.console import charts
from api.console.health import fresh_health, provider_states, replication_lag
from api.console.request import ConsoleRequest
from api.console.routing import Area, View
from domain.core.ids import PPM
from domain.core.money import format_money, major_units
from domain.core.values import DAY, HOUR, SECOND, Duration, Instant, to_datetime
from operations.health import HealthSnapshot
from orchestration.ports import UnavailableError
from projections import console_queries, incident_log
from projections.costs import QUARTER
from projections.paging import PageRequest
from service.parts import Service

area = Area("overview")

_ALL = "count"
_CURRENCIES_OFFERED = 5


class Range(NamedTuple):
    step: Duration
    steps: int
    label: str


RANGES = {
    "6h": Range(QUARTER, 24, "%H:%M"),
    "24h": Range(HOUR, 24, "%H:%M"),
    "7d": Range(6 * HOUR, 28, "%a %H:%M"),
    "30d": Range(DAY, 30, "%d %b"),
}


@area.page("")
async def overview(request: ConsoleRequest) -> View:
    service, chosen = request.service, request.choice("range", RANGES, "24h")
    found = await fresh_health(service)
    providers, lag = await asyncio.gather(
        provider_states(service, found), replication_lag(service, found)
    )
    step, steps, label = RANGES[chosen]
    since = (found.now // step - steps + 1) * step
    rows, incidents = await _read(service, found, since, step)
    columns = [f"{to_datetime(since + n * step):{label}}" for n in range(steps)]
    rows = [row for row in rows if row["bucket"] < steps]
    context: dict[str, Any] = {
        "snapshot": found,
        "providers": providers,
        "lag": lag,
        "incidents": incidents,
        "disputes_due": sum(each.disputes_due.size for each in found.work),
        "flagged_payouts": sum(each.flagged_payouts.size for each in found.work),
    }
    figures = _figures(rows, columns, list(service.providers), request.line("currency"))
    context["edges"] = [(since + n * step) // SECOND for n in range(steps + 1)]
    return View("overview", {**context, **figures, "ranges": RANGES, "chosen": chosen})


async def _read(
    service: Service, found: HealthSnapshot, since: Instant, step: Duration
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    rows, incidents = [], []
    for number in (shard.number for shard in found.shards if shard.work):
        # A rebuild of the read models can swap the tables between any two statements.
        with suppress(UnavailableError, psycopg.errors.UndefinedTable):
            async with service.shards[number].database.pooled() as connection:
                rows += await console_queries.tallies(connection, since, step)
                if number == 0:
                    page = await incident_log.incidents(connection, PageRequest(3), status="open")
                    incidents = page.rows
    return rows, incidents


def _figures(
    rows: list[dict[str, Any]], columns: list[str], configured: list[str], wanted: str
) -> dict[str, Any]:
    """Volume is in one currency, or else a count, because currencies cannot be added up."""
    used: Counter[str] = Counter()
    for row in rows:
        used[row["currency"]] += int(row["approved"])
    currencies = [code for code, _ in (+used).most_common()]
    currency = wanted if wanted in (_ALL, *currencies) else next(iter(currencies), _ALL)

    names = list(dict.fromkeys([*configured, *sorted(row["provider"] for row in rows)]))
    sums: dict[str, dict[str, list[int]]] = defaultdict(
        lambda: {name: [0] * len(columns) for name in names}
    )
    for row in rows:
        for measure in ("approved", "declined"):
            sums[measure][row["provider"]][row["bucket"]] += int(row[measure])
        if row["currency"] == currency:
            sums["volume"][row["provider"]][row["bucket"]] += int(row["volume"])
    approved, declined = sums["approved"], sums["declined"]

    if currency == _ALL:
        volume = approved
        bars = charts.stacked_bars(
            columns, volume, lambda n: charts.compact(Decimal(n)), "{:,}".format
        )
    else:
        volume = sums["volume"]
        bars = charts.stacked_bars(
            columns,
            volume,
            lambda n: charts.compact(major_units(n, currency)),
            lambda n: format_money(n, currency),
        )
    rates = {name: list(map(_rate, approved[name], declined[name])) for name in names}
    totals = {name: (sum(approved[name]), sum(declined[name])) for name in names}
    answered = [sum(total[side] for total in totals.values()) for side in (0, 1)]
    return {
        "currency": None if currency == _ALL else currency,
        "currencies": sorted({*currencies[:_CURRENCIES_OFFERED], currency} - {_ALL}),
        "series": names,
        "volume": {name: sum(volume[name]) for name in names},
        "volume_chart": bars,
        "answers": sum(answered),
        "rate": _rate(*answered),
        "rates": {name: _rate(*totals[name]) for name in names},
        "rate_chart": charts.rate_lines(columns, rates),
    }


def _rate(approved: int, declined: int) -> int | None:
    return approved * PPM // (approved + declined) if approved or declined else None
