"""The items of the cash book, and the statement entries that confirm them.

An item is one movement that the books expect the bank to show: a provider's payout, our own payout
or its return, a manual entry, or a transfer between our accounts. One entry confirms it, once.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from domain.core.decision import Decision
from domain.core.events import Change, Opening
from domain.core.ids import book_of, derive_id
from domain.core.values import Instant, Value
from domain.ledger import bank_rules, chart
from domain.ledger.chart import Account
from domain.ledger.journal import post

THE_BANK = "bank"
"""Takes a provider's place in imported files, in cases, and in the account `unmatched:bank`."""

ENTRY, TRANSFER, CASH_ACCOUNT = "bke", "btr", "bac"
"""The kinds of id of a statement's entry, of a transfer that it showed, and of a bank account."""

REPORTED = "bat"
"""That of a provider's payout which its report names beside each line, but gives no line of its
own. Its money stays in the provider's settled balance until the bank shows it.
"""

RETURN = "-return"
"""Follows a payout's id in that of its return, which is an item of its own."""

_TITLES = {
    "lin": "Provider payout",
    REPORTED: "Provider payout",
    "pyo": "Payout",
    "jnl": "Manual entry",
    "opn": "Opening balance",
    TRANSFER: "Transfer between our accounts",
}


class Match(NamedTuple):
    """An item that makes up a statement's entry, or a part of it."""

    item: str
    amount: int
    """Positive when the money comes to us."""
    account: Account | None = None
    """The part of the cash book that has it. None for a payout, whose own book knows that."""
    code: str | None = None
    """The bank's reason, if it is a return."""

    @property
    def payout_id(self) -> str | None:
        return self.item.removesuffix(RETURN) if self.item.startswith("pyo_") else None

    @property
    def stream(self) -> str:
        account = "" if self.payout_id else self.account
        return derive_id("cfm", book_of(self.item), f"{self.item}:{account}")


def payout_match(payout_id: str, amount: int, code: str | None = None) -> Match:
    return Match(payout_id + RETURN, amount, None, code) if amount > 0 else Match(payout_id, amount)


def item_title(item: str) -> str:
    return "Returned payout" if item.endswith(RETURN) else _TITLES.get(item[:3], "Adjustment")


def accounts_for(providers: Collection[str]) -> list[Account]:
    """List the accounts that a rule or a person may book to, apart from other systems'."""
    own = [chart.BANK_FEES, chart.INTEREST, chart.ADJUSTMENTS, chart.FX, chart.OPENING_BALANCES]
    groups = (chart.provider_fees, chart.provider_transfers)
    return [*own, *(of(provider) for provider in providers for of in groups)]


def other_bank_accounts(currencies: Mapping[str, str], name: str) -> list[Account]:
    alike = (other for other, code in currencies.items() if code == currencies.get(name))
    return [chart.bank(other) for other in alike if other != name]


def allowed_account(text: str, allowed: Collection[Account]) -> Account | None:
    is_other_system = chart.other_system.name_in(text) and chart.adjustable_account(text, "")
    return Account(text) if is_other_system or text in allowed else None


class Evidence(NamedTuple):
    """The statement entry that shows an item."""

    entry_id: str
    account: Account
    currency: str
    effective_at: Instant


class Confirmed(Value):
    item: str
    amount: int
    evidence: Evidence
    moved_from: Account | None = None
    """Set if the books had the money in another account, from which it is moved."""


class Confirmation(NamedTuple):
    """Whether a statement has shown an item. It is in the item's own book."""

    confirmed: Confirmed | None


class ItemConfirmed(Opening[Confirmation]):
    topic = "cash_item.confirmed.v1"

    confirmed: Confirmed

    def open(self, stream: str) -> Confirmation:
        return Confirmation(self.confirmed)


class ItemConfirmedAgain(Change[Confirmation]):
    topic = "cash_item.confirmed_again.v1"

    confirmed: Confirmed

    def apply(self, confirmation: Confirmation) -> Confirmation:
        return Confirmation(self.confirmed)


class ItemReleased(Change[Confirmation]):
    """The entry's import was reversed, or the item has changed since it was confirmed."""

    topic = "cash_item.released.v1"

    confirmed: Confirmed

    def apply(self, confirmation: Confirmation) -> Confirmation:
        return Confirmation(None)


def confirmed_by(decision: Decision, match: Match) -> str | None:
    """Return the id of the statement entry that has confirmed the item, if any."""
    known = decision.find(match.stream, Confirmation)
    return known.confirmed.evidence.entry_id if known and known.confirmed else None


def confirm(decision: Decision, match: Match, evidence: Evidence) -> bool:
    """Returns False if another entry has confirmed the item."""
    stream = match.stream
    known = decision.find(stream, Confirmation)
    if known and known.confirmed:
        return known.confirmed.evidence.entry_id == evidence.entry_id
    moved_from = None if match.account == evidence.account else match.account
    confirmed = Confirmed(
        item=match.item, amount=match.amount, evidence=evidence, moved_from=moved_from
    )
    if known:
        decision.record(stream, ItemConfirmedAgain(confirmed=confirmed))
    else:
        decision.open(stream, ItemConfirmed(confirmed=confirmed))
    _move(decision, stream, confirmed, is_undone=False)
    return True


def release(decision: Decision, match: Match, entry_id: str) -> bool:
    """Returns whether this entry had confirmed the item."""
    stream = match.stream
    known = decision.find(stream, Confirmation)
    if not (known and known.confirmed and known.confirmed.evidence.entry_id == entry_id):
        return False
    decision.record(stream, ItemReleased(confirmed=known.confirmed))
    _move(decision, stream, known.confirmed, is_undone=True)
    return True


def _move(decision: Decision, stream: str, confirmed: Confirmed, *, is_undone: bool) -> None:
    if (was := confirmed.moved_from) is None:
        return
    amount, (_, cash, currency, at) = confirmed.amount, confirmed.evidence
    if chart.is_cash(was):
        entry = bank_rules.transfer(currency, amount=amount, source=was, target=cash)
        entry = entry.reversed() if is_undone else entry
    else:
        amount = -amount if is_undone else amount
        entry = bank_rules.provider_payout(currency, amount=amount, settled=was, cash=cash)
    source = f"{confirmed.item}/{stream}/{decision.version(stream)}"
    post(decision, book_of(stream), source, entry, effective_at=at)
