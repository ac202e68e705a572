"""Settlement and bank files: uploading one, listing the imports, and reversing an import."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Query, Request
from pydantic import BaseModel, Field

from api.http import fields
from api.http.fields import Listing, NoCardNumber, PageQuery, ProviderName, Text, Token, listing
from api.http.guard import caller_of, guarded_router, service_of
from api.http.problems import ProblemError
from api.http.routes.cases import Case, Reasoned, Signed
from api.http.routes.ledger import Posting
from domain.settlement.files import FileStatus
from projections import settlement_queries
from projections.settlement_files import file_document
from reconciliation.importing.importer import check_file, import_files, in_zones, preview_files
from reconciliation.importing.preview import MAX_CASES_LISTED
from reconciliation.importing.reversal import Reversal
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import DateOrder, DecimalMark, ReadOptions
from reconciliation.readers.summary import BatchRemainder
from service.workers.bank import bank_importer
from service.workers.settlement import line_poster_for, reversal_of

MAX_UPLOAD_BYTES = 1024**3

reading = guarded_router("Settlement", "admin", "finance")
uploading = guarded_router("Settlement", "admin")
routers = [reading, uploading]

_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class BankUploadQuery(fields.Query):
    name: Annotated[Text, NoCardNumber] = "upload"
    dry_run: bool = Field(default=False, description="Say what would be booked, and book nothing.")


class UploadQuery(BankUploadQuery):
    provider: ProviderName
    encoding: Token = ReadOptions.encoding
    decimal_mark: DecimalMark | None = None
    date_order: DateOrder | None = None


class FileQuery(PageQuery):
    provider: ProviderName | None = None


class FileSummary(BaseModel):
    id: str
    name: str
    sha256: str
    format: str
    lines: int


class ProposedReversal(BaseModel):
    amounts: dict[str, int]
    by: str
    why: str


class StartedReversal(BaseModel):
    by: str
    why: str
    approved_by: str | None


class SettlementFile(FileSummary):
    provider: str
    actor: str
    created_at: datetime
    complete: bool = Field(description="False while its import runs, or if that was cut short.")
    status: FileStatus
    first_day: date | None
    last_day: date | None
    proposal: ProposedReversal | None = Field(description="It awaits a second approver.")
    reversal: StartedReversal | None


class FileName(BaseModel):
    id: str
    name: str


class KeptMovement(BaseModel):
    payment_id: str
    kind: str
    amount: int
    currency: str


class FileReversal(SettlementFile):
    dry_run: bool = Field(description="Nothing was booked: the figures say what would be.")
    lines_reversed: int
    cases_ended: int
    needs_approval: bool = Field(description="For a dry run: it would need a second approver.")
    notes: list[str] = Field(description="Such as that something is booked on a later day.")
    postings: list[Posting] = Field(description="Summed by account, over all merchants.")
    kept: list[KeptMovement] = Field(description="Known only from this file. It stays booked.")
    import_again: list[FileName] = Field(description="Other files that may hold some of its lines.")


class ExpectedCase(BaseModel):
    kind: str
    summary: str
    payment_id: str | None
    amount: int | None
    currency: str | None


class ImportPreview(BaseModel):
    dry_run: Literal[True]
    lines: int
    matched: int
    already_seen: int
    case_count: int
    cases: list[ExpectedCase]
    postings: list[Posting] = Field(description="Summed by account, over all merchants.")
    batch_remainders: list[BatchRemainder]
    files: list[FileSummary]
    notes: list[str] = Field(description="Such as that something is booked on a later day.")


class Reconciliation(BaseModel):
    lines: int
    matched: int = Field(description="Lines newly matched or booked, without a case.")
    already_seen: int
    case_count: int
    cases: list[Case] = Field(description=f"The first {MAX_CASES_LISTED:,}.")
    files: list[FileSummary]
    notes: list[str] = Field(description="Such as that something is booked on a later day.")


class BankFile(BaseModel):
    id: str
    name: str
    sha256: str
    format: str
    entries: int


class BankCounts(BaseModel):
    entries: int = Field(description="Statements' booked entries, statuses, returns and notices.")
    matched: int = Field(description="Those newly matched or booked, without a case.")
    already_seen: int
    case_count: int
    files: list[BankFile]
    notes: list[str]


class BankImportPreview(BankCounts):
    dry_run: Literal[True]
    cases: list[ExpectedCase]
    postings: list[Posting] = Field(description="Summed by account, over all merchants.")


class BankImport(BankCounts):
    dry_run: Literal[False]
    cases: list[Case] = Field(description=f"The first {MAX_CASES_LISTED:,}.")


@asynccontextmanager
async def _uploaded(request: Request, name: str) -> AsyncIterator[Path]:
    with tempfile.NamedTemporaryFile(prefix="counterfoil-upload-") as spool:
        await _spool(request, spool.fileno())
        try:
            yield Path(spool.name)
        except SettlementFileError as error:
            detail = str(SettlementFileError(Path(name), error.line, error.cause))
            raise ProblemError(422, "unreadable_file", detail, "body") from None


async def _spool(request: Request, descriptor: int) -> None:
    declared = request.headers.get("content-length", "")
    too_large = ProblemError(
        413, "body_too_large", f"An upload may be {MAX_UPLOAD_BYTES:,} bytes at most.", "body"
    )
    if declared.isdecimal() and int(declared) > MAX_UPLOAD_BYTES:
        raise too_large
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        detail = "Send the file itself as the body, as `curl --data-binary @FILE` does."
        raise ProblemError(415, "unsupported_media_type", detail, "Content-Type")
    with await asyncio.to_thread(open, descriptor, "wb", closefd=False) as file:
        async for chunk in request.stream():
            if file.tell() + len(chunk) > MAX_UPLOAD_BYTES:
                raise too_large
            await asyncio.to_thread(file.write, chunk)


@uploading.post(
    "/v1/settlement_files",
    response_model=ImportPreview | Reconciliation,
    openapi_extra={"requestBody": {"required": True, "content": _BYTES}},
)
async def upload_settlement_file(request: Request, query: Annotated[UploadQuery, Query()]) -> Any:
    """Imports the settlement file in the body, as `counterfoil reconcile` does. Safe to repeat."""
    service = service_of(request)
    poster = line_poster_for(service, query.provider, caller_of(request).key_id)
    protocol = service.settings.providers[query.provider].protocol
    options = ReadOptions(query.encoding, query.decimal_mark, query.date_order)
    options = in_zones(options, service.settings, query.provider)
    async with _uploaded(request, query.name) as path:
        file = await asyncio.to_thread(check_file, path, protocol, options, name=query.name)
        if query.dry_run:
            return await preview_files(poster, [file])
        return (await import_files(poster, [file]))._asdict()


@uploading.post(
    "/v1/bank_files",
    response_model=BankImportPreview | BankImport,
    openapi_extra={"requestBody": {"required": True, "content": _BYTES}},
)
async def upload_bank_file(request: Request, query: Annotated[BankUploadQuery, Query()]) -> Any:
    """Imports the statement, status report or returns in the body. Safe to repeat.

    A statement is then listed and reversed as a settlement file whose `provider` is `bank`.
    """
    importer = bank_importer(service_of(request), caller_of(request).key_id)
    async with _uploaded(request, query.name) as path:
        return await importer.take([(path, query.name)], dry_run=query.dry_run)


@reading.get("/v1/settlement_files", response_model=Listing[SettlementFile])
async def list_settlement_files(request: Request, query: Annotated[FileQuery, Query()]) -> Any:
    """Lists the settlement files that were imported, however they arrived."""
    async with service_of(request).reads.fresh() as connection:
        page = await settlement_queries.files(connection, query.page, provider=query.provider)
    return listing(page, file_document)


async def _reversal(request: Request, file_id: str) -> Reversal:
    return await reversal_of(service_of(request), file_id, caller_of(request).key_id)


@reading.get("/v1/settlement_files/{file_id}/reversal", response_model=FileReversal)
async def preview_reversal(request: Request, file_id: str) -> Any:
    """Returns what reversing this file's import would book, and books nothing."""
    return await (await _reversal(request, file_id)).preview()


@uploading.post("/v1/settlement_files/{file_id}/reverse", response_model=FileReversal)
async def reverse_import(request: Request, file_id: str, body: Reasoned) -> Any:
    """Reverses what this file's import booked, even if that is unfinished. Safe to repeat.

    A large one only makes a `proposal` to approve.
    """
    return await (await _reversal(request, file_id)).propose(by=body.by, why=body.why)


@uploading.post("/v1/settlement_files/{file_id}/approve", response_model=FileReversal)
async def approve_reversal(request: Request, file_id: str, body: Signed) -> Any:
    """Approves and books a reversal that somebody else proposed."""
    return await (await _reversal(request, file_id)).approve(by=body.by)


@uploading.post("/v1/settlement_files/{file_id}/reject", response_model=FileReversal)
async def reject_reversal(request: Request, file_id: str, body: Reasoned) -> Any:
    """Rejects a proposed reversal. What the import booked stays."""
    return await (await _reversal(request, file_id)).reject(by=body.by, why=body.why)
