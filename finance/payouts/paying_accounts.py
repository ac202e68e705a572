"""Which of our bank accounts pays a batch, what its format cannot carry, and its file's header."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from domain.core.money import format_money
from domain.core.refusals import conflict
from domain.core.values import Instant, to_datetime
from domain.payouts import files
from domain.payouts.batches import PayoutBatch
from domain.payouts.files import Block, Debtor, PayoutFile, PayoutFormat, Scheme
from finance.payouts.banking_days import execution_date
from finance.payouts.formats import nacha, pain001
from finance.payouts.formats.text import latin
from infra.bank_numbers import bic_fault
from infra.security.beneficiaries import BankDetails
from infra.settings.bank_accounts import BankAccountSettings, account_called, paying_account

Unsupported = Literal["unsupported_bank_details", "amount_too_large"]

_ACH_CLASSES: dict[str | None, Scheme] = {"company": "CCD", "individual": "PPD"}


class Obstacle(NamedTuple):
    reason: Unsupported
    detail: str


@dataclass(frozen=True)
class PayingAccounts:
    accounts: Mapping[str, BankAccountSettings] = field(default_factory=dict)
    time_zone: str = "UTC"

    def name_for(self, currency: str) -> str | None:
        return paying_account(self.accounts, currency)

    def format_for(self, currency: str) -> PayoutFormat:
        name = self.name_for(currency)
        return self.accounts[name].format if name else "csv"

    def obstacle(self, currency: str, details: BankDetails, amount: int = 1) -> Obstacle | None:
        """Why the file for this currency could not carry a payout, if it could not."""
        format, wrong = self.format_for(currency), None
        how = f"{currency} is paid from {self.name_for(currency)} as {format}"
        if format != "csv" and not latin(details.name, 70):
            wrong = "needs a name that can be spelled in Latin letters"
        elif format != "nacha":
            wrong = bic_fault(details.bic, format)
        elif not details.routing_number:
            wrong = "needs a routing_number and an account_number"
        elif len(details.account_number or "") > nacha.LONGEST_ACCOUNT_NUMBER:
            wrong = f"allows an account_number of {nacha.LONGEST_ACCOUNT_NUMBER} characters"
        elif amount > nacha.MOST_IN_AN_ENTRY:
            most = format_money(nacha.MOST_IN_AN_ENTRY, currency)
            return Obstacle("amount_too_large", f"{how}, which allows {most} in one payout")
        return Obstacle("unsupported_bank_details", f"{how}, which {wrong}") if wrong else None

    def describe(
        self,
        batch: PayoutBatch,
        payees: Mapping[str, BankDetails],
        ticket: str,
        now: Instant,
        epoch: int = 1,
    ) -> PayoutFile | None:
        """The file that an export would write now, if the currency has a bank account."""
        if (name := self.name_for(batch.currency)) is None:
            return None
        account = self.accounts[name]
        is_ach, debtor = account.format == "nacha", _debtor(account)
        if is_ach and batch.total > nacha.MOST_IN_A_FILE:
            most = format_money(nacha.MOST_IN_A_FILE, batch.currency)
            detail = f"A NACHA file holds {most}. Withhold some payouts of batch {batch.number}."
            raise conflict("batch_too_large", detail)
        local = to_datetime(now).astimezone(ZoneInfo(account.time_zone or self.time_zone))
        lead_days = int(is_ach) if account.lead_days is None else account.lead_days
        message_id = None if account.format == "csv" else files.message_id(batch.number, ticket)
        by_scheme: dict[Scheme, list[str]] = {}
        for payout_id, amount, _ in batch.lines if message_id else ():
            payee = payees[payout_id]
            if is_ach:
                scheme = _ACH_CLASSES.get(payee.holder_type, account.ach_class)
            else:
                scheme = pain001.scheme_of(debtor, payee, amount, batch.currency)
            by_scheme.setdefault(scheme, []).append(payout_id)
        # A restored log may use a batch number again, and the file must still be another.
        place = batch.number - 1 + 7 * (epoch - 1)
        return PayoutFile(
            format=account.format,
            account=name,
            debtor=debtor,
            created_at=now,
            local_time=local.isoformat(timespec="seconds"),
            execution_date=execution_date(local.date(), batch.currency, lead_days).isoformat(),
            message_id=message_id,
            blocks=tuple(
                Block(f"{message_id}{number}", scheme, tuple(payout_ids))
                for number, (scheme, payout_ids) in enumerate(by_scheme.items(), 1)
            ),
            modifier=nacha.MODIFIERS[place % len(nacha.MODIFIERS)] if is_ach else None,
        )

    def with_account(self, file: PayoutFile, currency: str) -> PayoutFile:
        """Name the account of a file that was read back. NACHA gives only its bank and company."""
        debtor, usual = file.debtor, self.name_for(currency)
        if file.format != "nacha":
            number = debtor.iban or debtor.account_number or ""
            name = account_called(self.accounts, number, currency)
        else:
            fitting = [
                name
                for name, each in self.accounts.items()
                if (each.currency, each.routing_number) == (currency, debtor.routing_number)
                and _debtor(each).company_id == debtor.company_id
            ]
            name = usual if usual in fitting or not fitting else fitting[0]
        return file.model_copy(update={"account": name})


def _debtor(account: BankAccountSettings) -> Debtor:
    given = {name: getattr(account, name) for name in Debtor.model_fields}
    if account.format == "nacha" and account.company_id is None:
        # A first digit of 9 marks a number that is not a tax id.
        given["company_id"] = f"9{account.routing_number}"
    return Debtor(**given)
