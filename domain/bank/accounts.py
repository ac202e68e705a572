"""What is kept for a bank account as a whole: its cut-over, and the gaps in its statements.

Both follow from the settings and from what has been imported, and either can change. So each
command is told what should be booked, and books the difference.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from domain.bank.cash_book import CASH_ACCOUNT, THE_BANK
from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.ids import HOUSE, derive_id
from domain.core.money import format_money
from domain.core.values import Instant, Value
from domain.ledger import bank_rules, chart, settlement_rules
from domain.ledger.chart import Account
from domain.ledger.entries import Entry
from domain.ledger.journal import balance_id, post
from domain.operations.cases import CaseOpened, case_id, close_case, raise_case
from domain.settlement.booking_summary import BookingSummary, summarize_step

STATEMENT_GAP = "statement_gap"


class CutOver(Value):
    day: str
    starts_at: Instant
    covers_earlier: bool
    """Whether items from before it count as part of the opening balance, until one is confirmed."""
    booked: int
    """What brings the cash book to the opening balance. It is booked against opening equity."""


class Gap(NamedTuple):
    """A change in the bank's balance that no imported entry explains."""

    amount: int
    effective_at: Instant
    booked_to: Account | None = None


class CashAccount(NamedTuple):
    """One part of the cash book, in one currency."""

    id: str
    account: Account
    currency: str
    cut_over: CutOver | None
    gaps: Mapping[str, Gap]
    """By the day whose statement shows it."""


class CashAccountOpened(Opening[CashAccount]):
    topic = "cash_account.opened.v1"

    account: Account
    currency: str

    def open(self, stream: str) -> CashAccount:
        return CashAccount(stream, self.account, self.currency, None, {})


class CutOverChanged(Change[CashAccount]):
    topic = "cash_account.cut_over_changed.v1"

    cut_over: CutOver | None = None

    def apply(self, account: CashAccount) -> CashAccount:
        return account._replace(cut_over=self.cut_over)


class GapChanged(Change[CashAccount]):
    topic = "cash_account.gap_changed.v1"

    day: str
    gap: Gap | None = None

    def apply(self, account: CashAccount) -> CashAccount:
        gaps = {**account.gaps, self.day: self.gap}
        return account._replace(gaps={day: gap for day, gap in gaps.items() if gap})


def cash_account_id(account: Account, currency: str) -> str:
    return derive_id(CASH_ACCOUNT, HOUSE, f"{account}:{currency}")


def gap_case_id(cash_id: str, day: str) -> str:
    return case_id(HOUSE, STATEMENT_GAP, f"{cash_id}/{day}")


def _post(decision: Decision, cash: CashAccount, part: str, entry: Entry, at: Instant) -> None:
    source = f"{cash.id}/{decision.version(cash.id)}/{part}"
    post(decision, HOUSE, source, entry, effective_at=min(at, decision.now))


def change_gap(decision: Decision, cash: CashAccount, day: str, gap: Gap | None) -> None:
    """If a person had booked the old gap, that is reversed, since its entries may have come."""
    decision.record(cash.id, GapChanged(day=day, gap=gap))
    for each, is_old in ((cash.gaps.get(day), True), (gap, False)):
        if each and each.booked_to:
            entry = bank_rules.statement_entry(
                cash.account, cash.currency, amount=each.amount, account=each.booked_to
            )
            _post(decision, cash, day, entry.reversed() if is_old else entry, each.effective_at)


@dataclass(frozen=True, kw_only=True)
class CheckAccount(Command[BookingSummary | None]):
    """Bring the cut-over and the gaps up to date. Returns None if `seen` is out of date."""

    account: Account
    currency: str
    cut_over: CutOver | None
    gaps: dict[str, Gap]
    seen: CashAccount | None
    """The account as it was before these figures were worked out."""
    dry_run: bool = False

    def streams(self) -> tuple[str, str]:
        return cash_account_id(self.account, self.currency), balance_id(HOUSE)

    def decide(self, decision: Decision) -> BookingSummary | None:
        if decision.find(self.streams()[0], CashAccount) != self.seen:
            return None
        return summarize_step(decision, self._check, dry_run=self.dry_run)

    def _check(self, decision: Decision) -> None:
        cash = self.seen
        if cash is None:
            opened = CashAccountOpened(account=self.account, currency=self.currency)
            cash = decision.open(self.streams()[0], opened)
        if cash.cut_over != self.cut_over:
            self._change_cut_over(decision, cash)
        days = sorted({*cash.gaps, *self.gaps})
        decision.need(gap_case_id(cash.id, day) for day in days)
        for day in days:
            self._check_gap(decision, cash, day)

    def _change_cut_over(self, decision: Decision, cash: CashAccount) -> None:
        decision.record(cash.id, CutOverChanged(cut_over=self.cut_over))
        changes: dict[Instant, int] = {}
        for each, sign in ((cash.cut_over, -1), (self.cut_over, 1)):
            if each:
                changes[each.starts_at] = changes.get(each.starts_at, 0) + sign * each.booked
        for number, (at, amount) in enumerate(changes.items()):
            entry = settlement_rules.opening_balance(cash.account, cash.currency, amount=amount)
            _post(decision, cash, str(number), entry, at)

    def _check_gap(self, decision: Decision, cash: CashAccount, day: str) -> None:
        old, gap = cash.gaps.get(day), self.gaps.get(day)
        if old and gap and old.amount == gap.amount:
            return
        change_gap(decision, cash, day, gap)
        if gap is None:
            close_case(decision, gap_case_id(cash.id, day), "resolved", "The balances now chain.")
            return
        opened = CaseOpened(
            kind=STATEMENT_GAP,
            subject=f"{cash.id}/{day}",
            summary=(
                f"On {day} the bank has {format_money(abs(gap.amount), cash.currency)} "
                f"{'more' if gap.amount > 0 else 'less'} in {chart.bank.name_in(cash.account)} "
                "than its opening balance and entries come to. Import the missing statement."
            ),
            at=decision.now,
            provider=THE_BANK,
            amount=gap.amount,
            currency=cash.currency,
        )
        raise_case(decision, HOUSE, opened)
