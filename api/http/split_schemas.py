"""The models of splits, in requests and in responses."""

from pydantic import BaseModel, Field

from api.http.fields import Amount, Input, MerchantId, Text
from domain.core.money import MAX_AMOUNT
from domain.transfers.splits import MAX_SPLITS, Split


class NewPart(Input):
    merchant_id: MerchantId
    amount: Amount

    def split(self) -> Split:
        return Split(merchant_id=self.merchant_id, amount=self.amount)


class NewSplit(NewPart):
    fee: int | None = Field(
        default=None, ge=0, le=MAX_AMOUNT, description="Leave it out for the seller's `pricing`."
    )
    reference: Text | None = Field(default=None, description="The seller sees this.")


class ChargebackLiability(Input):
    splits: list[NewPart] = Field(
        max_length=MAX_SPLITS, description="The payment's own merchant bears what these leave."
    )


class PaymentSplit(BaseModel):
    merchant_id: str
    amount: int
    fee: int = Field(description="The platform's fee on the share, before any refund.")
    reference: str | None
    amount_refunded: int = Field(description="Refunds that are done or under way.")
    amount_disputed: int
    amount_refundable: int


class OperationSplit(BaseModel):
    merchant_id: str
    amount: int
    fee: int | None = Field(default=None, description="Only for one of several captures.")
    failure_code: str | None = Field(description="`insufficient_funds` if it could not pay.")
