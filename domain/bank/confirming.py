"""Confirming items in merchants' books: a debit pays a payout, and a credit returns it.

Each command takes the items of one shard, and is safe to repeat.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from domain.bank.cash_book import ENTRY, Evidence, Match, confirm, confirmed_by, release
from domain.core.decision import Command, Decision
from domain.core.ids import book_of
from domain.ledger import chart
from domain.ledger.journal import balance_id
from domain.ledger.payout_rules import Outcome
from domain.operations.cases import case_id
from domain.payouts.bank_outcomes import (
    REJECTION_UNCLEAR,
    BankOutcome,
    book_bank_outcome,
    marks_for,
    undo_bank_outcome,
)
from domain.payouts.beneficiaries import beneficiaries_id
from domain.payouts.payout import Payout
from domain.settlement.batching import for_each
from domain.settlement.booking_summary import BookingSummary, summarize_step


class Shown(NamedTuple):
    """An item, with the statement entry that shows it."""

    match: Match
    evidence: Evidence


@dataclass(frozen=True, kw_only=True)
class _OnItems:
    items: tuple[Shown, ...]
    dry_run: bool = False

    def streams(self) -> list[str]:
        streams = []
        for match, _ in self.items:
            streams += [match.stream, balance_id(book_of(match.item))]
            if payout_id := match.payout_id:
                book = book_of(payout_id)
                streams += [payout_id, case_id(book, REJECTION_UNCLEAR, payout_id)]
                streams += [beneficiaries_id(book)] if match.amount > 0 else []
        return streams


@dataclass(frozen=True, kw_only=True)
class ConfirmItems(_OnItems, Command[tuple[list[bool], BookingSummary]]):
    """Returns whether each item is now confirmed by its entry."""

    def decide(self, decision: Decision) -> tuple[list[bool], BookingSummary]:
        results: list[bool] = []
        return results, summarize_step(
            decision,
            lambda scope: results.extend(for_each(self.items, partial(_confirm, scope))),
            dry_run=self.dry_run,
        )


def _confirm(decision: Decision, shown: Shown) -> bool:
    match, evidence = shown
    if (payout_id := match.payout_id) is None:
        return confirm(decision, match, evidence)
    payout = decision.find(payout_id, Payout)
    if payout is None or (payout.amount, payout.currency) != (abs(match.amount), evidence.currency):
        return False
    if confirmed_by(decision, match) not in (None, evidence.entry_id):
        return False
    outcome: Outcome = "returned" if match.amount > 0 else "paid"
    bank_account = chart.bank.name_in(evidence.account)
    said = BankOutcome(outcome, evidence.effective_at, evidence.entry_id, bank_account, match.code)
    marks = (*payout.marks, *marks_for(payout, said, decision.now))
    mark = next((each for each in marks if each.outcome == outcome), None)
    if mark is None:
        return False
    book_bank_outcome(decision, payout_id, said)
    booked_to = chart.cash_account(mark.bank_account)
    return confirm(decision, match._replace(account=booked_to), evidence)


@dataclass(frozen=True, kw_only=True)
class ReleaseItems(_OnItems, Command[BookingSummary]):
    """Take back the confirmations, and the outcomes that only these entries reported."""

    def decide(self, decision: Decision) -> BookingSummary:
        def one(scope: Decision, shown: Shown) -> None:
            match, entry_id = shown.match, shown.evidence.entry_id
            if release(scope, match, entry_id) and match.payout_id:
                undo_bank_outcome(scope, match.payout_id, entry_id)
                _undo_released_debit(scope, match.payout_id)

        return summarize_step(
            decision, lambda scope: for_each(self.items, partial(one, scope)), dry_run=self.dry_run
        )


def _undo_released_debit(decision: Decision, payout_id: str) -> None:
    """A debit that was released while its return stood has left the payout paid until now."""
    payout = decision.get(payout_id, Payout)
    source = payout.marks[0].source if payout.stage == "paid" else None
    debit = Match(payout_id, -payout.amount)
    if source and source.startswith(ENTRY) and confirmed_by(decision, debit) is None:
        undo_bank_outcome(decision, payout_id, source)


@dataclass(frozen=True, kw_only=True)
class ReadConfirmations(Command[list[str | None]]):
    """Returns the entry that has confirmed each item, if any."""

    matches: tuple[Match, ...]

    def streams(self) -> list[str]:
        return [each.stream for each in self.matches]

    def decide(self, decision: Decision) -> list[str | None]:
        return [confirmed_by(decision, each) for each in self.matches]
