"""Creating merchants and changing their terms."""

import secrets
from typing import Annotated, Any

from fastapi import Query, Request
from pydantic import BaseModel, Field

from api.http.fields import (
    Amount,
    Country,
    CurrencyCode,
    Input,
    Listing,
    PageQuery,
    ProviderName,
    Text,
    Token,
    listing,
)
from api.http.guard import caller_of, guarded_router, service_of
from domain import merchants as domain
from domain.ids import is_merchant_id, new_merchant_id
from domain.keys import key_id
from domain.pricing import Pricing, Quote
from domain.refusals import not_found
from infra.api_keys import new_key
from projections import merchants

router = guarded_router("Merchants", "admin")
routers = [router]


class Fees(Quote):
    pass_on_failover: bool = Field(
        default=False,
        description="Add the extra cost of a failover, which the platform otherwise absorbs.",
    )

    def pricing(self) -> Pricing:
        passing_on = {"pass_on_failover": self.pass_on_failover or None}
        return super().pricing().model_copy(update=passing_on)


class Terms(Input):
    pricing: Fees = Field(default=Fees(), description="The platform's fee on each capture.")
    country: Country | None = None
    mcc: Annotated[str, Field(pattern="^[0-9]{4}$")] | None = None
    descriptor: Annotated[str, Field(pattern="^[A-Za-z][A-Za-z0-9 .,&#-]{0,21}$")] | None = Field(
        default=None, description="For the shopper's card statement."
    )
    provider_accounts: dict[ProviderName, Token] = Field(
        default={}, max_length=16, description="The merchant's own account (MID) at each provider."
    )
    reauthorize: bool = Field(
        default=False,
        description="Charge at a backup if a capture would otherwise miss its authorization.",
    )
    offline_limits: dict[CurrencyCode, Amount] = Field(
        default={}, description="The largest store-and-forward sale, by currency."
    )

    def profile(self, name: str) -> domain.MerchantProfile:
        terms: dict[str, Any] = {field: getattr(self, field) for field in Terms.model_fields}
        terms["pricing"] = self.pricing.pricing()
        return domain.MerchantProfile(name=name, **terms)


class NewMerchant(Terms):
    name: Text


class MerchantChanges(Terms):
    """Fields that are left out keep their values."""

    name: Annotated[Text, Field(default_factory=str)]


class Merchant(BaseModel):
    id: str
    name: str
    pricing: Fees
    country: str | None
    mcc: str | None
    descriptor: str | None
    provider_accounts: dict[str, str]
    reauthorize: bool
    offline_limits: dict[str, int]


class CreatedMerchant(Merchant):
    api_key: str = Field(description="Shown this once: only its hash is stored.")
    api_key_id: str


def _document(merchant: domain.Merchant) -> dict[str, Any]:
    pricing = merchant.profile.pricing
    fees = Fees(**dict(pricing.quote()), pass_on_failover=bool(pricing.pass_on_failover))
    return {**dict(merchant.profile), "id": merchant.id, "pricing": fees}


async def known_merchant(request: Request, merchant_id: str) -> domain.Merchant:
    if is_merchant_id(merchant_id):
        async with service_of(request).at(merchant_id).reads.fresh() as connection:
            if merchant := await merchants.merchant(connection, merchant_id):
                return merchant
    raise not_found("merchant")


@router.post("/v1/merchants", status_code=201, response_model=CreatedMerchant)
async def create_merchant(request: Request, body: NewMerchant) -> Any:
    """Opens the merchant's book and issues its first key."""
    book = new_merchant_id(secrets.randbelow(len(service_of(request).shards)), secrets.token_hex(5))
    key = new_key("merchant", book)
    command = domain.CreateMerchant(
        actor=caller_of(request).key_id,
        merchant_id=book,
        profile=body.profile(body.name),
        key_digest=key.digest,
    )
    merchant = await service_of(request).books.submit(command)
    return _document(merchant) | {
        "api_key": key.secret,
        "api_key_id": key_id(merchant.id, key.digest),
    }


@router.get("/v1/merchants", response_model=Listing[Merchant])
async def list_merchants(request: Request, query: Annotated[PageQuery, Query()]) -> Any:
    """Every merchant, with its terms."""
    async with service_of(request).reads.fresh() as connection:
        page = await merchants.merchants(connection, query.page)
    return listing(page, lambda row: _document(merchants.merchant_from(row)))


@router.get("/v1/merchants/{merchant_id}", response_model=Merchant)
async def get_merchant(request: Request, merchant_id: str) -> Any:
    """One merchant, with its terms."""
    return _document(await known_merchant(request, merchant_id))


@router.patch("/v1/merchants/{merchant_id}", response_model=Merchant)
async def update_merchant(request: Request, merchant_id: str, body: MerchantChanges) -> Any:
    """Payments that were already taken keep the price that they were taken at."""
    command = domain.UpdateMerchant(
        actor=caller_of(request).key_id,
        merchant_id=(await known_merchant(request, merchant_id)).id,
        changes=body.profile(body.name),
        fields=tuple(body.model_fields_set),
    )
    return _document(await service_of(request).books.submit(command))
