"""What a provider's response means for an attempt.

State only moves forward, so a repeated or late response, from any source, changes nothing.
"""

from domain.operations.cases import case_id, close_case
from domain.payments import results
from domain.payments.attempt import (
    AT_PROVIDER,
    OPEN,
    OUTCOME_UNKNOWN,
    Attempt,
    AttemptAccepted,
    AttemptChallenged,
    AttemptDescribed,
    AttemptNotSent,
    Source,
)
from domain.payments.context import PaymentContext
from domain.payments.ending import stop
from domain.payments.found_captures import apply_totals
from domain.payments.methods import method_named
from domain.payments.operations import requeue
from domain.payments.providers import AWAITING_BANK, REFUNDED_AS_SURPLUS, ProviderResponse
from domain.payments.unknowns import UNRESOLVED, mark_unknown, next_check


def apply_response(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    """Apply what the provider says has happened, whether in a response, a lookup or an event."""
    is_total = response.captures is not None or (response.captured and attempt.approval is None)
    if is_total and context.payment.hold:
        _apply_with_totals(context, attempt, response, source)
        return
    if attempt.action == "authorize" and (attempt.instruction.method or response.method):
        attempt, response = _by_its_method(context, attempt, response)
    is_final = response.outcome in ("declined", "voided") or response.captured
    if not is_final and _is_being_cancelled(context, attempt):
        # Our void is in flight, and would release any authorization that we adopted now.
        return
    match response.outcome:
        case "approved":
            if response.code == REFUNDED_AS_SURPLUS and attempt.status in OPEN:
                # Adopting it would tell the merchant of money that the shopper has had back.
                stop(context, "canceled", "voided_at_provider")
            elif _skipped_step_up(context, attempt, response):
                # Stop the payment first, so that the approval is undone as a surplus.
                stop(context, "failed", "not_authenticated")
            results.approved(context, attempt, response, source)
        case "declined":
            results.declined(context, attempt, response, source)
        case "voided":
            results.voided(context, attempt, response, source)
        case "reversed":
            results.reversed_later(context, attempt, response, source)
        case "requires_action" if attempt.action == "authorize":
            _challenged(context, attempt, response, source)
        case "pending" | "requires_action":
            _accepted(context, attempt, response, source)
        case _:
            pass


def _apply_with_totals(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    """An approval comes before its captures, and they explain what became of an operation."""
    own = response.model_copy(update={"captured": 0, "captures": None, "hold_ended": None})
    if attempt.approval is None:
        apply_response(context, attempt, own, source)
    authorization = context.state.attempt(attempt.approval or attempt.id)
    if authorization.status not in OPEN:
        apply_totals(context, authorization, response, source)
    if attempt.approval:
        own = own.model_copy(update={"aliases": ()})
        apply_response(context, context.state.attempt(attempt.id), own, source)


def _by_its_method(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse
) -> tuple[Attempt, ProviderResponse]:
    """Return the authorization that a response is about, and what it means for such a method."""
    instruction = attempt.instruction
    is_recovered = instruction.token is None
    rules = method_named(instruction.method or (response.method if is_recovered else None))
    if rules.can_hold:
        return attempt, response
    # The shopper may come back from a second payment, which its webhook has made an attempt.
    for other in context.state.authorizations if response.provider_ref else ():
        if (other.provider, other.provider_ref) == (attempt.provider, response.provider_ref):
            attempt = other
    if response.outcome == "approved":
        return attempt, response.model_copy(update={"captured": attempt.amount})
    aliases = tuple(each for each in response.aliases if each not in attempt.aliases)
    if aliases and rules.flow == "debit" and attempt.status not in OUTCOME_UNKNOWN:
        # Even a debit that fails or that we have given up has settlement lines, under these ids.
        attempt = context.record_attempt(attempt, AttemptDescribed(aliases=aliases))
    return attempt, response


def _is_being_cancelled(context: PaymentContext, attempt: Attempt) -> bool:
    if attempt.status != "unknown" or attempt.action != "authorize" or context.payment.ending:
        return False
    return any(void.status in OPEN for void in context.state.voids_of(attempt))


def send_failed(context: PaymentContext, attempt: Attempt, response: ProviderResponse) -> None:
    """Handle a send that brought no result. What that proves depends on the earlier sends."""
    if attempt.status not in OUTCOME_UNKNOWN:
        return
    only_send = attempt.status == "sent"
    not_ours = response.outcome == "rejected" or response.code == "reference_mismatch"
    if attempt.details and not_ours:
        # The challenge's result was refused, or belongs to another payment, so the challenge is
        # still open. If an earlier send did pass it, that approval is applied as usual.
        challenge = attempt.answer if only_send else None
        _challenged(
            context, attempt, challenge or ProviderResponse(outcome="requires_action"), "send"
        )
    elif not only_send or attempt.details or response.outcome not in ("not_processed", "rejected"):
        mark_unknown(context, attempt, response)
    elif response.outcome == "rejected":
        results.declined(context, attempt, response, "send")
    elif attempt.action == "authorize":
        context.record_attempt(attempt, AttemptNotSent(source="send", answer=response))
    else:
        requeue(context, attempt, response)


def close_resolved_unknowns(context: PaymentContext) -> None:
    for attempt in context.state.attempts:
        if attempt.escalated and attempt.status not in AT_PROVIDER:
            stream = case_id(context.book, UNRESOLVED, attempt.id)
            close_case(context.decision, stream, "resolved", f"It turned out {attempt.status}.")


def _skipped_step_up(context: PaymentContext, attempt: Attempt, response: ProviderResponse) -> bool:
    """Whether the fraud check required 3-D Secure and the payment was approved without it."""
    if not (context.payment.steps_up and attempt.action == "authorize" and attempt.status in OPEN):
        return False
    if response.authentication == "unreported":
        return not attempt.challenged
    return response.authentication == "not_passed"


def _challenged(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    # Once the shopper has come back, an event about the challenge can only be an old one.
    if attempt.status in OUTCOME_UNKNOWN and not (attempt.details and source == "webhook"):
        due_at = next_check(context, attempt, "requires_action", 0)
        context.record_attempt(
            attempt, AttemptChallenged(source=source, answer=response, due_at=due_at)
        )


def _accepted(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    # A debit that was recovered after a loss begins as pending, but has nothing scheduled yet.
    is_new = attempt.status == "pending" and response.code == AWAITING_BANK and not attempt.answer
    if is_new or attempt.status in (*OUTCOME_UNKNOWN, "queued", "requires_action"):
        # A refund can wait days for funds. Anything else has probably lost its webhook.
        policy, refund = context.policy, attempt.action == "refund"
        alert_after = policy.pending_refund_alert_after if refund else policy.pending_alert_after
        rules = context.payment.request.rules
        if refund:
            alert_after = max(alert_after, rules.refund_result_within)
        elif response.code == AWAITING_BANK:
            alert_after = max(alert_after, rules.result_within)
        accepted = AttemptAccepted(
            source=source,
            answer=response,
            due_at=next_check(context, attempt, "pending", 0),
            alert_at=None if attempt.escalated else context.now + alert_after,
        )
        context.record_attempt(attempt, accepted)
