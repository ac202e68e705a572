"""The chart of accounts. Nothing can be posted to an account that is not defined here."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, NewType

Account = NewType("Account", str)
"""An account's stored name. Reading a log does not check it, so that old entries always load."""

AccountType = Literal["asset", "liability", "equity", "income", "expense"]


class Definition(NamedTuple):
    """One row of the chart."""

    type: AccountType
    title: str
    """What an accountant would call it. `{}` stands for the provider or the other system."""
    is_merchants: bool = False
    """Each merchant has its own. The other accounts are the platform's, summed over all books."""

    @property
    def normal_side(self) -> Literal["debit", "credit"]:
        return "debit" if self.type in ("asset", "expense") else "credit"


@dataclass(frozen=True)
class AccountGroup:
    """One account for each provider, bank account or other system, such as `bank:main`."""

    prefix: str

    def __call__(self, name: str) -> Account:
        return Account(self.prefix + name)

    def name_in(self, account: str) -> str | None:
        """Return the provider or system that an account is for, if it is in this group."""
        return account.removeprefix(self.prefix) if account.startswith(self.prefix) else None


CHART: dict[str, Definition] = {}
"""By an account's stored name, or by the prefix of its group."""


def _account(name: str, type: AccountType, title: str, *, is_merchants: bool = False) -> Account:
    CHART[name] = Definition(type, title, is_merchants)
    return Account(name)


def _group(name: str, type: AccountType, title: str) -> AccountGroup:
    return AccountGroup(_account(f"{name}:", type, title))


PENDING = _account("merchant_pending", "liability", "Due to merchant, pending", is_merchants=True)
AVAILABLE = _account("merchant_available", "liability", "Due to merchant", is_merchants=True)
RESERVED = _account(
    "merchant_reserved", "liability", "Refunds and payouts payable", is_merchants=True
)
HELD = _account("merchant_held", "liability", "Due to merchant, held", is_merchants=True)
PLATFORM_FEES = _account("platform_fees", "income", "Fee income")
PLATFORM_CREDITS = _account("platform_credits", "expense", "Credits to merchants")
IN_TRANSIT = _account("in_transit", "liability", "In transit between merchants")
receivable = _group("provider_receivable", "asset", "Due from {}")
provider_settled = _group("provider_settled", "asset", "Settled balance at {}")
provider_fees = _group("provider_fees", "expense", "Processing fees, {}")
provider_reserve = _group("provider_reserve", "asset", "Reserve held by {}")
provider_transfers = _group("provider_transfers", "asset", "Funds in transit at {}")
BANK = _account("bank", "asset", "Cash at bank")
bank = _group("bank", "asset", "Cash at bank, {}")
BANK_FEES = _account("bank_fees", "expense", "Bank charges")
INTEREST = _account("interest", "income", "Interest")
SUSPENSE = _account("suspense", "liability", "Suspense")
unmatched = _group("unmatched", "liability", "Unmatched items, {}")
other_system = _group("other_system", "liability", "Due to {}")
FX = _account("fx", "equity", "Currency trading")
WRITE_OFFS = _account("write_offs", "expense", "Write-offs")
ADJUSTMENTS = _account("adjustments", "expense", "Adjustments")
OPENING_BALANCES = _account("opening_balances", "equity", "Opening balance equity")

MERCHANT_ACCOUNTS = {
    name: name.removeprefix("merchant_") for name in CHART if CHART[name].is_merchants
}
"""Each of a merchant's accounts, with the name of its balance in the API and in reports."""


@lru_cache(maxsize=1_024)
def definition_of(account: str) -> Definition | None:
    group, colon, name = account.partition(":")
    return None if colon and not name else CHART.get(group + colon)


def cash_account(bank_account: str | None) -> Account:
    """Return a bank account's part of the cash book. `bank` has what belongs to none."""
    return bank(bank_account) if bank_account else BANK


def is_cash(account: str) -> bool:
    return account == BANK or account.startswith(bank.prefix)


def adjustable_accounts(provider: str) -> list[Account]:
    """List the accounts that a person may name in an adjustment, apart from other systems'.

    Most of the rest are control accounts. They must stay equal to something else, such as the
    unsettled items, the open cases or the payments' pending money.
    """
    groups = (provider_fees, provider_reserve, provider_transfers)
    return [AVAILABLE, ADJUSTMENTS, BANK, FX, OPENING_BALANCES, *(of(provider) for of in groups)]


def adjustable_account(text: str, provider: str) -> Account | None:
    """Return the account that a person has typed, if an adjustment may name it."""
    is_other_system = re.fullmatch(r"[a-z][a-z0-9_]{0,31}", other_system.name_in(text) or "")
    return Account(text) if is_other_system or text in adjustable_accounts(provider) else None


def opening_accounts(providers: Iterable[str]) -> list[Account]:
    """List the accounts that can be given an opening balance.

    Pending money and receivables are left out, because they come with imported payments.
    """
    groups = (provider_settled, provider_reserve, provider_transfers)
    return [AVAILABLE, BANK, *(of(provider) for provider in providers for of in groups)]
