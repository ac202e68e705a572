"""Reversing an import: its approval, its lines and its cases.

Once a reversal has started, no more of the file's lines can be claimed. Every later step is
idempotent, so any process can finish an interrupted reversal.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Event
from domain.core.ids import HOUSE, book_of, is_id
from domain.core.refusals import conflict, not_found
from domain.ledger.journal import balance_id
from domain.operations.approvals import Approval, Thresholds, signer
from domain.operations.cases import REVERSED, Case, CaseClosed, CaseReopened
from domain.settlement.allocation import house_entry
from domain.settlement.batching import for_each
from domain.settlement.booking_summary import BookingSummary, summarize_step
from domain.settlement.cases import checked_text
from domain.settlement.claims import ClaimedLine, LineReversed
from domain.settlement.files import (
    FileReversed,
    ImportedFile,
    ReversalProposed,
    ReversalRejected,
    ReversalStarted,
)
from domain.settlement.gaps import RemainderCleared
from domain.settlement.unposting import PostedEntry, post_reversal


@dataclass(frozen=True, kw_only=True)
class ReadFile(Command[ImportedFile]):
    file_id: str

    def streams(self) -> tuple[str, ...]:
        if not is_id(self.file_id, "fil") or book_of(self.file_id) != HOUSE:
            raise not_found("imported file")
        return (self.file_id,)

    def file(self, decision: Decision) -> ImportedFile:
        file = decision.find(self.file_id, ImportedFile)
        if file is None:
            raise not_found("imported file")
        return file

    def decide(self, decision: Decision) -> ImportedFile:
        return self.file(decision)


@dataclass(frozen=True, kw_only=True)
class ProposeReversal(ReadFile):
    """Start the reversal at once or, above the approval threshold, wait for a second approver."""

    amounts: dict[str, int]
    by: str
    why: str
    thresholds: Thresholds
    dry_run: bool = False

    def decide(self, decision: Decision) -> ImportedFile:
        decision = decision.dry_run() if self.dry_run else decision
        file, by, why = (
            self.file(decision),
            signer(self.by, self.actor),
            checked_text(self.why, "why"),
        )
        if file.reversal or (file.proposal and file.proposal.amounts == self.amounts):
            return file
        if self.thresholds.need_second(self.amounts):
            return decision.record(file.id, ReversalProposed(amounts=self.amounts, by=by, why=why))
        return decision.record(file.id, ReversalStarted(by=by, why=why))


@dataclass(frozen=True, kw_only=True)
class ApproveReversal(ReadFile, Approval[ImportedFile]):
    amounts: dict[str, int]
    """The file's current totals, which may have grown since the proposal."""

    def proposal(self) -> tuple[str, type[Event]]:
        return self.file_id, ReversalProposed

    def decide(self, decision: Decision) -> ImportedFile:
        file = self.file(decision)
        if file.reversal:
            return file
        if (proposal := file.proposal) is None:
            raise conflict("no_proposal", "No reversal of this file awaits approval.")
        approver = self.approver(decision, proposal.by)
        if any(amount > proposal.amounts.get(code, 0) for code, amount in self.amounts.items()):
            detail = "More of the file has been imported since. Ask for the reversal again."
            raise conflict("proposal_outdated", detail)
        started = ReversalStarted(by=proposal.by, why=proposal.why, approved_by=approver)
        return decision.record(file.id, started)


@dataclass(frozen=True, kw_only=True)
class RejectReversal(ReadFile):
    """The proposer may also reject their own proposal."""

    by: str
    why: str

    def decide(self, decision: Decision) -> ImportedFile:
        file = self.file(decision)
        rejected = ReversalRejected(
            by=signer(self.by, self.actor), why=checked_text(self.why, "why")
        )
        if file.reversal:
            raise conflict("already_reversed", "It is too late for that. Import the file again.")
        return decision.record(file.id, rejected) if file.proposal else file


@dataclass(frozen=True, kw_only=True)
class ReverseLines(Command[BookingSummary]):
    """Reverse lines that merchants' books have unposted. Skips any that was reallocated since."""

    revisions: dict[str, int]
    """By the lines' streams, in one shard."""
    dry_run: bool = False

    def streams(self) -> list[str]:
        return [*self.revisions, balance_id(HOUSE)]

    def decide(self, decision: Decision) -> BookingSummary:
        def reverse_line(decision: Decision, stream: str) -> None:
            claimed = decision.get(stream, ClaimedLine)
            if claimed.revision == self.revisions[stream] and not claimed.handed_over:
                if entry := house_entry(claimed):
                    posted = PostedEntry(
                        "line", claimed.source, claimed.effective_at, entry.postings
                    )
                    post_reversal(decision, HOUSE, posted, None)
                if claimed.allocation.case_id:
                    _end_case(decision, CaseToEnd(claimed.allocation.case_id))
                decision.record(stream, LineReversed())

        return summarize_step(
            decision,
            lambda scope: for_each(self.revisions, partial(reverse_line, scope)),
            dry_run=self.dry_run,
        )


class CaseToEnd(NamedTuple):
    id: str
    closings: int | None = None
    """How often it had been closed when `resolutions` were read."""
    resolutions: tuple[PostedEntry, ...] = ()
    """The entries that operators booked to resolve the case, relying on the file."""
    remainder: int = 0
    """The amount that those entries cleared from the case's batch."""


@dataclass(frozen=True, kw_only=True)
class EndCases(Command[BookingSummary]):
    """Close cases that came from a reversed import. They must all be in one book."""

    cases: tuple[CaseToEnd, ...]
    dry_run: bool = False

    def streams(self) -> list[str]:
        return [balance_id(book_of(self.cases[0].id)), *(each.id for each in self.cases)]

    def decide(self, decision: Decision) -> BookingSummary:
        return summarize_step(
            decision,
            lambda scope: for_each(self.cases, partial(_end_case, scope)),
            dry_run=self.dry_run,
        )


def _end_case(decision: Decision, ending: CaseToEnd) -> None:
    case = decision.get(ending.id, Case)
    if ending.closings not in (None, case.closings):
        return
    if ending.resolutions and not case.is_open:
        case = decision.record(case.id, CaseReopened())
    for entry in ending.resolutions:
        post_reversal(decision, book_of(case.id), entry, None)
    if ending.remainder:
        cleared = RemainderCleared(batch_id=case.opened.subject, amount=-ending.remainder)
        decision.record(case.id, cleared)
    if case.is_open:
        why = "The import that it came from was reversed."
        decision.record(case.id, CaseClosed(resolution=REVERSED, why=why))


@dataclass(frozen=True, kw_only=True)
class ResumeReversal(ReadFile):
    """Another shard has lost its part of a reversal that the house book has finished."""

    imports: int

    def decide(self, decision: Decision) -> ImportedFile:
        file = self.file(decision)
        if file.reversal and file.is_reversed and file.imports == self.imports:
            return decision.record(file.id, file.reversal)
        return file


@dataclass(frozen=True, kw_only=True)
class FinishReversal(ReadFile):
    """It does nothing if its reversal has ended, since the file may be imported afresh."""

    imports: int

    def decide(self, decision: Decision) -> ImportedFile:
        file = self.file(decision)
        if (file.status, file.imports) == ("reversing", self.imports):
            return decision.record(file.id, FileReversed())
        return file
