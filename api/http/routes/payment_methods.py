"""The payment methods that a checkout can offer."""

from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field

from api.http import fields
from api.http.guard import caller_of, guarded_router, json_response, service_of
from api.http.method_schemas import OfferedMethod
from domain.core.refusals import not_found
from domain.core.values import SECOND
from domain.payments.methods import METHODS
from domain.payments.offers import on_offer
from projections import merchants

router = guarded_router("Payments", "merchant")
routers = [router]


class OfferQuery(fields.Query):
    amount: fields.Amount
    currency: fields.CurrencyCode
    country: fields.Country | None = Field(
        default=None,
        description="The shopper's. Without it, no method is left out for its country.",
    )


class Offers(BaseModel):
    data: list[OfferedMethod]
    next_cursor: None


@router.get("/v1/payment_methods", response_model=Offers)
async def list_payment_methods(request: Request, query: Annotated[OfferQuery, Query()]) -> Response:
    """Lists the methods in which you can take this amount, each with its providers."""
    service = service_of(request)
    merchant = await service.reads.query(merchants.merchant, caller_of(request).book)
    if merchant is None:
        raise not_found("merchant")
    platform = await service.reads.query(merchants.platform)
    offers = on_offer(
        query.amount, query.currency, query.country, merchant.profile, platform, service.policy
    )
    rows = [
        {
            "type": kind,
            "name": (method := METHODS[kind]).name,
            "flow": method.flow,
            "providers": providers,
            "manual_capture": method.can_hold,
            "can_save": method.can_save,
            "refunds": method.can_refund,
            "disputes": method.disputes,
            "result_within_seconds": method.result_within // SECOND,
        }
        for kind, providers in offers.items()
    ]
    return json_response({"data": rows, "next_cursor": None})
