"""The line of one of a payment's several captures: which capture it is, and what it reports.

Adyen's lines name their capture. Stripe's name only the charge, so they are matched by amount,
oldest first. An equal amount proves no outcome, so such a line settles only what is booked.
"""

from dataclasses import replace

from domain.core.ids import is_id
from domain.core.money import MAX_AMOUNT
from domain.core.refusals import conflict
from domain.payments.attempt import AT_PROVIDER, OPEN, Attempt
from domain.payments.found_captures import add_capture, captures_of, find_capture
from domain.payments.provider_events import TOO_EARLY
from domain.payments.providers import CaptureReport, ProviderResponse, read_reference
from domain.payments.responses import apply_response
from domain.payments.retries import retried
from domain.settlement import retries
from domain.settlement.claims import AMOUNT_MISMATCH
from domain.settlement.items import CAPTURES, awaits_line
from domain.settlement.matching import Match, MismatchError


def apply_capture_line(match: Match) -> Match:
    """Record what the line of a capture or of its failure reports, and return the exact match."""
    context, line = match.context, match.line
    if match.authorization.status in (*OPEN, "abandoned"):
        ref = None if line.approval_ref in line.aliases else line.approval_ref
        held = ProviderResponse(outcome="approved", provider_ref=ref, aliases=line.aliases)
        apply_response(context, match.authorization, held, "settlement")
    capture = _named(match) or _by_amount(match)
    match = replace(match, capture_id=capture.id)
    items, ref = match.candidates(), capture.provider_ref or line.provider_ref
    if match.kind == "capture_reversal":
        if not items or (capture.earlier and not retries.any_awaits_line(context, items)):
            failure = retries.failure(context, capture, None if items else ref, "capture_failed")
            apply_response(context, capture, failure, "settlement")
    elif capture.is_taken_back:
        retried(context, capture, ProviderResponse(outcome="approved"), "settlement")
    elif items:
        retries.apply_retry(context, match.claimed, capture, items)
    else:
        approval = ProviderResponse(outcome="approved", provider_ref=ref)
        apply_response(context, capture, approval, "settlement")
    return match


def _named(match: Match) -> Attempt | None:
    context, line, authorization = match.context, match.line, match.authorization
    reference, marks = read_reference(line.operation_reference)
    reference = reference if is_id(reference or "", "cap") else None
    charge_ids = (line.approval_ref, authorization.provider_ref, *line.aliases)
    ref = None if line.provider_ref in charge_ids else line.provider_ref
    if not (reference or ref):
        return None
    amount = (match.amount or 0) * (1 if match.kind == "capture" else -1)
    report = CaptureReport(
        amount=amount, reference=reference, provider_ref=ref, splits=marks.capture if marks else 0
    )
    if capture := find_capture(context, authorization, report, is_certain=False):
        return capture
    if match.claimed.allocation.by_hand or (reference is None and _has_unnamed(match, amount)):
        return None
    if match.amount is None:
        raise conflict(TOO_EARLY, "It was converted, and its own amount is not known yet.")
    if not 0 < amount <= MAX_AMOUNT:
        raise MismatchError(AMOUNT_MISMATCH, "has an amount that its type cannot have.")
    approval = ProviderResponse(outcome="approved", provider_ref=ref)
    return add_capture(context, authorization, report, approval, "settlement")


def _has_unnamed(match: Match, amount: int) -> bool:
    """Whether a file without our references may mean a capture whose id we were never told."""
    return any(
        each.amount == amount and each.provider_ref is None
        for each in captures_of(match.context, match.authorization)
        if each.status in (*AT_PROVIDER, "approved")
    )


def _by_amount(match: Match) -> Attempt:
    context, size = match.context, abs(match.amount or 0)
    items = match.candidates(CAPTURES)
    waiting = [item for item in items if awaits_line(context.payment, item)]
    alike = [
        item for item in (waiting if match.kind == "capture" else items) if item.amount == size
    ]
    if alike:
        return context.state.attempt(alike[0].attempt.id)
    if context.state.open_capture or not waiting:
        raise conflict(TOO_EARLY, "It fits no capture that is known and unsettled.")
    return context.state.attempt(min(waiting, key=lambda item: abs(item.amount - size)).attempt.id)
