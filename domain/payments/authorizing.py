"""Starting authorizations: the first, a cascade after a decline, a retry after an outage.

None of this runs while an authorization is open or its outcome is unknown. That rule alone keeps a
payment from being charged at two providers.
"""

from domain.core.decision import Decision
from domain.core.events import BrokenInvariantError, Change
from domain.core.policy import ProviderTerms
from domain.core.sealed import Sealed
from domain.core.values import Instant
from domain.merchants.merchant import MerchantProfile
from domain.merchants.pricing import Pricing, RollingReserve
from domain.payments.attempt import Attempt, AttemptStarted
from domain.payments.cards import forbids_retry, network_retry_block
from domain.payments.context import PaymentContext
from domain.payments.debits import release_delay
from domain.payments.deleted_cards import card_is_deleted
from domain.payments.ending import stop
from domain.payments.method_marks import mark_of
from domain.payments.orders import mask_order, order_stream, take_order
from domain.payments.payment import (
    Payment,
    PaymentParked,
    PaymentQueued,
    PaymentRequested,
    PaymentRouted,
)
from domain.payments.providers import (
    CARD_GONE,
    CVC_GONE,
    REVISION,
    Instruction,
    authorization_reference,
)
from domain.payments.request import PaymentRequest
from domain.routing.failover import preferred_providers
from domain.routing.ranking import Routing, exclusions, rank

# Bounds a payment's history through an outage of days, and the length of its references.
MAX_AUTHORIZATIONS = 500


class PaymentNotRouted(Change[Payment]):
    """Why no provider took the payment. It is queued or failed in the same commit."""

    topic = "payment.not_routed.v1"

    routing: Routing

    def apply(self, payment: Payment) -> Payment:
        return payment


def open_payment(
    decision: Decision,
    payment_id: str,
    request: PaymentRequest,
    pricing: Pricing,
    *,
    reserve: RollingReserve | None = None,
    replaces: str | None = None,
) -> Payment:
    policy = decision.policy
    if order := request.order_key:
        take_order(decision, order, payment_id)
    if request.shopper_present:
        lifetime = policy.shopper_payment_lifetime
    else:
        lifetime = policy.unattended_payment_lifetime
    requested = PaymentRequested(
        request=request.stored(),
        pricing=pricing,
        at=decision.now,
        expires_at=decision.now + lifetime,
        replaces=replaces,
        reserve=reserve,
        release_after=release_delay(policy, request.method_type),
    )
    return decision.open(payment_id, requested)


def route(context: PaymentContext) -> None:
    """Send the payment to the best provider that can take it now, or queue it, or fail it."""
    payment, merchant = context.payment, context.merchant
    if payment.approval or context.state.open_authorization:
        raise BrokenInvariantError(f"{payment.id} may already be charged")
    request = payment.request
    earlier = context.state.authorizations
    if reason := _final_decline(context, earlier) or network_retry_block(
        context.decision, context.book, request
    ):
        stop(context, "failed", reason)
        return

    excluded = exclusions(request, merchant, context.platform, context.policy)
    to_challenge = _needs_challenge(context, earlier)
    for attempt in earlier:
        if attempt.status == "declined" and attempt.provider != to_challenge:
            excluded[attempt.provider] = "declined"
    waiting_for = tuple(provider for provider in request.tokens if provider not in excluded)
    unsent = [a for a in context.state.attempts[payment.round_start :] if _never_ran(a)]
    tried = [attempt.provider for attempt in unsent if attempt.code != CVC_GONE]
    for provider in tried:
        excluded.setdefault(provider, "just_failed")
    for provider in request.tokens if to_challenge else ():
        if provider != to_challenge:
            excluded.setdefault(provider, "challenge_elsewhere")

    traffic = context.decision.traffic
    health = {
        provider: traffic.health(provider, request.card, context.now)
        for provider in request.tokens
        if provider not in excluded
    }
    ranking = rank(payment.id, request, health, context.policy)
    passed_over: dict[str, str] = {}
    for candidate in ranking:
        if terms := context.may_send(candidate.provider, context.priority):
            routing = Routing(ranking=ranking, excluded=excluded, passed_over=passed_over or None)
            _start(context, terms, merchant, routing, challenge=to_challenge is not None)
            return
        passed_over[candidate.provider] = context.outage(candidate.provider) or "at_its_limit"

    reason = _reason_not_to_wait(request, earlier, waiting_for)
    if reason or not _is_queued_for(payment, waiting_for):
        routing = Routing(ranking=ranking, excluded=excluded, passed_over=passed_over or None)
        context.record(PaymentNotRouted(routing=routing))
        if reason:
            stop(context, "failed", reason)
        else:
            _queue(context, waiting_for, unsent)


def _reason_not_to_wait(
    request: PaymentRequest, earlier: list[Attempt], waiting_for: tuple[str, ...]
) -> str | None:
    declined = [attempt for attempt in earlier if attempt.status == "declined"]
    # After an issuer's decline, fail now rather than make the shopper wait out an outage.
    if by_issuer := [attempt for attempt in declined if _reached_issuer(attempt)]:
        return _failure(by_issuer[-1])
    if not waiting_for:
        return _failure(declined[-1]) if declined else "no_eligible_provider"
    return "provider_unavailable" if request.instant_goods else None


def _is_queued_for(payment: Payment, providers: tuple[str, ...]) -> bool:
    untried = payment.round_start == len(payment.attempts)
    return untried and payment.wait is not None and payment.wait.providers == providers


def _never_ran(attempt: Attempt) -> bool:
    return attempt.action == "authorize" and attempt.status != "declined"


def _cvc_until(context: PaymentContext, terms: ProviderTerms) -> Instant | None:
    """When the CVC expires, if it can be sent. Otherwise the card goes as a card on file."""
    request = context.payment.request
    until = request.vault.cvc_until if request.vault and request.shopper_present else None
    lost = any(attempt.code == CVC_GONE for attempt in context.state.authorizations)
    return until if until and not lost and context.now + terms.timeout < until else None


def _reached_issuer(attempt: Attempt) -> bool:
    return attempt.answer is not None and attempt.answer.outcome == "declined"


def _failure(declined: Attempt) -> str:
    if not _reached_issuer(declined):
        return "rejected_by_provider"
    needs_shopper = declined.answer is not None and declined.answer.decline == "authenticate"
    return "authentication_required" if needs_shopper else "declined"


def _needs_challenge(context: PaymentContext, earlier: list[Attempt]) -> str | None:
    """The provider to retry with 3-D Secure, if the issuer requires it and the shopper can."""
    request = context.payment.request
    if request.method and (request.rules.authenticates or request.rules.flow != "card"):
        return None
    if not (earlier and request.has_return_url and request.shopper_present):
        return None
    last = earlier[-1]
    if last.answer is None or last.answer.decline != "authenticate" or last.status != "declined":
        return None
    # A shopper who has failed one challenge is not given another.
    if last.challenged or any(attempt.instruction.challenge for attempt in earlier):
        return None
    return last.provider


def _final_decline(context: PaymentContext, earlier: list[Attempt]) -> str | None:
    is_deleted = card_is_deleted(context.decision, context.book, context.payment.request)
    if is_deleted or (earlier and earlier[-1].code == CARD_GONE):
        return "card_deleted"
    declines = [a for a in earlier if a.status == "declined" and _reached_issuer(a)]
    if not declines or (response := declines[-1].answer) is None:
        return None
    if context.payment.request.rules.flow != "card":
        # The shopper or their bank has said no, and another provider would only ask them again.
        return "declined"
    rules = context.policy.network
    barred = forbids_retry(rules, response) or response.advice_code in rules.advice_waits
    if not barred and _needs_challenge(context, earlier):
        return None
    if barred or response.decline != "soft" or len(declines) > context.policy.max_cascades:
        return _failure(declines[-1])
    return None


def _start(
    context: PaymentContext,
    terms: ProviderTerms,
    merchant: MerchantProfile,
    routing: Routing,
    *,
    challenge: bool,
) -> None:
    payment, provider = context.payment, terms.name
    request = payment.request
    number = 1 + sum(attempt.provider == provider for attempt in context.state.authorizations)
    # A charge recovered after data loss keeps its own number, which may be a higher one.
    several, mark = payment.hold is not None, mark_of(request) if request.method else ""
    while (
        attempt_id := authorization_reference(
            payment.id, provider, number, several=several, mark=mark
        )
    ) in payment.attempts:
        number += 1
    order = request.order_key and order_stream(context.book, request.order_key)
    instruction = Instruction(
        action="authorize",
        reference=attempt_id,
        payment_id=payment.id,
        amount=request.amount,
        currency=request.currency,
        endpoint=terms.endpoint,
        account=merchant.provider_accounts.get(provider, terms.account),
        token=request.tokens[provider],
        customer=request.customers.get(provider) if request.customers else None,
        capture=request.capture == "automatic" and not payment.is_held,
        initiator=request.initiator,
        save_for=request.save_for,
        network_transaction_id=request.network_transaction_id,
        return_url=request.return_url if request.shopper_present else None,
        challenge=challenge or payment.steps_up,
        method=request.method_type,
        descriptor=merchant.descriptor,
        mcc=merchant.mcc,
        vaulted=request.vault.kind if request.vault else None,
        cvc_until=_cvc_until(context, terms),
        encrypted=provider in (request.encrypted_for or ()) or None,
        details_id=request.details_id if sends_details(terms, request) else None,
        revision=REVISION,
        split=len(request.splits) if request.splits else None,
        order=order and mask_order(context, order),
        multiple_captures=request.multiple_captures,
        sealed=_sealed_for(request, provider) if request.sealed else None,
    )
    started = AttemptStarted(
        provider=provider,
        instruction=instruction,
        send=context.new_send(terms),
        cost=terms.fee_for(request.method_type).fee(request.amount, request.currency)
        if request.amount
        else None,
        preferred=preferred_providers(context, routing, provider),
    )
    routed = PaymentRouted(attempt_id=attempt_id, provider=provider, routing=routing)
    context.dispatch("send", context.add(routed, context.decision.open(attempt_id, started)))


def _sealed_for(request: PaymentRequest, provider: str) -> dict[str, Sealed] | None:
    sealed = request.sealed
    fields = {
        "return_url": sealed and request.shopper_present and sealed.return_url,
        "customer": sealed and (sealed.customers or {}).get(provider),
    }
    return {name: value for name, value in fields.items() if isinstance(value, Sealed)} or None


def sends_details(terms: ProviderTerms, request: PaymentRequest) -> bool:
    """Whether the provider gets the checkout details. A bank's methods need them everywhere."""
    return terms.takes_checkout_details or request.rules.flow != "card"


def _met_an_outage(context: PaymentContext, attempt: Attempt) -> bool:
    return context.is_down(attempt.provider) or bool(attempt.answer and attempt.answer.is_our_fault)


def _queue(context: PaymentContext, providers: tuple[str, ...], tried: list[Attempt]) -> None:
    payment = context.payment
    wait = payment.wait
    rounds, retries = (wait.rounds, wait.retries) if wait else (0, 0)
    until = wait.until if wait else context.now
    if tried:
        until = context.now + context.policy.retry_wait(payment.id, rounds)
        rounds += 1
        retries += not all(_met_an_outage(context, attempt) for attempt in tried)
    context.record(PaymentQueued(providers=providers, until=until, rounds=rounds, retries=retries))
    if retries > context.policy.max_retries or len(payment.attempts) >= MAX_AUTHORIZATIONS:
        context.record(PaymentParked())
