"""What a merchant may tell of the shopper, for the fraud check alone."""

from ipaddress import ip_address
from typing import Annotated

from pydantic import AfterValidator, Field

from api.http.fields import Country, Input, Storable, Text, Time


def _ip_address(text: str) -> str:
    try:
        return str(ip_address(text.partition("%")[0]))
    except ValueError:
        raise ValueError("must be one IPv4 or IPv6 address, without a port") from None


class ShopperDetails(Input):
    """Never part of the payment or of its events, and not compared when a key is repeated."""

    ip_address: Annotated[str, Field(max_length=64), AfterValidator(_ip_address)] | None = None
    ip_country: Country | None = Field(default=None, description="As your CDN or proxy gives it.")
    email: Annotated[str, Field(max_length=254, pattern=r"^\S+@[^\s@]+$"), Storable] | None = None
    device_id: Text | None = Field(default=None, description="Your own stable id for the device.")
    user_agent: Annotated[str, Field(max_length=1024), Storable] | None = None
    accept_language: Text | None = None
    billing_country: Country | None = None
    billing_postal_code: Text | None = None
    account_created_at: Time | None = Field(default=None, description="Leave it out for a guest.")
