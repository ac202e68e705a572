"""An outcome for payouts that is above the threshold, and so waits for a second approver.

A proposal is in the house book and its payouts are in others. Once it is approved, each payout is
marked in its own book, and the proposal is then closed. Every step is safe to repeat.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.ids import HOUSE, derive_id
from domain.core.refusals import conflict, not_found
from domain.core.values import Instant
from domain.ledger.payout_rules import Outcome
from domain.operations.approvals import Approval, Thresholds, signer
from domain.payouts.commands import ReportedOutcome
from domain.payouts.payout import NewOutcome, Payout, Reason

PROPOSAL = "pop"

ProposalStatus = Literal["awaiting_approval", "approved", "booked", "rejected"]


class ProposedPayout(NamedTuple):
    """A payout in a proposal, with its revision then, so that a later change is noticed."""

    payout_id: str
    revision: int


class OutcomeProposal(NamedTuple):
    id: str
    proposed: "OutcomeProposed"
    status: ProposalStatus = "awaiting_approval"
    decided_by: str | None = None


class OutcomeProposed(Opening[OutcomeProposal]):
    topic = "payout_outcome.proposed.v1"

    outcome: NewOutcome
    reason: Reason | None = None
    effective_at: Instant | None = None
    instead_of: Outcome | None = None
    payouts: tuple[ProposedPayout, ...]
    totals: dict[str, int]
    """By currency."""
    by: str
    at: Instant

    @property
    def marking(self) -> ReportedOutcome:
        return ReportedOutcome(self.outcome, self.reason, self.effective_at, self.instead_of)

    def open(self, stream: str) -> OutcomeProposal:
        return OutcomeProposal(stream, self)


class OutcomeDecided(Change[OutcomeProposal]):
    topic = "payout_outcome.decided.v1"

    status: Literal["approved", "rejected"]
    by: str

    def apply(self, proposal: OutcomeProposal) -> OutcomeProposal:
        return proposal._replace(status=self.status, decided_by=self.by)


class OutcomeBooked(Change[OutcomeProposal]):
    """Each payout of an approved proposal has been marked, or its outcome was refused."""

    topic = "payout_outcome.booked.v1"

    def apply(self, proposal: OutcomeProposal) -> OutcomeProposal:
        return proposal._replace(status="booked")


@dataclass(frozen=True, kw_only=True)
class _OnProposal(Command[OutcomeProposal]):
    proposal_id: str

    def streams(self) -> tuple[str, ...]:
        return (self.proposal_id,)

    def find(self, decision: Decision) -> OutcomeProposal:
        proposal = decision.find(self.proposal_id, OutcomeProposal)
        if proposal is None:
            raise not_found("proposal")
        return proposal


@dataclass(frozen=True, kw_only=True)
class ProposeOutcome(_OnProposal):
    marking: ReportedOutcome
    payouts: tuple[ProposedPayout, ...]
    totals: dict[str, int]
    by: str

    def decide(self, decision: Decision) -> OutcomeProposal:
        if earlier := decision.find(self.proposal_id, OutcomeProposal):
            return earlier
        proposed = OutcomeProposed(
            **self.marking._asdict(),
            payouts=self.payouts,
            totals=self.totals,
            by=signer(self.by, self.actor),
            at=decision.now,
        )
        return decision.open(self.proposal_id, proposed)


@dataclass(frozen=True, kw_only=True)
class ApproveOutcome(_OnProposal, Approval[OutcomeProposal]):
    def proposal(self) -> tuple[str, type[OutcomeProposed]]:
        return self.proposal_id, OutcomeProposed

    def decide(self, decision: Decision) -> OutcomeProposal:
        proposal = self.find(decision)
        if proposal.status == "rejected":
            raise conflict("proposal_decided", f"{proposal.decided_by} has rejected it.")
        if proposal.status != "awaiting_approval":
            return proposal
        approver = self.approver(decision, proposal.proposed.by)
        return decision.record(proposal.id, OutcomeDecided(status="approved", by=approver))


@dataclass(frozen=True, kw_only=True)
class RejectOutcome(_OnProposal):
    """The proposer may reject a proposal too, since that moves no money."""

    by: str

    def decide(self, decision: Decision) -> OutcomeProposal:
        proposal, by = self.find(decision), signer(self.by, self.actor)
        if proposal.status == "rejected":
            return proposal
        if proposal.status != "awaiting_approval":
            detail = f"{proposal.decided_by} has approved it. Correct the outcome instead."
            raise conflict("proposal_decided", detail)
        return decision.record(proposal.id, OutcomeDecided(status="rejected", by=by))


@dataclass(frozen=True, kw_only=True)
class CloseProposal(_OnProposal):
    def decide(self, decision: Decision) -> OutcomeProposal:
        proposal = self.find(decision)
        is_due = proposal.status == "approved"
        return decision.record(proposal.id, OutcomeBooked()) if is_due else proposal


class UnapprovedOutcomes(NamedTuple):
    """The payouts of one batch that were given back or corrected without a second approver."""

    amounts: Mapping[str, int]


class UnapprovedOutcomesOpened(Opening[UnapprovedOutcomes]):
    topic = "unapproved_outcomes.opened.v1"

    batch: int

    def open(self, stream: str) -> UnapprovedOutcomes:
        return UnapprovedOutcomes({})


class UnapprovedOutcomesCounted(Change[UnapprovedOutcomes]):
    topic = "unapproved_outcomes.counted.v1"

    amounts: dict[str, int]
    """By payout."""

    def apply(self, counted: UnapprovedOutcomes) -> UnapprovedOutcomes:
        return UnapprovedOutcomes({**counted.amounts, **self.amounts})


def _unapproved_id(batch: int) -> str:
    return derive_id("puo", HOUSE, str(batch))


@dataclass(frozen=True, kw_only=True)
class CountTowardsThreshold(Command[bool]):
    """Returns whether one person may release these exported payouts, and if so counts them.

    Earlier releases from their batches count too. One writer keeps that count, so splitting
    a batch gains nothing, even over requests that arrive together.
    """

    payouts: tuple[Payout, ...]
    thresholds: Thresholds
    dry_run: bool = False

    def streams(self) -> list[str]:
        return list({_unapproved_id(each.batch or 0) for each in self.payouts})

    def decide(self, decision: Decision) -> bool:
        batches: dict[tuple[int, str], dict[str, int]] = {}
        for each in self.payouts:
            batches.setdefault((each.batch or 0, each.currency), {})[each.id] = each.amount
        totals: Counter[str] = Counter()
        for (number, currency), amounts in batches.items():
            earlier = decision.find(_unapproved_id(number), UnapprovedOutcomes)
            totals[currency] += sum({**(earlier.amounts if earlier else {}), **amounts}.values())
        if self.thresholds.need_second(totals):
            return False
        if not self.dry_run:
            for (number, _), amounts in batches.items():
                stream = _unapproved_id(number)
                if decision.find(stream, UnapprovedOutcomes) is None:
                    decision.open(stream, UnapprovedOutcomesOpened(batch=number))
                decision.record(stream, UnapprovedOutcomesCounted(amounts=amounts))
        return True
