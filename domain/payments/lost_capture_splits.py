"""One of several captures that comes back from its provider after a loss, without its splits.

It waits in suspense with a case of its own, as a payment does in `lost_shares`.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from domain.core.money import apportion, format_money
from domain.operations.cases import case_id, close_case
from domain.payments.attempt import Attempt
from domain.payments.capture_events import RequestRecovered, hold_of
from domain.payments.context import PaymentContext
from domain.payments.hold import Capture
from domain.payments.lost_shares import (
    SHARES_UNKNOWN,
    correct_fee,
    evidence_of,
    known_shares,
    open_splits_case,
    review_refunds,
    was_lost,
)
from domain.payments.multiple_captures import divide_capture, requested_splits
from domain.payments.payment import Payment
from domain.payments.share_events import division_of
from domain.payments.shares import reassign_refund
from domain.payments.state import PaymentState
from domain.transfers.division import OWN
from domain.transfers.splits import Split


def review_lost_captures(context: PaymentContext) -> None:
    hold = hold_of(context.payment)
    for capture in (each for each in hold.standing if each.splits is None):
        found = tuple(evidence_of(context.decision, capture.id).splits.values())
        total = sum(each.amount for each in found)
        if total == capture.amount or (
            0 < len(found) == capture.lost_splits and total < capture.amount
        ):
            split_capture_late(context, capture, found, "Its sellers' books have every share.")
        elif (splits := _part_of_request(context.payment, capture, found)) is not None:
            split_capture_late(context, capture, splits, "Its payment's request was repeated.")
        else:
            _open_case(context, capture, found)


def _part_of_request(
    payment: Payment, capture: Capture, found: Sequence[Split]
) -> tuple[Split, ...] | None:
    """What the capture took of the payment's own splits, or None if that is in doubt."""
    hold, currency = hold_of(payment), payment.request.currency
    earlier = hold.standing[: hold.standing.index(capture)]
    if capture.lost_splits or hold.has_lost_splits or any(c.splits is None for c in earlier):
        return None
    splits = requested_splits(payment, capture.amount)
    shares = {(each.merchant_id, each.amount, each.fee_in(currency)) for each in splits}
    agrees = all((each.merchant_id, each.amount, each.fee_in(currency)) in shares for each in found)
    # Captures come back in any order, so one that is listed later may or may not have been first.
    before = payment._replace(hold=hold._replace(captures=tuple(earlier)))
    return splits if agrees and splits == requested_splits(before, capture.amount) else None


def _open_case(context: PaymentContext, capture: Capture, found: Sequence[Split]) -> None:
    currency, count = context.payment.request.currency, capture.lost_splits
    what = f"was split among {count} sellers" if count else "follows the payment's own splits"
    summary = (
        f"The capture {capture.id} of {format_money(capture.amount, currency)} {what}, which a "
        "loss of data has taken. Its money is in suspense until its splits are given."
    )
    summary += known_shares(found, currency)
    open_splits_case(context, SHARES_UNKNOWN, capture.id, summary, capture.amount)


def split_capture_late(
    context: PaymentContext, capture: Capture, splits: Sequence[Split], why: str
) -> None:
    divide_capture(context, capture, splits)
    close_case(context.decision, case_id(context.book, SHARES_UNKNOWN, capture.id), "resolved", why)
    if splits:
        _spread_refunds(context, context.state.attempt(capture.id))
    review_refunds(context)


def _spread_refunds(context: PaymentContext, capture: Attempt) -> None:
    """The refunds that were booked while the capture was in suspense took nothing of its shares."""
    place = context.payment.attempts.index
    known = evidence_of(context.decision, context.payment.id)
    since = [
        each
        for each in context.state.active_refunds
        if each.made_elsewhere and place(each.id) > place(capture.id)
        if not (each.id in known.repeated and known.refunds[each.id])
    ]
    counted = context.payment.refunds - sum(each.amount for each in since)
    for refund in since:
        reassign_refund(context, refund, {})
    for refund in since:
        parts = division_of(context.payment).pro_rata(refund.amount, counted)
        reassign_refund(context, refund, parts)
        counted += refund.amount
    correct_fee(context, context.payment.fee)


def lost_capture_repeated(context: PaymentContext, lost: Attempt, splits: Sequence[Split]) -> None:
    capture = hold_of(context.payment).latest(lost.id)
    if capture and capture.stands and capture.splits is None:
        known = evidence_of(context.decision, capture.id).splits.keys()
        if 0 < len(splits) == capture.lost_splits and known <= {s.merchant_id for s in splits}:
            split_capture_late(context, capture, splits, "It was repeated, with its splits.")


def lost_request_repeated(context: PaymentContext, splits: Sequence[Split], amount: int) -> None:
    """Take the splits from the repeat, and the amount if the provider cannot be asked for it."""
    payment, hold = context.payment, hold_of(context.payment)
    terms = context.policy.providers.get(context.state.attempts[0].provider)
    if amount < hold.amount or (amount > hold.amount and (terms is None or terms.has_lookup)):
        return
    given = tuple(splits) if hold.has_lost_splits else payment.request.splits
    if amount > hold.amount or (hold.has_lost_splits and given):
        context.record(RequestRecovered(amount=amount, splits=given or None))
        review_lost_captures(context)


def splits_of_lost_refund(state: PaymentState, lost: Attempt, capture: Capture) -> list[Split]:
    """Divide a lost refund of this capture as it was: pro rata on what the log shows was left.

    Other lost refunds do not count, since they may have been made after it.
    """
    division, shares = division_of(state.payment), capture.shares
    of_capture, of_payment = Counter(shares), Counter(division.shares)
    for refund in takewhile(lambda each: each.id != lost.id, state.active_refunds):
        if not was_lost(refund):
            paid = Counter(division.counted_for(refund.id))
            paid[OWN] = refund.amount - paid.total()
            of_payment -= paid
            if refund.capture_id == capture.id:
                of_capture -= paid
    left = of_capture & of_payment
    parts = apportion(lost.amount, left if left.total() >= lost.amount else shares)
    return [
        Split(merchant_id=state.payment.book if who == OWN else who, amount=part)
        for who, part in parts.items()
        if part
    ]
