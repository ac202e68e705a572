"""After a data loss: recording a batch that the bank already has, so that it is not paid again."""

from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.ids import book_of
from domain.ledger import payout_rules
from domain.ledger.journal import balance_id, post
from domain.merchants.merchant import Merchant
from domain.payouts import batches
from domain.payouts.batches import BatchLine, PayoutBatch, batch_id
from domain.payouts.beneficiaries import UNKNOWN
from domain.payouts.files import PayoutFile
from domain.payouts.payout import Payout, PayoutRequested, PayoutUnbatched, join_batch


class LostBatch(NamedTuple):
    """A batch that was exported, but whose events the log has lost."""

    number: int
    currency: str
    lines: tuple[BatchLine, ...]
    by: str = UNKNOWN
    file_digest: str = UNKNOWN
    ticket: str = UNKNOWN
    delivered: bool = True
    file: PayoutFile | None = None


@dataclass(frozen=True, kw_only=True)
class RecoverPayout(Command[bool]):
    """Returns whether the line agrees with the log. The money has left, so no funds are needed."""

    batch: int
    currency: str
    line: BatchLine
    left: int | None = None
    """An earlier batch that the log has it in, but that took it to no bank file."""

    def streams(self) -> tuple[str, ...]:
        book = book_of(self.line.payout_id)
        return self.line.payout_id, book, balance_id(book)

    def decide(self, decision: Decision) -> bool:
        (payout_id, amount, beneficiary), currency = self.line, self.currency
        book = book_of(payout_id)
        if decision.find(book, Merchant) is None:
            return False
        payout = decision.find(payout_id, Payout)
        if payout is None:
            requested = PayoutRequested(amount=amount, currency=currency, at=decision.now)
            payout = decision.open(payout_id, requested)
            post(decision, book, payout_id, payout_rules.requested(currency, amount=amount))
        if (payout.amount, payout.currency) != (amount, currency):
            return False
        if (payout.stage, payout.batch) == ("batched", self.left):
            payout = decision.record(payout_id, PayoutUnbatched())
        if payout.stage == "requested":
            payout = join_batch(decision, payout, self.batch, beneficiary)
        return payout.batch == self.batch


@dataclass(frozen=True, kw_only=True)
class RecoverBatch(Command[bool]):
    """Runs after its payouts are recovered. Returns whether the log lacked the export."""

    lost: LostBatch

    def streams(self) -> tuple[str]:
        return (batch_id(self.lost.number),)

    def decide(self, decision: Decision) -> bool:
        lost, (stream,) = self.lost, self.streams()
        batch = decision.find(stream, PayoutBatch)
        if batch is None:
            drafted = batches.BatchDrafted(
                number=lost.number, currency=lost.currency, by=lost.by, lines=lost.lines
            )
            batch = decision.open(stream, drafted)
            decision.record(stream, batches.BatchFinalized(left_out=(), needs_approval=False))
        if batch.file_digest:
            return False
        filed = {line.payout_id for line in lost.lines}
        if withheld := tuple(x.payout_id for x in batch.lines if x.payout_id not in filed):
            decision.record(stream, batches.PayoutsRemoved(payout_ids=withheld, by=lost.by))
        exported = batches.BatchExported(
            file_digest=lost.file_digest, ticket=lost.ticket, by=lost.by, file=lost.file
        )
        decision.record(stream, exported)
        if lost.delivered:
            decision.record(stream, batches.BatchDelivered())
        return True
