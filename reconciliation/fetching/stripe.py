"""Fetches Stripe's balance transactions an hour at a time, and then each payout's list of them.

An hour is read again until it is over and none of its transactions is pending. They are written as
Stripe's own itemized report, so a line has the same identity as in any export.
"""

import csv
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

from domain.core.money import major_units
from domain.core.values import DAY, HOUR, MINUTE, SECOND, Instant, to_datetime
from domain.settlement.provider_accounts import DescribeProviderAccount
from infra.providers.amounts import AmountError
from infra.providers.stripe.balance import Balance, Payout, Source, Transaction
from infra.providers.stripe.objects import UNITS
from infra.providers.wire import token
from projections import settlement_files
from projections.settlement_queries import UnsettledItems
from reconciliation.fetching.fetcher import Fetcher, FetchError, Reading
from reconciliation.fetching.queue import LISTED_WITHIN, FetchQueue
from reconciliation.importing.line_poster import LinePoster, end_of_day

LINES_PER_FILE = 20_000
MAX_DAYS_BACK = 400

_LONGEST_POLL = 10 * MINUTE
_COLUMNS = (
    *("balance_transaction_id", "created_utc", "available_on_utc", "reporting_category"),
    *("currency", "gross", "fee", "net", "customer_facing_amount", "customer_facing_currency"),
    *("source_id", "charge_id", "payment_intent_id", "payment_metadata[payment_id]"),
    *("payment_metadata[reference]", "refund_metadata[reference]"),
    *("automatic_payout_id", "automatic_payout_effective_at_utc"),
)


class StripeFetcher(Fetcher):
    def __init__(self, poster: LinePoster, queue: FetchQueue, balance: Balance) -> None:
        super().__init__(poster, queue)
        self._balance = balance
        self._planned_until: Instant = 0

    async def aclose(self) -> None:
        await self._balance.close()

    async def plan(self) -> None:
        now = self.poster.clock()
        if now >= self._planned_until:
            last = await self.queue.last_hour()
            since = await self._first_time(now) if last is None else last
            await self.queue.add("hour", _hours(since, now), now)
            self._planned_until = now // HOUR * HOUR + HOUR

    async def read_again_from(self, day: date) -> None:
        await self.plan()
        since, now = self._start_of(day), self.poster.clock()
        await self.queue.add("hour", _hours(since, now), now, again=True)
        await self.queue.read_payouts_again(since, now)

    def _start_of(self, day: date) -> Instant:
        day_before = date.fromordinal(day.toordinal() - 1).isoformat()
        return end_of_day(day_before, self.poster.settings.finance.time_zone) + 1

    async def _first_time(self, now: Instant) -> Instant:
        """Begin where the files or the opening balances end, or with what is still unsettled."""
        poster = self.poster
        async with poster.shards.house() as connection:
            file = await settlement_files.latest(connection, poster.provider)
        account = await poster.bus.submit(DescribeProviderAccount(provider=poster.provider))
        day = max((file or {}).get("last_day") or "", account.cut_over or "")
        oldest = partial(UnsettledItems(poster.provider, ()).older, until=now, most=1)
        times = [each.recorded_at - LISTED_WITHIN for each in await poster.shards.rows(oldest)]
        if day:
            # A file's last day may be in another zone, or be incomplete.
            times.append(self._start_of(date.fromisoformat(day)) - (DAY if file else 0))
        return max(min([now, *times]), now - MAX_DAYS_BACK * DAY)

    async def read(self, reading: Reading) -> Instant | None:
        if reading.fetch.kind == "payout":
            return await self._read_payout(reading)
        since, now = reading.fetch.since, reading.began_at
        name = f"balance_transactions_{reading.fetch.id.replace(':', '')}.csv"
        due_at = await self._take_all(reading, name, self._balance.created(since, since + HOUR))
        if now < (complete_at := since + HOUR + LISTED_WITHIN):
            return min(now + self.interval, complete_at, due_at or complete_at)
        return due_at

    async def _read_payout(self, reading: Reading) -> Instant | None:
        payout = await self._balance.payout(reading.fetch.id)
        if payout.reconciliation_status == "in_progress":
            return reading.began_at + min(self.interval, _LONGEST_POLL)
        if payout.reconciliation_status != "completed":
            return None
        own, name = payout.balance_transaction, f"payout_{payout.id}.csv"
        lines = (each async for each in self._balance.paid_out_by(payout.id) if each.id != own.id)
        return await self._take_all(reading, name, lines, payout)

    async def _take_all(
        self,
        reading: Reading,
        name: str,
        transactions: AsyncIterator[Transaction],
        payout: Payout | None = None,
    ) -> Instant | None:
        """Import those that are available. Returns when the first of the others should be."""
        now, part = reading.began_at, list[Transaction]()
        due_at: Instant | None = None
        async for each in transactions:
            available_at = each.available_on * SECOND
            if each.status == "pending" or available_at > now:
                if available_at <= now:
                    available_at = now + min(self.interval, _LONGEST_POLL)
                due_at = min(due_at or available_at, available_at)
                continue
            part.append(each)
            if len(part) == LINES_PER_FILE:
                await self._take_part(reading, name, part, payout)
                part = []
        if payout and due_at is None:
            # Its own line has the payout's sum checked, so it must not come before any other.
            part.insert(0, payout.balance_transaction)
        if part:
            await self._take_part(reading, name, part, payout)
        return due_at

    async def _take_part(
        self, reading: Reading, name: str, newest_first: list[Transaction], payout: Payout | None
    ) -> None:
        write_report(reading.folder / name, newest_first[::-1], payout)
        await self.take(reading, reading.folder / name)
        payouts = {
            each.source.id: each.created * SECOND
            for each in newest_first
            if isinstance(each.source, Source) and each.source.automatic
        }
        await self.queue.add("payout", payouts, reading.began_at)


def _hours(since: Instant, now: Instant) -> dict[str, Instant]:
    starts = range(since // HOUR * HOUR, now + 1, HOUR)
    return {f"{to_datetime(start):%Y-%m-%dT%H:%M}Z": start for start in starts}


def write_report(path: Path, transactions: Sequence[Transaction], payout: Payout | None) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for each in transactions:
            try:
                writer.writerow(_row(each, payout))
            except AmountError as error:
                raise FetchError(f"{each.id} in {each.currency} cannot be read: {error}.") from None


def _row(transaction: Transaction, payout: Payout | None) -> tuple[str | None, ...]:
    currency, given = transaction.currency, transaction.source
    source = given if isinstance(given, Source) else Source.model_construct(id=given or "")
    payment_id, reference = (_metadata(source, name) for name in ("payment_id", "reference"))
    own_arrival = source.arrival_date if transaction.reporting_category == "payout" else None
    arrival = payout.arrival_date if payout else own_arrival
    return (
        transaction.id,
        _time(transaction.created),
        _time(transaction.available_on),
        transaction.reporting_category,
        currency,
        *(_amount(n, currency) for n in (transaction.amount, transaction.fee, transaction.net)),
        *_presentment(transaction, source),
        source.id,
        source.id if source.object == "charge" else source.charge,
        source.payment_intent,
        payment_id,
        reference if source.object == "charge" else None,
        reference if source.object == "refund" else None,
        payout.id if payout else None,
        _time(arrival) if arrival else None,
    )


def _metadata(source: Source, name: str) -> str | None:
    """Another system's reference may be any text. The reader keeps only what has an id's form."""
    text = (source.metadata or {}).get(name) or ""
    return text if token(text.replace("/", "_").replace("#", "_")) else None


def _presentment(transaction: Transaction, source: Source) -> tuple[str | None, str | None]:
    """What the shopper paid or got back, if one of the source's amounts converts to this line's.

    None does for one of a charge's several captures, which the line then settles by its ids.
    """
    currency, rate, gross = source.currency, transaction.exchange_rate, abs(transaction.amount)
    if currency and rate and currency != transaction.currency:
        for amount in filter(None, (source.amount_captured, source.amount)):
            # The rate is rounded to a few digits.
            if abs(amount * rate - gross) <= 1 + gross * Decimal("0.0001"):
                with suppress(AmountError):
                    return _amount(amount, currency), currency
    return None, None


def _amount(value: int, currency: str) -> str:
    return f"{major_units(UNITS.from_wire(value, currency), currency):f}"


def _time(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
