"""Taking a payment and completing its challenge, and what all commands on a payment share."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.ids import book_of, shard_number
from domain.core.money import format_money
from domain.core.policy import ProviderTerms
from domain.core.refusals import RefusalError, conflict, invalid, key_reused, not_found
from domain.core.values import HOUR, Duration
from domain.merchants.merchant import Merchant, MerchantProfile, require_payments_enabled
from domain.payments.advance import advance
from domain.payments.attempt import AttemptSent
from domain.payments.authorizing import open_payment
from domain.payments.context import PaymentContext, payment_streams
from domain.payments.deleted_cards import card_is_deleted, deletion_stream
from domain.payments.lost_capture_splits import lost_request_repeated
from domain.payments.lost_shares import (
    note_split_repeat,
    request_repeated,
)
from domain.payments.offers import method_refusal
from domain.payments.orders import order_stream, recover_order, refuse_taken_order
from domain.payments.payment import Payment
from domain.payments.request import PaymentRequest
from domain.payments.state import PaymentState
from domain.risk.assessing import Evidence
from domain.risk.holds import decide_risk
from domain.routing.platform import PLATFORM_ID, Platform
from domain.routing.ranking import exclusions
from domain.transfers.sellers import merchants_in
from domain.transfers.splits import Split, check_splits, with_terms

_TERMINAL_CLOCK_LEAD = HOUR
_CARD_ERRORS = {
    "customer_required": (
        "provider_customers",
        "A card that is saved at {0} needs its customer there: the reference it was saved under.",
    ),
    "customer_too_short": ("provider_customers", "A customer at {0} has at least 3 characters."),
    "encrypted_card_not_supported": (
        "encrypted_cards",
        "{0} takes no encrypted card. Give its token in provider_tokens.",
    ),
    "wallet_token_not_supported": (
        "wallet_tokens",
        "{0} takes its own token for a wallet's card. Give that in provider_tokens.",
    ),
}


class Reply(NamedTuple):
    """The result of a payment command."""

    state: PaymentState
    replayed: bool = False
    rate_limited: bool = False
    """It is only waiting for a rate-limit permit, so its result is worth waiting for."""


@dataclass(frozen=True, kw_only=True)
class PaymentCommand(Command[Reply]):
    payment_id: str
    sellers: Mapping[str, Merchant] | None = None
    """For new splits: the sellers that are in other shards, as the caller has read them."""

    @property
    def subject(self) -> str:
        """The payment or operation whose result the caller waits for."""
        return self.payment_id

    def streams(self) -> tuple[str, ...]:
        return payment_streams(self.payment_id)

    def context(self, decision: Decision) -> PaymentContext:
        payment = decision.find(self.payment_id, Payment)
        if payment is None:
            raise not_found("payment")
        return PaymentContext(decision, payment)

    def accept_splits(
        self, decision: Decision, splits: Sequence[Split], amount: int, currency: str
    ) -> tuple[Split, ...]:
        """Refuse splits that cannot be booked, or return them with each seller's terms."""
        check_splits(splits, amount, currency)
        shard = shard_number(self.payment_id)
        here = [each.merchant_id for each in splits if shard_number(each.merchant_id) == shard]
        sellers = {**(self.sellers or {}), **merchants_in(decision, here)}
        return with_terms(splits, sellers, book_of(self.payment_id), currency)

    def reply(self, context: PaymentContext) -> Reply:
        """Run the tasks that are due, and return the resulting state."""
        state = advance(context)
        if not state.is_unsent(self.subject):
            return Reply(state)
        waited_for = (provider for task in state.due_tasks() for provider in task.providers)
        return Reply(state, rate_limited=not all(map(context.is_down, waited_for)))


@dataclass(frozen=True, kw_only=True)
class TakePayment(PaymentCommand):
    request: PaymentRequest
    evidence: Evidence | None = None
    """The fraud signals, if fraud checks are on. They may differ in a repeated request."""

    def streams(self) -> tuple[str, ...]:
        streams = payment_streams(self.payment_id)
        if self.request.vault:
            streams += (deletion_stream(book_of(self.payment_id), self.request.vault.token),)
        if self.request.order_key is None:
            return streams
        return (*streams, *(order_stream(book_of(self.payment_id), key) for key in self._orders()))

    def _orders(self) -> Iterable[str]:
        """An earlier release may have opened the order, under its id in the clear."""
        return dict.fromkeys(filter(None, (self.request.order_key, self.request.order_id)))

    def decide(self, decision: Decision) -> Reply:
        request = self.request
        if earlier := decision.find(self.payment_id, Payment):
            context = PaymentContext(decision, earlier)
            if not request.repeats(earlier.request):
                if not _is_recovered_copy(earlier.request, request):
                    raise key_reused()
                if request.order_key is not None:
                    recover_order(context, order_stream(context.book, request.order_key))
                if request.splits:
                    note_split_repeat(context, of_capture=False)
                # If a seller has been suspended or lost since, a person must give the splits.
                with suppress(RefusalError):
                    splits, currency = request.splits or (), request.currency
                    splits = self.accept_splits(decision, splits, request.amount, currency)
                    repeated = lost_request_repeated if earlier.hold else request_repeated
                    repeated(context, splits, request.amount)
            return Reply(context.state, replayed=True)

        terms, request = self.admit(decision)
        pricing = terms.pricing.only(request.currency)
        payment = open_payment(decision, self.payment_id, request, pricing, reserve=terms.reserve)
        context = PaymentContext(decision, payment)
        if self.evidence is not None:
            decide_risk(context, self.evidence)
        return self.reply(context)

    def admit(self, decision: Decision) -> tuple[MerchantProfile, PaymentRequest]:
        """Run every check that can refuse a new payment, and return what to record. Record none."""
        request = self.request
        owner = decision.get(book_of(self.payment_id), Merchant)
        require_payments_enabled(owner)
        merchant = owner.profile
        if card_is_deleted(decision, book_of(self.payment_id), request):
            detail = "There is no such vault token."
            raise invalid("unknown_vault_token", detail, "payment_method.vault_token")
        if request.method and (refusal := method_refusal(request)):
            raise refusal
        platform = decision.get(PLATFORM_ID, Platform)
        excluded = exclusions(request, merchant, platform, decision.policy)
        if len(excluded) == len(request.tokens):
            reasons = "; ".join(f"{provider}: {why}" for provider, why in excluded.items())
            detail = f"No provider can take this payment ({reasons})."
            raise invalid("no_eligible_provider", detail, "payment_method")
        has_tokens = not (request.vault or (request.method and request.method.needs_no_token))
        for provider in request.tokens if has_tokens else ():
            if provider not in excluded:
                _check_card(decision.policy.providers[provider], request)
        if request.approved_offline_at is not None:
            _check_offline_sale(merchant, request, request.approved_offline_at - decision.now)
        for order in self._orders() if request.order_id is not None else ():
            refuse_taken_order(decision, order, self.payment_id)
        if request.splits:
            splits = self.accept_splits(decision, request.splits, request.amount, request.currency)
            request = request.model_copy(update={"splits": splits})
        return merchant, request


def _check_card(terms: ProviderTerms, request: PaymentRequest) -> None:
    """Refuse a bad card even if another provider could take it, or failover would be lost."""
    name = terms.name
    token = None if name in (request.encrypted_for or ()) else request.tokens[name]
    if code := terms.cannot_charge(token, (request.customers or {}).get(name)):
        if request.method and code == "encrypted_card_not_supported":
            code = "wallet_token_not_supported"
        field, detail = _CARD_ERRORS[code]
        raise invalid(code, detail.format(name), f"payment_method.{field}")


def _is_recovered_copy(known: PaymentRequest, request: PaymentRequest) -> bool:
    """Match a payment recovered from its provider after data loss. Only its amount is known."""
    # A settlement line tells how much of a hold was captured, and not how much was held.
    in_part = request.capture == "manual" and known.amount < request.amount
    same_sum = known.currency == request.currency and (known.amount == request.amount or in_part)
    return same_sum and not known.tokens and known.vault is None


def _check_offline_sale(merchant: MerchantProfile, request: PaymentRequest, lead: Duration) -> None:
    if lead > _TERMINAL_CLOCK_LEAD:
        raise invalid("invalid_time", "That time is in the future.", "approved_offline_at")
    if request.instant_goods:
        detail = "An offline sale has been made already, so it must be allowed to wait."
        raise invalid("offline_sale_must_wait", detail, "instant_goods")
    limit = merchant.offline_limits.get(request.currency)
    if limit is None:
        detail = f"This merchant has not opted in to offline sales in {request.currency}."
        raise invalid("offline_not_enabled", detail, "approved_offline_at")
    if request.amount > limit:
        detail = f"Offline sales are limited to {format_money(limit, request.currency)}."
        raise invalid("offline_limit_exceeded", detail, "amount")


@dataclass(frozen=True, kw_only=True)
class CompleteChallenge(PaymentCommand):
    """Submit the result of 3-D Secure. If the payment has moved on, this only returns it."""

    details: str
    """The challenge's result, encrypted."""

    def decide(self, decision: Decision) -> Reply:
        context = self.context(decision)
        attempt = context.state.open_authorization
        if attempt is None or context.state.status != "requires_action":
            return Reply(context.state, replayed=True)
        if context.now < context.payment.requested.expires_at:
            terms = context.may_send(attempt.provider, context.priority)
            if terms is None:
                detail = "The provider cannot be reached now. Send this again shortly."
                raise conflict("provider_unavailable", detail)
            sent = AttemptSent(send=context.new_send(terms), details=self.details)
            context.dispatch("send", context.record_attempt(attempt, sent))
        return Reply(advance(context))
