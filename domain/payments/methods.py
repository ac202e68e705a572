"""The payment methods, as data. Validation, routing and time-outs all follow from this table.

What differs from one provider to another is in `MethodTerms`, which each adapter declares.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from domain.core.values import DAY, Duration

MethodType = Literal["card", "ideal", "bancontact", "sepa_debit", "apple_pay", "google_pay"]

Flow = Literal[
    # A card network authorizes a token, perhaps after 3-D Secure.
    "card",
    # The shopper goes to their bank, and sends the money from there.
    "redirect",
    # We collect the money from the shopper's bank account, under a mandate.
    "debit",
]


def _codes(spaced: str) -> frozenset[str]:
    return frozenset(spaced.split())


EEA = _codes(
    "AT BE BG CY CZ DE DK EE ES FI FR GR HR HU IE IS IT LI LT LU LV MT NL NO PL PT RO SE SI SK"
)
_SEPA = EEA | _codes("AD CH GB GI MC SM VA")
_EURO = _codes("EUR")


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    flow: Flow = "card"
    currencies: frozenset[str] | None = None
    countries: frozenset[str] | None = None
    """Where the shopper's bank may be. In these two, None allows every value."""
    can_hold: bool = True
    """If false, an approval has already taken the money."""
    can_save: bool = True
    """Whether it can be charged again later, without the shopper."""
    can_refund: bool = True
    disputes: Literal["none", "contestable", "final"] = "contestable"
    """A `final` one cannot be contested and may come for weeks, so the money is released late."""
    authenticates: bool = False
    """The bank or the device always verifies the shopper, so 3-D Secure adds nothing."""
    result_within: Duration = 0
    """How long the shopper's bank may take over a payment, before that is a case."""
    refund_result_within: Duration = 0


def _bank_redirect(name: str, country: str) -> Method:
    return Method(
        name=name,
        flow="redirect",
        currencies=_EURO,
        countries=_codes(country),
        can_hold=False,
        can_save=False,
        disputes="none",
        authenticates=True,
        result_within=DAY,
        refund_result_within=10 * DAY,
    )


METHODS: Mapping[MethodType, Method] = {
    "card": Method(name="Card"),
    "ideal": _bank_redirect("iDEAL", "NL"),
    "bancontact": _bank_redirect("Bancontact", "BE"),
    "sepa_debit": Method(
        name="SEPA Direct Debit",
        flow="debit",
        currencies=_EURO,
        countries=_SEPA,
        can_hold=False,
        disputes="final",
        # Fourteen business days, with room for public holidays.
        result_within=22 * DAY,
        refund_result_within=10 * DAY,
    ),
    "apple_pay": Method(name="Apple Pay", authenticates=True),
    # Its token may stand for a card on file at Google, which no device has verified.
    "google_pay": Method(name="Google Pay"),
}


def method_named(kind: MethodType | None) -> Method:
    """A card payment stores no type."""
    return METHODS[kind or "card"]
