"""What resolving a case paid or charged a merchant, and how later events affect that.

The amount was based on the payment's state at the time. If the provider moves the payment's money
afterwards, the merchant could be paid or charged twice.
"""

from collections import Counter

from domain.core.events import Change
from domain.core.money import format_money
from domain.ledger import case_rules
from domain.ledger.chart import Account
from domain.operations.cases import Case, case_id, raise_case
from domain.payments.context import PaymentContext
from domain.payments.payment import Compensation, Payment
from domain.payments.suspense import REFUNDED_WITHOUT_CAPTURE


class MerchantCompensated(Change[Payment]):
    """A case paid the merchant, or took part of that back. Its entry is in the same commit."""

    topic = "payment.merchant_compensated.v1"

    case_id: str
    account: Account | None = None
    amount: int
    net: int

    def apply(self, payment: Payment) -> Payment:
        compensation = Compensation(self.case_id, self.account, self.amount, self.net)
        return payment._replace(compensations=(*payment.compensations, compensation))


def record_compensation(
    context: PaymentContext, case: Case, account: Account | None, amount: int
) -> None:
    net = _net(context.payment)
    context.record(MerchantCompensated(case_id=case.id, account=account, amount=amount, net=net))


def compensations_for(payment: Payment, case: Case) -> list[Compensation]:
    return [each for each in payment.compensations if each.case_id == case.id]


def compensated(payment: Payment, case: Case) -> int:
    return sum(each.amount for each in compensations_for(payment, case))


def review_compensations(context: PaymentContext) -> None:
    payment = context.payment
    if payment.reversed_capture and payment.returned_refunds:
        _review_unrecorded(context)
    if not payment.compensations:
        return
    latest = {each.case_id: each for each in payment.compensations}
    context.decision.need(latest)
    for stream, last in latest.items():
        case = context.decision.get(stream, Case)
        change = _net(payment) - last.net
        if case.opened.kind == REFUNDED_WITHOUT_CAPTURE and change >= 0:
            _take_back_excess(context, case)
        elif change:
            currency, paid = payment.request.currency, compensated(payment, case)
            summary = (
                f"Since this case ended, the provider has {'paid in' if change > 0 else 'taken'} "
                f"{format_money(abs(change), currency)} for the payment. The case has "
                f"{'charged' if paid < 0 else 'paid'} the merchant "
                f"{format_money(abs(paid), currency)}. Check that this is still right."
            )
            _reopen(context, case, summary)


def _net(payment: Payment) -> int:
    return payment.captured - payment.refunded - payment.disputed


def _reopen(context: PaymentContext, case: Case, summary: str) -> None:
    raise_case(context.decision, context.book, case.opened.model_copy(update={"summary": summary}))


def _take_back_excess(context: PaymentContext, case: Case) -> None:
    """Take back compensation for a refund that was returned or covered, even if funds are short."""
    payment = context.payment
    unfunded = max(0, payment.refunds - payment.refunds_covered - payment.captured)
    excess = compensated(payment, case) - unfunded
    borne: Counter[Account] = Counter()
    for each in compensations_for(payment, case):
        if each.account:
            borne[each.account] += each.amount
    for account, paid in reversed(borne.items()):
        if (amount := min(paid, excess)) > 0:
            excess -= amount
            record_compensation(context, case, account, -amount)
            entry = case_rules.compensation_returned(
                payment.request.currency, amount=amount, account=account
            )
            context.post(f"{case.id}/returned/{len(context.payment.compensations)}", entry)


def _review_unrecorded(context: PaymentContext) -> None:
    """Releases up to 0.2.0 kept the amount only in the journal, so a person must check it."""
    stream = case_id(context.book, REFUNDED_WITHOUT_CAPTURE, context.payment.captured_by or "")
    case = context.decision.find(stream, Case)
    was_paid = case and case.closed and case.closed.resolution in ("written_off", "adjusted")
    if case and was_paid and not compensations_for(context.payment, case):
        summary = "A refund has come back. Take back what this case paid the merchant for it."
        _reopen(context, case, summary)
