"""A payment's document is stored as columns, plus the fields that differ from a usual payment's.

The usual payment was approved at its first attempt, and nothing has happened to it since. Any
other is stored just as exactly, with more in `unusual`.
"""

from collections.abc import Mapping
from typing import Any

from domain.core.values import rfc3339

COLUMNS = (
    "id, created_at, status, amount, currency, captured, refunded, fee, provider, provider_ref,"
    " card_brand, card_country, network_transaction_id, unusual"
)
"""What `document_of` needs of `payments`."""

_ABSENT = object()


def _usual_document(row: Mapping[str, Any]) -> dict[str, Any]:
    payment_id, provider = row["id"], row["provider"]
    card, attempts = None, []
    if provider:
        card = {
            "provider": provider,
            "brand": row["card_brand"],
            "country": row["card_country"],
            "saved_token": None,
            "network_transaction_id": row["network_transaction_id"],
        }
        attempts.append(
            {
                "id": f"{payment_id}-{provider}-1",
                "provider": provider,
                "status": "approved",
                "decline_code": None,
                "provider_reference": row["provider_ref"],
            }
        )
    return {
        "id": payment_id,
        "status": row["status"],
        "reason": None,
        "shopper_message": None,
        "amount": row["amount"],
        "currency": row["currency"],
        "amount_captured": row["captured"],
        "amount_refunded": row["refunded"],
        "amount_refundable": row["captured"] - row["refunded"],
        "amount_disputed": 0,
        "fee": row["fee"],
        "capture": "automatic",
        "initiator": "shopper",
        "reference": None,
        "order_id": None,
        "metadata": {},
        "created_at": None,
        "capture_before": None,
        "next_action": None,
        "card": card,
        "replaces": None,
        "replaced_by": None,
        "attempts": attempts,
        "captures": [],
        "refunds": [],
    }


def document_of(row: Mapping[str, Any]) -> dict[str, Any]:
    document = _usual_document(row)
    document["created_at"] = rfc3339(row["created_at"])
    if row["unusual"]:
        document |= row["unusual"]
    return document


def document_columns(
    document: Mapping[str, Any], created_at: int, provider: str | None
) -> dict[str, Any]:
    """The inverse of `document_of`. `provider` is given if it approved the first attempt."""
    card = (provider and document["card"]) or {}
    row = {
        "id": document["id"],
        "created_at": created_at,
        "status": document["status"],
        "amount": document["amount"],
        "currency": document["currency"],
        "captured": document["amount_captured"],
        "refunded": document["amount_refunded"],
        "fee": document["fee"],
        "provider": provider,
        "provider_ref": provider and document["attempts"][0]["provider_reference"],
        "card_brand": card.get("brand"),
        "card_country": card.get("country"),
        "network_transaction_id": card.get("network_transaction_id"),
    }
    usual = _usual_document(row)
    usual["created_at"] = document["created_at"]
    row["unusual"] = None
    if usual != document:
        row["unusual"] = {x: y for x, y in document.items() if usual.get(x, _ABSENT) != y}
    return row
