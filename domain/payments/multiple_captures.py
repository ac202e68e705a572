"""Booking the captures of a payment that takes several. Each settles, and can fail, on its own.

A capture changes only the pending balance. So one that has settled is first made pending again,
and `release_capture` afterwards makes available whatever no unsettled capture accounts for.
"""

from collections import Counter
from collections.abc import Sequence

from domain.core.money import apportion, share
from domain.core.values import Instant
from domain.ledger import payment_rules, settlement_rules, transfer_rules
from domain.ledger.chart import PENDING
from domain.ledger.journal import post
from domain.operations.cases import case_id, close_case
from domain.payments.attempt import Attempt, AttemptDescribed
from domain.payments.capture_events import (
    CaptureBooked,
    CaptureDivided,
    CaptureFailed,
    CaptureReleased,
    hold_of,
)
from domain.payments.context import PaymentContext
from domain.payments.hold import FINAL_CAPTURE, Capture
from domain.payments.lost_shares import SHARES_UNKNOWN, correct_fee
from domain.payments.operations import close_hold, withdraw
from domain.payments.payment import Payment
from domain.payments.remainder import end_hold
from domain.payments.shares import follow_chargebacks, move_capture_shares
from domain.routing.failover import failover_fee
from domain.transfers.division import OWN
from domain.transfers.splits import Split


def book_capture(
    context: PaymentContext, capture: Attempt, *, is_wanted: bool, lost_splits: int = 0
) -> None:
    """Book a capture, or its provider's retry of one.

    It is not wanted once its merchant has been told that it failed, and may have captured again.
    """
    payment, authorization = context.payment, context.state.attempt(capture.approval or "")
    is_fraud = payment.screening is not None and payment.screening.enforced
    if is_wanted and authorization.id == payment.approval and not (payment.ending or is_fraud):
        _book_for_merchant(context, capture, lost_splits)
        if capture.instruction.final:
            close_hold(context, FINAL_CAPTURE)
    else:
        context.record(_booked(capture, fee=0, splits=(), surplus=True))
        context.record_attempt(authorization, AttemptDescribed(captured=capture.amount))
        entry = payment_rules.surplus_charge(
            capture.provider, capture.instruction.currency, amount=capture.amount
        )
        context.post(capture.source, entry)
    terms = context.policy.providers.get(capture.provider)
    if capture.instruction.final and terms and terms.has_final_capture:
        end_hold(context, authorization, FINAL_CAPTURE)


def _booked(
    capture: Attempt,
    *,
    fee: int,
    splits: tuple[Split, ...] | None,
    lost_splits: int = 0,
    surplus: bool = False,
) -> CaptureBooked:
    return CaptureBooked(
        attempt_id=capture.id,
        source=capture.source,
        approval=capture.approval or "",
        amount=capture.amount,
        fee=fee,
        splits=splits,
        lost_splits=lost_splits or None,
        surplus=surplus or None,
    )


def _book_for_merchant(context: PaymentContext, capture: Attempt, lost_splits: int) -> None:
    payment, hold = context.payment, hold_of(context.payment)
    if failed := hold.latest(capture.id):
        fee, splits, lost_splits = failed.fee, failed.splits, failed.lost_splits
    elif capture.asked and capture.asked.splits:
        fee, splits = _priced(context, capture, capture.asked.splits)
    elif lost_splits or hold.has_lost_splits or _follows_unknown_splits(payment, capture):
        fee, splits = 0, None
    else:
        fee, splits = _priced(context, capture, requested_splits(payment, capture.amount))
    context.record(_booked(capture, fee=fee, splits=splits, lost_splits=lost_splits))
    _post_capture(context, capture, hold_of(context.payment).captures[-1], sign=1)


def _follows_unknown_splits(payment: Payment, capture: Attempt) -> bool:
    """Whether a capture that the log lacked took its part of a remainder that is still unknown."""
    is_unknown = any(each.splits is None for each in hold_of(payment).standing)
    return bool(capture.made_elsewhere and payment.request.splits and is_unknown)


def requested_splits(payment: Payment, amount: int) -> tuple[Split, ...]:
    """Divide a capture pro rata, over what earlier ones have left of the payment's own splits."""
    given, planned = Counter[str](), hold_of(payment).amount
    for capture in hold_of(payment).standing:
        given.update({each.merchant_id: each.amount for each in capture.splits or ()})
        planned -= 0 if capture.splits is None else capture.amount
    asked = {each.merchant_id: each for each in payment.request.splits or ()}
    left = {seller: max(0, each.amount - given[seller]) for seller, each in asked.items()}
    left[OWN] = max(0, planned - sum(left.values()))
    parts = apportion(min(amount, sum(left.values())), left)

    def part_of(split: Split, before: int, part: int) -> Split:
        # Rounding the running total makes the captures' fees add up to the one that was asked.
        whole, fee = split.amount, split.fee
        fee = fee and share(fee, before + part, whole) - share(fee, before, whole)
        return split.model_copy(update={"amount": part, "fee": fee})

    return tuple(part_of(each, given[s], parts[s]) for s, each in asked.items() if parts[s])


def _priced(
    context: PaymentContext, capture: Attempt, splits: Sequence[Split]
) -> tuple[int, tuple[Split, ...]]:
    """The fee on the rest, and the splits with their own fees."""
    currency, rest = capture.instruction.currency, capture.amount - sum(s.amount for s in splits)
    fee = min(rest, context.payment.requested.pricing.fee(rest, currency))
    authorization = context.state.attempt(capture.approval or "")
    earlier = hold_of(context.payment).captures
    is_later = any(c.splits is not None and not c.is_surplus for c in earlier)
    fee += failover_fee(
        context, authorization, capture.amount, at_most=rest - fee, is_later=is_later
    )
    return fee, tuple(each.model_copy(update={"fee": each.fee_in(currency)}) for each in splits)


def _post_capture(context: PaymentContext, attempt: Attempt, capture: Capture, sign: int) -> None:
    currency = attempt.instruction.currency
    entry = payment_rules.capture(
        attempt.provider, currency, amount=capture.amount, fee=capture.fee, balance=PENDING
    )
    context.post(capture.source, entry if sign > 0 else entry.reversed())
    if capture.splits is None:
        _hold_for_sellers(context, sign * capture.amount)
    move_capture_shares(context, "capture" if sign > 0 else "capture_reversed", capture)
    _follow_totals(context)


def _hold_for_sellers(context: PaymentContext, amount: int) -> None:
    currency = context.payment.request.currency
    entry = transfer_rules.held_for_sellers(currency, amount=amount, balance=PENDING)
    context.post(context.source, entry)


def _follow_totals(context: PaymentContext) -> None:
    """Who bears the chargebacks, and which fees the refunds return, depend on all the captures."""
    follow_chargebacks(context)
    correct_fee(context, context.payment.fee)


def reverse_capture(context: PaymentContext, attempt: Attempt, capture: Capture) -> None:
    unrelease_capture(context, capture, context.effective_at)
    surplus = capture.is_surplus or None
    context.record(
        CaptureFailed(
            attempt_id=capture.id, amount=capture.amount, fee=capture.fee, surplus=surplus
        )
    )
    if not surplus:
        _post_capture(context, attempt, capture, sign=-1)
        release_capture(context, capture, context.effective_at)
        if capture.splits is None:
            stream = case_id(context.book, SHARES_UNKNOWN, capture.id)
            close_case(context.decision, stream, "resolved", "The capture failed.")
        return
    entry = payment_rules.surplus_charge(
        attempt.provider, attempt.instruction.currency, amount=capture.amount
    )
    context.post(capture.source, entry.reversed())
    for each in context.state.attempts:
        is_undoing = each.undoes and each.approval == capture.approval
        if is_undoing and (each.action, each.status) == ("refund", "queued"):
            withdraw(context, each, "capture_failed")


def divide_capture(context: PaymentContext, capture: Capture, splits: Sequence[Split]) -> None:
    """Take a capture out of suspense, now that its splits are known."""
    was_settled = unrelease_capture(context, capture, context.effective_at)
    fee, priced = _priced(context, context.state.attempt(capture.id), splits)
    context.record(CaptureDivided(attempt_id=capture.id, fee=fee, splits=priced))
    _hold_for_sellers(context, -capture.amount)
    entry = transfer_rules.fee_corrected(
        context.payment.request.currency, amount=-fee, balance=PENDING
    )
    context.post(f"{capture.source}/fee", entry)
    capture = capture._replace(fee=fee, splits=priced)
    move_capture_shares(context, "capture", capture)
    _follow_totals(context)
    if was_settled:
        release_capture(context, capture, context.effective_at)


def release_capture(context: PaymentContext, capture: Capture, at: Instant) -> None:
    amount = hold_of(context.payment).own.to_release(capture.id, context.payment.pending)
    _release(context, CaptureReleased(attempt_id=capture.id, amount=amount), at)
    if capture.id in hold_of(context.payment).own.settled:
        context.held_part.of(capture.id).withhold(amount, at, net=context.payment.reserve_basis)
    move_capture_shares(context, "release", capture, at)


def unrelease_capture(context: PaymentContext, capture: Capture, at: Instant) -> bool:
    """Make a capture's money pending again, and return whether it had been released."""
    payment, own = context.payment, hold_of(context.payment).own
    if not capture.stands or capture.id not in own.settled:
        return False
    context.held_part.of(capture.id).undo(at)
    amount = own.to_take_back(capture.id, payment.net - payment.pending)
    _release(context, CaptureReleased(attempt_id=capture.id, amount=-amount, reversed=True), at)
    context.held.follow(context.payment.reserve_basis, at)
    move_capture_shares(context, "release_reversed", capture, at)
    return True


def _release(context: PaymentContext, released: CaptureReleased, at: Instant) -> None:
    context.record(released)
    payment = context.payment
    entry = settlement_rules.release(payment.request.currency, amount=released.amount)
    post(
        context.decision,
        context.book,
        context.source,
        entry,
        payment_id=payment.id,
        effective_at=at,
    )
