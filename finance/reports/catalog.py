"""The list of reports. The command line, the API and the console each offer all of it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Literal, NamedTuple

from domain.core.money import EXPONENTS
from domain.core.refusals import invalid
from domain.core.values import Instant
from domain.payouts.payout import Stage
from finance.reports import (
    balances,
    costs,
    erp,
    forecast,
    funds,
    journal,
    payouts,
    settlement,
    statements,
)
from finance.reports.beancount import beancount
from finance.reports.calendar import Span, parse_period, parse_span
from finance.reports.formats import RENDERERS, rendered
from finance.reports.report import Layout, Report, Writer
from finance.reports.snapshot import LedgerSnapshot

Parameter = Literal["first", "last", "period", "at", "merchant_id", "stage", "currency"]


class Selection(NamedTuple):
    """What somebody asks a report to cover, as they gave it."""

    first: str | None = None
    last: str | None = None
    period: str | None = None
    at: Instant | None = None
    merchant_id: str | None = None
    stage: Stage | None = None
    currency: str | None = None
    codes: Mapping[str, str] | None = None
    """Account codes to use instead of those in the settings."""

    @property
    def span(self) -> Span:
        return parse_span(self.first, self.last)

    @property
    def day(self) -> date | None:
        """The last day of `period`."""
        if self.period is None:
            return None
        if self.at is not None:
            raise invalid("invalid_request", "Give a period or a time (at), not both.", "period")
        return parse_period(self.period, "period").last_day

    @property
    def currency_code(self) -> str | None:
        if self.currency is not None and self.currency.upper() not in EXPONENTS:
            raise invalid("invalid_request", "currency: must be a code such as EUR", "currency")
        return self.currency and self.currency.upper()


_Export = Callable[[LedgerSnapshot, Selection], AsyncIterator[str]]


@dataclass(frozen=True)
class ReportType:
    """One report: what it is, what it can be asked for, and how it is made."""

    layout: Layout
    takes: tuple[Parameter, ...]
    make: Callable[[LedgerSnapshot, Selection], Awaitable[Report]]
    needs_merchant: bool = False
    exports: Mapping[str, _Export] = field(default_factory=dict)
    """The formats that only this report has."""

    @property
    def slug(self) -> str:
        return self.layout.name.replace("_", "-")

    @property
    def formats(self) -> tuple[str, ...]:
        return (*RENDERERS, *self.exports)

    def writer(self, selection: Selection, form: str) -> Writer:
        if form in self.exports:
            return lambda snapshot: self.exports[form](snapshot, selection)
        return rendered(lambda snapshot: self.make(snapshot, selection), form)


def _import_file(layout: erp.ImportLayout) -> _Export:
    return lambda books, asked: layout.write(books, asked.span, asked.currency_code, asked.codes)


_DAYS: tuple[Parameter, ...] = ("first", "last")

REPORTS = {
    report.slug: report
    for report in (
        ReportType(
            balances.TRIAL_BALANCE,
            ("period", "at"),
            lambda books, asked: balances.trial_balance(books, asked.day or asked.at),
        ),
        ReportType(
            erp.JOURNAL_SUMMARY,
            (*_DAYS, "currency"),
            lambda books, asked: erp.journal_summary(
                books, asked.span, asked.currency_code, asked.codes
            ),
            exports={name: _import_file(layout) for name, layout in erp.IMPORT_LAYOUTS.items()},
        ),
        ReportType(
            journal.JOURNAL,
            _DAYS,
            lambda books, asked: journal.postings(books, asked.span, asked.codes),
            exports={"beancount": lambda books, asked: beancount(books, asked.span, asked.codes)},
        ),
        ReportType(
            statements.MERCHANT_BALANCES,
            ("period",),
            lambda books, asked: statements.merchant_balances(books, asked.day),
        ),
        ReportType(
            statements.STATEMENT,
            ("merchant_id", *_DAYS),
            lambda books, asked: statements.statement(books, asked.merchant_id or "", asked.span),
            needs_merchant=True,
        ),
        ReportType(
            statements.STATEMENT_TOTALS,
            ("merchant_id", *_DAYS),
            lambda books, asked: statements.statement_totals(
                books, asked.merchant_id or "", asked.span
            ),
            needs_merchant=True,
        ),
        ReportType(
            payouts.PAYOUTS,
            ("merchant_id", "stage"),
            lambda books, asked: payouts.payouts(books, asked.merchant_id, asked.stage),
        ),
        ReportType(
            settlement.RECONCILIATION,
            _DAYS,
            lambda books, asked: settlement.reconciliation(books, asked.span),
        ),
        ReportType(funds.FUNDS, ("period",), lambda books, asked: funds.funds(books, asked.day)),
        ReportType(
            funds.BANK_RECONCILIATION,
            ("period",),
            lambda books, asked: funds.bank_reconciliation(books, asked.day),
        ),
        ReportType(
            funds.OUTSTANDING_ITEMS,
            ("period",),
            lambda books, asked: funds.outstanding_items(books, asked.day),
        ),
        ReportType(forecast.CASH_FORECAST, (), lambda books, _: forecast.cash_forecast(books)),
        ReportType(costs.PROVIDERS, _DAYS, lambda books, asked: costs.providers(books, asked.span)),
        ReportType(
            costs.FAILOVER,
            ("merchant_id", *_DAYS),
            lambda books, asked: costs.failover(books, asked.span, asked.merchant_id),
        ),
        ReportType(costs.FRAUD, _DAYS, lambda books, asked: costs.fraud(books, asked.span)),
    )
}
