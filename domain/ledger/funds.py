"""The funds rule, which decides every request that takes a merchant's money.

A refund draws on its own payment's pending or held money and then on the available balance.
Anything else draws on the available balance. A request is refused if that does not cover it, or if
pending, held and available together would fall below zero. A payout also counts the debts of the
merchant's other books, since each sub-account has a book of its own. What has already happened at
a provider, such as a chargeback, is booked whatever the balance. So is a refund for which the
platform says `allow_negative`.

Held money is in the merchant's reserve. Reserved money is set aside for refunds and payouts.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from domain.core.decision import Decision
from domain.core.money import format_money
from domain.core.refusals import conflict
from domain.ledger.chart import AVAILABLE, HELD, PENDING
from domain.ledger.journal import BookBalance, balance_id


class Funds(NamedTuple):
    """One book's pending, available and held balances in one currency."""

    pending: int = 0
    available: int = 0
    other_debts: int = 0
    """The debts of the merchant's other books. They count only against a payout."""
    held: int = 0

    @property
    def debt(self) -> int:
        return max(0, -(self.pending + self.held + self.available))

    @property
    def shortfall(self) -> int:
        """How far the payouts that are already reserved go beyond the merchant's funds."""
        return max(0, -self.available, -self._net)

    @property
    def _net(self) -> int:
        return self.pending + self.held + self.available - self.other_debts

    def limit(self, from_payment: int = 0) -> int:
        """Return the most that a request may take. A refund may also use `from_payment`, which
        is its payment's pending or held money.
        """
        return max(0, min(max(0, from_payment) + max(0, self.available), self._net))

    def require(self, what: str, amount: int, currency: str, from_payment: int = 0) -> None:
        if amount <= (limit := self.limit(from_payment)):
            return
        debts = {
            "on settled payments": -self.available,
            "on unsettled payments": -self.pending,
            "by the merchant's other accounts": self.other_debts,
        }
        owed = "".join(
            f" {format_money(debt, currency)} is owed {where}."
            for where, debt in debts.items()
            if debt > 0
        )
        raise conflict(
            "insufficient_funds",
            f"This {what} needs {format_money(amount, currency)}, and the merchant's funds cover "
            f"{format_money(limit, currency)}.{owed}",
        )


def funds_of(decision: Decision, book: str, currency: str, other_debts: int = 0) -> Funds:
    balance = decision.get(balance_id(book), BookBalance)
    pending, available = balance.owed(PENDING, currency), balance.owed(AVAILABLE, currency)
    return Funds(pending, available, other_debts, balance.owed(HELD, currency))


class MerchantFunds:
    """The funds of several books, which may have different writers, as they were last read."""

    def __init__(
        self, funds: Mapping[tuple[str, str], Funds], related: Mapping[str, Collection[str]]
    ) -> None:
        """`funds` is by book and currency. `related` gives each book its merchant's other books."""
        self._funds = dict(funds)
        self._related = related

    def of(self, book: str, currency: str, *, paying: str | None = None) -> Funds:
        """Money that goes to another of the merchant's books stays with it, so no debt counts."""
        others = self._related.get(book, ())
        debts = 0 if paying in others else sum(self._own(x, currency).debt for x in others)
        return self._own(book, currency)._replace(other_debts=debts)

    def release(self, book: str, currency: str, amount: int) -> None:
        """Count a reserved amount as available again."""
        own = self._own(book, currency)
        self._funds[book, currency] = own._replace(available=own.available + amount)

    def _own(self, book: str, currency: str) -> Funds:
        return self._funds.get((book, currency), Funds())
