"""Splits and free text on their way into a payment's commands, and out again in its documents."""

from collections.abc import Sequence
from typing import Any

from fastapi import Request

from api.http.guard import caller_of, require_platform, service_of
from api.http.payment_schemas import NewCapture, NewRefund
from api.http.split_schemas import NewSplit
from domain.core.ids import shard_number
from domain.merchants.merchant import Merchant
from domain.payments.request import PLAIN_OPERATION, OperationRequest
from domain.transfers.splits import Split
from orchestration.transfers import read_merchants

_PLATFORMS_ONLY = ("splits", "amount_disputed_beyond_shares")


async def sealed_splits(
    request: Request, payment_id: str, splits: Sequence[NewSplit]
) -> tuple[Split, ...] | None:
    require_platform(request, "splits")
    texts = [each.reference for each in splits]
    references = await service_of(request).texts.seal_all(payment_id, texts, "splits")
    sealed = [
        Split(merchant_id=each.merchant_id, amount=each.amount, fee=each.fee, reference=reference)
        for each, reference in zip(splits, references, strict=True)
    ]
    return tuple(sealed) or None


async def sellers_elsewhere(
    request: Request, payment_id: str, splits: Sequence[Split] | None
) -> dict[str, Merchant] | None:
    """The payment's writer knows the sellers in its own shard, and must be told of the others."""
    if not splits:
        return None
    shard = shard_number(payment_id)
    others = (each.merchant_id for each in splits if shard_number(each.merchant_id) != shard)
    return await read_merchants(service_of(request).bus, others)


async def capture_request(
    request: Request, payment_id: str, body: NewCapture
) -> OperationRequest | None:
    if body.splits is None and body.final:
        return None
    splits = await sealed_splits(request, payment_id, body.splits) if body.splits else None
    return OperationRequest(splits=splits, keeps_hold=not body.final or None)


async def refund_request(
    request: Request, payment_id: str, body: NewRefund
) -> OperationRequest | None:
    for field in ("splits", "allow_negative"):
        if getattr(body, field):
            require_platform(request, field)
    texts = service_of(request).texts
    asked = OperationRequest(
        splits=tuple(each.split() for each in body.splits or ()) or None,
        allow_negative=body.allow_negative or None,
        capture_id=body.capture_id,
        reason=await texts.seal(payment_id, body.reason, "reason"),
        reference=await texts.seal(payment_id, body.reference, "reference"),
    )
    return None if asked == PLAIN_OPERATION else asked


async def shown(request: Request, documents: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Payments or operations as this caller may see them: a merchant sees no other's share."""
    parts = [
        part
        for each in documents
        for part in (each, *each.get("captures", ()), *each.get("refunds", ()))
    ]
    if caller_of(request).role == "merchant":
        for part in parts:
            for name in _PLATFORMS_ONLY:
                part.pop(name, None)
    # Searching every document for sealed text would slow down the plain ones.
    texts = (
        holder.get(name)
        for part in parts
        for holder in (part, *part.get("splits", ()))
        for name in ("reason", "reference", "order_id")
    )
    others = ("ciphertext" in x.get("metadata", ()) or "payment_method" in x for x in documents)
    if dict in map(type, texts) or any(others):
        return await service_of(request).texts.reveal(documents)
    return documents
