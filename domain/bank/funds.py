"""Proof of funds: whether the money that is owed to merchants is really there.

A close freezes one, and an audit works it out again from the log. So what a figure counts can
change only together with a new topic for the frozen proof.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal

from domain.core.values import Value
from domain.ledger import chart

BalanceSource = Literal[
    "statement",
    # The statement gives no balance, so its entries were added to the balance before.
    "entries",
    "opening_balance",
    # Statements are expected and none has come, so nothing is known to be at the bank.
    "no_statement",
    # No bank account is configured for it, or the day is before the cut-over.
    "cash_book",
]

OWN_FUNDS = (chart.PENDING, chart.AVAILABLE, chart.HELD)
"""These together say whether a merchant is in debt. What is in payout is owed regardless."""

_AT_PROVIDERS = tuple(
    group.prefix
    for group in (
        chart.receivable,
        chart.provider_settled,
        chart.provider_reserve,
        chart.provider_transfers,
    )
)


@dataclass
class LedgerFigures:
    """What a proof of funds takes from the journal, at one time."""

    totals: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Debits less credits, by account and currency."""
    credit_balances: Counter[str] = field(default_factory=Counter)
    """By currency, over the books whose `OWN_FUNDS` are in credit."""
    unmatched_credits: Counter[str] = field(default_factory=Counter)
    """By currency, over the unmatched lines and entries that brought money in."""


class Reconciliation(Value):
    """One part of the cash book, set against what the bank says of it."""

    account: str
    currency: str
    source: BalanceSource
    statement_day: str | None = None
    bank_balance: int
    on_its_way_in: int = 0
    on_its_way_out: int = 0
    booked_later: int = 0
    """It is dated before this time, but came after a close, so the books have it on a later day."""
    cash_book: int

    @property
    def unexplained(self) -> int:
        """Positive when the bank has more than the books account for."""
        on_its_way = self.on_its_way_in - self.on_its_way_out
        return self.bank_balance + on_its_way - self.booked_later - self.cash_book


class CurrencyProof(Value):
    """The proof for one currency. `finance.reports.funds` says what each figure counts."""

    currency: str
    owed: int
    merchant_debts: int
    at_bank: int
    on_its_way_in: int
    on_its_way_out: int
    at_providers: int
    suspense: int
    unmatched_credits: int
    other_systems: int
    surplus: int
    converted: int = 0

    @property
    def cover(self) -> int:
        return self.owed + self.surplus

    @property
    def shortfall(self) -> int:
        return max(0, -self.surplus - self.converted)


class Proof(Value):
    funds: tuple[CurrencyProof, ...]
    accounts: tuple[Reconciliation, ...]


def prove(ledger: LedgerFigures, accounts: Sequence[Reconciliation]) -> Proof:
    totals: dict[str, dict[str, int]] = {each.currency: {} for each in accounts}
    for (account, currency), amount in ledger.totals.items():
        if amount:
            totals.setdefault(currency, {})[account] = amount
    # One merchant's credit and another's debt can leave every total at zero.
    currencies = {*totals, *+ledger.credit_balances, *+ledger.unmatched_credits}
    funds = [
        _funds(code, totals.get(code, {}), ledger, [x for x in accounts if x.currency == code])
        for code in sorted(currencies)
    ]
    traded = {each.currency: ledger.totals[chart.FX, each.currency] for each in funds}
    return Proof(funds=tuple(_with_conversions(funds, traded)), accounts=tuple(accounts))


def _funds(
    currency: str,
    totals: Mapping[str, int],
    ledger: LedgerFigures,
    accounts: Sequence[Reconciliation],
) -> CurrencyProof:
    in_credit = ledger.credit_balances[currency]
    # What is on its way between two merchants is owed to one of them.
    owed = in_credit - totals.get(chart.RESERVED, 0) - totals.get(chart.IN_TRANSIT, 0)
    at_bank = sum(each.bank_balance for each in accounts)
    coming = sum(each.on_its_way_in + max(0, -each.booked_later) for each in accounts)
    going = sum(each.on_its_way_out + max(0, each.booked_later) for each in accounts)
    at_providers = sum(n for name, n in totals.items() if name.startswith(_AT_PROVIDERS))
    suspense = max(0, -totals.get(chart.SUSPENSE, 0))
    # Money at the bank that no entry explains may be anybody's.
    unexplained = max(0, sum(each.unexplained for each in accounts))
    unmatched = ledger.unmatched_credits[currency] + unexplained
    others = sum(max(0, -n) for name, n in totals.items() if chart.other_system.name_in(name))
    return CurrencyProof(
        currency=currency,
        owed=owed,
        merchant_debts=in_credit + sum(totals.get(name, 0) for name in OWN_FUNDS),
        at_bank=at_bank,
        on_its_way_in=coming,
        on_its_way_out=going,
        at_providers=at_providers,
        suspense=suspense,
        unmatched_credits=unmatched,
        other_systems=others,
        surplus=at_bank + coming - going + at_providers - suspense - unmatched - others - owed,
    )


def _with_conversions(
    funds: Sequence[CurrencyProof], traded: Mapping[str, int]
) -> Iterable[CurrencyProof]:
    """What was converted explains a shortfall only as far as its proceeds are still there.

    The books have no rates by which to weigh several currencies that it went into, so the one with
    the smallest part left decides.
    """
    left = min(
        (
            min(Fraction(max(0, each.surplus), -traded[each.currency]), Fraction(1))
            for each in funds
            if traded[each.currency] < 0
        ),
        default=Fraction(0),
    )
    for each in funds:
        converted = max(0, min(-each.surplus, int(traded[each.currency] * left)))
        yield each.model_copy(update={"converted": converted})
