"""Finding out what became of an attempt. No timer ever turns unknown into failed."""

from domain.money import format_money
from domain.payments.attempt import (
    IN_DOUBT,
    Attempt,
    AttemptAbandoned,
    AttemptChecked,
    AttemptEscalated,
    AttemptSent,
    AttemptStatus,
    AttemptUnanswered,
    Source,
)
from domain.payments.desk import Desk
from domain.policy import ProviderTerms
from domain.providers import Answer
from domain.traffic import Priority
from domain.values import DAY, Instant

UNRESOLVED = "unresolved_unknown"

# Each resend puts off the moment when "absent" is final and another provider may be tried.
_MAX_SENDS_WITH_A_LOOKUP = 3
_CLOSE_CHECKS = 8


def next_check(desk: Desk, attempt: Attempt, status: AttemptStatus, checks: int) -> Instant | None:
    """When to ask again about an attempt in this status, if asking can tell us anything."""
    terms = desk.policy.providers.get(attempt.provider)
    now = desk.now
    age = now - (attempt.first_sent_at or attempt.created_at)
    soon = now + desk.policy.check_wait(checks)
    if terms is None:
        return soon
    if status == "unknown":
        if not terms.has_lookup:
            return soon if _key_is_kept(attempt, terms, soon) else None
        final_at = attempt.deadline + terms.not_found_is_final_after
        if attempt.action == "authorize" and now < final_at:
            return min(soon, final_at)
        return soon if age < DAY else now + DAY
    if not terms.has_lookup or (status == "abandoned" and age > desk.policy.watch_abandoned_for):
        return None
    return soon if checks < _CLOSE_CHECKS else max(soon, now + min(age, DAY))


def mark_unknown(desk: Desk, attempt: Attempt, answer: Answer, source: Source) -> Attempt:
    checks = attempt.checks if attempt.status == "unknown" else 0
    alert_at = attempt.first_sent_at + desk.policy.unknown_alert_after
    unanswered = AttemptUnanswered(
        source=source,
        answer=answer,
        due_at=next_check(desk, attempt, "unknown", checks),
        alert_at=None if attempt.escalated else alert_at,
    )
    return desk.note(attempt, unanswered)


def check(desk: Desk, attempt: Attempt) -> None:
    terms = desk.policy.providers.get(attempt.provider)
    if terms is None:
        return
    if attempt.status == "sent":
        lost = Answer(outcome="unknown", code="answer_lost")
        attempt = mark_unknown(desk, attempt, lost, "timer")
    if terms.has_lookup:
        # A lookup moves no money, so it may go where a breaker or an operator bars a send.
        if desk.decision.traffic.admit(terms.name, Priority.UNKNOWN, desk.now, past_breaker=True):
            later = next_check(desk, attempt, attempt.status, attempt.checks + 1)
            desk.dispatch("look_up", desk.note(attempt, AttemptChecked(next_at=later)))
    elif attempt.status not in IN_DOUBT or not _key_is_kept(attempt, terms, desk.now):
        desk.note(attempt, AttemptChecked())
    elif desk.may_send(attempt.provider, Priority.UNKNOWN):
        # The only way to learn anything, so it goes even if the payment is no longer wanted.
        _resend(desk, desk.note(attempt, AttemptChecked()), terms)


def nothing_found(desk: Desk, attempt: Attempt, answer: Answer, asked_at: Instant) -> None:
    """A lookup that began at `asked_at`, after the latest send, found no trace or can't tell."""
    terms = desk.policy.providers.get(attempt.provider)
    if terms is None or attempt.status != "unknown":
        return
    if attempt.action == "authorize":
        if attempt.provider_ref is not None:
            return
        if (
            answer.outcome == "absent"
            and terms.endpoint == attempt.instruction.endpoint
            and asked_at >= attempt.deadline + terms.not_found_is_final_after
        ):
            watch_at = next_check(desk, attempt, "abandoned", 0)
            desk.note(attempt, AttemptAbandoned(source="lookup", answer=answer, due_at=watch_at))
            return
        wanted = not desk.payment.ending and desk.now < desk.payment.asked.expires_at
        if not wanted or attempt.sends >= _MAX_SENDS_WITH_A_LOOKUP:
            return
    if _key_is_kept(attempt, terms, desk.now) and desk.may_send(attempt.provider, Priority.UNKNOWN):
        _resend(desk, attempt, terms)


def _key_is_kept(attempt: Attempt, terms: ProviderTerms, at: Instant) -> bool:
    """Whether a resend then would still be taken as a repeat, and not as a second request."""
    return (
        terms.endpoint == attempt.instruction.endpoint
        and at + terms.timeout < attempt.first_sent_at + terms.key_lifetime
    )


def _resend(desk: Desk, attempt: Attempt, terms: ProviderTerms) -> None:
    desk.dispatch("send", desk.note(attempt, AttemptSent(send=desk.new_send(terms))))


def escalate(desk: Desk, attempt: Attempt) -> None:
    desk.note(attempt, AttemptEscalated())
    amount = format_money(attempt.amount, attempt.instruction.currency)
    summary = (
        f"{attempt.provider} has given no result for the request to {attempt.action} {amount}."
    )
    desk.open_case(UNRESOLVED, attempt, summary)
