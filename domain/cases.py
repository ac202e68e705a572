"""A case is something that the books cannot explain by themselves, kept open until it is."""

from typing import NamedTuple

from domain.decision import Decision
from domain.events import Change, Opening
from domain.ids import derive_id
from domain.values import Instant


class Case(NamedTuple):
    id: str
    opened: "CaseOpened"
    is_open: bool = True


class CaseOpened(Opening[Case]):
    topic = "case.opened.v1"

    kind: str
    subject: str
    """The attempt or settlement line that it is about."""
    summary: str
    at: Instant
    provider: str | None = None
    payment_id: str | None = None
    amount: int | None = None
    currency: str | None = None

    def open(self, stream: str) -> Case:
        return Case(stream, self)


class CaseClosed(Change[Case]):
    topic = "case.closed.v1"

    resolution: str
    why: str

    def apply(self, case: Case) -> Case:
        return case._replace(is_open=False)


class CaseReopened(Change[Case]):
    topic = "case.reopened.v1"

    def apply(self, case: Case) -> Case:
        return case._replace(is_open=True)


def case_id(book: str, kind: str, subject: str) -> str:
    return derive_id("cas", book, f"{kind}:{subject}")


def open_case(decision: Decision, book: str, opened: CaseOpened, *, reopen: bool = False) -> Case:
    """One subject has one case of each kind, however often it is noticed."""
    stream = case_id(book, opened.kind, opened.subject)
    case = decision.find(stream, Case)
    if case is None:
        return decision.open(stream, opened)
    return decision.record(stream, CaseReopened()) if reopen and not case.is_open else case


def close_case(decision: Decision, stream: str, resolution: str, why: str) -> None:
    case = decision.find(stream, Case)
    if case is not None and case.is_open:
        decision.record(stream, CaseClosed(resolution=resolution, why=why))
