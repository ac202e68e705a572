"""Payments from outside the log: those made before it began, and those that it has lost."""

from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.ids import book_of, derive_id
from domain.core.money import MAX_AMOUNT, format_money, share
from domain.core.refusals import conflict, not_found
from domain.core.values import Instant
from domain.ledger import payment_rules
from domain.ledger.journal import balance_id, post
from domain.merchants.merchant import Merchant
from domain.merchants.pricing import Pricing
from domain.payments.advance import advance
from domain.payments.attempt import Attempt, AttemptApproved
from domain.payments.context import PaymentContext, payment_streams
from domain.payments.debits import release_delay
from domain.payments.lost_shares import note_lost_capture, note_lost_request
from domain.payments.method_marks import read_mark
from domain.payments.payment import AttemptAdded, ItemsSettled, Payment, PaymentRequested
from domain.payments.provider_events import apply_authorization_response
from domain.payments.providers import (
    Instruction,
    ProviderResponse,
    read_reference,
    takes_several_captures,
)
from domain.payments.request import MethodChoice, PaymentRequest, SealedFields
from domain.routing.platform import PLATFORM_ID
from domain.settlement.claims import ClaimedLine


class AttemptRecovered(Opening[Attempt]):
    """An authorization that this log never sent. Its approval follows in the same commit."""

    topic = "attempt.recalled.v1"

    provider: str
    provider_ref: str
    instruction: Instruction
    at: Instant

    def claim(self, stream: str) -> str:
        return f"recalled:{self.provider}:{self.provider_ref}"

    def open(self, stream: str) -> Attempt:
        return Attempt(stream, self.provider, self.instruction, "pending", self.at)


class PaymentImported(Change[Payment]):
    """The payment was captured, and perhaps refunded, before the cut-over."""

    topic = "payment.imported.v1"

    attempt_id: str
    amount: int
    fee: int
    refunded: int
    fee_returned: int

    def claim(self, stream: str) -> str:
        return f"approval:{stream}"

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            imported=True,
            approval=self.attempt_id,
            captured_by=self.attempt_id,
            captured=self.amount,
            fee=self.fee,
            refunded=self.refunded,
            fee_returned=self.fee_returned,
        )


def _create_payment(
    decision: Decision, attempt_id: str, provider: str, ref: str, asked: PaymentRequested
) -> tuple[PaymentContext, Attempt]:
    payment_id = attempt_id.partition("-")[0]
    terms = decision.policy.providers.get(provider)
    if terms is None:
        raise not_found("provider")
    context = PaymentContext(decision, decision.open(payment_id, asked))
    instruction = Instruction(
        action="authorize",
        reference=attempt_id,
        payment_id=payment_id,
        amount=asked.request.amount,
        currency=asked.request.currency,
        endpoint=terms.endpoint,
        account=context.merchant.provider_accounts.get(provider, terms.account),
        capture=True,
    )
    event = AttemptRecovered(
        provider=provider, provider_ref=ref, instruction=instruction, at=asked.at
    )
    return context, context.add(
        AttemptAdded(attempt_id=attempt_id), decision.open(attempt_id, event)
    )


def _merchant(decision: Decision, book: str) -> Merchant:
    merchant = decision.find(book, Merchant)
    if merchant is None:
        raise not_found(f"merchant as {book}")
    return merchant


@dataclass(frozen=True, kw_only=True)
class AdoptPayment(Command[None]):
    """Create the missing payment for a capture's line, at the merchant's current prices."""

    payment_id: str
    claimed: ClaimedLine

    def streams(self) -> tuple[str, ...]:
        return payment_streams(self.payment_id)

    def decide(self, decision: Decision) -> None:
        if decision.find(self.payment_id, Payment):
            return
        terms = _merchant(decision, book_of(self.payment_id)).profile
        provider, line = self.claimed.provider, self.claimed.line
        amount = line.presentment_amount or line.gross
        currency = line.presentment_currency or line.currency
        if line.approval_ref is None or line.problem or not 0 < amount <= MAX_AMOUNT:
            raise conflict("not_adoptable", "The line lacks the payment's id or a sound amount.")
        request = PaymentRequest(amount=amount, currency=currency, tokens={})
        prefix = f"{self.payment_id}-{provider}-"
        count = (line.reference or "").removeprefix(prefix)
        if several := takes_several_captures(prefix + count):
            request = request.model_copy(update={"capture": "manual", "multiple_captures": True})
        mark = read_mark(prefix + count)
        if mark and mark.method:
            request = request.model_copy(update={"method": MethodChoice(type=mark.method)})
        asked = PaymentRequested(
            request=request,
            pricing=terms.pricing.only(currency),
            reserve=terms.reserve,
            at=decision.now,
            expires_at=decision.now,
            release_after=release_delay(decision.policy, request.method_type),
        )
        is_ours = mark or ((several or count.isdecimal()) and len(count) <= 3)
        attempt_id = prefix + (count if is_ours else "1")
        context, attempt = _create_payment(decision, attempt_id, provider, line.approval_ref, asked)
        reference, marks = read_reference(line.operation_reference)
        note_lost_request(context, mark.splits if mark else marks.request if marks else None)
        note_lost_capture(context, marks.capture if marks else 0)
        answer = ProviderResponse(
            outcome="approved",
            provider_ref=line.approval_ref,
            aliases=line.aliases,
            captured=amount,
        )
        named = reference if several else None
        apply_authorization_response(context, attempt, answer, "settlement", named, marks)
        advance(context)


class EarlierPayment(NamedTuple):
    """A payment that was made before the cut-over, as an import file gives it."""

    merchant_id: str
    provider_ref: str
    amount: int
    currency: str
    captured_at: Instant
    settled: bool
    refunded: int = 0
    fee: int = 0
    reference: str | None = None
    aliases: tuple[str, ...] = ()
    sealed: SealedFields | None = None

    def request(self) -> PaymentRequest:
        return PaymentRequest(
            amount=self.amount,
            currency=self.currency,
            tokens={},
            reference=self.reference,
            sealed=self.sealed,
        )

    def payment_id(self, provider: str) -> str:
        return derive_id("pay", self.merchant_id, f"earlier:{provider}:{self.provider_ref}")


@dataclass(frozen=True, kw_only=True)
class ImportPayments(Command[int]):
    """Import one merchant's earlier payments. Returns how many were new."""

    provider: str
    payments: tuple[EarlierPayment, ...]

    def streams(self) -> list[str]:
        book = self.payments[0].merchant_id
        ids = [each.payment_id(self.provider) for each in self.payments]
        return [book, balance_id(book), PLATFORM_ID, *ids]

    def decide(self, decision: Decision) -> int:
        _merchant(decision, self.payments[0].merchant_id)
        return sum(self._import(decision, each) for each in self.payments)

    def _import(self, decision: Decision, earlier: EarlierPayment) -> bool:
        provider, amount, currency = self.provider, earlier.amount, earlier.currency
        payment_id = earlier.payment_id(provider)
        if known := decision.find(payment_id, Payment):
            if (known.request.amount, known.request.currency) != (amount, currency):
                was = format_money(known.request.amount, known.request.currency)
                detail = f"{earlier.provider_ref} was imported as {was}, and this file differs."
                raise conflict("already_imported", detail)
            return False
        at = min(earlier.captured_at, decision.now)
        request = earlier.request().stored()
        asked = PaymentRequested(request=request, pricing=Pricing(), at=at, expires_at=at)
        attempt_id = f"{payment_id}-{provider}-1"
        context, attempt = _create_payment(
            decision, attempt_id, provider, earlier.provider_ref, asked
        )
        answer = ProviderResponse(
            outcome="approved",
            provider_ref=earlier.provider_ref,
            aliases=earlier.aliases,
            captured=amount,
        )
        context.record_attempt(attempt, AttemptApproved(source="operator", answer=answer, at=at))
        context.record(
            PaymentImported(
                attempt_id=attempt_id,
                amount=amount,
                fee=earlier.fee,
                refunded=earlier.refunded,
                fee_returned=share(earlier.fee, earlier.refunded, amount),
            )
        )
        if earlier.settled:
            # Its money is in the opening balances, so it needs no entry.
            context.record(
                ItemsSettled(items=(f"capture:{attempt_id}",), by=payment_id, releases=True)
            )
            return True
        pending = context.payment.pending
        entry = payment_rules.imported_capture(provider, currency, amount=amount, pending=pending)
        post(decision, context.book, attempt_id, entry, payment_id=payment_id, effective_at=at)
        return True
