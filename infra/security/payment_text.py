"""Seals the text of a payment's request, and gives the keyed hashes by which it is found."""

from typing import Any, Literal

import orjson

from domain.core.sealed import Sealed
from domain.payments.payment import Payment
from domain.payments.request import PaymentRequest, SealedFields, is_personal
from infra.security.sealed_text import TextSealer, as_json
from infra.security.sealing import AesSealer
from projections.payment_queries import Lookup, PaymentFilter

# Text that payments are found by has the same hash in every payment.
_SHARED = "search"
_INDEX_BYTES = 10


def lookup(texts: TextSealer, text: str) -> Lookup:
    return Lookup(text, texts.digest(_SHARED, text), _index(texts, text))


def _index(texts: TextSealer, text: str) -> str:
    return texts.hash("index", text.lower())[:_INDEX_BYTES].hex()


async def with_sealed_text(
    texts: TextSealer, payment_id: str, request: PaymentRequest
) -> PaymentRequest:
    """The request keeps its text in the clear too, for the writer's checks. That is not stored."""
    if not request.has_text:
        return request
    key = await texts.keys_of(payment_id).take_spare()
    cipher = AesSealer(key.secret)

    def seal(text: str, digest: str, kind: Literal[1, 2] = 1) -> Sealed:
        return Sealed(format=kind, subject=key.id, digest=digest, ciphertext=cipher.seal(text))

    def searchable(text: str) -> Sealed:
        return seal(text, texts.digest(_SHARED, text))

    reference, order_id = request.reference, request.order_id
    url, metadata = request.return_url, request.metadata
    customers = (request.customers or {}).items()
    sealed = SealedFields(
        key=key.id,
        reference=searchable(reference) if reference else None,
        reference_index=_index(texts, reference) if reference else None,
        order_id=searchable(order_id) if order_id else None,
        order_index=_index(texts, order_id) if order_id else None,
        return_url=seal(url, texts.digest(payment_id, url)) if url else None,
        metadata=seal(
            orjson.dumps(metadata).decode(), texts.digest(payment_id, as_json(metadata)), 2
        )
        if metadata
        else None,
        customers={name: searchable(each) for name, each in customers if is_personal(each)} or None,
    )
    return request.model_copy(update={"sealed": sealed})


def put_back(
    texts: TextSealer, asked: PaymentRequest | None, stored: PaymentRequest | None
) -> None:
    """Give up the key of a request that was refused, or that repeated an earlier one."""
    if asked and asked.sealed:
        key = asked.sealed.key
        if not (stored and stored.sealed and stored.sealed.key == key):
            texts.keys_of(key).put_back(key)


def text_just_sealed(asked: PaymentRequest, payment: Payment) -> dict[str, Any]:
    """The payment's text, if this very request made it. Its answer then has nothing to decrypt."""
    ours, stored = asked.sealed, payment.request.sealed
    if not (ours and stored and stored.key == ours.key) or payment.redactions:
        return {}
    return {
        "reference": asked.reference or None,
        "order_id": asked.order_id or None,
        "metadata": asked.metadata or {},
    }


def payment_filter(texts: TextSealer, **fields: Any) -> PaymentFilter:
    named = [name for name in ("reference", "order_id", "customer") if fields.get(name)]
    fields |= {name: lookup(texts, fields[name]) for name in named}
    return PaymentFilter(**fields)
