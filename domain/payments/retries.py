"""A provider's own retry of a capture or refund that failed after it had succeeded.

Until the retry comes or its window ends, the payment keeps its order and a refund keeps its money,
so that nobody is charged or refunded twice. The retry belongs to the same attempt, under the
provider's old id or a new one, and gets journal entries of its own.
"""

from domain.core.refusals import conflict
from domain.ledger import payment_rules
from domain.operations.cases import case_id, close_case
from domain.payments import results
from domain.payments.attempt import Attempt, AttemptDescribed, Source
from domain.payments.context import PaymentContext
from domain.payments.ending import fail_capture
from domain.payments.multiple_captures import book_capture
from domain.payments.operations import fee_share_of, release_refund
from domain.payments.payment import PaymentCaptured
from domain.payments.providers import AttemptEvent, ProviderResponse
from domain.payments.retry_events import (
    AttemptRetried,
    RefundReopened,
    RefundRetried,
    RetryGivenUp,
)
from domain.payments.shares import follow_capture, refund_parts, take_parts


def may_be_retried(context: PaymentContext, operation: Attempt) -> bool:
    terms = context.policy.providers.get(operation.provider)
    return terms is not None and terms.retries_failures


def ids_of(operation: Attempt) -> set[str | None]:
    """The provider's ids of an operation and of its retries."""
    runs = (*operation.earlier, operation)
    return {*(run.provider_ref for run in runs), *operation.aliases} - {None}


def find_retried(
    context: PaymentContext, operations: list[Attempt], named: Attempt, event: AttemptEvent
) -> Attempt | None:
    """Find the operation that an event with a new provider id is a retry of, if any."""
    response = event.answer
    if response.outcome not in ("approved", "reversed") or not may_be_retried(context, named):
        return None
    if named.id == event.reference and named.action == event.action:
        operations = [named]
    elif event.action == "refund" and not response.retried:
        # A refund from the provider's dashboard can have the amount of one that failed.
        return None
    alike = [each for each in operations if each.amount == event.amount]
    failed = [each for each in alike if each.status == "reversed"]
    if response.outcome == "approved" and failed:
        return max(failed, key=lambda each: each.retry_until or 0)
    if response.retried and (done := [each for each in alike if _is_retry_without_own_id(each)]):
        return done[0]
    has_id = any(each.provider_ref for each in alike if each.status != "declined")
    if (response.retried and alike) or (response.outcome == "reversed" and has_id):
        raise conflict("too_early", "It follows a failure or a retry that is not known yet.")
    return None


def _is_retry_without_own_id(operation: Attempt) -> bool:
    ids = {run.provider_ref for run in operation.earlier}
    return operation.provider_ref in ids


def apply_retry_response(
    context: PaymentContext, operation: Attempt, response: ProviderResponse, source: Source
) -> bool:
    """Apply a response that concerns a retry. Return whether it needs no further handling.

    Under one id, a late duplicate of a webhook looks like a new event. So only the first failure
    and the first retry are counted from webhooks, and later ones from settlement lines. A line does
    not say which failure it reports, so once lines are being counted, a new id does not prove a new
    failure.
    """
    ref = response.provider_ref
    if response.outcome == "reversed":
        if operation.retry_until and response.final:
            give_up(context, operation, response)
            return True
        is_counted_by_lines = any(map(_has_failed_by_line, operation.earlier[1:]))
        if not is_counted_by_lines and ref not in {run.provider_ref for run in operation.earlier}:
            return False
        # A final failure is new information if the failure before the retry was not final.
        before = operation.earlier[-1].answer
        return not (response.final and before and before.final is False)
    if response.outcome != "approved":
        return False
    is_new_id = ref is not None and ref not in ids_of(operation)
    if operation.status == "reversed":
        is_new_id &= operation.provider_ref is not None
        if is_new_id or operation.is_taken_back or (response.retried and not operation.earlier):
            retried(context, operation, response, source)
        return True
    if operation.earlier and ref and is_new_id:
        context.record_attempt(operation, AttemptDescribed(aliases=(ref,)))
    elif response.retried and not operation.earlier:
        raise conflict("too_early", "The failure that this retry follows is not known yet.")
    return False


def _has_failed_by_line(run: Attempt) -> bool:
    """Whether a settlement line reported this failure: it omits the id, or adds an alias."""
    return run.answer is not None and (run.answer.provider_ref is None or bool(run.answer.aliases))


def retried(
    context: PaymentContext, operation: Attempt, response: ProviderResponse, source: Source
) -> None:
    was_awaited = operation.retry_until is not None
    is_reopened = operation.action == "refund" and not (operation.undoes or was_awaited)
    splits = operation.asked.splits if operation.asked else None
    parts = refund_parts(context.payment, operation.amount, splits) if is_reopened else {}
    own = operation.amount - sum(parts.values())
    fee_share = fee_share_of(context, own, capture_id=operation.capture_id) if is_reopened else None
    event = AttemptRetried(
        source=source, answer=response, at=context.effective_at, fee_share=fee_share
    )
    operation = context.record_attempt(operation, event)
    if operation.action == "capture" and context.payment.hold:
        book_capture(context, operation, is_wanted=was_awaited)
    elif operation.action == "capture" and was_awaited:
        _recaptured(context, operation)
    elif operation.action == "capture":
        _recaptured_unwanted(context, operation, source)
    elif operation.undoes:
        results.refunded(context, operation)
    elif is_reopened:
        _refunded_late(context, operation, parts)
    else:
        context.record(RefundRetried(refund_id=operation.id, amount=operation.amount))
        results.post_refund(context, operation)


def give_up(
    context: PaymentContext, operation: Attempt, response: ProviderResponse | None = None
) -> None:
    """Stop waiting for a retry: its window has ended, or the provider has ruled it out."""
    operation = context.record_attempt(operation, RetryGivenUp(answer=response))
    if operation.action == "capture":
        if not context.payment.hold:
            fail_capture(context, operation)
    elif operation.undoes:
        results.undo_failed(context, context.state.attempt(operation.approval or ""))
    else:
        release_refund(context, operation, after_success=True)


def give_up_displaced_retries(context: PaymentContext, authorization: Attempt, amount: int) -> None:
    """Give up the retries whose money a refund from the provider's dashboard has used."""
    for refund_id in () if context.is_surplus(authorization) else context.payment.retrying_refunds:
        payment = context.payment
        captured = payment.captured or payment.reversed_capture
        if payment.refunded + payment.refunding + amount > captured:
            give_up(context, context.state.attempt(refund_id))


def _recaptured(context: PaymentContext, capture: Attempt) -> None:
    """Book a retried capture. It exactly undoes the reversal, so the fee is the original one."""
    payment = context.payment
    amount, fee = payment.reversed_capture, payment.reversed_fee
    context.record(PaymentCaptured(attempt_id=capture.id, amount=amount, fee=fee, adopts=False))
    entry = payment_rules.capture(
        capture.provider,
        payment.request.currency,
        amount=amount,
        fee=fee,
        balance=payment.balance_account,
    )
    context.post(capture.source, entry)
    follow_capture(context)
    _close_refund_case(context, capture)


def _recaptured_unwanted(context: PaymentContext, capture: Attempt, source: Source) -> None:
    """Book a late recapture as a surplus to refund, since the order may be paid by now."""
    authorization = context.state.attempt(capture.approval or "")
    if authorization.status == "reversed":
        again = AttemptRetried(
            source=source, answer=ProviderResponse(outcome="approved"), at=context.effective_at
        )
        authorization = context.record_attempt(authorization, again)
        _close_refund_case(context, authorization)
    elif authorization.captured or context.payment.captured:
        summary = f"{capture.provider} reports a second capture of one approval."
        context.open_case(results.CONFLICT, capture, summary, reopen=True)
        return
    else:
        authorization = context.record_attempt(
            authorization, AttemptDescribed(captured=capture.amount)
        )
    results.surplus_captured(context, authorization, capture.amount)


def _close_refund_case(context: PaymentContext, attempt: Attempt) -> None:
    stream = case_id(context.book, "refunded_without_capture", attempt.id)
    close_case(context.decision, stream, "resolved", "The provider captured it again.")


def _refunded_late(context: PaymentContext, refund: Attempt, parts: dict[str, int]) -> None:
    """Book a refund that the provider paid after we gave it up, even if funds are short."""
    amount, fee_share = refund.amount, refund.fee_share
    entry = payment_rules.refund_requested(
        refund.instruction.currency,
        amount=amount - sum(parts.values()),
        fee_share=fee_share,
        balance=context.payment.balance_account,
    )
    context.record(RefundReopened(refund_id=refund.id, amount=amount, fee_share=fee_share))
    take_parts(context, refund.id, parts, may_refuse=False)
    context.post(refund.source, entry)
    results.refunded(context, refund)
    summary = (
        f"{refund.provider} paid this refund after the merchant was told that it had failed. "
        "It is booked as done. The shopper may also have been paid another way."
    )
    context.open_case(results.CONFLICT, refund, summary, reopen=True)
