"""Which provider a payment goes to: hard eligibility first, then expected value."""

from collections.abc import Mapping
from typing import Literal

from domain.core.ids import PPM, stable_random
from domain.core.money import share
from domain.core.policy import Policy, ProviderTerms
from domain.core.values import MILLISECOND, Value
from domain.merchants.merchant import MerchantProfile
from domain.payments.request import PaymentRequest
from domain.routing.platform import Platform
from domain.routing.traffic import BreakerState, Health


class Candidate(Value):
    """An eligible provider, with the figures that determined its rank."""

    provider: str
    breaker: BreakerState
    approval_ppm: int
    p95_ms: int
    fee: int
    latency_penalty: int
    expected_value: int
    moved: Literal["kept_warm", "ramping_up"] | None = None
    """Why it is ranked higher or lower than its expected value alone would put it."""


class Routing(Value):
    """The inputs and the result of one choice, kept so that it can be explained."""

    ranking: tuple[Candidate, ...]
    excluded: dict[str, str]
    passed_over: dict[str, str] | None = None
    """Ranked providers that could not take a call at that moment, each with the reason."""


def ineligibility(
    terms: ProviderTerms, request: PaymentRequest, merchant: MerchantProfile, platform: Platform
) -> str | None:
    """Why this provider can never take this payment, if it cannot."""
    brand = request.card.brand if request.card else None
    if platform.mode(terms.name) == "retired":
        return "retired"
    offered = terms.methods.get(request.method_type or "card")
    if offered is None:
        return "payment_method_not_enabled"
    if offered.max_amount is not None and request.amount > offered.max_amount:
        return "amount_too_large_for_method"
    if terms.currencies is not None and request.currency not in terms.currencies:
        return "currency_not_enabled"
    if terms.countries is not None and merchant.country not in terms.countries:
        return "merchant_country_not_enabled"
    if terms.card_brands is not None and brand is not None and brand not in terms.card_brands:
        return "card_brand_not_enabled"
    if merchant.mcc in terms.blocked_mccs:
        return "merchant_category_blocked"
    if terms.needs_merchant_account and terms.name not in merchant.provider_accounts:
        return "no_merchant_account"
    if request.multiple_captures and not terms.multiple_captures:
        return "multiple_captures_not_enabled"
    if request.only_saves_card and request.vault and not terms.saves_vault_cards:
        return "vault_card_setup_not_supported"
    # Saving a card has no amount, so only its currency is checked, with a round sum.
    return terms.cannot_carry(request.amount or 1_000, request.currency)


def exclusions(
    request: PaymentRequest, merchant: MerchantProfile, platform: Platform, policy: Policy
) -> dict[str, str]:
    """The providers that have a token for the card but cannot take it, with the reasons."""
    excluded = {}
    for provider in request.tokens:
        terms = policy.providers.get(provider)
        why = ineligibility(terms, request, merchant, platform) if terms else "not_configured"
        if why:
            excluded[provider] = why
    return excluded


def rank(
    payment_id: str, request: PaymentRequest, health: Mapping[str, Health], policy: Policy
) -> tuple[Candidate, ...]:
    """Order the eligible providers, best first."""
    ranking = [_candidate(policy.providers[name], request, health[name], policy) for name in health]
    if len(ranking) < 2:
        return tuple(ranking)
    ranking.sort(key=lambda candidate: (-candidate.expected_value, candidate.provider))

    # Send a small share to a backup. With no traffic, its approval rate would go stale and its
    # failures unnoticed.
    warm = stable_random(f"warm:{payment_id}")
    if warm < policy.warm_ppm:
        chosen = ranking.pop(1 + warm % (len(ranking) - 1))
        ranking.insert(0, chosen.model_copy(update={"moved": "kept_warm"}))

    first = ranking[0]
    if stable_random(f"ramp:{payment_id}") >= health[first.provider].share_ppm:
        ranking.append(ranking.pop(0).model_copy(update={"moved": "ramping_up"}))
    return tuple(ranking)


def _candidate(
    terms: ProviderTerms, request: PaymentRequest, health: Health, policy: Policy
) -> Candidate:
    amount = request.amount
    fee = terms.fee_for(request.method_type).fee(amount, request.currency)
    penalty = share(amount, policy.slow_penalty_ppm, PPM) if health.p95 >= policy.slow_p95 else 0
    return Candidate(
        provider=terms.name,
        breaker=health.breaker,
        approval_ppm=health.approval_ppm,
        p95_ms=health.p95 // MILLISECOND,
        fee=fee,
        latency_penalty=penalty,
        expected_value=share(amount, health.approval_ppm, PPM) - fee - penalty,
    )
