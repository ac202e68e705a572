"""What sets a direct debit apart: it can come back for weeks, and nobody can contest that."""

from domain.core.policy import Policy
from domain.core.values import Duration
from domain.payments.methods import MethodType, method_named
from domain.payments.payment import Payment
from domain.payments.providers import DisputeStatus


def release_delay(policy: Policy, method: MethodType | None) -> Duration | None:
    return policy.debit_release_after if method_named(method).disputes == "final" else None


def dispute_status(payment: Payment, reported: DisputeStatus) -> DisputeStatus:
    """A returned debit is lost from the start, although a provider may report it as open."""
    is_final = payment.request.rules.disputes == "final"
    return "lost" if is_final and reported == "open" else reported
