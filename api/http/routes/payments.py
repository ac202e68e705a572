"""Taking, capturing, refunding and cancelling payments, and reading them."""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import orjson
from fastapi import Query, Request, Response

from api.http import payment_schemas as schemas
from api.http.card_setup_schemas import NewCardSetup
from api.http.checkout import screened, with_details, with_method
from api.http.fields import IDEMPOTENCY_KEY, Listing, PageQuery, idempotency_key, listing
from api.http.guard import caller_of, guarded_router, json_response, own_id, service_of
from api.http.routes.vault import with_card
from api.http.split_schemas import ChargebackLiability
from api.http.splits import capture_request, refund_request, sealed_splits, sellers_elsewhere, shown
from domain.core.ids import HOUSE, derive_id, is_id
from domain.core.refusals import RefusalError, not_found
from domain.core.values import rfc3339
from domain.payments.commands import CompleteChallenge, PaymentCommand, Reply, TakePayment
from domain.payments.liability import AssignChargeback
from domain.payments.operation_commands import (
    CancelPayment,
    CapturePayment,
    OperationCommand,
    RefundPayment,
)
from domain.payments.request import OperationRequest, PaymentRequest
from domain.payments.vaulted import RepeatPayment
from infra.event_store.history import payment_history
from infra.event_store.mapper import decode
from infra.projector.reads import page_of_all
from infra.security import checkout_details
from infra.security.keyring import UnsealError
from infra.security.payment_text import payment_filter, put_back, text_just_sealed, with_sealed_text
from infra.settings.base import duration
from orchestration.ports import UnavailableError
from projections import payment_queries, platform_reads
from projections.documents import operation_document, payment_document
from projections.history import shown_fields
from projections.paging import cursor_values, cut_page

router = guarded_router("Payments", "merchant")
for_platform = guarded_router("Payments", "platform")
own_or_all = guarded_router("Payments", "merchant", "platform")
routers = [router, own_or_all, for_platform]


_own = partial(own_id, prefix="pay", noun="payment")


def _unsealed(request: Request, payment: dict[str, Any]) -> dict[str, Any]:
    if caller_of(request).role == "admin":
        # Whoever has a challenge's link can answer the challenge, and so change the payment.
        payment["next_action"] = None
    elif sealed := payment["next_action"]:
        try:
            payment["next_action"] = orjson.loads(service_of(request).sealer.unseal(sealed))
        except UnsealError:
            # An operator has accepted the loss of the secret that sealed it.
            payment["next_action"] = None
    return payment


async def _submit(request: Request, command: PaymentCommand) -> Reply:
    service = service_of(request)
    max_wait = duration(service.settings.payments.answer_wait_seconds)
    return await service.bus.submit_and_wait(command, max_wait)


async def _discard_unused(
    request: Request, payment_id: str, asked: PaymentRequest | None, stored: PaymentRequest | None
) -> None:
    """A repeat must not bring back the personal data of a payment that has been redacted."""
    service = service_of(request)
    put_back(service.texts, asked, stored)
    if asked and asked.details_id and asked.details_id != (stored and stored.details_id):
        # The payment's answer matters more, and the regular purge removes them too.
        with suppress(UnavailableError):
            await checkout_details.discard(service.at(payment_id).database, asked.details_id)


async def _payment_response(request: Request, command: PaymentCommand, status: int) -> Response:
    asked = command.request if isinstance(command, TakePayment | RepeatPayment) else None
    try:
        reply = await _submit(request, command)
    except RefusalError:
        await _discard_unused(request, command.payment_id, asked, None)
        raise
    await _discard_unused(request, command.payment_id, asked, reply.state.payment.request)
    payment = _unsealed(request, payment_document(reply.state))
    if asked and asked.sealed:
        payment |= text_just_sealed(asked, reply.state.payment)
    (payment,) = await shown(request, [payment])
    return json_response(payment, status, replayed=reply.replayed)


async def _replay_or_raise(request: Request, repeat: RepeatPayment, cause: Exception) -> Response:
    """Replay a repeated idempotency key even if the card is deleted or the vault is down."""
    try:
        return await _payment_response(request, repeat, 201)
    except RefusalError as refusal:
        raise (cause if refusal.kind == "not_found" else refusal) from None


async def _operate(
    request: Request,
    kind: type[OperationCommand],
    payment_id: str,
    amount: int | None,
    asked: OperationRequest | None,
) -> Response:
    caller, key = caller_of(request), idempotency_key(request)
    new_splits = asked.splits if asked and kind is CapturePayment else None
    command = kind(
        actor=caller.key_id,
        payment_id=payment_id,
        operation_id=derive_id(kind.action[:3], caller.book, key, callers_key=True),
        amount=amount,
        asked=asked,
        sellers=await sellers_elsewhere(request, payment_id, new_splits),
    )
    reply = await _submit(request, command)
    attempt, payment = reply.state.attempt(command.operation_id), reply.state.payment
    document = operation_document(attempt, payment.division, payment.hold)
    (operation,) = await shown(request, [document])
    return json_response(operation, 201, replayed=reply.replayed)


async def _read(request: Request, payment_id: str) -> dict[str, Any]:
    reads = service_of(request).reads
    document = await reads.together(payment_queries.documents, _own(request, payment_id))
    if document is None:
        raise not_found("payment")
    return document


_CREATES: dict[str, Any] = {"status_code": 201, "openapi_extra": IDEMPOTENCY_KEY}


@router.post("/v1/payments", response_model=schemas.Payment, **_CREATES)
async def take_payment(request: Request, body: schemas.NewPayment) -> Response:
    """Takes a payment, or holds the amount if `capture` is `manual`.

    It answers 201 whatever the outcome. A `pending` payment may yet be charged: do not take it
    again.
    """
    caller = caller_of(request)
    payment_id = derive_id("pay", caller.book, idempotency_key(request), callers_key=True)
    asked = await with_sealed_text(service_of(request).texts, payment_id, body.request())
    if body.payment_method.type != "card":
        asked = await with_method(service_of(request), payment_id, asked, body)
    if body.splits is not None:
        splits = await sealed_splits(request, payment_id, body.splits)
        asked = asked.model_copy(update={"splits": splits})
    try:
        sellers = await sellers_elsewhere(request, payment_id, asked.splits)
        asked = await with_card(service_of(request), caller.book, asked)
    except (RefusalError, UnavailableError) as cause:
        repeat = RepeatPayment(actor=caller.key_id, payment_id=payment_id, request=asked)
        return await _replay_or_raise(request, repeat, cause)
    command = TakePayment(
        actor=caller.key_id, payment_id=payment_id, request=asked, sellers=sellers
    )
    command = await screened(service_of(request), command, body.shopper)
    command = await with_details(service_of(request), command, body)
    return await _payment_response(request, command, 201)


@router.post("/v1/card_setups", response_model=schemas.Payment, **_CREATES)
async def save_card(request: Request, body: NewCardSetup) -> Response:
    """Verifies and saves a card without a charge, with 3-D Secure if its issuer asks for that.

    The result is a payment of amount 0, which you read, complete and cancel like any other. Once
    it is `saved`, its `card` has what later payments need.
    """
    return await take_payment(request, body.payment())


@router.get("/v1/payments/{payment_id}", response_model=schemas.Payment)
async def get_payment(request: Request, payment_id: str) -> Response:
    """Returns a payment with its attempts, captures and refunds."""
    (payment,) = await shown(request, [await _read(request, payment_id)])
    return json_response(_unsealed(request, payment))


@own_or_all.get("/v1/payments", response_model=Listing[schemas.Payment])
async def list_payments(
    request: Request, query: Annotated[schemas.PaymentQuery, Query()]
) -> Response:
    """Lists your payments, newest first. A platform key that names no merchant lists all."""
    service, book = service_of(request), caller_of(request).book
    fields = payment_queries.PaymentFilter._fields
    wanted = payment_filter(service.texts, **{name: getattr(query, name) for name in fields})
    if book == HOUSE:
        reads, ask = (
            [x.reads for x in service.shards],
            partial(platform_reads.payments, wanted=wanted),
        )
        page = await page_of_all(reads, ask, platform_reads.PAYMENT_ORDER, query.page)
        for row in page.rows:
            row["document"]["merchant_id"] = row["book"]
    else:
        page = await service.reads.query(payment_queries.payments, book, wanted, query.page)
    found = listing(page, lambda row: _unsealed(request, row["document"]))
    return json_response(found | {"data": await shown(request, found["data"])})


@router.post("/v1/payments/{payment_id}/captures", response_model=schemas.Operation, **_CREATES)
async def capture_payment(
    request: Request, payment_id: str, body: schemas.NewCapture | None = None
) -> Response:
    """Charges an authorized payment. Capturing part of it releases the rest.

    A payment with `multiple_captures` keeps the rest for further captures if `final` is false.
    """
    body = body or schemas.NewCapture()
    asked = await capture_request(request, _own(request, payment_id), body)
    return await _operate(request, CapturePayment, payment_id, body.amount, asked)


@router.post("/v1/payments/{payment_id}/refunds", response_model=schemas.Operation, **_CREATES)
async def refund_payment(
    request: Request, payment_id: str, body: schemas.NewRefund | None = None
) -> Response:
    """Refunds all or part of what was captured, and returns that share of the fee.

    A split payment's refund first collects each seller's part, and fails if one cannot pay.
    """
    body = body or schemas.NewRefund()
    asked = await refund_request(request, _own(request, payment_id), body)
    return await _operate(request, RefundPayment, payment_id, body.amount, asked)


@for_platform.put("/v1/payments/{payment_id}/chargeback_liability", response_model=schemas.Payment)
async def assign_chargeback(
    request: Request, payment_id: str, body: ChargebackLiability
) -> Response:
    """Names the sellers who bear what chargebacks took beyond a split payment's shares.

    It replaces any earlier choice. Like any chargeback, it can overdraw a seller.
    """
    if not is_id(payment_id, "pay"):
        raise not_found("payment")
    splits = tuple(each.split() for each in body.splits)
    command = AssignChargeback(
        actor=caller_of(request).key_id, payment_id=payment_id, splits=splits
    )
    return await _payment_response(request, command, 200)


@router.post("/v1/payments/{payment_id}/cancel", response_model=schemas.Payment)
async def cancel_payment(
    request: Request, payment_id: str, body: schemas.Cancellation | None = None
) -> Response:
    """Cancels a payment that has not been captured. Safe to repeat.

    It stays `pending` until every attempt's outcome is known and any hold is released. After a
    capture that was not final, it releases only the rest of the hold.
    """
    command = CancelPayment(actor=caller_of(request).key_id, payment_id=_own(request, payment_id))
    return await _payment_response(request, command, 200)


@router.post("/v1/payments/{payment_id}/complete", response_model=schemas.Payment)
async def complete_challenge(
    request: Request, payment_id: str, body: schemas.ChallengeResult | None = None
) -> Response:
    """Continues a payment when the shopper comes back from the bank. Safe to repeat."""
    service, details = service_of(request), "{}"
    if body and body.details:
        # It is the query of `return_url`, and so may hold whatever that did.
        sealed = await service.texts.seal_object(_own(request, payment_id), body.details)
        details = sealed.model_dump_json()
    command = CompleteChallenge(
        actor=caller_of(request).key_id,
        payment_id=_own(request, payment_id),
        details=service.sealer.seal(details),
    )
    return await _payment_response(request, command, 200)


@router.get("/v1/payments/{payment_id}/events", response_model=Listing[schemas.PaymentEvent])
async def list_payment_events(
    request: Request, payment_id: str, query: Annotated[PageQuery, Query()]
) -> Response:
    """Lists what happened to a payment and to each of its attempts."""
    before = cursor_values(query.cursor, 1)[0] if query.cursor is not None else None
    redacted = "redaction" in await _read(request, payment_id)
    rows = await service_of(request).database.query(
        payment_history, payment_id, before, query.limit + 1, query.created_from, query.created_to
    )
    events = [
        {
            "sequence": row.sequence,
            "type": row.topic.rpartition(".")[0],
            "object_id": row.stream,
            "actor": row.actor,
            "created_at": rfc3339(row.recorded_at),
            "data": shown_fields(decode(row.topic, row.state), redacted=redacted),
        }
        for row in rows
    ]
    events = await service_of(request).texts.reveal(events)
    return json_response(listing(cut_page(events, ("sequence",), query.limit), dict))
