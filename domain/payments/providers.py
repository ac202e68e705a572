"""Provider-neutral types for requests to a provider and for its responses and events.

Amounts here are ISO 4217 minor units and currencies are upper case; adapters convert both ways.
These values are stored in events, so they hold only tokens and codes, never a provider's free text.
"""

import re
from typing import Literal

from domain.core.sealed import Sealed
from domain.core.values import Instant, Value
from domain.payments.methods import MethodType

Action = Literal["authorize", "capture", "void", "refund"]
Initiator = Literal["shopper", "recurring", "unscheduled"]
DeclineKind = Literal["hard", "soft", "authenticate"]
Credential = Literal["card", "network_token"]

LOCAL_SHORTAGE = "local_shortage"
"""The code for a send that failed because this machine ran out of file descriptors or memory."""
SetupFault = Literal["credentials", "permissions", "payment_method", "raw_card_data", "account"]

NOT_CONFIRMED = "not_confirmed"
"""The code for an authorization that the provider has made but not run. It can be cancelled."""

REFUNDED_AS_SURPLUS = "refunded_as_surplus"
"""The code for an approval that we have since refunded as unwanted, perhaps in a log now lost."""

AWAITING_BANK = "awaiting_bank"
"""The code for a payment that is pending at the shopper's bank, as its method allows."""

# Codes for a send that the vault did not make, or did not report on.
VAULT_FAULT = "vault_"
CVC_GONE = "vault_cvc_gone"
CARD_GONE = "vault_unknown_token"
# Codes for a send that was not made because its checkout details could not be read.
DETAILS_UNAVAILABLE = "checkout_details_unavailable"
DETAILS_GONE = "checkout_details_gone"

KEY_TAKEN = "idempotency_error"
"""The code for a send that was refused because another request has used its idempotency key."""

_MARKED = re.compile(r"((?:pay|att|cap)_[0-9a-f]{32}.*)-s([0-9]{1,3})_([0-9]{1,3})")

_SEVERAL = re.compile(r"pay_[0-9a-f]{32}-[a-z0-9_]+-m[0-9]+")
_REMAINDER = re.compile(r"(?:pay|att)_[0-9a-f]{32}.*-x[0-9]+")

REVISION = 2
"""Raise it when an adapter changes the request that it builds for an authorization."""


class Instruction(Value):
    """Everything in a request to a provider, so that a resend is identical to the first send."""

    action: Action
    reference: str
    """The attempt's id: our reference at the provider and its idempotency key there."""
    payment_id: str
    amount: int
    currency: str
    endpoint: str
    """The provider's base URL and API version, as `Provider.endpoint` gave them."""
    account: str | None = None
    """The merchant's own account at the provider (its MID), or else the platform's."""

    approval_ref: str | None = None
    """For a capture, void or refund: the provider's id of the authorization."""

    token: str | None = None
    customer: str | None = None
    capture: bool = False
    """Capture at once if the provider can; an adapter may always place a hold instead."""
    initiator: Initiator = "shopper"
    save_for: Initiator | None = None
    """Save the card for later payments by this initiator."""
    network_transaction_id: str | None = None
    return_url: str | None = None
    challenge: bool = False
    """Ask for a 3-D Secure challenge even if the provider would not."""
    descriptor: str | None = None
    mcc: str | None = None

    method: MethodType | None = None
    """None for a card. If the method needs no token, `token` repeats this."""

    vaulted: Credential | None = None
    """Set if `token` is a vault token: the kind of credential that the vault substitutes."""
    cvc_until: Instant | None = None
    """Set if the request carries the CVC or cryptogram, which the vault forgets at this time."""
    key: str | None = None
    """The idempotency key, once `reference` can no longer serve as one."""

    encrypted: bool | None = None
    """Set if the card is new and in the checkout details. `token` is then only its digest."""
    details_id: str | None = None
    """The id of the checkout details, which are stored outside the log."""
    revision: int | None = None
    """`REVISION` when it was first sent, so that an upgrade does not change a resend."""
    order: str | None = None
    """Our id of the payment's order, encrypted by `mask_order`. It comes back after a loss."""
    split: int | None = None
    """The number of its splits. The provider keeps it, so a loss cannot make the payment plain."""
    sealed: dict[str, Sealed] | None = None
    """Fields that hold personal data, by name. They are opened only for a send."""
    payment_split: int | None = None
    """For a capture: the number of splits in its payment's request."""
    multiple_captures: bool | None = None
    """For an authorization that is to take several captures, and for each of those."""
    final: bool | None = None
    """For one of several captures: it is the last, so the rest of the hold can be released."""
    remainder: bool | None = None
    """For a void: a part has been captured, and only the rest is to be released."""

    @property
    def only_saves_card(self) -> bool:
        """It verifies and saves a card without a charge, or cancels that."""
        return self.amount == 0

    @property
    def marked_reference(self) -> str:
        """For a provider whose settlement files repeat our reference, but not our metadata."""
        if self.action != "capture" or not (self.split or self.payment_split):
            return self.reference
        return f"{self.reference}-s{self.payment_split or 0}_{self.split or 0}"


Outcome = Literal[
    # It was done: the card is authorized, or the capture, void or refund went through.
    "approved",
    # It ran and was declined. This holds for a resend too, since the key is the same.
    "declined",
    # The shopper must authenticate first.
    "requires_action",
    # The provider has it and will give the result later.
    "pending",
    # The authorization is no longer active: it was cancelled or it expired.
    "voided",
    # A capture or refund that the provider had accepted failed afterwards.
    "reversed",
    # This one send provably did not run, and may work later: no connection, 429, 401.
    "not_processed",
    # This one send provably did not run, and never will: the request itself is refused.
    "rejected",
    # It may or may not have run. From a lookup: the provider can't tell.
    "unknown",
    # From a lookup only: the provider has no trace of it at this moment.
    "absent",
]


class CaptureReport(Value):
    """What a provider has kept of one of several captures."""

    amount: int
    reference: str | None = None
    provider_ref: str | None = None
    splits: int = 0
    """How many splits it was asked with."""
    final: bool = False


class ProviderResponse(Value):
    """What a provider says about one attempt, in a response, a lookup or an event."""

    outcome: Outcome
    code: str | None = None
    """The provider's decline or error code, or ours for a transport fault, such as `timeout`."""
    decline: DeclineKind | None = None
    network_code: str | None = None
    """The card network's response code, such as Visa's `41`."""
    advice_code: str | None = None
    """The card network's merchant advice code, such as Mastercard's `03`."""
    outage: bool = False
    """The provider itself failed (no connection, a time-out, a reset, a 5xx): breakers count it."""
    setup_fault: SetupFault | None = None
    """What the operator has to change before this account can take such a request."""
    error_is_stored: bool | None = None
    """The provider keeps this error under the key, so a resend would only get it again."""
    new_key_is_safe: bool | None = None
    """With `absent`: the provider would refuse to do this twice, under whatever key."""
    final: bool | None = None
    """With `reversed`: false if the provider may try again by itself, true if it rules that out."""
    retried: bool | None = None
    """With `approved`: the provider says that this is its own retry of one that failed."""

    provider_ref: str | None = None
    """The provider's id of this authorization, capture, void or refund."""
    aliases: tuple[str, ...] = ()
    """Other ids that a settlement line may name it by: a charge, a balance transaction."""
    captured: int = 0
    """How much of the authorization is captured by now, where the provider says."""
    captures: tuple[CaptureReport, ...] | None = None
    """With several captures: ours among them, if `captured` is the provider's running total."""
    hold_ended: bool | None = None
    """With `captures`: nothing more can be captured."""
    single_capture: bool | None = None
    """Several captures were asked for, but this card allows only one."""
    expires_at: Instant | None = None
    next_action: str | None = None
    """JSON for the shopper's browser. It can hold a secret, so it is sealed before it is stored."""

    card_brand: str | None = None
    card_country: str | None = None
    network_transaction_id: str | None = None
    saved_token: str | None = None
    authentication: Literal["passed", "not_passed", "unreported"] | None = None
    """For an approved authorization: the result of 3-D Secure."""
    method: MethodType | None = None
    """How it was paid, unless by card. It counts only for a payment that the log has lost."""
    mandate: str | None = None
    """For a direct debit: the provider's id of its mandate."""

    def as_refunded_surplus(self) -> "ProviderResponse":
        return self.model_copy(update={"code": REFUNDED_AS_SURPLUS})

    @property
    def is_our_fault(self) -> bool:
        """Whether our machine or vault failed, which says nothing of the provider's health."""
        ours = VAULT_FAULT, LOCAL_SHORTAGE, DETAILS_GONE, DETAILS_UNAVAILABLE
        return self.code is not None and self.code.startswith(ours)


class SplitMarks(Value):
    """How many splits a payment's request and its capture had, as the provider has kept it."""

    request: int
    capture: int


def read_reference(reference: str | None) -> tuple[str | None, SplitMarks | None]:
    """The attempt's id in a `marked_reference`, and its marks if it has any."""
    if match := _MARKED.fullmatch(reference or ""):
        return match[1], SplitMarks(request=int(match[2]), capture=int(match[3]))
    return reference, None


def authorization_reference(
    payment_id: str, provider: str, number: int, *, several: bool, mark: str = ""
) -> str:
    """It is on every settlement line, so that after a loss it shows a hold of several captures."""
    return f"{payment_id}-{provider}-{'m' if several else mark}{number}"


def takes_several_captures(reference: str | None) -> bool:
    return _SEVERAL.fullmatch(reference or "") is not None


def remainder_reference(authorization_id: str, number: int) -> str:
    """Differs from a void's, since the provider reports both as a cancellation."""
    return f"{authorization_id}-x{number}"


def releases_remainder(reference: str | None) -> bool:
    return _REMAINDER.fullmatch(reference or "") is not None


class AttemptEvent(Value):
    """A provider's event about an authorization, capture, void or refund."""

    action: Action
    answer: ProviderResponse
    reference: str | None = None
    """Our reference as the provider has it. Absent on what was made in its own dashboard."""
    approval_ref: str | None = None
    """The provider's id of the authorization that this is, or acts on."""
    amount: int
    currency: str
    capture_reference: str | None = None
    """For a captured authorization: our reference for that capture."""
    order: str | None = None
    """For an authorization: `Instruction.order`, where the provider repeats it."""
    marks: SplitMarks | None = None
    """For an authorization or a capture, unless the provider cannot say."""


DisputeStatus = Literal["inquiry", "open", "under_review", "won", "lost"]


class DisputeMovement(Value):
    """One withdrawal or reinstatement of disputed funds."""

    key: str
    """The same in every event about this movement, and unique within its dispute."""
    amount: int
    """Positive when the provider takes money back from us, negative when it returns it."""
    aliases: tuple[str, ...] = ()
    """The provider's ids by which a settlement file may name this movement."""


class DisputeEvent(Value):
    dispute_ref: str
    reference: str | None = None
    """Our reference of the disputed authorization, where the provider repeats it."""
    approval_ref: str | None = None
    status: DisputeStatus
    stage: int
    """Increases as the dispute proceeds, so that a late event of an earlier stage is ignored."""
    amount: int
    currency: str
    reason: str | None = None
    respond_by: Instant | None = None
    movements: tuple[DisputeMovement, ...] = ()
    bars_refunds: bool | None = None
    """Set if the provider says that it refunds none of the charge, even the undisputed part."""


ProviderEvent = AttemptEvent | DisputeEvent
