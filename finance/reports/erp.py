"""The journal summed by day and account, and its layouts for Xero and QuickBooks Online.

Each day is one balanced journal, with a line for each account's net movement.
"""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from domain.core.money import major_units
from domain.core.refusals import invalid
from domain.ledger.chart import is_cash
from domain.operations.wording import account_title
from finance.reports.calendar import Span
from finance.reports.formats import csv_text
from finance.reports.journal import ACCOUNT_CODE, BANK_CLEARING, account_codes, look_up
from finance.reports.report import (
    ACCOUNT,
    CREDIT,
    CURRENCY,
    DATE,
    DEBIT,
    Layout,
    Report,
    listed,
)
from finance.reports.snapshot import LedgerSnapshot
from infra.settings.finance import FinanceSettings

JOURNAL_SUMMARY = Layout(
    "journal_summary",
    "Journal summary",
    "Each account's net movement on each day, for your accounting system. Every day balances in "
    "each currency. A day can still change until it is closed.",
    (DATE, CURRENCY, ACCOUNT, ACCOUNT_CODE, DEBIT, CREDIT),
)


class DayJournal(NamedTuple):
    """One day's movements in one currency."""

    day: date
    currency: str
    amounts: Mapping[str, int]
    """Debits less credits, by account. None is zero."""
    is_closed: bool

    @property
    def narration(self) -> str:
        state = "" if self.is_closed else " (day not closed)"
        return f"Counterfoil {self.currency} {self.day}{state}"


async def day_journals(
    snapshot: LedgerSnapshot, span: Span, currency: str | None = None
) -> list[DayJournal]:
    sums: dict[tuple[str, date], Counter[str]] = defaultdict(Counter)
    async for day, _, (account, in_currency, amount) in snapshot.daily_sums(span):
        if currency in (None, in_currency):
            sums[in_currency, day][account] += amount
    calendar = snapshot.calendar
    return [
        DayJournal(day, in_currency, moved, calendar.end_of(day) <= calendar.open_from)
        for (in_currency, day), amounts in sorted(sums.items())
        if (moved := {account: net for account, net in sorted(amounts.items()) if net})
    ]


async def journal_summary(
    snapshot: LedgerSnapshot,
    span: Span,
    currency: str | None = None,
    codes: Mapping[str, str] | None = None,
) -> Report:
    journals = await day_journals(snapshot, span, currency)
    codes = await account_codes(snapshot, codes)
    rows = listed(
        {
            "date": journal.day.isoformat(),
            "currency": journal.currency,
            "account": account,
            "account_code": codes.get(account),
            "debit": amount if amount > 0 else None,
            "credit": -amount if amount < 0 else None,
        }
        for journal in journals
        for account, amount in journal.amounts.items()
    )
    closed = snapshot.calendar.bounds(span)[1] <= snapshot.calendar.open_from
    facts = {"currency": currency, **snapshot.covering(span), "closed": closed}
    return Report(JOURNAL_SUMMARY, facts, rows)


class _Line(NamedTuple):
    journal: DayJournal
    description: str
    their_account: str
    amount: int

    def figure(self, sign: int = 1) -> str:
        return f"{major_units(sign * self.amount, self.journal.currency):f}"


def _xero_row(line: _Line, settings: FinanceSettings) -> Sequence[str]:
    # With the month by name, the date reads the same in every region.
    day = f"{line.journal.day:%d %b %Y}"
    booking = line.their_account, settings.xero_tax_rate, line.figure()
    return line.journal.narration, day, line.description, *booking


def _quickbooks_row(line: _Line, settings: FinanceSettings) -> Sequence[str]:
    journal = line.journal
    # A day always has the same number, so that QuickBooks can notice a second import of it.
    number = f"CF-{journal.day:%Y%m%d}-{journal.currency}"
    order = {"MM/DD/YYYY": "%m/%d/%Y", "DD/MM/YYYY": "%d/%m/%Y"}[settings.quickbooks_date_format]
    sides = (line.figure(), "") if line.amount > 0 else ("", line.figure(-1))
    memo = f"{line.description}: {journal.narration}"
    return number, f"{journal.day:{order}}", line.their_account, *sides, memo, journal.currency


class ImportLayout(NamedTuple):
    """How one accounting system wants its journals."""

    title: str
    headings: tuple[str, ...]
    row: Callable[[_Line, FinanceSettings], Sequence[str]]
    most_lines: int
    """In one file, with the headings."""
    setting: str
    """The table of the settings that says what the system calls each account."""
    takes_bank_accounts: bool

    def files(self, journals: Sequence[DayJournal]) -> Iterator[list[DayJournal]]:
        """Divide journals into files that have one currency, whole days and few enough lines."""
        file: list[DayJournal] = []
        lines = 1
        for journal in journals:
            lines += len(journal.amounts)
            if file and (journal.currency != file[0].currency or lines > self.most_lines):
                yield file
                file, lines = [], 1 + len(journal.amounts)
            file.append(journal)
        if file:
            yield file

    async def accounts(
        self,
        snapshot: LedgerSnapshot,
        journals: Sequence[DayJournal],
        given: Mapping[str, str] | None = None,
    ) -> dict[str, str]:
        """What the system calls each account of these journals."""
        table = getattr(snapshot.settings.finance, self.setting) if given is None else given
        used = {account for journal in journals for account in journal.amounts}
        cash = set(filter(is_cash, used))
        if cash and (BANK_CLEARING in table or not self.takes_bank_accounts):
            used = used - cash | {BANK_CLEARING}
        found = await look_up(snapshot, used, table, self.setting)
        return (
            found | dict.fromkeys(cash, found[BANK_CLEARING]) if BANK_CLEARING in found else found
        )

    async def write(
        self,
        snapshot: LedgerSnapshot,
        span: Span,
        currency: str | None = None,
        codes: Mapping[str, str] | None = None,
    ) -> AsyncIterator[str]:
        journals = await day_journals(snapshot, span, currency)
        accounts = await self.accounts(snapshot, journals, codes)
        if len(files := list(self.files(journals))) > 1:
            parts = "; ".join(f"{f[0].currency} from {f[0].day} to {f[-1].day}" for f in files)
            detail = (
                f"A file for {self.title} holds one currency and up to {self.most_lines:,} lines. "
                f"Export each of these by itself: {parts}."
            )
            raise invalid("several_files_needed", detail)
        lines = (
            _Line(journal, account_title(account), accounts[account], amount)
            for journal in journals
            for account, amount in journal.amounts.items()
        )
        settings = snapshot.settings.finance
        yield csv_text([self.headings, *(self.row(line, settings) for line in lines)])


IMPORT_LAYOUTS = {
    "xero": ImportLayout(
        "Xero",
        ("*Narration", "*Date", "Description", "*AccountCode", "*TaxRate", "*Amount"),
        _xero_row,
        most_lines=300,
        setting="account_codes",
        takes_bank_accounts=False,
    ),
    "quickbooks": ImportLayout(
        "QuickBooks Online",
        (
            *("Journal No.", "Journal Date", "Account Name"),
            *("Debits", "Credits", "Description", "Currency"),
        ),
        _quickbooks_row,
        most_lines=1_000,
        setting="account_names",
        takes_bank_accounts=True,
    ),
}
