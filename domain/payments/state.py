"""A payment together with its attempts: what the merchant sees, and what work is still due."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from domain.core.values import MINUTE, Instant
from domain.payments.attempt import AT_PROVIDER, GIVEN_UP, OPEN, Attempt
from domain.payments.payment import Payment
from domain.risk.screening import Screening
from domain.routing.traffic import Priority

PaymentStatus = Literal[
    "pending", "requires_action", "authorized", "captured", "canceled", "failed", "needs_attention",
    "saved",
]  # fmt: skip
OperationStatus = Literal["pending", "succeeded", "failed"]

# A capture that is briefly delayed by a rate limit is no reason to authorize again.
_STUCK_CAPTURE_AGE = 5 * MINUTE


class Task(NamedTuple):
    """A piece of work that a payment needs at a given time."""

    kind: Literal[
        "expire",
        "lapse",
        "route",
        "send",
        "miss_answer",
        "check",
        "escalate",
        "reauthorize",
        "reject",
        "end_hold",
        "give_up_retry",
        "end_collection",
        "release",
    ]
    due_at: Instant
    attempt_id: str = ""
    providers: tuple[str, ...] = ()
    """The task can run when one of these can take a call. If empty, it needs no provider."""

    @property
    def priority(self) -> Priority:
        return Priority.UNKNOWN if self.kind == "check" else Priority.BACKLOG


class PaymentState(NamedTuple):
    payment: Payment
    attempts: tuple[Attempt, ...]

    def attempt(self, attempt_id: str) -> Attempt:
        return self.attempts[self.payment.attempts.index(attempt_id)]

    @property
    def authorizations(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.action == "authorize"]

    @property
    def open_authorization(self) -> Attempt | None:
        for attempt in self.attempts:
            if attempt.status in OPEN and attempt.action == "authorize":
                return attempt
        return None

    @property
    def open_capture(self) -> Attempt | None:
        for attempt in self.attempts:
            if attempt.status in OPEN and attempt.action == "capture":
                return attempt
        return None

    @property
    def retrying_capture(self) -> Attempt | None:
        """The capture that has failed, while we wait for its provider to retry it."""
        payment = self.payment
        if payment.hold and not payment.captured:
            return next(iter(self.retrying_captures), None)
        if not (payment.reversed_capture and payment.captured_by):
            return None
        capture = self.attempt(payment.captured_by)
        return capture if capture.retry_until else None

    @property
    def retrying_captures(self) -> list[Attempt]:
        """Those of several captures that wait for a retry, even if others stand."""
        return [each for each in self.attempts if each.retry_until and each.action == "capture"]

    @property
    def capturable(self) -> int:
        """What further captures can take of a hold that allows several."""
        payment, hold = self.payment, self.payment.hold
        if hold is None or hold.closed or payment.ending or not payment.approval:
            return 0
        waiting = [a for a in self.attempts if a.action == "capture" and a.status in OPEN]
        if any(each.instruction.final for each in waiting):
            return 0
        taken = hold.used(payment.approval) + sum(each.amount for each in waiting)
        return max(0, hold.amount - taken)

    @property
    def active_refunds(self) -> list[Attempt]:
        """The merchant's refunds that are done or under way."""
        return [
            each
            for each in self.attempts
            if each.action == "refund" and not each.undoes
            if each.status in (*OPEN, "approved") or each.id in self.payment.retrying_refunds
        ]

    def may_have_another_charge(self, authorization: Attempt) -> bool:
        """Whether another attempt at its provider may have charged, if only in a log now lost."""
        others = (each for each in self.authorizations if each.id != authorization.id)
        return any(a.provider == authorization.provider and a.status != "declined" for a in others)

    def voids_of(self, authorization: Attempt) -> list[Attempt]:
        return [a for a in self.attempts if a.action == "void" and a.approval == authorization.id]

    @property
    def is_dead_letter(self) -> bool:
        return self.payment.parked or any(attempt.parked for attempt in self.attempts)

    @property
    def _is_blocked(self) -> bool:
        """Whether a dead letter blocks the payment. A surplus that cannot be undone does not."""
        if self.payment.parked or self.payment.ending:
            return True
        capture = self.open_capture
        return capture is not None and capture.parked

    @property
    def _awaits_merchants_capture(self) -> bool:
        """True for manual capture, and for an automatic one that an operator has given up."""
        if self.payment.request.capture == "manual":
            return True
        given_up = any(a.action == "capture" and a.code == GIVEN_UP for a in self.attempts)
        return given_up and self.open_capture is None

    @property
    def status(self) -> PaymentStatus:
        payment = self.payment
        if payment.ended and payment.ending:
            return payment.ending
        if payment.captured:
            return "captured"
        if self.is_dead_letter and self._is_blocked:
            return "needs_attention"
        if payment.ending:
            is_left = any(attempt.is_left_unresolved for attempt in self.attempts)
            return "needs_attention" if is_left else "pending"
        if payment.is_saved:
            return "pending" if payment.is_held else "saved"
        if payment.hold and payment.approval:
            return "pending" if payment.hold.closed or self.retrying_capture else "authorized"
        if payment.approval and not payment.captured_by:
            return "authorized" if self._awaits_merchants_capture else "pending"
        attempt = self.open_authorization
        return "requires_action" if attempt and attempt.status == "requires_action" else "pending"

    def awaits_provider(self, object_id: str) -> bool:
        """Whether the payment or operation is waiting for a provider's response."""
        if object_id != self.payment.id:
            attempt = self.attempt(object_id)
            if self.payment.hold and (attempt.action, attempt.status) == ("capture", "queued"):
                attempt = self.open_capture or attempt
            return _awaits_provider(attempt)
        return self.status == "pending" and any(map(_awaits_provider, self.attempts))

    @property
    def is_delivering(self) -> bool:
        """Whether a change to a seller's share is still on its way to another shard."""
        return self.payment.division is not None and self.payment.division.is_delivering

    def is_unsent(self, object_id: str) -> bool:
        """Whether the payment or operation is still waiting to be sent for the first time."""
        if object_id == self.payment.id:
            return not (self.attempts or self.payment.ending)
        operation = self.attempt(object_id)
        return operation.status == "queued" and not operation.sends

    def due_tasks(self) -> Iterator[Task]:
        """Everything that is still to do, in the order to try it.

        The workers' list of due work and the decision that does the work both come from here, so
        they cannot disagree. It reads no setting, so it is a function of the log alone.
        """
        payment = self.payment
        hold = payment.hold
        live = not (payment.ending or (hold.closed if hold else payment.captured_by))
        capture = self.open_capture if (live or hold) and payment.approval else None
        if live and not payment.approval:
            attempt = self.open_authorization
            if attempt is None or attempt.status == "requires_action":
                yield Task("expire", payment.requested.expires_at)
            if attempt is None and not payment.parked:
                wait = payment.wait
                if wait is None or len(payment.attempts) > payment.round_start:
                    yield Task("route", payment.requested.at)
                else:
                    yield Task("route", wait.until, providers=wait.providers)
        elif live and payment.authorized_until and (not capture or capture.status == "queued"):
            yield Task("lapse", payment.authorized_until)

        if payment.settlements and (delayed := payment.delayed_release):
            yield Task("release", delayed.release_at or 0)

        held = payment.is_held
        if payment.screening and not payment.ending:
            yield from self._risk_tasks(payment.screening)

        waiting = "capture" if held else "refund" if self.retrying_capture else None
        if hold and not held and self.retrying_captures and payment.is_overrefunded:
            waiting = "refund"
        for attempt in self.attempts:
            if payment.division and (parts := payment.division.refunds.get(attempt.id)):
                if parts.is_counted and parts.refused:
                    yield Task("end_collection", attempt.created_at, attempt.id)
                # A refund goes to its provider only once every seller has paid its part.
                if attempt.status == "queued" and (parts.awaited or parts.refused):
                    continue
            if attempt.status == "queued" and attempt.action == waiting and not attempt.undoes:
                continue
            # Captures go one at a time and in order, so that the final one is the last.
            is_capture = hold and (attempt.action, attempt.status) == ("capture", "queued")
            if is_capture and attempt is not capture:
                continue
            if attempt.retry_until is not None:
                yield Task("give_up_retry", attempt.retry_until, attempt.id)
            if attempt.due_at is not None and attempt.status == "sent":
                # This needs no provider, so the alert is scheduled even during an outage.
                yield Task("miss_answer", attempt.due_at, attempt.id)
            elif attempt.due_at is not None:
                kind: Literal["send", "check"] = "send" if attempt.status == "queued" else "check"
                yield Task(kind, attempt.due_at, attempt.id, (attempt.provider,))
            if attempt.alert_at is not None:
                yield Task("escalate", attempt.alert_at, attempt.id)

        if capture and capture.status == "queued" and payment.reauthorize_at and not held:
            stuck_at = capture.created_at + _STUCK_CAPTURE_AGE
            yield Task("reauthorize", max(payment.reauthorize_at, stuck_at), capture.id)

    def _risk_tasks(self, screening: Screening) -> Iterator[Task]:
        if screening.stage == "rejected":
            capture = self.open_capture
            # Only the result of a capture that has been sent can tell a void from a refund.
            if not screening.enforced and not (capture and capture.status in AT_PROVIDER):
                yield Task("reject", self.payment.requested.at)
        elif screening.held and screening.held_until and not self.payment.captured:
            yield Task("end_hold", screening.held_until)


def _awaits_provider(attempt: Attempt) -> bool:
    return attempt.status in AT_PROVIDER and not attempt.awaits_bank


def operation_status(attempt: Attempt) -> OperationStatus:
    if attempt.is_unfinished:
        return "pending"
    return "succeeded" if attempt.status == "approved" else "failed"


def is_surplus_charge(payment: Payment, attempt: Attempt) -> bool:
    """Whether this is an authorization whose captured money is booked to suspense."""
    return (
        attempt.action == "authorize" and attempt.captured > 0 and attempt.id != payment.captured_by
    )
