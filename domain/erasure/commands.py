"""Deciding a redaction: whether it may be made, what it erases, and what it must wait for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.money import format_money
from domain.core.refusals import conflict, not_found
from domain.core.values import Instant
from domain.erasure.redactions import RedactionCompleted, RedactionRequested
from domain.ledger.chart import MERCHANT_ACCOUNTS
from domain.ledger.journal import BookBalance, balance_id
from domain.merchants.merchant import Merchant, MerchantProfile, MerchantUpdated
from domain.payments.attempt import Attempt
from domain.payments.context import PaymentContext
from domain.payments.payment import Dispute, Payment
from domain.payments.state import PaymentState

_WEBHOOKS = "the contents of the payment's webhooks"


class Erasure(NamedTuple):
    """What one redaction has to delete beside the log."""

    owner_id: str
    """The payment or merchant on which it is recorded."""
    subject: str
    at: Instant
    completed: bool = False
    waits_for: str | None = None
    goes: tuple[str, ...] = ()
    """What is erased, in words."""
    in_the_clear: bool = False
    """An earlier release has put some of it in the log unsealed, where it stays."""

    has_later_text: bool = False
    """Something was added after it, and may be stored under the same ids."""

    keys: tuple[str, ...] = ()
    payments: tuple[str, ...] = ()
    """The payment, with any that replaced it or that it replaced. They share their text."""
    provider_refs: tuple[str, ...] = ()
    at_rest: bool = True
    """No request is under way, so no processed webhook can be needed again."""
    fraud_checks: tuple[str, ...] = ()
    disputes: tuple[str, ...] = ()
    books: tuple[str, ...] = ()
    """The merchant and its sub-accounts."""


@dataclass(frozen=True, kw_only=True)
class Redact(Command[Erasure]):
    """Request a redaction. A repeat records nothing, unless there is new text since."""

    owner_id: str
    subject: str
    dry_run: bool = False
    again_at: Instant | None = None
    """The time of a redaction that was made, and that a restore may have lost. It is not judged."""

    def streams(self) -> tuple[str, ...]:
        return (self.owner_id,)

    def decide(self, decision: Decision) -> Erasure:
        decision = decision.dry_run() if self.dry_run else decision
        if merchant := decision.find(self.owner_id, Merchant):
            return self._of_merchant(decision, merchant)
        for payment, attempts in _linked_payments(decision, self.owner_id):
            disputes = _disputes(payment, self.subject)
            if self.subject == self.owner_id:
                self._request(decision, payment, payment.id, _newest_text(disputes, attempts))
            elif disputes:
                self._request(decision, payment, self.subject, _newest_text(disputes, ()))
        return _erasure(decision, self.owner_id, self.subject)

    def _request(
        self, decision: Decision, owner: Payment | Merchant, subject: str, newest_text: Instant
    ) -> bool:
        earlier = owner.redactions.get(subject)
        if earlier and earlier.at >= (self.again_at or newest_text):
            return False
        at = self.again_at or max(decision.now, earlier.at + 1 if earlier else 0)
        decision.record(owner.id, RedactionRequested(subject=subject, at=at))
        return True

    def _of_merchant(self, decision: Decision, merchant: Merchant) -> Erasure:
        if self.again_at is None:
            _require_departed(decision, merchant)
        profile, blank = merchant.profile, _blank(merchant)
        # Bank details may have been given again, and the profile would not show that.
        if self._request(decision, merchant, merchant.id, decision.now + 1) and blank != profile:
            decision.record(merchant.id, MerchantUpdated(profile=blank))
        erasure = _erasure(decision, merchant.id, merchant.id)
        return erasure._replace(in_the_clear=profile.name != merchant.id)


@dataclass(frozen=True, kw_only=True)
class ReadErasure(Command[Erasure]):
    """What a redaction that was requested has to erase now. It records nothing."""

    owner_id: str
    subject: str

    def streams(self) -> tuple[str, ...]:
        return (self.owner_id,)

    def decide(self, decision: Decision) -> Erasure:
        return _erasure(decision, self.owner_id, self.subject)


@dataclass(frozen=True, kw_only=True)
class CompleteRedaction(Command[None]):
    owner_id: str
    subject: str
    at: Instant
    """The time of its request. A later request is left pending."""

    def streams(self) -> tuple[str, ...]:
        return (self.owner_id,)

    def decide(self, decision: Decision) -> None:
        owner = decision.find(self.owner_id, Merchant) or decision.get(self.owner_id, Payment)
        if owner.redactions.get(self.subject) == (self.at, False):
            decision.record(owner.id, RedactionCompleted(subject=self.subject))


@dataclass(frozen=True, kw_only=True)
class RequireNoBalance(Command[None]):
    """For a sub-account, which may have another writer than its parent. It records nothing."""

    book: str

    def streams(self) -> tuple[str, ...]:
        return (balance_id(self.book),)

    def decide(self, decision: Decision) -> None:
        _require_no_balance(decision, self.book)


def _blank(merchant: Merchant) -> MerchantProfile:
    return merchant.profile.model_copy(
        update=dict.fromkeys(("sealed_name", "metadata", "legal_details"))
        | {"name": merchant.id, "payments_enabled": False, "payouts_enabled": False}
    )


def _newest_text(disputes: Iterable[Dispute], attempts: Iterable[Attempt]) -> Instant:
    times = [response.at for each in disputes for response in each.responses]
    return max([0, *times, *(each.created_at for each in attempts)])


def _require_departed(decision: Decision, merchant: Merchant) -> None:
    if merchant.parent_id:
        raise conflict("is_a_sub_account", "A sub-account is redacted with its parent.")
    if merchant.profile.payments_enabled is not False:
        detail = "Only a merchant that has left is redacted. Suspend its payments first."
        raise conflict("merchant_is_active", detail)
    _require_no_balance(decision, merchant.id)


def _require_no_balance(decision: Decision, book: str) -> None:
    balance = decision.find(balance_id(book), BookBalance)
    for (account, currency), amount in balance.accounts.items() if balance else ():
        if amount and account in MERCHANT_ACCOUNTS:
            detail = (
                f"{book} still has a balance ({MERCHANT_ACCOUNTS[account]}: "
                f"{format_money(-amount, currency)}). Pay it out, or write off its debt, first."
            )
            raise conflict("merchant_has_a_balance", detail)


def _linked_payments(decision: Decision, payment_id: str) -> list[PaymentState]:
    payment = decision.find(payment_id, Payment)
    if payment is None:
        raise not_found("merchant" if payment_id.startswith("mer_") else "payment")
    while payment.requested.replaces:
        payment = decision.get(payment.requested.replaces, Payment)
    linked = [PaymentContext(decision, payment).state]
    while replacement := linked[-1].payment.replaced_by:
        linked.append(PaymentContext(decision, decision.get(replacement, Payment)).state)
    return linked


def _disputes(payment: Payment, subject: str) -> list[Dispute]:
    """Those whose evidence goes: all of them with the payment, or else the one that is named."""
    return [each for each in payment.disputes if subject[:4] == "pay_" or each.id == subject]


def _erasure(decision: Decision, owner_id: str, subject: str) -> Erasure:
    owner = decision.find(owner_id, Merchant) or decision.get(owner_id, Payment)
    if subject not in owner.redactions:
        raise not_found("dispute")
    erasure = Erasure(owner_id, subject, *owner.redactions[subject])
    if isinstance(owner, Merchant):
        goes = ("its name", "its legal details", "its metadata", "its bank details")
        books = (owner_id, *owner.sub_accounts.values())
        is_changed = owner.profile != _blank(owner)
        return erasure._replace(goes=goes, keys=(owner_id,), books=books, has_later_text=is_changed)
    linked = _linked_payments(decision, owner_id)
    payments = [state.payment for state in linked]
    attempts = [attempt for state in linked for attempt in state.attempts]
    request, ids = owner.request, tuple(each.id for each in payments)
    refs = [ref for each in attempts for ref in (each.provider_ref, *each.aliases) if ref]
    refs += [dispute.latest.provider_ref for each in payments for dispute in each.disputes]
    disputes = [dispute for each in payments for dispute in _disputes(each, subject)]
    evidence = [x for each in disputes for x in each.responses if x.evidence_id]
    is_unsent = any(each.status == "pending" for each in evidence)
    # Stripe's webhooks about a dispute repeat its evidence, so they go with it.
    erasure = erasure._replace(
        waits_for="the evidence has reached its provider" if is_unsent else None,
        goes=("the dispute's evidence",) * bool(evidence) + (_WEBHOOKS,),
        disputes=tuple(each.id for each in disputes),
        provider_refs=tuple(dict.fromkeys(refs)),
        at_rest=not any(each.is_unfinished for each in attempts),
        has_later_text=_newest_text(disputes, attempts if subject == owner_id else ()) > erasure.at,
    )
    if subject != owner_id:
        return erasure
    return erasure._replace(
        waits_for=next(filter(None, map(_why_text_is_needed, linked)), erasure.waits_for),
        goes=_what_goes(linked) + erasure.goes,
        in_the_clear=request.sealed is None and request.has_text,
        keys=(*ids, *([request.sealed.key] if request.sealed else ())),
        payments=ids,
        fraud_checks=tuple(each.screening.check_id for each in payments if each.screening),
    )


def _why_text_is_needed(state: PaymentState) -> str | None:
    payment, sealed = state.payment, state.payment.request.sealed
    if state.open_authorization or not (payment.approval or payment.ending):
        return "its authorization has a result"
    if payment.wants_score:
        return "it has its fraud score"
    is_held = not (payment.captured_by or payment.ending)
    if is_held and payment.reauthorize_at and sealed and sealed.customers:
        return "it is captured or canceled, as it may have to be authorized again"
    return None


def _what_goes(linked: list[PaymentState]) -> tuple[str, ...]:
    request = linked[0].payment.request
    text = request.sealed or request
    asked = [each.asked for state in linked for each in state.attempts if each.asked]
    splits = [*(request.splits or ()), *(split for each in asked for split in each.splits or ())]
    present = {
        "its reference": text.reference,
        "its order id": text.order_id,
        "its metadata": text.metadata,
        "its return URL": text.return_url,
        "its customer's e-mail address": request.sealed and request.sealed.customers,
        "its splits' references": any(each.reference for each in splits),
        "its refunds' reasons and references": any(x.reason or x.reference for x in asked),
        "the shopper's details": True,
    }
    return tuple(name for name, value in present.items() if value)
