"""When each provider's money should reach the bank, and how that agrees with the journal."""

from collections import Counter, defaultdict
from datetime import date
from typing import Any

from domain.ledger.chart import provider_reserve, provider_settled, provider_transfers
from domain.merchants.pricing import Pricing
from domain.payments.methods import MethodType
from domain.settlement.items import CAPTURE_REVERSALS, CAPTURES, REFUND_REVERSALS, REFUNDS
from finance.reports.calendar import ONE_DAY, Span
from finance.reports.report import CURRENCY, PROVIDER, Column, Layout, Report, Row, added
from finance.reports.settlement import IS_PAYOUT, UNSETTLED, DailySums, by_day, daily_rows
from finance.reports.snapshot import LedgerSnapshot
from projections.journal import stream
from projections.keys import keys_named_by


def _agreeing(name: str, heading: str, meaning: str) -> Column:
    return added(Column(name, heading, meaning=meaning))


CASH_FORECAST = Layout(
    "cash_forecast",
    "Cash forecast",
    "What each provider should pay into the bank, and when: captures less refunds, chargebacks "
    "and fees. Payouts to merchants are not counted. Unsettled amounts are in the payment's "
    "currency, even if the provider will convert them. Bank holidays are not known. The column "
    "'In journal' adds up to all that the trial balance has at the provider.",
    (
        PROVIDER,
        Column("payout_date", "Expected on", "date"),
        CURRENCY,
        Column("announced", "Announced", meaning="Payouts for which a file names this date."),
        Column(
            "settled",
            "Settled",
            meaning="In a settlement file and not paid out. Expected on the next working day.",
        ),
        Column(
            "unsettled",
            "Not yet settled",
            meaning="In no settlement file yet. Expected after the provider's usual delay.",
        ),
        Column("estimated_fees", "Estimated fees", meaning="On unsettled captures, by contract."),
        Column("expected", "Expected", meaning="The first three amounts, less estimated fees."),
        Column("overdue", "Overdue", meaning="The same, if the date has passed."),
        _agreeing(
            "held_back",
            "Held back",
            "The provider's reserves, and transfers between its accounts. Not expected.",
        ),
        _agreeing(
            "presumed_paid",
            "Presumed paid",
            "Payouts whose date has passed, and whose own line has not been imported.",
        ),
        _agreeing(
            "in_cases",
            "In cases",
            "Payments whose line has an open case. That line's money is already under Settled.",
        ),
        _agreeing(
            "in_journal",
            "In journal",
            "Announced, settled, not yet settled, held back, presumed paid and in cases, less "
            "announced payouts that are already booked to the bank.",
        ),
    ),
)

_SATURDAY = 5
_LONGEST_IN_TRANSIT = 60 * ONE_DAY

# Some files name each line's payout and its date, and hold no line for the payout itself.
_DATED_PAYOUTS = f"""
SELECT provider, currency, payout_date, sum(remainder) AS amount, false AS booked
FROM settlement_batches WHERE payouts = 0 AND payout_date IS NOT NULL GROUP BY 1, 2, 3
UNION ALL
SELECT provider, currency, payout_date, -sum(net), true FROM settlement_lines
WHERE {IS_PAYOUT} AND state = 'booked' AND payout_date >= %(today)s
    AND effective_at >= %(lately)s GROUP BY 1, 2, 3
"""
_LINES_IN_CASES = """
SELECT provider, payment_id, kind, gross FROM settlement_lines
WHERE state = 'case' AND payment_id > '' ORDER BY position
"""
_ITEMS_OF_PAYMENTS = """
SELECT * FROM unsettled WHERE payment_key = ANY(%(keys)s::uuid[]) ORDER BY source
"""
_ITEM_KINDS = {
    "capture": (*CAPTURES, "uncaptured_credited"),
    "capture_reversal": CAPTURE_REVERSALS,
    "partial_capture_reversal": ("uncaptured_reversed",),
    "refund": REFUNDS,
    "refund_or_partial_capture_reversal": (*REFUNDS, "uncaptured_reversed"),
    "refund_reversal": REFUND_REVERSALS,
    "chargeback": ("chargeback",),
    "chargeback_reversal": ("chargeback_reversed",),
}
"""The kinds of item that each kind of line can be about."""


def working_days_after(day: date, count: int) -> date:
    """Weekends are skipped. Bank holidays are not known."""
    while count or day.weekday() >= _SATURDAY:
        day += ONE_DAY
        count -= bool(count) and day.weekday() < _SATURDAY
    return day


def _may_be_about(line: Row, item: Row) -> bool:
    if line["kind"] == "unknown":
        return bool((line["gross"] > 0) == (item["amount"] > 0))
    return item["kind"] in _ITEM_KINDS.get(line["kind"], ())


async def _items_in_cases(snapshot: LedgerSnapshot) -> list[dict[str, Any]]:
    """A line with a case has not settled its item, but its money has arrived.

    Each such line is paired with the most similar item, so that the money is not expected twice.
    """
    lines = [line async for line in stream(snapshot.house, _LINES_IN_CASES, {})]
    values = {"keys": keys_named_by(line["payment_id"] for line in lines)}
    waiting = defaultdict(list)
    async for item in snapshot.rows(lambda shard: stream(shard, _ITEMS_OF_PAYMENTS, values)):
        waiting[item["provider"], item["payment_id"]].append(item)
    paired = []
    for line in lines:
        items = waiting[line["provider"], line["payment_id"]]
        if alike := [item for item in items if _may_be_about(line, item)]:
            paired.append(min(alike, key=lambda item: abs(item["amount"] - line["gross"])))
            items.remove(paired[-1])
    return paired


def _unsettled_of(method: MethodType) -> str:
    return f"""
        WITH unsettled AS (
            SELECT item.* FROM unsettled AS item JOIN payments USING (payment_key)
            WHERE unusual->'payment_method'->>'type' = '{method}'
        ) {UNSETTLED}"""


async def _unsettled(snapshot: LedgerSnapshot, query: str, left_out: list[str]) -> DailySums:
    """By the day on which the provider should pay."""
    sums: DailySums = defaultdict(Counter)
    async for (provider, day, currency), row in by_day(snapshot, query, Span(), left_out):
        due = working_days_after(day, snapshot.settings.finance.pays_after(provider))
        sums[provider, due, currency].update(row)
    return sums


def _fees(price: Pricing, sums: Counter[str], currency: str) -> int:
    return price.fee(sums["captured"], currency) + (sums["captures"] - 1) * price.fee(0, currency)


async def _add_unsettled(snapshot: LedgerSnapshot, sums: DailySums, today: date) -> None:
    settings, in_cases = snapshot.settings, await _items_in_cases(snapshot)
    left_out = [f"{item['kind']}:{item['source']}" for item in in_cases]
    sums.update(await _unsettled(snapshot, UNSETTLED, left_out))
    for method in {each for terms in settings.providers.values() for each in terms.method_fees}:
        for key, own in (await _unsettled(snapshot, _unsettled_of(method), left_out)).items():
            terms = settings.providers.get(key[0])
            if terms and method in terms.method_fees:
                sums[key]["estimated_fees"] += _fees(
                    terms.method_fees[method].pricing(), own, key[2]
                )
                sums[key].subtract({name: own[name] for name in ("captures", "captured")})
    for (provider, _, currency), rest in sums.items():
        if terms := settings.providers.get(provider):
            rest["estimated_fees"] += _fees(terms.fee.pricing(), rest, currency)
    for item in in_cases:
        sums[item["provider"], today, item["currency"]]["in_cases"] += item["amount"]


async def _add_settled(snapshot: LedgerSnapshot, sums: DailySums, today: date) -> None:
    balances = await snapshot.account_totals()
    values = {"today": today, "lately": snapshot.calendar.start_of(today - _LONGEST_IN_TRANSIT)}
    async for payout in stream(snapshot.house, _DATED_PAYOUTS, values):
        provider, currency, amount = payout["provider"], payout["currency"], int(payout["amount"])
        day = payout["payout_date"]
        figures = sums[provider, max(day, today), currency]
        figures["presumed_paid" if day < today else "announced"] += amount
        if payout["booked"]:
            figures["booked_to_bank"] += amount
        else:
            balances[provider_settled(provider), currency] -= amount
    for (account, currency), amount in balances.items():
        if name := provider_settled.name_in(account):
            sums[name, working_days_after(today, 1), currency]["settled"] += amount
        elif name := provider_reserve.name_in(account) or provider_transfers.name_in(account):
            sums[name, today, currency]["held_back"] += amount


async def cash_forecast(snapshot: LedgerSnapshot) -> Report:
    today = snapshot.calendar.day_of(snapshot.now)
    sums: DailySums = defaultdict(Counter)
    await _add_unsettled(snapshot, sums, today)
    await _add_settled(snapshot, sums, today)
    for (_, day, _), figures in sums.items():
        coming = figures["announced"] + figures["settled"] + figures["unsettled"]
        not_coming = figures["held_back"] + figures["presumed_paid"] + figures["in_cases"]
        figures["overdue" if day < today else "expected"] = coming - figures["estimated_fees"]
        figures["in_journal"] = coming + not_coming - figures["booked_to_bank"]
    shown = {key: figures for key, figures in sums.items() if any(figures.values())}
    facts = {"today": today.isoformat(), "time_zone": snapshot.settings.finance.time_zone}
    return Report(CASH_FORECAST, facts, daily_rows(CASH_FORECAST, shown))
