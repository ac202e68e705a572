"""The posting rules for the lines of settlement files, and for opening balances.

A line that takes money from us has negative amounts, so it uses the same rule with the sides
swapped.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from domain.ledger import chart
from domain.ledger.chart import (
    ADJUSTMENTS,
    AVAILABLE,
    BANK,
    FX,
    PENDING,
    Account,
    provider_fees,
    provider_settled,
)
from domain.ledger.entries import Entry, EntryKind, Posting, imbalance, move, reverse
from domain.settlement.lines import Line


class SettledItem(NamedTuple):
    """A capture, refund or chargeback that a line takes out of the provider's receivable."""

    currency: str
    amount: int
    borne_by: Account | None = None
    """The account that took it over when its line was overdue. The line pays that one instead."""


def settlement(
    provider: str,
    line: Line,
    items: Sequence[SettledItem],
    *,
    converted: int | None = None,
    difference_to: Account | None = None,
) -> tuple[Entry, Entry]:
    """Return the entry for a payment's line, and an adjustment for what the merchant bears of it.

    `converted` is the line's gross in the items' currency, if the provider converted it and says
    so. The adjustment is apart, and usually empty, so that merchants never see providers' fees.
    """
    postings = [Posting(provider_settled(provider), line.currency, line.net)]
    if items:
        postings.append(Posting(provider_fees(provider), line.currency, line.fee))
    for currency, amount, borne_by in items:
        postings.append(Posting(borne_by or chart.receivable(provider), currency, -amount))
    if items and (currency := items[0].currency) != line.currency:
        sold = sum(item.amount for item in items) if converted is None else converted
        postings += [Posting(FX, line.currency, -line.gross), Posting(FX, currency, sold)]
    if difference_to:
        rest = imbalance(postings)
        postings += [Posting(difference_to, currency, -rest[currency]) for currency in rest]

    merchants = [each for each in postings if each.account == AVAILABLE]
    postings = [p._replace(account=ADJUSTMENTS) if p in merchants else p for p in postings]
    offsets = [Posting(ADJUSTMENTS, currency, -amount) for _, currency, amount in merchants]
    return Entry("settlement", tuple(postings)), Entry("adjustment", (*merchants, *offsets))


def release(currency: str, *, amount: int) -> Entry:
    """A capture has settled, so what is left of its pending money becomes available."""
    return Entry("release", move(amount, currency, debit=PENDING, credit=AVAILABLE))


def usual_booking(provider: str, line: Line) -> tuple[EntryKind, Account] | None:
    """Return the entry kind and the account for a line whose type needs no payment."""
    match line.kind:
        case "fee":
            return "provider_fee", provider_fees(provider)
        case "payout":
            return "provider_payout", BANK
        case "payout_reversal":
            return "provider_payout_reversal", BANK
        case "reserve":
            return "provider_reserve", chart.provider_reserve(provider)
        case "transfer":
            return "provider_transfer", chart.provider_transfers(provider)
        case "adjustment":
            return "provider_adjustment", ADJUSTMENTS
        case _:
            return None


def booked_line(provider: str, line: Line, account: Account) -> Entry:
    """A line goes to an account. Its fee is our cost only if that is its type's usual account."""
    kind: EntryKind = "other_system"
    fee = 0
    usual = usual_booking(provider, line)
    if usual and usual[1] == (BANK if chart.is_cash(account) else account) and not line.problem:
        kind, fee = usual[0], line.fee
    postings = (
        Posting(provider_settled(provider), line.currency, line.net),
        Posting(provider_fees(provider), line.currency, fee),
        Posting(account, line.currency, -line.net - fee),
    )
    return Entry(kind, postings)


def misbooked_line(provider: str, line: Line, account: Account) -> Entry:
    """A line leaves the account that it was booked to in error."""
    postings = move(line.net, line.currency, debit=account, credit=provider_settled(provider))
    return Entry("other_system_reversed", postings)


def unmatched_line(provider: str, line: Line) -> Entry:
    """A line waits in `unmatched` for as long as its case is open."""
    debit, credit = provider_settled(provider), chart.unmatched(provider)
    return Entry("unmatched", move(line.net, line.currency, debit=debit, credit=credit))


def import_reversal(postings: Iterable[Posting]) -> Entry:
    return Entry("import_reversal", reverse(postings))


def opening_balance(account: Account, currency: str, *, amount: int) -> Entry:
    """`amount` is positive on the account's normal side."""
    definition = chart.definition_of(account)
    debit = -amount if definition and definition.normal_side == "credit" else amount
    postings = move(debit, currency, debit=account, credit=chart.OPENING_BALANCES)
    return Entry("opening_balance", postings)
