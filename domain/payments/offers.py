"""Which payments a method allows, and so which methods a shopper can be offered."""

from collections.abc import Collection

from domain.core.policy import Policy
from domain.core.refusals import RefusalError, conflict, invalid
from domain.core.values import DAY
from domain.merchants.merchant import MerchantProfile
from domain.payments.context import PaymentContext
from domain.payments.methods import METHODS, MethodType
from domain.payments.request import MethodChoice, PaymentRequest
from domain.routing.platform import Platform
from domain.routing.ranking import exclusions

_MOST_LISTED = 5


def method_refusal(request: PaymentRequest) -> RefusalError | None:
    """Why the method does not allow this payment, at whichever provider."""
    rules, country = request.rules, request.method.country if request.method else None
    name = rules.name
    if rules.currencies is not None and request.currency not in rules.currencies:
        detail = f"{name} does not take the currency {request.currency}{_only(rules.currencies)}."
        return invalid("currency_not_allowed", detail, "currency")
    if rules.countries is not None and country not in (None, *rules.countries):
        detail = f"{name} is not offered in the country {country}{_only(rules.countries)}."
        return invalid("country_not_allowed", detail, "payment_method.country")
    if request.only_saves_card and not rules.can_hold:
        return invalid("amount_required", f"{name} needs an amount to take.", "amount")
    if request.capture == "manual" and not rules.can_hold:
        detail = f"{name} cannot hold an amount, so its capture must be automatic."
        return invalid("manual_capture_not_allowed", detail, "capture")
    if not rules.can_save and (request.save_for or not request.shopper_present):
        detail = f"{name} needs the shopper for every payment, and cannot be saved."
        return invalid("shopper_required", detail, "save_for" if request.save_for else "initiator")
    return None


def _only(allowed: Collection[str]) -> str:
    return f", only {', '.join(sorted(allowed))}" if len(allowed) <= _MOST_LISTED else ""


def on_offer(
    amount: int,
    currency: str,
    country: str | None,
    merchant: MerchantProfile,
    platform: Platform,
    policy: Policy,
) -> dict[MethodType, list[str]]:
    """Each method that would be accepted, with its providers, by the rules that take a payment."""
    switched_on = [name for name in policy.providers if platform.mode(name) != "off"]
    offers = {}
    for kind in METHODS:
        request = PaymentRequest(
            amount=amount,
            currency=currency,
            tokens=dict.fromkeys(switched_on, kind),
            method=MethodChoice(type=kind, country=country),
        )
        excluded = exclusions(request, merchant, platform, policy)
        providers = [name for name in switched_on if name not in excluded]
        if providers and method_refusal(request) is None:
            offers[kind] = providers
    return offers


def require_refundable_method(context: PaymentContext) -> None:
    request, approval = (
        context.payment.request,
        context.state.attempt(context.payment.approval or ""),
    )
    rules, terms = request.rules, context.policy.providers.get(approval.provider)
    if not rules.can_refund:
        raise conflict("payment_not_refundable", f"A payment by {rules.name} cannot be refunded.")
    offered = terms.methods.get(request.method_type or "card") if terms else None
    period = offered.refund_period if offered else None
    if period and context.now > approval.created_at + period:
        detail = f"{approval.provider} refunds {rules.name} for only {period // DAY} days."
        raise conflict("refund_period_ended", detail)
