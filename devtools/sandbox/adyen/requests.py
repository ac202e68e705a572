"""The request body of each Adyen route, and Adyen's errors for an invalid one."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from devtools.sandbox.adyen.errors import invalid
from devtools.sandbox.parameters import Parameters, names
from devtools.sandbox.wire import Refusal

_P = TypeVar("_P", bound=Parameters)
_ERROR_CODES = {
    "amount": "100",
    "amount.currency": "138",
    "amount.value": "137",
    "details": "14_003",
    "metadata": "177",
    "paymentMethod": "14_006",
    "reference": "130",
    "returnUrl": "14_030",
}
_MALFORMED = ("extra_forbidden", "json_invalid")

Reference = Annotated[str, Field(min_length=1, max_length=80)]
Encrypted = Annotated[str, Field(max_length=15_000)]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=20)], Annotated[str, Field(max_length=80)]],
    Field(max_length=20),
]
# Adyen's own examples write some of these strings as JSON booleans.
Text = Annotated[
    str, BeforeValidator(lambda given: str(given).lower() if isinstance(given, bool) else given)
]


class Body(Parameters):
    model_config = ConfigDict(alias_generator=to_camel)


class Amount(Body):
    currency: str
    value: int = Field(ge=1, lt=2**63)


class PaymentAmount(Body):
    """Zero verifies a card without a charge."""

    currency: str
    value: int = Field(ge=0, lt=2**63)


class ForMerchant(Body):
    # If this is omitted, the request is refused as being for an unknown account.
    merchant_account: str = ""


class CardDetails(Body):
    ignored = names("""billingSequenceNumber brand checkoutAttemptId encryptedPassword
        fundingSource sdkData shopperNotificationReference threeDS2SdkVersion""")
    unsupported = names("""cupsecureplus.smscode encryptedCard fastlaneData
        recurringDetailReference srcCorrelationId srcDigitalCardId srcScheme srcTokenReference""")

    type: Literal["scheme", "card", "networkToken"] = "scheme"
    stored_payment_method_id: str | None = Field(default=None, max_length=64)
    number: str | None = None
    expiry_month: str | None = Field(default=None, pattern="^(0[1-9]|1[0-2])$")
    expiry_year: str | None = Field(default=None, pattern="^[0-9]{4}$")
    cvc: str | None = Field(default=None, pattern="^[0-9]{3,4}$")
    encrypted_card_number: Encrypted | None = None
    encrypted_expiry_month: Encrypted | None = None
    encrypted_expiry_year: Encrypted | None = None
    encrypted_security_code: Encrypted | None = None
    holder_name: str | None = None
    network_payment_reference: str | None = None


class BrowserInfo(Body):
    ignored = names("javaScriptEnabled")

    accept_header: str
    color_depth: int
    java_enabled: bool
    language: str
    screen_height: int
    screen_width: int
    time_zone_offset: int
    user_agent: str


class BillingAddress(Body):
    city: str
    country: str = Field(pattern="^[A-Z]{2}$")
    house_number_or_name: str
    postal_code: str = Field(max_length=10)
    state_or_province: str | None = Field(default=None, max_length=3)
    street: str

    @model_validator(mode="after")
    def _fits_its_country(self) -> Self:
        if self.country in ("US", "CA") and not self.state_or_province:
            raise ValueError("stateOrProvince is required for the US and Canada")
        if self.country == "US" and len(self.postal_code) > 5:
            raise ValueError("a postalCode in the US has at most five digits")
        return self


class TokenCryptogram(Body):
    ignored = names("authenticationResponse directoryResponse")
    unsupported = names("""cavv cavvAlgorithm challengeCancel dsTransID riskScore threeDSVersion
        transStatusReason xid""")

    token_authentication_verification_value: str = Field(pattern="^[A-Za-z0-9+/]+=*$")
    eci: str | None = Field(default=None, pattern="^[0-9]{2}$")


class AuthenticationData(Body):
    ignored = names("threeDSRequestData")
    unsupported = names("authenticationOnly")

    attempt_authentication: Literal["always", "never"] | None = None


class Payment(ForMerchant):
    ignored = names("""accountInfo applicationInfo
        checkoutAttemptId company countryCode dateOfBirth deliverAt deliveryAddress deliveryDate
        deviceFingerprint enhancedSchemeData entityType fraudOffset industryUsage lineItems
        localizedShopperStatement merchantOrderReference merchantRiskIndicator orderReference
        recurringExpiry recurringFrequency redirectFromIssuerMethod redirectToIssuerMethod
        riskData sessionValidity shopperConversionId shopperLocale
        shopperName shopperTaxInfo socialSecurityNumber store subMerchants telephoneNumber
        threeDS2RequestData trustedShopper""")
    unsupported = names("""additionalAmount bankAccount dccQuote enableOneClick enablePayOut
        enableRecurring fundOrigin fundRecipient installments mandate order
        paymentValidations platformChargebackLogic splits surcharge threeDSAuthenticationOnly""")

    amount: PaymentAmount
    payment_method: CardDetails
    reference: Reference
    return_url: str = Field(min_length=1, max_length=1024)
    additional_data: dict[str, Text] = Field(default_factory=dict)
    authentication_data: AuthenticationData | None = None
    billing_address: BillingAddress | None = None
    browser_info: BrowserInfo | None = None
    channel: Literal["iOS", "Android", "Web"] | None = None
    origin: str | None = Field(default=None, max_length=80, pattern="^https?://[^/]+$")
    shopper_email: str | None = Field(default=None, max_length=256)
    shopper_ip: str | None = Field(default=None, max_length=50, alias="shopperIP")
    capture_delay_hours: int = Field(default=0, ge=0, le=672)
    mcc: str | None = Field(default=None, pattern=r"^[0-9]{4}$")
    metadata: Metadata = Field(default_factory=dict)
    mpi_data: TokenCryptogram | None = None
    recurring_processing_model: (
        Literal["CardOnFile", "Subscription", "UnscheduledCardOnFile"] | None
    ) = None
    shopper_interaction: Literal["Ecommerce", "ContAuth", "Moto", "POS"] | None = None
    shopper_reference: str | None = Field(default=None, min_length=3, max_length=256)
    shopper_statement: str | None = Field(default=None, max_length=10_000)
    store_payment_method: bool = False

    @property
    def can_authenticate(self) -> bool:
        """Whether it has all that 3-D Secure 2 needs."""
        in_app = self.channel in ("iOS", "Android")
        shopper = self.shopper_email or self.shopper_ip
        return all((self.browser_info, self.origin or in_app, self.billing_address, shopper))

    @property
    def merchant_initiated(self) -> bool:
        """A payment that stores a card also names a recurring model, but its shopper is present."""
        return (
            self.recurring_processing_model in ("Subscription", "UnscheduledCardOnFile")
            and self.shopper_interaction != "Ecommerce"
            and not self.store_payment_method
        )


class CompletionDetails(Body):
    unsupported = names("MD PaReq PaRes payload threeDSResult")

    redirect_result: str


class PaymentDetails(Body):
    ignored = names("paymentData")
    unsupported = names("authenticationData threeDSAuthenticationOnly")

    details: CompletionDetails


class Modification(ForMerchant):
    ignored = names("applicationInfo")

    reference: Reference | None = None


class StandaloneCancel(Modification):
    payment_reference: Reference


class Capture(Modification):
    ignored = names("applicationInfo enhancedSchemeData lineItems subMerchants")
    unsupported = names("platformChargebackLogic splits")

    amount: Amount


class Refund(Modification):
    ignored = names("applicationInfo capturePspReference enhancedSchemeData lineItems store")
    unsupported = names("splits")

    amount: Amount
    merchant_refund_reason: (
        Literal["FRAUD", "CUSTOMER REQUEST", "RETURN", "DUPLICATE", "OTHER"] | None
    ) = None


class PaymentMethods(ForMerchant):
    ignored = names("""additionalData allowedPaymentMethods amount blockedPaymentMethods
        browserInfo channel countryCode order shopperConversionId shopperEmail shopperIP
        shopperLocale shopperReference splitCardFundingSources store storeFiltrationMode
        telephoneNumber""")


def read(model: type[_P], body: bytes) -> _P:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise _refusal(error.errors()[0]) from error


def _refusal(problem: ErrorDetails) -> Refusal:
    path: tuple[Any, ...] = problem["loc"] or ("request",)
    field = ".".join(map(str, path))
    message = f"Field '{field}' is not valid: {problem['msg']}"
    if problem["type"] in _MALFORMED or problem["type"].endswith("_type"):
        return invalid("702", f"Structure of the request is invalid. {message}", 400)
    return invalid(_ERROR_CODES.get(field) or _ERROR_CODES.get(path[0], "702"), message)
