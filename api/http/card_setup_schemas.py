"""The request that saves a card without a charge."""

from typing import Self

from pydantic import Field, model_validator

from api.http.fields import CurrencyCode, Input, Text
from api.http.payment_schemas import Metadata, NewPayment, PaymentMethod, ReturnUrl
from api.http.shopper_schema import ShopperDetails
from domain.payments.providers import Initiator


class NewCardSetup(Input):
    currency: CurrencyCode = Field(description="That of the later payments.")
    payment_method: PaymentMethod
    save_for: Initiator = Field(description="Who will initiate the later payments.")
    return_url: ReturnUrl = Field(description="Where the shopper comes back to after 3-D Secure.")
    reference: Text | None = None
    metadata: Metadata | None = None
    shopper: ShopperDetails | None = None

    @model_validator(mode="after")
    def _has_a_card_and_its_customer(self) -> Self:
        method = self.payment_method
        if method.type != "card":
            raise ValueError("payment_method must be a card")
        if method.tokens().keys() - (method.provider_customers or {}):
            raise ValueError("payment_method.provider_customers is needed for every token")
        return self

    def payment(self) -> NewPayment:
        return NewPayment.model_construct(amount=0, capture="manual", **dict(self))
