"""The fields of the payment methods other than a plain card, in requests and responses."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator
from stdnum import iban as ibans

from api.http.fields import Country, Input, NoCardNumber, ProviderName, Storable, Time
from api.http.shopper_schema import IpAddress, ShopperDetails
from domain.payments.methods import EEA, METHODS, Flow, MethodType


def _iban(text: str) -> str:
    # Only the checksum and the layout: a national list of banks would refuse providers' test banks.
    if not (text.isascii() and ibans.is_valid(text, check_country=False)):
        raise ValueError("is not a valid IBAN")
    return str(ibans.compact(text))


class NewMandate(Input):
    """How the account holder accepted the mandate: online from a browser, or else on paper."""

    ip_address: IpAddress | None = None
    user_agent: Annotated[str, Field(min_length=1, max_length=1024), Storable] | None = None
    accepted_at: Time | None = Field(default=None, description="Needed for one on paper.")

    @model_validator(mode="after")
    def _is_online_or_on_paper(self) -> Self:
        online = self.ip_address, self.user_agent
        if not (all(online) if any(online) else self.accepted_at):
            raise ValueError("needs ip_address and user_agent, or accepted_at if it is on paper")
        return self


class MethodFields(Input):
    type: MethodType = "card"
    providers: list[ProviderName] | None = Field(
        default=None,
        min_length=1,
        max_length=16,
        description="For a method that needs no token: only these may take it. By default, any.",
    )
    country: Country | None = Field(
        default=None, description="Of the shopper's bank. By default, `shopper.billing_country`."
    )
    iban: Annotated[str, Field(max_length=64), AfterValidator(_iban)] | None = None
    account_holder: (
        Annotated[str, Field(max_length=70, pattern=r"\S"), Storable, NoCardNumber] | None
    ) = None
    mandate: NewMandate | None = None
    wallet_tokens: (
        dict[ProviderName, Annotated[str, Field(min_length=1, max_length=10_000), Storable]] | None
    ) = Field(
        default=None,
        min_length=1,
        max_length=16,
        description="For providers of Adyen's protocol: the encrypted token from the wallet.",
    )

    @property
    def flow(self) -> Flow:
        return METHODS[self.type].flow

    @property
    def needs_no_token(self) -> bool:
        return self.flow == "redirect" or self.iban is not None

    def check_fields(self) -> None:
        """Refuse a field that belongs to another type, and a direct debit that lacks one."""
        allowed = {"type", "country", "provider_tokens", "provider_customers"}
        if self.flow == "redirect":
            allowed = {"type", "country", "providers"}
        elif self.flow == "debit" and self.iban:
            allowed = {"type", "providers", "provider_customers", *_OF_A_NEW_DEBIT}
        elif self.flow == "card":
            own = ("encrypted_cards", "vault_token") if self.type == "card" else ("wallet_tokens",)
            allowed |= {"card", "network_transaction_id", *own}
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        is_saved = given >= {"provider_tokens", "provider_customers"} and not self.iban
        if self.flow == "debit" and not (is_saved or given.issuperset(_OF_A_NEW_DEBIT)):
            raise ValueError(
                f"{self.type} needs iban, account_holder and mandate, or else the provider_tokens "
                "and provider_customers of a saved mandate"
            )
        if extra := given - allowed:
            raise ValueError(f"{min(extra)} does not go with this {self.type} payment")

    def check_shopper(self, shopper: ShopperDetails | None, return_url: str | None) -> None:
        if self.flow == "redirect" and not return_url:
            raise ValueError(f"{self.type} needs a return_url, for the shopper to come back to")
        if self.iban is None:
            return
        if not (shopper and shopper.email):
            raise ValueError(f"{self.type} needs shopper.email, for the notice of each debit")
        is_abroad = self.iban[:2] in (METHODS[self.type].countries or frozenset()) - EEA
        if is_abroad and not shopper.billing_street:
            raise ValueError("an IBAN from outside the EEA needs the shopper's billing address")


_OF_A_NEW_DEBIT = ("iban", "account_holder", "mandate")


class AcceptedMandate(BaseModel):
    reference: str | None = Field(description="The provider's id of it.")
    accepted_at: datetime | None = None
    ip_address: str | None = None
    user_agent: str | None = None


class UsedMethod(BaseModel):
    """The fields after `country` are those of a direct debit."""

    type: MethodType
    country: str | None
    last4: str | None = None
    account_holder: str | None = None
    mandate: AcceptedMandate | None = None
    saved_token: str | None = Field(default=None, description="With `save_for`, once captured.")
    release_at: datetime | None = Field(
        default=None, description="While its money is pending: the soonest that it is available."
    )


class OfferedMethod(BaseModel):
    type: MethodType
    name: str
    flow: Flow
    providers: list[str]
    manual_capture: bool
    can_save: bool
    refunds: bool
    disputes: Literal["none", "contestable", "final"]
    result_within_seconds: int = Field(description="How long the shopper's bank may take.")
