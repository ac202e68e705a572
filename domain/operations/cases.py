"""Cases: discrepancies that need a person's attention, and stay open until they are resolved."""

from typing import Literal, NamedTuple

from domain.bank.cash_book import Match
from domain.core.decision import Decision
from domain.core.events import Change, Opening
from domain.core.ids import derive_id
from domain.core.values import Instant, Value
from domain.transfers.splits import Split

REVERSED = "reversed"
"""The resolution of a case when the import that caused it is reversed."""

DOES_NOT_FIT = "remedy_does_not_fit"


class Resolution(Value):
    """A way to resolve a case by posting a journal entry."""

    action: Literal["write_off", "adjust", "dismiss", "split", "match"]
    account: str | None = None
    payment_id: str | None = None
    amount: int | None = None
    splits: tuple[Split, ...] | None = None
    matches: tuple[Match, ...] | None = None


class Case(NamedTuple):
    id: str
    opened: "CaseOpened"
    is_open: bool = True
    owner: str | None = None
    notes: tuple["CaseNoted", ...] = ()
    proposal: "ResolutionProposed | None" = None
    closed: "CaseClosed | None" = None
    closings: int = 0


class CaseOpened(Opening[Case]):
    topic = "case.opened.v1"

    kind: str
    subject: str
    """The attempt, settlement line, unsettled item or batch that it is about."""
    summary: str
    at: Instant
    provider: str | None = None
    payment_id: str | None = None
    amount: int | None = None
    currency: str | None = None
    evidence: str | None = None
    """The batch or file that shows something to be missing or wrong."""

    def open(self, stream: str) -> Case:
        return Case(stream, self)


class CaseClosed(Change[Case]):
    topic = "case.closed.v1"

    resolution: str
    why: str
    by: str | None = None
    """None if the case was resolved automatically."""
    approved_by: str | None = None

    def apply(self, case: Case) -> Case:
        return case._replace(is_open=False, proposal=None, closed=self, closings=case.closings + 1)


class CaseReopened(Change[Case]):
    topic = "case.reopened.v1"

    def apply(self, case: Case) -> Case:
        return case._replace(is_open=True, closed=None)


class CaseRevised(Change[Case]):
    """The case's facts have changed, so any proposal based on the old facts is dropped."""

    topic = "case.revised.v1"

    summary: str
    amount: int | None = None
    currency: str | None = None
    payment_id: str | None = None

    def apply(self, case: Case) -> Case:
        return case._replace(opened=case.opened.model_copy(update=dict(self)), proposal=None)


class CaseAssigned(Change[Case]):
    topic = "case.assigned.v1"

    owner: str | None = None

    def apply(self, case: Case) -> Case:
        return case._replace(owner=self.owner)


class CaseNoted(Change[Case]):
    topic = "case.noted.v1"

    by: str
    text: str
    at: Instant

    def apply(self, case: Case) -> Case:
        return case._replace(notes=(*case.notes, self))


class ResolutionProposed(Change[Case]):
    topic = "case.remedy_proposed.v1"

    remedy: Resolution
    amount: int
    currency: str
    by: str
    why: str

    def apply(self, case: Case) -> Case:
        return case._replace(proposal=self)


class ProposalRejected(Change[Case]):
    topic = "case.proposal_rejected.v1"

    by: str
    why: str

    def apply(self, case: Case) -> Case:
        return case._replace(proposal=None)


def case_id(book: str, kind: str, subject: str) -> str:
    return derive_id("cas", book, f"{kind}:{subject}")


def open_case(decision: Decision, book: str, opened: CaseOpened, *, reopen: bool = False) -> Case:
    """Open a case. A subject has one case of each kind, however often it is detected."""
    stream = case_id(book, opened.kind, opened.subject)
    case = decision.find(stream, Case)
    if case is None:
        return decision.open(stream, opened)
    if case.closed and (reopen or case.closed.resolution == REVERSED):
        return decision.record(stream, CaseReopened())
    return case


def raise_case(decision: Decision, book: str, opened: CaseOpened) -> Case:
    """Open or reopen a case, and update it if its facts have changed."""
    case = open_case(decision, book, opened, reopen=True)
    facts = {field: getattr(opened, field) for field in CaseRevised.model_fields}
    if all(getattr(case.opened, field) == fact for field, fact in facts.items()):
        return case
    return decision.record(case.id, CaseRevised(**facts))


def close_case(decision: Decision, stream: str, resolution: str, why: str) -> None:
    case = decision.find(stream, Case)
    if case is not None and case.is_open:
        decision.record(stream, CaseClosed(resolution=resolution, why=why))
