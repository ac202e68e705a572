"""Payments by iDEAL, Bancontact, SEPA Direct Debit and wallets."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from pydantic import Field

from devtools.sandbox.adyen import errors, requests
from devtools.sandbox.adyen.account import Account
from devtools.sandbox.adyen.errors import invalid
from devtools.sandbox.adyen.payments import Payments
from devtools.sandbox.books import Charge, Dispute
from devtools.sandbox.cards import Card, Token
from devtools.sandbox.challenges import Challenge
from devtools.sandbox.methods import RETURN_FEE, bank_account, result_of
from devtools.sandbox.money import major_units
from devtools.sandbox.parameters import names
from devtools.sandbox.wire import Json

NAMES = {
    "ideal": "iDEAL",
    "bcmc_mobile": "Bancontact app",
    "sepadirectdebit": "SEPA Direct Debit",
    "applepay": "Apple Pay",
    "googlepay": "Google Pay",
}
names_a_method = re.compile(rb'"type"\s*:\s*"(%b)"' % "|".join(NAMES).encode()).search

_REDIRECTS = {"ideal": ("ideal", "NL"), "bcmc_mobile": ("bancontact", "BE")}
_OFFER_SECONDS = 3600
_SHOPPER_CANCELLED = "16"


class MethodDetails(requests.Body):
    ignored = names("checkoutAttemptId fundingSource googlePayCardNetwork issuer sdkData")

    type: Literal["ideal", "bcmc_mobile", "sepadirectdebit", "applepay", "googlepay"]
    iban: str | None = None
    owner_name: str | None = None
    stored_payment_method_id: str | None = None
    apple_pay_token: str = Field(default="", max_length=10_000)
    google_pay_token: str = Field(default="", max_length=10_000)


class MethodPayment(requests.Payment):
    payment_method: MethodDetails  # type: ignore[assignment]


@dataclass(slots=True)
class _Offer:
    """A payment whose shopper has been sent to the bank."""

    payment: MethodPayment
    psp_reference: str
    is_open: bool = True
    last_try: Charge | None = None


class Methods:
    def __init__(self, account: Account, cards: Payments) -> None:
        self._account = account
        self._cards = cards
        self._offers: list[_Offer] = []
        self._results: dict[str, Json] = {}

    def start(self, payment: MethodPayment) -> Json:
        kind = payment.payment_method.type
        if kind in ("applepay", "googlepay"):
            by_card = payment.model_copy(update={"payment_method": requests.CardDetails()})
            return self._cards.start(by_card, self._wallet_card(payment.payment_method))
        if payment.amount.currency != "EUR":
            raise invalid("138", "Unsupported currency specified")
        if payment.additional_data.get("manualCapture") == "true" or payment.capture_delay_hours:
            raise invalid("702", f"The sandbox does not play a separate capture of {kind}")
        if kind == "sepadirectdebit":
            return self._debit(payment)
        if code := self._account.backend.faults.inject_decline(errors.REFUSED):
            psp_reference = self._account.new_psp_reference()
            return self._charge(payment, self._bank(payment), psp_reference, code)[1]
        return self._redirect(payment)

    def complete(self, given: requests.PaymentDetails) -> Json:
        """Unlike 3-D Secure, a bank redirect has its result whether or not this is called."""
        return self._results.get(given.details.redirect_result) or self._cards.complete(given)

    def close_offers(self, reference: str | None) -> int:
        chosen = [x for x in self._offers if x.is_open and reference in (None, x.payment.reference)]
        for offer in chosen:
            self._close(offer)
        return len(chosen)

    def _wallet_card(self, method: MethodDetails) -> Token:
        wallets, is_apple = self._account.backend.wallets, method.type == "applepay"
        name = method.apple_pay_token if is_apple else method.google_pay_token
        token = wallets.redeem(name)
        if token is None or (token.wallet == "apple_pay") != is_apple:
            wallet, code = ("ApplePay", "5_002") if is_apple else ("GooglePay", "11_005")
            raise invalid(code, f"The {wallet} token is invalid, or has been used")
        return token

    def _bank(self, payment: MethodPayment) -> Token:
        kind = payment.payment_method.type
        method, country = _REDIRECTS[kind]
        return Token(payment.reference, Card(kind, country, "5264"), method=method)

    def _redirect(self, payment: MethodPayment) -> Json:
        account, kind = self._account, payment.payment_method.type
        offer = _Offer(payment, account.new_psp_reference())
        self._offers.append(offer)
        account.world.later(_OFFER_SECONDS, partial(self._close, offer))
        amount = f"{major_units(payment.amount.value, 2)} EUR"
        page = Challenge(amount, payment.return_url, partial(self._finish, offer), sends_money=True)
        action = {"paymentMethodType": kind, "url": account.backend.challenges.open(page)}
        if kind == "bcmc_mobile":
            code = {"type": "qrCode", "qrCodeData": f"BEP://sandbox/pal/bep${offer.psp_reference}"}
            return {"resultCode": "Pending", "action": action | code}
        redirect = {"type": "redirect", "method": "GET"}
        return {"resultCode": "RedirectShopper", "action": action | redirect}

    def _finish(self, offer: _Offer, paid: bool) -> dict[str, str]:
        """The bank takes the money even if the offer is closed, has failed or is already paid."""
        account, last = self._account, offer.last_try
        # A success after a failure has been seen under the failure's reference, and under another.
        is_new = last is not None and (not last.decline_code or account.world.chance(0.5))
        psp_reference = account.new_psp_reference() if is_new else offer.psp_reference
        refusal = None if paid else _SHOPPER_CANCELLED
        offer.is_open, name = False, account.world.new_id("redirect")
        offer.last_try, self._results[name] = self._charge(
            offer.payment, self._bank(offer.payment), psp_reference, refusal
        )
        return {"redirectResult": name}

    def _close(self, offer: _Offer) -> None:
        if not offer.is_open:
            return
        offer.is_open, payment = False, offer.payment
        self._account.publish(
            {
                "amount": {"currency": "EUR", "value": payment.amount.value},
                "eventCode": "OFFER_CLOSED",
                "merchantAccountCode": payment.merchant_account,
                "merchantReference": payment.reference,
                "paymentMethod": payment.payment_method.type,
                "pspReference": offer.psp_reference,
                "reason": "",
                "success": "true",
            }
        )

    def _debit(self, payment: MethodPayment) -> Json:
        """Adyen authorises a debit unseen. If the bank refuses it, a chargeback follows."""
        account, token = self._account, self._bank_account(payment)
        psp_reference = account.new_psp_reference()
        refusal = account.backend.faults.inject_decline(errors.REFUSED)
        data = {"sepadirectdebit.mandateId": psp_reference}
        if payment.store_payment_method and not refusal:
            token = replace(token, customer=payment.shopper_reference)
            account.backend.tokens[token.id] = token
            data["tokenization.storedPaymentMethodId"] = token.id
        charge, answer = self._charge(payment, token, psp_reference, refusal, data)
        if refusal:
            return answer
        if (result := result_of(token)).outcome != "collected":
            account.world.later(result.seconds, partial(self._return_once, charge))
        received = {"resultCode": "Received", "pspReference": psp_reference}
        return received | {"merchantReference": payment.reference}

    def _bank_account(self, payment: MethodPayment) -> Token:
        method, shopper = payment.payment_method, payment.shopper_reference
        is_recurring = payment.store_payment_method or method.stored_payment_method_id
        if is_recurring and not (shopper and payment.recurring_processing_model):
            raise invalid("217", "A token needs 'shopperReference' and 'recurringProcessingModel'")
        if method.stored_payment_method_id:
            saved = self._account.backend.tokens.get(method.stored_payment_method_id)
            if saved is None or (saved.customer, saved.method) != (shopper, "sepa_debit"):
                raise invalid("800", "Contract not found")
            return saved
        if not method.owner_name:
            raise invalid("128", "Required field 'ownerName' is not provided")
        token = bank_account(self._account.new_psp_reference(), method.iban or "", method.type)
        if token is None:
            raise invalid("161", "Invalid iban")
        return token

    def _return_once(self, charge: Charge) -> None:
        if not charge.disputed:
            self.return_debit(charge)

    def return_debit(self, charge: Charge) -> Dispute:
        account = self._account
        dispute = account.books.return_debit(account.new_psp_reference(), charge, RETURN_FEE)
        data = {"chargebackReasonCode": "AM04", "defendable": "false", "disputeStatus": "Lost"}
        account.notify(
            "CHARGEBACK",
            charge,
            dispute.id,
            dispute.amount,
            reason="Insufficient funds",
            additional_data=data,
        )
        return dispute

    def _charge(
        self,
        payment: MethodPayment,
        token: Token,
        psp_reference: str,
        refusal: str | None,
        data: dict[str, str] | None = None,
    ) -> tuple[Charge, Json]:
        """These methods are captured with their authorisation, and no CAPTURE webhook follows."""
        account = self._account
        charge = Charge(
            id=psp_reference,
            created=account.world.now(),
            currency="EUR",
            amount=payment.amount.value,
            token=token,
            customer=payment.shopper_reference,
            reference=payment.reference,
            metadata=payment.metadata,
            authenticated=False,
            decline_code=refusal,
            network_transaction_id=None,
            merchant_account=payment.merchant_account,
        )
        account.books.record(charge)
        answer: Json = {
            "merchantReference": payment.reference,
            "paymentMethod": {"type": payment.payment_method.type},
            "pspReference": psp_reference,
        }
        reason = ""
        if refusal:
            is_cancelled = refusal == _SHOPPER_CANCELLED
            reason = "Shopper Cancelled" if is_cancelled else errors.refusal_reasons(refusal)[0]
            result = "Cancelled" if is_cancelled else "Refused"
            answer |= {"resultCode": result, "refusalReason": reason, "refusalReasonCode": refusal}
        else:
            # Only iDEAL has no capture with a reference of its own.
            own = psp_reference if token.method == "ideal" else account.new_psp_reference()
            account.books.capture(charge, charge.amount, own)
            amount = {"currency": "EUR", "value": charge.amount}
            answer |= {"resultCode": "Authorised", "amount": amount}
        account.notify(
            "AUTHORISATION",
            charge,
            psp_reference,
            charge.amount,
            success=not refusal,
            reason=reason,
            additional_data=account.settings.shown(data or {}),
        )
        return charge, answer
