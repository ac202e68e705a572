"""The proof of funds, the bank reconciliation, and the items that are outstanding in it."""

from collections.abc import Iterator
from datetime import date

from domain.bank.cash_book import RETURN, item_title
from domain.bank.funds import Proof
from domain.bank.matching import Item
from domain.core.values import Instant
from finance.proof_of_funds import outstanding, proof_at
from finance.reports.report import (
    ACCOUNT,
    CURRENCY,
    DATE,
    PROVIDER,
    Column,
    Layout,
    Report,
    Row,
    listed,
)
from finance.reports.snapshot import LedgerSnapshot
from projections.journal import END_OF_TIME


def _money(name: str, heading: str, meaning: str) -> Column:
    return Column(name, heading, meaning=meaning)


_COMING = _money(
    "on_its_way_in",
    "On its way in",
    "Receipts that the cash book has and no statement shows yet, such as a provider's payout.",
)
_GOING = _money(
    "on_its_way_out",
    "On its way out",
    "Payments that the cash book has and no statement shows yet.",
)

FUNDS = Layout(
    "funds",
    "Proof of funds",
    "Whether the money that is owed to merchants is there, in each currency. Cover is what is at "
    "the bank, on its way and at providers, less what belongs to others.",
    (
        CURRENCY,
        _money(
            "owed",
            "Owed",
            "The balances of the merchants that are in credit, all that is in payout, and what is "
            "on its way between two merchants.",
        ),
        _money("merchant_debts", "Merchants' debts", "What the others owe. It is never set off."),
        _money(
            "at_bank",
            "At bank",
            "By the last statements. Without a bank account in the settings, by the cash book.",
        ),
        _COMING,
        _GOING,
        _money("at_providers", "At providers", "Settled or not, with what they hold in reserve."),
        _money("suspense", "Suspense", "Such as surplus charges that are yet to be refunded."),
        _money(
            "unmatched_credits",
            "Unmatched credits",
            "Money that has come and that nothing explains yet. Unmatched debits are not set off.",
        ),
        _money("other_systems", "Other systems", "Their money on our providers' accounts."),
        _money("surplus", "Surplus", "Cover less what is owed."),
        _money(
            "converted",
            "Converted",
            "The part of a negative surplus that was converted, and is a surplus in another "
            "currency.",
        ),
        _money("shortfall", "Shortfall", "The rest of a negative surplus. It raises an alert."),
        Column(
            "statement_day",
            "Statements up to",
            "date",
            "The last day that every account has a statement for. If it is empty, the bank has "
            "not confirmed all of the money.",
        ),
    ),
)

BANK_RECONCILIATION = Layout(
    "bank_reconciliation",
    "Bank reconciliation",
    "Each bank account's balance, brought to the cash book's by what is on its way.",
    (
        CURRENCY,
        ACCOUNT,
        Column(
            "source",
            "Balance from",
            "code",
            "A statement, its entries if it gives no balance, or the opening balance. Without a "
            "bank account in the settings, or before its cut-over, the cash book itself.",
        ),
        Column("statement_day", "Statement of", "date"),
        Column("bank_balance", "Bank's balance"),
        _COMING,
        _GOING,
        _money(
            "booked_later",
            "Booked later",
            "What is dated up to this day but came after its close, so is booked on a later day.",
        ),
        Column("cash_book", "Cash book"),
        _money(
            "unexplained",
            "Unexplained",
            "What the bank has beyond that, as when a statement is missing. It should be zero.",
        ),
    ),
)

OUTSTANDING_ITEMS = Layout(
    "outstanding_items",
    "Outstanding bank items",
    "What the cash book has and no statement shows. For a past day, it follows the statements "
    "that have been imported by now.",
    (
        DATE,
        ACCOUNT,
        Column("kind", "Type", "text"),
        Column("source", "Source", "id"),
        PROVIDER,
        Column("reference", "Reference", "text"),
        CURRENCY,
        _money("amount", "Amount", "Positive when it is on its way in."),
    ),
)


def funds_rows(proof: Proof) -> Iterator[Row]:
    for funds in proof.funds:
        days = [
            each.statement_day
            for each in proof.accounts
            if each.currency == funds.currency and (":" in each.account or each.bank_balance)
        ]
        confirmed = min((day or "" for day in days), default="")
        yield dict(funds) | {"shortfall": funds.shortfall, "statement_day": confirmed or None}


def reconciliation_rows(proof: Proof) -> Iterator[Row]:
    for each in sorted(proof.accounts, key=lambda each: each.currency):
        yield dict(each) | {"unexplained": each.unexplained}


def item_row(item: Item) -> Row:
    source = item.id.removesuffix(RETURN)
    return item._asdict() | {"date": item.day, "kind": item_title(item.id), "source": source}


def _until(snapshot: LedgerSnapshot, day: date | None) -> Instant:
    return snapshot.calendar.end_of(day) if day else END_OF_TIME


async def funds(snapshot: LedgerSnapshot, day: date | None = None) -> Report:
    until = _until(snapshot, day)
    rows = funds_rows(await proof_at(snapshot, until))
    return Report(FUNDS, snapshot.as_of(until), listed(rows))


async def bank_reconciliation(snapshot: LedgerSnapshot, day: date | None = None) -> Report:
    until = _until(snapshot, day)
    rows = reconciliation_rows(await proof_at(snapshot, until))
    return Report(BANK_RECONCILIATION, snapshot.as_of(until), listed(rows))


async def outstanding_items(snapshot: LedgerSnapshot, day: date | None = None) -> Report:
    until = _until(snapshot, day)
    rows = map(item_row, await outstanding(snapshot, until))
    return Report(OUTSTANDING_ITEMS, {"at": snapshot.as_of(until)["at"]}, listed(rows))
