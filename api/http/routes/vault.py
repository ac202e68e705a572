"""A merchant's side of the card vault. Cards themselves go from the browser to the vault."""

from typing import Annotated

from fastapi import Path, Request
from pydantic import Field

from api.http.fields import Input
from api.http.guard import caller_of, guarded_router, service_of
from api.http.problems import ProblemError, documented
from domain.core.refusals import RefusalError, invalid, not_found
from domain.core.values import to_instant
from domain.payments.deleted_cards import RecordTokenDeletion
from domain.payments.request import PaymentRequest, VaultCard
from domain.routing.traffic import CardKind
from infra.providers.vault import Deletion, Grant, StoredCard, TooManyGrantsError
from projections.deleted_cards import is_deleted
from service.parts import Service

router = guarded_router("Vault", "merchant")
routers = [router]

Token = Annotated[str, Path(pattern="^[!-~]{1,255}$")]


class NewGrant(Input):
    uses: int = Field(default=1, ge=1, le=10, description="How many cards it may store.")
    seconds: int = Field(default=600, ge=1, le=1800)
    origin: Annotated[str, Field(pattern=r"^https?://[a-z0-9.:\[\]-]{1,255}$")] | None = Field(
        default=None, description="Only a page from here may use it: `https://shop.example`."
    )


class BrowserGrant(Grant):
    url: str = Field(description="Where the browser posts the card.")


async def with_card(service: Service, book: str, asked: PaymentRequest) -> PaymentRequest:
    """Add what the vault knows of a request's card, and the providers that it can go to."""
    if asked.vault is None:
        return asked
    try:
        card = await service.installation.vault.describe(book, asked.vault.token)
    except RefusalError as refusal:
        if refusal.kind != "not_found":
            raise
        raise invalid("unknown_vault_token", refusal.detail, "payment_method.vault_token") from None
    approved = service.settings.vault and service.settings.vault.providers
    known = VaultCard(
        token=card.token,
        kind=card.type,
        fingerprint=card.fingerprint,
        cvc_until=to_instant(card.cvc_until) if card.cvc_until else None,
    )
    tokens = {name: card.token for name in service.providers if not approved or name in approved}
    kind = CardKind(brand=card.brand, country=card.country)
    return asked.model_copy(update={"vault": known, "tokens": tokens, "card": kind})


@router.post("/v1/vault/grants", status_code=201, responses=documented(429))
async def grant_vault_access(request: Request, body: NewGrant | None = None) -> BrowserGrant:
    """Lets one shopper's browser store a card for you, and do nothing else."""
    installation, terms = service_of(request).installation, (body or NewGrant()).model_dump()
    try:
        grant = await installation.vault.grant(caller_of(request).book, **terms)
    except TooManyGrantsError:
        raise ProblemError(429, "rate_limited", "Too many grants. Try again in a second.") from None
    vault = installation.settings.vault
    return BrowserGrant(**dict(grant), url=f"{vault and (vault.public_url or vault.url)}/v1/cards")


@router.get("/v1/vault/tokens/{token}")
async def get_vault_token(request: Request, token: Token) -> StoredCard:
    """Returns what may be shown of a stored card, such as its brand and last four digits."""
    async with service_of(request).reads.fresh() as connection:
        if await is_deleted(connection, token):
            raise not_found("vault token")
    return await service_of(request).installation.vault.describe(caller_of(request).book, token)


@router.delete("/v1/vault/tokens/{token}")
async def delete_vault_token(request: Request, token: Token) -> Deletion:
    """Destroys the card. Its payments can still be captured and refunded. Safe to repeat."""
    service, caller = service_of(request), caller_of(request)
    deletion = await service.installation.vault.delete(caller.book, token)
    await service.bus.submit(
        RecordTokenDeletion(actor=caller.key_id, book=caller.book, token=token)
    )
    return deletion
