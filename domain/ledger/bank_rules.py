"""The posting rules for what a bank's statement shows and the cash book does not have yet.

Money that leaves the bank has a negative amount, so it uses the same rule with the sides swapped.
"""

from domain.ledger.chart import BANK_FEES, Account
from domain.ledger.entries import Entry, EntryKind, Posting, move


def statement_entry(
    cash: Account, currency: str, *, amount: int, account: Account, charges: int = 0
) -> Entry:
    """`charges` were taken out of a payment that the cash book has at its full amount."""
    postings = (
        Posting(cash, currency, amount - charges),
        Posting(BANK_FEES, currency, charges),
        Posting(account, currency, -amount),
    )
    return Entry("bank_entry", postings)


def transfer(currency: str, *, amount: int, source: Account, target: Account) -> Entry:
    return Entry("bank_transfer", move(amount, currency, debit=target, credit=source))


def provider_payout(currency: str, *, amount: int, settled: Account, cash: Account) -> Entry:
    """No line has booked this payout. `amount` is negative when that is taken back."""
    kind: EntryKind = "provider_payout" if amount > 0 else "provider_payout_reversal"
    return Entry(kind, move(amount, currency, debit=cash, credit=settled))
