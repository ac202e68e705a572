"""Manual journal entries on the platform's accounts, and write-offs of merchants' debts."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field

from api.http.fields import (
    IDEMPOTENCY_KEY,
    Amount,
    CurrencyCode,
    Input,
    Listing,
    PageQuery,
    Text,
    Token,
    idempotency_key,
    listing,
)
from api.http.guard import caller_of, guarded_router, json_response, known_merchant, service_of
from api.http.routes.ledger import Posting
from domain.core.money import MAX_AMOUNT
from domain.ledger import entries
from domain.ledger.chart import Account
from domain.manual_entries.accounts import MAX_POSTINGS
from domain.manual_entries.entry import EntryStatus, ManualKind
from finance.manual_entries import EntryRequest, EntryResult, ManualEntries
from finance.payouts.exporting import Signatory
from service import finance

reading = guarded_router("Journal entries", "admin", "finance")
acting = guarded_router("Journal entries", "admin")
reading_debts = guarded_router("Journal entries", "platform", "admin", "finance")
writing_off = guarded_router("Journal entries", "platform", "admin")
routers = [reading, acting, reading_debts, writing_off]


class EntrySignature(Input):
    by: Text | None = Field(default=None, description="Your name. By default, the key's id.")


class EntryFields(EntrySignature):
    dry_run: bool = Field(default=False, description="Only show what would be booked, with 200.")


class NewEntryReversal(EntryFields):
    description: Text | None = None
    date: Token | None = Field(
        default=None, description="An open day, as YYYY-MM-DD. By default, when it is booked."
    )


class NewPosting(Input):
    account: Token = Field(examples=["bank"])
    currency: CurrencyCode
    amount: int = Field(
        ge=-MAX_AMOUNT, le=MAX_AMOUNT, description="A debit is positive and a credit negative."
    )


class NewJournalEntry(NewEntryReversal):
    description: Text
    postings: list[NewPosting] = Field(min_length=2, max_length=MAX_POSTINGS)


class NewWriteOff(EntryFields):
    description: Text
    currency: CurrencyCode
    amount: Amount | None = Field(default=None, description="By default, the whole debt.")


class JournalEntry(BaseModel):
    id: str
    kind: ManualKind
    status: EntryStatus = Field(description="Nothing is booked while it is `awaiting_approval`.")
    merchant_id: str | None = Field(description="Set for a write-off and its reversal.")
    description: str | None
    postings: list[Posting]
    totals: dict[str, int] = Field(description="The sum of its debits, by currency.")
    date: str | None = Field(description="The day that was asked for, if any.")
    effective_at: datetime | None
    reverses: str | None
    reversal_id: str | None
    proposed_by: str
    decided_by: str | None
    created_at: datetime


class JournalEntryPreview(BaseModel):
    postings: list[Posting]
    needs_approval: bool
    notes: list[str] = Field(description="What it would do, in sentences.")


class JournalEntryQuery(PageQuery):
    status: EntryStatus | None = None


_CREATES: dict[str, Any] = {
    "response_model": JournalEntry,
    "status_code": 201,
    "responses": {200: {"model": JournalEntryPreview}},
    "openapi_extra": IDEMPOTENCY_KEY,
}


def _entries(request: Request) -> ManualEntries:
    return finance.manual_entries_of(service_of(request))


def _signatory(request: Request, body: EntrySignature | None) -> Signatory:
    actor = caller_of(request).key_id
    return Signatory(actor, (body and body.by) or actor)


def _asked(request: Request, body: NewEntryReversal | NewWriteOff) -> EntryRequest:
    key = None if body.dry_run else idempotency_key(request)
    day = body.date if isinstance(body, NewEntryReversal) else None
    return EntryRequest(_signatory(request, body), key, body.description, day)


def _answer(body: EntryFields, result: EntryResult) -> Response:
    if not body.dry_run:
        return json_response(result.document, 201, replayed=result.replayed)
    preview = {
        "postings": result.document["postings"],
        "needs_approval": result.follows.needs_approval,
        "notes": result.follows._replace(needs_approval=False).sentences(),
    }
    return json_response(preview)


@acting.post("/v1/journal_entries", **_CREATES)
async def post_journal_entry(request: Request, body: NewJournalEntry) -> Response:
    """Books an entry on the platform's accounts. Above the threshold it awaits approval."""
    postings = [entries.Posting(Account(p.account), p.currency, p.amount) for p in body.postings]
    return _answer(body, await _entries(request).post(_asked(request, body), postings))


@reading.get("/v1/journal_entries", response_model=Listing[JournalEntry])
async def list_journal_entries(
    request: Request, query: Annotated[JournalEntryQuery, Query()]
) -> Any:
    """Lists manual journal entries and write-offs of debts, newest first."""
    return listing(await _entries(request).page(query.page, status=query.status), dict)


@reading.get("/v1/journal_entries/{entry_id}", response_model=JournalEntry)
async def get_journal_entry(request: Request, entry_id: str) -> Any:
    """Returns one manual journal entry or write-off."""
    return await _entries(request).get(entry_id)


@acting.post("/v1/journal_entries/{entry_id}/reversals", **_CREATES)
async def reverse_journal_entry(
    request: Request, entry_id: str, body: NewEntryReversal | None = None
) -> Response:
    """Reverses an entry or a write-off with a new entry, which needs approval as that one did."""
    body = body or NewEntryReversal()
    return _answer(body, await _entries(request).reverse(_asked(request, body), entry_id))


@acting.post("/v1/journal_entries/{entry_id}/approve", response_model=JournalEntry)
async def approve_journal_entry(
    request: Request, entry_id: str, body: EntrySignature | None = None
) -> Any:
    """Approves and books an entry or a write-off that somebody else proposed. Safe to repeat."""
    return (await _entries(request).approve(_signatory(request, body), entry_id)).document


@acting.post("/v1/journal_entries/{entry_id}/reject", response_model=JournalEntry)
async def reject_journal_entry(
    request: Request, entry_id: str, body: EntrySignature | None = None
) -> Any:
    """Rejects an entry or a write-off that awaits approval, and books nothing. Safe to repeat."""
    return (await _entries(request).reject(_signatory(request, body), entry_id)).document


@writing_off.post("/v1/merchants/{merchant_id}/write_offs", **_CREATES)
async def write_off_debt(request: Request, merchant_id: str, body: NewWriteOff) -> Response:
    """Proposes to write off a merchant's debt, or a part. It always needs a second approver."""
    book, asked = (await known_merchant(request, merchant_id)).id, _asked(request, body)
    return _answer(body, await _entries(request).write_off(asked, book, body.currency, body.amount))


@reading_debts.get("/v1/merchants/{merchant_id}/write_offs", response_model=Listing[JournalEntry])
async def list_write_offs(
    request: Request, merchant_id: str, query: Annotated[JournalEntryQuery, Query()]
) -> Any:
    """Lists the write-offs of a merchant's debts, and their reversals."""
    book = (await known_merchant(request, merchant_id)).id
    return listing(await _entries(request).page(query.page, book=book, status=query.status), dict)
