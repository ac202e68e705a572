"""Authorisation: /payments, the 3-D Secure redirect, and /payments/details."""

import re
from dataclasses import dataclass
from functools import partial

from devtools.sandbox.adyen import errors, modifications, requests
from devtools.sandbox.adyen.account import EXPONENTS, Account, brand
from devtools.sandbox.adyen.encrypted import new_card, with_security_code
from devtools.sandbox.adyen.errors import invalid
from devtools.sandbox.books import Charge
from devtools.sandbox.cards import Token, new_network_transaction_id
from devtools.sandbox.challenges import Challenge
from devtools.sandbox.money import major_units
from devtools.sandbox.wire import Json
from devtools.sandbox.world import DAY_SECONDS

_HOLD_SECONDS = 28 * DAY_SECONDS
_STATEMENT = re.compile(r"[A-Za-z0-9 .,'_?+*/-]*")
_NETWORK_REFERENCE = re.compile(r"[A-Za-z0-9]{9,22}")


@dataclass(slots=True)
class _ChallengeResult:
    """A completed challenge. The payment is not authorised until /payments/details is called."""

    payment: requests.Payment
    token: Token
    passed: bool
    result: Json | None = None


class Payments:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._challenge_results: dict[str, _ChallengeResult] = {}

    def start(self, payment: requests.Payment, from_wallet: Token | None = None) -> Json:
        if payment.amount.currency not in EXPONENTS:
            raise invalid("138", "Unsupported currency specified")
        if not _STATEMENT.fullmatch(payment.shopper_statement or ""):
            raise invalid("702", "Field 'shopperStatement' has a character that is not allowed")
        token = from_wallet or self._find_token(payment)
        _check_stored_credential(payment, token)
        preference = (
            payment.authentication_data and payment.authentication_data.attempt_authentication
        )
        # When Adyen cannot authenticate, it authorises without 3-D Secure, whatever was requested.
        can = payment.can_authenticate and self._account.settings.three_d_secure
        can = can and token.wallet != "apple_pay"
        may_challenge = can and preference != "never" and not payment.merchant_initiated
        if may_challenge and (token.needs_challenge or preference == "always"):
            return self._challenge(payment, token)
        refusal = errors.AUTHENTICATION_REQUIRED if token.needs_challenge else None
        return self._authorise(payment, token, authenticated=False, refusal=refusal)

    def complete(self, given: requests.PaymentDetails) -> Json:
        back = self._challenge_results.get(given.details.redirect_result)
        if back is None:
            raise invalid("14_018", "Invalid redirectResult provided")
        if back.result is None:
            refusal = None if back.passed else errors.NOT_AUTHENTICATED
            back.result = self._authorise(
                back.payment, back.token, authenticated=back.passed, refusal=refusal
            )
        return back.result

    def _find_token(self, payment: requests.Payment) -> Token:
        method = payment.payment_method
        if method.stored_payment_method_id is None:
            return Token(self._account.new_psp_reference(), new_card(method))
        token = self._account.backend.tokens.get(method.stored_payment_method_id)
        if token is None or token.customer not in (None, payment.shopper_reference):
            raise invalid("800", "Contract not found")
        return with_security_code(token, method)

    def _challenge(self, payment: requests.Payment, token: Token) -> Json:
        def finish(passed: bool) -> dict[str, str]:
            redirect_result = self._account.world.new_id("redirect")
            self._challenge_results[redirect_result] = _ChallengeResult(payment, token, passed)
            return {"redirectResult": redirect_result}

        currency = payment.amount.currency
        amount = f"{major_units(payment.amount.value, EXPONENTS[currency])} {currency}"
        url = self._account.backend.challenges.open(Challenge(amount, payment.return_url, finish))
        action = {"type": "redirect", "paymentMethodType": "scheme", "method": "GET", "url": url}
        return {"resultCode": "RedirectShopper", "action": action}

    def _authorise(
        self, payment: requests.Payment, token: Token, *, authenticated: bool, refusal: str | None
    ) -> Json:
        account, card = self._account, token.card
        refusal = (
            refusal
            or account.backend.faults.inject_decline(errors.REFUSED)
            or (card.decline.adyen_code if card.decline else None)
        )
        network_id = None if refusal else new_network_transaction_id(account.world, card)
        charge = Charge(
            id=account.new_psp_reference(),
            created=account.world.now(),
            currency=payment.amount.currency,
            amount=payment.amount.value,
            token=token,
            customer=payment.shopper_reference,
            reference=payment.reference,
            metadata=payment.metadata,
            authenticated=authenticated,
            decline_code=refusal,
            network_transaction_id=network_id,
            merchant_account=payment.merchant_account,
            keeps_remainder=account.settings.multiple_partial_captures,
        )
        # A zero-value authorisation holds nothing, so it can be neither captured nor cancelled.
        if charge.amount:
            account.books.record(charge)
            key = (payment.merchant_account, payment.reference)
            account.charges_by_reference.setdefault(key, []).append(charge)
        data = _additional_data(charge)
        if not refusal:
            data |= self._store_card(payment, token)
        if charge.amount and not refusal:
            self._capture_or_hold(payment, charge)
        return self._notify_and_respond(charge, data)

    def _store_card(self, payment: requests.Payment, token: Token) -> dict[str, str]:
        if not (payment.store_payment_method and payment.shopper_reference):
            return {}
        operation = "alreadyExisting" if token.customer else "created"
        if not token.customer:
            token = Token(self._account.new_psp_reference(), token.card, payment.shopper_reference)
            self._account.backend.tokens[token.id] = token
        return {
            "tokenization.shopperReference": payment.shopper_reference,
            "tokenization.store.operationType": operation,
            "tokenization.storedPaymentMethodId": token.id,
        }

    def _capture_or_hold(self, payment: requests.Payment, charge: Charge) -> None:
        account = self._account
        if payment.additional_data.get("manualCapture") == "true":
            account.world.later(_HOLD_SECONDS, partial(self._expire_if_held, charge))
        elif hours := payment.capture_delay_hours:
            account.world.later(hours * 3600, partial(self._capture_if_held, charge))
        else:
            self._capture_if_held(charge)

    def _capture_if_held(self, charge: Charge) -> None:
        """An automatic capture sends no webhook."""
        if charge.status == "authorized":
            self._account.books.capture(charge, charge.amount, self._account.new_psp_reference())

    def _expire_if_held(self, charge: Charge) -> None:
        if charge.is_held:
            modifications.expire(self._account, charge)

    def _notify_and_respond(self, charge: Charge, data: dict[str, str]) -> Json:
        shown = self._account.settings.shown(data)
        answer: Json = {
            "additionalData": shown,
            "merchantReference": charge.reference,
            "paymentMethod": {"brand": brand(charge), "type": "scheme"},
            "pspReference": charge.id,
        }
        if charge.decline_code:
            reason = errors.refusal_reasons(charge.decline_code)[0]
            answer |= {
                "resultCode": "Refused",
                "refusalReason": reason,
                "refusalReasonCode": charge.decline_code,
            }
        else:
            reason = f"{data['authCode']}:{data['cardSummary']}:{data['expiryDate']}"
            amount = {"currency": charge.currency, "value": charge.amount}
            answer |= {"resultCode": "Authorised", "amount": amount}
        self._account.notify(
            "AUTHORISATION",
            charge,
            charge.id,
            charge.amount,
            success=not charge.decline_code,
            reason=reason,
            additional_data=shown | {f"metadata.{k}": v for k, v in charge.metadata.items()},
        )
        return answer


def _check_stored_credential(payment: requests.Payment, token: Token) -> None:
    shopper = payment.shopper_reference
    storing = payment.store_payment_method and shopper
    if (storing or token.customer) and not payment.recurring_processing_model:
        raise invalid("217", "Required field 'recurringProcessingModel' is not provided")
    method = payment.payment_method
    has_code = method.cvc or method.encrypted_security_code
    if token.customer and payment.shopper_interaction != "ContAuth" and not has_code:
        raise invalid("217", "A stored card without its security code needs 'ContAuth'")
    network_reference = payment.payment_method.network_payment_reference or (
        payment.additional_data.get("networkTxReference")
    )
    if network_reference and not _NETWORK_REFERENCE.fullmatch(network_reference):
        raise invalid("217", "Field 'networkPaymentReference' is no scheme's transaction id")
    if not payment.merchant_initiated:
        return
    if not shopper:
        raise invalid("217", "Required field 'shopperReference' is not provided")
    if not (token.customer or network_reference):
        raise invalid("217", "Required field 'networkPaymentReference' is not provided")


def _additional_data(charge: Charge) -> dict[str, str]:
    data = {
        "cardSummary": charge.token.card.last4,
        "expiryDate": "12/2040",
        "issuerCountry": charge.token.card.country,
        "paymentMethod": brand(charge),
        "threeDAuthenticated": "true" if charge.authenticated else "false",
    }
    if network_id := charge.network_transaction_id:
        data |= {"authCode": network_id[-6:], "networkTxReference": network_id}
    if charge.decline_code:
        decline = charge.token.card.decline
        chosen = decline.network_response if decline else None
        if raw := chosen or errors.refusal_reasons(charge.decline_code)[1]:
            data["refusalReasonRaw"] = raw
    return data
