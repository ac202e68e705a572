"""Cases. An admin key works on them; a finance key reads them."""

from datetime import date, datetime
from typing import Annotated, Any, Literal

from fastapi import Query, Request
from pydantic import BaseModel, Field

from api.http.fields import Input, Listing, PageQuery, ProviderName, Text, Token, listing
from api.http.guard import caller_of, guarded_router, service_of
from domain.bank.entries import MAX_MATCHES
from domain.core.money import MAX_AMOUNT
from domain.operations.cases import Resolution
from domain.settlement.cases import (
    MAX_TEXT_LENGTH,
    ApproveResolution,
    AssignCase,
    NoteCase,
    RejectResolution,
)
from domain.transfers.splits import MAX_SPLITS, Split
from reconciliation.importing.case_service import CaseService
from service.workers.settlement import case_service

reading = guarded_router("Cases", "admin", "finance")
working = guarded_router("Cases", "admin")
routers = [reading, working]

Prose = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_LENGTH)]


class CaseQuery(PageQuery):
    status: Literal["open", "closed"] | None = None
    kind: Token | None = None
    provider: ProviderName | None = None
    owner: Text | None = None
    payment_id: Token | None = None


class CaseNote(BaseModel):
    by: str
    text: str
    at: datetime


ResolutionAction = Literal["write_off", "adjust", "dismiss", "split", "match"]


class LostSplit(Input):
    merchant_id: Token
    amount: int = Field(ge=1, le=MAX_AMOUNT)
    fee: int | None = Field(
        default=None,
        ge=0,
        le=MAX_AMOUNT,
        description="By default the fee that the seller's book shows, or else its `pricing`.",
    )


class ProposedResolution(BaseModel):
    action: ResolutionAction
    account: str | None
    payment_id: str | None
    amount: int | None
    splits: list[LostSplit] | None = None
    items: list[str] | None = None


class CaseProposal(BaseModel):
    remedy: ProposedResolution
    amount: int = Field(description="Positive when it is a gain for the account that bears it.")
    currency: str
    by: str
    why: str


class CaseEnding(BaseModel):
    resolution: str
    why: str
    by: str | None = Field(description="Null, if the case ended by itself.")
    approved_by: str | None


class Case(BaseModel):
    id: str
    kind: str
    status: Literal["open", "closed"]
    summary: str
    subject: str
    provider: str | None
    payment_id: str | None
    amount: int | None
    currency: str | None
    opened_at: datetime
    closed_at: datetime | None
    age_seconds: int
    owner: str | None
    notes: list[CaseNote]
    proposal: CaseProposal | None = Field(description="A resolution that awaits a second approver.")
    ending: CaseEnding | None


class AllowedResolution(BaseModel):
    action: ResolutionAction
    accounts: list[str] = Field(description="For an adjustment, beside `other_system:NAME`.")
    takes_amount: bool


class BankEntry(BaseModel):
    id: str
    file_id: str
    account: str
    day: date
    amount: int
    charges: int | None
    code: str | None
    counterparty: str | None = Field(description="This and the next two go once it is resolved.")
    text: str | None
    bank_reference: str | None
    matched: list[str] = Field(description="The items that explain a part of it.")


class SuggestedMatch(BaseModel):
    item: str
    description: str
    amount: int
    day: date | None
    why: str


class CaseDetail(Case):
    bank_entry: BankEntry | None = Field(default=None, description="The statement's entry, if any.")
    suggestions: list[SuggestedMatch] = Field(default=[], description="What that entry may be.")
    endings: list[AllowedResolution] = Field(description="The ways that it can be resolved now.")
    can_rematch: bool = Field(description="Whether it can end by matching a line and a payment.")
    can_adopt: bool = Field(description="Whether its payment can be recreated from its line.")
    next_case_id: str | None = Field(
        description="The case that its line opened afterwards, as for a difference in amount."
    )
    consequences: list[str] = Field(
        default=[], description="What this request causes, or would without `dry_run`."
    )


class NewOwner(Input):
    owner: Text | None


class Signed(Input):
    by: Text = Field(description="The name of the person who does this.")


class NewNote(Signed):
    text: Prose


class Reasoned(Signed):
    why: Prose


class CaseApproval(Signed):
    dry_run: bool = Field(default=False, description="Only say what would happen.")


class CaseDecision(CaseApproval, Reasoned):
    pass


class Rematch(CaseDecision):
    payment_id: Token | None = None
    line_key: Token | None = Field(
        default=None, description="For a missing item: its line's balance transaction id."
    )


class BankMatch(CaseDecision):
    items: list[Token] = Field(
        min_length=1,
        max_length=MAX_MATCHES,
        description="Each is a suggestion's `item`, a payout's id, or `batch:NUMBER`.",
    )


class BankUnmatch(CaseDecision):
    item: Token = Field(
        description="The entry's id or case, or the provider payout or manual entry that it shows."
    )


class UnmatchedEntry(BaseModel):
    entry_id: str
    case_id: str
    consequences: list[str] = Field(
        description="What this request causes, or would without `dry_run`."
    )


class WriteOff(CaseDecision):
    amount: int | None = Field(
        default=None,
        ge=-MAX_AMOUNT,
        le=MAX_AMOUNT,
        description="For a case that holds no money itself: what the merchant gains.",
    )


class Adjustment(WriteOff):
    account: Token = "adjustments"
    payment_id: Token | None = None


class LostSplits(CaseDecision):
    splits: list[LostSplit] = Field(min_length=1, max_length=MAX_SPLITS)


def _worker(request: Request) -> CaseService:
    return case_service(service_of(request), caller_of(request).key_id)


async def _propose(
    request: Request, case_id: str, resolution: Resolution, body: CaseDecision
) -> Any:
    worker = _worker(request)
    return await worker.propose(case_id, resolution, by=body.by, why=body.why, dry_run=body.dry_run)


@reading.get("/v1/cases", response_model=Listing[Case])
async def list_cases(request: Request, query: Annotated[CaseQuery, Query()]) -> Any:
    """Lists the differences between our books and a provider's that need, or needed, a person."""
    filters = query.model_dump(include={"kind", "provider", "owner", "payment_id"})
    is_open = None if query.status is None else query.status == "open"
    return listing(await _worker(request).page(query.page, is_open=is_open, **filters), dict)


@reading.get("/v1/cases/{case_id}", response_model=CaseDetail)
async def get_case(request: Request, case_id: str) -> Any:
    """Returns a case with its notes, the ways that it can be resolved, and how it ended."""
    return await _worker(request).show(case_id)


@working.post("/v1/cases/{case_id}/assign", response_model=CaseDetail)
async def assign_case(request: Request, case_id: str, body: NewOwner) -> Any:
    """Sets or clears the person who is working on a case."""
    worker = _worker(request)
    return await worker.do(AssignCase(actor=worker.actor, case_id=case_id, owner=body.owner))


@working.post("/v1/cases/{case_id}/notes", response_model=CaseDetail)
async def add_case_note(request: Request, case_id: str, body: NewNote) -> Any:
    """Adds a note. A case that has one no longer stops a period from being closed.

    Notes cannot be erased, so put no personal data in them.
    """
    worker = _worker(request)
    return await worker.do(NoteCase(actor=worker.actor, case_id=case_id, **dict(body)))


@working.post("/v1/cases/{case_id}/rematch", response_model=CaseDetail)
async def rematch_case(request: Request, case_id: str, body: Rematch) -> Any:
    """Matches the case's settlement line to a payment."""
    return await _worker(request).rematch(case_id, **dict(body))


@working.post("/v1/cases/{case_id}/match", response_model=CaseDetail)
async def match_bank_entry(request: Request, case_id: str, body: BankMatch) -> Any:
    """Matches the case's bank entry to provider payouts, our payouts or manual entries.

    A large return only makes a `proposal` to approve.
    """
    return await _worker(request).match(case_id, **dict(body))


@working.post("/v1/bank_entries/unmatch", response_model=UnmatchedEntry)
async def unmatch_bank_entry(request: Request, body: BankUnmatch) -> Any:
    """Undoes one bank entry's match, rule or resolution. The entry becomes a case again."""
    return (await _worker(request).bank.unmatch(**dict(body))).document()


@working.post("/v1/cases/{case_id}/adopt", response_model=CaseDetail)
async def record_missing_payment(request: Request, case_id: str, body: CaseDecision) -> Any:
    """Records a payment that the provider has under our reference and our books lack.

    The case's settlement line is then matched to it.
    """
    return await _worker(request).adopt(case_id, **dict(body))


@working.post("/v1/cases/{case_id}/adjust", response_model=CaseDetail)
async def adjust_case(request: Request, case_id: str, body: Adjustment) -> Any:
    """Books the case's amount to an account. A large one only makes a `proposal` to approve."""
    resolution = Resolution(
        action="adjust", **body.model_dump(exclude={*CaseDecision.model_fields})
    )
    return await _propose(request, case_id, resolution, body)


@working.post("/v1/cases/{case_id}/write_off", response_model=CaseDetail)
async def write_off_case(request: Request, case_id: str, body: WriteOff) -> Any:
    """Books the case's amount as the platform's loss or gain.

    A large one only makes a `proposal` to approve.
    """
    resolution = Resolution(action="write_off", amount=body.amount)
    return await _propose(request, case_id, resolution, body)


@working.post("/v1/cases/{case_id}/split", response_model=CaseDetail)
async def give_lost_splits(request: Request, case_id: str, body: LostSplits) -> Any:
    """Gives the splits of a payment or refund that came back without them after a loss of data.

    A large one only makes a `proposal` to approve.
    """
    splits = tuple(Split(**dict(each)) for each in body.splits)
    return await _propose(request, case_id, Resolution(action="split", splits=splits), body)


@working.post("/v1/cases/{case_id}/dismiss", response_model=CaseDetail)
async def dismiss_case(request: Request, case_id: str, body: CaseDecision) -> Any:
    """Closes a case that needs no entry. If it has a settlement line, that line is reversed."""
    return await _propose(request, case_id, Resolution(action="dismiss"), body)


@working.post("/v1/cases/{case_id}/approve", response_model=CaseDetail)
async def approve_case_resolution(request: Request, case_id: str, body: CaseApproval) -> Any:
    """Approves and books the resolution that somebody else proposed."""
    worker = _worker(request)
    command = ApproveResolution(actor=worker.actor, case_id=case_id, by=body.by)
    return await worker.approve(command, dry_run=body.dry_run)


@working.post("/v1/cases/{case_id}/reject", response_model=CaseDetail)
async def reject_case_resolution(request: Request, case_id: str, body: Reasoned) -> Any:
    """Rejects or withdraws the proposed resolution. The case stays open."""
    worker = _worker(request)
    return await worker.do(RejectResolution(actor=worker.actor, case_id=case_id, **dict(body)))
