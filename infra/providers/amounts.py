"""Exact conversion between ISO 4217 minor units and a provider's own."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from domain.core.money import EXPONENTS, MAX_AMOUNT


class AmountError(ValueError):
    """An amount that cannot be converted. The message is an error code."""


@dataclass(frozen=True, kw_only=True)
class Units:
    """How one provider represents amounts in its API."""

    exponents: Mapping[str, int]
    """Every currency that the provider takes, with its decimal places on the wire."""
    largest: int
    steps: Mapping[str, int] = field(default_factory=dict)
    """What an amount that we send must be a multiple of, where that is not 1."""

    def to_wire(self, amount: int, currency: str) -> int:
        value = _shift(amount, self._extra_places(currency))
        if value % self.steps.get(currency, 1):
            raise AmountError("amount_not_exact")
        if not 0 < value <= self.largest:
            raise AmountError("amount_out_of_range")
        return value

    def from_wire(self, value: int, currency: str) -> int:
        amount = _shift(value, -self._extra_places(currency))
        if abs(amount) > MAX_AMOUNT:
            raise AmountError("amount_out_of_range")
        return amount

    def cannot_carry(self, amount: int, currency: str) -> str | None:
        try:
            self.to_wire(amount, currency)
        except AmountError as error:
            return str(error)
        return None

    def _extra_places(self, currency: str) -> int:
        if currency not in self.exponents or currency not in EXPONENTS:
            raise AmountError("currency_not_supported")
        return self.exponents[currency] - EXPONENTS[currency]


def exponents(*, zero: str, two: str, three: str) -> dict[str, int]:
    """Decimal places by currency: those listed, plus ISO 4217's other two-decimal currencies."""
    table = {currency: 2 for currency, places in EXPONENTS.items() if places == 2}
    for places, currencies in ((0, zero), (2, two), (3, three)):
        table |= dict.fromkeys(currencies.split(), places)
    return table


def _shift(amount: int, places: int) -> int:
    if places == 0:
        return amount
    factor: int = 10 ** abs(places)
    if places > 0:
        return amount * factor
    if amount % factor:
        raise AmountError("amount_not_exact")
    return amount // factor
