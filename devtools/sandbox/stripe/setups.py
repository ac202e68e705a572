"""The life of a setup intent, which verifies and saves a card without a charge."""

from devtools.sandbox.cards import Token
from devtools.sandbox.challenges import Challenge
from devtools.sandbox.stripe import objects, requests
from devtools.sandbox.stripe.account import Account
from devtools.sandbox.stripe.errors import card_error, invalid, no_such
from devtools.sandbox.stripe.records import SetupIntent
from devtools.sandbox.wire import Json, Refusal, json_response

_NOT_AUTHENTICATED = {
    "type": "invalid_request_error",
    "code": "setup_intent_authentication_failure",
    "message": "The payment method failed authentication.",
}


def create(account: Account, given: requests.CreateSetup) -> SetupIntent:
    setup = create_unconfirmed(account, given)
    if not (given.confirm and setup.token):
        return setup
    card = given.payment_method_options and given.payment_method_options.card
    if setup.token.needs_challenge or (card and card.request_three_d_secure != "automatic"):
        _challenge(account, setup, setup.token, given.return_url)
    else:
        _verify(account, setup, setup.token)
    if setup.last_setup_error:
        error = setup.last_setup_error | {"setup_intent": objects.setup_intent(setup)}
        raise Refusal(json_response({"error": error}, 402))
    return setup


def create_unconfirmed(account: Account, given: requests.CreateSetup) -> SetupIntent:
    if given.return_url and not given.confirm:
        raise invalid("return_url can only be used with confirm=true.", param="return_url")
    if given.on_behalf_of and not given.on_behalf_of.startswith("acct_"):
        raise no_such("account", given.on_behalf_of, "on_behalf_of")
    token, setup_id = _find_card(account, given), account.world.new_id("seti")
    setup = SetupIntent(
        id=setup_id,
        created=account.world.now(),
        client_secret=account.world.new_id(f"{setup_id}_secret"),
        customer=given.customer,
        metadata={key: value for key, value in (given.metadata or {}).items() if value},
        on_behalf_of=given.on_behalf_of,
        usage=given.usage,
        token=token,
        status="requires_confirmation" if token else "requires_payment_method",
    )
    account.setups.add(setup, *([("customer", given.customer)] if given.customer else []))
    account.emit("setup_intent.created", setup)
    return setup


def cancel(account: Account, setup: SetupIntent, given: requests.CancelSetup) -> SetupIntent:
    if not setup.status.startswith("requires_"):
        message = f"This SetupIntent could not be canceled because it is {setup.status}."
        raise invalid(message, code="setup_intent_unexpected_state")
    setup.status, setup.next_action = "canceled", None
    setup.cancellation_reason = given.cancellation_reason
    account.emit("setup_intent.canceled", setup)
    return setup


def _find_card(account: Account, given: requests.CreateSetup) -> Token | None:
    if given.payment_method is None:
        if given.confirm:
            message = "This SetupIntent cannot be confirmed without a payment method."
            raise invalid(message, code="setup_intent_unexpected_state")
        return None
    token = account.backend.tokens.get(given.payment_method)
    if token is None:
        raise no_such("PaymentMethod", given.payment_method, "payment_method")
    if token.customer not in (None, given.customer):
        message = f"The PaymentMethod {token.id} can only be used with the Customer it belongs to."
        raise invalid(message, param="payment_method")
    if "card" not in (given.allowed_payment_method_types or ["card"]):
        raise invalid("The sandbox sets up only cards.", param="allowed_payment_method_types")
    return token


def _challenge(account: Account, setup: SetupIntent, token: Token, return_url: str | None) -> None:
    def finish(passed: bool) -> dict[str, str]:
        # It may have been canceled while the page was open.
        if setup.next_action is action:
            setup.next_action = None
            if passed:
                _verify(account, setup, token)
            else:
                _fail(account, setup, token, _NOT_AUTHENTICATED)
        return {
            "setup_intent": setup.id,
            "setup_intent_client_secret": setup.client_secret,
            "redirect_status": "succeeded" if setup.status == "succeeded" else "failed",
        }

    url = account.backend.challenges.open(Challenge("0.00, to save this card", return_url, finish))
    if return_url:
        kind, details = "redirect_to_url", {"url": url, "return_url": return_url}
    else:
        kind, details = "use_stripe_sdk", {"type": "three_d_secure_redirect", "stripe_js": url}
    action = {"type": kind, kind: details}
    setup.status, setup.next_action = "requires_action", action
    account.emit("setup_intent.requires_action", setup)


def _verify(account: Account, setup: SetupIntent, token: Token) -> None:
    decline = token.card.decline.stripe_code if token.card.decline else None
    if code := account.backend.faults.inject_decline("generic_decline") or decline:
        _fail(account, setup, token, card_error(code))
        return
    if setup.customer and not token.customer:
        saved = setup.token = Token(account.world.new_id("pm"), token.card, setup.customer)
        account.backend.tokens[saved.id] = saved
    setup.status = "succeeded"
    account.emit("setup_intent.succeeded", setup)


def _fail(account: Account, setup: SetupIntent, token: Token, error: Json) -> None:
    setup.status, setup.token = "requires_payment_method", None
    setup.last_setup_error = {name: value for name, value in error.items() if value} | {
        "payment_method": objects.payment_method(token, setup.created)
    }
    account.emit("setup_intent.setup_failed", setup)
