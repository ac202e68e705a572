"""What the suspense account holds for each authorization.

Every such amount is either being refunded or explained by an open case, and `audit verify` checks
that against the journal.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from domain.core.decision import Command, Decision
from domain.core.money import format_money
from domain.ledger import payment_rules
from domain.operations.cases import Case, CaseOpened, case_id, close_case, raise_case
from domain.payments.attempt import Attempt, SuspenseCleared
from domain.payments.context import PaymentContext, payment_streams
from domain.payments.payment import Payment
from domain.payments.retry_events import RefundsCovered
from domain.payments.share_events import division_of
from domain.payments.shares import reassign_refund
from domain.payments.state import is_surplus_charge
from domain.settlement.items import items_of

SUSPENSE_BALANCE = "suspense_balance"
REFUNDED_WITHOUT_CAPTURE = "refunded_without_capture"
UNDO_CASES = ("duplicate_charge", "undo_failed")
SURPLUS_CASES = (*UNDO_CASES, REFUNDED_WITHOUT_CAPTURE)
"""An open case of these kinds explains what suspense holds of the surplus charge that it names."""


def held_in_suspense(context: PaymentContext, authorization: Attempt) -> int:
    """Positive if it is the shopper's money, and negative if more went back than came in."""
    charged_back = (
        movement.amount
        for dispute in context.payment.disputes
        if dispute.latest.approval == authorization.id
        for movement in dispute.movements
        if movement.surplus
    )
    covered = context.payment.refunds_covered if authorization.id == context.payment.approval else 0
    return _unspent(context, authorization) - sum(charged_back) - covered


def _unspent(context: PaymentContext, authorization: Attempt) -> int:
    """Its surplus charge, less the refunds of that and what its cases have cleared."""
    items = (item for item in items_of(context.state) if item.approval == authorization.id)
    charged = sum(item.amount for item in items if item.kind.startswith("surplus"))
    return charged - sum(amount for _, amount in authorization.cleared)


def is_being_undone(context: PaymentContext, authorization: Attempt) -> bool:
    return any(a.approval == authorization.id and a.is_unfinished for a in context.state.attempts)


def review_suspense(context: PaymentContext) -> None:
    """Open a case for any unexplained balance, such as a chargeback of a refunded surplus."""
    payment = context.payment
    if (payment.reversed_capture and payment.ending) or (payment.hold and payment.captured_by):
        _cover_refunds(context)
    for attempt in context.state.attempts:
        if attempt.cleared or is_surplus_charge(context.payment, attempt):
            _review(context, attempt)


def _cover_refunds(context: PaymentContext) -> None:
    """Pay back whoever bore the refunds of a failed capture, once its provider has retried it.

    The retry came too late and is a surplus, but the shopper has had those refunds out of it.
    """
    payment = context.payment
    authorization = context.state.attempt(payment.approval or "")
    is_charged = is_surplus_charge(payment, authorization) and authorization.status == "approved"
    unfunded = payment.refunded - payment.captured
    covered = max(0, min(unfunded, _unspent(context, authorization))) if is_charged else 0
    if not (change := covered - payment.refunds_covered):
        return
    context.record(RefundsCovered(amount=change))
    entry = payment_rules.refund_covered(
        payment.request.currency, amount=change, balance=payment.balance_account
    )
    context.post(context.source, entry)
    is_whole = covered == payment.refunded
    for refund_id, parts in division_of(payment).refunds.items():
        refund = context.state.attempt(refund_id)
        if refund.status == "approved" and parts.is_counted == is_whole:
            reassign_refund(context, refund, {} if is_whole else parts.amounts)
    if payment.hold:
        return
    capture = context.state.attempt(payment.captured_by or "")
    if is_whole:
        stream = case_id(context.book, REFUNDED_WITHOUT_CAPTURE, capture.id)
        close_case(context.decision, stream, "resolved", "The provider captured it again.")
    elif change < 0:
        summary = "The late capture that had paid for its refund has failed too."
        context.open_case(REFUNDED_WITHOUT_CAPTURE, capture, summary, reopen=True)


def _review(context: PaymentContext, authorization: Attempt) -> None:
    decision, held = context.decision, held_in_suspense(context, authorization)
    own = case_id(context.book, SUSPENSE_BALANCE, authorization.id)
    others = [case_id(context.book, kind, authorization.id) for kind in SURPLUS_CASES]
    decision.need([own, *others])
    if not held:
        close_case(decision, own, "resolved", "Suspense holds nothing of it any more.")
        return
    is_open = {
        each: bool((c := decision.find(each, Case)) and c.is_open) for each in (own, *others)
    }
    if is_surplus_charge(context.payment, authorization) and not is_open[own]:
        is_refunding = any(
            each.approval == authorization.id and each.action == "refund" and each.is_unfinished
            for each in context.state.attempts
        )
        if is_refunding or any(is_open.values()):
            return
    currency = authorization.instruction.currency
    side = "credit" if held > 0 else "debit"
    opened = CaseOpened(
        kind=SUSPENSE_BALANCE,
        subject=authorization.id,
        summary=(
            f"Suspense has a {side} of {format_money(abs(held), currency)} for a charge at "
            f"{authorization.provider}, which no refund or other case accounts for."
        ),
        at=context.now,
        provider=authorization.provider,
        payment_id=context.payment.id,
        amount=held,
        currency=currency,
    )
    raise_case(decision, context.book, opened)


@dataclass(frozen=True, kw_only=True)
class ReviewSuspense(Command[None]):
    """Upgrade data from releases up to 0.2.0, which kept resolutions only in the journal."""

    payment_id: str
    cleared: Mapping[str, int]
    """What each write-off or adjustment took out of suspense, by its entry's source."""

    def streams(self) -> tuple[str, ...]:
        return payment_streams(self.payment_id)

    def decide(self, decision: Decision) -> None:
        context = PaymentContext(decision, decision.get(self.payment_id, Payment))
        for authorization in context.state.authorizations:
            cases = {case_id(context.book, kind, authorization.id) for kind in UNDO_CASES}
            known = dict(authorization.cleared)
            for source, amount in self.cleared.items():
                if source.partition("/")[0] in cases and source not in known:
                    context.record_attempt(
                        authorization, SuspenseCleared(source=source, amount=amount)
                    )
        review_suspense(context)
