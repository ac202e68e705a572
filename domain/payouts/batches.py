"""A batch of payouts in one currency, kept in the house book.

The payouts are in merchants' books, and no transaction spans two books. So there are three steps.
The batch is drafted with its candidates, each candidate joins or is skipped in its own book, and
the batch is finalized with those that joined. Anybody can finish a draft, with the same result.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.ids import HOUSE, book_of, derive_id
from domain.core.refusals import conflict, invalid, not_found
from domain.ledger.funds import MerchantFunds
from domain.operations.approvals import Approval, Thresholds, signer
from domain.payouts.files import PayoutFile
from domain.payouts.payout import Reason

MAX_BATCH_LINES = 1_000
"""A draft takes about 130 bytes a line, and must fit in one event."""

MAX_BATCH_NUMBER = 999_999_999

BatchStage = Literal["drafted", "awaiting_approval", "ready", "exported", "empty"]
BankStatus = Literal["pending", "accepted", "partly_accepted", "rejected", "duplicate"]


class BatchLine(NamedTuple):
    payout_id: str
    amount: int
    beneficiary: str
    """The keyed hash of the bank details that this line is paid to, whatever changes later."""


class PayoutBatch(NamedTuple):
    number: int
    currency: str
    made_by: str
    lines: tuple[BatchLine, ...]
    sealed: bool = False
    """Whether it is finalized. The fields of this class are also the columns of its table."""
    needs_approval: bool = False
    approved_by: str | None = None
    file_digest: str | None = None
    ticket: str | None = None
    delivered: bool = False
    run: int | None = None
    """The pay run that made it, if any."""
    awaits_run: bool = False
    file: PayoutFile | None = None
    """None until it is exported, and if no bank account was configured for its currency."""
    bank_status: BankStatus | None = None
    """What the bank's status reports say of its file. Accepted does not mean paid."""
    bank_shortfall: int | None = None
    """What the bank's balance lacked to pay it, when that was last looked at."""

    @property
    def bank_account(self) -> str | None:
        return self.file.account if self.file else None

    @property
    def total(self) -> int:
        return sum(line.amount for line in self.lines)

    @property
    def stage(self) -> BatchStage:
        if not self.sealed:
            return "drafted"
        if not self.lines:
            return "empty"
        if self.file_digest:
            return "exported"
        if self.awaits_run:
            return "drafted"
        waits = (self.needs_approval or self.bank_shortfall) and not self.approved_by
        return "awaiting_approval" if waits else "ready"

    def require_exportable(self) -> None:
        if self.stage == "awaiting_approval":
            detail = f"Batch {self.number} needs the approval of somebody besides {self.made_by}."
            raise conflict("approval_needed", detail)
        if self.stage not in ("ready", "exported"):
            raise conflict("batch_not_ready", f"Batch {self.number} is {self.stage}.")

    def without(self, payout_ids: tuple[str, ...]) -> "PayoutBatch":
        gone = set(payout_ids)
        return self._replace(lines=tuple(x for x in self.lines if x.payout_id not in gone))


def uncovered(batch: PayoutBatch, funds: MerchantFunds) -> tuple[str, ...]:
    """Return the payouts that must leave a batch so that the rest pass the funds rule."""
    by_book: dict[str, list[BatchLine]] = {}
    for line in sorted(batch.lines, key=lambda line: line.amount):
        by_book.setdefault(book_of(line.payout_id), []).append(line)
    leaving, currency = [], batch.currency
    # Books in debt come first: removing their payouts lowers the debt that the others must cover.
    for book in sorted(by_book, key=lambda book: -funds.of(book, currency).debt):
        lines = by_book[book]
        while lines and (shortfall := funds.of(book, currency).shortfall):
            line = next((each for each in lines if each.amount >= shortfall), lines[-1])
            lines.remove(line)
            leaving.append(line.payout_id)
            funds.release(book, currency, line.amount)
    return tuple(leaving)


class BatchDrafted(Opening[PayoutBatch]):
    topic = "payout_batch.drafted.v1"

    number: int
    currency: str
    by: str
    lines: tuple[BatchLine, ...]
    run: int | None = None

    def open(self, stream: str) -> PayoutBatch:
        batch = PayoutBatch(self.number, self.currency, self.by, self.lines)
        return batch._replace(run=self.run, awaits_run=self.run is not None)


class BatchFinalized(Change[PayoutBatch]):
    topic = "payout_batch.sealed.v1"

    left_out: tuple[str, ...]
    needs_approval: bool

    def apply(self, batch: PayoutBatch) -> PayoutBatch:
        kept = batch.without(self.left_out)
        return kept._replace(sealed=True, needs_approval=self.needs_approval)


class PayoutsRemoved(Change[PayoutBatch]):
    """Payouts leave the batch before it is exported. Each then fails in its own book."""

    topic = "payout_batch.payouts_struck.v1"

    payout_ids: tuple[str, ...]
    by: str
    reason: Reason | None = None

    def apply(self, batch: PayoutBatch) -> PayoutBatch:
        return batch.without(self.payout_ids)


class PayoutsHeld(Change[PayoutBatch]):
    """Payouts leave the batch before it is exported. Each then waits for another batch."""

    topic = "payout_batch.payouts_held.v1"

    lines: tuple[BatchLine, ...]
    approved: bool
    by: str

    def apply(self, batch: PayoutBatch) -> PayoutBatch:
        return batch.without(tuple(line.payout_id for line in self.lines))


class BatchApproved(Change[PayoutBatch]):
    topic = "payout_batch.approved.v1"

    by: str

    def apply(self, batch: PayoutBatch) -> PayoutBatch:
        return batch._replace(approved_by=self.by)


class BatchExported(Change[PayoutBatch]):
    """Recorded before the file is written. From then on the batch's lines never change."""

    topic = "payout_batch.exported.v1"

    file_digest: str
    ticket: str
    """A random token of the run that exported the batch. Only that run may hand over the file."""
    by: str
    file: PayoutFile | None = None

    def claim(self, stream: str) -> str:
        return f"batch_exported:{stream}"

    def apply(self, batch: PayoutBatch) -> PayoutBatch:
        return batch._replace(file_digest=self.file_digest, ticket=self.ticket, file=self.file)


class BatchDelivered(Change[PayoutBatch]):
    """The batch's file is known to have been handed over."""

    topic = "payout_batch.delivered.v1"

    def apply(self, batch: PayoutBatch) -> PayoutBatch:
        return batch._replace(delivered=True)


class BatchAnswered(Change[PayoutBatch]):
    topic = "payout_batch.answered.v1"

    status: BankStatus

    def apply(self, batch: PayoutBatch) -> PayoutBatch:
        return batch._replace(bank_status=self.status)


def batch_id(number: int) -> str:
    return derive_id("pbt", HOUSE, str(number))


@dataclass(frozen=True, kw_only=True)
class OnBatch(Command[PayoutBatch]):
    number: int

    def streams(self) -> tuple[str, ...]:
        return (batch_id(self.number),)

    def batch(self, decision: Decision) -> PayoutBatch:
        batch = decision.find(batch_id(self.number), PayoutBatch)
        if batch is None:
            raise not_found("batch")
        return batch

    def record(self, decision: Decision, event: Change[PayoutBatch]) -> PayoutBatch:
        return decision.record(batch_id(self.number), event)


@dataclass(frozen=True, kw_only=True)
class DraftBatch(OnBatch):
    """If somebody else has taken this number, their batch is returned instead."""

    currency: str
    lines: tuple[BatchLine, ...]
    by: str
    run: int | None = None

    def decide(self, decision: Decision) -> PayoutBatch:
        if existing := decision.find(batch_id(self.number), PayoutBatch):
            return existing
        payouts = {line.payout_id for line in self.lines}
        if not 0 < len(payouts) == len(self.lines) <= MAX_BATCH_LINES:
            detail = f"A batch holds from 1 to {MAX_BATCH_LINES:,} different payouts."
            raise invalid("invalid_request", detail)
        drafted = BatchDrafted(
            number=self.number,
            currency=self.currency,
            by=signer(self.by, self.actor),
            lines=self.lines,
            run=self.run,
        )
        return decision.open(batch_id(self.number), drafted)


@dataclass(frozen=True, kw_only=True)
class FinalizeBatch(OnBatch):
    left_out: tuple[str, ...]
    thresholds: Thresholds
    unreviewed: int = 0
    """The most that one merchant is paid, in this batch and earlier ones, without any approver
    having seen its bank details. Otherwise one key could redirect any sum in small batches."""
    approved: tuple[str, ...] = ()
    """The payouts that an approver has passed for these bank details, and that were then held."""

    def decide(self, decision: Decision) -> PayoutBatch:
        batch = self.batch(decision)
        if batch.sealed:
            return batch
        total = batch.without(self.left_out + self.approved).total
        large = self.thresholds.need_second({batch.currency: max(total, self.unreviewed)})
        return self.record(decision, BatchFinalized(left_out=self.left_out, needs_approval=large))


@dataclass(frozen=True, kw_only=True)
class PreviewBatch(Command[PayoutBatch]):
    """The batch that a draft would become if every candidate joined it."""

    draft: DraftBatch
    finalize: FinalizeBatch

    def streams(self) -> tuple[str, ...]:
        return self.draft.streams()

    def decide(self, decision: Decision) -> PayoutBatch:
        trial = decision.dry_run()
        self.draft.decide(trial)
        return self.finalize.decide(trial)


@dataclass(frozen=True, kw_only=True)
class RemovePayouts(OnBatch):
    """Takes payouts out of a batch. An exported batch is returned unchanged."""

    payout_ids: tuple[str, ...]
    by: str
    reason: Reason | None = None

    def decide(self, decision: Decision) -> PayoutBatch:
        batch, wanted = self.batch(decision), set(self.payout_ids)
        removed = tuple(line.payout_id for line in batch.lines if line.payout_id in wanted)
        if batch.file_digest or not removed:
            return batch
        by = signer(self.by, self.actor)
        return self.record(decision, PayoutsRemoved(payout_ids=removed, by=by, reason=self.reason))


@dataclass(frozen=True, kw_only=True)
class HoldPayouts(OnBatch):
    """Takes payouts out of a ready batch without failing them. Another is returned unchanged."""

    payout_ids: tuple[str, ...]
    by: str

    def decide(self, decision: Decision) -> PayoutBatch:
        batch, wanted = self.batch(decision), set(self.payout_ids)
        lines = tuple(line for line in batch.lines if line.payout_id in wanted)
        if batch.stage != "ready" or not lines:
            return batch
        by, approved = signer(self.by, self.actor), batch.approved_by is not None
        return self.record(decision, PayoutsHeld(lines=lines, approved=approved, by=by))


@dataclass(frozen=True, kw_only=True)
class ApproveBatch(OnBatch, Approval[PayoutBatch]):
    def proposal(self) -> tuple[str, type[BatchDrafted]]:
        return batch_id(self.number), BatchDrafted

    def decide(self, decision: Decision) -> PayoutBatch:
        batch = self.batch(decision)
        approver = self.approver(decision, batch.made_by)
        if batch.approved_by:
            return batch
        if batch.stage != "awaiting_approval":
            detail = f"Batch {batch.number} is {batch.stage}, and awaits no approval."
            raise conflict("batch_not_approvable", detail)
        return self.record(decision, BatchApproved(by=approver))


@dataclass(frozen=True, kw_only=True)
class ExportBatch(OnBatch):
    line_count: int
    """The lines in the caller's file. A batch only loses lines, so an equal count is a match."""
    file_digest: str
    ticket: str
    by: str
    file: PayoutFile | None = None

    def decide(self, decision: Decision) -> PayoutBatch:
        batch, by = self.batch(decision), signer(self.by, self.actor)
        batch.require_exportable()
        if self.line_count != len(batch.lines):
            raise conflict("batch_changed", f"Batch {batch.number} has just changed. Try again.")
        if batch.file_digest:
            return batch
        exported = BatchExported(
            file_digest=self.file_digest, ticket=self.ticket, by=by, file=self.file
        )
        return self.record(decision, exported)


@dataclass(frozen=True, kw_only=True)
class RecordDelivery(OnBatch):
    def decide(self, decision: Decision) -> PayoutBatch:
        batch = self.batch(decision)
        due = batch.file_digest and not batch.delivered
        return self.record(decision, BatchDelivered()) if due else batch
