"""Responding to a dispute once, and warning of its deadline.

Each call to the provider is committed before it is made. An unanswered submission is made again
under the same reference, after the adapter has asked whether the dispute is still open.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.refusals import conflict, not_found
from domain.core.values import DAY, MINUTE, SECOND, Duration, Instant, rfc3339
from domain.disputes import events
from domain.disputes.response import DisputeResponse, ResponseKind
from domain.payments.attempt import Attempt
from domain.payments.payment import Dispute, Payment

WARNING_LEAD = 3 * DAY
DISPUTE_CLOSED = "dispute_closed"

# A step makes several requests, and one of them may carry megabytes.
_TIMEOUTS_PER_STEP = 4
_LONGEST_WAIT = 15 * MINUTE
_MOST_RESPONSES = 20
# An unanswered submission is looked into for this long after the deadline.
_GRACE = DAY
_WITHOUT_A_DEADLINE = 30 * DAY


class DisputeCall(NamedTuple):
    """What an adapter needs to know of a dispute and of our response to it."""

    provider: str
    account: str | None
    dispute_ref: str
    timeout: Duration
    reference: str = ""
    """The same for every send of one response."""
    response: DisputeResponse | None = None


class DisputeResult(NamedTuple):
    """`closed` means that the dispute takes no response now, and our own may be the reason."""

    outcome: Literal["done", "closed", "rejected", "not_processed", "unknown"]
    code: str | None = None
    file_refs: tuple[str, ...] = ()


class DisputeReply(NamedTuple):
    dispute: Dispute
    call: DisputeCall
    replayed: bool = False


def next_due(dispute: Dispute) -> Instant | None:
    """When there is something to do for it. The worker's list and its command both ask this."""
    if dispute.responses and dispute.responses[-1].due_at is not None:
        return dispute.responses[-1].due_at
    if dispute.needs_response and dispute.deadline and dispute.deadline != dispute.warned_of:
        return dispute.deadline - WARNING_LEAD
    return None


@dataclass(frozen=True, kw_only=True)
class _About:
    payment_id: str
    dispute_id: str

    def streams(self) -> tuple[str, ...]:
        return (self.payment_id,)

    def dispute(self, decision: Decision) -> Dispute:
        payment = decision.find(self.payment_id, Payment)
        for each in payment.disputes if payment else ():
            if each.id == self.dispute_id:
                return each
        raise not_found("dispute")

    def call(self, decision: Decision) -> DisputeCall:
        dispute = self.dispute(decision)
        charge = decision.get(dispute.latest.approval, Attempt)
        terms = decision.policy.providers.get(charge.provider)
        timeout = _TIMEOUTS_PER_STEP * terms.timeout if terms else 0
        ref = dispute.latest.provider_ref
        call = DisputeCall(charge.provider, charge.instruction.account, ref, timeout)
        if not dispute.responses:
            return call
        # After a restore a number may be used again, but not with the same time.
        last = dispute.responses[-1]
        return call._replace(reference=f"{dispute.id}-{last.at:x}", response=last)

    def end(self, decision: Decision, failure_code: str | None) -> None:
        ended = events.ResponseEnded(dispute_id=self.dispute_id, failure_code=failure_code)
        decision.record(self.payment_id, ended)


@dataclass(frozen=True, kw_only=True)
class RespondToDispute(_About, Command[DisputeReply]):
    kind: ResponseKind
    evidence_id: str | None = None
    dry_run: bool = False

    def decide(self, decision: Decision) -> DisputeReply:
        dispute, call = self.dispute(decision), self.call(decision)
        if earlier := dispute.response:
            if (earlier.kind, earlier.evidence_id) == (self.kind, self.evidence_id):
                return DisputeReply(dispute, call, replayed=True)
            what = "accepted" if earlier.kind == "accept" else "answered with evidence"
            raise conflict("already_responded", f"It has been {what}, which can be done only once.")
        if not dispute.needs_response:
            status = dispute.latest.status.replace("_", " ")
            raise conflict(DISPUTE_CLOSED, f"The dispute is {status}, and takes no response.")
        if dispute.deadline and dispute.deadline <= decision.now:
            raise conflict("deadline_passed", f"Its deadline was {rfc3339(dispute.deadline)}.")
        if call.provider not in decision.policy.providers:
            detail = f"This dispute's provider, {call.provider}, is no longer configured."
            raise conflict("provider_not_configured", detail)
        if len(dispute.responses) >= _MOST_RESPONSES:
            detail = f"{_MOST_RESPONSES} responses have been tried. Respond at {call.provider}."
            raise conflict("too_many_responses", detail)
        if self.dry_run:
            return DisputeReply(dispute, call)
        if dispute.responses and dispute.responses[-1].status == "pending":
            self.end(decision, DISPUTE_CLOSED)
        requested = events.ResponseRequested(
            dispute_id=dispute.id, kind=self.kind, at=decision.now, evidence_id=self.evidence_id
        )
        decision.record(self.payment_id, requested)
        return DisputeReply(self.dispute(decision), self.call(decision))


@dataclass(frozen=True, kw_only=True)
class AdvanceDispute(_About, Command[DisputeCall | None]):
    """Do what is due. Returns the call that is now to be made, if there is one."""

    def decide(self, decision: Decision) -> DisputeCall | None:
        dispute, call, now = self.dispute(decision), self.call(decision), decision.now
        due_at, response = next_due(dispute), call.response
        if due_at is None or due_at > now:
            return None
        if response is None or response.status != "pending":
            if dispute.deadline and now < dispute.deadline:
                warning = events.DeadlineApproaching(
                    dispute_id=dispute.id, respond_by=dispute.deadline
                )
                decision.record(self.payment_id, warning)
            return None
        if reason := _reason_to_stop(dispute, response, now):
            self.end(decision, None if _has_shown(dispute, response) else reason)
        elif call.provider not in decision.policy.providers:
            self.end(decision, "provider_not_configured")
        else:
            sent = events.ResponseSent(dispute_id=dispute.id, check_at=now + call.timeout + SECOND)
            decision.record(self.payment_id, sent)
            return self.call(decision)
        return None


@dataclass(frozen=True, kw_only=True)
class RecordDisputeResult(_About, Command[None]):
    sent: DisputeResponse
    """The response as it was when the call was decided."""
    result: DisputeResult

    def decide(self, decision: Decision) -> None:
        dispute, (outcome, code, file_refs) = self.dispute(decision), self.result
        response, submitted = dispute.responses[-1], not self.sent.is_uploading
        if response.status != "pending" or response.at != self.sent.at:
            return
        if outcome == "done" and submitted:
            self.end(decision, None)
        elif response.tries != self.sent.tries:
            # Another process has gone on from here.
            return
        elif outcome == "done":
            uploaded = events.EvidenceUploaded(
                dispute_id=dispute.id, file_refs=file_refs, at=decision.now
            )
            decision.record(self.payment_id, uploaded)
        elif outcome == "rejected" or (outcome == "closed" and response.unanswered <= 1):
            self.end(decision, code or DISPUTE_CLOSED)
        else:
            delayed = events.ResponseDelayed(
                dispute_id=dispute.id,
                code="awaiting_confirmation" if outcome == "closed" else code or outcome,
                until=decision.now + min(SECOND * 2 ** min(response.tries, 20) // 4, _LONGEST_WAIT),
                not_carried_out=submitted and outcome != "unknown",
            )
            decision.record(self.payment_id, delayed)


def _has_moved_on(dispute: Dispute, response: DisputeResponse) -> bool:
    return dispute.round != response.round or dispute.latest.status not in ("inquiry", "open")


def _has_shown(dispute: Dispute, response: DisputeResponse) -> bool:
    """Whether the provider's events have shown that an unanswered submission was carried out."""
    is_lost = dispute.latest.status == "lost"
    as_expected = is_lost == (response.kind == "accept")
    return response.unanswered > 0 and _has_moved_on(dispute, response) and as_expected


def _reason_to_stop(dispute: Dispute, response: DisputeResponse, now: Instant) -> str | None:
    if _has_moved_on(dispute, response):
        return "unconfirmed" if response.unanswered else DISPUTE_CLOSED
    deadline = dispute.deadline or response.at + _WITHOUT_A_DEADLINE
    if response.unanswered:
        return "unconfirmed" if now >= deadline + _GRACE else None
    return "deadline_passed" if now >= deadline else None
