"""What merchants are owed: one merchant's statement, and every merchant's balance."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from datetime import date
from functools import partial

from psycopg import AsyncConnection

from domain.core.values import Instant
from domain.ledger.chart import MERCHANT_ACCOUNTS, PLATFORM_FEES
from domain.ledger.funds import Funds
from finance.reports.calendar import Span
from finance.reports.report import (
    CURRENCY,
    DATE,
    ENTRY_KIND,
    MERCHANT_ID,
    MERCHANT_NAME,
    ORIGIN,
    TOTAL,
    Column,
    Layout,
    Report,
    Row,
    added,
    listed,
)
from finance.reports.snapshot import LedgerSnapshot, Rows
from projections import journal
from projections.journal import END_OF_TIME, Totals
from projections.ledger import Balance

_GROSS = Column("gross", "Gross", meaning="The amount before fees.")
_FEE = Column("fee", "Fees", meaning="The platform's fee. It is negative when given back.")
_NET = Column("net", "Net", meaning="Gross less fees: what the balance changed by.")
_PARTS = (
    Column("pending", "Pending", meaning="Captured, and not yet settled by the provider."),
    Column("available", "Available", meaning="Settled, and free to be paid out."),
    Column("reserved", "In payout", meaning="Payouts and refunds requested, and not yet paid."),
    added(Column("held", "Held", meaning="In a rolling or fixed reserve.")),
)
_BALANCE = Column("balance", "Balance", meaning="Pending, available, in payout and held together.")

STATEMENT = Layout(
    "statement",
    "Merchant statement",
    "One merchant's opening balance, every entry that was booked in these days, and its closing "
    "balance. What providers charge the platform is left out.",
    (
        *(DATE, ENTRY_KIND, *ORIGIN, CURRENCY),
        *(added(_GROSS), _FEE, added(_NET), *_PARTS, _BALANCE),
    ),
)
STATEMENT_TOTALS = Layout(
    "statement_totals",
    "Statement totals",
    "One merchant's gross, fees and net in these days, with a row for each type of entry.",
    (CURRENCY, ENTRY_KIND, _GROSS, _FEE, _NET),
)
MERCHANT_BALANCES = Layout(
    "merchant_balances",
    "Balances by merchant",
    "What each merchant is owed, and what it owes. A debt is never set off against another "
    "merchant, sub-account or currency. Merchants without a balance are left out.",
    (
        *(MERCHANT_ID, MERCHANT_NAME, CURRENCY, *_PARTS),
        Column("owed", "Owed to merchant", meaning="Its money, with what is in payout."),
        Column(
            "debt",
            "Owed by merchant",
            meaning="How far pending, held and available together are below zero.",
        ),
    ),
)


async def _book_totals(snapshot: LedgerSnapshot, book: str, until: Instant) -> Totals:
    """Unlike `LedgerSnapshot.totals`, it keeps accounts that have come back to zero."""
    rows = snapshot.rows(lambda shard: journal.totals_by_book(shard, until, book), book)
    return {(row["account"], row["currency"]): int(row["amount"]) async for row in rows}


def _currencies(totals: Totals) -> list[str]:
    return sorted({currency for account, currency in totals if account in MERCHANT_ACCOUNTS})


def _parts(totals: Totals, currency: str) -> dict[str, int]:
    return {
        part: -totals.get((account, currency), 0) for account, part in MERCHANT_ACCOUNTS.items()
    }


async def balances_on(snapshot: LedgerSnapshot, book: str, day: date) -> list[Balance]:
    """A merchant's balances at the end of a day, as its statement shows them."""
    totals = await _book_totals(snapshot, book, snapshot.calendar.end_of(day))
    return [Balance(currency, **_parts(totals, currency)) for currency in _currencies(totals)]


def _movements(postings: Iterable[tuple[str, str, int]]) -> Iterator[Row]:
    """What some postings mean for their merchant, with a row for each currency."""
    credits: dict[str, Counter[str]] = defaultdict(Counter)
    for account, currency, amount in postings:
        if account in MERCHANT_ACCOUNTS or account == PLATFORM_FEES:
            credits[currency][account] -= amount
    for currency, credited in credits.items():
        parts = {part: credited[account] for account, part in MERCHANT_ACCOUNTS.items()}
        fee, net = credited[PLATFORM_FEES], sum(parts.values())
        yield {"currency": currency, "gross": net + fee, "fee": fee, "net": net, **parts}


async def _facts(snapshot: LedgerSnapshot, book: str, span: Span) -> Row:
    merchant = await snapshot.merchant(book)
    return {"merchant_id": book, "merchant_name": merchant.profile.name, **snapshot.covering(span)}


async def statement(snapshot: LedgerSnapshot, book: str, span: Span) -> Report:
    facts = await _facts(snapshot, book, span)
    return Report(STATEMENT, facts, _statement_rows(snapshot, book, span))


async def _statement_rows(snapshot: LedgerSnapshot, book: str, span: Span) -> AsyncIterator[Row]:
    since, until = snapshot.calendar.bounds(span)
    opening = await snapshot.totals(since, book)
    closing = await _book_totals(snapshot, book, until)
    running = Counter[str]()
    for currency in _currencies(closing):
        row = _balance_row("opening_balance", span.first_day, opening, currency)
        running[currency] = row["balance"]
        yield row
    async for entry in snapshot.entries(span, book):
        for moved in _movements(entry["postings"]):
            running[moved["currency"]] += moved["net"]
            balance = running[moved["currency"]]
            yield {**entry, **moved, "date": entry["day"].isoformat(), "balance": balance}
    for currency in _currencies(closing):
        yield _balance_row("closing_balance", span.last_day, closing, currency)


def _balance_row(kind: str, day: date | None, totals: Totals, currency: str) -> Row:
    parts = _parts(totals, currency)
    row = {"date": day and day.isoformat(), "kind": kind, "currency": currency}
    return {**row, **parts, "balance": sum(parts.values())}


async def statement_totals(snapshot: LedgerSnapshot, book: str, span: Span) -> Report:
    facts = await _facts(snapshot, book, span)
    sums: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    async for _, kind, posting in snapshot.daily_sums(span, book):
        for moved in _movements([posting]):
            figures = {name: moved[name] for name in ("gross", "fee", "net")}
            sums[moved["currency"]][kind].update(figures)
    rows: list[Row] = []
    for currency, kinds in sorted(sums.items()):
        total = Counter(gross=0, fee=0, net=0)
        for kind, of_kind in sorted(kinds.items()):
            # Some kinds only move money between the parts of a merchant's balance.
            if any(of_kind.values()):
                rows.append({"currency": currency, "kind": kind, **of_kind})
                total.update(of_kind)
        rows.append({"currency": currency, "kind": TOTAL, **total})
    return Report(STATEMENT_TOTALS, facts, listed(rows))


async def merchant_balances(snapshot: LedgerSnapshot, day: date | None = None) -> Report:
    until = snapshot.calendar.end_of(day) if day else END_OF_TIME
    return Report(MERCHANT_BALANCES, snapshot.as_of(until), _balance_rows(snapshot, until))


async def _by_name(snapshot: LedgerSnapshot, until: Instant, shard: AsyncConnection) -> Rows:
    rows = snapshot.texts.reveal_each(journal.merchant_balances(shard, until), "merchant_name")
    for row in sorted([row async for row in rows], key=lambda row: row["merchant_name"] or ""):
        yield row


async def _balance_rows(snapshot: LedgerSnapshot, until: Instant) -> AsyncIterator[Row]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    async for row in snapshot.rows(partial(_by_name, snapshot, until)):
        figures = _owed_and_debt({part: int(row[part]) for part in MERCHANT_ACCOUNTS.values()})
        if any(figures.values()):
            totals[row["currency"]].update(figures)
            yield row | figures
    for currency, total in sorted(totals.items()):
        yield {"merchant_id": TOTAL, "currency": currency, **total}


def _owed_and_debt(parts: Mapping[str, int]) -> dict[str, int]:
    """A payout under way is owed in full, even to a merchant who has since run into debt."""
    debt = Funds(parts["pending"], parts["available"], held=parts["held"]).debt
    return {**parts, "owed": sum(parts.values()) + debt, "debt": debt}
