"""Applying a provider's event: finding the attempt that it is about, or creating one."""

import re
from dataclasses import dataclass

from domain.core.decision import Command, Decision
from domain.core.ids import book_of, derive_id, is_id
from domain.core.money import format_money
from domain.core.refusals import conflict, not_found
from domain.ledger.journal import balance_id
from domain.merchants.merchant import Merchant
from domain.payments.advance import advance
from domain.payments.attempt import (
    AT_PROVIDER,
    OPEN,
    OUTCOME_UNKNOWN,
    Attempt,
    Source,
    StrayChargeFound,
)
from domain.payments.context import PaymentContext
from domain.payments.disputes import apply_dispute_event, require_capture
from domain.payments.found_captures import reported_capture
from domain.payments.lost_shares import note_lost_capture, note_lost_refund
from domain.payments.operations import dashboard_operation_id, open_operation
from domain.payments.payment import AttemptAdded, Payment
from domain.payments.provider_ids import (
    correct_provider_ref,
    has_unconfirmed_ref,
    take_providers_ref,
)
from domain.payments.providers import (
    AttemptEvent,
    CaptureReport,
    DisputeEvent,
    ProviderEvent,
    ProviderResponse,
    SplitMarks,
    releases_remainder,
)
from domain.payments.responses import apply_response
from domain.payments.results import CONFLICT
from domain.payments.retries import (
    apply_retry_response,
    find_retried,
    give_up_displaced_retries,
    ids_of,
    may_be_retried,
)
from domain.routing.platform import PLATFORM_ID

WOULD_CHANGE = "report_is_news"
RESPONSE_AWAITED = "response_awaited"
TOO_EARLY = "too_early"
UNRECORDED = "attempt_not_in_log"

_UNDOING = re.compile(r"((?:pay|att)_[0-9a-f]{32}.*)-r[0-9]+")


@dataclass(frozen=True, kw_only=True)
class ApplyProviderEvent(Command[bool]):
    """Apply an event to the payment of `attempt_id`. Returns whether anything changed."""

    attempt_id: str
    provider: str
    report: ProviderEvent
    source: Source = "webhook"
    dry_run: bool = False
    """Refuse with `WOULD_CHANGE` instead of changing anything, so the caller can confirm first.

    While a send is in flight the code is `RESPONSE_AWAITED`, since its response may say the same.
    """

    def streams(self) -> tuple[str, ...]:
        book = book_of(self.attempt_id)
        return self.attempt_id, book, balance_id(book), PLATFORM_ID

    def decide(self, decision: Decision) -> bool:
        named = decision.find(self.attempt_id, Attempt)
        if named is None and decision.find(book_of(self.attempt_id), Merchant) is not None:
            raise conflict(UNRECORDED, "The merchant is ours, but the attempt is not in the log.")
        # A webhook signed by one provider must not change another provider's attempts.
        if named is None or named.provider != self.provider:
            raise not_found("attempt")
        context = PaymentContext(decision, decision.get(named.payment_id, Payment))
        before = context.state
        # After a loss, a repeated key may have made the operation since the caller looked for it.
        own = (each for each in before.attempts if each.approval and each.provider == self.provider)
        named = next((each for each in own if each.id == self.report.reference), named)
        apply_provider_event(context, named, self.report, self.source)
        if not decision.facts:
            return False
        if self.dry_run:
            if any(a.status == "sent" and context.now < a.deadline for a in before.attempts):
                raise conflict(RESPONSE_AWAITED, "The answer to a send may say the same.")
            raise conflict(WOULD_CHANGE, "The report says something new.")
        advance(context)
        return True


def apply_provider_event(
    context: PaymentContext, named: Attempt, event: ProviderEvent, source: Source
) -> None:
    authorization = context.state.attempt(named.approval or named.id)
    refs = [event.approval_ref]
    if isinstance(event, AttemptEvent) and event.action == "authorize":
        refs += event.answer.provider_ref, *event.answer.aliases
    for other in context.state.authorizations:
        if any(_has_ref(other, named.provider, ref) for ref in refs):
            authorization = other
    if isinstance(event, DisputeEvent):
        apply_dispute_event(context, authorization, event)
    elif event.action == "authorize":
        _apply_authorization_event(context, authorization, event, source)
    else:
        _apply_operation_event(context, authorization, named, event, source)


def _has_ref(attempt: Attempt, provider: str, provider_ref: str | None) -> bool:
    if provider_ref is None or attempt.provider != provider:
        return False
    return attempt.provider_ref == provider_ref or provider_ref in attempt.aliases


def _has_other_ref(attempt: Attempt, provider_ref: str | None) -> bool:
    """Whether the provider has given this attempt an id, and this is a different one."""
    if provider_ref is None or attempt.provider_ref is None:
        return False
    return not _has_ref(attempt, attempt.provider, provider_ref)


def _apply_authorization_event(
    context: PaymentContext, authorization: Attempt, event: AttemptEvent, source: Source
) -> None:
    response = event.answer
    if releases_remainder(event.reference):
        # Only the remainder was cancelled. The captures stand, even those that we have lost.
        return
    ref = response.provider_ref if response.outcome == "approved" else None
    if ref and _has_other_ref(authorization, ref) and has_unconfirmed_ref(context, authorization):
        authorization = take_providers_ref(context, authorization, ref)
    # A provider may give a challenged payment its lasting id only once the challenge is over.
    renamed = authorization.challenged and authorization.status in OPEN
    if ref and not authorization.captured and context.payment.request.rules.flow == "redirect":
        # Each try at the bank has its own id, so the first to succeed is no second charge.
        renamed = True
    # A settlement line may have named it first, by its charge alone.
    aliased = any(_has_ref(authorization, authorization.provider, ref) for ref in response.aliases)
    if _has_other_ref(authorization, response.provider_ref) and not renamed and not aliased:
        if response.outcome == "approved":
            apply_response(context, _stray_charge(context, authorization, event), response, source)
    elif _agrees(context, authorization, event):
        if response.outcome == "voided":
            _require_capture_result(context, authorization)
        apply_authorization_response(
            context, authorization, response, source, event.capture_reference, event.marks
        )


def apply_authorization_response(
    context: PaymentContext,
    authorization: Attempt,
    response: ProviderResponse,
    source: Source,
    captured_by: str | None,
    marks: SplitMarks | None = None,
) -> None:
    """Apply a response. A capture that the log lost keeps its id, so a retry is a replay."""
    amount = response.captured if response.outcome == "approved" else 0
    if context.payment.hold:
        if amount and response.captures is None and is_id(captured_by or "", "cap"):
            splits = marks.capture if marks else 0
            only = CaptureReport(amount=amount, reference=captured_by, splits=splits)
            response = response.model_copy(update={"captures": (only,)})
        apply_response(context, authorization, response, source)
        return
    # An automatic capture counts too: only as an operation can it fail and be retried.
    is_automatic = (captured_by or "").startswith(f"{authorization.id}-c")
    kind = authorization.id[:3] if is_automatic else "cap"
    # So can the capture of a surplus charge, which is found once the payment has another.
    is_second = authorization.id != context.payment.approval and may_be_retried(
        context, authorization
    )
    is_unbooked = is_second or not context.payment.captured_by
    if amount and is_unbooked and _is_lost(context, captured_by, kind):
        apply_response(context, authorization, response.model_copy(update={"captured": 0}), source)
        authorization = context.state.attempt(authorization.id)
        is_surplus = context.is_surplus(authorization)
        if _lacks_capture(context, authorization) if is_surplus else not context.state.open_capture:
            if not (is_automatic or is_surplus):
                note_lost_capture(context, marks.capture if marks else None)
            capture = open_operation(
                context,
                authorization,
                "capture",
                amount,
                # The merchant's key must stay free to capture the approval that the payment keeps.
                operation_id=None if is_surplus else captured_by,
                made_elsewhere=True,
            )
            apply_response(context, capture, ProviderResponse(outcome="approved"), source)
            return
    apply_response(context, authorization, response, source)


def _lacks_capture(context: PaymentContext, authorization: Attempt) -> bool:
    """Whether this approval has no capture on record, at a provider that retries failed ones."""
    has_capture = any(
        each.approval == authorization.id and each.action == "capture"
        for each in context.state.attempts
    )
    is_bare = authorization.status == "approved" and not (authorization.captured or has_capture)
    return is_bare and may_be_retried(context, authorization)


def _require_capture_result(context: PaymentContext, authorization: Attempt) -> None:
    """Wait for the capture's result: the void may cover only what a partial capture left."""
    capture = context.state.open_capture
    if capture and capture.approval == authorization.id and capture.status in AT_PROVIDER:
        raise conflict(TOO_EARLY, "The result of the capture is not known yet.")


def _stray_charge(context: PaymentContext, original: Attempt, event: AttemptEvent) -> Attempt:
    stray_id = derive_id("att", context.book, f"{original.provider}:{event.answer.provider_ref}")
    differences = {"reference": stray_id, "amount": event.amount, "currency": event.currency}
    found = StrayChargeFound(
        provider=original.provider,
        instruction=original.instruction.model_copy(update=differences),
        at=context.now,
    )
    stray = context.add(AttemptAdded(attempt_id=stray_id), context.decision.open(stray_id, found))
    summary = f"{original.provider} approved {original.id} twice. The second is being undone."
    if context.payment.request.rules.flow == "redirect":
        summary = "The shopper paid twice at the bank. The second payment is being refunded."
    context.open_case("duplicate_charge", stray, summary)
    return stray


def _apply_operation_event(
    context: PaymentContext,
    authorization: Attempt,
    named: Attempt,
    event: AttemptEvent,
    source: Source,
) -> None:
    response = event.answer
    if _is_about_another_charge(context, authorization, named, event):
        # After a loss, a repeated key can give one reference to operations on two charges.
        named = authorization
    is_early = _has_other_ref(authorization, event.approval_ref) or authorization.status in OPEN
    if not (context.payment.hold and event.action == "capture"):
        operation = _find_operation(context, authorization, named, event)
    elif is_early:
        operation = None
    elif (operation := reported_capture(context, authorization, event, source)) is None:
        return
    if operation:
        if _agrees(context, operation, event):
            if response.provider_ref and _is_done_without_id(operation):
                operation = correct_provider_ref(
                    context, operation, response.provider_ref, typed=False
                )
            if not apply_retry_response(context, operation, response, source):
                apply_response(context, context.state.attempt(operation.id), response, source)
        return
    if is_early:
        raise conflict(TOO_EARLY, "The approval that this report acts on is not known yet.")
    if event.action == "void":
        if response.outcome == "approved" and not releases_remainder(event.reference):
            apply_response(context, authorization, ProviderResponse(outcome="voided"), source)
        return
    if _repeats_capture(context, authorization, event):
        return
    lost_id = _lost_operation_id(context, authorization, event)
    ran = response.outcome in ("approved", "reversed") or (
        lost_id and response.outcome == "pending"
    )
    if ran and _same_currency(context, authorization, event):
        # It was made in the provider's dashboard, so it is booked even if funds are short.
        if event.action == "refund":
            require_capture(context, authorization)
            if response.outcome == "approved" and source == "webhook":
                _require_refundable(context, authorization, event.amount)
            give_up_displaced_retries(context, authorization, event.amount)
        operation_id: str | None = lost_id or dashboard_operation_id(
            authorization, event.action, response.provider_ref
        )
        if event.action == "capture" and context.is_surplus(authorization):
            # The merchant gets none of this money, so the id must not look like one of its own.
            operation_id = None
        if event.action == "capture" and lost_id:
            note_lost_capture(context, event.marks.capture if event.marks else None)
        operation = open_operation(
            context,
            authorization,
            event.action,
            event.amount,
            operation_id=operation_id,
            undoes=event.action == "refund" and context.is_surplus(authorization),
            made_elsewhere=True,
        )
        apply_response(context, operation, response, source)
        if event.action == "refund" and lost_id:
            note_lost_refund(context, operation)
        if undone_by(event.reference) == authorization.id and not operation.undoes:
            summary = "A lost log refunded this charge as a surplus. The payment may be unpaid."
            context.open_case(CONFLICT, operation, summary)
        payment = context.payment
        is_merchants = event.action == "refund" and not operation.undoes
        if is_merchants and payment.captured_by and not payment.captured:
            summary = "A refund was made at the provider of a capture that failed."
            context.open_case(
                "refunded_without_capture", context.state.attempt(payment.captured_by), summary
            )


def _is_about_another_charge(
    context: PaymentContext, authorization: Attempt, named: Attempt, event: AttemptEvent
) -> bool:
    """Whether the event's charge is not the one that the operation with its reference acts on."""
    if named.approval != authorization.id:
        return True
    is_unknown = _has_other_ref(authorization, event.approval_ref)
    return is_unknown and context.state.may_have_another_charge(authorization)


def _repeats_capture(context: PaymentContext, authorization: Attempt, event: AttemptEvent) -> bool:
    """Whether a settlement line already recovered this capture, without its id."""
    if (event.action, event.answer.outcome) != ("capture", "approved"):
        return False
    payment = context.payment
    if authorization.id != payment.approval or not payment.captured_by:
        return authorization.captured == event.amount
    capture = context.state.attempt(payment.captured_by)
    has_no_id = capture.id == authorization.id or capture.provider_ref is None
    return has_no_id and event.amount == (payment.captured or payment.reversed_capture)


def _lost_operation_id(
    context: PaymentContext, authorization: Attempt, event: AttemptEvent
) -> str | None:
    """The original id of a merchant's operation that the log has lost, if this is one.

    Under any other id, the merchant's retry of its idempotency key would run it a second time.
    """
    lost = not context.is_surplus(authorization) and _is_lost(
        context, event.reference, event.action[:3]
    )
    return event.reference if lost else None


def _is_lost(context: PaymentContext, reference: str | None, kind: str) -> bool:
    if not (reference and is_id(reference, kind) and book_of(reference) == context.book):
        return False
    return context.decision.find(reference, Attempt) is None


def undone_by(reference: str | None) -> str | None:
    """The authorization's id, if `reference` is the id of a refund of a surplus charge."""
    match = _UNDOING.fullmatch(reference or "")
    return match[1] if match else None


def _require_refundable(context: PaymentContext, authorization: Attempt, amount: int) -> None:
    """Defer a refund that would exceed the capture: another must have failed unreported."""
    payment = context.payment
    if context.is_surplus(authorization) or not payment.captured:
        return
    # The provider holds the money of a returned refund, and may use it for this one.
    returned = sum(context.state.attempt(each).amount for each in payment.retrying_refunds)
    captures = payment.hold.of(authorization.id) if payment.hold else ()
    captured = sum(each.amount for each in captures if not each.has_failed) or payment.captured
    if payment.refunded + payment.refunding - returned + amount > captured:
        raise conflict(TOO_EARLY, "With the refunds that we know of, this would pass the capture.")


def _find_operation(
    context: PaymentContext, authorization: Attempt, named: Attempt, event: AttemptEvent
) -> Attempt | None:
    provider_ref = event.answer.provider_ref
    operations = [
        attempt
        for attempt in context.state.attempts
        if attempt.approval == authorization.id and attempt.action == event.action
    ]
    for operation in reversed(operations):
        if provider_ref in ids_of(operation):
            return operation
    if retried := find_retried(context, operations, named, event):
        return retried
    if named.id == event.reference and named.action == event.action:
        return None if _has_other_ref(named, provider_ref) else named
    if event.action == "capture" and _lost_operation_id(context, authorization, event):
        # It is not the capture that we have sent since, even if their amounts are equal.
        operations = [each for each in operations if each.status not in OPEN]
    # Some providers repeat the payment's reference instead of the operation's own.
    if event.reference == authorization.id or event.action != "refund":
        for operation in operations:
            if _is_done_without_id(operation) and operation.amount == event.amount:
                return operation
            unnamed = operation.status in OUTCOME_UNKNOWN and operation.provider_ref is None
            if unnamed and (event.action == "void" or operation.amount == event.amount):
                # A dashboard refund looks the same, so wait for the outcome of our own.
                if event.action == "refund":
                    raise conflict(TOO_EARLY, "This may be a refund of ours that is unanswered.")
                return operation
    is_ours = is_id(event.reference or "", "ref") or undone_by(event.reference)
    if event.action == "refund" and event.answer.retried and not is_ours:
        # Booked as a new refund, it would be undone by the late report of the failure before it.
        raise conflict(TOO_EARLY, "It retries a refund from the dashboard that is not known yet.")
    return None


def _is_done_without_id(operation: Attempt) -> bool:
    """An operator settled it without giving its id, or it was brought back after a loss."""
    is_done = operation.action in ("capture", "refund") and operation.status == "approved"
    return is_done and operation.provider_ref is None


def _agrees(context: PaymentContext, attempt: Attempt, event: AttemptEvent) -> bool:
    if event.answer.outcome not in ("approved", "reversed") or event.action == "void":
        return True
    # A payment recovered from a settlement line has the captured amount, not the authorized.
    request = context.payment.request
    is_recovered = not request.tokens and request.vault is None and request.capture == "manual"
    held_more = is_recovered and attempt.action == "authorize" and event.amount > attempt.amount
    if event.amount != attempt.amount and not held_more:
        _open_mismatch_case(context, attempt, event)
        return False
    return _same_currency(context, attempt, event)


def _same_currency(context: PaymentContext, attempt: Attempt, event: AttemptEvent) -> bool:
    if event.currency != attempt.instruction.currency:
        _open_mismatch_case(context, attempt, event)
    return event.currency == attempt.instruction.currency


def _open_mismatch_case(context: PaymentContext, attempt: Attempt, event: AttemptEvent) -> None:
    theirs = format_money(event.amount, event.currency)
    ours = format_money(attempt.amount, attempt.instruction.currency)
    summary = f"{attempt.provider} reports {theirs} where we asked to {attempt.action} {ours}."
    context.open_case("amount_mismatch", attempt, summary)
