"""A person's resolution of a case about splits that were lost."""

from collections.abc import Callable, Sequence

from domain.core.refusals import conflict, invalid
from domain.operations.cases import Case
from domain.payments.context import PaymentContext
from domain.payments.hold import Capture
from domain.payments.lost_capture_splits import split_capture_late
from domain.payments.lost_shares import SHARES_UNKNOWN, divide_refunds, evidence_of, split_late
from domain.payments.payment import LostShares
from domain.transfers.splits import Split, check_splits


def _capture_of(context: PaymentContext, case: Case) -> Capture | None:
    hold = context.payment.hold
    return hold.latest(case.opened.subject) if hold else None


def is_known_to_be_split(context: PaymentContext, case: Case) -> bool:
    if capture := _capture_of(context, case):
        return bool(capture.lost_splits or evidence_of(context.decision, capture.id).splits)
    lost = context.payment.lost_shares or LostShares()
    return bool(lost.count or evidence_of(context.decision, context.payment.id).splits)


def plan_splits(
    context: PaymentContext, case: Case, splits: Sequence[Split]
) -> tuple[int, Callable[[], None]]:
    """Check the splits against what is known. Returns the amount at stake, and how to book them."""
    payment = context.payment
    if capture := _capture_of(context, case):
        check_splits(splits, capture.amount, payment.request.currency)
        parts = _with_evidence(context, capture.id, splits, capture.lost_splits)
        return capture.amount, lambda: split_capture_late(context, capture, parts, "")
    if case.opened.kind == SHARES_UNKNOWN:
        check_splits(splits, payment.captured, payment.request.currency)
        # A smaller capture may have left a seller with nothing.
        lost, is_whole = payment.lost_shares, payment.captured == payment.request.amount
        count = lost.count if lost and is_whole else None
        shares = _with_evidence(context, payment.id, splits, count)
        return payment.captured, lambda: split_late(context, shares, "")
    refund = context.state.attempt(case.opened.subject)
    check_splits(splits, refund.amount, payment.request.currency)
    if any(each.fee is not None for each in splits):
        raise invalid("invalid_request", "splits: a refund's splits take no fee", "splits")

    def execute() -> None:
        if not divide_refunds(context, {refund.id: {s.merchant_id: s.amount for s in splits}}):
            detail = "The refund has failed, or this takes more from a share than it has left."
            raise conflict("amount_too_large", detail)

    return refund.amount, execute


def _with_evidence(
    context: PaymentContext, subject: str, splits: Sequence[Split], count: int | None
) -> list[Split]:
    """A share that its seller's book still knows keeps its reference, and its fee by default."""
    payment = context.payment
    known = evidence_of(context.decision, subject).splits
    given = {each.merchant_id: each for each in splits}
    if payment.book in given:
        detail = f"{payment.book} is the payment's own merchant, and gets the rest. Leave it out."
        raise invalid("repeated_seller", detail, "splits")
    for seller, share in known.items():
        if seller not in given or given[seller].amount != share.amount:
            detail = f"splits: the book of {seller} shows another share. The case states it"
            raise invalid("invalid_request", detail, "splits")
        if given[seller].fee in (None, share.fee):
            given[seller] = share
    if count and count != len(splits):
        detail = f"splits: its provider says that it had {count}, and you gave {len(splits)}"
        raise invalid("invalid_request", detail, "splits")
    return list(given.values())
