"""Erasing the personal data of a payment, of all of a shopper's payments, or of a merchant."""

from typing import Literal, Self

from fastapi import Request, Response
from pydantic import BaseModel, Field, model_validator

from api.http.fields import Input, Text
from api.http.guard import caller_of, guarded_router, own_id, service_of
from api.http.payment_schemas import Cancellation, Payment
from api.http.routes.payments import get_payment
from domain.erasure.commands import Erasure
from infra.security.payment_text import payment_filter
from operations.erasure import AT_ONCE, Eraser, consequences
from projections.paging import PageRequest
from service.erasure import eraser_of

router = guarded_router("Erasure", "merchant")
for_platform = guarded_router("Erasure", "admin", "platform")
routers = [router, for_platform]


class PaymentRedaction(Cancellation):
    """Empty: all of a payment's personal data is erased."""


class DryRun(Input):
    dry_run: bool = Field(default=False, description="Say what would go, and erase nothing.")


class ShopperRedaction(DryRun):
    """Exactly one of `reference`, `order_id` and `customer`."""

    reference: Text | None = None
    order_id: Text | None = None
    customer: Text | None = Field(default=None, description="One of `provider_customers`.")

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if sum(map(bool, (self.reference, self.order_id, self.customer))) != 1:
            raise ValueError("give one of reference, order_id and customer")
        return self


class Redacted(BaseModel):
    id: str
    redaction: Literal["pending", "completed"] | None = Field(description="Null in a dry run.")


class Redactions(BaseModel):
    data: list[Redacted]
    has_more: bool = Field(description="More payments match. Send the request again.")
    consequences: list[str]


def _eraser(request: Request) -> Eraser:
    return eraser_of(service_of(request), caller_of(request).key_id)


def _redactions(erasures: list[Erasure], body: DryRun, *, has_more: bool = False) -> Redactions:
    data = [
        Redacted(
            id=each.subject,
            redaction=None if body.dry_run else "completed" if each.completed else "pending",
        )
        for each in erasures
    ]
    said = consequences(erasures).sentences() if erasures else []
    return Redactions(data=data, has_more=has_more, consequences=said)


@router.post("/v1/payments/{payment_id}/redact", response_model=Payment)
async def redact_payment(
    request: Request, payment_id: str, body: PaymentRedaction | None = None
) -> Response:
    """Erases a payment's personal data for good. Its amounts and entries stay. Safe to repeat.

    The data is hidden at once. `redaction` is `pending` while a provider may still need it.
    """
    await _eraser(request).payments([own_id(request, payment_id, "pay", "payment")])
    return await get_payment(request, payment_id)


@router.post("/v1/redactions")
async def redact_payments(request: Request, body: ShopperRedaction) -> Redactions:
    """Redacts your payments that have this reference, order id or customer, 100 at a time."""
    eraser, texts = _eraser(request), service_of(request).texts
    wanted = payment_filter(texts, **body.model_dump(exclude={"dry_run"}))
    ids, more = await eraser.matching(caller_of(request).book, wanted, PageRequest(AT_ONCE))
    return _redactions(await eraser.payments(ids, dry_run=body.dry_run), body, has_more=bool(more))


@for_platform.post("/v1/merchants/{merchant_id}/redact")
async def redact_merchant(
    request: Request, merchant_id: str, body: DryRun | None = None
) -> Redactions:
    """Erases a departed merchant's name, legal details, metadata and bank details for good.

    Its payments must be suspended, and its balances zero.
    """
    body = body or DryRun()
    return _redactions([await _eraser(request).merchant(merchant_id, dry_run=body.dry_run)], body)
