"""The commands with which an operator fixes a payment that is stuck."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.refusals import conflict, invalid, not_found
from domain.operations.cases import case_id, close_case
from domain.operations.consequences import Consequences, consequences
from domain.operations.wording import spaced
from domain.payments.advance import advance
from domain.payments.attempt import (
    GIVEN_UP,
    NEVER_RAN,
    Attempt,
    AttemptAbandoned,
    AttemptDeclined,
    AttemptReversed,
    AttemptUnparked,
)
from domain.payments.cards import DO_NOT_RETRY
from domain.payments.context import PaymentContext, payment_streams
from domain.payments.ending import stop
from domain.payments.operations import open_operation, withdraw
from domain.payments.payment import OperatorActed, Payment, PaymentQueued
from domain.payments.provider_ids import correct_provider_ref
from domain.payments.providers import ProviderResponse
from domain.payments.responses import apply_response
from domain.payments.results import CONFLICT, capture_reversed, surplus_reversed
from domain.payments.state import PaymentState, is_surplus_charge
from domain.payments.unknowns import next_check
from domain.settlement.gaps import cancel_out
from domain.settlement.items import CAPTURES, REFUNDS, items_of, settlement_of

ManualOutcome = Literal["approved", "declined", "not_done"]
DeclinedAs = Literal["hard", "do_not_retry", "soft", "authenticate"]
"""A provider's kinds of decline, and `do_not_retry` for a lost, stolen or closed card."""


class ActionResult(NamedTuple):
    """The payment after an operator's action, and what the action caused."""

    state: PaymentState
    consequences: Consequences


def action_result(decision: Decision, state: PaymentState) -> ActionResult:
    """Describe a decision, with the entries that follow if providers approve what it sends."""
    follows = consequences(decision)
    for attempt in state.attempts:
        is_just_sent = attempt.status == "sent" and attempt.id in decision.changed
        if is_just_sent and attempt.action in ("capture", "refund"):
            trial = decision.dry_run()
            context = PaymentContext(trial, state.payment)
            apply_response(context, attempt, ProviderResponse(outcome="approved"), "send")
            later = (
                each._replace(effective_at=None, awaits=attempt.provider)
                for each in consequences(trial).entries
            )
            follows = follows.then(Consequences(entries=tuple(later)))
    return ActionResult(
        state, follows.noting(f"The payment's status is then “{spaced(state.status)}”.")
    )


@dataclass(frozen=True, kw_only=True)
class OperatorCommand(Command[ActionResult]):
    payment_id: str
    dry_run: bool = False

    def streams(self) -> tuple[str, ...]:
        return payment_streams(self.payment_id)

    def act(self, context: PaymentContext) -> None:
        raise NotImplementedError

    def decide(self, decision: Decision) -> ActionResult:
        if self.dry_run:
            decision = decision.dry_run()
        payment = decision.find(self.payment_id, Payment)
        if payment is None:
            raise not_found("payment")
        context = PaymentContext(decision, payment)
        self.act(context)
        return action_result(decision, advance(context))


@dataclass(frozen=True, kw_only=True)
class DeadLetterCommand(OperatorCommand):
    why: str

    def parked(self, context: PaymentContext, action: str) -> list[Attempt]:
        if not context.state.is_dead_letter:
            raise conflict("not_a_dead_letter", "Nothing of this payment is a dead letter.")
        context.record(OperatorActed(action=action, why=self.why))
        return [attempt for attempt in context.state.attempts if attempt.parked]


@dataclass(frozen=True, kw_only=True)
class RedriveDeadLetter(DeadLetterCommand):
    """Try again with a full set of retries. An operation keeps its key."""

    def act(self, context: PaymentContext) -> None:
        parked, wait = self.parked(context, "redrive"), context.payment.wait
        if context.payment.parked and wait:
            context.record(
                PaymentQueued(providers=wait.providers, until=context.now, rounds=0, retries=0)
            )
        for attempt in parked:
            due_at = context.now if attempt.status == "queued" else None
            context.record_attempt(attempt, AttemptUnparked(due_at=due_at))


@dataclass(frozen=True, kw_only=True)
class CancelDeadLetter(DeadLetterCommand):
    """Give up only the dead-lettered work, which has provably not run."""

    void: bool = False
    """With a capture: also cancel its payment, which releases the hold."""

    def act(self, context: PaymentContext) -> None:
        parked = self.parked(context, "cancel")
        if self.void and not any(attempt.action == "capture" for attempt in parked):
            raise conflict("not_a_capture", "Only giving up a capture can also void its hold.")
        for attempt in parked:
            if attempt.action != "authorize":
                withdraw(context, attempt, GIVEN_UP)
            if attempt.action == "authorize" or (attempt.undoes and not attempt.releases_remainder):
                authorization = context.state.attempt(attempt.approval or attempt.id)
                context.record_attempt(authorization, AttemptUnparked(leave_standing=True))
                summary = (
                    "An operator gave up voiding an authorization that the payment does not need."
                )
                context.open_case("undo_failed", authorization, summary, reopen=True)
        if context.payment.parked or self.void:
            stop(context, "canceled", GIVEN_UP)


@dataclass(frozen=True, kw_only=True)
class AttemptCommand(OperatorCommand):
    attempt_id: str
    evidence: str

    def attempt(self, context: PaymentContext, action: str) -> Attempt:
        if self.attempt_id not in context.payment.attempts:
            raise not_found("attempt")
        if not self.evidence.strip():
            raise invalid("evidence_required", "Say what shows this outcome.", "evidence")
        context.record(OperatorActed(action=action, why=self.evidence))
        return context.state.attempt(self.attempt_id)


def require_unknown(attempt: Attempt, outcome: ManualOutcome) -> None:
    """Require an unknown outcome, or the correction of one that an operator booked as done."""
    is_correction = attempt.is_booked_by_hand and outcome != "approved"
    if attempt.status not in ("unknown", "pending") and not is_correction:
        raise conflict(
            "not_unknown", f"Its outcome is not unknown: it is {spaced(attempt.status)}."
        )


@dataclass(frozen=True, kw_only=True)
class ResolveUnknownOutcome(AttemptCommand):
    """Record an attempt's outcome by hand, from evidence such as the provider's dashboard."""

    outcome: ManualOutcome
    provider_ref: str | None = None
    captured: int = 0
    decline: DeclinedAs | None = None
    """For a declined authorization. Without one it is `hard`, so no other provider is asked."""
    confirmed: ProviderResponse | None = None
    """The provider's own response, if a lookup agrees with the operator. It has more detail."""

    def act(self, context: PaymentContext) -> None:
        attempt = self.attempt(context, f"settle_{self.outcome}")
        require_unknown(attempt, self.outcome)
        if context.now <= attempt.deadline:
            raise conflict("send_in_flight", "It is being sent again just now. Try again shortly.")
        self._refuse_contradictions(attempt)
        if attempt.is_booked_by_hand:
            _reverse_manual_booking(context, attempt)
            return
        if self.outcome == "not_done":
            _never_ran(context, attempt)
            return
        response = self._approval(attempt) if self.outcome == "approved" else self._decline(attempt)
        if self.confirmed and self.decline == "do_not_retry":
            apply_response(
                context, attempt, self.confirmed.model_copy(update={"code": DO_NOT_RETRY}), "lookup"
            )
        else:
            apply_response(
                context,
                attempt,
                self.confirmed or response,
                "lookup" if self.confirmed else "operator",
            )

    def _refuse_contradictions(self, attempt: Attempt) -> None:
        if self.decline and (self.outcome, attempt.action) != ("declined", "authorize"):
            detail = "Only a declined authorization has a kind of decline."
            raise invalid("invalid_request", detail, "decline")
        if self.captured and self.outcome != "approved":
            raise invalid("invalid_request", "Only an approval can be captured.", "captured")
        known = attempt.provider_ref
        # A provider may give a challenged payment its lasting id only once the challenge is over.
        if known and self.provider_ref not in (None, known) and not attempt.challenged:
            detail = f"{attempt.provider} has already given it the id {known}."
            raise invalid("wrong_provider_ref", detail, "provider_ref")

    def _approval(self, attempt: Attempt) -> ProviderResponse:
        named = self.provider_ref or attempt.provider_ref or self.confirmed
        if attempt.action == "authorize" and not named:
            detail = "Without the provider's id, the approval could not be captured or refunded."
            raise invalid("provider_ref_required", detail, "provider_ref")
        if not 0 <= self.captured <= attempt.amount:
            raise invalid("invalid_amount", "More cannot be captured than was asked.", "captured")
        return ProviderResponse(
            outcome="approved", provider_ref=self.provider_ref, captured=self.captured
        )

    def _decline(self, attempt: Attempt) -> ProviderResponse:
        if self.decline == "do_not_retry":
            return ProviderResponse(outcome="declined", code=DO_NOT_RETRY, decline="hard")
        kind = (self.decline or "hard") if attempt.action == "authorize" else None
        return ProviderResponse(outcome="declined", code="declined_per_operator", decline=kind)


def _reverse_manual_booking(context: PaymentContext, attempt: Attempt) -> None:
    """Reverse the attempt's entries as a failure at the provider would, fees included."""
    surplus_of = attempt.approval if attempt.action == "capture" else None
    items = [
        item
        for item in items_of(context.state)
        if item.kind in (*CAPTURES, *REFUNDS) and item.attempt.id in (attempt.id, surplus_of)
    ]
    if any(settlement_of(context.payment, item) for item in items):
        detail = "A settlement line has confirmed it, or resolving a case has booked it."
        raise conflict("already_settled", detail)
    response = ProviderResponse(outcome="reversed", code="reversed_by_operator", final=True)
    if attempt.action != "authorize":
        apply_response(context, attempt, response, "operator")
    elif is_surplus_charge(context.payment, attempt):
        surplus_reversed(context, attempt, "operator")
    else:
        reversal = AttemptReversed(source="operator", answer=response)
        capture_reversed(context, context.record_attempt(attempt, reversal))
    for item in items:
        # No settlement line will come for the entry, or for its reversal.
        cancel_out(context, item)
    conflict_id = case_id(context.book, CONFLICT, attempt.id)
    close_case(context.decision, conflict_id, "resolved", "An operator reversed it.")


def _never_ran(context: PaymentContext, attempt: Attempt) -> None:
    """Record that an attempt never ran. It was not declined, so automatic work is retried."""
    if attempt.action == "authorize":
        absent = ProviderResponse(outcome="absent", code=NEVER_RAN)
        watch_at = next_check(context, attempt, "abandoned", 0)
        context.record_attempt(
            attempt, AttemptAbandoned(source="operator", answer=absent, due_at=watch_at)
        )
        return
    response, payment = ProviderResponse(outcome="declined", code=NEVER_RAN), context.payment
    authorization = context.state.attempt(attempt.approval or "")
    is_wanted = authorization.status == "approved" and not (payment.ending or payment.captured_by)
    if attempt.action == "capture" and payment.request.capture == "automatic" and is_wanted:
        context.record_attempt(attempt, AttemptDeclined(source="operator", answer=response))
        # Under a new key, since the old one may keep the error that made it unknown.
        open_operation(context, authorization, "capture", attempt.amount)
    else:
        apply_response(context, attempt, response, "operator")


@dataclass(frozen=True, kw_only=True)
class CorrectProviderRef(AttemptCommand):
    """Replace the id that an operator typed when resolving an unknown outcome."""

    provider_ref: str
    is_confirmed: bool = False

    def act(self, context: PaymentContext) -> None:
        attempt = self.attempt(context, "correct_provider_ref")
        if not attempt.ref_was_typed:
            raise conflict("not_typed", "Only an id that an operator typed can be corrected.")
        if self.provider_ref == attempt.provider_ref:
            raise conflict("unchanged", "It has that id already.")
        correct_provider_ref(context, attempt, self.provider_ref, typed=not self.is_confirmed)
