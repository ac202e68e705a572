"""The manual's test cards, in the form that Adyen's test platform takes.

Adyen has no ready-made tokens, but on a test account it takes a card's plain values, after the
prefix `test_`, in place of encrypted ones. So a name such as `pm_card_visa` is sent as a new card,
which needs no customer. A live account knows none of these names.
"""

from orchestration.checkout_details import Address, Browser, CheckoutDetails

_VISA = "4111111111111111"


def _card(number: str, holder: str = "Test Shopper") -> dict[str, str]:
    return {
        "encryptedCardNumber": f"test_{number}",
        "encryptedExpiryMonth": "test_03",
        "encryptedExpiryYear": "test_2030",
        "encryptedSecurityCode": "test_737",
        "holderName": holder,
    }


TEST_CARDS = {
    "pm_card_visa": _card(_VISA),
    "pm_card_mastercard": _card("5555555555554444"),
    "pm_card_threeDSecure2Required": _card("4917610000000000"),
    # The holder's name chooses the refusal, or a chargeback.
    "pm_card_chargeDeclined": _card(_VISA, "DECLINED"),
    "pm_card_chargeDeclinedInsufficientFunds": _card(_VISA, "NOT_ENOUGH_BALANCE"),
    "pm_card_chargeDeclinedStolenCard": _card(_VISA, "BLOCK_CARD"),
    "pm_card_createDispute": _card(_VISA, "Chargeback:10.4"),
    # Adyen documents no such cards, so their countries and behaviour apply only in the sandbox.
    "pm_card_authenticationRequiredOnSetup": _card("4000002500003155"),
    "pm_card_br": _card("4000000760000002"),
    "pm_card_de": _card("4000002760000016"),
    "pm_card_fr": _card("4000002500000003"),
    "pm_card_gb": _card("4000008260000000"),
    "pm_card_jp": _card("4000003920000003"),
}

# The shopper details sent with a named test card when the request has no browser details.
TEST_SHOPPER = CheckoutDetails(
    browser=Browser(
        accept_header="*/*",
        color_depth=24,
        java_enabled=False,
        language="en-US",
        screen_height=1080,
        screen_width=1920,
        time_zone_offset=0,
        user_agent="Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    ),
    origin="https://shop.example",
    billing_address=Address(
        street="Teststraat", house_number="1", city="Amsterdam", postal_code="1011 DJ", country="NL"
    ),
    email="shopper@example.com",
)
