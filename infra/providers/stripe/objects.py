"""The parts of Stripe's objects that we read. Enumerations are open, so they stay strings."""

from decimal import Decimal
from typing import Annotated, Generic, TypeVar

from pydantic import ConfigDict, Field, StringConstraints

from infra.providers.amounts import Units, exponents
from infra.providers.wire import Count, Id, MaybeCode, MaybeId, Wire

_THREE_PLACES = "BHD JOD KWD OMR TND"

# UGX is left out: Stripe's documentation gives it both no decimal places and two.
UNITS = Units(
    exponents=exponents(
        zero="BIF CLP DJF GNF JPY KMF KRW MGA PYG RWF VND VUV XAF XOF XPF",
        two="ISK",
        three=_THREE_PLACES,
    ),
    steps=dict.fromkeys(_THREE_PLACES.split(), 10),
    largest=999_999_999_999,
)

Currency = Annotated[str, StringConstraints(pattern="^[A-Za-z]{3}$", to_upper=True)]
Seconds = Annotated[int, Field(ge=0, lt=10**11)]


class Metadata(Wire):
    # Each of several captures has a key of its own.
    model_config = ConfigDict(extra="allow")

    reference: MaybeId = None
    capture_reference: MaybeId = None
    order: MaybeId = None
    split: MaybeId = None
    capture_split: MaybeId = None
    method: MaybeCode = None
    multiple_captures: MaybeId = None
    currency: MaybeCode = None


class Listed(Wire):
    id: Id
    metadata: Metadata | None = None

    @property
    def reference(self) -> str | None:
        return self.metadata.reference if self.metadata else None


class ThreeDSecure(Wire):
    result: MaybeCode = None


class Multicapture(Wire):
    status: MaybeCode = None


class Card(Wire):
    brand: MaybeCode = None
    country: MaybeCode = None
    network_transaction_id: MaybeId = None
    capture_before: Seconds | None = None
    three_d_secure: ThreeDSecure | None = None
    multicapture: Multicapture | None = None


class Debit(Wire):
    mandate: MaybeId = None


class MethodDetails(Wire):
    card: Card | None = None
    sepa_debit: Debit | None = None


class ChargeOutcome(Wire):
    type: MaybeCode = None


class Charge(Wire):
    id: Id
    amount_refunded: Count = 0
    balance_transaction: MaybeId = None
    failure_balance_transaction: MaybeId = None
    outcome: ChargeOutcome | None = None
    payment_method_details: MethodDetails | None = None


class PaymentMethod(Wire):
    id: MaybeId = None
    card: Card | None = None


class Failure(Wire):
    type: str
    code: MaybeCode = None
    decline_code: MaybeCode = None
    advice_code: MaybeCode = None
    network_decline_code: MaybeCode = None
    network_advice_code: MaybeCode = None
    payment_method: PaymentMethod | str | None = None


class Redirect(Wire):
    url: str | None = None


class NextAction(Wire):
    redirect_to_url: Redirect | None = None


class Intent(Listed):
    status: str
    amount: Count
    currency: Currency
    amount_capturable: Count
    amount_received: Count
    # Otherwise the whole charge is also tried as an id, which doubles the time to read an intent.
    latest_charge: Charge | Id | None = Field(default=None, union_mode="left_to_right")
    last_payment_error: Failure | None = None
    cancellation_reason: MaybeCode = None
    next_action: NextAction | None = None
    client_secret: str | None = Field(default=None, repr=False)
    customer: MaybeId = None
    payment_method: MaybeId = None
    setup_future_usage: MaybeCode = None


class SetupIntent(Listed):
    status: str
    last_setup_error: Failure | None = None
    next_action: NextAction | None = None
    client_secret: str | None = Field(default=None, repr=False)
    payment_method: PaymentMethod | Id | None = None


class Error(Failure):
    payment_intent: Intent | None = None
    message: str | None = Field(default=None, repr=False)


class ErrorReply(Wire):
    error: Error


class Refund(Listed):
    status: str | None = None
    amount: Count
    currency: Currency
    payment_intent: MaybeId = None
    balance_transaction: MaybeId = None
    failure_balance_transaction: MaybeId = None
    failure_reason: MaybeCode = None
    pending_reason: MaybeCode = None


class BalanceTransaction(Wire):
    id: Id
    amount: int
    currency: Currency
    exchange_rate: Annotated[Decimal, Field(gt=0, strict=False)] | None = None


class EvidenceDetails(Wire):
    due_by: Seconds | None = None


class Dispute(Listed):
    status: str
    amount: Count
    currency: Currency
    payment_intent: Listed | Id | None = None
    reason: MaybeCode = None
    evidence_details: EvidenceDetails | None = None
    balance_transactions: list[BalanceTransaction]
    is_charge_refundable: bool = True


Item = TypeVar("Item")


class Page(Wire, Generic[Item]):
    data: list[Item]
    has_more: bool


class EventData(Wire, Generic[Item]):
    object: Item


class Event(Wire, Generic[Item]):
    livemode: bool
    account: str | None = None
    data: EventData[Item]
