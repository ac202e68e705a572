"""Translates Adyen's HTTP responses into outcomes."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import orjson

from domain.payments.methods import method_named
from domain.payments.providers import (
    AWAITING_BANK,
    Instruction,
    Outcome,
    ProviderResponse,
    SetupFault,
)
from infra.providers.adyen.declines import KINDS, code_for
from infra.providers.adyen.methods import method_of
from infra.providers.adyen.objects import (
    Amount,
    PaymentResult,
    Receipt,
    ServiceError,
    wire_amount,
)
from infra.providers.instructions import auth_failure, mismatch, rejected, unknown
from infra.providers.networks import apply_network_rules
from infra.providers.transport import Reply
from infra.providers.wire import code, is_web_url, token
from orchestration.providers import Call

MAX_ACTION_BYTES = 64 * 1024

_KEY_STORE_DOWN = "703"
_KEY_IN_USE = "704"
_NO_ACQUIRER = ("905", "907")
_CHALLENGES = ("RedirectShopper", "IdentifyShopper", "ChallengeShopper", "PresentToShopper")
# Approval rates are tracked by brand across providers, so all must use the same brand names.
_BRANDS = {"mc": "mastercard", "cup": "unionpay", "cartebancaire": "cartes_bancaires"}
_leading_code = re.compile(r"\s*([0-9A-Z]{2}|[0-9])\s*(?::|$)").match


def of_reply(call: Call, reply: Reply) -> ProviderResponse:
    """Raises ValidationError for a reply that is not in Adyen's shape."""
    if reply.status not in (200, 201):
        return _error(call.instruction, reply)
    if call.instruction.action == "authorize":
        return _payment(call, PaymentResult.model_validate_json(reply.body))
    receipt = Receipt.model_validate_json(reply.body)
    if call.instruction.action != "void" and _differs(receipt.amount, call.instruction):
        return mismatch(receipt.psp_reference)
    return ProviderResponse(outcome="pending", provider_ref=receipt.psp_reference)


def approval(psp_reference: str, brand: str | None, extra: Mapping[str, Any]) -> ProviderResponse:
    return ProviderResponse(
        outcome="approved",
        method=method_of(brand),
        mandate=token(extra.get("sepadirectdebit.mandateId")),
        provider_ref=psp_reference,
        card_brand=_brand(brand, extra),
        card_country=_country(extra),
        network_transaction_id=token(extra.get("networkTxReference")),
        saved_token=token(extra.get("tokenization.storedPaymentMethodId"))
        or token(extra.get("recurring.recurringDetailReference")),
        authentication=_authentication(extra),
    )


def refusal(
    psp_reference: str | None, reason_code: str, brand: str | None, extra: Mapping[str, Any]
) -> ProviderResponse:
    network_code = _network_code(extra.get("refusalCodeRaw") or extra.get("refusalReasonRaw"))
    advice_code = _network_code(extra.get("merchantAdviceCode"))
    return ProviderResponse(
        outcome="declined",
        code=reason_code,
        decline=apply_network_rules(KINDS.get(reason_code, "hard"), network_code, advice_code),
        network_code=network_code,
        advice_code=advice_code,
        provider_ref=psp_reference,
        card_brand=_brand(brand, extra),
        card_country=_country(extra),
    )


def _error(instruction: Instruction, reply: Reply) -> ProviderResponse:
    error = ServiceError.model_validate_json(reply.body)
    error_code = error.error_code
    if error_code.partition("_")[0] in _NO_ACQUIRER:
        # Adyen sends this as a 500, but no issuer was contacted. A capture, void or refund cannot
        # go to another provider, so it is retried later.
        outcome: Outcome = "rejected" if instruction.action == "authorize" else "not_processed"
        return ProviderResponse(outcome=outcome, code=error_code, setup_fault="payment_method")
    if error_code == _KEY_IN_USE:
        return unknown(error_code)
    if (reply.status, error_code) == (503, _KEY_STORE_DOWN):
        return ProviderResponse(outcome="not_processed", code=error_code, outage=True)
    if reply.status in (401, 403):
        return auth_failure(reply.status, error_code)
    if reply.status in (400, 404, 422):
        if reply.headers.get("transient-error") == "true":
            return ProviderResponse(outcome="not_processed", code=error_code)
        return rejected(error_code)
    # Adyen does not promise that a 429 was not processed. Like a 5xx, it therefore pins the payment
    # to Adyen, and must count towards opening the circuit breaker.
    outage = reply.status >= 500 or reply.status == 429
    # Adyen does not promise that its other configuration errors were not processed.
    fault: SetupFault | None = "account" if error.error_type == "configuration" else None
    return ProviderResponse(outcome="unknown", code=error_code, outage=outage, setup_fault=fault)


def _payment(call: Call, result: PaymentResult) -> ProviderResponse:
    instruction, psp = call.instruction, result.psp_reference
    if result.merchant_reference not in (None, instruction.reference):
        return unknown("reference_mismatch")
    # The details come from the shopper, who could submit those of a cheaper payment. Unless the
    # response identifies this payment, wait for the webhook.
    is_named = result.merchant_reference is not None or (psp and psp == call.provider_ref)
    if call.details is not None and not is_named and result.result_code not in _CHALLENGES:
        return ProviderResponse(outcome="pending")

    brand = result.payment_method.brand if result.payment_method else None
    extra = result.additional_data or {}
    is_redirect = method_named(instruction.method).flow == "redirect"
    match result.result_code:
        case "RedirectShopper" | "Pending" if is_redirect and (link := _next_action(result.action)):
            # An offer's reference is not the payment's, and an offer cannot be cancelled.
            return ProviderResponse(outcome="requires_action", next_action=link)
        case "Pending" | "Received" if is_redirect:
            return ProviderResponse(outcome="pending", code=AWAITING_BANK)
        case "Authorised" if _differs(result.amount, instruction):
            return mismatch(psp)
        case "Authorised" if psp:
            return approval(psp, brand, extra)
        case "PartiallyAuthorised":
            return mismatch(psp)
        case "Refused" | "Error" | "Cancelled":
            reason = result.refusal_reason_code or code_for(result.refusal_reason)
            return refusal(psp, reason or result.result_code.lower(), brand, extra)
        case "Pending" | "Received":
            return ProviderResponse(outcome="pending", provider_ref=psp)
        case challenge if challenge in _CHALLENGES and not instruction.return_url:
            # Without a return URL the shopper never sees the challenge, so it cannot succeed.
            return ProviderResponse(
                outcome="declined",
                code="authentication_required",
                decline="authenticate",
                provider_ref=psp,
            )
        case challenge if challenge in _CHALLENGES and (action := _next_action(result.action)):
            ours = psp if call.details is None or is_named else None
            return ProviderResponse(
                outcome="requires_action", provider_ref=ours, next_action=action
            )
        case _:
            return unknown("unexpected_result")


def _next_action(action: Mapping[str, Any] | None) -> str | None:
    if not action:
        return None
    shown: dict[str, Any] = {"type": "adyen_sdk", "action": action}
    # Bancontact's action is a QR code for its app, with a link for the device that has the app.
    if action.get("type") == "redirect" or (action.get("type") == "qrCode" and action.get("url")):
        method = action.get("method", "GET")
        if not is_web_url(action.get("url")) or method not in ("GET", "POST"):
            return None
        shown = {"type": "redirect", "url": action["url"], "method": method}
        if action.get("data"):
            shown["data"] = action["data"]
        if action.get("qrCodeData"):
            shown["qr_code"] = action["qrCodeData"]
    try:
        text = orjson.dumps(shown)
    except orjson.JSONEncodeError:
        return None
    return text.decode() if len(text) <= MAX_ACTION_BYTES else None


def _differs(amount: Amount | None, instruction: Instruction) -> bool:
    asked = wire_amount(instruction), instruction.currency
    return amount is not None and (amount.value, amount.currency) != asked


def _brand(brand: str | None, extra: Mapping[str, Any]) -> str | None:
    name = brand or code(extra.get("paymentMethod"))
    return _BRANDS.get(name, name) if name else None


def _country(extra: Mapping[str, Any]) -> str | None:
    country = code(extra.get("cardIssuingCountry") or extra.get("issuerCountry"))
    return country if country and len(country) == 2 else None


def _authentication(extra: Mapping[str, Any]) -> Literal["passed", "not_passed", "unreported"]:
    """Adyen gives the result only if the account's additional data includes it."""
    result = str(extra.get("threeDAuthenticated")).lower()
    return "passed" if result == "true" else "not_passed" if result == "false" else "unreported"


def _network_code(text: object) -> str | None:
    """Extracts the code from text such as `05: Do not honor`, restoring a missing leading zero."""
    found = _leading_code(text) if isinstance(text, str) else None
    return found[1].zfill(2) if found else None
