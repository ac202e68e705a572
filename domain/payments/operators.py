"""What an operator can do about a payment that has stopped moving by itself."""

from dataclasses import dataclass
from typing import Literal

from domain.decision import Decision
from domain.payments.advance import advance
from domain.payments.answers import hear
from domain.payments.attempt import Attempt, AttemptAbandoned, AttemptUnparked
from domain.payments.commands import PaymentCommand, Reply
from domain.payments.desk import Desk
from domain.payments.ending import stop
from domain.payments.operations import withdraw
from domain.payments.payment import OperatorActed, PaymentQueued
from domain.payments.unknowns import next_check
from domain.providers import Answer
from domain.refusals import conflict, invalid, not_found


@dataclass(frozen=True, kw_only=True)
class DeadLetterCommand(PaymentCommand):
    why: str

    def parked(self, decision: Decision, action: str) -> tuple[Desk, list[Attempt]]:
        desk = self.desk(decision)
        if not desk.file.is_dead_letter:
            raise conflict("not_a_dead_letter", "Nothing of this payment is a dead letter.")
        desk.record(OperatorActed(action=action, why=self.why))
        return desk, [attempt for attempt in desk.file.attempts if attempt.parked]


@dataclass(frozen=True, kw_only=True)
class RedriveDeadLetter(DeadLetterCommand):
    """Try again with a full set of retries. An operation keeps its key."""

    def decide(self, decision: Decision) -> Reply:
        desk, parked = self.parked(decision, "redrive")
        wait = desk.payment.wait
        if desk.payment.parked and wait:
            desk.record(
                PaymentQueued(providers=wait.providers, until=desk.now, rounds=0, retries=0)
            )
        for attempt in parked:
            due_at = desk.now if attempt.status == "queued" else None
            desk.note(attempt, AttemptUnparked(due_at=due_at))
        return Reply(advance(desk))


@dataclass(frozen=True, kw_only=True)
class CancelDeadLetter(DeadLetterCommand):
    """Give up. Only what provably has not run can be a dead letter, so this is always safe."""

    def decide(self, decision: Decision) -> Reply:
        desk, parked = self.parked(decision, "cancel")
        give_up = desk.payment.parked
        for attempt in parked:
            if attempt.action != "authorize":
                withdraw(desk, attempt, "canceled_by_operator")
                give_up |= attempt.action == "capture" and desk.payment.request.capture != "manual"
            if attempt.action == "authorize" or attempt.undoes:
                authorization = desk.file.attempt(attempt.approval or attempt.id)
                desk.note(authorization, AttemptUnparked(leave_standing=True))
                summary = "An operator left an unwanted approval standing."
                desk.open_case("undo_failed", authorization, summary)
        if give_up:
            stop(desk, "canceled", "canceled_by_operator")
        return Reply(advance(desk))


@dataclass(frozen=True, kw_only=True)
class SettleUnknown(PaymentCommand):
    """Say what became of an attempt, from evidence such as the provider's own dashboard."""

    attempt_id: str
    outcome: Literal["approved", "not_done"]
    evidence: str
    provider_ref: str | None = None
    captured: int = 0

    def decide(self, decision: Decision) -> Reply:
        desk = self.desk(decision)
        if self.attempt_id not in desk.payment.attempts:
            raise not_found("attempt")
        attempt = desk.file.attempt(self.attempt_id)
        if attempt.status not in ("unknown", "pending"):
            raise conflict("not_unknown", f"The attempt is {attempt.status}.")
        if desk.now <= attempt.deadline:
            raise conflict("send_in_flight", "A send of it is still in flight. Try again shortly.")
        if not self.evidence.strip():
            raise invalid("evidence_required", "Say what shows this outcome.", "evidence")
        desk.record(OperatorActed(action=f"settle_{self.outcome}", why=self.evidence))
        if self.outcome == "approved":
            hear(desk, attempt, self._approval(attempt), "operator")
        elif attempt.action == "authorize":
            absent = Answer(outcome="absent", code="settled_by_operator")
            watch_at = next_check(desk, attempt, "abandoned", 0)
            desk.note(attempt, AttemptAbandoned(source="operator", answer=absent, due_at=watch_at))
        else:
            hear(desk, attempt, Answer(outcome="declined", code="settled_by_operator"), "operator")
        return Reply(advance(desk))

    def _approval(self, attempt: Attempt) -> Answer:
        if attempt.action == "authorize" and not (self.provider_ref or attempt.provider_ref):
            detail = "Without the provider's id, the approval could not be captured or refunded."
            raise invalid("provider_ref_required", detail, "provider_ref")
        if not 0 <= self.captured <= attempt.amount:
            raise invalid("invalid_amount", "More cannot be captured than was asked.", "captured")
        return Answer(outcome="approved", provider_ref=self.provider_ref, captured=self.captured)
