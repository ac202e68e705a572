"""Money going back to the cardholder: refunds and disputes."""

from functools import partial

from devtools.sandbox.books import Cause, Charge, Dispute, ImpossibleError, Outcome, Refund
from devtools.sandbox.stripe import requests
from devtools.sandbox.stripe.account import Account, parent_labels
from devtools.sandbox.stripe.errors import invalid, no_such
from devtools.sandbox.stripe.intents import check_amount
from devtools.sandbox.world import DAY_SECONDS

_BANK_SECONDS = 0.2
_REFUND_PERIOD_SECONDS = 180 * DAY_SECONDS


def create(account: Account, given: requests.CreateRefund) -> Refund:
    charge = _find_charge(account, given)
    if charge.status != "captured":
        raise invalid(f"Charge {charge.id} has not been captured, so it cannot be refunded.")
    age = account.world.now() - charge.created
    if charge.token.method in ("ideal", "sepa_debit") and age > _REFUND_PERIOD_SECONDS:
        raise invalid(f"Charge {charge.id} is too old to refund.", code="charge_not_refundable")
    if charge.charged_back:
        raise invalid(f"Charge {charge.id} has been charged back.", code="charge_disputed")
    if not charge.refundable:
        message = f"Charge {charge.id} has already been refunded."
        raise invalid(message, code="charge_already_refunded")
    amount = charge.refundable if given.amount is None else given.amount
    check_amount(amount, charge.currency, "amount")
    if amount > charge.refundable:
        message = f"Refund amount ({amount}) is greater than unrefunded ({charge.refundable})."
        raise invalid(message, param="amount")
    metadata = {key: value for key, value in (given.metadata or {}).items() if value}
    return issue(account, charge, amount, metadata, given.reason)


def issue(
    account: Account, charge: Charge, amount: int, metadata: dict[str, str], reason: str | None
) -> Refund:
    by_card = charge.token.method == "card"
    refund_id, now = account.world.new_id("re" if by_card else "pyr"), account.world.now()
    refund = Refund(refund_id, now, charge, amount, metadata.get("reference"), metadata, reason)
    account.books.refund(refund)
    account.refunds.add(refund, *parent_labels(charge))
    account.post(refund.movements[-1])
    if not by_card:
        refund.is_pending = True
        account.world.later(_BANK_SECONDS, partial(_complete, account, refund))
    account.emit("refund.created", refund)
    account.emit("charge.refunded", charge)
    return refund


def _complete(account: Account, refund: Refund) -> None:
    if refund.is_pending:
        refund.is_pending = False
        account.emit("refund.updated", refund)


def fail(account: Account, refund: Refund) -> None:
    refund.is_pending = False
    account.books.fail_refund(refund, Cause.REFUND_FAILED)
    account.post(refund.movements[-1])
    for event_type in ("refund.failed", "refund.updated", "charge.refund.updated"):
        account.emit(event_type, refund)


def open_dispute(account: Account, charge: Charge, amount: int, fee: int) -> Dispute:
    dispute = account.books.open_dispute(account.world.new_id("dp"), charge, amount, fee)
    account.disputes.add(dispute, *parent_labels(charge))
    account.post(dispute.movements[-1])
    account.emit("charge.dispute.created", dispute)
    account.emit("charge.dispute.funds_withdrawn", dispute)
    return dispute


def decide_dispute(account: Account, dispute: Dispute, outcome: Outcome) -> Dispute:
    if outcome == "second_chargeback":
        # A won dispute is final at Stripe, so the cardholder's second claim is a new one.
        if dispute.status != "won":
            raise ImpossibleError(f"{dispute.id} is {dispute.status}, not won")
        again = open_dispute(account, dispute.charge, dispute.amount, dispute.fee)
        return decide_dispute(account, again, "lost")
    account.books.decide_dispute(dispute, outcome)
    account.emit("charge.dispute.closed", dispute)
    if outcome == "won":
        account.post(dispute.movements[-1])
        account.emit("charge.dispute.funds_reinstated", dispute)
    return dispute


def _find_charge(account: Account, given: requests.CreateRefund) -> Charge:
    if given.charge and not given.payment_intent:
        if charge := account.charges.get(given.charge):
            return charge
        raise no_such("charge", given.charge, "charge")
    if given.charge or not given.payment_intent:
        raise invalid("Give exactly one of charge and payment_intent.", param="payment_intent")
    intent = account.intents.get(given.payment_intent)
    if intent is None:
        raise no_such("payment_intent", given.payment_intent, "payment_intent")
    if intent.charge_id is None:
        raise invalid(f"This PaymentIntent ({intent.id}) has no successful charge to refund.")
    return account.charges[intent.charge_id]
