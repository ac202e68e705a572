"""Recording, where lines are claimed, what merchants' books did with them."""

from dataclasses import dataclass

from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE, derive_id
from domain.core.money import format_money
from domain.ledger.journal import balance_id
from domain.operations.cases import CaseOpened, open_case
from domain.settlement.allocation import LineProblem, line_name, move_line
from domain.settlement.batching import for_each
from domain.settlement.claims import (
    FEE_MISMATCH,
    Allocation,
    ClaimedLine,
    LineFlagged,
    LinesPosted,
    Receipt,
    claims_book,
)
from domain.settlement.posting import MatchResult


@dataclass(frozen=True, kw_only=True)
class RecordLineResults(Command[None]):
    """Mark lines as posted, and open a case for each that was rejected or overcharged."""

    posted: tuple[str, ...]
    exceptions: tuple[MatchResult, ...]
    """The results that need more than being marked as posted."""
    revisions: tuple[int, ...] = ()
    """The posted lines' revisions. A line that was reversed is posted again in a later revision."""
    shard: int = 0
    """The shard that has the claims. Only the first takes exceptions."""

    def streams(self) -> list[str]:
        key = f"{''.join(self.posted)}{self.revisions}"
        receipt = derive_id("rcp", claims_book(self.shard), key)
        return [receipt, balance_id(HOUSE), *(result.line_id for result in self.exceptions)]

    def decide(self, decision: Decision) -> None:
        for_each(self.exceptions, lambda result: _record_result(decision, result))
        receipt = self.streams()[0]
        if self.posted and decision.find(receipt, Receipt) is None:
            decision.open(receipt, LinesPosted(line_ids=self.posted))


def fee_case(decision: Decision, claimed: ClaimedLine, overcharge: int) -> CaseOpened:
    line = claimed.line
    return CaseOpened(
        kind=FEE_MISMATCH,
        subject=claimed.id,
        summary=(
            f"{line_name(line)} has a fee of {format_money(line.fee, line.currency)}, where the "
            f"contract gives {format_money(line.fee - overcharge, line.currency)}."
        ),
        at=decision.now,
        provider=claimed.provider,
        payment_id=claimed.allocation.payment_id,
        amount=-overcharge,
        currency=line.currency,
    )


def _record_result(decision: Decision, result: MatchResult) -> None:
    claimed = decision.get(result.line_id, ClaimedLine)
    if claimed.revision != result.revision:
        return
    line, payment_id = claimed.line, claimed.allocation.payment_id
    flag = result.case_id
    if result.outcome == "earlier":
        move_line(decision, claimed, Allocation(state="earlier", payment_id=payment_id))
    elif rejection := result.rejection:
        summary = f"{line_name(line)} {rejection.summary}"
        problem = LineProblem(rejection.kind, summary, payment_id, rejection.difference)
        move_line(decision, claimed, problem)
    elif result.overcharge and not flag:
        flag = open_case(decision, HOUSE, fee_case(decision, claimed, result.overcharge)).id
    if flag and flag != claimed.case_id:
        decision.record(claimed.id, LineFlagged(case_id=flag))
