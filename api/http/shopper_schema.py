"""The shopper details that a merchant may send, for the fraud check and 3-D Secure."""

from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasGenerator,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic.alias_generators import to_camel

from api.http.fields import Country, Input, Storable, Text, Time
from orchestration.checkout_details import Address, Browser, CheckoutDetails

_LONGEST_POSTAL_CODE = 10


def _ip_address(text: str) -> str:
    try:
        return str(ip_address(text.partition("%")[0]))
    except ValueError:
        raise ValueError("must be one IPv4 or IPv6 address, without a port") from None


IpAddress = Annotated[str, Field(max_length=64), AfterValidator(_ip_address)]


class BrowserInfo(Input):
    """For 3-D Secure. The names may be in camel case, as Adyen's components give them."""

    model_config = ConfigDict(
        alias_generator=AliasGenerator(
            validation_alias=lambda name: AliasChoices(name, to_camel(name))
        )
    )

    accept_header: Annotated[str, Field(max_length=2048), Storable]
    color_depth: int = Field(ge=1, le=48)
    java_enabled: bool
    language: Annotated[str, Field(min_length=1, max_length=35), Storable]
    screen_height: int = Field(ge=0, le=999_999)
    screen_width: int = Field(ge=0, le=999_999)
    time_zone_offset: int = Field(ge=-1440, le=1440, description="In minutes behind UTC.")
    user_agent: Annotated[str, Field(min_length=1, max_length=2048), Storable]


class ShopperDetails(Input):
    """Never part of the payment or of its events, and not compared when a key is repeated."""

    name: Text | None = Field(default=None, description="For iDEAL and Bancontact.")
    ip_address: IpAddress | None = None
    ip_country: Country | None = Field(default=None, description="As your CDN or proxy gives it.")
    email: Annotated[str, Field(max_length=254, pattern=r"^\S+@[^\s@]+$"), Storable] | None = None
    device_id: Text | None = Field(default=None, description="Your own stable id for the device.")
    user_agent: Annotated[str, Field(max_length=1024), Storable] | None = None
    accept_language: Text | None = None
    billing_country: Country | None = None
    billing_postal_code: Text | None = None
    account_created_at: Time | None = Field(default=None, description="Leave it out for a guest.")
    billing_street: Text | None = None
    billing_house_number: Text | None = None
    billing_city: Text | None = None
    billing_state: Annotated[str, Field(pattern="^[A-Z0-9]{1,3}$")] | None = Field(
        default=None, description="The ISO 3166-2 code without its country, such as CA."
    )
    browser_info: BrowserInfo | None = None
    origin: Annotated[str, Field(max_length=80, pattern="^https?://[A-Za-z0-9.:-]+$")] | None = (
        Field(default=None, description="Of the checkout page. By default, that of `return_url`.")
    )

    @model_validator(mode="after")
    def _address_is_complete(self) -> Self:
        street, city, code = self.billing_street, self.billing_city, self.billing_postal_code
        if not (street or city or self.billing_house_number or self.billing_state):
            return self
        if not (street and city and code and self.billing_country):
            raise ValueError(
                "a billing address needs billing_street, billing_city, billing_postal_code "
                "and billing_country"
            )
        if len(code) > _LONGEST_POSTAL_CODE:
            raise ValueError(f"billing_postal_code has at most {_LONGEST_POSTAL_CODE} characters")
        if self.billing_country in ("US", "CA") and not self.billing_state:
            raise ValueError("a billing address in the US or Canada needs billing_state")
        return self

    def for_providers(self) -> CheckoutDetails:
        street, city, code = self.billing_street, self.billing_city, self.billing_postal_code
        address = None
        if street and city and code and self.billing_country:
            address = Address(
                street=street,
                house_number=self.billing_house_number,
                city=city,
                postal_code=code,
                state=self.billing_state,
                country=self.billing_country,
            )
        return CheckoutDetails(
            browser=Browser(**dict(self.browser_info)) if self.browser_info else None,
            origin=self.origin,
            billing_address=address,
            email=self.email,
            name=self.name,
            ip_address=self.ip_address,
        )
