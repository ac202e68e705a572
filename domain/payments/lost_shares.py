"""A split payment that comes back from its provider after a loss, and has lost its splits.

Its money waits in suspense, with a case, until they are known: from the sellers' books, from a
repeat of its request, or from a person. A lost refund is booked pro rata, and has a case likewise.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from domain.core.decision import Decision
from domain.core.ids import book_of, derive_id
from domain.core.money import apportion, format_money
from domain.ledger import transfer_rules
from domain.ledger.chart import IN_TRANSIT
from domain.ledger.journal import BookBalance, balance_id
from domain.operations.cases import Case, CaseOpened, case_id, close_case, raise_case
from domain.payments.attempt import Attempt
from domain.payments.context import PaymentContext
from domain.payments.lost_shares_events import (
    FeeCorrected,
    LostSharesChanged,
    RefundRepeated,
    SellerEvidence,
    SellerEvidenceFound,
    ShareEvidence,
    ShareEvidenceOpened,
)
from domain.payments.operations import dashboard_operation_id, fee_share_of
from domain.payments.payment import LostShares, Payment
from domain.payments.share_events import division_of
from domain.payments.shares import (
    follow_chargebacks,
    follow_settlement,
    reassign_refund,
    send_shares,
)
from domain.transfers.division import OWN
from domain.transfers.splits import Split, scaled

SHARES_UNKNOWN = "shares_unknown"
REFUND_SHARES_UNKNOWN = "refund_shares_unknown"


def _evidence_id(payment_id: str) -> str:
    return derive_id("evi", book_of(payment_id), payment_id)


def evidence_of(decision: Decision, payment_id: str) -> ShareEvidence:
    return decision.find(_evidence_id(payment_id), ShareEvidence) or ShareEvidence({}, {})


def _add(decision: Decision, payment_id: str, event: SellerEvidenceFound | RefundRepeated) -> None:
    stream = _evidence_id(payment_id)
    known = decision.find(stream, ShareEvidence) or decision.open(
        stream, ShareEvidenceOpened(payment_id=payment_id)
    )
    if event.apply(known) != known:
        decision.record(stream, event)


def note_evidence(decision: Decision, payment_id: str, found: SellerEvidence) -> None:
    _add(decision, payment_id, SellerEvidenceFound(found=found))
    if payment := decision.find(payment_id, Payment):
        context = PaymentContext(decision, payment)
        if not (payment.division or payment.lost_shares or payment.request.splits or payment.hold):
            # It was split at its capture, or it came back from a provider that keeps no mark.
            is_recovered = not payment.request.tokens
            of_capture = not is_recovered or payment.request.capture == "manual"
            _change(context, of_request=is_recovered, of_capture=of_capture)
        review_lost_shares(context)
        review_refunds(context)


def note_capture_evidence(decision: Decision, capture_id: str, split: Split) -> None:
    """A seller's book had this part of one of several captures."""
    _add(decision, capture_id, SellerEvidenceFound(found=SellerEvidence(split=split, refunds={})))


def note_lost_request(context: PaymentContext, marked: int | None) -> None:
    """`marked` is the number of splits as the provider has it, or None if it cannot say."""
    if _may_be_split(context, marked):
        _change(context, of_request=True, count=marked)


def note_lost_capture(context: PaymentContext, marked: int | None) -> None:
    if _may_be_split(context, marked) and not context.payment.hold:
        _change(context, of_capture=True, count=marked)


def _may_be_split(context: PaymentContext, marked: int | None) -> bool:
    """Without a mark, suspect any merchant that has moved money between books."""
    if marked is not None:
        return marked > 0
    accounts = context.decision.get(balance_id(context.book), BookBalance).accounts
    is_known = evidence_of(context.decision, context.payment.id).splits
    is_asked = context.payment.request.splits
    return bool(is_known or is_asked) or any(account == IN_TRANSIT for account, _ in accounts)


def _change(context: PaymentContext, splits: Sequence[Split] = (), **changes: Any) -> None:
    lost = (context.payment.lost_shares or LostShares()).model_copy(update=changes)
    context.record(LostSharesChanged(lost=lost, splits=tuple(splits) or None))


def note_split_repeat(context: PaymentContext, *, of_capture: bool) -> None:
    """A repeat has splits, although nothing that survived had shown the payment to be split."""
    payment = context.payment
    if payment.division or payment.lost_shares or payment.request.splits or payment.hold:
        return
    is_manual = bool(payment.captured) and payment.request.capture == "manual"
    _change(context, of_request=not payment.request.tokens, of_capture=of_capture or is_manual)
    review_lost_shares(context)


def request_repeated(context: PaymentContext, splits: Sequence[Split], amount: int) -> None:
    lost = context.payment.lost_shares
    if lost and lost.of_request and (lost.of_capture or _fits(context, lost, splits)):
        _change(context, scaled(splits, amount, context.payment.request.amount), of_request=False)
        review_lost_shares(context)


def capture_repeated(context: PaymentContext, splits: Sequence[Split]) -> None:
    lost = context.payment.lost_shares
    if lost and lost.of_capture and context.payment.captured:
        if splits and _fits(context, lost, splits):
            split_late(context, splits, "Its capture was repeated, with its splits.")
        elif not splits and lost.count is None:
            _change(context, of_capture=False)
            review_lost_shares(context)


def _fits(context: PaymentContext, lost: LostShares, splits: Sequence[Split]) -> bool:
    """The lost request cannot be compared with its repeat, but what is known of it can."""
    sellers = evidence_of(context.decision, context.payment.id).splits.keys()
    return lost.count in (None, len(splits)) and sellers <= {each.merchant_id for each in splits}


def review_lost_shares(context: PaymentContext) -> None:
    """Book the shares if they are known by now. Otherwise keep the payment's money in suspense."""
    payment = context.payment
    if (lost := payment.lost_shares) is None or payment.hold:
        return
    request, is_known = payment.request, not (lost.of_request or lost.of_capture)
    found = tuple(evidence_of(context.decision, payment.id).splits.values())
    total = sum(each.amount for each in found)
    if payment.division or (is_known and not payment.captured_by):
        _stop_waiting(context, "A request has given its splits.")
    elif 0 < total <= payment.captured and (total == payment.captured or len(found) == lost.count):
        split_late(context, found, "Its sellers' books have every share.")
    elif payment.captured and is_known and (request.splits or not found):
        splits = scaled(request.splits or (), request.amount, payment.captured)
        split_late(context, splits, "Its request was repeated, with its splits.")
    else:
        _hold(context, lost, max(0, payment.net + lost.held))
        _update_case(context, found)


def _hold(context: PaymentContext, lost: LostShares, amount: int) -> None:
    if change := amount - lost.held:
        _change(context, held=amount)
        payment = context.payment
        entry = transfer_rules.held_for_sellers(
            payment.request.currency, amount=change, balance=payment.balance_account
        )
        context.post(context.source, entry)


def _update_case(context: PaymentContext, found: Sequence[Split]) -> None:
    payment, currency = context.payment, context.payment.request.currency
    lost = payment.lost_shares or LostShares()
    if not payment.captured:
        stream = case_id(context.book, SHARES_UNKNOWN, payment.id)
        close_case(context.decision, stream, "resolved", "Its capture failed.")
        return
    what = f"was split among {lost.count} sellers" if lost.count else "may have been split"
    summary = (
        f"This payment of {format_money(payment.captured, currency)} came back from its provider "
        f"after a loss of data. It {what}, so its money is in suspense until its splits are given."
    )
    summary += known_shares(found, currency)
    open_splits_case(context, SHARES_UNKNOWN, payment.id, summary, lost.held)


def known_shares(found: Sequence[Split], currency: str) -> str:
    known = "; ".join(
        f"{each.merchant_id} had {format_money(each.amount, currency)} with a fee of "
        f"{format_money(each.fee_in(currency), currency)}"
        for each in found
    )
    return f" By the sellers' books, {known}." if known else ""


def open_splits_case(
    context: PaymentContext, kind: str, subject: str, summary: str, amount: int
) -> None:
    payment = context.payment
    opened = CaseOpened(
        kind=kind,
        subject=subject,
        summary=summary,
        at=context.now,
        provider=context.state.attempt(payment.approval or "").provider,
        payment_id=payment.id,
        amount=amount,
        currency=payment.request.currency,
    )
    raise_case(context.decision, context.book, opened)


def _stop_waiting(context: PaymentContext, why: str) -> None:
    _hold(context, context.payment.lost_shares or LostShares(), 0)
    context.record(LostSharesChanged())
    stream = case_id(context.book, SHARES_UNKNOWN, context.payment.id)
    close_case(context.decision, stream, "resolved", why)


def split_late(context: PaymentContext, splits: Sequence[Split], why: str) -> None:
    """Give the sellers their shares of all that has happened to the payment since its capture."""
    _stop_waiting(context, why)
    if splits:
        payment, currency = context.payment, context.payment.request.currency
        rest, pricing = payment.captured - sum(s.amount for s in splits), payment.requested.pricing
        extra = payment.fee - min(payment.captured, pricing.fee(payment.captured, currency))
        send_shares(context, splits)
        if payment.settled:
            follow_settlement(context, context.effective_at)
        divided = 0
        for refund in context.state.active_refunds:
            reassign_refund(
                context, refund, division_of(context.payment).pro_rata(refund.amount, divided)
            )
            divided += refund.amount
            # It may have come back before anything had shown its payment to be split.
            if was_lost(refund):
                _open_refund_case(context, refund)
        follow_chargebacks(context)
        correct_fee(context, min(rest, pricing.fee(rest, currency) + extra))
    review_refunds(context)


def was_lost(refund: Attempt) -> bool:
    """Whether it came back under our own id, which one from a provider's dashboard never has."""
    first = refund.earlier[0] if refund.earlier else refund
    theirs = dashboard_operation_id(refund, "refund", first.provider_ref)
    return refund.made_elsewhere and refund.id != theirs


def review_excess_refunds(context: PaymentContext) -> None:
    """Have the sellers pay what the merchant has paid beyond its own part, if they now can.

    A refund made at the provider can find the shares taken by one of ours, which then fails.
    """
    if not (context.payment.division and context.payment.captured):
        return
    for refund in context.state.active_refunds:
        payment, division = context.payment, division_of(context.payment)
        excess = payment.own_refunds - (division.amount - division.sent)
        if excess <= 0 or not refund.made_elsewhere or refund.status != "approved":
            continue
        parts, room = division.counted_for(refund.id), division.unrefunded(payment.refunds)
        del room[OWN]
        if (amount := min(excess, refund.amount - sum(parts.values()), sum(room.values()))) > 0:
            wanted = Counter(parts) + Counter(apportion(amount, room))
            reassign_refund(context, refund, dict(wanted))
            if payment.hold:
                correct_fee(context, payment.fee)


def correct_fee(context: PaymentContext, fee: int) -> None:
    before = context.payment
    if fee != before.fee:
        context.record(FeeCorrected(fee=fee, fee_returned=before.fee_returned))
    if more := fee_share_of(context, 0) if fee else -before.fee_returned:
        context.record(FeeCorrected(fee=fee, fee_returned=before.fee_returned + more))
    entry = transfer_rules.fee_corrected(
        before.request.currency, amount=before.fee - fee + more, balance=before.balance_account
    )
    context.post(context.source, entry)


def note_lost_refund(context: PaymentContext, refund: Attempt) -> None:
    is_active = any(each.id == refund.id for each in context.state.active_refunds)
    if is_active and (context.payment.division or context.payment.lost_shares):
        _open_refund_case(context, refund)
        review_refunds(context)


def _open_refund_case(context: PaymentContext, refund: Attempt) -> None:
    summary = (
        f"A refund of {format_money(refund.amount, refund.instruction.currency)} came back "
        "from its provider after a loss of data, without its splits. Until they are given, it "
        "is taken from the shares pro rata."
    )
    open_splits_case(context, REFUND_SHARES_UNKNOWN, refund.id, summary, refund.amount)


def refund_repeated(context: PaymentContext, refund: Attempt, splits: Sequence[Split]) -> None:
    stream = case_id(context.book, REFUND_SHARES_UNKNOWN, refund.id)
    if splits and context.decision.find(stream, Case) is None:
        # It came back before anything had shown its payment to be split.
        note_split_repeat(context, of_capture=False)
        note_lost_refund(context, refund)
    case = context.decision.find(stream, Case)
    if case and case.is_open:
        parts = {each.merchant_id: each.amount for each in splits}
        _add(context.decision, context.payment.id, RefundRepeated(refund_id=refund.id, parts=parts))
        review_refunds(context)


def review_refunds(context: PaymentContext) -> None:
    decision = context.decision
    if context.payment.lost_shares:
        return
    evidence = evidence_of(decision, context.payment.id)
    refunds = {
        case_id(context.book, REFUND_SHARES_UNKNOWN, r.id): r for r in context.state.active_refunds
    }
    decision.need(refunds)
    waiting = {s: r for s, r in refunds.items() if (c := decision.find(s, Case)) and c.is_open}
    named, division = {}, context.payment.division
    for stream, refund in waiting.items():
        parts = evidence.refunds.get(refund.id, {})
        is_complete = refund.id in evidence.repeated or sum(parts.values()) == refund.amount
        if division is None:
            close_case(decision, stream, "resolved", "Its payment has no splits.")
        elif is_complete and parts:
            named[stream] = parts
        elif is_complete or (parts and parts.items() <= division.counted_for(refund.id).items()):
            close_case(decision, stream, "resolved", "It was made pro rata.")
    if divide_refunds(context, {waiting[stream].id: parts for stream, parts in named.items()}):
        for stream in named:
            close_case(decision, stream, "resolved", "Its splits are known again.")


def divide_refunds(context: PaymentContext, named: dict[str, dict[str, int]]) -> bool:
    """Book who pays each of these refunds. Returns False if that is more than a share has.

    The payment's other refunds may have taken from that share only because they are pro rata. So
    those that still have a case, or no longer fit, are spread again over what is left.
    """
    payment, division = context.payment, division_of(context.payment)
    refunds = {each.id: each for each in context.state.active_refunds}
    if not named or not named.keys() <= refunds.keys():
        return False
    cases = {each: case_id(context.book, REFUND_SHARES_UNKNOWN, each) for each in refunds}
    waiting = [r for r in refunds if (c := context.decision.find(cases[r], Case)) and c.is_open]
    room = division.shares
    known = evidence_of(context.decision, payment.id)
    pro_rata = {
        refund_id
        for refund_id, refund in refunds.items()
        if refund_id in waiting or not _has_own_parts(refund, known)
        if refund_id not in named and refund.status != "queued"
    }
    wanted = {}
    for refund_id in sorted(refunds, key=lambda each: (each in pro_rata, each in waiting)):
        amount, parts = refunds[refund_id].amount, dict(division.counted_for(refund_id))
        if refund_id in named:
            parts = {who: part for who, part in named[refund_id].items() if who != payment.book}
        elif refund_id in pro_rata and (refund_id in waiting or not _fit(parts, amount, room)):
            spread = apportion(min(amount, sum(room.values())), room)
            parts = {who: part for who, part in spread.items() if part and who != OWN}
        if not _fit(parts, amount, room):
            return False
        for who, part in _with_rest(parts, amount).items():
            room[who] -= part
        wanted[refund_id] = parts
    changed = [each for each, parts in wanted.items() if parts != division.counted_for(each)]
    # All go back first, so that no share is below zero between two of them.
    for refund_id in changed[1:]:
        reassign_refund(context, refunds[refund_id], {})
    for refund_id in changed:
        reassign_refund(context, refunds[refund_id], wanted[refund_id])
    for refund_id, parts in named.items():
        _add(context.decision, payment.id, RefundRepeated(refund_id=refund_id, parts=parts))
    correct_fee(context, payment.fee)
    return True


def _has_own_parts(refund: Attempt, known: ShareEvidence) -> bool:
    is_named_again = refund.id in known.repeated and known.refunds[refund.id]
    return bool(is_named_again or refund.capture_id or (refund.asked and refund.asked.splits))


def _with_rest(parts: dict[str, int], amount: int) -> dict[str, int]:
    return {**parts, OWN: amount - sum(parts.values())}


def _fit(parts: dict[str, int], amount: int, room: dict[str, int]) -> bool:
    return all(0 <= part <= room.get(who, -1) for who, part in _with_rest(parts, amount).items())
