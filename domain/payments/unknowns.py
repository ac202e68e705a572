"""Resolving attempts whose outcome is unknown. A time-out alone never makes one a failure."""

from domain.core.money import format_money
from domain.core.policy import ProviderTerms
from domain.core.values import DAY, HOUR, Instant
from domain.payments.attempt import (
    NEVER_RAN,
    OUTCOME_UNKNOWN,
    Attempt,
    AttemptAbandoned,
    AttemptChecked,
    AttemptEscalated,
    AttemptSent,
    AttemptStatus,
    AttemptUnanswered,
    Send,
    Source,
)
from domain.payments.context import PaymentContext
from domain.payments.ending import stop
from domain.payments.operations import open_operation
from domain.payments.providers import (
    CARD_GONE,
    CVC_GONE,
    DETAILS_GONE,
    KEY_TAKEN,
    NOT_CONFIRMED,
    ProviderResponse,
)
from domain.routing.traffic import Priority

UNRESOLVED = "unresolved_unknown"

# Each resend delays the moment when "absent" is final and another provider may be tried.
_MAX_SENDS_WITH_A_LOOKUP = 3
_CLOSE_CHECKS = 8


def next_check(
    context: PaymentContext, attempt: Attempt, status: AttemptStatus, checks: int
) -> Instant | None:
    """When to next look up or resend an attempt in this status. None if that cannot help."""
    terms = context.policy.providers.get(attempt.provider)
    now = context.now
    age = now - (attempt.first_sent_at or attempt.created_at)
    soon = now + context.policy.check_wait(checks)
    if terms is None:
        return soon
    if status == "unknown":
        if not terms.has_lookup:
            return soon if _can_resend(attempt, terms, soon) else None
        final_at = attempt.deadline + terms.not_found_is_final_after
        if attempt.action == "authorize" and now < final_at:
            return min(soon, final_at)
        # Age alone does not make lookups useless: we may have been down all that time.
        return soon if age < DAY or checks < _CLOSE_CHECKS else now + DAY
    if not terms.has_lookup or (status == "abandoned" and age > context.policy.watch_abandoned_for):
        return None
    return soon if checks < _CLOSE_CHECKS else max(soon, now + min(age, DAY))


def mark_unknown(context: PaymentContext, attempt: Attempt, response: ProviderResponse) -> None:
    terms = context.policy.providers.get(attempt.provider)
    if attempt.status != "unknown":
        due_at = next_check(context, attempt, "unknown", 0)
    elif terms and terms.has_lookup:
        due_at = attempt.due_at
    else:
        due_at = next_check(context, attempt, "unknown", attempt.checks)
    _record_unanswered(context, attempt, response, "send", due_at)


def mark_response_lost(context: PaymentContext, attempt: Attempt) -> None:
    """The send's deadline has passed with nothing recorded, so its process must have died."""
    lost = ProviderResponse(outcome="unknown", code="answer_lost")
    _record_unanswered(context, attempt, lost, "timer", context.now)


def _record_unanswered(
    context: PaymentContext,
    attempt: Attempt,
    response: ProviderResponse,
    source: Source,
    due_at: Instant | None,
) -> None:
    alert_at = attempt.first_sent_at + context.policy.unknown_alert_after
    unanswered = AttemptUnanswered(
        source=source,
        answer=response,
        due_at=due_at,
        alert_at=None if attempt.escalated else alert_at,
    )
    context.record_attempt(attempt, unanswered)


def check(context: PaymentContext, attempt: Attempt) -> None:
    terms = context.policy.providers.get(attempt.provider)
    if terms is None:
        return
    if terms.has_lookup:
        # A lookup moves no money, so it may go where a breaker or an operator bars a send.
        if context.take_permit(terms.name, Priority.UNKNOWN, past_breaker=True):
            later = next_check(context, attempt, attempt.status, attempt.checks + 1)
            context.dispatch(
                "look_up", context.record_attempt(attempt, AttemptChecked(next_at=later))
            )
    elif attempt.status not in OUTCOME_UNKNOWN or not _can_resend(attempt, terms, context.now):
        context.record_attempt(attempt, AttemptChecked())
    elif context.may_send(attempt.provider, Priority.UNKNOWN):
        # A resend is the only way to learn the outcome, even if the payment is now unwanted.
        if attempt.action == "authorize" and context.now >= context.payment.requested.expires_at:
            # It may be this send that makes the charge, long after the shopper has gone.
            stop(context, "failed", "expired")
        _resend(context, context.record_attempt(attempt, AttemptChecked()), context.new_send(terms))


def nothing_found(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, asked_at: Instant
) -> None:
    """Handle a lookup, begun at `asked_at` after the latest send, that found no result."""
    terms = context.policy.providers.get(attempt.provider)
    if terms is None or attempt.status != "unknown":
        return
    error_is_stored = bool(attempt.answer and attempt.answer.error_is_stored)
    if attempt.action == "authorize":
        if response.code == NOT_CONFIRMED and (error_is_stored or asked_at >= attempt.deadline):
            _cancel_unconfirmed(context, attempt, response)
            return
        if attempt.provider_ref is not None:
            return
        if (
            response.outcome == "absent"
            and terms.endpoint == attempt.instruction.endpoint
            and asked_at >= attempt.deadline + terms.not_found_is_final_after
        ):
            watch_at = next_check(context, attempt, "abandoned", 0)
            context.record_attempt(
                attempt, AttemptAbandoned(source="lookup", answer=response, due_at=watch_at)
            )
            return
        wanted = not context.payment.ending and context.now < context.payment.requested.expires_at
        if not wanted or attempt.sends >= _MAX_SENDS_WITH_A_LOOKUP:
            return
    if attempt.sends > 1 and context.now < attempt.deadline:
        return
    needs_new_key = error_is_stored or attempt.code == KEY_TAKEN
    needs_new_key |= not _can_resend(attempt, terms, context.now)
    if needs_new_key and attempt.instruction.multiple_captures and attempt.approval:
        # The provider would take one more capture, so only its key keeps it from running twice.
        return
    key = None
    if error_is_stored or not _can_resend(attempt, terms, context.now):
        if not _can_take_new_key(context, attempt, terms, response):
            return
        key = f"{attempt.id}-k{attempt.sends + 1}"
    elif attempt.code == KEY_TAKEN and attempt.approval and response.outcome == "absent":
        # A lost log used its key on another charge of the payment. The new key is the same for
        # every send on this charge, so the provider still runs only one of them.
        key = attempt.instruction.key or f"{attempt.id}-{attempt.instruction.approval_ref}"
    if _take_resend_permit(context, attempt.provider):
        # Lookups keep their own schedule, since the resend may hang as the first send did.
        send = context.new_send(terms)
        check_at = attempt.due_at or send.check_at
        _resend(context, attempt, Send(at=send.at, deadline=send.deadline, check_at=check_at), key)


def _cancel_unconfirmed(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse
) -> None:
    """Void an authorization that could still be confirmed. It is unknown until that succeeds."""
    if all(void.code == NEVER_RAN for void in context.state.voids_of(attempt)):
        _record_unanswered(context, attempt, response, "lookup", attempt.due_at)
        open_operation(
            context, context.state.attempt(attempt.id), "void", attempt.amount, undoes=True
        )


def _can_take_new_key(
    context: PaymentContext, attempt: Attempt, terms: ProviderTerms, lookup: ProviderResponse
) -> bool:
    """Whether to resend under a new key. Each makes the provider redo the work, so back off."""
    if not lookup.new_key_is_safe or terms.endpoint != attempt.instruction.endpoint:
        return False
    wait = min(context.policy.check_first << min(attempt.sends, 32), HOUR)
    return attempt.instruction.key is None or context.now >= attempt.deadline + wait


def _take_resend_permit(context: PaymentContext, provider: str) -> bool:
    """Take a permit, at live priority if need be, since lookups could starve the resend."""
    if context.may_send(provider, Priority.UNKNOWN):
        return True
    return not context.is_down(provider) and context.may_send(provider, Priority.LIVE) is not None


def _can_resend(attempt: Attempt, terms: ProviderTerms, at: Instant) -> bool:
    """Whether a resend then would still be taken as a repeat, and not as a second request."""
    return (
        terms.endpoint == attempt.instruction.endpoint
        and at + terms.timeout < attempt.first_sent_at + terms.key_lifetime
        and _can_be_rebuilt(attempt, at)
    )


def _can_be_rebuilt(attempt: Attempt, at: Instant) -> bool:
    """Whether a resend can be identical. A different one could be taken for a new request."""
    if attempt.details:
        return True
    cvc_until = attempt.instruction.cvc_until
    is_gone = attempt.code in (CVC_GONE, CARD_GONE, DETAILS_GONE)
    return not is_gone and (cvc_until is None or at < cvc_until)


def _resend(context: PaymentContext, attempt: Attempt, send: Send, key: str | None = None) -> None:
    context.dispatch("send", context.record_attempt(attempt, AttemptSent(send=send, key=key)))


def escalate(context: PaymentContext, attempt: Attempt) -> None:
    context.record_attempt(attempt, AttemptEscalated())
    amount = format_money(attempt.amount, attempt.instruction.currency)
    summary = (
        f"{attempt.provider} has given no result for the request to {attempt.action} {amount}."
    )
    context.open_case(UNRESOLVED, attempt, summary)
