"""The body of `POST /payments`: the card, how the shopper is involved, and 3-D Secure."""

import re
import unicodedata
from hashlib import sha256
from typing import Any

from pydantic.alias_generators import to_camel
from yarl import URL

from domain.payments.methods import MethodType, method_named
from domain.payments.providers import Initiator, Instruction
from infra.providers.adyen import methods
from infra.providers.adyen.named_cards import TEST_CARDS, TEST_SHOPPER
from infra.providers.vaulted import placeholder
from orchestration.checkout_details import Address, CheckoutDetails
from orchestration.providers import Call

# Adyen requires a return URL. The `.invalid` domain is reserved, so this one never resolves.
NO_RETURN_URL = "https://counterfoil.invalid/return"

_MODELS: dict[Initiator, str] = {
    "shopper": "CardOnFile",
    "recurring": "Subscription",
    "unscheduled": "UnscheduledCardOnFile",
}
_SHORTEST_CUSTOMER = 3
_LONGEST_ORIGIN = 80


def cannot_charge(token: str | None, customer: str | None, *, live: bool) -> str | None:
    if customer is not None:
        return "customer_too_short" if len(customer) < _SHORTEST_CUSTOMER else None
    is_new_card = token is None or (not live and token in TEST_CARDS)
    return None if is_new_card else "customer_required"


def validation_error(call: Call, *, live: bool) -> str | None:
    """Returns an error code if Adyen could not perform this authorization as requested."""
    instruction = call.instruction
    if instruction.revision is None or call.details is not None:
        return None
    is_new = instruction.encrypted or instruction.vaulted or instruction.token == instruction.method
    token = None if is_new else instruction.token
    if problem := cannot_charge(token, instruction.customer, live=live):
        return problem
    if instruction.challenge and _shopper(call, live=live).browser is None:
        # Adyen would skip 3-D Secure, and the hold that it placed would have to be voided.
        return "browser_info_required"
    return None


def is_stored(instruction: Instruction, *, live: bool) -> bool:
    """Whether the instruction's token names a card that Adyen keeps."""
    is_new = instruction.encrypted or _is_test_card(instruction, live=live)
    return not (is_new or instruction.vaulted or instruction.token == instruction.method)


def payment(call: Call, *, live: bool) -> dict[str, Any]:
    instruction = call.instruction
    if instruction.revision is None:
        return _legacy_body(instruction)
    if instruction.method and method_named(instruction.method).flow != "card":
        return _bank_payment(call, instruction.method, live=live)
    method, card = _method(instruction), dict(call.card or {})
    if _is_test_card(instruction, live=live):
        method = {"type": "scheme", **TEST_CARDS[instruction.token or ""]}
    elif instruction.encrypted and instruction.method:
        method, card = methods.wallet(call, instruction.method), {}
    elif instruction.encrypted:
        method = {"type": "scheme"}
    return {
        **_start(instruction, method | card),
        **_interaction(instruction, stored=is_stored(instruction, live=live)),
        **_hold(instruction),
        **_options(instruction, _statement(instruction.descriptor or "")),
        **_for_authentication(_shopper(call, live=live), instruction.return_url),
    }


def _bank_payment(call: Call, method: MethodType, *, live: bool) -> dict[str, Any]:
    instruction = call.instruction
    return {
        **_start(instruction, methods.bank_method(call, method)),
        **_interaction(instruction, stored=is_stored(instruction, live=live)),
        # Without this, an account that captures by hand would leave a direct debit uncollected.
        "captureDelayHours": 0,
        "metadata": _hold(instruction)["metadata"],
        **_options(instruction, _statement(instruction.descriptor or "")),
        **_for_authentication(call.checkout or CheckoutDetails(), instruction.return_url),
    }


def _legacy_body(instruction: Instruction) -> dict[str, Any]:
    """The body that 0.1.0 and 0.2.0 sent, so that their attempts are resent byte for byte."""
    body = {
        **_start(instruction, _method(instruction)),
        "shopperReference": instruction.customer or instruction.payment_id,
        "shopperInteraction": "ContAuth",
        "recurringProcessingModel": _MODELS[instruction.initiator],
        **_hold(instruction),
    }
    if instruction.save_for and instruction.initiator == "shopper":
        body["shopperInteraction"] = "Ecommerce"
        body["recurringProcessingModel"] = _MODELS[instruction.save_for]
        if not instruction.vaulted:
            body["storePaymentMethod"] = True
    elif instruction.cvc_until:
        body["shopperInteraction"] = "Ecommerce"
        del body["recurringProcessingModel"]
    return body | _options(instruction, instruction.descriptor)


def _is_test_card(instruction: Instruction, *, live: bool) -> bool:
    return not live and not instruction.vaulted and instruction.token in TEST_CARDS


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


def _start(instruction: Instruction, method: dict[str, Any]) -> dict[str, Any]:
    if instruction.network_transaction_id:
        method = method | {"networkPaymentReference": instruction.network_transaction_id}
    return {"paymentMethod": method, "returnUrl": instruction.return_url or NO_RETURN_URL}


def _interaction(instruction: Instruction, *, stored: bool) -> dict[str, Any]:
    """`Ecommerce` is for a card that the shopper gives now, and `ContAuth` for one on file."""
    # A card in the vault is on file once its security code is gone, unless it is being saved.
    in_vault = instruction.vaulted and not (instruction.cvc_until or instruction.save_for)
    fields: dict[str, Any] = {"shopperInteraction": "Ecommerce"}
    if stored or in_vault or instruction.initiator != "shopper":
        model = _MODELS[instruction.initiator]
        fields = {"shopperInteraction": "ContAuth", "recurringProcessingModel": model}
    elif instruction.save_for:
        fields["recurringProcessingModel"] = _MODELS[instruction.save_for]
        if not instruction.vaulted:
            fields["storePaymentMethod"] = True
    if instruction.customer:
        fields["shopperReference"] = instruction.customer
    elif "recurringProcessingModel" in fields:
        # Adyen needs one shopper reference for a series of payments. With no customer, use the
        # card.
        digest = sha256((instruction.token or "").encode()).hexdigest()
        fields["shopperReference"] = f"card_{digest[:24]}"
    return fields


def _hold(instruction: Instruction) -> dict[str, Any]:
    """Always manual capture: an automatic one depends on account settings and sends no webhook."""
    mark = {"split": str(instruction.split)} if instruction.split else {}
    return {
        "additionalData": {"manualCapture": "true"},
        "metadata": {"payment_id": instruction.payment_id, **mark},
    }


def _options(instruction: Instruction, statement: str | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if instruction.cvc_until and instruction.vaulted == "network_token":
        options["mpiData"] = {
            "directoryResponse": "Y",
            "authenticationResponse": "Y",
            "tokenAuthenticationVerificationValue": placeholder("cryptogram"),
            "eci": placeholder("eci"),
        }
    if instruction.challenge:
        options["authenticationData"] = {"attemptAuthentication": "always"}
        options["threeDS2RequestData"] = {"threeDSRequestorChallengeInd": "04"}
    if statement:
        options["shopperStatement"] = statement
    if instruction.mcc:
        options["mcc"] = instruction.mcc
    return options


def _statement(descriptor: str) -> str:
    """The descriptor in the characters that Adyen allows."""
    plain = unicodedata.normalize("NFKD", descriptor).encode("ascii", "ignore").decode()
    return " ".join(re.sub(r"[^A-Za-z0-9.,'_?+*/-]", " ", plain.replace("&", "+")).split())


def _shopper(call: Call, *, live: bool) -> CheckoutDetails:
    given = call.checkout or CheckoutDetails()
    instruction = call.instruction
    if not (instruction.return_url and _is_test_card(instruction, live=live)):
        return given
    if not given.browser:
        return TEST_SHOPPER
    # A request that describes its browser must not fare worse than one that does not.
    address = given.billing_address or TEST_SHOPPER.billing_address
    email = given.email or (None if given.ip_address else TEST_SHOPPER.email)
    origin = given.origin or _origin_of(instruction.return_url) or TEST_SHOPPER.origin
    return given.model_copy(update={"billing_address": address, "email": email, "origin": origin})


def _for_authentication(shopper: CheckoutDetails, return_url: str | None) -> dict[str, Any]:
    """The 3-D Secure fields. They are always sent, as the issuer decides when to authenticate."""
    fields: dict[str, Any] = {
        "billingAddress": shopper.billing_address and _address(shopper.billing_address),
        "shopperEmail": shopper.email,
        "shopperIP": shopper.ip_address,
    }
    if shopper.browser:
        fields["browserInfo"] = {to_camel(name): value for name, value in shopper.browser}
        if origin := shopper.origin or _origin_of(return_url):
            fields |= {"channel": "Web", "origin": origin}
    return {name: value for name, value in fields.items() if value}


def _origin_of(return_url: str | None) -> str | None:
    try:
        url = URL(return_url or "")
        origin = str(url.origin())
    except ValueError:
        return None
    return origin if url.scheme in ("http", "https") and len(origin) <= _LONGEST_ORIGIN else None


def _address(address: Address) -> dict[str, str]:
    fields = {
        "street": address.street,
        "houseNumberOrName": address.house_number or "N/A",
        "city": address.city,
        # Adyen takes a ZIP code without its four extra digits.
        "postalCode": address.postal_code[: 5 if address.country == "US" else None],
        "country": address.country,
    }
    return fields | ({"stateOrProvince": address.state} if address.state else {})
