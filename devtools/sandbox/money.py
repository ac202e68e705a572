"""Currencies as a provider writes them on the wire, and what it charges for a capture."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal
from typing import Annotated

import iso4217
from pydantic import BaseModel, ConfigDict, Field

ISO_EXPONENTS: dict[str, int] = {
    currency.code: currency.exponent
    for currency in iso4217.Currency
    if currency.exponent is not None
}


def wire_exponents(exceptions: Mapping[int, str]) -> dict[str, int]:
    """Decimal places by currency: the exceptions, plus ISO 4217's other two-decimal currencies."""
    usual = {code: 2 for code, exponent in ISO_EXPONENTS.items() if exponent == 2}
    return usual | {code: n for n, codes in exceptions.items() for code in codes.split()}


@dataclass(frozen=True, slots=True)
class Pricing:
    """A provider's fee: a percentage of each capture plus `fixed` ISO 4217 minor units."""

    basis_points: int
    fixed: int

    @property
    def percent(self) -> str:
        return str(Decimal(self.basis_points) / 100)

    def fee(self, amount: int, currency: str, exponent: int) -> int:
        """In wire units, rounded half up to a unit that both the wire and ISO can express."""
        surplus = exponent - ISO_EXPONENTS[currency]
        wire_per_minor: int = 10 ** max(surplus, 0)
        minor_per_wire: int = 10 ** max(-surplus, 0)
        share = amount * self.basis_points * minor_per_wire
        numerator = share + self.fixed * 10_000 * wire_per_minor
        denominator = 10_000 * wire_per_minor * minor_per_wire
        return (2 * numerator + denominator) // (2 * denominator) * wire_per_minor


class SettlementTerms(BaseModel):
    """In which currency, and how soon, a provider owes what it takes from now on."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    currency: str | None = None
    rates: dict[str, Annotated[str, Field(pattern=r"^\d{1,6}(\.\d{1,9})?$")]] = {}
    """What one unit of each currency gives in `currency`. The others are not converted."""
    available_after_seconds: float = Field(default=0, ge=0, le=90 * 86_400)
    """How long a capture is pending before it can be paid out."""


def convert(amount: int, rate: Decimal) -> int:
    return int((amount * rate).to_integral_value(ROUND_HALF_UP))


def major_units(amount: int, exponent: int) -> str:
    return f"{Decimal(amount).scaleb(-exponent):f}"
