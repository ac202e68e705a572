"""Step 2 of 3, apply: record on the payment whatever a line reports that we did not know.

A line can be our first evidence of an unknown attempt's outcome, of a refund that was made in the
provider's dashboard, or of a chargeback. That is applied by the same rules as a webhook's event.
"""

from dataclasses import replace

from domain.core.ids import is_id
from domain.core.money import MAX_AMOUNT
from domain.core.refusals import conflict
from domain.ledger import payment_rules
from domain.payments.attempt import AttemptReversed
from domain.payments.debits import dispute_status
from domain.payments.disputes import (
    SETTLEMENT_ONLY_STAGE,
    disputes_of,
    find_dispute,
    move_funds,
    new_dispute_id,
    require_capture,
)
from domain.payments.payment import DisputeUpdated, UncapturedRestFound
from domain.payments.provider_events import (
    TOO_EARLY,
    apply_authorization_response,
    apply_provider_event,
)
from domain.payments.providers import (
    Action,
    AttemptEvent,
    DisputeMovement,
    DisputeStatus,
    ProviderResponse,
    read_reference,
)
from domain.payments.responses import apply_response
from domain.payments.results import capture_reversed, surplus_reversed
from domain.payments.retries import retried
from domain.settlement import retries
from domain.settlement.captures import apply_capture_line
from domain.settlement.claims import AMOUNT_MISMATCH, UNEXPECTED_LINE
from domain.settlement.debit_credits import apply_credit
from domain.settlement.items import CAPTURES, REFUND_REVERSALS, REFUNDS
from domain.settlement.matching import Match, MismatchError, find_authorization


def apply_line(match: Match) -> Match:
    """Return the match, which moves to the new attempt if the line revealed a second charge."""
    if match.kind == "capture" and match.is_another_charge():
        match = _apply_second_charge(match)
    if match.context.payment.hold and match.kind in ("capture", "capture_reversal"):
        match = apply_capture_line(match)
    elif match.is_of_uncollected_debit():
        apply_credit(match.context, match.authorization, is_taken_back=match.kind != "capture")
    elif match.kind == "capture":
        _apply_capture(match)
    elif match.kind == "partial_capture_reversal":
        _apply_uncaptured_amount(match)
    elif match.kind == "capture_reversal":
        _apply_capture_reversal(match)
    elif match.kind in ("refund", "refund_reversal"):
        _apply_refund(match)
    elif match.chargeback is None:
        _apply_chargeback(match)
    return match


def _size(match: Match, sign: int) -> int:
    """Return the unsigned amount of a transaction that only this line reports."""
    if match.amount is None:
        raise conflict(TOO_EARLY, "It was converted, and its own amount is not known yet.")
    if not 0 < match.amount * sign <= MAX_AMOUNT:
        raise MismatchError(AMOUNT_MISMATCH, "has an amount that its type cannot have.")
    return match.amount * sign


def _approval(match: Match, provider_ref: str | None, captured: int) -> ProviderResponse:
    return ProviderResponse(
        outcome="approved", provider_ref=provider_ref, aliases=match.line.aliases, captured=captured
    )


def _apply_event(match: Match, action: Action, response: ProviderResponse, amount: int) -> None:
    named, marks = read_reference(match.line.operation_reference)
    event = AttemptEvent(
        action=action,
        answer=response,
        reference=named if is_id(named or "", action[:3]) else None,
        marks=marks,
        approval_ref=response.provider_ref if action == "authorize" else None,
        amount=amount,
        currency=match.currency,
    )
    apply_provider_event(match.context, match.authorization, event, "settlement")


def _apply_second_charge(match: Match) -> Match:
    amount = _size(match, 1)
    # One of several captures is booked next, under its own id.
    is_named = match.context.payment.hold and match.line.operation_reference
    response = _approval(match, match.line.approval_ref, 0 if is_named else amount)
    _apply_event(match, "authorize", response, amount)
    return replace(match, authorization_id=find_authorization(match.context, match.claimed).id)


def _apply_capture(match: Match) -> None:
    if not (items := match.candidates()):
        _apply_first_capture(match)
    elif operation := retries.capture_of(match.context, match.authorization):
        retries.apply_retry(match.context, match.claimed, operation, items)
    if match.credits_whole_authorization():
        _apply_uncaptured_amount(match)


def _apply_first_capture(match: Match) -> None:
    context, line, authorization = match.context, match.line, match.authorization
    capture, earlier = context.state.open_capture, retries.capture_of(context, authorization)
    named, marks = read_reference(line.operation_reference)
    # A capture that the log has lost is not the one that we have sent since.
    is_lost = is_id(named or "", "cap") and named not in context.payment.attempts
    if capture and capture.approval == authorization.id and not is_lost:
        response = _approval(match, capture.provider_ref or line.provider_ref, capture.amount)
        apply_response(context, capture, response, "settlement")
    elif earlier and earlier.is_taken_back:
        retried(context, earlier, _approval(match, line.provider_ref, 0), "settlement")
    elif authorization.status in ("approved", "voided"):
        amount = min(_size(match, 1), authorization.amount)
        response = _approval(match, line.provider_ref or line.key, amount)
        _apply_event(match, "capture", response, amount)
    else:
        names_payment = line.approval_ref not in (None, *line.aliases)
        ref = None if authorization.provider_ref and not names_payment else line.approval_ref
        # The line can name a capture of ours here only if the log has lost that capture.
        amount = authorization.amount
        if is_id(named or "", "cap"):
            amount = min(_size(match, 1), amount)
        response = _approval(match, ref, amount)
        apply_authorization_response(context, authorization, response, "settlement", named, marks)


def _apply_uncaptured_amount(match: Match) -> None:
    """Create the two items for the uncaptured amount, which Stripe credits and then debits."""
    context = match.context
    require_capture(context, match.authorization)
    capture_id, rest = context.payment.captured_by, match.uncaptured_amount()
    if capture_id and rest > 0 and not context.payment.uncaptured:
        provider = match.claimed.provider
        entry = payment_rules.uncaptured_credited(provider, match.currency, amount=rest)
        context.record(UncapturedRestFound(amount=rest, at=context.effective_at))
        context.post(capture_id, entry)
        context.post(capture_id, entry.reversed())


def _apply_capture_reversal(match: Match) -> None:
    context, reversals, code = match.context, match.candidates(), "capture_failed"
    operation = retries.capture_of(context, match.authorization)
    if operation and operation.earlier and not retries.any_awaits_line(context, reversals):
        failure = retries.failure(context, operation, None, code)
        apply_response(context, operation, failure, "settlement")
    elif not reversals:
        require_capture(context, match.authorization)
        item = match.best_item(CAPTURES)
        if operation and (item.kind == "surplus_charge" or operation.id == item.attempt.id):
            failure = retries.failure(context, operation, match.line.provider_ref, code)
            apply_response(context, operation, failure, "settlement")
        elif item.kind == "surplus_charge":
            surplus_reversed(context, item.attempt, "settlement")
        else:
            # It was authorized and captured in one step. Only a line, no webhook, reverses that.
            response = ProviderResponse(outcome="reversed", code=code)
            reversal = AttemptReversed(source="settlement", answer=response)
            capture_reversed(context, context.record_attempt(item.attempt, reversal))


def _apply_refund(match: Match) -> None:
    context, refund, ref = match.context, match.refund, match.line.provider_ref
    is_reversal = match.kind == "refund_reversal"
    if refund is None:
        _apply_external_refund(match)
    elif refund.is_taken_back and not is_reversal:
        retried(context, refund, _refund_response(match, ref), "settlement")
    else:
        items = [item for item in match.candidates() if item.attempt.id == refund.id]
        failed_again = (
            is_reversal and refund.earlier and not retries.any_awaits_line(context, items)
        )
        if not items or failed_again:
            response = _refund_response(match, refund.provider_ref or ref)
            apply_response(context, refund, response, "settlement")
        elif not is_reversal:
            retries.apply_retry(context, match.claimed, refund, items)


def _apply_external_refund(match: Match) -> None:
    """Record a refund that we did not request, such as one from the provider's dashboard."""
    require_capture(match.context, match.authorization)
    amount, ref = _size(match, -1 if match.kind == "refund" else 1), match.line.provider_ref
    if ref is None:
        raise MismatchError(UNEXPECTED_LINE, "is no refund of ours, and has no id of its own.")
    left = sum(item.amount for item in match.candidates((*CAPTURES, *REFUNDS, *REFUND_REVERSALS)))
    if match.kind == "refund" and amount > left:
        raise conflict(TOO_EARLY, "It would refund more than is left of the charge.")
    _apply_event(match, "refund", _refund_response(match, ref), amount)


def _refund_response(match: Match, ref: str | None) -> ProviderResponse:
    response = ProviderResponse(outcome="approved", provider_ref=ref)
    if match.kind == "refund_reversal":
        response = retries.failure(match.context, match.authorization, ref)
    return response.model_copy(update={"aliases": (match.line.key,)})


def _apply_chargeback(match: Match) -> None:
    context, line, authorization = match.context, match.line, match.authorization
    taken = _size(match, -1) if match.kind == "chargeback" else -_size(match, 1)
    require_capture(context, authorization)
    allocation, payment = match.claimed.allocation, context.payment
    # A manual match needs no second approver, so it may move no more than the payment has.
    fits = -payment.disputed <= taken <= payment.captured - payment.disputed
    if allocation.by_hand and not allocation.account and not fits:
        summary = "moves more than that payment has. An adjustment can give it to its merchant."
        raise MismatchError(UNEXPECTED_LINE, summary)
    # Sum over all disputes, because a file may give a reversal another id than its chargeback.
    disputes = disputes_of(context, authorization)
    if taken < 0 and sum(m.amount for each in disputes for m in each.movements) + taken < 0:
        raise conflict(TOO_EARLY, "It gives back more than is known to be charged back.")
    payment_refs = {line.key, line.approval_ref}
    payment_refs |= {ref for a in context.state.attempts for ref in (a.provider_ref, *a.aliases)}
    ref = next((r for r in (*line.aliases, line.provider_ref) if r not in payment_refs), None)
    dispute = find_dispute(context, authorization, ref) if ref else next(reversed(disputes), None)
    if dispute and sum(1 if m.amount * taken > 0 else -1 for m in dispute.movements) > 0:
        raise conflict(TOO_EARLY, "Its dispute has already moved the money this way.")
    ref = ref or match.claimed.id
    dispute_id = dispute.id if dispute else new_dispute_id(context, authorization.provider, ref)
    if dispute is None or dispute.latest.stage == SETTLEMENT_ONLY_STAGE:
        outstanding = taken + sum(m.amount for m in dispute.movements) if dispute else taken
        # Adyen returns the money before the issuer has accepted the defence.
        if_repaid: DisputeStatus = "under_review" if line.type == "chargebackreversed" else "won"
        updated = DisputeUpdated(
            dispute_id=dispute_id,
            approval=authorization.id,
            provider_ref=dispute.latest.provider_ref if dispute else ref,
            status=dispute_status(payment, "open") if outstanding > 0 else if_repaid,
            stage=SETTLEMENT_ONLY_STAGE,
            amount=abs(taken),
            currency=match.currency,
        )
        context.record(updated)
    own_id = (line.key,) if line.key in line.aliases else ()
    movement = DisputeMovement(key=match.claimed.posting_key, amount=taken, aliases=own_id)
    move_funds(context, authorization, dispute_id, movement)
