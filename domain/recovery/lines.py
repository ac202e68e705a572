"""Settlement lines whose claims are kept, after a loss has taken their merchant's side.

Such a line is claimed again in the house book, and then goes the way of a line that has just been
imported.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE
from domain.ledger.journal import balance_id
from domain.payments.payment import Payment
from domain.settlement.allocation import LineProblem, line_name, move_line
from domain.settlement.batching import for_each
from domain.settlement.claims import (
    UNKNOWN_LINE,
    Allocation,
    ClaimedLine,
    LineClaimedAgain,
    LineReversed,
)
from domain.settlement.files import ImportedFile


class LostLine(NamedTuple):
    line_id: str
    revision: int
    has_payment: bool
    is_unposted: bool = False
    """Its payment has reversed it, in a reversal that the house book may have lost."""
    restored: Allocation | None = None
    """Its allocation before its own shard reversed it, in a reversal that the house book lost."""


@dataclass(frozen=True, kw_only=True)
class FindLostLines(Command[list[LostLine]]):
    """Returns the lines that their payments know nothing of. The payments are in one shard."""

    lines: tuple[ClaimedLine, ...]

    def streams(self) -> list[str]:
        return [each.allocation.payment_id or "" for each in self.lines]

    def decide(self, decision: Decision) -> list[LostLine]:
        return [lost for lost in for_each(self.lines, partial(_if_lost, decision)) if lost]


def _if_lost(decision: Decision, claimed: ClaimedLine) -> LostLine | None:
    payment = decision.find(claimed.allocation.payment_id or "", Payment)
    if payment is None:
        return LostLine(claimed.id, claimed.revision, has_payment=False)
    if (claimed.id, claimed.revision) in payment.reversed_lines:
        return LostLine(claimed.id, claimed.revision, has_payment=True, is_unposted=True)
    if any(settled.by == claimed.id for settled in payment.settlements):
        return None
    has_attempt = claimed.allocation.attempt_id in (None, *payment.attempts)
    return LostLine(claimed.id, claimed.revision, has_payment=has_attempt)


@dataclass(frozen=True, kw_only=True)
class ClaimLostLines(Command[int]):
    """A line whose payment was lost too becomes a case, from which the charge is recovered."""

    lines: tuple[LostLine, ...]

    def streams(self) -> list[str]:
        return [balance_id(HOUSE), *(each.line_id for each in self.lines)]

    def decide(self, decision: Decision) -> int:
        return sum(for_each(self.lines, partial(_claim_again, decision)))


def _claim_again(decision: Decision, lost: LostLine) -> bool:
    claimed = decision.get(lost.line_id, ClaimedLine)
    if claimed.revision != lost.revision:
        return False
    if lost.is_unposted:
        file = decision.find(claimed.file_id, ImportedFile)
        if file and file.reversal:
            return False
        # Its file counts as imported again. This gives the line's entries a new source.
        decision.record(claimed.id, LineReversed())
    again = LineClaimedAgain(
        file_id=claimed.file_id,
        line=claimed.line,
        effective_at=claimed.effective_at,
        before_cut_over=claimed.before_cut_over,
        place=lost.restored or claimed.allocation,
    )
    claimed = decision.record(claimed.id, again)
    if not lost.has_payment:
        summary = f"{line_name(claimed.line)} belongs to a charge that a loss of data has taken."
        move_line(decision, claimed, LineProblem(UNKNOWN_LINE, summary))
    return True
