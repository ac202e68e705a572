"""The parameters of each Stripe route."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from devtools.sandbox.parameters import Parameters, names

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def _number(given: Any) -> Any:
    return int(given) if isinstance(given, str) and _WHOLE_NUMBER.fullmatch(given) else given


def _flag(given: Any) -> Any:
    return given == "true" if given in ("true", "false") else given


def _values(given: Any) -> Any:
    return list(given.values()) if isinstance(given, dict) else given


def _range(given: Any) -> Any:
    return {"gte": given, "lte": given} if isinstance(given, str) else given


Number = Annotated[int, BeforeValidator(_number)]
Limit = Annotated[int, Field(ge=1, le=100), BeforeValidator(_number)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Text = Annotated[str, Field(min_length=1, max_length=5000)]
Texts = Annotated[list[Text], Field(max_length=20), BeforeValidator(_values)]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=40)], Annotated[str, Field(max_length=500)]],
    Field(max_length=50),
    BeforeValidator(lambda given: given or {}),
]
OffSession = Annotated[
    bool, BeforeValidator(lambda given: given in ("one_off", "recurring") or _flag(given))
]
Suffix = Annotated[str, Field(min_length=1, max_length=22, pattern=r"^[ -!#-&()+-;=?-\[\]-~]*$")]
CaptureMethod = Literal["automatic", "automatic_async", "manual"]
CredentialUsage = Literal["installment", "recurring", "unscheduled"]


class Expandable(Parameters):
    expand: Texts | None = None


class Expiring(Parameters):
    exp_month: Annotated[int, Field(ge=1, le=12), BeforeValidator(_number)]
    exp_year: Number


class NetworkToken(Expiring):
    ignored = names("tokenization_method")

    number: Text


class RawCard(Expiring):
    number: Text | None = None
    cvc: Annotated[str, Field(pattern="^[0-9]{3,4}$")] | None = None
    last4: Annotated[str, Field(pattern="^[0-9]{4}$")] | None = None
    network_token: NetworkToken | None = None


class BillingAddress(Parameters):
    ignored = names("city line2 postal_code state")

    country: Text | None = None
    line1: Text | None = None


class BillingDetails(Parameters):
    ignored = names("phone tax_id")

    address: BillingAddress | None = None
    email: Text | None = None
    name: Text | None = None


class DebitAccount(Parameters):
    iban: Text


class MethodData(Parameters):
    ignored = names("allow_redisplay bancontact ideal metadata")

    type: Literal["card", "ideal", "bancontact", "sepa_debit"]
    card: RawCard | None = None
    card_token: Text | None = Field(default=None, alias="card[token]")
    billing_details: BillingDetails = BillingDetails()
    sepa_debit: DebitAccount | None = None

    @model_validator(mode="before")
    @classmethod
    def _token_apart(cls, given: Any) -> Any:
        card = given.get("card") if isinstance(given, dict) else None
        if isinstance(card, dict) and card.keys() == {"token"}:
            return given | {"card": None, "card[token]": card["token"]}
        return given


class OnlineAcceptance(Parameters):
    ip_address: Text
    user_agent: Text


class Acceptance(Parameters):
    type: Literal["online", "offline"]
    accepted_at: Number | None = None
    online: OnlineAcceptance | None = None


class MandateData(Parameters):
    customer_acceptance: Acceptance


class Cryptogram(Parameters):
    cryptogram: Annotated[str, Field(pattern="^[A-Za-z0-9+/]+=*$")]
    electronic_commerce_indicator: Annotated[str, Field(pattern="^[0-9]{2}$")] | None = None


class Exemption(Parameters):
    network_transaction_id: Text


class CardOptions(Parameters):
    ignored = names("""cvc_token mandate_options moto network request_extended_authorization
        request_incremental_authorization request_overcapture
        require_cvc_recollection statement_descriptor_suffix_kana
        statement_descriptor_suffix_kanji""")
    unsupported = names("installments three_d_secure")

    capture_method: Literal["manual"] | None = None
    request_multicapture: Literal["if_available", "never"] = "never"
    request_three_d_secure: Literal["any", "automatic", "challenge"] = "automatic"
    setup_future_usage: Literal["none", "off_session", "on_session"] | None = None
    setup_credential_usage: CredentialUsage | None = None
    stored_credential_usage: CredentialUsage | None = None


class RawCardOptions(CardOptions):
    """Adds the unpublished options that Stripe enables for accounts that send card numbers."""

    mit_exemption: Exemption | None = None
    network_token: Cryptogram | None = None


class MethodOptions(Parameters):
    card: RawCardOptions | None = None


class AutomaticMethods(Parameters):
    enabled: Flag
    allow_redirects: Literal["always", "never"] = "always"


class Confirmation(Expandable):
    """What creating and confirming an intent have in common."""

    ignored = names("""amount_details excluded_payment_method_types hooks mandate
        payment_details radar_options receipt_email shipping use_stripe_sdk""")

    allowed_payment_method_types: Texts | None = None
    capture_method: CaptureMethod | None = None
    error_on_requires_action: Flag | None = None
    mandate_data: MandateData | None = None
    off_session: OffSession | None = None
    payment_method: Text | None = None
    payment_method_data: MethodData | None = None
    payment_method_options: MethodOptions | None = None
    return_url: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9+.-]*://\S*$")] | None = None
    setup_future_usage: Literal["off_session", "on_session"] | None = None


class ConfirmIntent(Confirmation):
    unsupported = names("amount_to_confirm confirmation_token")


class CreateIntent(Confirmation):
    ignored = Confirmation.ignored | names("payment_method_configuration transfer_group")
    unsupported = names("application_fee_amount confirmation_token customer_account transfer_data")

    amount: Number
    currency: Text
    automatic_payment_methods: AutomaticMethods | None = None
    confirm: Flag = False
    confirmation_method: Literal["automatic"] | None = None
    customer: Text | None = None
    description: Annotated[str, Field(max_length=1000)] | None = None
    metadata: Metadata | None = None
    on_behalf_of: Text | None = None
    statement_descriptor: Text | None = None
    statement_descriptor_suffix: Suffix | None = None


class CaptureIntent(Expandable):
    ignored = names("amount_details hooks payment_details statement_descriptor")
    unsupported = names("application_fee_amount transfer_data")

    amount_to_capture: Number | None = None
    final_capture: Flag = True
    metadata: Metadata | None = None
    statement_descriptor_suffix: Suffix | None = None


class CancelIntent(Expandable):
    cancellation_reason: (
        Literal["abandoned", "duplicate", "fraudulent", "requested_by_customer"] | None
    ) = None


class SetupCardOptions(Parameters):
    ignored = names("mandate_options moto network")
    unsupported = names("three_d_secure")

    request_three_d_secure: Literal["any", "automatic", "challenge"] = "automatic"
    setup_credential_usage: CredentialUsage | None = None


class SetupOptions(Parameters):
    card: SetupCardOptions | None = None


class CreateSetup(Expandable):
    ignored = names("description mandate_data radar_options use_stripe_sdk")
    unsupported = names("""attach_to_self automatic_payment_methods confirmation_token
        customer_account excluded_payment_method_types flow_directions
        payment_method_configuration payment_method_data single_use""")

    allowed_payment_method_types: Texts | None = None
    confirm: Flag = False
    customer: Text | None = None
    metadata: Metadata | None = None
    on_behalf_of: Text | None = None
    payment_method: Text | None = None
    payment_method_options: SetupOptions | None = None
    return_url: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9+.-]*://\S*$")] | None = None
    usage: Literal["off_session", "on_session"] = "off_session"


class CancelSetup(Expandable):
    cancellation_reason: Literal["abandoned", "duplicate", "requested_by_customer"] | None = None


class CreateRefund(Expandable):
    ignored = names("instructions_email")
    unsupported = names("currency customer origin refund_application_fee reverse_transfer")

    amount: Number | None = None
    charge: Text | None = None
    metadata: Metadata | None = None
    payment_intent: Text | None = None
    reason: Literal["duplicate", "fraudulent", "requested_by_customer"] | None = None


class CreateCustomer(Expandable):
    ignored = names("address description email name phone preferred_locales shipping")
    unsupported = names("payment_method source")

    metadata: Metadata | None = None


class Search(Expandable):
    query: Text
    limit: Limit = 10
    page: Text | None = None


class Period(Parameters):
    gt: Number | None = None
    gte: Number | None = None
    lt: Number | None = None
    lte: Number | None = None


class Page(Expandable):
    limit: Limit = 10
    starting_after: Text | None = None
    ending_before: Text | None = None


class Listing(Page):
    """Every field that a subclass adds is a filter, and has the name of the label it matches."""

    created: Annotated[Period, BeforeValidator(_range)] | None = None


class ListIntents(Listing):
    unsupported = names("customer_account")

    customer: Text | None = None


class ListByCharge(Listing):
    charge: Text | None = None
    payment_intent: Text | None = None


class ListCharges(Listing):
    unsupported = names("customer transfer_group")

    payment_intent: Text | None = None


class ListEvents(Listing):
    unsupported = names("delivery_success")

    type: Text | None = None
    types: Texts | None = None


class ListTransactions(Listing):
    currency: Text | None = None
    payout: Text | None = None
    source: Text | None = None
    type: Text | None = None


class ListPayouts(Listing):
    unsupported = names("arrival_date destination status")
