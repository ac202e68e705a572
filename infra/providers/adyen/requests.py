"""An instruction as the path and JSON that Adyen takes. Equal instructions give equal bytes."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple

import orjson

from domain.providers import Initiator, Instruction
from infra.providers.adyen.objects import UNITS
from infra.providers.vaulted import placeholder

# Adyen insists on one. The name is reserved, so it can never lead anywhere.
NO_RETURN_URL = "https://counterfoil.invalid/return"

_MODELS: dict[Initiator, str] = {
    "shopper": "CardOnFile",
    "recurring": "Subscription",
    "unscheduled": "UnscheduledCardOnFile",
}
# A return URL may carry the merchant's own parameters too, which Adyen would refuse.
_CHALLENGE_FIELDS = ("MD", "PaRes", "payload", "redirectResult", "threeDSResult")


class Request(NamedTuple):
    path: str
    body: bytes
    key: str


def request(instruction: Instruction, account: str) -> Request:
    body: dict[str, Any] = {"merchantAccount": account, "reference": instruction.reference}
    if instruction.action != "void":
        value = UNITS.to_wire(instruction.amount, instruction.currency)
        body["amount"] = {"value": value, "currency": instruction.currency}
    match instruction.action:
        case "authorize":
            path = "/payments"
            body |= _payment(instruction)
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
    # A challenge can take two steps, and under one key the second would get the first's answer.
    return Request("/payments/details", body, sha256(reference.encode() + body).hexdigest())


def _method(instruction: Instruction) -> dict[str, str | None]:
    if instruction.vaulted is None:
        return {"type": "scheme", "storedPaymentMethodId": instruction.token}
    method: dict[str, str | None] = {
        "type": "scheme" if instruction.vaulted == "card" else "networkToken",
        "number": placeholder("number"),
        "expiryMonth": placeholder("exp_month"),
        "expiryYear": placeholder("exp_year"),
        "holderName": placeholder("holder"),
    }
    if instruction.cvc_until and instruction.vaulted == "card":
        method["cvc"] = placeholder("cvc")
    return method


def _payment(instruction: Instruction) -> dict[str, Any]:
    method = _method(instruction)
    if instruction.network_transaction_id:
        method["networkPaymentReference"] = instruction.network_transaction_id
    body: dict[str, Any] = {
        "paymentMethod": method,
        "returnUrl": instruction.return_url or NO_RETURN_URL,
        "shopperReference": instruction.customer or instruction.payment_id,
        "shopperInteraction": "ContAuth",
        "recurringProcessingModel": _MODELS[instruction.initiator],
        # Always a hold: an automatic capture depends on the account, and sends no webhook.
        "additionalData": {"manualCapture": "true"},
        "metadata": {"payment_id": instruction.payment_id},
    }
    if instruction.save_for and instruction.initiator == "shopper":
        body["shopperInteraction"] = "Ecommerce"
        body["recurringProcessingModel"] = _MODELS[instruction.save_for]
        if not instruction.vaulted:
            body["storePaymentMethod"] = True
    elif instruction.cvc_until:
        # The shopper has just given the card, so it is no stored credential.
        body["shopperInteraction"] = "Ecommerce"
        del body["recurringProcessingModel"]
    if instruction.cvc_until and instruction.vaulted == "network_token":
        body["mpiData"] = {
            "directoryResponse": "Y",
            "authenticationResponse": "Y",
            "tokenAuthenticationVerificationValue": placeholder("cryptogram"),
            "eci": placeholder("eci"),
        }
    if instruction.challenge:
        body["authenticationData"] = {"attemptAuthentication": "always"}
        body["threeDS2RequestData"] = {"threeDSRequestorChallengeInd": "04"}
    if instruction.descriptor:
        body["shopperStatement"] = instruction.descriptor
    if instruction.mcc:
        body["mcc"] = instruction.mcc
    return body
