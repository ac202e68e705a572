"""Settlement files: uploading one, and listing those that were imported."""

import asyncio
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from fastapi import Query, Request
from pydantic import BaseModel, Field

from api.duties.settlement import clerk_of
from api.http import fields
from api.http.fields import Listing, NoCardNumber, PageQuery, ProviderName, Text, Token, listing
from api.http.guard import caller_of, guarded_router, service_of
from api.http.problems import ProblemError
from api.http.routes.cases import Case
from domain.values import rfc3339
from projections import settlement_queries
from reconciliation.importing.importer import MAX_CASES_LISTED, check_file, import_files
from reconciliation.readers import DateOrder, DecimalMark, ReadOptions, SettlementFileError

MAX_UPLOAD_BYTES = 1024**3

reading = guarded_router("Settlement", "admin", "finance")
uploading = guarded_router("Settlement", "admin")
routers = [reading, uploading]

_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class UploadQuery(fields.Query):
    provider: ProviderName
    name: Annotated[Text, NoCardNumber] = "upload"
    encoding: Token = ReadOptions.encoding
    decimal_mark: DecimalMark | None = None
    date_order: DateOrder | None = None
    mistaken_provider: ProviderName | None = Field(
        default=None, description="Go on although it was imported under this one by mistake."
    )


class FileQuery(PageQuery):
    provider: ProviderName | None = None


class FileFacts(BaseModel):
    id: str
    name: str
    sha256: str
    format: str
    lines: int


class SettlementFile(FileFacts):
    provider: str
    actor: str
    created_at: datetime
    complete: bool = Field(description="False while its import runs, or if that was cut short.")


class Reconciliation(BaseModel):
    lines: int
    matched: int = Field(description="Lines newly matched or booked, without a case.")
    already_seen: int
    case_count: int
    cases: list[Case] = Field(description=f"The first {MAX_CASES_LISTED:,}.")
    files: list[FileFacts]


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
    response_model=Reconciliation,
    openapi_extra={"requestBody": {"required": True, "content": _BYTES}},
)
async def upload_settlement_file(request: Request, query: Annotated[UploadQuery, Query()]) -> Any:
    """Import the file in the body, as `counterfoil reconcile` does. It is safe to send again."""
    service = service_of(request)
    clerk = clerk_of(service, query.provider, caller_of(request).key_id)
    protocol = service.settings.providers[query.provider].protocol
    options = ReadOptions(query.encoding, query.decimal_mark, query.date_order)
    with tempfile.NamedTemporaryFile(prefix="counterfoil-upload-") as spool:
        await _spool(request, spool.fileno())
        try:
            file = await asyncio.to_thread(
                check_file, Path(spool.name), protocol, options, name=query.name
            )
            outcome = await import_files(clerk, [file], mistaken_provider=query.mistaken_provider)
            return outcome._asdict()
        except SettlementFileError as error:
            detail = str(SettlementFileError(Path(query.name), error.line, error.cause))
            raise ProblemError(422, "unreadable_file", detail, "body") from None


@reading.get("/v1/settlement_files", response_model=Listing[SettlementFile])
async def list_settlement_files(request: Request, query: Annotated[FileQuery, Query()]) -> Any:
    """Each under the hash of its bytes, however it arrived."""
    async with service_of(request).reads.fresh() as connection:
        page = await settlement_queries.files(connection, query.page, provider=query.provider)
    return listing(
        page,
        lambda row: (
            row | {"created_at": rfc3339(row["received_at"]), "complete": row["is_claimed"]}
        ),
    )
