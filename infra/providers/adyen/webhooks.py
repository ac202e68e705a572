"""Verifies Adyen's webhooks: a batch of items, each signed separately over eight of its fields.

Rejecting one delivery sends all of the endpoint's events to Adyen's retry queue. So every correctly
signed item is accepted, and one that is signed but untrustworthy is stored and never booked.
"""

import base64
import hashlib
import hmac
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from domain.payments.providers import read_reference
from infra.providers.adyen.retries import is_final, is_retry
from infra.providers.wire import token
from orchestration.providers import BadSignatureError, RawEvent

# The id of a webhook that must not be booked begins with one of these keys.
_UNTRUSTED_REASONS = {
    "ambiguous": "its signed fields can be read in more than one way",
    "other_platform": "it and the provider differ on being live",
}


def verified(
    body: bytes, headers: Mapping[str, str], keys: Sequence[bytes], *, live: bool
) -> list[RawEvent]:
    if _is_signed(body, headers.get("hmacsignature", ""), keys):
        # Adyen's other webhooks, such as those about tokens, sign the whole body.
        name = hashlib.sha256(body).hexdigest()
        return [RawEvent(name, "UNKNOWN", name, body)]
    try:
        delivery = orjson.loads(body)
        items = [entry["NotificationRequestItem"] for entry in delivery["notificationItems"]]
        same_platform = _text(delivery.get("live")) == _text(live)
        raw_events = [_raw_event(item, keys, same_platform=same_platform) for item in items]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadSignatureError("the body is not a signed Adyen notification") from None
    if not raw_events:
        raise BadSignatureError("the delivery has no items")
    return raw_events


def untrusted_reason(raw_event: RawEvent) -> str | None:
    """The reason why this correctly signed webhook must not be booked, if there is one."""
    return _UNTRUSTED_REASONS.get(raw_event.id.partition(":")[0])


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _is_signed(text: bytes, signature: str, keys: Sequence[bytes]) -> bool:
    theirs = signature.encode(errors="replace")
    expected = (base64.b64encode(hmac.digest(key, text, hashlib.sha256)) for key in keys)
    return bool(theirs) and any(hmac.compare_digest(ours, theirs) for ours in expected)


def _raw_event(item: Any, keys: Sequence[bytes], *, same_platform: bool) -> RawEvent:
    amount = item.get("amount") or {}
    names = "pspReference", "originalReference", "merchantAccountCode", "merchantReference"
    given = [*map(item.get, names), amount.get("value"), amount.get("currency")]
    fields = [_text(each) for each in (*given, item.get("eventCode"), item.get("success"))]
    psp, original, _, reference, value, _, event, success = fields
    signed = ":".join(fields).encode()
    if not _is_signed(signed, item["additionalData"]["hmacSignature"], keys):
        raise BadSignatureError("an item's signature matches no HMAC key")

    payload = orjson.dumps(item)
    # Adyen escapes nothing, so a colon outside the reference could move text between fields.
    is_plain = signed.count(b":") == len(fields) - 1 + reference.count(":")
    is_typed = type(amount.get("value")) is int and item.get("success") == success
    if is_plain and is_typed and same_platform:
        notice_id = token(f"{event}:{psp}:{success}:{value}") or hashlib.sha256(signed).hexdigest()
        # Retries and final failures repeat every signed field of an earlier item, so they need a
        # suffix to avoid being dropped as duplicates.
        if is_retry(event, item.get("reason")):
            notice_id += ":retried"
        elif is_final(event, item.get("reason")):
            notice_id += ":final"
    else:
        # This item gets a distinct id, so that an altered copy cannot displace the genuine one.
        problem = "ambiguous" if same_platform else "other_platform"
        notice_id = f"{problem}:{hashlib.sha256(signed).hexdigest()}"
    subject = token(original) or token(psp) or notice_id
    ours, _ = read_reference(reference)
    return RawEvent(notice_id, token(event) or "UNKNOWN", subject, payload, token(ours))
