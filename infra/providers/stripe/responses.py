"""Translates a Stripe payment intent or refund into the outcome of an instruction."""

from typing import Literal

import orjson

from domain.core.values import SECOND
from domain.payments.methods import METHODS
from domain.payments.providers import (
    AWAITING_BANK,
    NOT_CONFIRMED,
    Instruction,
    Outcome,
    ProviderResponse,
    SetupFault,
)
from infra.providers.instructions import mismatch
from infra.providers.stripe import captures
from infra.providers.stripe.declines import KINDS, decline_kind
from infra.providers.stripe.objects import (
    UNITS,
    Card,
    Charge,
    Error,
    Failure,
    Intent,
    PaymentMethod,
    Refund,
    SetupIntent,
)
from infra.providers.wire import is_web_url, present

UNCONFIRMED = ("requires_payment_method", "requires_confirmation")
_NO_CARD = Card()
_ACCOUNT_ERRORS = ("account_invalid", "payment_method_unactivated", "testmode_charges_only")
# Stripe gives this refusal no code.
_RAW_CARD_DATA = "card numbers directly"


def of_intent(instruction: Instruction, intent: Intent) -> ProviderResponse:
    if instruction.action == "void":
        return _void(intent, of_remainder=bool(instruction.remainder))
    if intent.currency != instruction.currency:
        return mismatch(intent.id)
    amount = UNITS.to_wire(instruction.amount, instruction.currency)
    if instruction.action == "capture" and instruction.multiple_captures:
        if known := captures.outcome(instruction, intent):
            return _state("approved" if known[0] else "declined", intent, known[1])
        if intent.status == "requires_capture":
            return ProviderResponse(outcome="absent")
    if instruction.action == "capture":
        return _capture(intent, amount, instruction.reference)
    return authorization(intent) if intent.amount == amount else mismatch(intent.id)


def of_refund(instruction: Instruction, found: Refund) -> ProviderResponse:
    asked = UNITS.to_wire(instruction.amount, instruction.currency), instruction.currency
    return refund(found) if (found.amount, found.currency) == asked else mismatch(found.id)


def authorization(intent: Intent) -> ProviderResponse:
    response = _authorization(intent)
    given = intent.metadata.method if intent.metadata else None
    named = next((each for each in METHODS if each == given), None) if given else None
    if named is None:
        return response
    charge = _charge(intent)
    debit = charge and charge.payment_method_details and charge.payment_method_details.sepa_debit
    facts: dict[str, object] = {"method": named, "mandate": debit and debit.mandate}
    if METHODS[named].flow != "card" and response.outcome == "pending":
        facts["code"] = AWAITING_BANK
    elif METHODS[named].flow == "debit" and response.outcome == "declined":
        facts["aliases"] = _aliases(intent)
    return response.model_copy(update=facts)


def _authorization(intent: Intent) -> ProviderResponse:
    match intent.status:
        case "requires_capture" if (
            intent.amount_capturable + intent.amount_received != intent.amount
        ):
            return mismatch(intent.id)
        case "requires_capture" | "succeeded":
            return _approval(intent)
        case "requires_action":
            return ProviderResponse(
                outcome="requires_action", provider_ref=intent.id, next_action=next_action(intent)
            )
        case "processing":
            return _state("pending", intent)
        case "canceled":
            return _state("voided", intent, intent.cancellation_reason)
        case "requires_payment_method" if intent.last_payment_error:
            return decline(intent.last_payment_error, intent)
        case status if status in UNCONFIRMED:
            # The request that made it may still be running.
            return _state("unknown", intent, NOT_CONFIRMED)
        case _:
            return _state("unknown", intent, "unknown_status")


def failed_authorization(instruction: Instruction, error: Error, status: int) -> ProviderResponse:
    intent = error.payment_intent
    if intent and intent.status not in (*UNCONFIRMED, "canceled"):
        return of_intent(instruction, intent)
    # A 402 of another type is about the card too if it has a card's code, or an issuer was asked.
    is_card_failure = error.decline_code or error.code in KINDS or (intent and intent.latest_charge)
    if error.type == "card_error" or (status == 402 and is_card_failure):
        return decline(error, intent)
    fault: SetupFault | None = None
    if status == 402 or error.code in _ACCOUNT_ERRORS:
        is_raw = instruction.vaulted or _RAW_CARD_DATA in (error.message or "")
        fault = "raw_card_data" if is_raw and not error.code else "account"
    return ProviderResponse(
        outcome="rejected", code=error.code or f"http_{status}", setup_fault=fault
    )


def decline(failure: Failure, intent: Intent | None) -> ProviderResponse:
    charge = _charge(intent) if intent else None
    method = failure.payment_method
    card = (method.card if isinstance(method, PaymentMethod) else None) or _card(charge)
    kind = decline_kind(failure)
    # A Radar block can look like a generic decline. Retrying elsewhere would bypass the block.
    if kind == "soft" and charge and charge.outcome and charge.outcome.type == "blocked":
        kind = "hard"
    return ProviderResponse(
        outcome="declined",
        code=failure.decline_code or failure.code or "card_declined",
        decline=kind,
        network_code=failure.network_decline_code,
        advice_code=failure.network_advice_code,
        provider_ref=intent.id if intent else None,
        card_brand=card.brand,
        card_country=card.country,
    )


def refund(found: Refund) -> ProviderResponse:
    aliases = present(found.balance_transaction, found.failure_balance_transaction)
    outcome: Outcome
    match found.status:
        case "succeeded":
            outcome, code = "approved", None
        case "pending" | "requires_action":
            outcome, code = "pending", found.pending_reason
        case "failed" | "canceled":
            outcome = "reversed" if aliases else "declined"
            code = found.failure_reason or found.status
        case _:
            outcome, code = "unknown", "unknown_status"
    return ProviderResponse(outcome=outcome, code=code, provider_ref=found.id, aliases=aliases)


def _capture(intent: Intent, amount: int, reference: str) -> ProviderResponse:
    made_by = intent.metadata.capture_reference if intent.metadata else None
    match intent.status:
        case "succeeded" if intent.amount_received == amount and made_by in (None, reference):
            return _state("approved", intent)
        case "succeeded":
            return _state("declined", intent, "already_captured")
        case "requires_capture" if intent.amount_received == 0:
            # An intent that takes a single capture refuses a second, under whatever key.
            multicapture = _card(_charge(intent)).multicapture
            is_single = multicapture is None or multicapture.status == "unavailable"
            return ProviderResponse(outcome="absent", new_key_is_safe=is_single or None)
        case "processing":
            return _state("pending", intent)
        case "canceled":
            expired = intent.cancellation_reason in ("expired", "automatic")
            code = "authorization_expired" if expired else "authorization_canceled"
            return _state("declined", intent, code)
        case status if status in UNCONFIRMED or status == "requires_action":
            return _state("declined", intent, "not_authorized")
        case _:
            return _state("unknown", intent, "unknown_status")


def _void(intent: Intent, *, of_remainder: bool) -> ProviderResponse:
    match intent.status:
        case "succeeded" if of_remainder:
            return _state("approved", intent)
        case "requires_capture" if intent.amount_received and not of_remainder:
            return _state("declined", intent, "already_captured")
        case "canceled":
            return _state("approved", intent)
        case "succeeded":
            return _state("declined", intent, "already_captured")
        case _:
            return ProviderResponse(outcome="absent", new_key_is_safe=True)


def _approval(intent: Intent) -> ProviderResponse:
    card = _card(_charge(intent))
    held_until = card.capture_before if intent.status == "requires_capture" else None
    is_saved = intent.setup_future_usage and intent.customer
    is_several = intent.metadata and intent.metadata.multiple_captures
    is_single = is_several and card.multicapture and card.multicapture.status == "unavailable"
    approval = ProviderResponse(
        outcome="approved",
        provider_ref=intent.id,
        aliases=_aliases(intent),
        captured=UNITS.from_wire(intent.amount_received, intent.currency),
        expires_at=held_until * SECOND if held_until else None,
        card_brand=card.brand,
        card_country=card.country,
        network_transaction_id=card.network_transaction_id,
        saved_token=intent.payment_method if is_saved else None,
        authentication=_authentication(card),
        single_capture=bool(is_single) or None,
    )
    return captures.with_totals(approval, intent)


def _authentication(card: Card) -> Literal["passed", "not_passed"] | None:
    """The 3-D Secure result, or None if the object omits it, as those in webhooks do.

    Stripe authorizes without 3-D Secure if the card does not support it.
    """
    if "three_d_secure" not in card.model_fields_set:
        return None
    passed = card.three_d_secure is not None and card.three_d_secure.result == "authenticated"
    return "passed" if passed else "not_passed"


def _state(outcome: Outcome, intent: Intent, code: str | None = None) -> ProviderResponse:
    state = ProviderResponse(
        outcome=outcome,
        code=code,
        provider_ref=intent.id,
        aliases=_aliases(intent),
        captured=UNITS.from_wire(intent.amount_received, intent.currency),
    )
    return captures.with_totals(state, intent)


def next_action(intent: Intent | SetupIntent) -> str:
    redirect = intent.next_action.redirect_to_url if intent.next_action else None
    if redirect and is_web_url(redirect.url):
        action = {"type": "redirect", "url": redirect.url, "method": "GET"}
    else:
        action = {"type": "stripe_sdk", "client_secret": intent.client_secret}
    return orjson.dumps(action).decode()


def _charge(intent: Intent) -> Charge | None:
    charge = intent.latest_charge
    return Charge(id=charge) if isinstance(charge, str) else charge


def _aliases(intent: Intent) -> tuple[str, ...]:
    charge = _charge(intent)
    if charge is None:
        return ()
    return present(charge.id, charge.balance_transaction, charge.failure_balance_transaction)


def _card(charge: Charge | None) -> Card:
    details = charge.payment_method_details if charge else None
    return (details.card if details else None) or _NO_CARD
