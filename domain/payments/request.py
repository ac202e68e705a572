"""A merchant's payment request. It is stored in full, to compare with a repeat of its key."""

from typing import Any, Literal

from domain.core.sealed import Sealed
from domain.core.values import Instant, Value
from domain.payments.methods import METHODS, Method, MethodType, method_named
from domain.payments.providers import Credential, Initiator
from domain.routing.traffic import CardKind
from domain.transfers.splits import Split, as_asked


class VaultCard(Value):
    """A card in the vault. The merchant gives the token, and the vault supplies the rest."""

    token: str
    kind: Credential = "card"
    fingerprint: str | None = None
    """A keyed hash, the same for one card at one merchant under any token."""
    cvc_until: Instant | None = None


class SealedFields(Value):
    """The text of a request that may be personal data, as the log holds it."""

    key: str
    """The id of the key that opens all of it."""
    reference: Sealed | None = None
    order_id: Sealed | None = None
    return_url: Sealed | None = None
    metadata: Sealed | None = None
    customers: dict[str, Sealed] | None = None
    """Only those that are e-mail addresses. The request's `customers` has their digests instead."""
    reference_index: str | None = None
    order_index: str | None = None
    """Keyed hashes that ignore letter case, for searching."""


def is_personal(customer: str) -> bool:
    """A customer is an opaque id at a provider, unless the merchant chose an e-mail address."""
    return "@" in customer


_NO_TEXT = dict.fromkeys(("reference", "order_id", "return_url", "metadata"))


class Mandate(Value):
    """Who allowed a direct debit, and how. The IBAN itself is only in the checkout details."""

    fingerprint: str
    """A keyed hash, the same for one bank account at one merchant."""
    last4: Sealed
    account_holder: Sealed
    accepted_at: Instant | None = None
    ip_address: Sealed | None = None
    user_agent: Sealed | None = None
    """A mandate on paper has neither."""


class MethodChoice(Value):
    """A payment method other than a plain card."""

    type: MethodType
    providers: tuple[str, ...] | None = None
    """The providers that the merchant allows, for a method that needs no token."""
    country: str | None = None
    """That of the shopper's bank, if it is known."""
    mandate: Mandate | None = None

    @property
    def needs_no_token(self) -> bool:
        return self.mandate is not None or method_named(self.type).flow == "redirect"

    def as_asked(self) -> tuple[object, ...]:
        return self.type, self.providers, self.mandate and dict(self.mandate)


class PaymentRequest(Value):
    amount: int
    currency: str
    tokens: dict[str, str]
    """The card's token at each provider that it can go to."""
    customers: dict[str, str] | None = None
    card: CardKind | None = None
    capture: Literal["automatic", "manual"] = "automatic"
    initiator: Initiator = "shopper"
    save_for: Initiator | None = None
    network_transaction_id: str | None = None
    return_url: str | None = None
    reference: str | None = None
    order_id: str | None = None
    metadata: dict[str, str] | None = None
    instant_goods: bool = False
    """The shopper cannot wait for an outage to end: fail at once rather than queue."""
    approved_offline_at: Instant | None = None
    vault: VaultCard | None = None
    encrypted_for: tuple[str, ...] | None = None
    """The providers at which the card is new and encrypted. Their tokens are only digests."""
    details_id: str | None = None
    """The id of the checkout details, stored outside the log. A repeated request gets a new id."""
    splits: tuple[Split, ...] | None = None
    multiple_captures: bool | None = None
    sealed: SealedFields | None = None
    """If set, the fields that it holds are left out of the stored request."""

    @property
    def only_saves_card(self) -> bool:
        return self.amount == 0

    @property
    def has_text(self) -> bool:
        """Whether it has anything in the clear that has to be sealed."""
        if self.reference or self.order_id or self.return_url or self.metadata:
            return True
        return self.customers is not None and any(map(is_personal, self.customers.values()))

    @property
    def has_return_url(self) -> bool:
        return (self.sealed or self).return_url is not None

    @property
    def order_key(self) -> str | None:
        """What identifies its order: a keyed hash of its id or, in earlier releases, the id."""
        sealed = self.sealed
        return sealed.order_id.digest if sealed and sealed.order_id else self.order_id

    def stored(self) -> "PaymentRequest":
        if self.sealed is None:
            return self
        digests = {name: each.digest for name, each in (self.sealed.customers or {}).items()}
        customers = self.customers and self.customers | digests
        return self.model_copy(update=_NO_TEXT | {"customers": customers})

    method: MethodChoice | None = None

    @property
    def method_type(self) -> MethodType | None:
        return self.method.type if self.method else None

    @property
    def rules(self) -> Method:
        return METHODS[self.method.type if self.method else "card"]

    @property
    def shopper_present(self) -> bool:
        return self.initiator == "shopper" and self.approved_offline_at is None

    @property
    def saved_at(self) -> set[str]:
        """The providers where the card may be charged once the shopper has gone."""
        if self.vault and (self.save_for or self.initiator != "shopper"):
            return set(self.tokens)
        return set(self.customers or ()) - set(self.encrypted_for or ())

    def repeats(self, earlier: "PaymentRequest") -> bool:
        """Whether the merchant sent the same request, ignoring the fields that we added."""
        ours = self.stored() if earlier.sealed else self.model_copy(update={"sealed": None})
        return ours.as_asked() == earlier.as_asked()

    def as_asked(self) -> dict[str, Any]:
        asked = dict(self) | {"details_id": None, "splits": as_asked(self.splits)}
        asked["sealed"] = self.sealed and dict(self.sealed) | {"key": None}
        if method := self.method:
            # We list the providers of a method without tokens, and they may have changed since.
            tokens = None if method.needs_no_token else self.tokens
            asked |= {"method": method.as_asked(), "tokens": tokens}
        if self.vault is None:
            return asked
        return asked | {"vault": self.vault.token, "tokens": None, "card": None}


class OperationRequest(Value):
    """What a capture or a refund may be asked with, apart from its amount."""

    splits: tuple[Split, ...] | None = None
    allow_negative: bool | None = None
    """The platform has said that this refund may overdraw those who pay for it."""
    reason: Sealed | None = None
    reference: Sealed | None = None
    keeps_hold: bool | None = None
    """This capture is not the final one."""
    capture_id: str | None = None
    """The one of several captures that this refund is of."""

    def as_asked(self) -> dict[str, Any]:
        return dict(self) | {"splits": as_asked(self.splits)}


PLAIN_OPERATION = OperationRequest()
