"""Disputes: their deadlines, and responding with evidence or by accepting."""

from functools import partial
from typing import Any

from fastapi import Response
from starlette.datastructures import UploadFile

from api.console.areas.redactions import outcome
from api.console.downloads import attachment
from api.console.request import ConsoleRequest
from api.console.routing import Area, Done, Preview, View
from domain.core.money import format_money
from domain.core.refusals import RefusalError, invalid, not_found
from domain.disputes.commands import WARNING_LEAD
from domain.disputes.evidence import MAX_BYTES, Evidence, EvidenceFile, format_name
from domain.operations.consequences import Consequences
from infra.projector.reads import page_of_all
from operations.disputes import DisputeService, document_of
from orchestration.ports import UnavailableError
from projections import disputes
from service.disputes import disputes_of
from service.erasure import eraser_of

area = Area("disputes")


@area.page("/disputes")
async def disputes_page(request: ConsoleRequest) -> View:
    shown = request.choice("show", ("waiting", "all"), "waiting")
    wanted = partial(disputes.disputes, needs_response=shown == "waiting" or None)
    reads = [each.reads for each in request.service.shards]
    page = await page_of_all(reads, wanted, disputes.ORDER, request.page())
    context = {
        "page": page._replace(rows=list(map(document_of, page.rows))),
        "shown": shown,
        "soon": WARNING_LEAD,
        "names": await request.merchant_names(row["id"] for row in page.rows),
    }
    return View("disputes", context)


async def _named(request: ConsoleRequest) -> tuple[DisputeService, dict[str, Any]]:
    service = disputes_of(request.service, request.me.actor)
    return service, await service.get(request.params["dispute_id"])


@area.page("/disputes/{dispute_id}")
async def dispute_page(request: ConsoleRequest) -> View:
    service, dispute = await _named(request)
    rules, obstacle = None, None
    try:
        if dispute["needs_response"]:
            rules = await service.rules(dispute)
    except (RefusalError, UnavailableError) as error:
        obstacle = str(error)
    context = {
        "dispute": dispute,
        "rules": rules,
        "formats": {format_name(kind): most for kind, most in rules.media_types.items()}
        if rules
        else {},
        "obstacle": obstacle,
        "evidence": await service.evidence(dispute, with_files=False),
        "soon": WARNING_LEAD,
        "names": await request.merchant_names([dispute["id"]]),
    }
    return View("dispute", context)


@area.page("/disputes/{dispute_id}/files/{number}")
async def evidence_file(request: ConsoleRequest) -> Response:
    service, dispute = await _named(request)
    evidence = await service.evidence(dispute, with_files=True)
    for number, file in enumerate(evidence.files if evidence else (), start=1):
        if str(number) == request.params["number"] and file.media_type:
            name = f"{dispute['id']}-{number}.{format_name(file.media_type).lower()}"
            return attachment(Response(file.content, media_type=file.media_type), name)
    raise not_found("file")


async def _given(request: ConsoleRequest) -> Evidence:
    text, files, size = {}, [], 0
    for field, value in request.form.multi_items():
        kind, _, name = field.partition(":")
        if kind == "text" and not isinstance(value, UploadFile) and request.text(field):
            text[name] = request.text(field).replace("\r\n", "\n")
        elif kind == "file" and isinstance(value, UploadFile) and value.filename:
            if (size := size + (value.size or 0)) > MAX_BYTES:
                raise invalid("invalid_evidence", f"The files may have {MAX_BYTES:,} bytes in all.")
            files.append(EvidenceFile(name, value.filename[:255], await value.read()))
    return Evidence(text, tuple(files), request.line("defense_reason") or None)


async def _result(service: DisputeService, dispute_id: str, done: str) -> Done:
    dispute = await service.get(dispute_id)
    messages = {
        "succeeded": done,
        "pending": f"{dispute['provider']} has not confirmed it yet. The service keeps trying.",
        "failed": f"{dispute['provider']} did not take it.",
    }
    return Done(messages[dispute["response"]["status"]])


@area.action(
    "/disputes/{dispute_id}/evidence",
    "dispute.submit_evidence",
    "Submit evidence for a dispute",
    role="operator",
    takes_file=True,
)
async def submit_evidence(request: ConsoleRequest) -> Done:
    service, dispute = await _named(request)
    await service.submit(dispute, await _given(request))
    return await _result(service, dispute["id"], "The evidence is submitted.")


@area.action(
    "/disputes/{dispute_id}/accept",
    "dispute.accept",
    "Accept a dispute",
    role="operator",
    previews=True,
)
async def accept(request: ConsoleRequest) -> Done | Preview:
    service, dispute = await _named(request)
    await service.accept(dispute, dry_run=request.is_preview)
    if not request.is_preview:
        return await _result(service, dispute["id"], "The dispute is accepted.")
    amount, withdrawn = dispute["amount"], dispute["amount_withdrawn"]
    notes = [
        f"The dispute is lost, and the shopper keeps {format_money(amount, dispute['currency'])}."
    ]
    if withdrawn < amount:
        rest = format_money(amount - withdrawn, dispute["currency"])
        notes += [f"The merchant is charged {rest} when {dispute['provider']} withdraws it."]
    booked = "None now. Money is booked when the provider moves it."
    return Preview(Consequences((*notes, "No evidence can follow.")), no_entry=booked)


@area.action(
    "/disputes/{dispute_id}/redact",
    "dispute.redact",
    "Redact a dispute's evidence",
    role="admin",
    previews=True,
)
async def redact(request: ConsoleRequest) -> Done | Preview:
    _, dispute = await _named(request)
    eraser = eraser_of(request.service, request.me.actor)
    erasure = await eraser.evidence(
        dispute["payment_id"], dispute["id"], dry_run=request.is_preview
    )
    return outcome(request, [erasure])
