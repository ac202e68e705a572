"""What the bank says that our accounts hold, set against the cash book."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import date
from typing import NamedTuple

from psycopg import AsyncConnection

from domain.bank.chain import Chain, follow
from domain.bank.funds import BalanceSource, Reconciliation
from domain.bank.matching import Item
from domain.core.values import Instant
from domain.ledger import chart
from finance.reports.calendar import Calendar
from infra.settings.bank_accounts import BankAccountSettings
from projections import bank_queries

_Totals = Mapping[tuple[str, str], int]


class BankBalance(NamedTuple):
    source: BalanceSource
    amount: int = 0
    day: str | None = None


class BalanceHistory(NamedTuple):
    """One bank account's balance at any time."""

    name: str
    settings: BankAccountSettings
    chain: Chain
    stated_days: set[str]
    """The days for which the bank itself has given a balance."""

    @classmethod
    async def read(
        cls, house: AsyncConnection, name: str, settings: BankAccountSettings
    ) -> "BalanceHistory":
        links = await bank_queries.links(house, name)
        cut_over = settings.cut_over.isoformat() if settings.cut_over else None
        stated = {x.day.day for x in links if x.has_balances and x.status != "reversed"}
        return cls(name, settings, follow(links, cut_over, settings.opening_balance), stated)

    def before(self, until: Instant, calendar: Calendar) -> BankBalance:
        first_day, opening, days = self.chain
        if last := next((each for each in reversed(days) if each.effective_at < until), None):
            source: BalanceSource = "statement" if last.day in self.stated_days else "entries"
            return BankBalance(source, last.closing, last.day)
        if first_day and until <= calendar.start_of(date.fromisoformat(first_day)):
            return BankBalance("cash_book")
        if days or self.settings.opening_balance is not None:
            return BankBalance("opening_balance", opening)
        return BankBalance("no_statement")

    def latest(self) -> int | None:
        """None unless a statement or the settings have given a balance to start from."""
        if self.settings.opening_balance is None and not self.stated_days:
            return None
        return self.chain.days[-1].closing if self.chain.days else self.settings.opening_balance


def reconcile(
    balances: Mapping[tuple[str, str], BankBalance],
    outstanding: Iterable[Item],
    booked: _Totals,
    dated: _Totals,
) -> list[Reconciliation]:
    """One row for each bank account, and for each other part of the cash book that is in use.

    `booked` and `dated` are the accounts' totals by booking time and by effective time.
    """
    coming, going = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for item in outstanding:
        (coming if item.amount > 0 else going)[item.account, item.currency] += abs(item.amount)
    watched = {currency for (_, currency), each in balances.items() if each.source != "cash_book"}
    used = {key for part in (booked, dated, coming, going) for key, n in part.items() if n}
    rows = []
    for key in sorted({*balances, *(key for key in used if chart.is_cash(key[0]))}):
        account, currency = key
        cash = booked.get(key, 0)
        # What is in plain `bank` waits for the statement of one of that currency's accounts.
        awaited = account == chart.BANK and currency in watched
        source, amount, day = balances.get(
            key, BankBalance("no_statement" if awaited else "cash_book")
        )
        row = Reconciliation(
            account=account, currency=currency, source=source, bank_balance=cash, cash_book=cash
        )
        if source != "cash_book":
            row = row.model_copy(
                update={
                    "statement_day": day,
                    "bank_balance": amount,
                    "on_its_way_in": coming[key],
                    "on_its_way_out": going[key],
                    "booked_later": dated.get(key, 0) - cash,
                }
            )
        if cash or source != "cash_book" or key in balances:
            rows.append(row)
    return rows
