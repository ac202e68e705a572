"""A statement's entry as the house book records it: claimed once, and then matched or booked."""

from typing import Literal, NamedTuple

from domain.bank.cash_book import THE_BANK, TRANSFER, Evidence, Match
from domain.core.events import Change, Opening
from domain.core.ids import HOUSE
from domain.core.money import format_money
from domain.core.values import Instant, Value
from domain.ledger import bank_rules, chart
from domain.ledger.chart import Account
from domain.ledger.entries import Entry
from domain.operations.cases import CaseOpened, case_id

UNMATCHED_ENTRY = "unmatched_bank_entry"

UNMATCHED = chart.unmatched(THE_BANK)

MAX_MATCHES = 1_500
"""The most items in one entry, so that its events stay below the size limit."""


class NamedPayout(NamedTuple):
    """A payout of ours that an entry names."""

    reference: str
    amount: int | None = None
    """What the bank gives for it, if that is known."""
    code: str | None = None


class Facts(Value):
    """What is kept of an entry. It has no free text, and no name or account of anybody else."""

    account: str
    """The bank account's name in the settings."""
    currency: str
    day: str
    amount: int
    code: str | None = None
    charges: int | None = None
    """What the bank says that it took out of the entry."""
    senders: tuple[str, ...] | None = None
    """The providers that it may come from."""
    references: tuple[str, ...] | None = None
    """Whatever in it looks like the id of a provider's payout."""
    payouts: tuple[NamedPayout, ...] | None = None
    blocks: tuple[str, ...] | None = None
    bank_reference: str | None = None
    """A hash of it, by which a notification can explain a batch."""
    book_to: Account | None = None
    """The account of the rule that covers it, or that of our own other bank account."""
    is_uploaded: bool | None = None
    """Set on a credit that came through the API or the console."""
    is_identified: bool | None = None
    """Set on a debit that has a payee or a payment id. If none is ours, it is no batch of ours."""
    was_unmatched: bool | None = None
    """A person has undone its match, so only a person may match it again."""


EntryState = Literal[
    # The cash book has all of it.
    "matched",
    # What the cash book lacked is booked to `account`.
    "booked",
    # It waits for merchants' books to confirm their items, and has booked nothing.
    "claimed",
    "case",
    # It dates from before the cut-over, so the opening balance includes it.
    "earlier",
    "reversed",
]


class Allocation(Value):
    """What accounts for an entry."""

    state: EntryState
    matches: tuple[Match, ...] | None = None
    awaited: tuple[Match, ...] | None = None
    account: Account | None = None
    had_case: bool | None = None
    """Set while it is `claimed`, if its case may be open."""


class BankEntry(NamedTuple):
    id: str
    file_id: str
    statement_id: str
    facts: Facts
    effective_at: Instant
    allocation: Allocation
    revision: int = 1

    @property
    def matches(self) -> tuple[Match, ...]:
        return self.allocation.matches or ()

    @property
    def matched(self) -> int:
        return sum([each.amount for each in self.matches])

    @property
    def charges(self) -> int:
        """Stated charges count only if they are exactly what the matched items leave over."""
        stated = self.facts.charges
        return stated if stated and self.matches and self.matched - stated == self.amount else 0

    @property
    def amount(self) -> int:
        return self.facts.amount

    @property
    def rest(self) -> int:
        """The part that the cash book does not explain."""
        return self.amount + self.charges - self.matched

    @property
    def is_counted(self) -> bool:
        return self.allocation.state not in ("earlier", "reversed")

    @property
    def case_id(self) -> str:
        return entry_case_id(self.id)

    @property
    def transfer_id(self) -> str:
        return TRANSFER + self.id[3:]

    @property
    def evidence(self) -> Evidence:
        facts = self.facts
        return Evidence(self.id, chart.bank(facts.account), facts.currency, self.effective_at)

    def booking(self) -> Entry | None:
        """Return what its present allocation needs in the house book, if anything."""
        state, rest, charges = self.allocation.state, self.rest, self.charges
        if state not in ("matched", "booked", "case") or not (rest or charges):
            return None
        cash, account = chart.bank(self.facts.account), self.allocation.account or UNMATCHED
        return bank_rules.statement_entry(
            cash, self.facts.currency, amount=rest, account=account, charges=charges
        )

    def case(self, now: Instant) -> CaseOpened:
        facts = self.facts
        what = (
            f"{'credit' if facts.amount > 0 else 'debit'} of "
            f"{format_money(abs(facts.amount), facts.currency)} on {facts.account}, on {facts.day},"
        )
        if self.matches:
            why = f"differs by {format_money(abs(self.rest), facts.currency)} from what it matches"
        elif facts.was_unmatched:
            why = "was matched or booked by mistake"
        elif facts.payouts or facts.blocks:
            why = "names payouts of ours, but their amounts or outcomes do not fit it"
        else:
            why = "has no certain match in the cash book"
        return CaseOpened(
            kind=UNMATCHED_ENTRY,
            subject=self.id,
            summary=f"A {what} {why}.",
            at=now,
            provider=THE_BANK,
            amount=self.rest,
            currency=facts.currency,
        )


def entry_case_id(entry_id: str) -> str:
    return case_id(HOUSE, UNMATCHED_ENTRY, entry_id)


class EntryClaimed(Opening[BankEntry]):
    topic = "bank_entry.claimed.v1"

    file_id: str
    statement_id: str
    facts: Facts
    effective_at: Instant
    allocation: Allocation

    def open(self, stream: str) -> BankEntry:
        return BankEntry(
            stream, self.file_id, self.statement_id, self.facts, self.effective_at, self.allocation
        )


class EntryClaimedAgain(Change[BankEntry]):
    """Its import was reversed, or the cut-over has moved to before it."""

    topic = "bank_entry.claimed_again.v1"

    file_id: str
    statement_id: str
    facts: Facts
    effective_at: Instant
    allocation: Allocation

    def apply(self, entry: BankEntry) -> BankEntry:
        return entry._replace(revision=entry.revision + 1, **dict(self))


class EntryMoved(Change[BankEntry]):
    topic = "bank_entry.moved.v1"

    allocation: Allocation
    facts: Facts | None = None
    """Set if a later import has read more from it, as after a rule was added."""
    by: str | None = None
    """Who undid its match. Resolutions are recorded in its case."""
    why: str | None = None

    def apply(self, entry: BankEntry) -> BankEntry:
        facts, revision = self.facts or entry.facts, entry.revision + 1
        return entry._replace(allocation=self.allocation, facts=facts, revision=revision)
