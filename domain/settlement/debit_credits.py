"""A direct debit that its provider credits while the shopper's bank may still refuse it.

Such a line proves no outcome, so its money waits in suspense. If the debit succeeds, the line has
settled the capture. If it fails, the provider takes the credit back on another line.
"""

from domain.core.events import Change
from domain.core.values import Instant
from domain.ledger import payment_rules
from domain.ledger.entries import Entry
from domain.payments.attempt import OPEN, Attempt
from domain.payments.context import PaymentContext
from domain.payments.providers import ProviderResponse
from domain.payments.responses import apply_response
from domain.settlement.items import CAPTURES, CREDITED, items_of, settlement_of
from domain.settlement.releasing import settle_items


class DebitCredited(Change[Attempt]):
    topic = "attempt.debit_credited.v1"

    at: Instant

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(credited_at=self.at)


class DebitCreditReversed(Change[Attempt]):
    topic = "attempt.debit_credit_reversed.v1"

    at: Instant

    def apply(self, attempt: Attempt) -> Attempt:
        return attempt._replace(credit_reversed_at=self.at)


def is_uncollected(context: PaymentContext, authorization: Attempt) -> bool:
    """Whether a line that credits this authorization would say nothing of its outcome."""
    method = authorization.instruction.method
    if method is None or authorization.captured:
        return False
    terms = context.policy.providers.get(authorization.provider)
    return terms is not None and method in terms.credited_early


def apply_credit(context: PaymentContext, debit: Attempt, *, is_taken_back: bool) -> None:
    if debit.credited_at is None:
        debit = context.record_attempt(debit, DebitCredited(at=context.effective_at))
        context.post(debit.id, _entry(debit))
    if is_taken_back and debit.status in OPEN:
        failure = ProviderResponse(outcome="declined", code="debit_failed", decline="hard")
        apply_response(context, debit, failure, "settlement")
    if is_taken_back or debit.status == "declined":
        _reverse(context, context.state.attempt(debit.id))


def review_credits(context: PaymentContext) -> None:
    """Take out of suspense the credit of each debit whose outcome is known by now."""
    for debit in context.state.authorizations:
        if debit.credited_at is None or debit.credit_reversed_at is not None:
            continue
        if debit.captured:
            _reverse(context, debit)
            _settle_capture(context, debit)
        elif debit.status in ("declined", "voided"):
            _reverse(context, debit)


def _reverse(context: PaymentContext, debit: Attempt) -> None:
    if debit.credit_reversed_at is None:
        context.record_attempt(debit, DebitCreditReversed(at=context.effective_at))
        context.post(debit.id, _entry(debit).reversed())


def _settle_capture(context: PaymentContext, debit: Attempt) -> None:
    """The credit and its reversal cancel out, and the credit's line settles the capture instead."""
    own = [item for item in items_of(context.state) if item.attempt.id == debit.id]
    pair = [item for item in own if item.kind in CREDITED]
    line = settlement_of(context.payment, pair[0])
    settle_items(context, pair, debit.id, context.now)
    if line:
        capture = [item for item in own if item.kind in CAPTURES]
        settle_items(context, capture, line.by, context.now, borne_by=line.borne_by)


def _entry(debit: Attempt) -> Entry:
    currency = debit.instruction.currency
    return payment_rules.debit_credited(debit.provider, currency, amount=debit.amount)
