"""What a merchant asks for. It is stored whole, and a repeated key is compared with it."""

from typing import Literal

from domain.providers import Initiator
from domain.traffic import CardKind
from domain.values import Instant, Value


class PaymentRequest(Value):
    amount: int
    currency: str
    tokens: dict[str, str]
    """The card's token at each provider that it can go to."""
    customers: dict[str, str] | None = None
    card: CardKind | None = None
    capture: Literal["automatic", "manual"] = "automatic"
    initiator: Initiator = "shopper"
    save_for: Initiator | None = None
    network_transaction_id: str | None = None
    return_url: str | None = None
    reference: str | None = None
    order_id: str | None = None
    metadata: dict[str, str] | None = None
    instant_goods: bool = False
    """The shopper cannot wait for an outage to end: fail at once rather than queue."""
    approved_offline_at: Instant | None = None

    @property
    def shopper_present(self) -> bool:
        return self.initiator == "shopper" and self.approved_offline_at is None
