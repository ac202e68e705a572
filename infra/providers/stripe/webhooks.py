"""Verifies the signature of a Stripe webhook, and parses the object in it."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from typing import Any

import orjson
from pydantic import ValidationError

from domain.core.values import SECOND, Instant
from infra.providers.stripe.objects import Dispute, Event, Intent, Refund, SetupIntent
from infra.providers.wire import token
from orchestration.providers import BadSignatureError, RawEvent, UnreadableWebhookError

# The other charge.* events repeat what an intent or a refund says.
_EVENTS: dict[str, type[Event[Intent] | Event[Refund] | Event[Dispute] | Event[SetupIntent]]] = {
    "payment_intent.amount_capturable_updated": Event[Intent],
    "payment_intent.succeeded": Event[Intent],
    "payment_intent.payment_failed": Event[Intent],
    "payment_intent.canceled": Event[Intent],
    "setup_intent.succeeded": Event[SetupIntent],
    "setup_intent.setup_failed": Event[SetupIntent],
    "refund.created": Event[Refund],
    "refund.updated": Event[Refund],
    "refund.failed": Event[Refund],
    "charge.dispute.created": Event[Dispute],
    "charge.dispute.updated": Event[Dispute],
    "charge.dispute.closed": Event[Dispute],
    "charge.dispute.funds_withdrawn": Event[Dispute],
    "charge.dispute.funds_reinstated": Event[Dispute],
}
WEBHOOK_TYPES = tuple(_EVENTS)

_MAX_HEADER_LENGTH = 4096
_is_timestamp = re.compile(r"[0-9]{1,12}").fullmatch


def check_signature(
    body: bytes, header: str, secrets: Sequence[bytes], *, now: Instant, tolerance_seconds: int
) -> None:
    if len(header) > _MAX_HEADER_LENGTH or not header.isascii():
        raise BadSignatureError("the Stripe-Signature header is malformed")
    parts = [part.strip().partition("=") for part in header.split(",")]
    times = [value for name, _, value in parts if name == "t"]
    signatures = [value for name, _, value in parts if name == "v1"]
    if len(times) != 1 or not _is_timestamp(times[0]) or not signatures:
        raise BadSignatureError("the Stripe-Signature header is missing or malformed")
    signed = b"%b.%b" % (times[0].encode(), body)
    expected = (hmac.digest(secret, signed, hashlib.sha256).hex() for secret in secrets)
    if not any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in signatures):
        raise BadSignatureError("no signature matches a webhook secret")
    if abs(now // SECOND - int(times[0])) > tolerance_seconds:
        raise BadSignatureError("the signature's time is outside the tolerance")


def delivered(body: bytes) -> RawEvent:
    try:
        raw_event = as_raw_event(orjson.loads(body), body)
    except orjson.JSONDecodeError:
        raw_event = None
    if raw_event is None:
        raise BadSignatureError("the body is signed, but is not a Stripe event")
    return raw_event


def as_raw_event(event: Any, payload: bytes) -> RawEvent | None:
    event_id, kind = token(_field(event, "id")), token(_field(event, "type"))
    if event_id is None or kind is None:
        return None
    about = _field(_field(event, "data"), "object")
    subject = token(_field(about, "payment_intent")) or token(_field(about, "id")) or event_id
    reference = token(_field(_field(about, "metadata"), "reference"))
    return RawEvent(event_id, kind, subject, payload, reference)


def object_in(raw_event: RawEvent, *, live: bool) -> Intent | Refund | Dispute | SetupIntent | None:
    model = _EVENTS.get(raw_event.type)
    if model is None:
        return None
    try:
        event = model.model_validate_json(raw_event.payload)
    except ValidationError:
        raise UnreadableWebhookError(
            f"the {raw_event.type} event lacks a readable object"
        ) from None
    # A Connect endpoint also gets test events, and the objects of connected accounts, whose
    # owners can put our references in their own metadata.
    return event.data.object if event.livemode == live and event.account is None else None


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, dict) else None
