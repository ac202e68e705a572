"""Cards from Adyen's browser components, and the test platform's ways of choosing a result."""

import re
from dataclasses import replace

from devtools.sandbox.adyen import requests
from devtools.sandbox.adyen.errors import invalid
from devtools.sandbox.cards import Card, Decline, Token, card_for_number, with_cvc_result

_TEST_PREFIX = "test_"
# The components' two formats: their own, and a compact JSON Web Encryption.
_CIPHERTEXT = re.compile(r"adyen[a-z]+_[0-9_]+\$.+|eyJ[\w-]+(\.[\w-]*){4}")
_REFUSALS = {"DECLINED": "2", "BLOCK_CARD": "5", "CARD_EXPIRED": "6", "NOT_ENOUGH_BALANCE": "12"}


def new_card(method: requests.CardDetails) -> Card:
    """The card that a request gives by its number, plain or encrypted."""
    number = method.number or _decrypted(method.encrypted_card_number, "4111111111111111")
    month = method.expiry_month or _decrypted(method.encrypted_expiry_month, "03")
    year = method.expiry_year or _decrypted(method.encrypted_expiry_year, "2030")
    if not (number and month and year):
        raise invalid("14_006", "Required field 'number' or its expiry is not provided")
    card = card_for_number(number, method.cvc or _decrypted(method.encrypted_security_code, "737"))
    if card is None:
        raise invalid("101", "Invalid card number")
    # As at Adyen, the holder's name can also set the network's response: `DECLINED : 06 : ERROR`.
    refusal, _, raw = (method.holder_name or "").partition(":")
    if refusal.lower() == "chargeback":
        return replace(card, is_disputed=True)
    if code := _REFUSALS.get(refusal.strip()):
        return replace(card, decline=Decline("generic_decline", code, raw.strip() or None))
    return card


def with_security_code(token: Token, method: requests.CardDetails) -> Token:
    """A stored card, whose security code the shopper may have entered again."""
    code = method.cvc or _decrypted(method.encrypted_security_code, "737")
    return replace(token, card=with_cvc_result(token.card, code))


def _decrypted(field: str | None, usual: str) -> str | None:
    """The sandbox has no private key, so it treats real ciphertext as the default test card."""
    if field is None or field.startswith(_TEST_PREFIX):
        return field and field.removeprefix(_TEST_PREFIX)
    if not _CIPHERTEXT.fullmatch(field):
        raise invalid("174", "Unable to decrypt data")
    return usual
