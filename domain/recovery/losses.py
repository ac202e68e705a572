"""Recovering from lost writes: opening cases for them, and restoring their charges to the log."""

from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE, book_of, is_id
from domain.core.money import MAX_AMOUNT
from domain.merchants.merchant import Merchant
from domain.operations.cases import CaseOpened, case_id, close_case, open_case
from domain.payments.advance import advance
from domain.payments.attempt import OPEN, Attempt, AttemptAbandoned, Source, StrayChargeFound
from domain.payments.context import PaymentContext, payment_streams
from domain.payments.debits import release_delay
from domain.payments.ending import stop
from domain.payments.lost_shares import note_lost_request
from domain.payments.method_marks import read_mark
from domain.payments.methods import MethodType, method_named
from domain.payments.orders import holder_of, mask_order, recover_order
from domain.payments.payment import AttemptAdded, Payment, PaymentRequested
from domain.payments.provider_events import apply_authorization_response
from domain.payments.providers import (
    Instruction,
    ProviderResponse,
    SplitMarks,
    takes_several_captures,
)
from domain.payments.request import MethodChoice, PaymentRequest
from domain.payments.unknowns import next_check
from domain.routing.platform import PLATFORM_ID
from domain.settlement.external_payments import AttemptRecovered

VOID_WRITE = "void_write"


class LostWrite(NamedTuple):
    """One object's events that the old home region wrote and the new one never received."""

    subject: str
    events: int
    first_position: int
    last_position: int
    last_topic: str


@dataclass(frozen=True, kw_only=True)
class OpenLostWriteCases(Command[None]):
    """Open a case for each lost write. They go in the house book: the merchant may be lost too."""

    epoch: int
    kept_in: str
    released: bool
    writes: tuple[LostWrite, ...]

    def streams(self) -> tuple[str]:
        return (PLATFORM_ID,)

    def decide(self, decision: Decision) -> None:
        decision.need(case_id(HOUSE, VOID_WRITE, self._subject(each)) for each in self.writes)
        for write in self.writes:
            summary = (
                f"The old home wrote {write.events} events of {write.subject} that are not in the "
                f"log, the last a {write.last_topic}. They are in {self.kept_in}, from position "
                f"{write.first_position} to {write.last_position}."
            )
            opened = CaseOpened(
                kind=VOID_WRITE,
                subject=self._subject(write),
                summary=summary,
                at=decision.now,
                evidence=self.kept_in,
            )
            case = open_case(decision, HOUSE, opened)
            if not self.released:
                why = "Nobody was told of them, and no provider was called for them."
                close_case(decision, case.id, "never_released", why)

    def _subject(self, write: LostWrite) -> str:
        return f"{write.subject}@{self.epoch}"


def names_an_authorization(reference: str | None, provider: str) -> bool:
    """Whether this is the id that we give an authorization at this provider."""
    parts = (reference or "").split("-")
    is_numbered = parts[-1].removeprefix("m").isdecimal() or read_mark(reference) is not None
    named = len(parts) == 3 and parts[1] == provider and is_numbered
    return named and is_id(reference or "", "pay")


@dataclass(frozen=True, kw_only=True)
class RecoverCharge(Command[bool]):
    """Record an approval that a lost region obtained. Returns whether it was missing.

    If the payment was charged again meanwhile, this charge is a surplus and is voided or refunded.
    """

    attempt_id: str
    provider: str
    answer: ProviderResponse
    amount: int
    currency: str
    source: Source
    capture_reference: str | None = None
    order: str | None = None
    """`Instruction.order`, as the provider has it."""
    marks: SplitMarks | None = None
    undone: bool = False
    """The lost log refunded it as a surplus, so the payment must not adopt it."""
    held: bool = False
    """True if provider calls have been paused since the loss. Surpluses are recovered last."""
    checked: bool = False
    """The providers' charges from the lost time are all known, and the kept ones are booked."""

    @property
    def payment_id(self) -> str:
        return self.attempt_id.partition("-")[0]

    @property
    def method(self) -> MethodType | None:
        mark = read_mark(self.attempt_id)
        return mark.method if mark else self.answer.method

    @property
    def is_hold(self) -> bool:
        return not self.answer.captured and method_named(self.method).can_hold

    def streams(self) -> tuple[str, ...]:
        return (*payment_streams(self.payment_id), self.attempt_id)

    def decide(self, decision: Decision) -> bool:
        merchant = decision.find(book_of(self.payment_id), Merchant)
        terms, ref = decision.policy.providers.get(self.provider), self.answer.provider_ref
        if not (merchant and terms and ref and 0 < self.amount <= MAX_AMOUNT):
            return False
        if known := decision.find(self.attempt_id, Attempt):
            return self.undone and known.status in OPEN and self._refuse(decision, known)
        payment = decision.find(self.payment_id, Payment)
        is_lost, mark = payment is None, read_mark(self.attempt_id)
        if payment is None:
            # A recovered authorization waits for the merchant to capture it. At a provider without
            # lookups even automatic payments begin uncaptured, so that capture might never come.
            if self.is_hold and not terms.has_lookup:
                return False
            # The provider may still report the charge that was kept, and a payment that had ended
            # would refund it. Money that came late from a bank has no such other charge.
            if self.undone and (self.is_hold or not (self.checked or mark)):
                return False
            payment = decision.open(self.payment_id, self._requested(decision, merchant))
        context = PaymentContext(decision, payment)
        if is_lost and not self.undone:
            # Every capture of several is marked if it has splits, so no mark means none.
            unmarked = 0 if payment.hold and self.capture_reference else None
            marked = self.marks.request if self.marks else unmarked
            note_lost_request(context, mark.splits if mark else marked)
        if self.held and self._could_adopt(context):
            _abandon_earlier(context)
        instruction = Instruction(
            action="authorize",
            reference=self.attempt_id,
            payment_id=self.payment_id,
            amount=self._held(payment),
            currency=self.currency,
            endpoint=terms.endpoint,
            account=merchant.profile.provider_accounts.get(self.provider, terms.account),
            capture=not self.is_hold,
            method=payment.request.method_type or self.method,
        )
        opening: AttemptRecovered | StrayChargeFound
        if self._could_adopt(context) and not context.state.open_authorization:
            opening = AttemptRecovered(
                provider=self.provider, provider_ref=ref, instruction=instruction, at=context.now
            )
        else:
            opening = StrayChargeFound(
                provider=self.provider, instruction=instruction, at=context.now
            )
        listing = AttemptAdded(attempt_id=self.attempt_id)
        attempt = context.add(listing, decision.open(self.attempt_id, opening))
        apply_authorization_response(
            context, attempt, self.answer, self.source, self.capture_reference, self.marks
        )
        if self.undone and len(context.state.authorizations) == 1 and not payment.request.tokens:
            stop(context, "canceled", "voided_at_provider")
        if self.order and not payment.request.tokens:
            self._recover_order(context, self.order)
        advance(context)
        return True

    def _refuse(self, decision: Decision, attempt: Attempt) -> bool:
        """The log kept the attempt and lost its outcome. Record that before a webhook adopts it."""
        context = PaymentContext(decision, decision.get(self.payment_id, Payment))
        response = self.answer.as_refunded_surplus()
        apply_authorization_response(
            context, attempt, response, self.source, self.capture_reference
        )
        advance(context)
        return True

    def _recover_order(self, context: PaymentContext, order: str) -> None:
        # Whoever has the provider's dashboard can change what it repeats.
        if not is_id(order, "ord") or book_of(order) != context.book or context.payment.ending:
            return
        order = mask_order(context, order)
        holder = holder_of(context.decision, order)
        if self.held and holder and holder.request.tokens and not holder.captured:
            # It is from the backup, so the lost log had ended it before the order was paid again.
            earlier = PaymentContext(context.decision, holder)
            stop(earlier, "canceled", "order_has_payment")
            advance(earlier)
        recover_order(context, order)

    def _held(self, payment: Payment) -> int:
        """A settlement line has the amount of one capture, which may be one of several."""
        is_part = payment.hold is not None and self.source == "settlement"
        return max(self.amount, payment.request.amount) if is_part else self.amount

    def _could_adopt(self, context: PaymentContext) -> bool:
        payment = context.payment
        request = payment.request
        fits = (request.amount, request.currency) == (self._held(payment), self.currency)
        return fits and not (self.undone or payment.approval or payment.ending)

    def _requested(self, decision: Decision, merchant: Merchant) -> PaymentRequested:
        automatic = not (self.is_hold or is_id(self.capture_reference or "", "cap"))
        method = self.method
        several = takes_several_captures(self.attempt_id)
        return PaymentRequested(
            request=PaymentRequest(
                amount=self.amount,
                currency=self.currency,
                tokens={},
                capture="automatic" if automatic and not several else "manual",
                method=method and MethodChoice(type=method),
                multiple_captures=several or None,
            ),
            pricing=merchant.profile.pricing.only(self.currency),
            reserve=merchant.profile.reserve,
            at=decision.now,
            expires_at=decision.now,
            release_after=release_delay(decision.policy, method),
        )


def _abandon_earlier(context: PaymentContext) -> None:
    """Authorizations never overlap, so the lost log must have abandoned any open one."""
    for attempt in context.state.authorizations:
        if attempt.status in OPEN:
            abandoned = AttemptAbandoned(
                source="timer",
                answer=ProviderResponse(outcome="absent", code="followed_by_another"),
                due_at=next_check(context, attempt, "abandoned", 0),
            )
            context.record_attempt(attempt, abandoned)
