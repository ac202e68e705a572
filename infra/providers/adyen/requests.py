"""Builds the path and JSON body for an instruction. Equal instructions give equal bytes."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple

import orjson

from infra.providers.adyen.objects import wire_amount
from infra.providers.adyen.payments import payment
from orchestration.providers import Call

# A return URL may carry the merchant's own parameters too, which Adyen would refuse.
_CHALLENGE_FIELDS = ("MD", "PaRes", "payload", "redirectResult", "threeDSResult")


class Request(NamedTuple):
    path: str
    body: bytes
    key: str


def request(call: Call, account: str, *, live: bool) -> Request:
    instruction = call.instruction
    body: dict[str, Any] = {"merchantAccount": account, "reference": instruction.marked_reference}
    if instruction.action != "void":
        value = wire_amount(instruction)
        body["amount"] = {"value": value, "currency": instruction.currency}
    match instruction.action:
        case "authorize":
            path = "/payments"
            body |= payment(call, live=live)
        case "void":
            path = f"/payments/{instruction.approval_ref}/cancels"
        case "capture" | "refund":
            path = f"/payments/{instruction.approval_ref}/{instruction.action}s"
    return Request(path, orjson.dumps(body), instruction.reference)


def completion(reference: str, details: Mapping[str, str]) -> Request | None:
    known = {name: details[name] for name in _CHALLENGE_FIELDS if details.get(name)}
    if not known:
        return None
    body = orjson.dumps({"details": known})
    # A challenge can have two steps. If they shared an idempotency key, the second would get the
    # first one's response.
    return Request("/payments/details", body, sha256(reference.encode() + body).hexdigest())
