"""`[bank_accounts.NAME]`: the platform's own accounts, and which of them does what."""

import re
from collections import Counter
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from domain.core.money import known_currency
from domain.payouts.files import AchClass, PayoutFormat
from infra import bank_numbers
from infra.settings.base import Section
from infra.settings.finance import TimeZone


def _compact(identifier: str) -> str:
    return re.sub(r"[^0-9A-Z]", "", identifier.upper())


class BankAccountSettings(Section):
    """One account in one currency."""

    currency: Annotated[str, AfterValidator(known_currency)]
    name: bank_numbers.Line
    """The account's holder."""
    iban: bank_numbers.Iban | None = None
    bic: bank_numbers.Bic | None = None
    account_number: bank_numbers.AccountNumber | None = None
    routing_number: bank_numbers.RoutingNumber | None = None
    sort_code: bank_numbers.SortCode | None = None
    street: bank_numbers.Line | None = None
    postcode: bank_numbers.Postcode | None = None
    town: bank_numbers.Town | None = None
    country: bank_numbers.Country | None = None

    statement_ids: tuple[Annotated[str, Field(pattern="[0-9A-Za-z]")], ...] = ()
    """What else its statements call it."""
    daily_statements: bool = True
    """Whether each banking day has a statement, even with no entries. A close then waits for it."""
    providers: tuple[str, ...] = ()
    """The providers that pay into it, if its currency has several accounts."""
    cut_over: date | None = None
    """The first day that Counterfoil accounts for."""
    opening_balance: int | None = Field(default=None, ge=-(10**17), le=10**17)
    """The bank's balance at the start of that day, in minor units."""

    pays_out: bool | None = None
    payout_format: PayoutFormat | None = None
    time_zone: TimeZone | None = None
    lead_days: int | None = Field(default=None, ge=0, le=10)
    """Banking days from an export to its execution date."""
    batch_booking: bool | None = None
    company_id: str | None = Field(default=None, pattern=r"^[0-9A-Za-z][0-9A-Za-z-]{0,34}$")
    """The number that the bank has given the holder for sending files."""
    immediate_origin: str | None = Field(default=None, pattern=r"^[0-9A-Z]{9,10}$")
    bank_name: bank_numbers.Line | None = None
    ach_class: AchClass = "CCD"

    @property
    def format(self) -> PayoutFormat:
        if self.payout_format:
            return self.payout_format
        if self.routing_number and self.currency == "USD":
            return "nacha"
        return "pain.001.001.09" if self._names_its_bank else "csv"

    @property
    def _names_its_bank(self) -> bool:
        return bool(self.iban or self.bic or self.routing_number or self.sort_code)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.iban or self.account_number):
            raise ValueError("give an iban or an account_number")
        if self.format == "nacha":
            if self.currency != "USD":
                raise ValueError(f"nacha pays only USD. For {self.currency}, use pain.001.001.09")
            if not (self.routing_number and self.account_number):
                raise ValueError("nacha needs a routing_number and an account_number")
            if len(self.company_id or "") > 10:
                raise ValueError("nacha allows a company_id of at most 10 characters")
        elif self.format != "csv" and not self._names_its_bank:
            raise ValueError(f"{self.format} needs an iban, bic, routing_number or sort_code")
        if fault := bank_numbers.bic_fault(self.bic, self.format):
            raise ValueError(f"{self.format} {fault}")
        if self.opening_balance is not None and self.cut_over is None:
            raise ValueError("an opening_balance needs the cut_over day that it opens")
        rest = self.street or self.postcode
        bank_numbers.check_address(town=self.town, country=self.country, rest=rest)
        return self

    def is_called(self, identifier: str) -> bool:
        """Whether a bank's file means this account by that text. Its currency is not compared.

        Banks write an IBAN or an account number, alone or after the bank's code, with any number
        of leading zeros, and some add the currency.
        """
        text = _compact(identifier)
        if text in map(_compact, self.statement_ids):
            return True
        text = text.removesuffix(self.currency)
        bic, iban = self.bic or "", self.iban or ""
        banks = ["", self.routing_number, self.sort_code, bic, bic[:8], bic and f"{bic[:8]}XXX"]
        forms = [(bank, own) for bank in banks for own in (iban, self.account_number)]
        forms.append(("", iban[4:]))
        if iban.startswith("DE"):
            forms.append((iban[4:12], iban[12:]))
        return any(
            text.startswith(bank) and text[len(bank) :].lstrip("0") == own.lstrip("0")
            for bank, own in forms
            if bank is not None and own
        )


def _consistent(accounts: dict[str, BankAccountSettings]) -> dict[str, BankAccountSettings]:
    for name in accounts:
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,31}", name):
            raise ValueError(f"{name!r} is not a name of up to 32 small letters, digits, _ and -")
    roles: Counter[str] = Counter()
    for each in accounts.values():
        bank = each.routing_number or each.sort_code or each.bic
        number = each.iban or f"{each.account_number}{f' at {bank}' if bank else ''}"
        roles[f"are {number} in {each.currency}"] += 1
        roles[f"have pays_out = true for {each.currency}"] += bool(each.pays_out)
        roles.update(f"receive {each.currency} from {name}" for name in set(each.providers))
    for role, count in roles.items():
        if count > 1:
            raise ValueError(f"{count} accounts {role}, and only one may")
    return accounts


BankAccounts = Annotated[dict[str, BankAccountSettings], AfterValidator(_consistent)]


def paying_account(accounts: Mapping[str, BankAccountSettings], currency: str) -> str | None:
    """The one that has `pays_out`, else the first with a `payout_format`, else the first."""
    able = [n for n, x in accounts.items() if x.currency == currency and x.pays_out is not False]
    able.sort(key=lambda name: (not accounts[name].pays_out, not accounts[name].payout_format))
    return next(iter(able), None)


def receiving_account(
    accounts: Mapping[str, BankAccountSettings], currency: str, provider: str | None = None
) -> str | None:
    """The one that lists the provider, else the first in that currency."""
    able = [name for name, each in accounts.items() if each.currency == currency]
    able.sort(key=lambda name: provider not in accounts[name].providers)
    return next(iter(able), None)


def account_called(
    accounts: Mapping[str, BankAccountSettings], identifier: str, currency: str | None
) -> str | None:
    """The account that a bank's file means, if it is exactly one of ours."""
    found = [
        name
        for name, each in accounts.items()
        if currency in (None, each.currency) and each.is_called(identifier)
    ]
    return found[0] if len(found) == 1 else None
