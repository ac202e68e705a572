"""Checkout data that providers need but the log must not hold: cards and personal data.

It is stored outside the log before the payment is created, and never changes, so that every send of
an attempt is the same request. The log holds only its random id.
"""

from collections.abc import Awaitable, Callable

from pydantic import Field

from domain.core.values import Instant, Value


class Browser(Value):
    """What 3-D Secure tells the issuer of the shopper's browser."""

    accept_header: str
    color_depth: int
    java_enabled: bool
    language: str
    screen_height: int
    screen_width: int
    time_zone_offset: int
    user_agent: str


class Address(Value):
    street: str
    house_number: str | None = None
    city: str
    postal_code: str
    state: str | None = None
    country: str


class BankAccount(Value):
    """An account to debit, with how its holder accepted the mandate."""

    iban: str
    account_holder: str
    accepted_at: Instant | None = None
    ip_address: str | None = None
    user_agent: str | None = None


class CheckoutDetails(Value):
    """No field has a `repr`, so that no log line or traceback can show one."""

    cards: dict[str, dict[str, str]] = Field(default={}, repr=False)
    """By provider: the fields that its own card form produced, under its own names."""
    browser: Browser | None = Field(default=None, repr=False)
    origin: str | None = Field(default=None, repr=False)
    billing_address: Address | None = Field(default=None, repr=False)
    email: str | None = Field(default=None, repr=False)
    ip_address: str | None = Field(default=None, repr=False)
    name: str | None = Field(default=None, repr=False)
    bank_account: BankAccount | None = Field(default=None, repr=False)


LoadDetails = Callable[[str, str], Awaitable[CheckoutDetails | None]]
"""Takes a payment id and a details id. Returns None once the details are erased."""
