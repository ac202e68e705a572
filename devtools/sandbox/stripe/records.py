"""The Stripe objects that an account stores in addition to the books."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from devtools.sandbox.cards import Token
from devtools.sandbox.money import wire_exponents
from devtools.sandbox.wire import Json
from devtools.sandbox.world import DAY_SECONDS

API_VERSION = "2026-12-16.endive"
HOLD_SECONDS = 7 * DAY_SECONDS
EXPONENTS = wire_exponents(
    {
        0: "BIF CLP DJF GNF JPY KMF KRW MGA PYG RWF VND VUV XAF XOF XPF",
        2: "ISK UGX",
        3: "BHD JOD KWD OMR TND",
    }
)


@dataclass(slots=True)
class Intent:
    id: str
    created: float
    amount: int
    currency: str
    client_secret: str
    customer: str | None
    description: str | None
    metadata: Mapping[str, str]
    on_behalf_of: str | None
    statement_descriptor_suffix: str | None
    automatic_payment_methods: Json | None
    allowed_payment_method_types: list[str] | None = None
    capture_method: str = "automatic_async"
    request_three_d_secure: str = "automatic"
    request_multicapture: str = "never"
    setup_future_usage: str | None = None
    token: Token | None = None
    status: str = "requires_payment_method"
    amount_received: int = 0
    charge_id: str | None = None
    last_payment_error: Json | None = None
    next_action: Json | None = None
    canceled_at: int | None = None
    cancellation_reason: str | None = None


@dataclass(slots=True)
class SetupIntent:
    id: str
    created: float
    client_secret: str
    customer: str | None
    metadata: Mapping[str, str]
    on_behalf_of: str | None
    usage: str
    token: Token | None
    status: str = "requires_payment_method"
    last_setup_error: Json | None = None
    next_action: Json | None = None
    cancellation_reason: str | None = None


@dataclass(slots=True)
class Payout:
    """Negative when the batch left the merchant owing: Stripe then debits the bank account."""

    id: str
    created: float
    currency: str
    amount: int
    transaction_id: str


@dataclass(slots=True)
class PayoutTransaction:
    id: str
    created: float
    payout: Payout


@dataclass(slots=True)
class Event:
    """`subject` is a copy as of the event, rendered only if someone asks for it."""

    id: str
    created: float
    type: str
    idempotency_key: str | None
    subject: Any
    render: Callable[[Any], Json]
