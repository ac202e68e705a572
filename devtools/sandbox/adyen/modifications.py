"""Changes to an authorised payment. A request is only acknowledged; a webhook gives the result."""

from devtools.sandbox.adyen import requests
from devtools.sandbox.adyen.account import Account, local_time
from devtools.sandbox.adyen.errors import invalid
from devtools.sandbox.books import Cause, Charge, Dispute, Movement, Outcome, Refund
from devtools.sandbox.wire import Json

_NOT_HELD = {
    "captured": "Transaction has already been captured",
    "voided": "Transaction has been cancelled or has expired",
    "declined": "Transaction was not authorised",
}
_OTHER_CURRENCY = "Currency does not match that of the payment"
_FINAL = "Capture rejected by card scheme: 57. This capture cannot be re-captured."
_DISPUTE_EVENTS = {
    "reversed": ("CHARGEBACK_REVERSED", "Pending"),
    "won": ("ISSUER_RESPONSE_TIMEFRAME_EXPIRED", "Won"),
    "lost": ("DISPUTE_DEFENSE_PERIOD_ENDED", "Lost"),
    "second_chargeback": ("SECOND_CHARGEBACK", "Lost"),
}


def capture(account: Account, payment_id: str, given: requests.Capture) -> Json:
    charge, psp_reference = _find(account, payment_id, given), account.new_psp_reference()
    if given.amount.currency != charge.currency:
        failure = _OTHER_CURRENCY
    elif not charge.is_held or given.amount.value > charge.held:
        failure = "Insufficient balance on payment"
    else:
        failure = ""
        account.books.capture(charge, given.amount.value, psp_reference, given.reference)
    return _notify_and_acknowledge(account, "CAPTURE", charge, psp_reference, given, failure)


def cancel(account: Account, payment_id: str, given: requests.Modification) -> Json:
    charge, psp_reference = _find(account, payment_id, given), account.new_psp_reference()
    held = charge.held
    failure = _void(account, charge)
    return _notify_and_acknowledge(
        account, "CANCELLATION", charge, psp_reference, given, failure, amount=held
    )


def refund(account: Account, payment_id: str, given: requests.Refund) -> Json:
    charge, psp_reference = _find(account, payment_id, given), account.new_psp_reference()
    if given.amount.currency != charge.currency:
        failure = _OTHER_CURRENCY
    else:
        failure = _refund(account, charge, psp_reference, given.amount.value, given.reference)
    return _notify_and_acknowledge(account, "REFUND", charge, psp_reference, given, failure)


def reverse(account: Account, payment_id: str, given: requests.Modification) -> Json:
    charge, psp_reference = _find(account, payment_id, given), account.new_psp_reference()
    if len(charge.captures) > 1:
        action, failure = "refund", "A payment with several captures cannot be reversed"
    elif charge.status == "captured":
        action = "refund"
        failure = _refund(account, charge, psp_reference, charge.captured, given.reference)
    else:
        action, failure = "cancel", _void(account, charge)
    data = {"modification.action": action}
    return _notify_and_acknowledge(
        account, "CANCEL_OR_REFUND", charge, psp_reference, given, failure, data
    )


def cancel_by_reference(account: Account, given: requests.StandaloneCancel) -> Json:
    """Cancels the existing payments with this reference, but not one that is authorised later."""
    psp_reference = account.new_psp_reference()
    charges = account.charges_by_reference.get(
        (given.merchant_account, given.payment_reference), []
    )
    for charge in charges:
        failure = _void(account, charge)
        account.notify(
            "TECHNICAL_CANCEL",
            charge,
            psp_reference,
            charge.amount,
            success=not failure,
            reason=failure,
        )
    if not charges:
        account.publish(
            {
                "amount": {"currency": "EUR", "value": 0},
                "eventCode": "TECHNICAL_CANCEL",
                "merchantAccountCode": given.merchant_account,
                "merchantReference": given.payment_reference,
                "pspReference": psp_reference,
                "reason": "Transaction not found",
                "success": "false",
            }
        )
    return _receipt(psp_reference, given)


def refund_from_dashboard(account: Account, charge: Charge, amount: int) -> Refund:
    made = Refund(account.new_psp_reference(), account.world.now(), charge, amount, None)
    account.books.refund(made)
    account.notify("REFUND", charge, made.id, amount)
    return made


def expire(account: Account, charge: Charge) -> None:
    account.books.void(charge)
    # Adyen cannot re-capture an authorization that has expired.
    charge.to_retry = ()
    account.notify("EXPIRE", charge, charge.id, charge.amount)


def fail_capture(account: Account, charge: Charge, capture_id: str | None, *, final: bool) -> None:
    undone = account.books.fail_capture(charge, capture_id, final=final)
    _notify_movement(account, "CAPTURE_FAILED", undone, _FINAL if final else "Capture Failed")


def fail_refund(account: Account, failed: Refund, *, returned: bool, final: bool) -> None:
    if returned:
        account.books.fail_refund(failed, Cause.REFUND_REVERSED)
        event_code, reason = "REFUNDED_REVERSED", "Refund Reversed"
    else:
        account.books.fail_refund(failed, Cause.REFUND_FAILED, final=final)
        event_code, reason = "REFUND_FAILED", _FINAL if final else "Refund Failed"
    _notify_movement(account, event_code, failed.movements[-1], reason)


def retry_capture(
    account: Account, charge: Charge, capture_id: str | None, *, new_reference: bool
) -> None:
    new_id = account.new_psp_reference() if new_reference else None
    done = account.books.retry_capture(charge, capture_id, new_id)
    _notify_movement(account, "CAPTURE", done, "Transaction Recaptured")


def retry_refund(account: Account, failed: Refund, *, new_reference: bool) -> None:
    account.books.retry_refund(failed, account.new_psp_reference() if new_reference else None)
    _notify_movement(account, "REFUND", failed.movements[-1], "Transaction Auto-recaptured")


def _notify_movement(account: Account, event_code: str, moved: Movement, reason: str) -> None:
    account.notify(
        event_code,
        moved.charge,
        moved.source_id,
        abs(moved.gross),
        reference=moved.reference,
        reason=reason,
    )


def open_dispute(account: Account, charge: Charge, amount: int, fee: int) -> Dispute:
    dispute = account.books.open_dispute(account.new_psp_reference(), charge, amount, fee)
    for event_code in ("NOTIFICATION_OF_CHARGEBACK", "CHARGEBACK"):
        notify_dispute(account, dispute, event_code, "Undefended")
    return dispute


def decide_dispute(account: Account, dispute: Dispute, outcome: Outcome) -> None:
    if (dispute.status, outcome) == ("open", "won"):
        decide_dispute(account, dispute, "reversed")
    account.books.decide_dispute(dispute, outcome)
    notify_dispute(account, dispute, *_DISPUTE_EVENTS[outcome])


def notify_dispute(account: Account, dispute: Dispute, event_code: str, status: str) -> None:
    visa = dispute.charge.token.card.brand == "visa"
    deadline = {"defensePeriodEndsAt": local_time(dispute.respond_by).isoformat()}
    account.notify(
        event_code,
        dispute.charge,
        dispute.id,
        dispute.amount,
        reason="Other Fraud-Card Absent Environment" if visa else "No Cardholder Authorization",
        additional_data={
            "chargebackReasonCode": "10.4" if visa else " 4837",
            "chargebackSchemeCode": "visa" if visa else "mc",
            "disputeStatus": status,
        }
        # In Adyen's examples, only the first notice has the deadline.
        | (deadline if event_code == "NOTIFICATION_OF_CHARGEBACK" else {}),
    )


def _find(account: Account, payment_id: str, given: requests.Modification) -> Charge:
    charge = account.books.charges.get(payment_id)
    if charge is None or charge.merchant_account != given.merchant_account:
        raise invalid("167", "Original pspReference required for this operation")
    return charge


def _void(account: Account, charge: Charge) -> str:
    """Returns the reason for failure, or an empty string on success."""
    if not charge.is_held:
        return _NOT_HELD[charge.status]
    account.books.void(charge)
    return ""


def _refund(
    account: Account, charge: Charge, psp_reference: str, amount: int, reference: str | None
) -> str:
    """Returns the reason for failure, or an empty string on success."""
    if charge.status != "captured":
        return "Transaction hasn't been captured, refund not possible"
    if amount > charge.refundable:
        return "Insufficient balance on payment"
    account.books.refund(Refund(psp_reference, account.world.now(), charge, amount, reference))
    return ""


def _notify_and_acknowledge(
    account: Account,
    event_code: str,
    charge: Charge,
    psp_reference: str,
    given: requests.Modification,
    failure: str,
    additional_data: dict[str, str] | None = None,
    amount: int = 0,
) -> Json:
    asked = given.amount if isinstance(given, requests.Capture | requests.Refund) else None
    account.notify(
        event_code,
        charge,
        psp_reference,
        asked.value if asked else amount or charge.captured or charge.amount,
        reference=given.reference,
        currency=asked.currency if asked else None,
        success=not failure,
        reason=failure,
        additional_data=additional_data,
    )
    return _receipt(psp_reference, given) | {"paymentPspReference": charge.id}


def _receipt(psp_reference: str, given: requests.Modification) -> Json:
    echo = given.model_dump(by_alias=True, exclude_none=True)
    return echo | {"pspReference": psp_reference, "status": "received"}
