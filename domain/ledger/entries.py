"""Journal entries as values: their kinds, and their postings."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from domain.ledger.chart import Account

EntryKind = Literal[
    "capture", "capture_reversed",
    "refund_requested", "refund", "refund_reversed", "refund_released", "refund_fee_reversed",
    "chargeback", "chargeback_reversed", "dispute_fee",
    "surplus_charge", "surplus_charge_reversed", "surplus_refund", "surplus_refund_reversed",
    "uncaptured_credited", "uncaptured_reversed", "debit_credited", "debit_credited_reversed",
    "settlement", "release",
    "reserve_held", "reserve_held_reversed", "reserve_drawn", "reserve_restored",
    "reserve_released",
    "payout_requested", "payout_paid", "payout_returned", "payout_released",
    "payout_paid_reversed", "payout_returned_reversed", "payout_released_reversed",
    "provider_payout", "provider_payout_reversal",
    "provider_fee", "provider_reserve", "provider_transfer", "provider_adjustment",
    "unmatched", "unmatched_cleared", "other_system", "other_system_reversed",
    "write_off", "adjustment", "import_reversal", "opening_balance",
    "manual_entry", "manual_entry_reversed", "debt_write_off", "debt_write_off_reversed",
    "shares_sent", "shares_returned", "share", "share_reversed",
    "share_refund", "share_refund_released", "share_chargeback", "share_chargeback_reversed",
    "share_voided", "held_for_sellers", "held_for_sellers_released",
    "refund_covered", "refund_divided", "fee_corrected",
    "transfer_sent", "transfer_received",
    "bank_entry", "bank_entry_reversed", "bank_transfer", "bank_transfer_reversed",
    "platform_credit", "platform_credit_reversed", "platform_debit", "platform_debit_reversed",
]  # fmt: skip

REVERSALS: Mapping[EntryKind, EntryKind] = {
    "capture": "capture_reversed",
    "refund": "refund_reversed",
    "surplus_charge": "surplus_charge_reversed",
    "surplus_refund": "surplus_refund_reversed",
    "uncaptured_credited": "uncaptured_reversed",
    "debit_credited": "debit_credited_reversed",
    "payout_paid": "payout_paid_reversed",
    "payout_returned": "payout_returned_reversed",
    "payout_released": "payout_released_reversed",
    "unmatched": "unmatched_cleared",
    "platform_credit": "platform_credit_reversed",
    "platform_debit": "platform_debit_reversed",
    "bank_entry": "bank_entry_reversed",
    "bank_transfer": "bank_transfer_reversed",
    "manual_entry": "manual_entry_reversed",
    "debt_write_off": "debt_write_off_reversed",
}


class Posting(NamedTuple):
    account: Account
    currency: str
    amount: int
    """A debit is positive and a credit negative."""


class Entry(NamedTuple):
    """What a posting rule returns. It is in no book until it is posted."""

    kind: EntryKind
    postings: tuple[Posting, ...]

    @property
    def debits(self) -> list[Posting]:
        return [posting for posting in self.postings if posting.amount > 0]

    @property
    def credits(self) -> list[Posting]:
        return [posting for posting in self.postings if posting.amount < 0]

    def reversed(self) -> "Entry":
        return Entry(REVERSALS[self.kind], reverse(self.postings))


def move(amount: int, currency: str, *, debit: Account, credit: Account) -> tuple[Posting, Posting]:
    return Posting(debit, currency, amount), Posting(credit, currency, -amount)


def reverse(postings: Iterable[Posting]) -> tuple[Posting, ...]:
    return tuple(Posting(account, currency, -amount) for account, currency, amount in postings)


def imbalance(postings: Iterable[Posting]) -> dict[str, int]:
    """Return by how much debits exceed credits, in each currency where they differ."""
    totals: dict[str, int] = {}
    for _, currency, amount in postings:
        totals[currency] = totals.get(currency, 0) + amount
    return {currency: total for currency, total in totals.items() if total}
