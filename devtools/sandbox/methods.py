"""What both protocols share of the methods other than cards: test accounts, and wallets' tokens."""

from base64 import b64encode
from dataclasses import replace
from typing import Literal, NamedTuple

import orjson
from stdnum import iban as ibans

from devtools.sandbox.cards import Authentication, Card, Token
from devtools.sandbox.parameters import names
from devtools.sandbox.world import World

Wallet = Literal["apple_pay", "google_pay"]

OUTSIDE_THE_EEA = names("AD CH GB GI MC SM VA")
RETURN_FEE = 750
_EEA = names("""AT BE BG CY CZ DE DK EE ES FI FR GR HR HU IE IS IT LI LT LU LV MT NL NO PL PT RO SE
    SI SK""")


class DebitResult(NamedTuple):
    """What the shopper's bank does with a debit, and after how long."""

    outcome: Literal["collected", "failed", "returned"] = "collected"
    seconds: float = 1


# Stripe's test accounts in Austria, by their last four digits.
_RESULTS = {
    "3202": DebitResult("failed"),
    "3203": DebitResult("returned"),
    "3204": DebitResult("collected", 180),
    "3205": DebitResult("failed", 180),
}


def bank_account(token_id: str, iban: str, brand: str) -> Token | None:
    """Returns None unless the IBAN is valid and in the SEPA scheme. The IBAN is not kept."""
    is_valid = iban.isascii() and ibans.is_valid(iban, check_country=False)
    number = ibans.compact(iban)
    if not is_valid or number[:2] not in _EEA | OUTSIDE_THE_EEA:
        return None
    return Token(token_id, Card(brand, number[:2], number[-4:]), method="sepa_debit")


def result_of(account: Token) -> DebitResult:
    known = _RESULTS if account.card.country == "AT" else {}
    return known.get(account.card.last4, DebitResult())


class WalletTokens:
    """The tokens that a wallet has made for one provider. Each pays once."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._unused: dict[str, Token] = {}
        self.used: set[str] = set()

    def issue(self, wallet: Wallet, card: Card, protocol: str) -> str:
        name = self._world.new_id("tok")
        if protocol == "adyen" and wallet == "apple_pay":
            name = b64encode(orjson.dumps({"version": "EC_v1", "data": name})).decode()
        elif protocol == "adyen":
            name = orjson.dumps({"protocolVersion": "ECv2", "signedMessage": name}).decode()
        if wallet == "apple_pay":
            # The device has verified the shopper, so no issuer asks for 3-D Secure.
            card = replace(card, authentication=Authentication.NEVER)
        self._unused[name] = Token(self._world.new_id("pm"), card, wallet=wallet)
        return name

    def redeem(self, name: str) -> Token | None:
        if token := self._unused.pop(name, None):
            self.used.add(name)
        return token
