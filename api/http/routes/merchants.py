"""Creating merchants and their sub-accounts, and changing their terms."""

import secrets
from collections import Counter
from typing import Annotated, Any

from fastapi import Path, Query, Request
from pydantic import BaseModel, Field

from api.http.fields import (
    OPTIONAL_IDEMPOTENCY_KEY,
    Amount,
    Country,
    CurrencyCode,
    Input,
    Listing,
    PageQuery,
    ProviderName,
    Text,
    TimeBounds,
    Token,
    listing,
)
from api.http.guard import caller_of, guarded_router, json_response, known_merchant, service_of
from api.http.issuing import Secret, plan_key
from api.http.seller_schemas import Seller, SellerFields, revealed, seller_document
from api.http.terms_schemas import FeeChanges, Fees, ReserveChanges, ReserveTerms
from domain.core.ids import new_merchant_id, shard_number
from domain.core.refusals import invalid
from domain.merchants import merchant as domain
from domain.merchants.keys import key_id
from domain.merchants.sub_accounts import AddSubAccount, sync_command
from infra.projector.reads import page_of_all
from operations.merchants import change_merchant
from projections import merchants
from projections.paging import PageRequest
from service.parts import Service

router = guarded_router("Merchants", "admin", "platform")
reading = guarded_router("Merchants", "admin", "finance", "platform")
own = guarded_router("Merchants", "merchant")
routers = [router, reading, own]

SubAccountName = Annotated[str, Path(pattern="^[a-z][a-z0-9_-]{0,39}$")]
Mcc = Annotated[str, Field(pattern="^[0-9]{4}$")]
Descriptor = Annotated[str, Field(pattern="^[A-Za-z][A-Za-z0-9 .,&#-]{0,21}$")]


class Terms(Input):
    pricing: Fees = Field(default=Fees(), description="The platform's fee on each capture.")
    reserve: ReserveTerms | None = None
    country: Country | None = None
    mcc: Mcc | None = None
    descriptor: Descriptor | None = Field(
        default=None, description="For the shopper's card statement."
    )
    provider_accounts: dict[ProviderName, Token] = Field(
        default={},
        max_length=domain.MAX_PROVIDER_ACCOUNTS,
        description="The merchant's own account (MID) at each provider.",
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
        terms["reserve"] = self.reserve and self.reserve.stored()
        return domain.MerchantProfile(name=name, **terms)


class Placement(Input):
    shard: int | None = Field(default=None, ge=0, description="The shard that stores it, for good.")


class NewMerchant(Terms, SellerFields, Placement):
    name: Text
    domain: Token | None = Field(
        default=None, description="Its residency domain, for good. It must be the admin key's."
    )


class MerchantChanges(SellerFields):
    """A JSON merge patch: what is left out stays, at any depth, and `null` clears a value."""

    name: Annotated[Text, Field(default_factory=str)]
    pricing: FeeChanges | None = None
    reserve: ReserveChanges | None = None
    country: Country | None = None
    mcc: Mcc | None = None
    descriptor: Descriptor | None = None
    provider_accounts: dict[ProviderName, Token | None] | None = None
    reauthorize: bool | None = None
    offline_limits: dict[CurrencyCode, Amount | None] | None = None

    def patch(self) -> dict[str, Any]:
        patch = self.model_dump(exclude_unset=True)
        nested = {"pricing": self.pricing, "reserve": self.reserve}
        return patch | {name: changes.patch() for name, changes in nested.items() if changes}


class Merchant(Seller):
    id: str
    name: str
    domain: str
    shard: int
    parent_id: str | None = Field(description="Set for a sub-account.")
    pricing: Fees
    reserve: ReserveTerms | None
    country: str | None
    mcc: str | None
    descriptor: str | None
    provider_accounts: dict[str, str]
    reauthorize: bool
    offline_limits: dict[str, int]


class CreatedMerchant(Merchant):
    api_key: Secret
    api_key_id: str


class SubAccount(BaseModel):
    id: str = Field(description="Send it as `Counterfoil-Account`.")
    name: str


def _document(request: Request, merchant: domain.Merchant) -> dict[str, Any]:
    return {
        **dict(merchant.profile),
        **seller_document(merchant.profile),
        "id": merchant.id,
        "domain": service_of(request).settings.region.domain,
        "shard": shard_number(merchant.id),
        "parent_id": merchant.parent_id,
        "pricing": Fees.of(merchant.profile.pricing),
        "reserve": ReserveTerms.of(merchant.profile.reserve),
    }


async def _shown(request: Request, merchant: domain.Merchant) -> dict[str, Any]:
    (document,) = await revealed(service_of(request).texts, [_document(request, merchant)])
    return document


async def _new_book(service: Service, shard: int | None, beside: list[str]) -> str:
    """Choose an id on the named shard, or else on one with the fewest of the `beside` books."""
    count = await service.usable_shards()
    if shard is None:
        held = Counter(map(shard_number, beside))
        fewest = min(held[number] for number in range(count))
        shard = secrets.choice([number for number in range(count) if held[number] == fewest])
    elif shard >= count:
        raise invalid("invalid_request", f"shard: the last one is {count - 1}", "shard")
    return new_merchant_id(shard, secrets.token_hex(5))


async def _sub_accounts(request: Request, merchant_id: str, bounds: TimeBounds) -> dict[str, Any]:
    accounts = []
    for name, account_id in (await known_merchant(request, merchant_id)).sub_accounts.items():
        if bounds.model_fields_set and not await _created_within(request, account_id, bounds):
            continue
        accounts.append({"id": account_id, "name": name})
    return {"data": accounts[::-1], "next_cursor": None}


async def _created_within(request: Request, account_id: str, bounds: TimeBounds) -> bool:
    async with service_of(request).at(account_id).reads.fresh() as connection:
        rows = (await merchants.merchants(connection, PageRequest(1), account_id)).rows
    return any(bounds.includes(row["created_at"]) for row in rows)


@router.post(
    "/v1/merchants",
    status_code=201,
    response_model=CreatedMerchant,
    openapi_extra=OPTIONAL_IDEMPOTENCY_KEY,
)
async def create_merchant(request: Request, body: NewMerchant) -> Any:
    """Creates a merchant, and issues its first API key."""
    here = service_of(request).settings.region.domain
    if body.domain not in (None, here):
        detail = f"This key is of the domain {here!r}. Use an admin key of the merchant's domain."
        raise invalid("other_domain", detail, "domain")
    service = service_of(request)
    # A bad schedule must be refused before the Idempotency-Key is used up.
    schedule = body.model_dump(include={"payout_schedule"}, exclude_unset=True)
    domain.patched(body.profile(body.name), schedule, service.clock())
    book = await _new_book(service, body.shard, [])
    key = await plan_key(request, body, "merchant", book, body.digests(service.texts))
    command = domain.CreateMerchant(
        actor=key.maker,
        merchant_id=key.book,
        profile=body.profile(key.book),
        key_digest=key.digest,
        patch=await body.sealed_patch(service.texts, key.book),
    )
    merchant = await service.bus.submit(command)
    created = CreatedMerchant(
        **await _shown(request, merchant),
        api_key=key.secret,
        api_key_id=key_id(key.book, key.digest),
    )
    return json_response(created.model_dump(), 201, replayed=key.replayed)


@reading.get("/v1/merchants", response_model=Listing[Merchant])
async def list_merchants(request: Request, query: Annotated[PageQuery, Query()]) -> Any:
    """Lists every merchant and sub-account, with its pricing and settings."""
    reads = [shard.reads for shard in service_of(request).shards]
    page = await page_of_all(reads, merchants.merchants, merchants.ORDER, query.page)
    found = listing(page, lambda row: _document(request, merchants.merchant_from(row)))
    return found | {"data": await revealed(service_of(request).texts, found["data"])}


@reading.get("/v1/merchants/{merchant_id}", response_model=Merchant)
async def get_merchant(request: Request, merchant_id: str) -> Any:
    """Returns one merchant, with its pricing and settings."""
    return await _shown(request, await known_merchant(request, merchant_id))


@router.patch("/v1/merchants/{merchant_id}", response_model=Merchant)
async def update_merchant(request: Request, merchant_id: str, body: MerchantChanges) -> Any:
    """Changes the fields that you send. Earlier payments keep the terms that they were taken on."""
    service, book = service_of(request), (await known_merchant(request, merchant_id)).id
    patch = body.patch() | await body.sealed_patch(service.texts, book)
    actor = caller_of(request).key_id
    return await _shown(request, await change_merchant(service.bus, actor, book, patch))


@router.put("/v1/merchants/{merchant_id}/sub_accounts/{name}", response_model=SubAccount)
async def add_sub_account(
    request: Request, merchant_id: str, name: SubAccountName, body: Placement | None = None
) -> Any:
    """Gives a merchant a sub-account, with the same pricing and settings. Safe to repeat."""
    service, actor = service_of(request), caller_of(request).key_id
    parent, shard = await known_merchant(request, merchant_id), body.shard if body else None
    book = await _new_book(service, shard, [parent.id, *parent.sub_accounts.values()])
    parent = await service.bus.submit(
        AddSubAccount(actor=actor, parent_id=parent.id, name=name, account_id=book)
    )
    book = parent.sub_accounts[name]
    if shard not in (None, shard_number(book)):
        detail = f"shard: this sub-account is already in shard {shard_number(book)}"
        raise invalid("invalid_request", detail, "shard")
    await service.bus.submit(sync_command(parent, book, actor))
    return {"id": book, "name": name}


@reading.get("/v1/merchants/{merchant_id}/sub_accounts", response_model=Listing[SubAccount])
async def list_merchant_sub_accounts(
    request: Request, merchant_id: str, query: Annotated[TimeBounds, Query()]
) -> Any:
    """Lists a merchant's sub-accounts."""
    return await _sub_accounts(request, merchant_id, query)


@own.get("/v1/sub_accounts", response_model=Listing[SubAccount])
async def list_sub_accounts(request: Request, query: Annotated[TimeBounds, Query()]) -> Any:
    """Lists your sub-accounts. Each has its own payments, balances and payouts."""
    return await _sub_accounts(request, caller_of(request).book, query)
