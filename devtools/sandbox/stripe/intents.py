"""The life of a payment intent: create, confirm, authenticate, capture, cancel, expire."""

from functools import partial

from devtools.sandbox.books import Charge
from devtools.sandbox.cards import Token, card_for_number, new_network_transaction_id
from devtools.sandbox.challenges import Challenge
from devtools.sandbox.money import major_units
from devtools.sandbox.stripe import methods, objects, requests
from devtools.sandbox.stripe.account import Account, metadata_label
from devtools.sandbox.stripe.errors import card_error, invalid, no_such
from devtools.sandbox.stripe.records import EXPONENTS, HOLD_SECONDS, Intent
from devtools.sandbox.wire import Refusal, json_response

_AMOUNT_MAX = 999_999_999_999
_CAPTURES_MAX = _METADATA_KEYS_MAX = 50
_MULTICAPTURE_BRANDS = ("amex", "discover", "mastercard", "visa")
_UNCONFIRMED = ("requires_payment_method", "requires_confirmation", "requires_action")


def check_amount(amount: int, currency: str, param: str) -> None:
    step = 100 if currency in ("ISK", "UGX") else 10 if EXPONENTS[currency] == 3 else 1
    if amount < 1:
        raise invalid(f"{param} must be at least 1.", code="parameter_invalid_integer", param=param)
    if amount > _AMOUNT_MAX:
        raise invalid(f"{param} has more than 12 digits.", code="amount_too_large", param=param)
    if amount % step:
        raise invalid(f"{param} must be a multiple of {step} in {currency.lower()}.", param=param)


def create(account: Account, given: requests.CreateIntent) -> Intent:
    intent = create_unconfirmed(account, given)
    if given.confirm and intent.token is not None:
        _attempt(account, intent, intent.token, given)
    return intent


def create_unconfirmed(account: Account, given: requests.CreateIntent) -> Intent:
    currency = given.currency.upper()
    _check_creation(given, currency)
    token = _find_token(account, given, given.customer, None)
    if given.confirm and token is None:
        raise _no_payment_method()
    if token is not None:
        methods.check(given, token, given.amount, currency)
    intent_id = account.world.new_id("pi")
    automatic = given.automatic_payment_methods
    intent = Intent(
        id=intent_id,
        created=account.world.now(),
        amount=given.amount,
        currency=currency,
        client_secret=account.world.new_id(f"{intent_id}_secret"),
        customer=given.customer,
        description=given.description or None,
        metadata={key: value for key, value in (given.metadata or {}).items() if value},
        on_behalf_of=given.on_behalf_of,
        statement_descriptor_suffix=given.statement_descriptor_suffix,
        automatic_payment_methods=automatic.model_dump() if automatic else None,
    )
    _apply_parameters(intent, given, token)
    labels = [metadata_label(*pair) for pair in intent.metadata.items()]
    if intent.customer:
        labels.append(("customer", intent.customer))
    account.intents.add(intent, *labels)
    account.emit("payment_intent.created", intent)
    return intent


def confirm(account: Account, intent: Intent, given: requests.ConfirmIntent) -> Intent:
    _expect(intent, "confirmed", *_UNCONFIRMED)
    token = _find_token(account, given, intent.customer, intent.token)
    if token is None:
        raise _no_payment_method()
    methods.check(given, token, intent.amount, intent.currency)
    _apply_parameters(intent, given, token)
    _attempt(account, intent, token, given)
    return intent


def capture(account: Account, intent: Intent, given: requests.CaptureIntent) -> Intent:
    _expect(intent, "captured", "requires_capture")
    charge = account.charges[intent.charge_id or ""]
    amount = charge.held if given.amount_to_capture is None else given.amount_to_capture
    if charge.captured and given.final_capture and not amount:
        _release_remainder(account, intent, charge)
        return intent
    check_amount(amount, intent.currency, "amount_to_capture")
    if amount > charge.held:
        message = f"amount_to_capture is more than the {charge.held} that can be captured."
        raise invalid(message, code="amount_too_large", param="amount_to_capture")
    if not (given.final_capture or charge.keeps_remainder):
        raise invalid("Multicapture is not available for this payment.", param="final_capture")
    if len(charge.captures) >= _CAPTURES_MAX:
        raise invalid(f"A PaymentIntent can be captured at most {_CAPTURES_MAX} times.")
    if len({*intent.metadata, *(given.metadata or ())}) > _METADATA_KEYS_MAX:
        raise invalid(f"Metadata can have up to {_METADATA_KEYS_MAX} keys.", param="metadata")
    if given.metadata:
        _update_metadata(account, intent, given.metadata)
        charge.metadata = intent.metadata
    if given.statement_descriptor_suffix:
        intent.statement_descriptor_suffix = given.statement_descriptor_suffix
    if not charge.keeps_remainder:
        _capture_charge(account, intent, charge, amount, "charge.captured")
        return intent
    account.post(account.books.capture(charge, amount, charge.id))
    intent.amount_received = charge.captured
    account.emit("charge.updated", charge)
    if given.final_capture:
        _release_remainder(account, intent, charge)
    else:
        account.emit("payment_intent.amount_capturable_updated", intent)
    return intent


def _release_remainder(account: Account, intent: Intent, charge: Charge) -> None:
    if charge.is_held:
        account.books.void(charge)
    intent.status = "succeeded"
    account.emit("payment_intent.amount_capturable_updated", intent)
    account.emit("charge.captured", charge)
    account.emit("payment_intent.succeeded", intent)


def cancel(account: Account, intent: Intent, given: requests.CancelIntent) -> Intent:
    _expect(intent, "canceled", "requires_capture", *_UNCONFIRMED)
    if intent.amount_received:
        message = "This PaymentIntent is partly captured. Release the rest with a final capture."
        raise invalid(message, code="payment_intent_unexpected_state")
    if intent.status == "requires_capture":
        account.books.void(account.charges[intent.charge_id or ""])
    _close(account, intent, given.cancellation_reason)
    return intent


def expire(account: Account, charge: Charge) -> None:
    if charge.captured and account.intent_of(charge).status == "requires_capture":
        _release_remainder(account, account.intent_of(charge), charge)
        return
    account.books.void(charge)
    account.emit("charge.expired", charge)
    _close(account, account.intent_of(charge), "expired")


def _check_creation(given: requests.CreateIntent, currency: str) -> None:
    if currency not in EXPONENTS:
        raise invalid(f"Invalid currency: {given.currency}.", param="currency")
    check_amount(given.amount, currency, "amount")
    for param in ("off_session", "return_url", "error_on_requires_action"):
        if not given.confirm and getattr(given, param) is not None:
            raise invalid(f"{param} can only be used with confirm=true.", param=param)
    if given.automatic_payment_methods and given.allowed_payment_method_types:
        message = "Give only one of automatic_payment_methods and allowed_payment_method_types."
        raise invalid(message, param="automatic_payment_methods")
    if given.statement_descriptor and "card" in (given.allowed_payment_method_types or ["card"]):
        message = "A card payment takes statement_descriptor_suffix, not statement_descriptor."
        raise invalid(message, param="statement_descriptor")
    if given.on_behalf_of and not given.on_behalf_of.startswith("acct_"):
        raise no_such("account", given.on_behalf_of, "on_behalf_of")


def _find_token(
    account: Account, given: requests.Confirmation, customer: str | None, attached: Token | None
) -> Token | None:
    if given.off_session and customer is None and given.payment_method_data is None:
        message = "An off-session payment must name the customer who saved the card."
        raise invalid(message, code="parameter_missing", param="customer")
    if given.off_session and given.setup_future_usage:
        message = "A card cannot be set up for future use while the customer is off session."
        raise invalid(message, param="setup_future_usage")
    if given.payment_method_data:
        if given.payment_method:
            message = "Give only one of payment_method and payment_method_data."
            raise invalid(message, param="payment_method_data")
        data = given.payment_method_data
        if data.type != "card":
            return methods.new_method(account, given, data)
        if data.card_token:
            return methods.wallet_card(account, data.card_token)
        return _raw_card(account, data.card)
    if given.payment_method is None:
        return attached
    token = account.backend.tokens.get(given.payment_method)
    if token is None:
        raise no_such("PaymentMethod", given.payment_method, "payment_method")
    if token.customer not in (None, customer):
        message = f"The PaymentMethod {token.id} can only be used with the Customer it belongs to."
        raise invalid(message, param="payment_method")
    return token


def _raw_card(account: Account, given: requests.RawCard | None) -> Token:
    number = (given.network_token or given).number if given else None
    if given is None or number is None:
        param = "payment_method_data[card][number]"
        raise invalid(f"Missing required param: {param}.", code="parameter_missing", param=param)
    card = card_for_number(number, given.cvc)
    if card is None:
        error = {"type": "card_error", "code": "incorrect_number", "param": "number"}
        raise Refusal(json_response({"error": error | {"message": "Wrong card number."}}, 402))
    return Token(account.world.new_id("pm"), card)


def _apply_parameters(intent: Intent, given: requests.Confirmation, token: Token | None) -> None:
    if token is not None:
        intent.token, intent.status = token, "requires_confirmation"
    intent.allowed_payment_method_types = (
        given.allowed_payment_method_types or intent.allowed_payment_method_types
    )
    intent.capture_method = given.capture_method or intent.capture_method
    intent.setup_future_usage = given.setup_future_usage or intent.setup_future_usage
    if card := given.payment_method_options and given.payment_method_options.card:
        intent.request_three_d_secure = card.request_three_d_secure
        intent.request_multicapture = card.request_multicapture
        intent.capture_method = card.capture_method or intent.capture_method
        if usage := card.setup_future_usage:
            intent.setup_future_usage = None if usage == "none" else usage


def _attempt(account: Account, intent: Intent, token: Token, given: requests.Confirmation) -> None:
    intent.last_payment_error = intent.next_action = None
    asked = intent.request_three_d_secure != "automatic" and not given.off_session
    asked = asked and token.wallet != "apple_pay"
    if token.method != "card":
        methods.start(account, intent, token, given.return_url)
    elif not (asked or token.needs_challenge):
        _authorize(account, intent, token)
    elif given.off_session or given.error_on_requires_action:
        _authorize(account, intent, token, decline_code="authentication_required")
    else:
        _challenge(account, intent, token, given.return_url)
    if intent.last_payment_error:
        error = intent.last_payment_error | {
            "payment_intent": account.render(intent, given.expand or ())
        }
        raise Refusal(json_response({"error": error}, 402))


def _challenge(account: Account, intent: Intent, token: Token, return_url: str | None) -> None:
    def finish(passed: bool) -> dict[str, str]:
        # The intent may have been canceled, or confirmed anew, while the page was open.
        if intent.next_action is action:
            intent.next_action = None
            if passed:
                _authorize(account, intent, token, authenticated=True)
            else:
                error = {
                    "type": "invalid_request_error",
                    "code": "payment_intent_authentication_failure",
                    "message": "The payment method failed authentication.",
                }
                _fail(account, intent, token, error)
        approved = intent.status in ("requires_capture", "succeeded")
        return {
            "payment_intent": intent.id,
            "payment_intent_client_secret": intent.client_secret,
            "redirect_status": "succeeded" if approved else "failed",
        }

    amount = f"{major_units(intent.amount, EXPONENTS[intent.currency])} {intent.currency}"
    url = account.backend.challenges.open(Challenge(amount, return_url, finish))
    if return_url:
        kind, details = "redirect_to_url", {"url": url, "return_url": return_url}
    else:
        kind, details = "use_stripe_sdk", {"type": "three_d_secure_redirect", "stripe_js": url}
    action = {"type": kind, kind: details}
    intent.status, intent.next_action = "requires_action", action
    account.emit("payment_intent.requires_action", intent)


def _authorize(
    account: Account,
    intent: Intent,
    token: Token,
    *,
    authenticated: bool = False,
    decline_code: str | None = None,
) -> None:
    world, card = account.world, token.card
    decline_code = (
        decline_code
        or account.backend.faults.inject_decline("generic_decline")
        or (card.decline.stripe_code if card.decline else None)
    )
    if not decline_code and intent.setup_future_usage and intent.customer and not token.customer:
        token = intent.token = Token(world.new_id("pm"), card, intent.customer)
        account.backend.tokens[token.id] = token
    charge = account.record_charge(
        world.new_id("ch"),
        intent,
        token,
        decline_code,
        authenticated=authenticated,
        network_transaction_id=None if decline_code else new_network_transaction_id(world, card),
        keeps_remainder=intent.request_multicapture == "if_available"
        and intent.capture_method == "manual"
        and card.brand in _MULTICAPTURE_BRANDS,
    )
    if decline_code:
        account.emit("charge.failed", charge)
        _fail(account, intent, token, card_error(decline_code) | {"charge": charge.id})
    elif intent.capture_method == "manual":
        intent.status = "requires_capture"
        account.emit("charge.succeeded", charge)
        account.emit("payment_intent.amount_capturable_updated", intent)
        world.later(HOLD_SECONDS, partial(_expire_if_held, account, charge))
    else:
        _capture_charge(account, intent, charge, intent.amount, "charge.succeeded")


def _fail(account: Account, intent: Intent, token: Token, error: dict[str, str]) -> None:
    intent.status, intent.token = "requires_payment_method", None
    intent.last_payment_error = {name: value for name, value in error.items() if value} | {
        "payment_method": objects.payment_method(token, intent.created)
    }
    account.emit("payment_intent.payment_failed", intent)


def _capture_charge(
    account: Account, intent: Intent, charge: Charge, amount: int, event: str
) -> None:
    account.post(account.books.capture(charge, amount, charge.id))
    intent.status, intent.amount_received = "succeeded", amount
    account.emit(event, charge)
    account.emit("payment_intent.succeeded", intent)


def _close(account: Account, intent: Intent, reason: str | None) -> None:
    intent.status, intent.next_action = "canceled", None
    intent.canceled_at, intent.cancellation_reason = int(account.world.now()), reason
    account.emit("payment_intent.canceled", intent)


def _expire_if_held(account: Account, charge: Charge) -> None:
    if charge.status == "authorized" or account.intent_of(charge).status == "requires_capture":
        expire(account, charge)


def _update_metadata(account: Account, intent: Intent, changes: dict[str, str]) -> None:
    for pair in intent.metadata.items():
        account.intents.unlabel(intent.id, metadata_label(*pair))
    intent.metadata = {key: value for key, value in {**intent.metadata, **changes}.items() if value}
    for pair in intent.metadata.items():
        account.intents.label(intent.id, metadata_label(*pair))


def _expect(intent: Intent, done: str, *statuses: str) -> None:
    if intent.status not in statuses:
        raise invalid(
            f"This PaymentIntent could not be {done} because it has a status of {intent.status}.",
            code="payment_intent_unexpected_state",
            payment_intent=objects.payment_intent(intent),
        )


def _no_payment_method() -> Refusal:
    message = "This PaymentIntent cannot be confirmed without a payment method."
    return invalid(message, code="payment_intent_unexpected_state")
