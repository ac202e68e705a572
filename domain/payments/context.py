"""The working context of a command on one payment, and the effects that it can ask for."""

from typing import Literal, NamedTuple

from domain.core.decision import Decision
from domain.core.events import Change
from domain.core.ids import book_of
from domain.core.policy import ProviderTerms
from domain.core.values import Duration, Instant
from domain.ledger.chart import AVAILABLE
from domain.ledger.entries import Entry
from domain.ledger.journal import balance_id, post
from domain.merchants.merchant import Merchant, MerchantProfile
from domain.operations.cases import CaseOpened, open_case
from domain.payments.attempt import (
    Attempt,
    AttemptApproved,
    AttemptDescribed,
    AttemptReversed,
    Send,
)
from domain.payments.payment import Payment
from domain.payments.state import PaymentState, is_surplus_charge
from domain.reserves.rolling import HeldPart, HeldParts
from domain.routing.platform import PLATFORM_ID, Platform
from domain.routing.traffic import CardKind, Priority
from domain.transfers.share import ShareDelivery
from domain.transfers.transfer import TransferDelivery

# These events can change a provider's receivable, so settlement needs their time.
_DATED = (AttemptApproved, AttemptDescribed, AttemptReversed)


class ProviderCall(NamedTuple):
    """A call to a provider, made only after the decision to make it is stored."""

    kind: Literal["send", "look_up"]
    attempt: Attempt
    decided_at: Instant
    timeout: Duration
    card: CardKind | None
    merchant: str


def payment_streams(payment_id: str) -> tuple[str, ...]:
    book = book_of(payment_id)
    return payment_id, book, balance_id(book), PLATFORM_ID


Effect = ProviderCall | PaymentState | TransferDelivery | ShareDelivery
"""What follows a stored decision: a call to a provider, a state to announce, or a delivery."""


class PaymentContext:
    """Loads a payment with its attempts, and records changes to them during one command."""

    __slots__ = (
        "book",
        "decision",
        "effective_at",
        "now",
        "payment",
        "policy",
        "priority",
        "state",
    )

    def __init__(
        self, decision: Decision, payment: Payment, priority: Priority = Priority.LIVE
    ) -> None:
        self.decision = decision
        self.now = decision.now
        self.effective_at = decision.now
        """The date of journal entries. A settlement line that reveals a change sets its own."""
        self.policy = decision.policy
        self.book = payment.book
        self.priority = priority
        if len(payment.attempts) > 1:
            decision.need(payment.attempts)
        attempts = [decision.get(attempt_id, Attempt) for attempt_id in payment.attempts]
        self.state = PaymentState(payment, tuple(attempts))
        self.payment = payment
        """Always that of `state`. Nearly every rule reads it, so it is no property."""

    @property
    def merchant(self) -> MerchantProfile:
        return self.decision.get(self.book, Merchant).profile

    @property
    def platform(self) -> Platform:
        return self.decision.get(PLATFORM_ID, Platform)

    @property
    def source(self) -> str:
        """The source of an entry that belongs to the payment's latest event."""
        return f"{self.payment.id}@{self.decision.version(self.payment.id)}"

    def record(self, event: Change[Payment]) -> None:
        self.payment = self.decision.record(self.payment.id, event)
        self.state = PaymentState(self.payment, self.state.attempts)

    def add(self, listing: Change[Payment], attempt: Attempt) -> Attempt:
        """Add a newly opened attempt, and record the payment's event that lists it."""
        self.payment = self.decision.record(self.payment.id, listing)
        self.state = PaymentState(self.payment, (*self.state.attempts, attempt))
        return attempt

    def record_attempt(self, attempt: Attempt, event: Change[Attempt]) -> Attempt:
        if type(event) in _DATED and "at" not in event.model_fields_set:
            event = event.model_copy(update={"at": self.effective_at})
        changed = self.decision.record(attempt.id, event)
        attempts = [changed if other.id == attempt.id else other for other in self.state.attempts]
        self.state = PaymentState(self.payment, tuple(attempts))
        return changed

    @property
    def held_part(self) -> HeldPart:
        payment = self.payment
        currency, terms = payment.request.currency, payment.requested.reserve
        return HeldPart(self.decision, payment.id, currency, terms, payment.id)

    @property
    def held(self) -> HeldPart | HeldParts:
        """All that the payment has in the rolling reserve."""
        hold = self.payment.hold
        return HeldParts(self.held_part, hold.own.settled) if hold else self.held_part

    def post(self, source: str, entry: Entry, at: Instant | None = None) -> None:
        """Post the entry for a change that is already recorded, and keep the reserve in step."""
        payment, at = self.payment, at or self.effective_at
        has_reserve = payment.requested.reserve and (payment.settled or payment.hold)
        if has_reserve and any(each.account == AVAILABLE for each in entry.debits):
            # Drawing first keeps the available balance from dipping between the two entries.
            self.held.follow(payment.reserve_basis, at)
        post(self.decision, self.book, source, entry, payment_id=payment.id, effective_at=at)
        if has_reserve:
            self.held.follow(payment.reserve_basis, at)

    def open_case(
        self,
        kind: str,
        attempt: Attempt,
        summary: str,
        *,
        amount: int | None = None,
        reopen: bool = False,
    ) -> None:
        opened = CaseOpened(
            kind=kind,
            subject=attempt.id,
            summary=summary,
            at=self.now,
            provider=attempt.provider,
            payment_id=self.payment.id,
            amount=amount or attempt.amount,
            currency=attempt.instruction.currency,
        )
        open_case(self.decision, self.book, opened, reopen=reopen)

    def is_surplus(self, authorization: Attempt) -> bool:
        """Whether money that it moves is not the merchant's, and so belongs in suspense."""
        payment = self.payment
        if authorization.id != payment.approval:
            return True
        # A capture that the provider retries after the payment has ended is surplus too.
        is_unearned = payment.captured_by is None or is_surplus_charge(payment, authorization)
        return payment.ending is not None and is_unearned

    def may_send(self, provider: str, priority: Priority) -> ProviderTerms | None:
        """Take a rate-limit permit, if the provider can be sent a money-moving request now."""
        terms = self.policy.providers.get(provider)
        mode = self.platform.mode(provider)
        if terms is None or mode == "off":
            return None
        return terms if self.take_permit(provider, priority, past_breaker=mode == "on") else None

    def take_permit(self, provider: str, priority: Priority, *, past_breaker: bool) -> bool:
        return self.decision.take_permit(
            provider, priority, past_breaker=past_breaker, merchant=self._owner
        )

    @property
    def _owner(self) -> str:
        """Sub-accounts draw on their parent's share of a provider, however many there are."""
        return self.decision.get(self.book, Merchant).parent_id or self.book

    def outage(self, provider: str) -> str | None:
        """Why the provider is unavailable, if it is. Its rate limit does not count as an outage."""
        if provider not in self.policy.providers:
            return "not_configured"
        mode = self.platform.mode(provider)
        if mode == "off":
            return "switched_off"
        closed = self.decision.traffic.health(provider, None, self.now).breaker == "closed"
        return None if closed or mode == "on" else "breaker_open"

    def is_down(self, provider: str) -> bool:
        return self.outage(provider) is not None

    def new_send(self, terms: ProviderTerms) -> Send:
        deadline = self.now + terms.timeout
        return Send(at=self.now, deadline=deadline, check_at=deadline + self.policy.check_first)

    def dispatch(self, kind: Literal["send", "look_up"], attempt: Attempt) -> None:
        timeout = self.policy.providers[attempt.provider].timeout
        call = ProviderCall(
            kind, attempt, self.now, timeout, self.payment.request.card, self._owner
        )
        self.decision.effects.append(call)
