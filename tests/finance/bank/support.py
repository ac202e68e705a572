"""An installation with bank accounts, and the sandbox's bank in memory."""

from random import Random

from devtools.sandbox.bank.core import Bank
from devtools.sandbox.world import World
from infra.security.beneficiaries import BankDetails
from reconciliation.readers.bank.files import read_bank_file
from service import finance
from tests.finance.support import ANN, IBAN

OUR_IBAN = "DE02120300000000202051"
ACCOUNTS = {
    "main": {
        "currency": "EUR",
        "name": "Example Platform GmbH",
        "iban": OUR_IBAN,
        "bic": "BYLADEM1001",
        "payout_format": "pain.001.001.03",
    },
    "us": {
        "currency": "USD",
        "name": "Example Platform, Inc.",
        "routing_number": "021000021",
        "account_number": "123456789",
        "payout_format": "nacha",
    },
}
SETTINGS = {"bank_accounts": ACCOUNTS}
PAYEES = {
    "EUR": {"iban": IBAN},
    "USD": {"routing_number": "011000015", "account_number": "55501234"},
}


def bank_at(clock):
    bank = Bank(World(clock, Random(0)))
    bank.open_account(OUR_IBAN, "EUR", 10**12)
    bank.open_account("123456789", "USD", 10**12, "021000021")
    return bank


class Treasury:
    """Takes files between a `Firm` and the bank."""

    def __init__(self, firm, folder):
        self.firm = firm
        self.folder = folder
        self.bank = bank_at(lambda: firm.clock() / 1e6)

    async def seller(self, currency, **details):
        book = await self.firm.merchant()
        await self.firm.fund(book, 100_000, currency)
        await self.give_details(book, currency, **details)
        return book

    async def give_details(self, book, currency, **details):
        account = BankDetails(name="Shop", **PAYEES[currency] | details)
        return await self.firm.payout_service.set_beneficiary(ANN, book, currency, account)

    async def export(self):
        return await self.firm.payout_service.pay_run(ANN, self.folder / "out", lambda *_: None)

    async def send(self):
        """Exports what is due, and gives the files to the bank."""
        await self.export()
        files = []
        for path in sorted(self.folder.glob("out/*")):
            files.append(path.read_bytes())
            path.unlink()
            assert self.bank.submit(files[-1]).accepted or self.bank.behavior.reject_files
        return files

    async def take_in(self, text, actor="test", **options):
        (path := self.folder / "answer").write_text(text)
        answers = finance.bank_answers(self.firm.service)
        return await answers.apply(actor, read_bank_file(path), **options)

    async def stage(self, payout_id):
        (row,) = await self.firm.sql("SELECT stage, reason FROM payouts WHERE id = %s", payout_id)
        return row
