"""Disputes. Money is booked from each movement that the provider reports, never from a status."""

from domain.core.ids import derive_id, is_id
from domain.core.money import format_money
from domain.core.refusals import conflict
from domain.ledger import payment_rules
from domain.ledger.chart import SUSPENSE
from domain.ledger.entries import Entry
from domain.payments.attempt import Attempt
from domain.payments.context import PaymentContext
from domain.payments.debits import dispute_status
from domain.payments.payment import (
    Dispute,
    DisputeFundsMoved,
    DisputeMovementRecognized,
    DisputeUpdated,
    Payment,
)
from domain.payments.providers import DisputeEvent, DisputeMovement
from domain.payments.shares import follow_chargebacks

SETTLEMENT_ONLY_STAGE = 0
"""The `DisputeEvent.stage` of a dispute that is known only from a settlement file's line."""


def require_capture(context: PaymentContext, authorization: Attempt) -> None:
    """Defer an event until the capture it follows is known, so arrival order does not matter."""
    is_the_payments = authorization.id == context.payment.approval
    if not authorization.captured and not (is_the_payments and context.payment.captured_by):
        raise conflict("too_early", "The capture that this report follows is not known yet.")


def apply_dispute_event(
    context: PaymentContext, authorization: Attempt, event: DisputeEvent
) -> None:
    require_capture(context, authorization)
    provider = authorization.provider
    if event.currency != authorization.instruction.currency:
        amount = format_money(event.amount, event.currency)
        summary = f"{provider} reports a dispute of {amount}, in another currency than the payment."
        context.open_case("dispute_in_other_currency", authorization, summary)
        return

    known = find_dispute(context, authorization, event.dispute_ref) or _dispute_without_id(
        context, authorization
    )
    dispute_id = known.id if known else new_dispute_id(context, provider, event.dispute_ref)
    if known is None or event.stage > known.latest.stage:
        updated = DisputeUpdated(
            dispute_id=dispute_id,
            approval=authorization.id,
            provider_ref=event.dispute_ref,
            status=dispute_status(context.payment, event.status),
            stage=event.stage,
            amount=event.amount,
            currency=event.currency,
            reason=event.reason,
            respond_by=event.respond_by,
            bars_refunds=event.bars_refunds,
        )
        context.record(updated)
    elif event.respond_by and not known.deadline and event.status == known.latest.status:
        # The notice with the deadline has been overtaken by the chargeback, which has none.
        context.record(known.latest.model_copy(update={"respond_by": event.respond_by}))
    booked = (
        {m.key for m in known.movements} | {r.key for r in known.recognized} if known else set()
    )
    for movement in event.movements:
        if movement.key in booked:
            continue
        booked.add(movement.key)
        moved = _booked_from_settlement(context, authorization, movement)
        if moved is None:
            move_funds(context, authorization, dispute_id, movement)
            continue
        context.record(
            DisputeMovementRecognized(dispute_id=dispute_id, key=movement.key, line_id=moved.key)
        )
        if moved.amount != movement.amount:
            theirs, ours = (format_money(abs(m.amount), event.currency) for m in (movement, moved))
            summary = f"{provider} reports {theirs} of a dispute that its line booked as {ours}."
            context.open_case("amount_mismatch", authorization, summary)


def move_funds(
    context: PaymentContext, authorization: Attempt, dispute_id: str, movement: DisputeMovement
) -> None:
    """Post a chargeback or its reversal in full, even if that overdraws the merchant.

    The merchant was never credited with a surplus charge, such as a late duplicate. If that is
    what is disputed, the suspense account pays instead.
    """
    if context.state.retrying_capture and authorization.id == context.payment.approval:
        # Which account pays depends on whether the retried capture goes to the merchant.
        raise conflict("too_early", "The retry of the capture that it disputes is not known yet.")
    surplus = context.is_surplus(authorization)
    entry = payment_rules.chargeback(
        authorization.provider,
        authorization.instruction.currency,
        amount=movement.amount,
        balance=SUSPENSE if surplus else context.payment.balance_account,
    )
    moved = DisputeFundsMoved(
        dispute_id=dispute_id,
        key=movement.key,
        amount=movement.amount,
        aliases=movement.aliases,
        surplus=surplus,
        at=context.effective_at,
    )
    context.record(moved)
    # If the payment was split, its sellers bear their parts.
    follow_chargebacks(context)
    context.post(f"{dispute_id}/{movement.key}", entry)
    if fee := dispute_fee_for(context.payment, moved):
        context.post(f"{dispute_id}/{movement.key}", fee)


def dispute_fee_for(payment: Payment, moved: DisputeFundsMoved) -> Entry | None:
    """Return the entry for the dispute's fee, if this is the only movement that has taken money."""
    currency = payment.request.currency
    amount = payment.requested.pricing.fee_for_dispute(currency)
    dispute = next(each for each in payment.disputes if each.id == moved.dispute_id)
    withdrawals = [each for each in dispute.movements if each.amount > 0 and not each.surplus]
    is_due = amount and withdrawals == [moved]
    return payment_rules.dispute_fee(currency, amount=amount) if is_due else None


def new_dispute_id(context: PaymentContext, provider: str, provider_ref: str) -> str:
    return derive_id("dsp", context.book, f"{provider}:{provider_ref}")


def disputes_of(context: PaymentContext, authorization: Attempt) -> list[Dispute]:
    return [each for each in context.payment.disputes if each.latest.approval == authorization.id]


def find_dispute(
    context: PaymentContext, authorization: Attempt, provider_ref: str
) -> Dispute | None:
    dispute_id = new_dispute_id(context, authorization.provider, provider_ref)
    for dispute in context.payment.disputes:
        latest = dispute.latest
        renamed = latest.approval == authorization.id and latest.provider_ref == provider_ref
        if dispute.id == dispute_id or renamed:
            return dispute
    return None


def _dispute_without_id(context: PaymentContext, authorization: Attempt) -> Dispute | None:
    """Find a dispute that uses its settlement line's id, because the file gave it none."""
    disputes = disputes_of(context, authorization)
    return next((each for each in disputes if is_id(each.latest.provider_ref, "lin")), None)


def _booked_from_settlement(
    context: PaymentContext, authorization: Attempt, movement: DisputeMovement
) -> DisputeFundsMoved | None:
    """Find the settlement line that already booked this movement, by id or else by amount.

    If two equal chargebacks are paired the wrong way round, each is still booked once.
    """
    disputes = disputes_of(context, authorization)
    paired = {each.line_id for dispute in disputes for each in dispute.recognized}
    for moved in (each for dispute in disputes for each in dispute.movements):
        same = movement.key in moved.aliases if moved.aliases else moved.amount == movement.amount
        if same and is_id(moved.key, "lin") and moved.key not in paired:
            return moved
    return None
