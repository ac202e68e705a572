"""Payouts for merchants; batches and the bank's answers for the platform."""

from datetime import date as Day
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal, Self

from fastapi import Path, Query, Request, Response
from pydantic import BaseModel, Field, model_validator

from api.http.fields import (
    IDEMPOTENCY_KEY,
    Amount,
    CurrencyCode,
    Input,
    Listing,
    PageQuery,
    Text,
    TimeBounds,
    Token,
    idempotency_key,
    listing,
)
from api.http.guard import caller_of, guarded_router, json_response, own_id, service_of
from domain.core.ids import derive_id
from domain.core.refusals import not_found
from domain.ledger.payout_rules import Outcome
from domain.payouts.batches import MAX_BATCH_LINES, MAX_BATCH_NUMBER, BankStatus, BatchStage
from domain.payouts.commands import CancelPayout
from domain.payouts.files import PayoutFormat
from domain.payouts.payout import PAYOUT, HoldReason, NewOutcome, Reason, Stage
from domain.payouts.proposals import ProposalStatus
from finance.payouts.exporting import Signatory
from finance.payouts.outcomes import OutcomeService
from finance.payouts.reads import Unpayable
from finance.payouts.service import PayoutService
from projections import payout_queries
from projections.payout_queries import (
    batch_document,
    payout_document,
    proposal_document,
    reply_document,
)
from service import finance

own = guarded_router("Payouts", "merchant")
reading = guarded_router("Payouts", "finance", "admin")
acting = guarded_router("Payouts", "admin")
routers = [own, reading, acting]

_FILE_TYPES = ("text/csv", "application/xml", "text/plain")

BatchNumber = Annotated[int, Path(ge=1, le=MAX_BATCH_NUMBER)]


class NewPayout(Input):
    amount: Amount
    currency: CurrencyCode


class Payout(BaseModel):
    id: str
    amount: int
    currency: str
    status: Literal["pending", "succeeded", "failed"]
    stage: Stage
    held_for: HoldReason | None = Field(description="Why it cannot go to the bank yet.")
    reason: Reason | None = Field(description="Why it failed or came back.")
    created_at: datetime


class PayoutQuery(PageQuery):
    stage: Stage | None = None


class Signed(Input):
    by: Text = Field(description="The name of the person who does this.")


class Account(BaseModel):
    name: str | None = Field(description="`null` if the details were erased.")
    account_ends_in: str | None
    given_by: str
    given_with: str = Field(description="The key, console account or login that gave them.")
    given_at: datetime


class Batch(BaseModel):
    number: int
    stage: BatchStage
    currency: str
    total: int
    payouts: int
    made_by: str
    approved_by: str | None
    run: int | None = Field(description="The pay run that made it, if any.")
    bank_shortfall: int | None = Field(
        description="What the bank's balance lacks to pay it. Approving it accepts that."
    )


class PreviousAccount(Account):
    changed_fields: list[str] = Field(description="Those in which the line's details differ.")


class PayoutBatchLine(Account):
    details_changed: bool = Field(
        description="The merchant's last approved batch went to other details, or there is none."
    )
    previous: PreviousAccount | None = Field(description="The details that these replaced.")
    replaced_at: datetime | None = Field(description="Set if the merchant now has other details.")
    payout_id: str
    merchant_id: str
    amount: int
    held_for: Unpayable | None = Field(description="Why the batch goes without it.")
    waits: bool = Field(description="Whether it then waits for another batch. Otherwise it fails.")
    problem: str | None = Field(description="What the bank's file cannot carry, if anything.")
    reference: str = Field(description="What the bank's statements and answers call it.")


class ApprovedBatch(Batch):
    withheld: list[str] = Field(
        description="Payouts that could no longer be paid. They have failed."
    )
    withheld_for: dict[str, Unpayable]


class BatchFile(BaseModel):
    bank_account: str | None
    format: PayoutFormat
    message_id: str | None
    execution_date: Day | None
    bank_status: BankStatus | None = Field(description="Accepted does not yet mean paid.")


class ReviewedBatch(Batch):
    lines: list[PayoutBatchLine]
    file: BatchFile


class NewPayoutOutcome(Signed):
    outcome: NewOutcome
    instead_of: Outcome | None = Field(
        default=None, description="Corrects this outcome, which was booked by mistake."
    )
    payout_ids: list[Token] | None = Field(default=None, min_length=1, max_length=MAX_BATCH_LINES)
    batch: int | None = Field(
        default=None,
        ge=1,
        le=MAX_BATCH_NUMBER,
        description="Its payouts that have no outcome yet, or that have `instead_of`.",
    )
    reason: Reason | None = None
    date: Token | None = Field(default=None, description="The bank's day, as YYYY-MM-DD.")
    dry_run: bool = Field(default=False, description="Only show what would be booked.")

    @model_validator(mode="after")
    def _names_payouts_one_way(self) -> Self:
        if (self.payout_ids is None) == (self.batch is None):
            raise ValueError("give either payout_ids or batch")
        return self


class RefusedPayout(BaseModel):
    id: str
    code: str
    detail: str


class PayoutProposal(BaseModel):
    id: str
    status: ProposalStatus
    outcome: NewOutcome
    instead_of: Outcome | None
    reason: Reason | None
    effective_at: datetime | None
    payouts: int
    totals: dict[str, int]
    proposed_by: str
    proposed_at: datetime
    decided_by: str | None


class PayoutEntry(BaseModel):
    payout_id: str
    kind: str
    effective_at: datetime
    currency: str
    amount: int
    debit: str
    credit: str


class MarkedPayouts(BaseModel):
    marked: list[Payout]
    refused: list[RefusedPayout]
    needs_approval: bool
    proposal: PayoutProposal | None
    totals: dict[str, int] = Field(
        description="Of the payouts that `entries` are for, by currency."
    )
    entries: list[PayoutEntry] = Field(description="What is booked, or would be.")
    notes: list[str] = Field(description="Such as that something is booked on a later day.")


def signatory_of(request: Request, body: Signed) -> Signatory:
    return Signatory(caller_of(request).key_id, body.by)


def payout_service(request: Request) -> PayoutService:
    return finance.payout_service_of(service_of(request))


def _outcomes(request: Request) -> OutcomeService:
    return finance.payout_outcomes(service_of(request))


_own = partial(own_id, prefix=PAYOUT, noun="payout")


@own.post("/v1/payouts", response_model=Payout, status_code=201, openapi_extra=IDEMPOTENCY_KEY)
async def request_payout(request: Request, body: NewPayout) -> Response:
    """Asks for a payout. The amount leaves your available balance, and is reserved until paid."""
    caller = caller_of(request)
    payout_id = derive_id(PAYOUT, caller.book, idempotency_key(request), callers_key=True)
    reply = await payout_service(request).request(
        caller.key_id, payout_id, body.amount, body.currency
    )
    return json_response(reply_document(reply), 201, replayed=reply.replayed)


@own.get("/v1/payouts", response_model=Listing[Payout])
async def list_payouts(request: Request, query: Annotated[PayoutQuery, Query()]) -> Any:
    """Lists your payouts, newest first."""
    book = caller_of(request).book
    page = await service_of(request).reads.query(
        payout_queries.payouts, book, query.stage, query.page
    )
    rows = await payout_queries.with_holds(payout_service(request).connect, page.rows)
    return json_response(listing(page._replace(rows=rows), payout_document))


@own.get("/v1/payouts/{payout_id}", response_model=Payout)
async def get_payout(request: Request, payout_id: str) -> Any:
    """Returns one payout, with how far it has come."""
    ids = [_own(request, payout_id)]
    rows = await service_of(request).reads.query(payout_queries.payouts_by_id, ids)
    if not rows:
        raise not_found("payout")
    (row,) = await payout_queries.with_holds(payout_service(request).connect, rows)
    return json_response(payout_document(row))


@own.post("/v1/payouts/{payout_id}/cancel", response_model=Payout)
async def cancel_payout(request: Request, payout_id: str) -> Any:
    """Cancels a payout that is not yet in a payout batch. Safe to repeat."""
    command = CancelPayout(actor=caller_of(request).key_id, payout_id=_own(request, payout_id))
    return json_response(reply_document(await service_of(request).bus.submit(command)))


@acting.post("/v1/payout-batches", response_model=Listing[Batch])
async def make_payout_batches(request: Request, body: Signed) -> Any:
    """Puts every payout that can be paid into a batch for the bank, and lists the new batches."""
    made = [
        batch_document(b) async for b in payout_service(request).gather(signatory_of(request, body))
    ]
    return {"data": made[::-1], "next_cursor": None}


@reading.get("/v1/payout-batches", response_model=Listing[Batch])
async def list_payout_batches(request: Request, query: Annotated[PageQuery, Query()]) -> Any:
    """Lists the payout batches, newest first."""
    page = await service_of(request).reads.query(payout_queries.batches, query.page)
    return listing(page, lambda row: batch_document(payout_queries.batch_from(row)))


@reading.get("/v1/payout-batches/{number}", response_model=ReviewedBatch)
async def get_payout_batch(request: Request, number: BatchNumber) -> Any:
    """Returns a payout batch: who gets how much, and whose bank details have changed."""
    return await payout_service(request).review(number)


@acting.post("/v1/payout-batches/{number}/approve", response_model=ApprovedBatch)
async def approve_payout_batch(request: Request, number: BatchNumber, body: Signed) -> Any:
    """Approves a payout batch that somebody else made. Safe to repeat."""
    return await payout_service(request).approve(signatory_of(request, body), number)


@acting.post(
    "/v1/payout-batches/{number}/export",
    response_class=Response,
    responses={200: {"content": {each: {"schema": {"type": "string"}} for each in _FILE_TYPES}}},
)
async def export_payout_batch(request: Request, number: BatchNumber, body: Signed) -> Response:
    """Returns the file for the bank. Every call after the first has `Idempotent-Replayed: true`."""
    file, first = await payout_service(request).export(signatory_of(request, body), number)
    headers = {
        "Content-Disposition": f'attachment; filename="{file.name}"',
        "Cache-Control": "no-store",
        **({} if first else {"Idempotent-Replayed": "true"}),
    }
    return Response(file.text, headers=headers, media_type=file.media_type)


@acting.post(
    "/v1/payout-outcomes", response_model=MarkedPayouts, responses={202: {"model": MarkedPayouts}}
)
async def mark_payouts(request: Request, body: NewPayoutOutcome) -> Any:
    """Books what the bank did, or answers 202 if a second approver has to agree first.

    One payout's refusal does not stop the others. Safe to repeat.
    """
    service, outcomes = service_of(request), _outcomes(request)
    marking = await finance.marking(service, body.outcome, body.reason, body.date, body.instead_of)
    ids = body.payout_ids or await outcomes.of_batch(body.batch or 0, marking)
    marks = await outcomes.mark(signatory_of(request, body), ids, marking, dry_run=body.dry_run)
    return json_response(marks.document(), 202 if marks.proposal else 200)


@reading.get("/v1/payout_proposals", response_model=Listing[PayoutProposal])
async def list_payout_proposals(request: Request, query: Annotated[TimeBounds, Query()]) -> Any:
    """Lists payout outcomes that await a second approver, or are approved and not fully booked."""
    proposals = await _outcomes(request).open_proposals()
    found = [proposal_document(each) for each in proposals if query.includes(each.proposed.at)]
    return {"data": found, "next_cursor": None}


@reading.get("/v1/payout_proposals/{proposal_id}", response_model=MarkedPayouts)
async def get_payout_proposal(request: Request, proposal_id: str) -> Any:
    """Returns a proposed payout outcome, with the entries that approving it would book."""
    return (await _outcomes(request).review(proposal_id)).document()


@acting.post("/v1/payout_proposals/{proposal_id}/approve", response_model=MarkedPayouts)
async def approve_payout_proposal(request: Request, proposal_id: str, body: Signed) -> Any:
    """Approves and books a payout outcome that somebody else proposed. Safe to repeat."""
    return (await _outcomes(request).approve(signatory_of(request, body), proposal_id)).document()


@acting.post("/v1/payout_proposals/{proposal_id}/reject", response_model=PayoutProposal)
async def reject_payout_proposal(request: Request, proposal_id: str, body: Signed) -> Any:
    """Rejects a proposed payout outcome, and books nothing. Safe to repeat."""
    return proposal_document(
        await _outcomes(request).reject(signatory_of(request, body), proposal_id)
    )
