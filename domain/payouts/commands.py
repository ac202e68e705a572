"""The commands on one payout: requesting, canceling and batching it, and marking its outcome."""

from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision, Result
from domain.core.ids import book_of
from domain.core.money import MAX_AMOUNT
from domain.core.refusals import conflict, invalid, key_reused, not_found
from domain.core.values import Instant
from domain.ledger import payout_rules
from domain.ledger.funds import Funds, funds_of
from domain.ledger.journal import balance_id, post
from domain.ledger.payout_rules import Outcome
from domain.merchants.merchant import Merchant, MerchantProfile
from domain.operations.approvals import person, signer
from domain.payouts.beneficiaries import (
    beneficiaries_id,
    current_beneficiary,
    flag,
    is_flagged,
    withdraw_flag,
)
from domain.payouts.payout import (
    HoldReason,
    NewOutcome,
    OutcomeReversed,
    Payout,
    PayoutMarked,
    PayoutRequested,
    PayoutSkipped,
    PayoutUnbatched,
    Reason,
    book_outcome,
    hold_reason,
    join_batch,
)

_BANKS_REASONS = ("account_closed", "invalid_account", "refused_by_bank", "other")


class PayoutReply(NamedTuple):
    """A payout after a command. `replayed` means that the command had been carried out before."""

    payout: Payout
    held_for: HoldReason | None = None
    replayed: bool = False


@dataclass(frozen=True, kw_only=True)
class _OnPayout(Command[Result]):
    payout_id: str
    other_debts: int = 0
    """The debts of the merchant's other books. The caller reads them from their shards."""

    @property
    def book(self) -> str:
        return book_of(self.payout_id)

    def streams(self) -> tuple[str, ...]:
        return self.payout_id, balance_id(self.book), beneficiaries_id(self.book), self.book

    def payout(self, decision: Decision) -> Payout:
        payout = decision.find(self.payout_id, Payout)
        if payout is None:
            raise not_found("payout")
        return payout

    def terms(self, decision: Decision) -> MerchantProfile:
        return decision.get(self.book, Merchant).profile

    def reserve(self, decision: Decision, amount: int, currency: str) -> None:
        requested = PayoutRequested(amount=amount, currency=currency, at=decision.now)
        decision.open(self.payout_id, requested)
        post(decision, self.book, self.payout_id, payout_rules.requested(currency, amount=amount))

    def funds(self, decision: Decision, currency: str) -> Funds:
        return funds_of(decision, self.book, currency, self.other_debts)

    def reply(self, decision: Decision, *, replayed: bool = False) -> PayoutReply:
        payout = self.payout(decision)
        if payout.stage != "requested":
            return PayoutReply(payout, None, replayed)
        beneficiary = current_beneficiary(decision, self.book, payout.currency)
        suspended = self.terms(decision).payouts_enabled is False
        funds = self.funds(decision, payout.currency)
        flagged = is_flagged(decision, self.book, beneficiary)
        held_for = hold_reason(beneficiary, funds, suspended=suspended, flagged=flagged)
        return PayoutReply(payout, held_for, replayed)


@dataclass(frozen=True, kw_only=True)
class RequestPayout(_OnPayout[PayoutReply]):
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
        if self.terms(decision).payouts_enabled is False:
            raise conflict("payouts_suspended", f"The payouts of {self.book} are suspended.")
        self.funds(decision, currency).require("payout", amount, currency)
        self.reserve(decision, amount, currency)
        return self.reply(decision)


@dataclass(frozen=True, kw_only=True)
class RequestScheduledPayout(_OnPayout[None]):
    """Pays out all that the funds rule allows, if the merchant's terms still say so."""

    currency: str

    def decide(self, decision: Decision) -> None:
        terms, currency = self.terms(decision), self.currency
        schedule = terms.payout_schedule
        if not schedule or terms.payouts_enabled is False or decision.version(self.payout_id):
            return
        amount = min(self.funds(decision, currency).limit(), MAX_AMOUNT)
        if amount >= schedule.minimum.get(currency, 1):
            self.reserve(decision, amount, currency)


@dataclass(frozen=True, kw_only=True)
class CancelPayout(_OnPayout[PayoutReply]):
    def decide(self, decision: Decision) -> PayoutReply:
        payout = self.payout(decision)
        if payout.stage == "requested":
            canceled = PayoutMarked(outcome="failed", effective_at=decision.now, reason="canceled")
            book_outcome(decision, payout.id, canceled)
        elif payout.stage != "failed":
            raise conflict("payout_not_cancelable", f"This payout is already {payout.stage}.")
        return self.reply(decision)


@dataclass(frozen=True, kw_only=True)
class AssignToBatch(_OnPayout[PayoutReply]):
    """Decides whether the payout joins this batch. Repeating the command gives the same result."""

    batch: int
    beneficiary: str

    def decide(self, decision: Decision) -> PayoutReply:
        payout, held_for, _ = self.reply(decision)
        if payout.stage == "requested" and self.batch > payout.last_batch_considered:
            beneficiary = current_beneficiary(decision, self.book, payout.currency)
            if held_for is None and beneficiary == self.beneficiary:
                join_batch(decision, payout, self.batch, beneficiary)
            else:
                decision.record(payout.id, PayoutSkipped(batch=self.batch))
        return self.reply(decision)


@dataclass(frozen=True, kw_only=True)
class UnbatchPayout(_OnPayout[PayoutReply]):
    """Send it only after the batch has recorded that it holds this payout back."""

    batch: int
    approved_for: str | None

    def decide(self, decision: Decision) -> PayoutReply:
        payout = self.payout(decision)
        if (payout.stage, payout.batch) == ("batched", self.batch):
            decision.record(payout.id, PayoutUnbatched(approved_for=self.approved_for))
        return self.reply(decision)


class ReportedOutcome(NamedTuple):
    """What an operator says became of some payouts."""

    outcome: NewOutcome
    reason: Reason | None = None
    effective_at: Instant | None = None
    instead_of: Outcome | None = None
    """For a correction: the outcome that was booked by mistake."""

    def check(self) -> None:
        if self.outcome == "pending" and self.instead_of is None:
            detail = "outcome: pending takes an outcome back, so name that one as instead_of"
            raise invalid("invalid_request", detail, "outcome")


@dataclass(frozen=True, kw_only=True)
class MarkPayout(_OnPayout[PayoutReply]):
    """Books a payout's outcome, or corrects one."""

    outcome: NewOutcome
    by: str
    batch: int | None
    """The batch that the caller found the payout in, and has checked in the house book."""
    exported: bool
    """Whether the payout is in that batch's bank file. If not, it will never be in any file."""
    reason: Reason | None = None
    effective_at: Instant | None = None
    instead_of: Outcome | None = None
    revision: int | None = None
    """The payout's revision when the need for approval was checked. It must still be the same."""
    approved_by: str | None = None
    bank_account: str | None = None
    """The account that its file was written for."""

    def decide(self, decision: Decision) -> PayoutReply:
        # Anybody may finish a removal from a batch or an approved proposal, in its author's name.
        on_record = self.approved_by or (self.batch and not self.exported)
        by = person(self.by) if on_record else signer(self.by, self.actor)
        events = self.plan(self.payout(decision), decision.now)
        for event in events:
            book_outcome(decision, self.payout_id, event.model_copy(update={"by": by}))
        if events and self.outcome == "returned" and self.bank_account:
            payout = self.payout(decision)
            flag(decision, payout.currency, payout.flag("returned"))
        elif events and self.instead_of == "returned":
            withdraw_flag(decision, self.payout_id, by=by)
        return self.reply(decision, replayed=not events)

    def plan(self, payout: Payout, now: Instant) -> list[PayoutMarked | OutcomeReversed]:
        """Return the events to record, if any. Previews are built from them too."""
        outcome, stage = self.outcome, payout.stage
        is_done = stage == ("batched" if outcome == "pending" else outcome)
        if is_done and self.instead_of != stage:
            return []
        self._check_allowed(payout)
        marks = self._marks(payout, now)
        if is_done and [each.facts for each in marks] == [each.facts for each in payout.marks]:
            return []
        if self.revision not in (None, payout.revision):
            detail = f"{payout.id} has been given another outcome meanwhile. It is {stage}."
            raise conflict("payout_changed", detail)
        reversal = [OutcomeReversed(approved_by=self.approved_by)] if self.instead_of else []
        return [*reversal, *marks]

    def _check_allowed(self, payout: Payout) -> None:
        outcome, stage = self.outcome, payout.stage
        if payout.batch != self.batch:
            raise conflict("payout_moved", f"{payout.id} has just joined a batch. Try again.")
        if (outcome != "failed" or self.instead_of) and not self.exported:
            raise conflict("payout_not_exported", f"{payout.id} is in no file for the bank.")
        if self.instead_of:
            if stage != self.instead_of:
                detail = f"{payout.id} is {stage}, not {self.instead_of}."
                raise conflict("payout_not_markable", detail)
        elif stage not in (("paid",) if outcome == "returned" else ("requested", "batched")):
            detail = f"{payout.id} is {stage}, so it cannot be marked {outcome}."
            if payout.marks and self.exported:
                detail += f" If that was a mistake, mark it {outcome} instead of {stage}."
            raise conflict("payout_not_markable", detail)
        if outcome == "failed" and self.exported and self.reason not in _BANKS_REASONS:
            # Failing it would free the merchant's money while the bank still pays it.
            detail = (
                f"{payout.id} is in the bank's file, so it can no longer be withheld. If the bank "
                f"will not pay it, give its reason: one of {', '.join(_BANKS_REASONS)}."
            )
            raise conflict("payout_exported", detail)

    def _marks(self, payout: Payout, now: Instant) -> list[PayoutMarked]:
        """A correction books the payout's outcomes anew, and keeps any date not given."""
        if self.outcome == "pending":
            return []
        if (self.effective_at or 0) > now:
            raise invalid("invalid_request", "date: is in the future", "date")
        dates: dict[str, Instant] = {each.outcome: each.effective_at for each in payout.marks}
        at = dates.get(self.outcome, now) if self.effective_at is None else self.effective_at
        at = max(at, payout.created_at)
        if self.outcome != "returned":
            return [self._marked(self.outcome, at)]
        paid_at = dates.get("paid", at)
        paid = [self._marked("paid", paid_at)] if self.instead_of else []
        return [*paid, self._marked("returned", max(at, paid_at))]

    def _marked(self, outcome: Outcome, at: Instant) -> PayoutMarked:
        reason = None if outcome == "paid" else self.reason or "other"
        return PayoutMarked(
            outcome=outcome,
            effective_at=at,
            reason=reason,
            approved_by=self.approved_by,
            bank_account=self.bank_account,
        )
