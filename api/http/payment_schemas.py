"""The request and response models of the payment routes."""

from datetime import datetime
from hashlib import sha256
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    TypeAdapter,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from api.http.encrypted_cards import EncryptedCard
from api.http.fields import (
    Amount,
    Country,
    CurrencyCode,
    Input,
    NoCardNumber,
    PageQuery,
    ProviderName,
    Storable,
    Text,
    Time,
    Token,
)
from api.http.method_schemas import MethodFields, UsedMethod
from api.http.shopper_schema import ShopperDetails
from api.http.split_schemas import NewPart, NewSplit, OperationSplit, PaymentSplit
from domain.core.card_numbers import holds_card_number
from domain.payments.attempt import AttemptStatus
from domain.payments.providers import Initiator
from domain.payments.request import PaymentRequest, VaultCard
from domain.payments.state import OperationStatus, PaymentStatus
from domain.routing.traffic import CardKind
from domain.transfers.splits import MAX_SPLITS

CardToken = Annotated[Token, NoCardNumber]
Metadata = Annotated[
    dict[
        Annotated[str, Field(min_length=1, max_length=40), Storable, NoCardNumber],
        Annotated[str, Field(max_length=500), Storable, NoCardNumber],
    ],
    Field(max_length=50, description="Stored encrypted, and erased by a redaction."),
]


def _absolute_url(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        # The parser's own message quotes the input, so it is dropped.
        raise ValueError("must be an absolute URL") from None
    if not (parts.scheme and parts.netloc) or parts.scheme in ("javascript", "data", "file"):
        raise ValueError("must be an absolute URL")
    return url


ReturnUrl = Annotated[
    str, Field(pattern="^[!-~]+$", max_length=1024), AfterValidator(_absolute_url)
]


class CardHint(Input):
    """What you know of the card. It is used only to choose a provider."""

    brand: Annotated[str, Field(pattern="^[a-z_]{1,20}$")] | None = None
    country: Country | None = None


class PaymentMethod(MethodFields):
    """For a card, either a `vault_token` or the card at each provider: a token, or encrypted."""

    provider_tokens: dict[ProviderName, CardToken] | None = Field(
        default=None, min_length=1, max_length=16, examples=[{"alpha": "pm_card_visa"}]
    )
    encrypted_cards: dict[ProviderName, EncryptedCard] | None = Field(
        default=None, min_length=1, max_length=16, description="For providers of Adyen's protocol."
    )
    vault_token: CardToken | None = Field(default=None, description="It can go to any provider.")
    provider_customers: dict[ProviderName, CardToken] | None = Field(
        default=None,
        max_length=16,
        description="The shopper's id at each provider: Stripe's `customer`, or Adyen's "
        "`shopperReference`. Needed to save a card, and to charge a saved one.",
    )
    card: CardHint | None = None
    network_transaction_id: Annotated[str, Field(pattern="^[!-~]{1,64}$")] | None = Field(
        default=None, description="From the `card` of the payment that saved this card."
    )

    @model_validator(mode="after")
    def _one_kind_of_token(self) -> Self:
        if self.model_fields_set != {"provider_tokens"}:
            self.check_fields()
        if self.needs_no_token:
            return self
        if self.type != "card" and not self.tokens():
            raise ValueError(f"{self.type} needs provider_tokens or wallet_tokens")
        if (self.provider_tokens or {}).keys() & (self.wallet_tokens or {}):
            raise ValueError("a provider is in both provider_tokens and wallet_tokens")
        if bool(self.tokens()) == bool(self.vault_token):
            raise ValueError("give either provider_tokens or encrypted_cards, or vault_token")
        if (self.provider_tokens or {}).keys() & (self.encrypted_cards or {}):
            raise ValueError("a provider is in both provider_tokens and encrypted_cards")
        if self.vault_token and (self.provider_customers or self.card):
            raise ValueError("provider_customers and card go only with provider_tokens")
        # Visa's own ids have 15 digits, and some of them pass for an American Express card.
        chain = self.network_transaction_id or ""
        if len(chain) != 15 and holds_card_number(chain):
            raise ValueError("network_transaction_id looks like a card number")
        return self

    def tokens(self) -> dict[str, str]:
        cards = self.encrypted_cards or {}
        tokens = (self.provider_tokens or {}) | {name: card.token for name, card in cards.items()}
        for name, token in (self.wallet_tokens or {}).items():
            tokens[name] = "wallet_" + sha256(token.encode()).hexdigest()[:24]
        return tokens


class NewPayment(Input):
    amount: Amount
    currency: CurrencyCode
    payment_method: PaymentMethod
    capture: Literal["automatic", "manual"] = "automatic"
    multiple_captures: bool = Field(
        default=False, description="With `manual` capture: the hold can be captured in parts."
    )
    reference: Text | None = None
    order_id: Text | None = Field(
        default=None, description="An order can have only one open or successful payment."
    )
    metadata: Metadata | None = None
    initiator: Initiator = "shopper"
    save_for: Initiator | None = Field(
        default=None, description="Save the card for later payments by this initiator."
    )
    return_url: ReturnUrl | None = Field(
        default=None, description="Where the shopper comes back to from the bank."
    )
    instant_goods: bool = Field(
        default=False, description="Fail at once, rather than wait, if no provider can take it."
    )
    approved_offline_at: Time | None = Field(
        default=None, description="For a store-and-forward sale: when you approved it."
    )
    shopper: ShopperDetails | None = None
    splits: list[NewSplit] | None = Field(
        default=None,
        max_length=MAX_SPLITS,
        description="With a platform key: other sellers' shares. The rest is the merchant's own.",
    )

    @model_validator(mode="after")
    def _saving_needs_a_customer(self) -> Self:
        method = self.payment_method
        if self.save_for and method.tokens().keys() - (method.provider_customers or {}):
            raise ValueError("save_for needs payment_method.provider_customers for every token")
        if self.multiple_captures and (self.capture, method.type) != ("manual", "card"):
            raise ValueError("multiple_captures needs a card and manual capture")
        if method.encrypted_cards and (self.initiator != "shopper" or self.approved_offline_at):
            raise ValueError("encrypted_cards are only for a shopper who is present")
        if method.type != "card":
            method.check_shopper(self.shopper, self.return_url)
            if self.save_for and method.iban and not method.provider_customers:
                raise ValueError("save_for needs payment_method.provider_customers")
            if (method.wallet_tokens or method.iban) and self.initiator != "shopper":
                raise ValueError("a payment without the shopper needs what an earlier one saved")
        return self

    def request(self) -> PaymentRequest:
        method = self.payment_method
        cards = method.encrypted_cards or {}
        new = sorted(name for name, card in cards.items() if not card.stored_payment_method_id)
        return PaymentRequest(
            amount=self.amount,
            currency=self.currency,
            tokens=method.tokens(),
            encrypted_for=tuple(new or sorted(method.wallet_tokens or ())) or None,
            vault=VaultCard(token=method.vault_token) if method.vault_token else None,
            customers=method.provider_customers or None,
            card=CardKind(brand=method.card.brand, country=method.card.country)
            if method.card
            else None,
            capture=self.capture,
            multiple_captures=self.multiple_captures or None,
            initiator=self.initiator,
            save_for=self.save_for,
            network_transaction_id=method.network_transaction_id,
            return_url=self.return_url,
            reference=self.reference,
            order_id=self.order_id,
            metadata=self.metadata or None,
            instant_goods=self.instant_goods,
            approved_offline_at=self.approved_offline_at,
        )


class NewOperation(Input):
    amount: Annotated[Amount | None, WithJsonSchema(TypeAdapter(Amount).json_schema())] = Field(
        default=None, description="Leave it out for all that is left."
    )

    @field_validator("amount", mode="before")
    @classmethod
    def _not_null(cls, amount: object) -> object:
        # JavaScript writes NaN as null. Read as "no amount", it would capture or refund everything.
        if amount is None:
            raise ValueError("must be an integer, or be left out for all that is left")
        return amount


class NewCapture(NewOperation):
    final: bool = Field(
        default=True, description="With `multiple_captures`, false keeps the rest of the hold."
    )
    splits: list[NewSplit] | None = Field(
        default=None,
        min_length=1,
        max_length=MAX_SPLITS,
        description="With a platform key. Leave it out for the payment's own, pro rata.",
    )


class NewRefund(NewOperation):
    capture_id: Annotated[str, Field(pattern="^[a-z0-9_-]{1,128}$")] | None = Field(
        default=None, description="With `multiple_captures`: refund only this capture."
    )
    splits: list[NewPart] | None = Field(
        default=None,
        min_length=1,
        max_length=MAX_SPLITS,
        description="With a platform key: who pays. The payment's own merchant pays the rest of "
        "`amount`, which is their sum if left out. Without `splits`, everybody pays pro rata.",
    )
    allow_negative: bool = Field(
        default=False, description="With a platform key: refund even if that overdraws a merchant."
    )
    reason: Text | None = None
    reference: Text | None = None


class Cancellation(Input):
    """Empty: a payment is always canceled in full."""


class ChallengeResult(Input):
    details: dict[
        Annotated[str, Field(pattern="^[A-Za-z0-9_.]{1,64}$")],
        Annotated[str, Field(max_length=20_000), Storable],
    ] = Field(default={}, max_length=10, description="The query that `return_url` was given.")


class PaymentQuery(PageQuery):
    status: PaymentStatus | None = None
    reference: Text | None = None
    order_id: Text | None = None
    customer: Text | None = Field(default=None, description="One of `provider_customers`.")
    currency: CurrencyCode | None = None
    created_after: Time | None = Field(default=None, description="Created later than this time.")
    created_before: Time | None = Field(default=None, description="Created earlier than this.")


class Operation(BaseModel):
    """A capture or a refund."""

    id: str
    payment_id: str
    amount: int
    currency: str
    status: OperationStatus
    failure_code: str | None
    created_at: datetime
    reason: str | None = Field(default=None, description="Only if it was given.")
    reference: str | None = Field(default=None, description="Only if it was given.")
    final: bool | None = Field(default=None, description="Only for one of several captures.")
    fee: int | None = Field(default=None, description="The same, once it has succeeded.")
    capture_id: str | None = Field(default=None, description="Only if a refund has named one.")
    splits: list[OperationSplit] = Field(default=[], description="Not shown to a merchant's key.")


class PaymentAttempt(BaseModel):
    id: str
    provider: str
    status: AttemptStatus
    decline_code: str | None = Field(description="The provider's own. Not for showing a shopper.")
    provider_reference: str | None


class ChargedCard(BaseModel):
    provider: str
    brand: str | None
    country: str | None
    saved_token: str | None = Field(description="With `save_for`: the token for later payments.")
    network_transaction_id: str | None


class Payment(BaseModel):
    id: str
    merchant_id: str | None = Field(default=None, description="Only in a list over all merchants.")
    status: PaymentStatus
    reason: str | None = Field(description="Why it is pending, or why it ended without a charge.")
    shopper_message: str | None = Field(
        description="While it has no result, an English sentence that is fit to show the shopper."
    )
    amount: int
    currency: str
    amount_captured: int
    multiple_captures: bool = Field(default=False, description="Only if it was asked for.")
    amount_capturable: int | None = Field(
        default=None, description="Only with `multiple_captures`: what is left of the hold."
    )
    amount_refunded: int = Field(description="Refunds that have succeeded.")
    amount_refundable: int
    amount_disputed: int
    fee: int = Field(description="The platform's fee on the merchant's own part, before refunds.")
    capture: Literal["automatic", "manual"]
    initiator: Initiator
    reference: str | None
    order_id: str | None
    metadata: dict[str, str]
    redaction: Literal["pending", "completed"] | None = Field(
        default=None, description="Only once it has been redacted."
    )
    created_at: datetime
    capture_before: datetime | None
    next_action: dict[str, Any] | None = Field(description="While it `requires_action`.")
    card: ChargedCard | None
    payment_method: UsedMethod | None = Field(default=None, description="Absent for a plain card.")
    replaces: str | None
    replaced_by: str | None
    attempts: list[PaymentAttempt]
    captures: list[Operation]
    refunds: list[Operation]
    splits: list[PaymentSplit] = Field(
        default=[], description="Only if it is split, and not shown to a merchant's key."
    )
    amount_disputed_beyond_shares: int = Field(
        default=0, description="With `splits`: what chargebacks took once every share was empty."
    )


class PaymentEvent(BaseModel):
    sequence: int
    type: str
    object_id: str
    actor: str
    created_at: datetime
    data: dict[str, Any]
