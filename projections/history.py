"""A payment's events as its merchant may see them."""

from typing import Any

from domain.core.events import Event

# An allow-list, so that a new field stays private until somebody decides otherwise. Routing
# inputs are the platform's commercial terms, and a challenge's URL is a secret.
_PUBLIC_FIELDS = frozenset(
    {
        *("action", "amount", "currency", "fee", "fee_share", "reference", "order_id"),
        *("attempt_id", "refund_id", "dispute_id", "approval", "replaces", "replaced_by"),
        *("provider", "provider_ref", "source", "outcome", "code", "reason", "status", "ending"),
    }
)
_NESTED = ("request", "instruction", "answer")


def shown_fields(event: Event, *, redacted: bool = False) -> dict[str, Any]:
    """Its text is still sealed."""
    fields = event.model_dump(exclude_none=True)
    for name in _NESTED:
        fields |= fields.get(name, {})
    if "request" in fields:
        fields |= fields["request"].get("sealed", {})
        for name in ("reference", "order_id") if redacted else ():
            fields.pop(name, None)
    return {name: value for name, value in fields.items() if name in _PUBLIC_FIELDS}
