"""Operators' commands on cases: assign, annotate and resolve, each recording who and why."""

from dataclasses import dataclass
from typing import NamedTuple

from domain.core.card_numbers import holds_card_number
from domain.core.decision import Command, Decision
from domain.core.ids import book_of, is_id
from domain.core.refusals import RefusalError, conflict, invalid, not_found
from domain.core.text import is_plain_text
from domain.ledger.chart import other_system
from domain.ledger.journal import balance_id
from domain.operations.approvals import Approval, Thresholds, person, signer
from domain.operations.cases import (
    Case,
    CaseAssigned,
    CaseClosed,
    CaseNoted,
    ProposalRejected,
    Resolution,
    ResolutionProposed,
)
from domain.operations.wording import ending_title
from domain.routing.platform import PLATFORM_ID
from domain.settlement.allocation import Target, move_line
from domain.settlement.claims import ABOUT_A_PAYMENT, Allocation, ClaimedLine
from domain.settlement.resolutions import plan, unmatched_line_of

MAX_TEXT_LENGTH = 2_000
MAX_NOTES = 200

PROPOSAL_CHANGED = "The proposal has changed since you saw it."

_RESOLUTIONS = {
    "write_off": "written_off",
    "adjust": "adjusted",
    "dismiss": "dismissed",
    "split": "split",
    "match": "rematched",
}


class CaseUpdate(NamedTuple):
    """A case after a command, and its line if that must now be posted in a merchant's book."""

    case: Case
    to_post: ClaimedLine | None = None


def checked_text(text: str, field: str) -> str:
    text = text.strip().replace("\r\n", "\n")
    if not 0 < len(text) <= MAX_TEXT_LENGTH or not is_plain_text(text.replace("\n", " ")):
        detail = f"{field}: must be from 1 to {MAX_TEXT_LENGTH:,} printable characters"
        raise invalid("invalid_request", detail, field)
    if holds_card_number(text):
        detail = f"{field}: looks like it holds a card number, and the log cannot be erased"
        raise invalid("invalid_request", detail, field)
    return text


@dataclass(frozen=True, kw_only=True)
class CaseCommand(Command[CaseUpdate]):
    case_id: str

    def streams(self) -> tuple[str, ...]:
        if not is_id(self.case_id, "cas"):
            raise not_found("case")
        return self.case_id, balance_id(book_of(self.case_id)), PLATFORM_ID

    def case(self, decision: Decision) -> Case:
        case = decision.find(self.case_id, Case)
        if case is None:
            raise not_found("case")
        return case


def closed_already(ending: CaseClosed) -> RefusalError:
    return conflict(
        "case_closed", f"The case is closed: {ending_title(ending.resolution).lower()}."
    )


def _refuse_if_closed(case: Case) -> None:
    if case.closed:
        raise closed_already(case.closed)


@dataclass(frozen=True, kw_only=True)
class AssignCase(CaseCommand):
    owner: str | None

    def decide(self, decision: Decision) -> CaseUpdate:
        case = self.case(decision)
        owner = None if self.owner is None else person(self.owner, "owner")
        if owner == case.owner:
            return CaseUpdate(case)
        return CaseUpdate(decision.record(case.id, CaseAssigned(owner=owner)))


@dataclass(frozen=True, kw_only=True)
class NoteCase(CaseCommand):
    by: str
    text: str

    def decide(self, decision: Decision) -> CaseUpdate:
        case, by, text = (
            self.case(decision),
            signer(self.by, self.actor),
            checked_text(self.text, "text"),
        )
        if case.notes and (case.notes[-1].by, case.notes[-1].text) == (by, text):
            return CaseUpdate(case)
        if len(case.notes) >= MAX_NOTES:
            raise conflict("too_many_notes", f"A case takes at most {MAX_NOTES} notes.")
        return CaseUpdate(decision.record(case.id, CaseNoted(by=by, text=text, at=decision.now)))


@dataclass(frozen=True, kw_only=True)
class ProposeResolution(CaseCommand):
    """Resolve the case at once or, above the approval threshold, wait for a second approver."""

    resolution: Resolution
    by: str
    why: str
    thresholds: Thresholds

    def decide(self, decision: Decision) -> CaseUpdate:
        case, by, why = (
            self.case(decision),
            signer(self.by, self.actor),
            checked_text(self.why, "why"),
        )
        ending = CaseClosed(resolution=_RESOLUTIONS[self.resolution.action], by=by, why=why)
        if case.closed and case.closed.model_copy(update={"approved_by": None}) == ending:
            return CaseUpdate(case)
        _refuse_if_closed(case)
        amount, currency, _ = plan(decision, case, self.resolution)
        if not self.thresholds.need_second({currency: amount}):
            return _end(decision, case, self.resolution, ending)
        try_resolution(decision.dry_run(), case, self.resolution)
        proposal = ResolutionProposed(
            remedy=self.resolution, amount=amount, currency=currency, by=by, why=why
        )
        if case.proposal and case.proposal != proposal:
            # If it could be replaced, an approver might approve something that they have not seen.
            detail = (
                f"A proposal by {case.proposal.by} awaits approval. Approve or reject it first."
            )
            raise conflict("remedy_pending", detail)
        return CaseUpdate(case if case.proposal else decision.record(case.id, proposal))


def _end(decision: Decision, case: Case, resolution: Resolution, ending: CaseClosed) -> CaseUpdate:
    to_post = plan(decision, decision.record(case.id, ending), resolution).execute()
    return CaseUpdate(decision.get(case.id, Case), to_post)


def try_resolution(trial: Decision, case: Case, resolution: Resolution) -> CaseUpdate:
    """Resolve the case in a dry run, which refuses whatever the real command would."""
    _refuse_if_closed(case)
    plan(trial, case, resolution)
    return _end(
        trial, case, resolution, CaseClosed(resolution=_RESOLUTIONS[resolution.action], why="")
    )


def proposal_of(case: Case) -> ResolutionProposed:
    _refuse_if_closed(case)
    if case.proposal is None:
        raise conflict("no_proposal", "No resolution awaits approval.")
    return case.proposal


@dataclass(frozen=True, kw_only=True)
class ApproveResolution(CaseCommand, Approval[CaseUpdate]):
    seen: ResolutionProposed | None = None
    """If given, the approval applies only to this proposal."""

    def proposal(self) -> tuple[str, type[ResolutionProposed]]:
        return self.streams()[0], ResolutionProposed

    def decide(self, decision: Decision) -> CaseUpdate:
        case, by = self.case(decision), signer(self.by, self.actor)
        if case.closed and case.closed.approved_by == by:
            return CaseUpdate(case)
        proposal = proposal_of(case)
        if self.seen not in (None, proposal):
            raise conflict("proposal_changed", PROPOSAL_CHANGED)
        ending = CaseClosed(
            resolution=_RESOLUTIONS[proposal.remedy.action],
            by=proposal.by,
            why=proposal.why,
            approved_by=self.approver(decision, proposal.by),
        )
        if plan(decision, case, proposal.remedy)[:2] != (proposal.amount, proposal.currency):
            raise conflict(
                "proposal_outdated", "The amount has changed. Reject it, and propose it again."
            )
        return _end(decision, case, proposal.remedy, ending)


@dataclass(frozen=True, kw_only=True)
class RejectResolution(CaseCommand):
    """The proposer may also reject their own proposal."""

    by: str
    why: str

    def decide(self, decision: Decision) -> CaseUpdate:
        case = self.case(decision)
        rejected = ProposalRejected(
            by=signer(self.by, self.actor), why=checked_text(self.why, "why")
        )
        _refuse_if_closed(case)
        return CaseUpdate(decision.record(case.id, rejected) if case.proposal else case)


@dataclass(frozen=True, kw_only=True)
class ReadCase(CaseCommand):
    """Read a case. `to_post` is the unmatched line that it holds, if any."""

    def decide(self, decision: Decision) -> CaseUpdate:
        case = self.case(decision)
        return CaseUpdate(case, unmatched_line_of(decision, case))


@dataclass(frozen=True, kw_only=True)
class RematchLine(Command[ClaimedLine]):
    """Send a line that is a case, or that was booked to an account in error, to a payment."""

    line_id: str
    revision: int
    allocation: Allocation
    by: str
    why: str
    resolution: str = "rematched"

    def streams(self) -> tuple[str, ...]:
        return self.line_id, balance_id(book_of(self.line_id))

    def decide(self, decision: Decision) -> ClaimedLine:
        claimed = decision.get(self.line_id, ClaimedLine)
        if claimed.revision == self.revision + 1 and claimed.allocation == self.allocation:
            return claimed
        if claimed.revision != self.revision or not can_be_rematched(claimed):
            raise conflict("line_is_placed", "The line has been matched or booked already.")
        by, why = signer(self.by, self.actor), checked_text(self.why, "why")
        if held := claimed.allocation.case_id:
            decision.record(held, CaseClosed(resolution=self.resolution, by=by, why=why))
        return move_line(decision, claimed, self.allocation, by=by, why=why)


def can_be_rematched(claimed: ClaimedLine) -> bool:
    allocation = claimed.allocation
    is_other_systems = bool(other_system.name_in(allocation.account or ""))
    # A payment's line reaches a house account only by a rule or a resolution. Either can be wrong.
    was_misplaced = is_other_systems or claimed.line.kind in ABOUT_A_PAYMENT
    return allocation.state == "case" or (allocation.state == "booked" and was_misplaced)


def allocate_to(target: Target, *, by_hand: bool = False) -> Allocation:
    return Allocation(state="claimed", by_hand=by_hand or None, **target._asdict())
