"""Which of a payment's several captures a provider reports, and those that the log lacks.

Captures can have equal amounts, so each is known by its id. One that the log has lost keeps that
id, so that a repeat of its idempotency key is not captured again.
"""

from hashlib import sha256

from domain.core.ids import book_of, is_id
from domain.core.refusals import conflict
from domain.payments import results
from domain.payments.attempt import OPEN, OUTCOME_UNKNOWN, Attempt, AttemptApproved, Source
from domain.payments.capture_events import hold_of
from domain.payments.context import PaymentContext
from domain.payments.hold import FINAL_CAPTURE
from domain.payments.multiple_captures import book_capture
from domain.payments.operations import open_operation
from domain.payments.providers import AttemptEvent, CaptureReport, ProviderResponse
from domain.payments.remainder import end_hold
from domain.payments.retries import find_retried, ids_of


def apply_totals(
    context: PaymentContext, authorization: Attempt, response: ProviderResponse, source: Source
) -> None:
    """Book what is new in a provider's statement of all that it has captured of an approval."""
    if response.aliases and authorization.status == "approved":
        aliases = ProviderResponse(outcome="approved", aliases=response.aliases)
        results.approved(context, authorization, aliases, source)
    listed = response.captures or ()
    for report in listed:
        approval = ProviderResponse(
            outcome="approved", provider_ref=report.provider_ref or authorization.provider_ref
        )
        capture = find_capture(context, authorization, report, is_certain=True)
        if capture:
            results.approved(context, capture, approval, source)
        elif hold_of(context.payment).used(authorization.id) + report.amount <= response.captured:
            add_capture(context, authorization, report, approval, source)
    hold = hold_of(context.payment)
    if (rest := response.captured - hold.used(authorization.id)) > 0:
        # It was captured in the provider's dashboard, and only the new total identifies it.
        report = CaptureReport(amount=rest, provider_ref=f"{response.captured}")
        approval = ProviderResponse(outcome="approved", provider_ref=authorization.provider_ref)
        add_capture(context, authorization, report, approval, source)
    if response.hold_ended:
        is_final = any(each.final for each in listed)
        is_whole = response.captured >= authorization.amount
        reason = FINAL_CAPTURE if is_final or is_whole else "voided_at_provider"
        end_hold(context, authorization, reason)


def reported_capture(
    context: PaymentContext, authorization: Attempt, event: AttemptEvent, source: Source
) -> Attempt | None:
    """The capture that an event is about, which is added if it ran and the log lacks it."""
    response = event.answer
    report = CaptureReport(
        amount=event.amount,
        reference=event.reference if is_id(event.reference or "", "cap") else None,
        provider_ref=response.provider_ref,
        splits=event.marks.capture if event.marks else 0,
    )
    has_run = response.outcome in ("approved", "reversed")
    capture = find_capture(context, authorization, report, is_certain=has_run)
    if capture is None and report.reference is None:
        capture = _without_reference(context, authorization, event)
    if capture and response.provider_ref not in ids_of(capture):
        # This defers a retry, or its failure, that has overtaken the event before it.
        named = event.model_copy(update={"reference": capture.id})
        find_retried(context, [capture], capture, named)
    if capture or not has_run or event.currency != authorization.instruction.currency:
        return capture
    approval = ProviderResponse(outcome="approved", provider_ref=response.provider_ref)
    added = add_capture(context, authorization, report, approval, source)
    return added if response.outcome == "reversed" else None


def captures_of(context: PaymentContext, authorization: Attempt) -> list[Attempt]:
    attempts = context.state.attempts
    return [a for a in attempts if a.action == "capture" and a.approval == authorization.id]


def find_capture(
    context: PaymentContext, authorization: Attempt, report: CaptureReport, *, is_certain: bool
) -> Attempt | None:
    """`is_certain` says that the capture ran with this amount, which a file alone does not show."""
    captures, ref = captures_of(context, authorization), report.provider_ref
    by_id = {each.id: each for each in captures}
    capture = by_id.get(_other_id(authorization, report)) or by_id.get(report.reference or "")
    if capture is None and ref not in (None, authorization.provider_ref):
        capture = next((each for each in reversed(captures) if ref in ids_of(each)), None)
    if capture is None or capture.amount == report.amount:
        return capture
    is_accepted = capture.status in ("pending", "approved", "reversed")
    is_unproven = capture.status in OUTCOME_UNKNOWN and capture.code != "amount_mismatch"
    if is_accepted or (is_unproven and not is_certain):
        return capture
    if capture.status in OPEN:
        # A lost log had used its key for another amount, so this request can never run.
        refusal = ProviderResponse(outcome="declined", code="already_captured")
        results.declined(context, capture, refusal, "lookup")
    return None


def _without_reference(
    context: PaymentContext, authorization: Attempt, event: AttemptEvent
) -> Attempt | None:
    """Some providers repeat the payment's reference instead of the capture's own."""
    for each in captures_of(context, authorization):
        if each.amount != event.amount:
            continue
        if event.answer.retried and each.status == "reversed":
            return each
        if each.provider_ref is None and each.status == "approved":
            return each
        if each.provider_ref is None and each.status in OUTCOME_UNKNOWN:
            raise conflict("too_early", "This may be a capture of ours that is unanswered.")
    return None


def add_capture(
    context: PaymentContext,
    authorization: Attempt,
    report: CaptureReport,
    approval: ProviderResponse,
    source: Source,
) -> Attempt:
    reference, payment = report.reference or "", context.payment
    # The merchant's key must stay free if the money is not the merchant's.
    is_wanted = authorization.id == payment.approval and not payment.ending
    is_ours = is_wanted and is_id(reference, "cap") and book_of(reference) == context.book
    is_lost = is_ours and context.decision.find(reference, Attempt) is None
    capture = open_operation(
        context,
        authorization,
        "capture",
        report.amount,
        operation_id=reference if is_lost else _other_id(authorization, report),
        made_elsewhere=True,
    )
    capture = context.record_attempt(capture, AttemptApproved(source=source, answer=approval))
    book_capture(context, capture, is_wanted=True, lost_splits=report.splits)
    return capture


def _other_id(authorization: Attempt, report: CaptureReport) -> str:
    """Our id of a capture that cannot have the merchant's."""
    name = report.reference or report.provider_ref or ""
    return f"{authorization.id}-c{sha256(name.encode()).hexdigest()[:10]}"
