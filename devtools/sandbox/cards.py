"""The test cards, and the tokens that a provider has saved for its customers."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from devtools.sandbox.world import World


class Authentication(Enum):
    """When the issuer insists on a 3-D Secure challenge."""

    NEVER = auto()
    UNTIL_SAVED = auto()
    ALWAYS = auto()


@dataclass(frozen=True, slots=True)
class Decline:
    stripe_code: str
    adyen_code: str
    network_response: str | None = None


@dataclass(frozen=True, slots=True)
class Card:
    brand: str
    country: str
    last4: str
    authentication: Authentication = Authentication.NEVER
    decline: Decline | None = None
    is_disputed: bool = False


@dataclass(frozen=True, slots=True)
class Token:
    """A provider's token for a card. It has a customer only if the card was saved."""

    id: str
    card: Card
    customer: str | None = None
    method: str = "card"
    """Or `ideal`, `bancontact` or `sepa_debit`. `card` then describes the bank account."""
    wallet: str | None = None

    @property
    def needs_challenge(self) -> bool:
        if self.card.authentication is Authentication.UNTIL_SAVED:
            return self.customer is None
        return self.card.authentication is Authentication.ALWAYS


_TEST_CARDS = {
    "pm_card_visa": Card("visa", "US", "4242"),
    "pm_card_mastercard": Card("mastercard", "US", "4444"),
    "pm_card_unionpay": Card("unionpay", "CN", "0005"),
    "pm_card_br": Card("visa", "BR", "0002"),
    "pm_card_de": Card("visa", "DE", "0016"),
    "pm_card_fr": Card("visa", "FR", "0003"),
    "pm_card_gb": Card("visa", "GB", "0000"),
    "pm_card_jp": Card("visa", "JP", "0003"),
    "pm_card_threeDSecure2Required": Card("visa", "IE", "3220", Authentication.ALWAYS),
    "pm_card_authenticationRequiredOnSetup": Card("visa", "FR", "3155", Authentication.UNTIL_SAVED),
    "pm_card_createDispute": Card("visa", "US", "0259", is_disputed=True),
    "pm_card_chargeDeclined": Card("visa", "US", "0002", decline=Decline("generic_decline", "2")),
    "pm_card_chargeDeclinedInsufficientFunds": Card(
        "visa", "US", "9995", decline=Decline("insufficient_funds", "12")
    ),
    "pm_card_chargeDeclinedStolenCard": Card(
        "visa", "US", "9979", decline=Decline("stolen_card", "5")
    ),
}


def built_in_tokens() -> dict[str, Token]:
    return {name: Token(name, card) for name, card in _TEST_CARDS.items()}


_TEST_NUMBERS = {
    "4242424242424242": "pm_card_visa",
    "4111111111111111": "pm_card_visa",
    "4917610000000000": "pm_card_threeDSecure2Required",
    "4000000760000002": "pm_card_br",
    "4000002760000016": "pm_card_de",
    "4000002500000003": "pm_card_fr",
    "4000008260000000": "pm_card_gb",
    "4000003920000003": "pm_card_jp",
    "4000000000003220": "pm_card_threeDSecure2Required",
    "4000002500003155": "pm_card_authenticationRequiredOnSetup",
    "4000000000000002": "pm_card_chargeDeclined",
    "4000000000009995": "pm_card_chargeDeclinedInsufficientFunds",
    "4000000000009979": "pm_card_chargeDeclinedStolenCard",
}
_WRONG_CVC = "999"


def card_for_number(number: str, cvc: str | None) -> Card | None:
    """Returns the card for a number that passes the Luhn check. The number is not kept."""
    if not (number.isascii() and number.isdigit() and 12 <= len(number) <= 19):
        return None
    weighed = (int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(number)))
    if sum(each - 9 * (each > 9) for each in weighed) % 10:
        return None
    brand = {"2": "mastercard", "3": "amex", "5": "mastercard"}.get(number[0], "visa")
    card = _TEST_CARDS.get(_TEST_NUMBERS.get(number, "")) or Card(brand, "US", number[-4:])
    return with_cvc_result(card, cvc)


def with_cvc_result(card: Card, cvc: str | None) -> Card:
    return replace(card, decline=Decline("incorrect_cvc", "24")) if cvc == _WRONG_CVC else card


def new_network_transaction_id(world: World, card: Card) -> str:
    """Shaped like Visa's transaction id or Mastercard's trace id."""
    if card.brand == "mastercard":
        return f"MCC{world.random.randrange(10**10):010}"
    return str(world.random.randrange(10**14, 10**15))
