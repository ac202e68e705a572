"""The parts of Adyen's answers and webhook items that we read."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StringConstraints
from pydantic.alias_generators import to_camel

from domain.payments.providers import Instruction
from infra.providers.amounts import Units, exponents
from infra.providers.wire import Code, Count, Id, MaybeCode, MaybeId, Wire

UNITS = Units(
    exponents=exponents(
        zero="CVE DJF GNF IDR JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF",
        two="CLP ISK",
        three="BHD IQD JOD KWD LYD OMR TND",
    ),
    largest=2**63 - 1,
)


class _Camel(Wire):
    model_config = ConfigDict(alias_generator=to_camel)


class Amount(_Camel):
    value: Count
    currency: Annotated[str, StringConstraints(pattern="^[A-Z]{3}$")]


class Method(_Camel):
    type: MaybeCode = None
    brand: MaybeCode = None


class MethodList(_Camel):
    payment_methods: list[Method]


class PaymentResult(_Camel):
    result_code: str
    psp_reference: MaybeId = None
    merchant_reference: str | None = None
    amount: Amount | None = None
    refusal_reason: str | None = None
    refusal_reason_code: MaybeCode = None
    action: dict[str, Any] | None = Field(default=None, repr=False)
    payment_method: Method | None = None
    additional_data: dict[str, Any] | None = Field(default=None, repr=False)


class Receipt(_Camel):
    status: Literal["received"]
    psp_reference: Id
    amount: Amount | None = None


class ServiceError(_Camel):
    error_code: Code
    error_type: MaybeCode = None


class Item(_Camel):
    event_code: str
    success: Literal["true", "false"]
    psp_reference: Id
    original_reference: MaybeId = None
    merchant_reference: MaybeId = None
    amount: Amount
    # The fields below are not signed, so no amount is ever read from them.
    reason: str | None = Field(default=None, repr=False)
    payment_method: MaybeCode = None
    additional_data: dict[str, Any] | None = Field(default=None, repr=False)


def wire_amount(instruction: Instruction) -> int:
    """A zero-value authorization saves a card without a charge."""
    if instruction.only_saves_card:
        return 0
    return UNITS.to_wire(instruction.amount, instruction.currency)
