"""Payment intents by iDEAL, Bancontact and SEPA Direct Debit, and the tokens of wallets."""

from dataclasses import replace
from functools import partial

from devtools.sandbox.books import Charge, Dispute
from devtools.sandbox.cards import Card, Token
from devtools.sandbox.challenges import Challenge
from devtools.sandbox.methods import OUTSIDE_THE_EEA, RETURN_FEE, bank_account, result_of
from devtools.sandbox.money import major_units
from devtools.sandbox.stripe import objects, requests
from devtools.sandbox.stripe.account import Account, parent_labels
from devtools.sandbox.stripe.errors import invalid, no_such
from devtools.sandbox.stripe.records import Intent
from devtools.sandbox.wire import Refusal

_COUNTRIES = {"ideal": "NL", "bancontact": "BE"}
_AMOUNTS_MAX = {"ideal": 99_999_999, "bancontact": 99_999_999, "sepa_debit": 1_000_000}
_DATA = "payment_method_data"


def wallet_card(account: Account, name: str) -> Token:
    """A test token such as `tok_visa` can be used again. A wallet's cannot."""
    backend = account.backend
    if test_card := backend.tokens.get(name.replace("tok_", "pm_card_", 1)):
        return Token(account.world.new_id("pm"), test_card.card)
    if name in backend.wallets.used:
        raise invalid(f"The token {name} has been used.", code="token_already_used")
    if token := backend.wallets.redeem(name):
        return token
    raise no_such("token", name, f"{_DATA}[card][token]")


def new_method(account: Account, given: requests.Confirmation, data: requests.MethodData) -> Token:
    token_id, billing = account.world.new_id("pm"), data.billing_details
    if data.type in _COUNTRIES:
        return Token(token_id, Card(data.type, _COUNTRIES[data.type], "5264"), method=data.type)
    if data.sepa_debit is None:
        raise _missing(f"{_DATA}[sepa_debit][iban]")
    token = bank_account(token_id, data.sepa_debit.iban, data.type)
    if token is None:
        param = f"{_DATA}[sepa_debit][iban]"
        raise invalid("The IBAN is invalid.", code="invalid_bank_account_iban", param=param)
    needed = {"[name]": billing.name, "[email]": billing.email}
    if token.card.country in OUTSIDE_THE_EEA:
        address = billing.address or requests.BillingAddress()
        needed |= {"[address][line1]": address.line1, "[address][country]": address.country}
    for name in (name for name, value in needed.items() if not value):
        raise _missing(f"{_DATA}[billing_details]{name}")
    if given.mandate_data is None:
        raise _missing("mandate_data")
    acceptance = given.mandate_data.customer_acceptance
    if acceptance.type == "online" and acceptance.online is None:
        raise _missing("mandate_data[customer_acceptance][online]")
    return token


def check(given: requests.Confirmation, token: Token, amount: int, currency: str) -> None:
    method = token.method
    if method not in (given.allowed_payment_method_types or [method]):
        message = f"The payment method type {method} is not allowed for this PaymentIntent."
        raise invalid(message, param="allowed_payment_method_types")
    if method == "card":
        return
    if currency != "EUR":
        raise invalid(f"{method} supports only the currency eur.", param="currency")
    if amount > _AMOUNTS_MAX[method]:
        raise invalid(f"That is too much for {method}.", code="amount_too_large", param="amount")
    if given.capture_method == "manual":
        raise invalid(f"{method} does not support manual capture.", param="capture_method")
    if method in _COUNTRIES and not given.return_url:
        raise _missing("return_url")
    if method in _COUNTRIES and (given.off_session or given.setup_future_usage):
        raise invalid(f"The sandbox does not play a saved {method}.", param="setup_future_usage")


def _missing(param: str) -> Refusal:
    return invalid(f"Missing required param: {param}.", code="parameter_missing", param=param)


def start(account: Account, intent: Intent, token: Token, return_url: str | None) -> None:
    if code := account.backend.faults.inject_decline("generic_decline"):
        _fail(account, intent, _new_charge(account, intent, token, code))
    elif token.method == "sepa_debit":
        _submit_debit(account, intent, token)
    else:
        _redirect(account, intent, token, return_url)


def _redirect(account: Account, intent: Intent, token: Token, return_url: str | None) -> None:
    def finish(paid: bool) -> dict[str, str]:
        # An intent is paid once, and not after it is canceled. It can be paid after a failure.
        if intent.status in ("requires_action", "requires_payment_method"):
            intent.next_action = None
            charge = _new_charge(account, intent, token, None if paid else "generic_decline")
            if paid:
                account.post(account.books.capture(charge, charge.amount, charge.id))
                _succeed(account, intent, charge)
            else:
                _fail(account, intent, charge)
        return {
            "payment_intent": intent.id,
            "payment_intent_client_secret": intent.client_secret,
            "redirect_status": "succeeded" if intent.status == "succeeded" else "failed",
        }

    page = Challenge(f"{major_units(intent.amount, 2)} EUR", return_url, finish, sends_money=True)
    redirect = {"url": account.backend.challenges.open(page), "return_url": return_url}
    intent.status = "requires_action"
    intent.next_action = {"type": "redirect_to_url", "redirect_to_url": redirect}
    account.emit("payment_intent.requires_action", intent)


def _submit_debit(account: Account, intent: Intent, token: Token) -> None:
    if intent.setup_future_usage and intent.customer and not token.customer:
        token = intent.token = replace(token, customer=intent.customer)
        account.backend.tokens[token.id] = token
    charge = _new_charge(account, intent, token, None)
    account.post(account.books.submit_debit(charge))
    intent.status = "processing"
    account.emit("charge.pending", charge)
    account.emit("payment_intent.processing", intent)
    account.world.later(result_of(token).seconds, partial(_hear_from_the_bank, account, charge))


def _hear_from_the_bank(account: Account, charge: Charge) -> None:
    outcome = result_of(charge.token).outcome
    if charge.status == "pending":
        end_debit(account, charge, collected=outcome != "failed")
        if outcome == "returned":
            return_debit(account, charge)


def end_debit(account: Account, charge: Charge, *, collected: bool) -> None:
    if collected:
        account.books.collect_debit(charge)
        _succeed(account, account.intent_of(charge), charge)
    else:
        account.post(account.books.fail_debit(charge, "insufficient_funds"))
        _fail(account, account.intent_of(charge), charge)


def return_debit(account: Account, charge: Charge) -> Dispute:
    dispute = account.books.return_debit(account.world.new_id("dp"), charge, RETURN_FEE)
    account.disputes.add(dispute, *parent_labels(charge))
    account.post(dispute.movements[-1])
    for step in ("created", "funds_withdrawn", "closed"):
        account.emit(f"charge.dispute.{step}", dispute)
    return dispute


def _new_charge(account: Account, intent: Intent, token: Token, decline_code: str | None) -> Charge:
    return account.record_charge(account.world.new_id("py"), intent, token, decline_code)


def _succeed(account: Account, intent: Intent, charge: Charge) -> None:
    intent.status, intent.amount_received = "succeeded", charge.amount
    intent.token, intent.last_payment_error = charge.token, None
    account.emit("charge.succeeded", charge)
    account.emit("payment_intent.succeeded", intent)


def _fail(account: Account, intent: Intent, charge: Charge) -> None:
    intent.status, intent.token = "requires_payment_method", None
    intent.last_payment_error = {
        "type": "card_error",
        "code": "payment_intent_payment_attempt_failed",
        "decline_code": charge.decline_code,
        "message": "The payment failed.",
        "charge": charge.id,
        "payment_method": objects.payment_method(charge.token, intent.created),
    }
    account.emit("charge.failed", charge)
    account.emit("payment_intent.payment_failed", intent)
