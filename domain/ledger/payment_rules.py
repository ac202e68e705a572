"""The posting rules for captures, refunds and chargebacks.

`balance` is the account that holds the payment's money: the merchant's pending balance until the
capture settles, and its available balance afterwards.
"""

from domain.ledger.chart import (
    AVAILABLE,
    OPENING_BALANCES,
    PENDING,
    PLATFORM_FEES,
    RESERVED,
    SUSPENSE,
    Account,
    receivable,
)
from domain.ledger.entries import Entry, EntryKind, Posting, move


def capture(provider: str, currency: str, *, amount: int, fee: int, balance: Account) -> Entry:
    postings = (
        Posting(receivable(provider), currency, amount),
        Posting(balance, currency, fee - amount),
        Posting(PLATFORM_FEES, currency, -fee),
    )
    return Entry("capture", postings)


def imported_capture(provider: str, currency: str, *, amount: int, pending: int) -> Entry:
    """An unsettled capture from before the cut-over. Its fee and refunds were booked elsewhere."""
    postings = (
        Posting(receivable(provider), currency, amount),
        Posting(PENDING, currency, -pending),
        Posting(OPENING_BALANCES, currency, pending - amount),
    )
    return Entry("capture", postings)


def refund_requested(
    currency: str, *, amount: int, fee_share: int, balance: Account, from_available: int = 0
) -> Entry:
    """The merchant's part is reserved. The platform pays the rest, as its share of the fee."""
    postings = (
        Posting(balance, currency, amount - fee_share - from_available),
        Posting(AVAILABLE, currency, from_available),
        Posting(RESERVED, currency, fee_share - amount),
    )
    return Entry("refund_requested", postings)


def refund(provider: str, currency: str, *, amount: int, fee_share: int) -> Entry:
    postings = (
        Posting(RESERVED, currency, amount - fee_share),
        Posting(PLATFORM_FEES, currency, fee_share),
        Posting(receivable(provider), currency, -amount),
    )
    return Entry("refund", postings)


def refund_released(
    currency: str,
    *,
    amount: int,
    fee_share: int,
    fee_kept: int,
    balance: Account,
    to_available: int,
) -> Entry:
    """A refund failed, so the merchant gets back what was reserved.

    Rounding can make the fee that the platform now keeps differ from the refund's share of it.
    """
    postings = (
        Posting(balance, currency, fee_kept - amount + to_available),
        Posting(AVAILABLE, currency, -to_available),
        Posting(RESERVED, currency, amount - fee_share),
        Posting(PLATFORM_FEES, currency, fee_share - fee_kept),
    )
    return Entry("refund_released", postings)


def refund_fee_reversed(currency: str, *, amount: int, balance: Account) -> Entry:
    return Entry("refund_fee_reversed", move(amount, currency, debit=balance, credit=PLATFORM_FEES))


def refund_covered(currency: str, *, amount: int, balance: Account) -> Entry:
    """A surplus charge pays for a refund that the merchant bore. Negative if that charge fails."""
    return Entry("refund_covered", move(amount, currency, debit=SUSPENSE, credit=balance))


def chargeback(provider: str, currency: str, *, amount: int, balance: Account) -> Entry:
    """`amount` is negative when the provider gives the money back."""
    kind: EntryKind = "chargeback" if amount > 0 else "chargeback_reversed"
    return Entry(kind, move(amount, currency, debit=balance, credit=receivable(provider)))


def dispute_fee(currency: str, *, amount: int) -> Entry:
    return Entry("dispute_fee", move(amount, currency, debit=AVAILABLE, credit=PLATFORM_FEES))


def surplus_charge(provider: str, currency: str, *, amount: int) -> Entry:
    """A charge that its payment did not want stays in suspense until it is refunded."""
    return Entry("surplus_charge", _to_suspense(provider, currency, amount))


def surplus_refund(provider: str, currency: str, *, amount: int) -> Entry:
    return Entry("surplus_refund", _to_suspense(provider, currency, -amount))


def uncaptured_credited(provider: str, currency: str, *, amount: int) -> Entry:
    """The provider credits the rest of a partial capture, and takes it back on another line."""
    return Entry("uncaptured_credited", _to_suspense(provider, currency, amount))


def debit_credited(provider: str, currency: str, *, amount: int) -> Entry:
    """The provider credits a direct debit that the shopper's bank may still refuse."""
    return Entry("debit_credited", _to_suspense(provider, currency, amount))


def _to_suspense(provider: str, currency: str, amount: int) -> tuple[Posting, ...]:
    return move(amount, currency, debit=receivable(provider), credit=SUSPENSE)
