"""The posting rules for money between books, and between the platform and a merchant."""

from collections.abc import Iterable

from domain.ledger.chart import (
    AVAILABLE,
    IN_TRANSIT,
    PLATFORM_CREDITS,
    PLATFORM_FEES,
    RESERVED,
    SUSPENSE,
    Account,
)
from domain.ledger.entries import Entry, EntryKind, Posting, move, reverse


def transfer_sent(currency: str, *, amount: int) -> Entry:
    return Entry("transfer_sent", move(amount, currency, debit=AVAILABLE, credit=IN_TRANSIT))


def transfer_received(currency: str, *, amount: int) -> Entry:
    return Entry("transfer_received", move(amount, currency, debit=IN_TRANSIT, credit=AVAILABLE))


def shares_moved(currency: str, *, amount: int, account: Account) -> Entry:
    """In a split payment's own book. `amount` goes to its sellers, or from them if negative."""
    kind: EntryKind = "shares_sent" if amount > 0 else "shares_returned"
    return Entry(kind, move(amount, currency, debit=account, credit=IN_TRANSIT))


def share_changed(
    kind: EntryKind, currency: str, *, amount: int, fee: int, balance: Account, from_available: int
) -> Entry:
    """In a seller's book. `amount` and `fee` are negative when they are given back."""
    postings = (
        Posting(IN_TRANSIT, currency, amount),
        Posting(balance, currency, fee - amount - from_available),
        Posting(AVAILABLE, currency, from_available),
        Posting(PLATFORM_FEES, currency, -fee),
    )
    return Entry(kind, postings)


def share_voided(postings: Iterable[Posting]) -> Entry:
    """After a loss of data, a seller gives up a step that its payment no longer knows."""
    return Entry("share_voided", reverse(postings))


def held_for_sellers(currency: str, *, amount: int, balance: Account) -> Entry:
    """A payment has lost its splits. `amount` is negative when its money leaves suspense."""
    kind: EntryKind = "held_for_sellers" if amount > 0 else "held_for_sellers_released"
    return Entry(kind, move(amount, currency, debit=balance, credit=SUSPENSE))


def refund_divided(currency: str, *, amount: int, balance: Account) -> Entry:
    """Sellers turn out to pay `amount` more of a refund, and the payment's merchant that less."""
    return Entry("refund_divided", move(amount, currency, debit=RESERVED, credit=balance))


def fee_corrected(currency: str, *, amount: int, balance: Account) -> Entry:
    return Entry("fee_corrected", move(amount, currency, debit=PLATFORM_FEES, credit=balance))


def platform_credit(currency: str, *, amount: int) -> Entry:
    postings = move(amount, currency, debit=PLATFORM_CREDITS, credit=AVAILABLE)
    return Entry("platform_credit", postings)


def platform_debit(currency: str, *, amount: int) -> Entry:
    return Entry("platform_debit", move(amount, currency, debit=AVAILABLE, credit=PLATFORM_FEES))
