"""Adyen's deliveries: a batch of items, each signed by itself over eight of its fields."""

import base64
import hashlib
import hmac
from collections.abc import Sequence
from typing import Any

import orjson

from infra.providers.wire import token
from orchestration.providers import BadSignatureError, Notice


def verified(body: bytes, keys: Sequence[bytes], *, live: bool) -> list[Notice]:
    try:
        delivery = orjson.loads(body)
        items = [entry["NotificationRequestItem"] for entry in delivery["notificationItems"]]
        notices = [_notice(item, keys) for item in items]
        is_live = {"true": True, "false": False}[delivery["live"]]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadSignatureError("the body is not a signed Adyen notification") from None
    if not notices:
        raise BadSignatureError("the delivery has no items")
    if is_live != live:
        raise BadSignatureError("the delivery and the provider differ on being live")
    return notices


def _notice(item: Any, keys: Sequence[bytes]) -> Notice:
    psp, original = item["pspReference"], item.get("originalReference") or ""
    reference = item.get("merchantReference") or ""
    value, currency = item["amount"]["value"], item["amount"].get("currency") or ""
    event, success = item["eventCode"], item["success"]
    fields = psp, original, item["merchantAccountCode"], reference, str(value), currency, event
    signed = ":".join((*fields, success))
    # Adyen escapes nothing, so a colon outside the reference could move text between fields.
    if type(value) is not int or signed.count(":") != len(fields) + reference.count(":"):
        raise BadSignatureError("an item's signed fields are malformed")

    theirs, text = item["additionalData"]["hmacSignature"].encode(), signed.encode()
    expected = (base64.b64encode(hmac.digest(key, text, hashlib.sha256)) for key in keys)
    if not any(hmac.compare_digest(ours, theirs) for ours in expected):
        raise BadSignatureError("an item's signature matches no HMAC key")

    # An odd name, such as a report's, must not fail: Adyen would hold back every other event.
    notice_id = token(f"{event}:{psp}:{success}:{value}") or hashlib.sha256(text).hexdigest()
    subject = token(original) or token(psp) or notice_id
    return Notice(notice_id, token(event) or "UNKNOWN", subject, orjson.dumps(item))
