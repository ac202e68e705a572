"""The extra cost of taking a payment at a backup provider instead of the preferred one."""

from domain.core.events import Change
from domain.payments.attempt import Attempt
from domain.payments.context import PaymentContext
from domain.payments.payment import Payment
from domain.routing.ranking import Candidate, Routing


class FailoverCosted(Change[Payment]):
    topic = "payment.failover_costed.v1"

    provider: str
    instead_of: str
    amount: int
    currency: str
    extra_cost: int
    """At contract rates. Negative if the backup is cheaper."""
    fee: int
    """The part of the extra cost that the merchant pays, included in the capture's fee."""
    is_later: bool | None = None
    """It is for a capture after the payment's first."""

    def claim(self, stream: str) -> str | None:
        return None if self.is_later else f"failover:{stream}"

    def apply(self, payment: Payment) -> Payment:
        return payment


def preferred_providers(
    context: PaymentContext, routing: Routing, provider: str
) -> tuple[str, ...] | None:
    """The providers at which an approval is not a failover, or None if that is just `provider`.

    The first is where the payment would have gone if no provider were down or had declined it. If
    the payment was diverted to keep a backup warm, the best-ranked provider comes second.
    """
    payment = context.payment
    if payment.requested.replaces:
        payment = context.decision.get(payment.requested.replaces, Payment)
    if payment.attempts:
        first = context.decision.get(payment.attempts[0], Attempt)
        preferred = first.preferred or (first.provider,)
    else:
        warm = (each.provider for each in routing.ranking if each.moved == "kept_warm")
        preferred = (*warm, min(routing.ranking, key=_rank_without_outages).provider)
    return None if preferred == (provider,) else preferred


def _rank_without_outages(candidate: Candidate) -> tuple[int, str]:
    # The time-outs that open a breaker also make its provider look slow.
    forgiven = candidate.latency_penalty if candidate.breaker != "closed" else 0
    return -candidate.expected_value - forgiven, candidate.provider


def failover_fee(
    context: PaymentContext, approval: Attempt, amount: int, *, at_most: int, is_later: bool = False
) -> int:
    """Record a capture's failover, if it is one, and return what it adds to the platform's fee."""
    if approval.preferred is None or approval.provider in approval.preferred:
        return 0
    used = context.policy.providers.get(approval.provider)
    missed = context.policy.providers.get(approval.preferred[0])
    if used is None or missed is None:
        return 0
    currency, method = approval.instruction.currency, approval.instruction.method
    extra = used.fee_for(method).fee(amount, currency)
    extra -= missed.fee_for(method).fee(amount, currency)
    fee = max(0, min(extra, at_most)) if context.payment.requested.pricing.pass_on_failover else 0
    costed = FailoverCosted(
        provider=used.name,
        instead_of=missed.name,
        amount=amount,
        currency=currency,
        extra_cost=extra,
        fee=fee,
        is_later=is_later or None,
    )
    context.record(costed)
    return fee
