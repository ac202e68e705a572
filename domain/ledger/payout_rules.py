"""The posting rules for payouts to merchants. Each entry is for a payout's whole amount."""

from typing import Literal

from domain.ledger.chart import AVAILABLE, BANK, RESERVED, Account
from domain.ledger.entries import Entry, move

Outcome = Literal["paid", "failed", "returned"]


def requested(currency: str, *, amount: int) -> Entry:
    return Entry("payout_requested", move(amount, currency, debit=AVAILABLE, credit=RESERVED))


def for_outcome(
    outcome: Outcome, currency: str, *, amount: int, cash: Account = BANK
) -> list[Entry]:
    paid = Entry("payout_paid", move(amount, currency, debit=RESERVED, credit=cash))
    returned = Entry("payout_returned", move(amount, currency, debit=cash, credit=RESERVED))
    released = Entry("payout_released", move(amount, currency, debit=RESERVED, credit=AVAILABLE))
    return {"paid": [paid], "failed": [released], "returned": [returned, released]}[outcome]


def correction(mistake: Entry) -> Entry:
    """Reverse an outcome's entry. As in a payout's other entries, the debit comes first."""
    kind, postings = mistake.reversed()
    return Entry(kind, postings[::-1])
