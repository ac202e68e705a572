"""The Payout aggregate, in its merchant's book, and what it posts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.approvals import person, signer
from domain.decision import Command, Decision
from domain.events import Change, Opening
from domain.ids import book_of
from domain.ledger import (
    AVAILABLE,
    BANK,
    PENDING,
    RESERVED,
    MerchantBalance,
    balance_id,
    move,
    post,
)
from domain.money import format_money
from domain.payouts.beneficiaries import beneficiaries_id, current_beneficiary
from domain.refusals import conflict, invalid, key_reused, not_found
from domain.values import Instant

PAYOUT = "pyo"

Outcome = Literal["paid", "failed", "returned"]
Stage = Literal["requested", "batched", Outcome]
Hold = Literal["no_beneficiary", "negative_balance"]
# Codes, because a bank's own words often quote the account.
Reason = Literal[
    "account_closed", "invalid_account", "refused_by_bank", "withheld", "canceled", "other"
]

_BANKS_REASONS = ("account_closed", "invalid_account", "refused_by_bank", "other")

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
    """Set at most once."""
    answered: int = 0
    """The latest batch that it has joined or stayed out of."""
    reason: Reason | None = None
    marked_at: Instant = 0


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

    def claim(self, stream: str) -> str:
        return f"payout_batched:{stream}"

    def apply(self, payout: Payout) -> Payout:
        return payout._replace(stage="batched", batch=self.batch, answered=self.batch)


class PayoutPassedOver(Change[Payout]):
    """Recorded so that everybody who works on this batch gets the same answer."""

    topic = "payout.passed_over.v1"

    batch: int

    def apply(self, payout: Payout) -> Payout:
        return payout._replace(answered=self.batch)


class PayoutMarked(Change[Payout]):
    topic = "payout.marked.v1"

    outcome: Outcome
    effective_at: Instant
    reason: Reason | None = None
    by: str | None = None

    def apply(self, payout: Payout) -> Payout:
        return payout._replace(stage=self.outcome, reason=self.reason, marked_at=self.effective_at)


def payable(*, pending: int, available: int) -> int:
    """A negative pending balance is a debt that settlement will take from the available one."""
    return max(0, available + min(0, pending))


def hold(beneficiary: str | None, *, unreserved: int) -> Hold | None:
    """Why a payout cannot be batched now. `unreserved` is pending plus available."""
    if beneficiary is None:
        return "no_beneficiary"
    return "negative_balance" if unreserved < 0 else None


class PayoutReply(NamedTuple):
    payout: Payout
    held_for: Hold | None = None
    replayed: bool = False


@dataclass(frozen=True, kw_only=True)
class _OnPayout(Command[PayoutReply]):
    payout_id: str

    @property
    def book(self) -> str:
        return book_of(self.payout_id)

    def streams(self) -> tuple[str, ...]:
        return self.payout_id, balance_id(self.book), beneficiaries_id(self.book)

    def payout(self, decision: Decision) -> Payout:
        payout = decision.find(self.payout_id, Payout)
        if payout is None:
            raise not_found("payout")
        return payout

    def funds(self, decision: Decision, currency: str) -> tuple[int, int]:
        balance = decision.get(balance_id(self.book), MerchantBalance)
        return balance.owed(PENDING, currency), balance.owed(AVAILABLE, currency)

    def reply(self, decision: Decision, *, replayed: bool = False) -> PayoutReply:
        payout = self.payout(decision)
        if payout.stage != "requested":
            return PayoutReply(payout, None, replayed)
        beneficiary = current_beneficiary(decision, self.book, payout.currency)
        unreserved = sum(self.funds(decision, payout.currency))
        return PayoutReply(payout, hold(beneficiary, unreserved=unreserved), replayed)

    def post(self, decision: Decision, kind: str, at: Instant, *, debit: str, credit: str) -> None:
        payout = self.payout(decision)
        entry = move(payout.amount, payout.currency, debit=debit, credit=credit)
        post(decision, self.book, kind, payout.id, entry, effective_at=at)

    def mark(self, decision: Decision, marked: PayoutMarked) -> None:
        decision.record(self.payout_id, marked)
        at = marked.effective_at
        if marked.outcome == "paid":
            self.post(decision, "payout_paid", at, debit=RESERVED, credit=BANK)
            return
        if marked.outcome == "returned":
            self.post(decision, "payout_returned", at, debit=BANK, credit=RESERVED)
        self.post(decision, "payout_released", at, debit=RESERVED, credit=AVAILABLE)


@dataclass(frozen=True, kw_only=True)
class RequestPayout(_OnPayout):
    amount: int
    currency: str

    def decide(self, decision: Decision) -> PayoutReply:
        amount, currency = self.amount, self.currency
        if earlier := decision.find(self.payout_id, Payout):
            if (earlier.amount, earlier.currency) != (amount, currency):
                raise key_reused()
            return self.reply(decision, replayed=True)
        if amount < 1:
            raise invalid("invalid_request", "amount: must be at least 1", "amount")
        pending, available = self.funds(decision, currency)
        if amount > (limit := payable(pending=pending, available=available)):
            debt = f", as {format_money(-pending, currency)} is owed on unsettled payments"
            raise conflict(
                "insufficient_funds",
                f"This payout needs {format_money(amount, currency)} and "
                f"{format_money(limit, currency)} can be paid out{debt if pending < 0 else ''}.",
            )
        requested = PayoutRequested(amount=amount, currency=currency, at=decision.now)
        decision.open(self.payout_id, requested)
        self.post(decision, "payout_requested", decision.now, debit=AVAILABLE, credit=RESERVED)
        return self.reply(decision)


@dataclass(frozen=True, kw_only=True)
class CancelPayout(_OnPayout):
    def decide(self, decision: Decision) -> PayoutReply:
        payout = self.payout(decision)
        if payout.stage == "requested":
            canceled = PayoutMarked(outcome="failed", effective_at=decision.now, reason="canceled")
            self.mark(decision, canceled)
        elif payout.stage != "failed":
            raise conflict("payout_not_cancelable", f"This payout is already {payout.stage}.")
        return self.reply(decision)


@dataclass(frozen=True, kw_only=True)
class OfferBatch(_OnPayout):
    """Whether the payout joins this batch is decided once. Asking again gives the same."""

    batch: int
    beneficiary: str

    def decide(self, decision: Decision) -> PayoutReply:
        payout, held_for, _ = self.reply(decision)
        if payout.stage == "requested" and self.batch > payout.answered:
            beneficiary = current_beneficiary(decision, self.book, payout.currency)
            if held_for is None and beneficiary == self.beneficiary:
                decision.record(payout.id, PayoutBatched(batch=self.batch, beneficiary=beneficiary))
            else:
                decision.record(payout.id, PayoutPassedOver(batch=self.batch))
        return self.reply(decision)


@dataclass(frozen=True, kw_only=True)
class MarkPayout(_OnPayout):
    outcome: Outcome
    by: str
    batch: int | None
    """The batch that the caller found it in, and has checked in the house book."""
    exported: bool
    """Whether that batch's file holds it. If not, no file ever will."""
    reason: Reason | None = None
    effective_at: Instant | None = None

    def decide(self, decision: Decision) -> PayoutReply:
        payout, outcome = self.payout(decision), self.outcome
        if payout.stage == outcome:
            return self.reply(decision, replayed=True)
        if payout.batch != self.batch:
            raise conflict("payout_moved", f"{payout.id} has just joined a batch. Try again.")
        if outcome != "failed" and not self.exported:
            raise conflict("payout_not_exported", f"{payout.id} is in no file for the bank.")
        if payout.stage not in (("paid",) if outcome == "returned" else ("requested", "batched")):
            detail = f"{payout.id} is {payout.stage}, so it cannot be marked {outcome}."
            raise conflict("payout_not_markable", detail)
        if outcome == "failed" and self.exported and self.reason not in _BANKS_REASONS:
            # Whoever means to withhold it has come too late, and the bank would pay it as well.
            detail = (
                f"{payout.id} is in the bank's file, so it can no longer be withheld. If the bank "
                f"will not pay it, give its reason: one of {', '.join(_BANKS_REASONS)}."
            )
            raise conflict("payout_exported", detail)
        at = decision.now if self.effective_at is None else self.effective_at
        if at > decision.now:
            raise invalid("invalid_request", "date: is in the future", "date")
        marked = PayoutMarked(
            outcome=outcome,
            effective_at=max(at, payout.created_at, payout.marked_at),
            reason=None if outcome == "paid" else self.reason or "other",
            # Anybody's run finishes a strike, in the name that the batch has on record.
            by=person(self.by) if self.batch and not self.exported else signer(self.by, self.actor),
        )
        self.mark(decision, marked)
        return self.reply(decision)
