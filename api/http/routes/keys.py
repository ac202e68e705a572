"""Issuing and revoking API keys."""

from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import Query, Request
from pydantic import BaseModel, Field, model_validator

from api.http.fields import (
    OPTIONAL_IDEMPOTENCY_KEY,
    Input,
    Listing,
    PageQuery,
    Text,
    Token,
    listing,
)
from api.http.guard import caller_of, guarded_router, json_response, known_merchant, service_of
from api.http.issuing import Secret, plan_key
from domain.core.ids import HOUSE, is_id
from domain.core.refusals import not_found
from domain.core.values import rfc3339
from domain.merchants.keys import IssueKey, Role
from operations.api_keys import issue_in_shards, revoke_and_list_issued
from projections import merchants

router = guarded_router("Keys", "admin")
routers = [router]


class NewKey(Input):
    role: Role
    merchant_id: Token | None = Field(default=None, description="For a merchant's key only.")
    label: Text | None = None

    @model_validator(mode="after")
    def _only_merchant_keys_have_a_merchant(self) -> Self:
        if (self.role == "merchant") != (self.merchant_id is not None):
            raise ValueError("merchant_id goes with the role merchant, and with no other")
        return self


class KeyQuery(PageQuery):
    merchant_id: Token | None = Field(default=None, description="Without it, the platform's keys.")


class IssuedKey(BaseModel):
    id: str
    role: Role
    api_key: Secret


class Key(BaseModel):
    id: str
    role: Role
    label: str | None
    created_by: str = Field(description="The key, console account or login that issued it.")
    created_at: datetime
    revoked_at: datetime | None


class RevokedKey(BaseModel):
    id: str
    revoked: bool
    keys_it_issued: list[str] = Field(
        description="Platform keys that came from it and still work. After a leak, revoke them."
    )


async def _book(request: Request, merchant_id: str | None) -> str:
    return HOUSE if merchant_id is None else (await known_merchant(request, merchant_id)).id


def _key(row: dict[str, Any]) -> dict[str, Any]:
    return row | {name: row[name] and rfc3339(row[name]) for name in ("created_at", "revoked_at")}


@router.post(
    "/v1/keys", status_code=201, response_model=IssuedKey, openapi_extra=OPTIONAL_IDEMPOTENCY_KEY
)
async def issue_key(request: Request, body: NewKey) -> Any:
    """Issues an API key. To rotate one, put a new key to use and then revoke the old one."""
    book = await _book(request, body.merchant_id)
    key = await plan_key(request, body, body.role, book)
    command = IssueKey(
        actor=key.maker,
        book=book,
        role=body.role,
        digest=key.digest,
        label=body.label,
    )
    service = service_of(request)
    issued = await issue_in_shards(service.bus, service.shards, command)
    shown = {"id": issued.id, "role": issued.role, "api_key": key.secret}
    return json_response(shown, 201, replayed=key.replayed)


@router.get("/v1/keys", response_model=Listing[Key])
async def list_keys(request: Request, query: Annotated[KeyQuery, Query()]) -> Any:
    """Lists API keys, revoked ones too, without their secrets."""
    book = await _book(request, query.merchant_id)
    async with service_of(request).at(book).reads.fresh() as connection:
        return listing(await merchants.keys(connection, book, query.page), _key)


@router.delete("/v1/keys/{key_id}", response_model=RevokedKey)
async def revoke_key(request: Request, key_id: str) -> Any:
    """Revokes an API key. It takes a second to answer, and then no server accepts the key."""
    if not is_id(key_id, "key"):
        raise not_found("key")
    service = service_of(request)
    left = await revoke_and_list_issued(
        service.bus, service.shards, caller_of(request).key_id, key_id
    )
    return {"id": key_id, "revoked": True, "keys_it_issued": left}
