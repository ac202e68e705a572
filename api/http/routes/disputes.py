"""Reading disputes, and responding to one with evidence or by accepting it."""

from base64 import b64decode, b64encode
from datetime import datetime
from functools import partial
from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field

from api.http.fields import Input, Listing, PageQuery, Storable, Text, listing
from api.http.guard import (
    BODY_LIMIT,
    caller_of,
    guarded_router,
    json_response,
    own_id,
    service_of,
)
from api.http.payment_schemas import Cancellation
from domain.core.ids import HOUSE
from domain.core.refusals import invalid, not_found
from domain.disputes import evidence as domain
from domain.disputes.response import ResponseKind, ResponseStatus
from domain.payments.providers import DisputeStatus
from infra.projector.reads import page_of_all
from operations.disputes import DisputeService, document_of
from projections import disputes
from service.disputes import disputes_of
from service.erasure import eraser_of

router = guarded_router("Disputes", "merchant")
own_or_all = guarded_router("Disputes", "merchant", "platform")
routers = [own_or_all, router]

_Code = Annotated[str, Field(pattern="^[A-Za-z0-9_.:-]{1,80}$")]
_Statement = Annotated[str, Field(min_length=1, max_length=20_000), Storable]
# Base64 makes the files a third larger, and the text takes some room too.
_MAX_BODY_BYTES = domain.MAX_BYTES * 3 // 2


class DisputeResponse(BaseModel):
    kind: ResponseKind
    status: ResponseStatus = Field(description="`succeeded` once the provider has it.")
    code: str | None = Field(description="Why it failed, or why it is still pending.")
    evidence_id: str | None = Field(description="Null if there is no evidence, or it is redacted.")
    created_at: datetime


class Dispute(BaseModel):
    id: str
    merchant_id: str | None = Field(default=None, description="Only in a list over all merchants.")
    payment_id: str
    status: DisputeStatus
    amount: int
    currency: str
    amount_withdrawn: int = Field(description="What the provider has taken back and not returned.")
    reason: str | None
    needs_response: bool
    respond_by: datetime | None
    response: DisputeResponse | None = Field(description="The last one that was made here.")
    provider: str
    provider_reference: str
    created_at: datetime = Field(description="When we first heard of it.")


class DisputeQuery(PageQuery):
    status: DisputeStatus | None = None
    needs_response: bool | None = None


class Acceptance(Cancellation):
    """Empty: a dispute is accepted in full."""


class File(Input):
    type: _Code | None = Field(
        default=None, description="What it proves. Leave it out for the defense's default."
    )
    name: Text | None = Field(default=None, description="For your own use. It is not sent on.")
    content: str = Field(min_length=1, description="In Base64.")


class Evidence(Input):
    text: dict[_Code, _Statement] = Field(
        default={}, max_length=30, examples=[{"uncategorized_text": "It was delivered on 3 May."}]
    )
    files: list[File] = Field(default=[], max_length=domain.MAX_FILES)
    defense_reason: _Code | None = Field(
        default=None, description="Needed if the provider offers more than one."
    )

    def decoded(self) -> domain.Evidence:
        files = []
        for number, file in enumerate(self.files):
            try:
                content = b64decode("".join(file.content.split()), validate=True)
            except ValueError:
                field = f"files.{number}.content"
                raise invalid("invalid_request", f"{field}: must be Base64", field) from None
            files.append(domain.EvidenceFile(file.type, file.name, content))
        return domain.Evidence(self.text, tuple(files), self.defense_reason)


class Defense(BaseModel):
    reason: str | None = Field(description="Give it as `defense_reason`.")
    file_types: dict[str, domain.Requirement]
    default_file_type: str | None


class Requirements(BaseModel):
    defenses: list[Defense]
    media_types: dict[str, int] = Field(description="Each with the largest file, in bytes.")
    max_bytes: int = Field(description="Of all the files.")
    text_fields: dict[str, int] = Field(description="Each with its greatest length.")
    max_text: int = Field(description="Of all the text.")


async def _own(request: Request, dispute_id: str) -> tuple[DisputeService, dict[str, Any]]:
    service = disputes_of(service_of(request), caller_of(request).key_id)
    return service, await service.get(own_id(request, dispute_id, "dsp", "dispute"))


@own_or_all.get("/v1/disputes", response_model=Listing[Dispute])
async def list_disputes(request: Request, query: Annotated[DisputeQuery, Query()]) -> Response:
    """Lists the disputes of your payments. A platform key that names no merchant lists all."""
    service, book = service_of(request), caller_of(request).book
    wanted = partial(disputes.disputes, status=query.status, needs_response=query.needs_response)
    if book != HOUSE:
        page = await service.reads.query(wanted, query.page, book)
        return json_response(listing(page, document_of))
    page = await page_of_all([x.reads for x in service.shards], wanted, disputes.ORDER, query.page)
    return json_response(listing(page, lambda row: document_of(row) | {"merchant_id": row["book"]}))


@router.get("/v1/disputes/{dispute_id}", response_model=Dispute)
async def get_dispute(request: Request, dispute_id: str) -> Response:
    """Returns one dispute, with its status, its deadline and your response."""
    return json_response((await _own(request, dispute_id))[1])


@router.get("/v1/disputes/{dispute_id}/requirements", response_model=Requirements)
async def get_evidence_requirements(request: Request, dispute_id: str) -> Response:
    """Returns what the provider takes as evidence, for a dispute that needs a response."""
    service, dispute = await _own(request, dispute_id)
    rules = await service.rules(dispute)
    return json_response(rules._asdict() | {"defenses": [x._asdict() for x in rules.defenses]})


@router.post(
    "/v1/disputes/{dispute_id}/evidence",
    response_model=Dispute,
    openapi_extra={BODY_LIMIT: _MAX_BODY_BYTES},
)
async def submit_evidence(request: Request, dispute_id: str, body: Evidence) -> Response:
    """Defends a dispute. The evidence goes to the bank once, and cannot be changed.

    It is safe to repeat. If `response.status` is `pending`, the service goes on trying.
    """
    service, dispute = await _own(request, dispute_id)
    replayed = await service.submit(dispute, body.decoded())
    return json_response(await service.get(dispute_id), replayed=replayed)


@router.post("/v1/disputes/{dispute_id}/accept", response_model=Dispute)
async def accept_dispute(
    request: Request, dispute_id: str, body: Acceptance | None = None
) -> Response:
    """Concedes a dispute, which is then lost. This cannot be undone, and is safe to repeat."""
    service, dispute = await _own(request, dispute_id)
    replayed = await service.accept(dispute)
    return json_response(await service.get(dispute_id), replayed=replayed)


@router.get("/v1/disputes/{dispute_id}/evidence", response_model=Evidence)
async def get_evidence(request: Request, dispute_id: str) -> Response:
    """Returns the evidence of the dispute's last response, until it is redacted."""
    service, dispute = await _own(request, dispute_id)
    if (found := await service.evidence(dispute, with_files=True)) is None:
        raise not_found("evidence")
    files = [each._asdict() | {"content": b64encode(each.content).decode()} for each in found.files]
    return json_response(found._asdict() | {"files": files})


@router.delete("/v1/disputes/{dispute_id}/evidence", response_model=Dispute)
async def redact_evidence(request: Request, dispute_id: str) -> Response:
    """Erases our copy of the evidence for good, once it has been sent. Safe to repeat."""
    service, dispute = await _own(request, dispute_id)
    eraser = eraser_of(service_of(request), service.actor)
    await eraser.evidence(dispute["payment_id"], dispute_id)
    return json_response(await service.get(dispute_id))
