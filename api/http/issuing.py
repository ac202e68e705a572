"""Derives a new API key, so that a repeated request gets the same key again."""

import hmac
import secrets
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from fastapi import Request
from pydantic import BaseModel, Field

from api.http.fields import optional_idempotency_key
from api.http.guard import caller_of, service_of
from domain.core.card_numbers import refuse_card_numbers
from domain.core.ids import HOUSE, derive_id
from domain.merchants.idempotency import Issuance, UseIdempotencyKey
from domain.merchants.keys import Role
from infra.security.api_keys import NewKey, new_key
from infra.security.keyring import KeyringSealer
from infra.security.sealed_text import as_json

Secret = Annotated[
    str | None,
    Field(
        description="Only its hash is stored. A repeat under the same Idempotency-Key shows it "
        "again to the key that made it, and is `null` for any other."
    ),
]


class PlannedKey(NamedTuple):
    """An API key that has been derived but not yet recorded."""

    book: str
    digest: str
    secret: str | None
    """None if another credential created the key. With it, one caller could approve twice."""
    maker: str
    replayed: bool = False


async def plan_key(
    request: Request, body: BaseModel, role: Role, book: str, digests: Mapping[str, str] = {}
) -> PlannedKey:
    """Call it after every check of the request, since it uses up the Idempotency-Key.

    The log keeps the body, with `digests` in place of the fields that must stay erasable.
    """
    service, maker = service_of(request), caller_of(request).key_id
    domain = service.settings.region.domain
    if (idempotency_key := optional_idempotency_key(request)) is None:
        key = new_key(domain, role, book)
        return PlannedKey(book, key.digest, key.secret, maker)

    def derived(book: str, seed: str) -> NewKey:
        makers_secret = request.headers["authorization"].split()[-1]
        return new_key(
            domain, role, book, hmac.digest(makers_secret.encode(), seed.encode(), "sha256")
        )

    seed, sealer = secrets.token_hex(32), KeyringSealer(service.installation.keyring, "key seeds")
    given = body.model_dump(exclude_defaults=True)
    # This stores the request before the command can refuse it, so check for card numbers now.
    refuse_card_numbers(given)
    asked = as_json(given | dict(digests))
    ours = Issuance(asked, book, derived(book, seed).digest, sealer.seal(seed), maker)
    stream = derive_id("idk", HOUSE, f"{request.url.path}:{idempotency_key}", callers_key=True)
    use = UseIdempotencyKey(
        actor=maker, stream=stream, issuance=ours, earlier_forms=(as_json(given),)
    )
    first = await service.bus.submit(use)
    secret = None
    if first.maker == maker:
        secret = derived(first.book, sealer.unseal(first.sealed_seed)).secret
    return PlannedKey(first.book, first.digest, secret, first.maker, replayed=first != ours)
