"""A payout to a merchant, from its request to the bank's outcome. It is in the merchant's book."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from domain.core.decision import Decision
from domain.core.events import Change, Opening
from domain.core.ids import book_of
from domain.core.values import Instant
from domain.ledger import payout_rules
from domain.ledger.chart import cash_account
from domain.ledger.entries import Entry
from domain.ledger.funds import Funds
from domain.ledger.journal import post
from domain.ledger.payout_rules import Outcome
from domain.payouts.beneficiaries import (
    BankDetailsFlagged,
    FlagCause,
)

PAYOUT = "pyo"

NewOutcome = Literal[Outcome, "pending"]
"""`pending` is only for a correction, where the bank turns out not to have answered yet."""
Stage = Literal["requested", "batched", Outcome]
HoldReason = Literal[
    "payouts_suspended", "no_beneficiary", "bank_details_flagged", "negative_balance"
]
# Reasons are codes, because a bank's own text often quotes the account number.
Reason = Literal[
    "account_closed",
    "invalid_account",
    "refused_by_bank",
    "withheld",
    "canceled",
    "other",
    "insufficient_funds",
    "unsupported_bank_details",
    "amount_too_large",
]

STATUS: Mapping[str, Literal["pending", "succeeded", "failed"]] = {
    "requested": "pending",
    "batched": "pending",
    "paid": "succeeded",
    "failed": "failed",
    "returned": "failed",
}


class Payout(NamedTuple):
    id: str
    amount: int
    currency: str
    created_at: Instant
    stage: Stage = "requested"
    batch: int | None = None
    """A payout joins another batch only after this one has let it go unpaid."""
    last_batch_considered: int = 0
    """The number of the latest batch that has taken or skipped this payout."""
    reason: Reason | None = None
    marks: tuple["PayoutMarked", ...] = ()
    """The current outcomes, oldest first. A returned payout has two: paid, then returned."""
    corrections: int = 0
    revision: int = 0
    """How often an outcome has been booked or reversed."""
    batches_left: int = 0
    approved_for: str | None = None
    """The bank details for which an approver passed it, in a batch that it has left."""
    paid_to: str | None = None
    """The bank details that it joined its batch with."""
    sources: tuple[str, ...] = ()
    """The bank's entries and answers that gave it an outcome, even if a person corrected that."""

    def flag(self, cause: FlagCause, code: str | None = None) -> BankDetailsFlagged:
        digest = self.paid_to or ""
        return BankDetailsFlagged(digest=digest, payout_id=self.id, cause=cause, code=code)


class PayoutRequested(Opening[Payout]):
    topic = "payout.requested.v1"

    amount: int
    currency: str
    at: Instant

    def open(self, stream: str) -> Payout:
        return Payout(stream, self.amount, self.currency, self.at)


class PayoutBatched(Change[Payout]):
    topic = "payout.batched.v1"

    batch: int
    beneficiary: str
    batches_left: int | None = None

    def claim(self, stream: str) -> str:
        return f"payout_batched:{stream}" + (f":{self.batches_left}" if self.batches_left else "")

    def apply(self, payout: Payout) -> Payout:
        return payout._replace(
            stage="batched",
            batch=self.batch,
            last_batch_considered=self.batch,
            paid_to=self.beneficiary,
        )


class PayoutUnbatched(Change[Payout]):
    """Its batch went to the bank without it, so it waits for another. Its money stays reserved."""

    topic = "payout.unbatched.v1"

    approved_for: str | None = None

    def apply(self, payout: Payout) -> Payout:
        return payout._replace(
            stage="requested",
            batch=None,
            batches_left=payout.batches_left + 1,
            approved_for=self.approved_for or payout.approved_for,
        )


def join_batch(decision: Decision, payout: Payout, batch: int, beneficiary: str) -> Payout:
    left = payout.batches_left or None
    joined = PayoutBatched(batch=batch, beneficiary=beneficiary, batches_left=left)
    return decision.record(payout.id, joined)


class PayoutSkipped(Change[Payout]):
    """The payout stays out of this batch. Recording that makes every retry agree."""

    topic = "payout.passed_over.v1"

    batch: int

    def apply(self, payout: Payout) -> Payout:
        return payout._replace(last_batch_considered=self.batch)


class PayoutMarked(Change[Payout]):
    topic = "payout.marked.v1"

    outcome: Outcome
    effective_at: Instant
    reason: Reason | None = None
    by: str | None = None
    approved_by: str | None = None
    source: str | None = None
    """The statement's entry or the bank's answer that says so, unless a person did."""
    bank_account: str | None = None

    @property
    def facts(self) -> tuple[Outcome, Instant, Reason | None]:
        return self.outcome, self.effective_at, self.reason

    def apply(self, payout: Payout) -> Payout:
        marks, revision = (*payout.marks, self), payout.revision + 1
        sources = (*payout.sources, self.source) if self.source else payout.sources
        return payout._replace(
            stage=self.outcome, reason=self.reason, marks=marks, revision=revision, sources=sources
        )


class OutcomeReversed(Change[Payout]):
    """The outcome was booked by mistake. The right one, if known, follows in the same commit."""

    topic = "payout.outcome_reversed.v1"

    by: str | None = None
    approved_by: str | None = None
    source: str | None = None
    """The statement's entry whose import is reversed. It may then be imported again."""

    def apply(self, payout: Payout) -> Payout:
        return payout._replace(
            stage="batched",
            sources=tuple(each for each in payout.sources if each != self.source),
            reason=None,
            marks=(),
            corrections=payout.corrections + 1,
            revision=payout.revision + 1,
        )


class DatedEntry(NamedTuple):
    entry: Entry
    effective_at: Instant


def entries_of(payout: Payout, event: PayoutMarked | OutcomeReversed) -> list[DatedEntry]:
    """A reversal has the date of what it reverses, so that each day's bank balance comes right."""
    if isinstance(event, PayoutMarked):
        amount, cash = payout.amount, cash_account(event.bank_account)
        entries = payout_rules.for_outcome(event.outcome, payout.currency, amount=amount, cash=cash)
        return [DatedEntry(entry, event.effective_at) for entry in entries]
    wrong = [dated for mark in payout.marks for dated in entries_of(payout, mark)]
    return [DatedEntry(payout_rules.correction(entry), at) for entry, at in reversed(wrong)]


def book_outcome(decision: Decision, payout_id: str, event: PayoutMarked | OutcomeReversed) -> None:
    payout = decision.get(payout_id, Payout)
    decision.record(payout_id, event)
    # One source has one entry of each kind, so the entries after a correction need a new source.
    source = f"{payout_id}/{payout.corrections}" if payout.corrections else payout_id
    for entry, at in entries_of(payout, event):
        post(decision, book_of(payout_id), source, entry, effective_at=at)


def hold_reason(
    beneficiary: str | None, funds: Funds, *, suspended: bool, flagged: bool
) -> HoldReason | None:
    """Say why a payout cannot be batched now, if it cannot. Its amount is already reserved."""
    if suspended:
        return "payouts_suspended"
    if beneficiary is None:
        return "no_beneficiary"
    if flagged:
        return "bank_details_flagged"
    return "negative_balance" if funds.shortfall else None
