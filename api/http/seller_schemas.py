"""What a platform keeps about a seller besides its prices: controls, metadata and legal details."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, Field

from api.http.fields import Amount, Country, CurrencyCode, Input, NoCardNumber, Storable, Text
from domain.core.ids import HOUSE
from domain.merchants.merchant import MAX_METADATA_KEYS, MerchantProfile
from domain.merchants.payout_schedule import Interval, Weekday
from infra.security.sealed_text import TextSealer, as_json

_Key = Annotated[str, Field(min_length=1, max_length=40), Storable, NoCardNumber]
_Value = Annotated[str, Field(max_length=500), Storable, NoCardNumber]
_Detail = Annotated[Text, NoCardNumber]
_PRIVATE = ("metadata", "legal_details")


class PayoutSchedule(Input):
    interval: Literal["manual", Interval] | None = None
    weekday: Weekday | None = Field(default=None, description="For `weekly`. Monday by default.")
    day_of_month: int | None = Field(
        default=None,
        ge=1,
        le=31,
        description="For `monthly`. The 1st by default. A shorter month pays on its last day.",
    )
    minimum: dict[CurrencyCode, Amount | None] | None = Field(
        default=None, description="By currency. A smaller balance waits for the next payout day."
    )


class LegalDetails(Input):
    entity_type: Literal["company", "individual"] | None = None
    legal_name: _Detail | None = None
    registration_number: _Detail | None = None
    tax_id: _Detail | None = None
    email: _Detail | None = None
    phone: _Detail | None = None
    address_line1: _Detail | None = None
    address_line2: _Detail | None = None
    city: _Detail | None = None
    postal_code: _Detail | None = None
    state: _Detail | None = None
    country: Country | None = None


class SellerFields(Input):
    """The same for a new merchant and for a change. `null` restores a field's default."""

    payments_enabled: bool | None = Field(
        default=None, description="`false` refuses its new payments. Refunds and disputes go on."
    )
    payouts_enabled: bool | None = Field(
        default=None, description="`false` refuses new payouts, and holds those not yet exported."
    )
    payout_schedule: PayoutSchedule | None = None
    metadata: dict[_Key, _Value | None] | None = Field(
        default=None, max_length=MAX_METADATA_KEYS, description="Your own data. Stored encrypted."
    )
    legal_details: LegalDetails | None = Field(default=None, description="Stored encrypted.")

    def _given(self) -> dict[str, Any]:
        return self.model_dump(include={"name", *SellerFields.model_fields}, exclude_unset=True)

    async def sealed_patch(self, texts: TextSealer, book: str) -> dict[str, Any]:
        """Each value is sealed by itself, so that the writer can merge what it cannot read."""
        patch = self._given()
        if sealed_name := await texts.seal(book, patch.get("name"), "name"):
            patch |= {"name": book, "sealed_name": sealed_name.model_dump()}
        if metadata := patch.get("metadata"):
            patch["metadata"] = {
                texts.digest(book, name): None if value is None else as_json([name, value])
                for name, value in metadata.items()
            }
        for field in _PRIVATE:
            if values := patch.get(field):
                sealed = await texts.seal_all(book, list(values.values()), field)
                dumped = (each and each.model_dump() for each in sealed)
                patch[field] = dict(zip(values, dumped, strict=True))
        return patch

    def digests(self, texts: TextSealer) -> dict[str, str]:
        """What identifies the private fields of a repeated request, without revealing them."""
        given = self._given()
        private = (name for name in ("name", *_PRIVATE) if given.get(name))
        return {name: texts.digest(HOUSE, as_json(given[name])) for name in private}


class Seller(BaseModel):
    payments_enabled: bool
    payouts_enabled: bool
    payout_schedule: PayoutSchedule
    metadata: dict[str, str]
    legal_details: LegalDetails


def seller_document(profile: MerchantProfile) -> dict[str, Any]:
    """Its private fields are still sealed."""
    schedule = profile.payout_schedule
    shown = schedule.model_dump(exclude={"set_at"}) if schedule else {"interval": "manual"}
    return {
        "name": profile.name,
        "sealed_name": profile.sealed_name,
        "payments_enabled": profile.payments_enabled is not False,
        "payouts_enabled": profile.payouts_enabled is not False,
        "payout_schedule": shown,
        "metadata": list((profile.metadata or {}).values()),
        "legal_details": profile.legal_details or {},
    }


async def revealed(texts: TextSealer, documents: list[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Open documents that include a `seller_document`."""
    return [
        {
            **each,
            "name": each["sealed_name"] or each["name"],
            "metadata": dict(sorted(map(orjson.loads, filter(None, each["metadata"])))),
        }
        for each in await texts.reveal(documents)
    ]
