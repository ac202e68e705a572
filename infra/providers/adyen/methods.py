"""Adyen's names and fields for the payment methods other than a plain card."""

from collections.abc import Mapping
from typing import Any

from domain.core.policy import MethodTerms
from domain.payments.methods import MethodType
from orchestration.providers import Call

TYPES: Mapping[MethodType, str] = {
    "card": "scheme",
    "ideal": "ideal",
    # The type `bcmc` is the card, whose number the shopper would have to enter.
    "bancontact": "bcmc_mobile",
    "sepa_debit": "sepadirectdebit",
    "apple_pay": "applepay",
    "google_pay": "googlepay",
}
METHODS: Mapping[str, MethodTerms] = dict.fromkeys(TYPES, MethodTerms())

_TOKEN_FIELDS = {"apple_pay": "applePayToken", "google_pay": "googlePayToken"}


def method_of(reported: str | None) -> MethodType | None:
    """Adyen may add to a type, as in `bcmc_mobile_QR`, `idealing` and `visa_applepay`."""
    name = (reported or "").replace("paywithgoogle", "googlepay")
    return next((ours for ours, theirs in TYPES.items() if ours != "card" and theirs in name), None)


def wallet(call: Call, method: MethodType) -> dict[str, Any]:
    return {"type": TYPES[method], _TOKEN_FIELDS[method]: (call.card or {}).get("token")}


def bank_method(call: Call, method: MethodType) -> dict[str, Any]:
    token, fields = call.instruction.token, {"type": TYPES[method]}
    if token != method:
        return fields | {"storedPaymentMethodId": token}
    if account := call.checkout and call.checkout.bank_account:
        return fields | {"iban": account.iban, "ownerName": account.account_holder}
    return fields
