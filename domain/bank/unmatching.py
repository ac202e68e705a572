"""Undoing one entry's match, rule or resolution, while the rest of its statement stays booked.

It needs no second approver, because the amount only goes back to an open case. Whatever changes a
merchant's book is corrected there, under that book's own approvals.
"""

from dataclasses import dataclass

from domain.bank.allocation import unmatch_by_hand
from domain.bank.entries import BankEntry, entry_case_id
from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE, book_of
from domain.core.refusals import RefusalError, conflict
from domain.ledger.journal import balance_id
from domain.operations.approvals import signer
from domain.operations.consequences import Consequences, consequences
from domain.settlement.cases import checked_text

NOTHING_TO_UNMATCH = "nothing_to_unmatch"


def in_a_merchants_book() -> RefusalError:
    detail = (
        "That match is in a merchant's book. Correct the payout's outcome, or reverse the manual "
        "entry, and the statement's entry becomes a case."
    )
    return conflict(NOTHING_TO_UNMATCH, detail)


@dataclass(frozen=True, kw_only=True)
class UnmatchEntry(Command[Consequences]):
    entry_id: str
    by: str
    why: str
    dry_run: bool = False

    def streams(self) -> tuple[str, ...]:
        return self.entry_id, entry_case_id(self.entry_id), balance_id(HOUSE)

    def decide(self, decision: Decision) -> Consequences:
        entry = decision.get(self.entry_id, BankEntry)
        by, why = signer(self.by, self.actor), checked_text(self.why, "why")
        if entry.allocation.state == "claimed":
            raise conflict(NOTHING_TO_UNMATCH, "It is being matched. Look again in a moment.")
        if not (entry.allocation.account or any(book_of(x.item) == HOUSE for x in entry.matches)):
            if entry.matches:
                raise in_a_merchants_book()
            raise conflict(NOTHING_TO_UNMATCH, "That entry is neither matched nor booked.")
        scope = decision.dry_run() if self.dry_run else decision
        unmatch_by_hand(scope, entry, by=by, why=why)
        return consequences(scope)
