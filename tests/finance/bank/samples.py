"""Payout files for any bank details, made without a database."""

from domain.core.ids import derive_id
from domain.payouts.batches import BatchLine, PayoutBatch
from finance.payouts.bank_files import bank_file
from finance.payouts.paying_accounts import PayingAccounts
from infra.security.beneficiaries import BankDetails
from infra.settings.bank_accounts import BankAccountSettings
from tests.finance.support import at

NOW = at("2027-03-01T12:00Z")


def written(account, payouts, *, number=7, now=NOW, ticket="ticket", epoch=1):
    """`payouts` are pairs of an amount and bank details."""
    settings = BankAccountSettings(**account)
    ids = [derive_id("pyo", "mer_00000000beef", str(n)) for n in range(len(payouts))]
    lines = tuple(BatchLine(id, each[0], "") for id, each in zip(ids, payouts, strict=True))
    payees = {id: BankDetails(**each[1]) for id, each in zip(ids, payouts, strict=True)}
    batch = PayoutBatch(number, settings.currency, "Ann", lines)
    file = PayingAccounts({"ours": settings}).describe(batch, payees, ticket, now, epoch)
    return bank_file(batch._replace(file=file), payees)
