"""What follows from an attempt's result: adopting an approval, and booking the money it moved."""

from collections.abc import Set

from domain.core.ids import derive_id
from domain.ledger import payment_rules
from domain.ledger.entries import Entry
from domain.payments.attempt import (
    CARD_IDS,
    NEVER_RAN,
    OPEN,
    Attempt,
    AttemptApproved,
    AttemptDeclined,
    AttemptDescribed,
    AttemptParked,
    AttemptReversed,
    AttemptVoided,
    Source,
)
from domain.payments.cards import record_decline
from domain.payments.context import PaymentContext
from domain.payments.ending import close_undo_cases, fail_capture, stop
from domain.payments.methods import method_named
from domain.payments.multiple_captures import book_capture, reverse_capture
from domain.payments.operations import open_operation, release_refund, withdraw
from domain.payments.payment import (
    CaptureReversed,
    CardSaved,
    PaymentAuthorized,
    PaymentCaptured,
    RefundSucceeded,
)
from domain.payments.providers import Action, ProviderResponse
from domain.payments.remainder import end_hold
from domain.payments.retry_events import RefundRetrying
from domain.payments.shares import follow_capture, send_shares, splits_for
from domain.risk.holds import hold_capture
from domain.routing.failover import failover_fee

CONFLICT = "conflicting_reports"


def approved(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    # A shopper can still pay at the bank after the provider has closed the offer.
    is_paid_late = (
        attempt.status == "voided" and not method_named(attempt.instruction.method).can_hold
    )
    if attempt.status in ("voided", "reversed") and not is_paid_late:
        return
    if attempt.status == "approved":
        _add_details(context, attempt, response, source)
    elif attempt.action == "authorize":
        _authorization_approved(context, attempt, response, source)
    elif attempt.action == "refund" and attempt.status not in OPEN:
        _refund_ran_after_all(context, attempt, response, source)
    else:
        operation = context.record_attempt(attempt, AttemptApproved(source=source, answer=response))
        authorization = _authorization_of(context, operation)
        if operation.action == "capture" and context.payment.hold:
            book_capture(context, operation, is_wanted=attempt.status in OPEN)
        elif operation.action == "capture":
            _captured(context, authorization, operation.amount, by=operation)
        elif operation.action == "refund":
            refunded(context, operation)
        elif not operation.releases_remainder:
            voided(context, authorization, ProviderResponse(outcome="voided"), source)


def declined(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    if attempt.status not in OPEN:
        is_operation = attempt.action != "authorize" and not attempt.releases_remainder
        if attempt.is_booked_by_hand and source == "webhook":
            summary = (
                f"{attempt.provider} reports as declined what an operator booked as done. "
                "Settle it again, as declined, to reverse that."
            )
            context.open_case(CONFLICT, attempt, summary)
        elif attempt.status == "approved" and is_operation and source == "webhook":
            _open_conflict_case(context, attempt)
        return
    attempt = context.record_attempt(attempt, AttemptDeclined(source=source, answer=response))
    if attempt.action == "authorize":
        if response.outcome == "declined":
            record_decline(context.decision, context.book, context.payment.request, response)
        return
    if attempt.action == "refund" and not attempt.undoes:
        release_refund(context, attempt, after_success=False)
        return

    if attempt.releases_remainder:
        return

    authorization = _authorization_of(context, attempt)
    if attempt.action != "refund" and response.captured and not context.payment.hold:
        # It failed because somebody had captured the authorization first.
        approval = ProviderResponse(
            outcome="approved", captured=response.captured, aliases=response.aliases
        )
        approved(context, authorization, approval, source)
        if attempt.undoes and not context.state.attempt(authorization.id).captured:
            # There is nothing that we may refund, and another void would fail as this one did.
            undo_failed(context, context.state.attempt(authorization.id))
    elif attempt.undoes:
        # An undo that never ran was not refused, so it is simply made again. A refused void does
        # not matter either once the authorization is captured, because a refund replaces it.
        is_overtaken = attempt.action == "void" and authorization.captured
        if response.code == NEVER_RAN or is_overtaken:
            return
        if attempt.action == "void" and _is_released(context, authorization):
            voided(context, authorization, ProviderResponse(outcome="voided"), source)
        else:
            undo_failed(context, authorization)
    elif authorization.status == "voided":
        stop(context, "canceled", "voided_at_provider")
    elif context.payment.request.capture == "automatic" and not context.payment.captured:
        stop(context, "failed", "capture_failed")


def _is_released(context: PaymentContext, authorization: Attempt) -> bool:
    """Releasing the remainder after a capture has failed leaves nothing for a void to release."""
    releases = (each for each in context.state.voids_of(authorization) if each.releases_remainder)
    return any(each.status == "approved" for each in releases)


def voided(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    if attempt.action == "void":
        approved(context, attempt, response, source)
        return
    if attempt.action != "authorize":
        voided(context, _authorization_of(context, attempt), response, source)
        declined(context, context.state.attempt(attempt.id), response, source)
        return
    authorization = attempt
    adopted = authorization.id == context.payment.approval
    if (hold := context.payment.hold) and hold.of(authorization.id):
        end_hold(context, authorization, "voided_at_provider")
        return
    # After a capture, only the rest of the hold can lapse, and that moves no money.
    if authorization.captured or (adopted and context.payment.captured):
        return
    if authorization.status not in OPEN and authorization.status not in ("approved", "abandoned"):
        return
    context.record_attempt(authorization, AttemptVoided(source=source, answer=response))
    if authorization.status == "approved" and (not adopted or context.payment.ending):
        close_undo_cases(context, authorization, "The hold was released.")
    for operation in context.state.attempts:
        if operation.approval == authorization.id and operation.status == "queued":
            withdraw(context, operation, "authorization_voided")
    capture = context.state.open_capture
    if adopted and (failed := context.state.retrying_capture):
        fail_capture(context, failed)
    elif authorization.status in OPEN and context.state.voids_of(authorization):
        # We cancelled it ourselves. Unless the payment is ending, the next provider is tried.
        return
    elif authorization.status in OPEN or (adopted and capture is None):
        stop(context, "canceled", "voided_at_provider")


def reversed_later(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    if attempt.action not in ("capture", "refund") or attempt.status == "reversed":
        return
    if attempt.status in OPEN:
        # Only what succeeded can be reversed. Booking both gives the same entries in any order.
        success = ProviderResponse(outcome="approved", provider_ref=response.provider_ref)
        approved(context, attempt, success, source)
    had_succeeded = context.state.attempt(attempt.id).status == "approved"
    # Nobody waits for the retry of a capture that the payment does not want.
    payment = context.payment
    booked = payment.hold.latest(attempt.id) if payment.hold else None
    is_merchants = not booked.is_surplus if booked else attempt.id == payment.captured_by
    is_wanted = attempt.action == "refund" or (is_merchants and not payment.ending)
    waits = had_succeeded and is_wanted and response.final is False
    until = context.now + context.policy.provider_retry_window if waits else None
    operation = context.record_attempt(
        attempt, AttemptReversed(source=source, answer=response, retry_until=until)
    )
    if not had_succeeded:
        return
    currency = operation.instruction.currency
    if booked:
        reverse_capture(context, operation, booked)
    elif _was_the_surplus(context, operation):
        surplus_reversed(context, _authorization_of(context, operation), source)
    elif operation.action == "capture":
        capture_reversed(context, operation)
    elif operation.undoes:
        entry = payment_rules.surplus_refund(operation.provider, currency, amount=operation.amount)
        context.post(operation.source, entry.reversed())
        if not waits:
            undo_failed(context, _authorization_of(context, operation))
    else:
        context.post(operation.source, _refund_entry(operation).reversed())
        if waits:
            context.record(RefundRetrying(refund_id=operation.id, amount=operation.amount))
        else:
            release_refund(context, operation, after_success=True)


def _authorization_of(context: PaymentContext, attempt: Attempt) -> Attempt:
    return context.state.attempt(attempt.approval or attempt.id)


def _authorization_approved(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    payment = context.payment
    wanted = attempt.status in OPEN and not payment.ending and not payment.approval
    approval = AttemptApproved(source=source, answer=response, at=context.effective_at)
    attempt = context.record_attempt(attempt, approval)
    if not wanted:
        if response.captured:
            surplus_captured(context, attempt, response.captured)
    elif response.captured:
        _book_capture(context, attempt, response.captured, adopts=True)
    elif payment.request.only_saves_card:
        context.record(CardSaved(approval=attempt.id))
        if payment.is_held:
            hold_capture(context, context.now + context.policy.authorization_lifetime)
    else:
        expires_at = response.expires_at or context.now + context.policy.authorization_lifetime
        has_backup = context.merchant.reauthorize and len(payment.request.tokens) > 1
        authorized = PaymentAuthorized(
            approval=attempt.id,
            expires_at=expires_at,
            reauthorize_at=expires_at - context.policy.reauthorize_before_expiry
            if has_backup and not payment.hold
            else None,
        )
        context.record(authorized)
        if payment.is_held:
            hold_capture(context, expires_at)
        elif payment.request.capture == "automatic":
            open_operation(context, attempt, "capture", attempt.amount)


def _add_details(
    context: PaymentContext, attempt: Attempt, response: ProviderResponse, source: Source
) -> None:
    names = response.aliases
    if response.provider_ref and attempt.provider_ref in names:
        # A settlement line named it by what is only an alias to the provider's other reports.
        names = (response.provider_ref, *(name for name in names if name != attempt.provider_ref))
    if aliases := tuple(alias for alias in names if alias not in attempt.aliases):
        attempt = context.record_attempt(attempt, AttemptDescribed(aliases=aliases))
    if known := attempt.answer:
        # The first response may have lacked the card ids that a recurring payment needs.
        missing = {name: getattr(response, name) for name in CARD_IDS if not getattr(known, name)}
        if any(missing.values()):
            attempt = context.record_attempt(attempt, AttemptDescribed(**missing))
    if attempt.action != "authorize" or not response.captured or attempt.captured:
        return
    if attempt.id == context.payment.approval and context.payment.captured_by:
        return
    capture = context.state.open_capture
    if capture and capture.approval == attempt.id and capture.amount == response.captured:
        approved(
            context,
            capture,
            ProviderResponse(outcome="approved", captured=response.captured),
            source,
        )
    else:
        _captured(context, attempt, response.captured, by=attempt)


def _captured(context: PaymentContext, authorization: Attempt, amount: int, *, by: Attempt) -> None:
    adopted = authorization.id == context.payment.approval
    if authorization.captured or (adopted and context.payment.captured_by):
        context.open_case(CONFLICT, by, f"{by.provider} reports a second capture of one approval.")
        return
    if context.is_surplus(authorization):
        authorization = context.record_attempt(authorization, AttemptDescribed(captured=amount))
        surplus_captured(context, authorization, amount)
        return
    _book_capture(context, by, amount, adopts=False)
    capture = context.state.open_capture
    if capture and capture.status == "queued":
        withdraw(context, capture, "already_captured")


def _book_capture(context: PaymentContext, by: Attempt, amount: int, *, adopts: bool) -> None:
    payment = context.payment
    currency = payment.request.currency
    splits = splits_for(context.state, by, amount)
    rest = amount - sum(each.amount for each in splits)
    fee = min(rest, payment.requested.pricing.fee(rest, currency))
    fee += failover_fee(context, _authorization_of(context, by), amount, at_most=rest - fee)
    context.record(PaymentCaptured(attempt_id=by.id, amount=amount, fee=fee, adopts=adopts))
    entry = payment_rules.capture(
        by.provider, currency, amount=amount, fee=fee, balance=payment.balance_account
    )
    context.post(by.id, entry)
    if splits:
        send_shares(context, splits)


def surplus_captured(context: PaymentContext, authorization: Attempt, amount: int) -> None:
    currency = authorization.instruction.currency
    entry = payment_rules.surplus_charge(authorization.provider, currency, amount=amount)
    context.post(authorization.source, entry)


def _was_the_surplus(context: PaymentContext, operation: Attempt) -> bool:
    """Whether this is the capture, and the only one, of an approval that is booked as surplus."""
    authorization = _authorization_of(context, operation)
    return (
        operation.action == "capture"
        and context.is_surplus(authorization)
        and (authorization.status, authorization.captured) == ("approved", operation.amount)
        and not _has(context, authorization, "capture", {"approved"})
    )


def _has(
    context: PaymentContext, authorization: Attempt, action: Action, statuses: Set[str]
) -> bool:
    operations = (each for each in context.state.attempts if each.approval == authorization.id)
    return any(
        each.action == action and each.status in statuses and not each.releases_remainder
        for each in operations
    )


def surplus_reversed(context: PaymentContext, authorization: Attempt, source: Source) -> None:
    """The capture of an unwanted approval has failed, which leaves only its hold to undo."""
    response = ProviderResponse(outcome="reversed", code="capture_failed")
    authorization = context.record_attempt(
        authorization, AttemptReversed(source=source, answer=response)
    )
    currency = authorization.instruction.currency
    entry = payment_rules.surplus_charge(
        authorization.provider, currency, amount=authorization.captured
    )
    context.post(authorization.source, entry.reversed())
    for each in context.state.attempts:
        if each.approval == authorization.id and (each.action, each.status) == ("refund", "queued"):
            withdraw(context, each, "capture_failed")
    close_undo_cases(context, authorization, "The capture failed.")
    if _has(context, authorization, "refund", {"approved"}):
        _open_refund_without_capture_case(context, authorization)
    if not _has(context, authorization, "void", OPEN | {"approved"}):
        open_operation(context, authorization, "void", authorization.amount, undoes=True)


def capture_reversed(context: PaymentContext, capture: Attempt) -> None:
    payment = context.payment
    if payment.captured_by != capture.id:
        context.open_case(CONFLICT, capture, "A capture that was not the merchant's was reversed.")
        return
    amount, fee = payment.captured, payment.fee
    entry = payment_rules.capture(
        capture.provider,
        payment.request.currency,
        amount=amount,
        fee=fee,
        balance=payment.balance_account,
    )
    context.record(CaptureReversed(amount=amount, fee=fee))
    follow_capture(context)
    context.post(capture.source, entry.reversed())
    if capture.retry_until is None:
        fail_capture(context, capture)
    # A refund that is still queued waits for the retry, and fails if none comes.
    refunds = (
        each for each in context.state.attempts if each.action == "refund" and not each.undoes
    )
    unsent = sum(each.amount for each in refunds if each.status == "queued")
    if context.payment.refunded or context.payment.refunding > unsent:
        _open_refund_without_capture_case(context, capture)


def _open_refund_without_capture_case(context: PaymentContext, capture: Attempt) -> None:
    summary = "The capture failed after a refund of it had been sent."
    if context.payment.division:
        summary += " A resolution pays its own merchant. Pass on the sellers' parts by transfer."
    context.open_case("refunded_without_capture", capture, summary, reopen=bool(capture.earlier))


def refunded(context: PaymentContext, refund: Attempt) -> None:
    provider, currency, amount = refund.provider, refund.instruction.currency, refund.amount
    if refund.undoes:
        entry = payment_rules.surplus_refund(provider, currency, amount=amount)
        context.post(refund.source, entry)
        if (authorization := _authorization_of(context, refund)).status == "reversed":
            _open_refund_without_capture_case(context, authorization)
        return
    context.record(RefundSucceeded(refund_id=refund.id, amount=amount, fee_share=refund.fee_share))
    post_refund(context, refund)


def post_refund(context: PaymentContext, refund: Attempt) -> None:
    context.post(refund.source, _refund_entry(refund))


def _refund_entry(refund: Attempt) -> Entry:
    return payment_rules.refund(
        refund.provider,
        refund.instruction.currency,
        amount=refund.amount,
        fee_share=refund.fee_share,
    )


def _refund_ran_after_all(
    context: PaymentContext, failed: Attempt, response: ProviderResponse, source: Source
) -> None:
    """Book a failed refund that ran after all as a new one, since its funds were released."""
    again_id = derive_id("ref", context.book, f"again:{failed.id}")
    if again_id in context.payment.attempts:
        return
    again = open_operation(
        context,
        _authorization_of(context, failed),
        "refund",
        failed.amount,
        operation_id=again_id,
        undoes=failed.undoes,
        asked=failed.asked,
        made_elsewhere=True,
    )
    approved(context, again, response, source)
    _open_conflict_case(context, failed)


def _open_conflict_case(context: PaymentContext, operation: Attempt) -> None:
    summary = (
        f"{operation.provider} reported this {operation.action} both as done and as failed. "
        "It is booked as done."
    )
    context.open_case(CONFLICT, operation, summary)


def undo_failed(context: PaymentContext, authorization: Attempt) -> None:
    if authorization.status == "approved" and authorization.amount:
        context.record_attempt(authorization, AttemptParked())
        summary = f"{authorization.provider} would not void or refund an unwanted approval."
        context.open_case("undo_failed", authorization, summary, reopen=True)
