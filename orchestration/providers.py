"""The contract that every provider adapter keeps."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from domain.core.policy import MethodTerms
from domain.core.values import Duration, Instant
from domain.payments.providers import Instruction, ProviderEvent, ProviderResponse
from orchestration.checkout_details import CheckoutDetails
from orchestration.disputes import DisputeClient


class Call(NamedTuple):
    """One send of an instruction, or one lookup of it."""

    instruction: Instruction
    timeout: Duration
    """The limit for the whole call. No byte of a request that moves money is sent after it."""
    first_sent_at: Instant
    last_deadline: Instant
    provider_ref: str | None = None
    details: Mapping[str, str] | None = None
    """The result of a 3-D Secure challenge. If set, it is sent instead of the instruction."""
    checkout: CheckoutDetails | None = None
    """The checkout details that the instruction's `details_id` refers to."""
    card: Mapping[str, str] | None = None
    """The encrypted fields in `checkout` that are for this provider."""


class RawEvent(NamedTuple):
    """One event from a provider, verified but not yet parsed, as the inbox stores it."""

    id: str
    """Equal in every redelivery, and different whenever the provider says something new."""
    type: str
    subject: str
    """The provider's id of the payment. Events with one subject are processed one at a time."""
    payload: bytes
    reference: str | None = None
    """Our id in it, if any. It picks the shard that stores the event, and is not kept apart."""


class Finding(NamedTuple):
    """The result of one check of a provider's configuration."""

    ok: bool
    check: str
    detail: str


class BadSignatureError(Exception):
    """A delivery that is not provably the provider's. The message never quotes it."""


class UnreadableWebhookError(Exception):
    """A correctly signed event that cannot be parsed, so retrying is useless."""


class ProviderUnreachableError(Exception):
    """A read failed for a reason that may pass."""


class Provider(Protocol):
    @property
    def endpoint(self) -> str:
        """Base URL and API version. A key means nothing at another endpoint."""

    @property
    def account(self) -> str | None:
        """The account that is used for merchants without one of their own."""

    @property
    def has_lookup(self) -> bool:
        """Whether `look_up`, `list_events` and `list_objects` can read from the provider."""

    @property
    def retries_failures(self) -> bool:
        """Whether it may itself try again a capture or refund that it has reported as failed."""

    @property
    def has_final_capture(self) -> bool:
        """Whether one of several captures can say that it is the last, and release the rest."""

    @property
    def saves_vault_cards(self) -> bool:
        """Whether it can verify a card from the vault without a charge."""

    @property
    def key_lifetime(self) -> Duration:
        """How long after the first send a resend with the same key is safe."""

    def cannot_carry(self, amount: int, currency: str) -> str | None:
        """A code that says why this amount cannot be sent exactly, if it cannot."""

    @property
    def takes_checkout_details(self) -> bool:
        """Whether it is sent encrypted cards and the shopper's details."""

    @property
    def methods(self) -> Mapping[str, MethodTerms]:
        """The payment methods that it can send, with its provider's limits on each."""

    @property
    def credited_early(self) -> frozenset[str]:
        """The methods whose payments its reports list while the bank may still refuse them."""

    def cannot_charge(self, token: str | None, customer: str | None) -> str | None:
        """A code that says why this card cannot be charged. An encrypted card has no token."""

    @property
    def disputes(self) -> DisputeClient: ...

    async def send(self, call: Call) -> ProviderResponse:
        """Make the request exactly once, with no retry. Failures are returned, not raised."""

    async def look_up(self, call: Call) -> ProviderResponse:
        """Read an instruction's status, moving no money. It may be `absent` or `unknown`."""

    def verify(self, body: bytes, headers: Mapping[str, str], now: Instant) -> Sequence[RawEvent]:
        """Verify a webhook and split it into events. Header names are lower case."""

    def parse(self, raw_event: RawEvent) -> Sequence[ProviderEvent]:
        """Parse the event, with no I/O. An event type that we do not use gives nothing."""

    async def confirm(self, raw_event: RawEvent) -> Sequence[ProviderEvent]:
        """Fetch the current state of the event's object. Without lookups, just parse the event."""

    def list_events(self, since: Instant, until: Instant) -> AsyncIterator[RawEvent]:
        """List the relevant events of a period, as webhooks would have delivered them."""

    def list_objects(self, since: Instant, until: Instant) -> AsyncIterator[ProviderEvent]:
        """List the current state of the payments, refunds and disputes created in a period."""

    async def check(self) -> Sequence[Finding]:
        """Try the address, the credentials and the settings without moving money."""

    async def close(self) -> None: ...
