"""Starting authorizations: the first, a cascade after a decline, a retry after an outage.

None of this runs while an authorization is open or unknown. That, and nothing cleverer, is what
keeps a payment from being charged at two providers.
"""

from domain.decision import Decision
from domain.events import BrokenInvariantError
from domain.ids import derive_id
from domain.merchants import MerchantProfile
from domain.payments.attempt import Attempt, AttemptStarted
from domain.payments.cards import forbids_retry, network_objection
from domain.payments.desk import Desk
from domain.payments.ending import stop
from domain.payments.orders import take_order
from domain.payments.payment import (
    Payment,
    PaymentParked,
    PaymentQueued,
    PaymentRequested,
    PaymentRouted,
    ReauthorizationRuledOut,
)
from domain.payments.request import PaymentRequest
from domain.policy import ProviderTerms
from domain.pricing import Pricing
from domain.providers import Instruction
from domain.routing import Routing, exclusions, rank

# Bounds a payment's history through an outage of days, and the length of its references.
MAX_AUTHORIZATIONS = 500


def open_payment(
    decision: Decision,
    payment_id: str,
    request: PaymentRequest,
    pricing: Pricing,
    *,
    replaces: str | None = None,
) -> Payment:
    policy = decision.policy
    if request.order_id is not None:
        take_order(decision, request.order_id, payment_id)
    if request.shopper_present:
        lifetime = policy.shopper_payment_lifetime
    else:
        lifetime = policy.unattended_payment_lifetime
    requested = PaymentRequested(
        request=request,
        pricing=pricing,
        at=decision.now,
        expires_at=decision.now + lifetime,
        replaces=replaces,
    )
    return decision.open(payment_id, requested)


def route(desk: Desk) -> None:
    """Send the payment to the best provider that can take it now, or queue it, or fail it."""
    payment, merchant = desk.payment, desk.merchant
    if payment.approval or desk.file.open_authorization:
        raise BrokenInvariantError(f"{payment.id} may already be charged")
    request = payment.request
    earlier = desk.file.authorizations
    if reason := _final_decline(desk, earlier) or network_objection(desk.decision, payment):
        stop(desk, "failed", reason)
        return

    excluded = exclusions(request, merchant, desk.platform, desk.policy)
    to_challenge = _needs_challenge(desk, earlier)
    for attempt in earlier:
        if attempt.status == "declined" and attempt.provider != to_challenge:
            excluded[attempt.provider] = "declined"
    waiting_for = tuple(provider for provider in request.tokens if provider not in excluded)
    tried = [a.provider for a in desk.file.attempts[payment.round_start :] if _never_ran(a)]
    for provider in tried:
        excluded.setdefault(provider, "just_failed")

    traffic = desk.decision.traffic
    health = {
        provider: traffic.health(provider, request.card, desk.now)
        for provider in request.tokens
        if provider not in excluded and to_challenge in (None, provider)
    }
    ranking = rank(payment.id, request, health, desk.policy)
    for candidate in ranking:
        if terms := desk.may_send(candidate.provider, desk.priority):
            routing = Routing(ranking=ranking, excluded=excluded)
            _start(desk, terms, merchant, routing, challenge=to_challenge is not None)
            return

    declined = [attempt for attempt in earlier if attempt.status == "declined"]
    if declined and (not waiting_for or any(map(_reached_the_card, declined))):
        # A shopper who has been told no by the issuer should not wait out an outage to hear it.
        stop(desk, "failed", _failure(declined[-1]))
    elif not waiting_for:
        stop(desk, "failed", "no_eligible_provider")
    elif request.instant_goods:
        stop(desk, "failed", "provider_unavailable")
    else:
        _queue(desk, waiting_for, tried)


def _never_ran(attempt: Attempt) -> bool:
    return attempt.action == "authorize" and attempt.status != "declined"


def _reached_the_card(attempt: Attempt) -> bool:
    return attempt.answer is not None and attempt.answer.outcome == "declined"


def _failure(declined: Attempt) -> str:
    if not _reached_the_card(declined):
        return "rejected_by_provider"
    needs_shopper = declined.answer is not None and declined.answer.decline == "authenticate"
    return "authentication_required" if needs_shopper else "declined"


def _needs_challenge(desk: Desk, earlier: list[Attempt]) -> str | None:
    """The provider to ask again with 3-D Secure, if its issuer wants that and it can be done."""
    request = desk.payment.request
    if not (earlier and request.return_url and request.shopper_present):
        return None
    last = earlier[-1]
    if last.answer is None or last.answer.decline != "authenticate" or last.status != "declined":
        return None
    # A shopper who has failed one challenge is not given another.
    if last.challenged or any(attempt.instruction.challenge for attempt in earlier):
        return None
    return last.provider


def _final_decline(desk: Desk, earlier: list[Attempt]) -> str | None:
    declines = [a for a in earlier if a.status == "declined" and _reached_the_card(a)]
    if not declines or (answer := declines[-1].answer) is None:
        return None
    rules = desk.policy.network
    barred = forbids_retry(rules, answer) or answer.advice_code in rules.advice_waits
    if not barred and _needs_challenge(desk, earlier):
        return None
    if barred or answer.decline != "soft" or len(declines) > desk.policy.max_cascades:
        return _failure(declines[-1])
    return None


def _start(
    desk: Desk,
    terms: ProviderTerms,
    merchant: MerchantProfile,
    routing: Routing,
    *,
    challenge: bool,
) -> None:
    payment, provider = desk.payment, terms.name
    request = payment.request
    count = sum(attempt.provider == provider for attempt in desk.file.authorizations)
    attempt_id = f"{payment.id}-{provider}-{count + 1}"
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
        capture=request.capture == "automatic",
        initiator=request.initiator,
        save_for=request.save_for,
        network_transaction_id=request.network_transaction_id,
        return_url=request.return_url if request.shopper_present else None,
        challenge=challenge,
        descriptor=merchant.descriptor,
        mcc=merchant.mcc,
    )
    started = AttemptStarted(provider=provider, instruction=instruction, send=desk.new_send(terms))
    routed = PaymentRouted(attempt_id=attempt_id, provider=provider, routing=routing)
    desk.dispatch("send", desk.add(routed, desk.decision.open(attempt_id, started)))


def _queue(desk: Desk, providers: tuple[str, ...], tried: list[str]) -> None:
    payment = desk.payment
    wait = payment.wait
    rounds, retries = (wait.rounds, wait.retries) if wait else (0, 0)
    until = wait.until if wait else desk.now
    if tried:
        until = desk.now + desk.policy.retry_wait(payment.id, rounds)
        rounds += 1
        retries += not all(map(desk.is_down, tried))
    elif wait and wait.providers == providers and payment.round_start == len(payment.attempts):
        return
    desk.record(PaymentQueued(providers=providers, until=until, rounds=rounds, retries=retries))
    if retries > desk.policy.max_retries or len(payment.attempts) >= MAX_AUTHORIZATIONS:
        desk.record(PaymentParked())


def replace_authorization(desk: Desk, capture: Attempt) -> Desk | None:
    """Charge a linked payment at a backup, since this capture would miss its authorization."""
    payment = desk.payment
    original = payment.request
    request = PaymentRequest(
        **{
            **dict(original),
            "amount": capture.amount,
            "tokens": {p: t for p, t in original.tokens.items() if p != capture.provider},
            "capture": "automatic",
            "initiator": "unscheduled",
            "save_for": None,
            "instant_goods": False,
            "network_transaction_id": _network_transaction_id(desk),
        }
    )
    excluded = exclusions(request, desk.merchant, desk.platform, desk.policy)
    if all(p in excluded or desk.is_down(p) for p in request.tokens):
        # The hold that we have is worth more than a queue at another provider that is down.
        desk.record(ReauthorizationRuledOut())
        return None
    linked_id = derive_id("pay", desk.book, f"replaces:{payment.id}")
    stop(desk, "canceled", "reauthorized", replaced_by=linked_id)
    pricing = payment.asked.pricing
    linked = open_payment(desk.decision, linked_id, request, pricing, replaces=payment.id)
    return Desk(desk.decision, linked, desk.priority)


def _network_transaction_id(desk: Desk) -> str | None:
    payment = desk.payment
    answer = desk.file.attempt(payment.approval).answer if payment.approval else None
    return payment.request.network_transaction_id or (
        answer.network_transaction_id if answer else None
    )
