"""The Attempt aggregate: one instruction to one provider under one key, however often it is sent.

Authorizations, captures, voids and refunds are all attempts, because each has the same hard
problem: knowing whether it ran. The last three are called operations. An approval that the payment
does not want, such as a second one, is a surplus, and is voided or refunded.
"""

from typing import ClassVar, Literal, NamedTuple

from domain.core.events import Change, Opening
from domain.core.values import Instant, Value
from domain.payments.providers import AWAITING_BANK, Action, Instruction, ProviderResponse
from domain.payments.request import OperationRequest

AttemptStatus = Literal[
    # An operation that has provably not run, waiting to be sent.
    "queued",
    # Sent once, and not answered yet.
    "sent",
    # The outcome is unknown: it may have run.
    "unknown",
    # The provider has it, and will give the result later.
    "pending",
    "requires_action",
    "approved",
    "declined",
    # It provably did not run, and is not sent again.
    "not_sent",
    # An authorization that we stopped waiting for. If it turns out approved, it is surplus.
    "abandoned",
    "voided",
    "reversed",
]
OUTCOME_UNKNOWN = frozenset({"sent", "unknown"})
AT_PROVIDER = OUTCOME_UNKNOWN | {"pending"}
OPEN = AT_PROVIDER | {"queued", "requires_action"}

CARD_IDS = ("saved_token", "network_transaction_id")

# Codes for an attempt that an operator found had never run, and for one that an operator gave up.
NEVER_RAN = "settled_by_operator"
GIVEN_UP = "canceled_by_operator"

Source = Literal["send", "lookup", "webhook", "settlement", "operator", "timer"]


class Send(Value):
    """The timing of one request to the provider."""

    at: Instant
    deadline: Instant
    """No byte of the request may be sent after this."""
    check_at: Instant
    """When to look it up, if a crash loses the response."""


class Attempt(NamedTuple):
    id: str
    provider: str
    instruction: Instruction
    status: AttemptStatus
    created_at: Instant

    sends: int = 0
    first_sent_at: Instant = 0
    """The time of the earliest send that may have run. The key's lifetime counts from then."""
    deadline: Instant = 0
    due_at: Instant | None = None
    """When it is next sent if it is queued, and otherwise when it is next looked up."""
    checks: int = 0
    retries: int = 0
    alert_at: Instant | None = None
    escalated: bool = False
    parked: bool = False
    """Dead-lettered: an operation out of retries, or an approval that could not be undone."""
    left_standing: bool = False
    """An operator gave up undoing this unwanted approval, so it stays on the shopper's card."""
    challenged: bool = False
    details: str | None = None
    """The encrypted result of a 3-D Secure challenge."""

    answer: ProviderResponse | None = None
    """The provider's latest response."""
    provider_ref: str | None = None
    aliases: tuple[str, ...] = ()
    captured: int = 0

    approval: str | None = None
    """For an operation: the authorization that it acts on."""
    undoes: bool = False
    """Whether this operation voids or refunds an unwanted approval."""
    amount_was_given: bool = False
    fee_share: int = 0
    made_elsewhere: bool = False
    """Whether it was made outside this log, such as in the provider's dashboard."""

    cost: int | None = None
    preferred: tuple[str, ...] | None = None

    approved_at: Instant | None = None
    """When its money was booked. No settlement of it is dated before that."""
    reversed_at: Instant | None = None
    retry_until: Instant | None = None
    """Set while it is reversed and we wait for the provider to try it again."""
    earlier: tuple["Attempt", ...] = ()
    """Snapshots of this attempt from before each retry by its provider."""

    ref_was_typed: bool = False
    """An operator gave `provider_ref`, so it may be wrong."""
    by_hand: bool = False
    """Whether an operator set its status."""
    cleared: tuple[tuple[str, int], ...] = ()
    """What resolving each of its cases took out of suspense, by the entry's source."""
    asked: OperationRequest | None = None
    credited_at: Instant | None = None
    """For a direct debit: when a settlement line credited it, although it was not collected."""
    credit_reversed_at: Instant | None = None

    @property
    def awaits_bank(self) -> bool:
        """It is pending at the shopper's bank. That is no unknown outcome until it is overdue."""
        return self.status == "pending" and self.code == AWAITING_BANK and not self.escalated

    @property
    def is_left_unresolved(self) -> bool:
        """An operator gave up undoing it, and its case is not resolved yet."""
        return self.left_standing and self.status == "approved" and not self.cleared

    @property
    def is_booked_by_hand(self) -> bool:
        """An operator said that it moved money, and may have been wrong."""
        if not (self.by_hand and self.sends and self.status == "approved"):
            return False
        return self.action in ("capture", "refund") or bool(self.answer and self.answer.captured)

    @property
    def is_taken_back(self) -> bool:
        """An operator booked it in error, and has reversed that."""
        return self.by_hand and self.status == "reversed"

    @property
    def releases_remainder(self) -> bool:
        return bool(self.instruction.remainder)

    @property
    def capture_id(self) -> str | None:
        """For a refund: the one of several captures that it names."""
        return self.asked.capture_id if self.asked else None

    @property
    def action(self) -> Action:
        return self.instruction.action

    @property
    def amount(self) -> int:
        return self.instruction.amount

    @property
    def source(self) -> str:
        """The source of its journal entries. Each retry by the provider is booked afresh."""
        return f"{self.id}/{len(self.earlier) + 1}" if self.earlier else self.id

    @property
    def is_unfinished(self) -> bool:
        return self.status in OPEN or self.retry_until is not None

    @property
    def payment_id(self) -> str:
        return self.instruction.payment_id

    @property
    def code(self) -> str | None:
        return self.answer.code if self.answer else None


class AttemptStarted(Opening[Attempt]):
    """An authorization, together with its first send."""

    topic = "attempt.started.v1"

    provider: str
    instruction: Instruction
    send: Send
    cost: int | None = None
    """The provider's fee by its contract, should it approve."""
    preferred: tuple[str, ...] | None = None
    """The providers at which an approval is not a failover. None means just this provider."""

    def open(self, stream: str) -> Attempt:
        send = self.send
        return Attempt(
            stream,
            self.provider,
            self.instruction,
            "sent",
            send.at,
            sends=1,
            first_sent_at=send.at,
            deadline=send.deadline,
            due_at=send.check_at,
            cost=self.cost,
            preferred=self.preferred,
        )


class OperationOpened(Opening[Attempt]):
    topic = "attempt.operation_opened.v1"

    provider: str
    instruction: Instruction
    at: Instant
    approval: str
    undoes: bool = False
    amount_was_given: bool = False
    fee_share: int = 0
    made_elsewhere: bool = False
    """It was made directly at the provider, so it is never sent."""
    asked: OperationRequest | None = None

    def open(self, stream: str) -> Attempt:
        return Attempt(
            stream,
            self.provider,
            self.instruction,
            "pending" if self.made_elsewhere else "queued",
            self.at,
            due_at=None if self.made_elsewhere else self.at,
            approval=self.approval,
            undoes=self.undoes,
            amount_was_given=self.amount_was_given,
            fee_share=self.fee_share,
            made_elsewhere=self.made_elsewhere,
            asked=self.asked,
        )


class StrayChargeFound(Opening[Attempt]):
    """The provider approved one of our references twice, despite the idempotency key."""

    topic = "attempt.stray_charge_found.v1"

    provider: str
    instruction: Instruction
    at: Instant

    def open(self, stream: str) -> Attempt:
        return Attempt(stream, self.provider, self.instruction, "abandoned", self.at)


class AttemptSent(Change[Attempt]):
    topic = "attempt.sent.v1"

    send: Send
    details: str | None = None
    endpoint: str | None = None
    """Set if the provider's endpoint has changed since the operation was queued."""
    key: str | None = None
    """Set if it goes under a new idempotency key from this send on."""

    def apply(self, attempt: Attempt) -> Attempt:
        resend = attempt.status in OUTCOME_UNKNOWN
        instruction = attempt.instruction
        if self.endpoint:
            instruction = instruction.model_copy(update={"endpoint": self.endpoint})
        if self.key:
            instruction = instruction.model_copy(update={"key": self.key})
        return attempt._replace(
            instruction=instruction,
            status="unknown" if resend else "sent",
            sends=attempt.sends + 1,
            first_sent_at=attempt.first_sent_at if resend else self.send.at,
            deadline=self.send.deadline,
            due_at=self.send.check_at,
            details=self.details or attempt.details,
        )


class AttemptChecked(Change[Attempt]):
    """Recorded before a lookup is made, so that a crash only delays the next lookup."""

    topic = "attempt.checked.v1"

    next_at: Instant | None = None

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(checks=attempt.checks + 1, due_at=self.next_at)


class ResponseRecorded(Change[Attempt]):
    """The base of the events that record a provider's response and the resulting status."""

    status: ClassVar[AttemptStatus]

    source: Source
    answer: ProviderResponse
    due_at: Instant | None = None
    alert_at: Instant | None = None

    def apply(self, attempt: Attempt) -> Attempt:
        response = self.answer
        is_renamed = response.provider_ref not in (None, attempt.provider_ref)
        return attempt._replace(
            ref_was_typed=self.source == "operator" if is_renamed else attempt.ref_was_typed,
            by_hand=self.source == "operator",
            status=self.status,
            answer=response,
            provider_ref=response.provider_ref or attempt.provider_ref,
            aliases=_merged(attempt.aliases, response.aliases),
            captured=max(attempt.captured, response.captured),
            due_at=self.due_at,
            alert_at=self.alert_at,
            checks=attempt.checks if attempt.status == self.status else 0,
            parked=False,
            challenged=attempt.challenged or self.status == "requires_action",
        )


class AttemptApproved(ResponseRecorded):
    topic = "attempt.approved.v1"
    status = "approved"

    at: Instant | None = None

    def apply(self, attempt: Attempt) -> Attempt:
        return super().apply(attempt)._replace(approved_at=self.at)


class AttemptDeclined(ResponseRecorded):
    topic = "attempt.declined.v1"
    status = "declined"


class AttemptUnanswered(ResponseRecorded):
    topic = "attempt.unanswered.v1"
    status = "unknown"


class AttemptAccepted(ResponseRecorded):
    topic = "attempt.accepted.v1"
    status = "pending"


class AttemptChallenged(ResponseRecorded):
    topic = "attempt.challenged.v1"
    status = "requires_action"


class AttemptNotSent(ResponseRecorded):
    topic = "attempt.not_sent.v1"
    status = "not_sent"


class AttemptAbandoned(ResponseRecorded):
    topic = "attempt.abandoned.v1"
    status = "abandoned"


class AttemptVoided(ResponseRecorded):
    topic = "attempt.voided.v1"
    status = "voided"


class AttemptReversed(ResponseRecorded):
    topic = "attempt.reversed.v1"
    status = "reversed"

    at: Instant | None = None
    retry_until: Instant | None = None

    def apply(self, attempt: Attempt) -> Attempt:
        return super().apply(attempt)._replace(reversed_at=self.at, retry_until=self.retry_until)


class AttemptDescribed(Change[Attempt]):
    """New details of an approved attempt: more ids, its card's ids, or a captured amount."""

    topic = "attempt.described.v1"

    aliases: tuple[str, ...] = ()
    captured: int = 0
    saved_token: str | None = None
    network_transaction_id: str | None = None
    at: Instant | None = None

    def apply(self, attempt: Attempt) -> Attempt:
        attempt = attempt._replace(aliases=_merged(attempt.aliases, self.aliases))
        if attempt.answer and (self.saved_token or self.network_transaction_id):
            card = self.model_dump(include=set(CARD_IDS), exclude_none=True)
            attempt = attempt._replace(answer=attempt.answer.model_copy(update=card))
        if not self.captured:
            return attempt
        # Money has moved, so any undoing starts again, even if it was thought to be voided.
        return attempt._replace(
            status="approved",
            captured=self.captured,
            parked=False,
            left_standing=False,
            approved_at=self.at,
        )


class OperationRequeued(Change[Attempt]):
    topic = "attempt.operation_requeued.v1"

    code: str | None = None
    until: Instant
    retries: int

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(
            status="queued", due_at=self.until, retries=self.retries, parked=False
        )


class AttemptParked(Change[Attempt]):
    topic = "attempt.parked.v1"

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(parked=True, due_at=None)


class AttemptUnparked(Change[Attempt]):
    """A dead letter is released, either to be tried again or to be left as it is."""

    topic = "attempt.unparked.v1"

    due_at: Instant | None = None
    leave_standing: bool = False

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(
            parked=False, retries=0, due_at=self.due_at, left_standing=self.leave_standing
        )


class AttemptEscalated(Change[Attempt]):
    topic = "attempt.escalated.v1"

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(escalated=True, alert_at=None)


class ProviderRefCorrected(Change[Attempt]):
    """The id that an operator typed, or left out, is replaced."""

    topic = "attempt.provider_ref_corrected.v1"

    provider_ref: str
    was: str | None = None
    typed: bool = False

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(provider_ref=self.provider_ref, ref_was_typed=self.typed)


class OperationRedirected(Change[Attempt]):
    """A queued operation follows the corrected id of its authorization."""

    topic = "attempt.operation_redirected.v1"

    approval_ref: str

    def apply(self, attempt: Attempt) -> Attempt:
        changes = {"approval_ref": self.approval_ref}
        return attempt._replace(instruction=attempt.instruction.model_copy(update=changes))


class SuspenseCleared(Change[Attempt]):
    """Resolving a case took this much of an unwanted approval out of suspense."""

    topic = "attempt.suspense_cleared.v1"

    source: str
    amount: int

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(cleared=(*attempt.cleared, (self.source, self.amount)))


def _merged(known: tuple[str, ...], added: tuple[str, ...]) -> tuple[str, ...]:
    return (*known, *(alias for alias in added if alias not in known)) if known else added
