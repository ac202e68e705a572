"""Translates Adyen's webhook items into provider events. There is no lookup to confirm them."""

from datetime import datetime
from typing import NamedTuple

from pydantic import ValidationError

from domain.core.values import Instant, to_instant
from domain.payments.providers import (
    Action,
    AttemptEvent,
    DisputeEvent,
    DisputeMovement,
    DisputeStatus,
    ProviderEvent,
    ProviderResponse,
    read_reference,
)
from infra.providers.adyen import responses
from infra.providers.adyen.declines import code_for
from infra.providers.adyen.objects import UNITS, Item
from infra.providers.adyen.retries import is_final, is_retry
from infra.providers.amounts import AmountError
from infra.providers.wire import code
from orchestration.providers import RawEvent, UnreadableWebhookError

_RESULTS: dict[str, Action] = {
    "CAPTURE": "capture",
    "REFUND": "refund",
    "CANCELLATION": "void",
    "TECHNICAL_CANCEL": "void",
}
# These arrive with `success: "true"`, which means that the failure did happen.
_REVERSALS: dict[str, Action] = {
    "CAPTURE_FAILED": "capture",
    "REFUND_FAILED": "refund",
    "REFUNDED_REVERSED": "refund",
}
_EXPIRIES = {"EXPIRE": "expired", "OFFER_CLOSED": "offer_closed"}


class _Step(NamedTuple):
    status: DisputeStatus
    direction: int = 0
    """1 if Adyen takes the amount back, -1 if it returns it."""


# In the order of a dispute's lifecycle. Only events that Adyen documents as moving money have a
# direction.
_DISPUTE_STEPS = {
    "REQUEST_FOR_INFORMATION": _Step("inquiry"),
    "NOTIFICATION_OF_CHARGEBACK": _Step("open"),
    "CHARGEBACK": _Step("open", 1),
    "INFORMATION_SUPPLIED": _Step("under_review"),
    "DISPUTE_DEFENSE_PERIOD_ENDED": _Step("lost"),
    # The money is back, but the issuer can still go to pre-arbitration or charge back again.
    "CHARGEBACK_REVERSED": _Step("under_review", -1),
    "ISSUER_RESPONSE_TIMEFRAME_EXPIRED": _Step("won"),
    "PREARBITRATION_OPEN": _Step("open"),
    "PREARBITRATION_DECLINED": _Step("under_review"),
    "SCHEME_ARBITRATION": _Step("under_review"),
    "PREARBITRATION_ISSUER_WITHDRAWN": _Step("won"),
    "PREARBITRATION_WON": _Step("won"),
    "PREARBITRATION_ACCEPTED": _Step("lost"),
    "PREARBITRATION_LOST": _Step("lost"),
    "SECOND_CHARGEBACK": _Step("lost", 1),
    "SCHEME_ARBITRATION_WON": _Step("won"),
    "SCHEME_ARBITRATION_LOST": _Step("lost"),
}
_STAGES = {event: 10 * place for place, event in enumerate(_DISPUTE_STEPS, start=1)}

WEBHOOK_TYPES = (
    "AUTHORISATION",
    *_RESULTS,
    "CANCEL_OR_REFUND",
    *_REVERSALS,
    *_EXPIRIES,
    *_DISPUTE_STEPS,
)


def parse(raw_event: RawEvent) -> tuple[ProviderEvent, ...]:
    if raw_event.type not in WEBHOOK_TYPES:
        return ()
    try:
        item = Item.model_validate_json(raw_event.payload)
        return (_dispute(item),) if item.event_code in _DISPUTE_STEPS else _attempts(item)
    except ValidationError:
        raise UnreadableWebhookError(f"the {raw_event.type} item is malformed") from None
    except AmountError as error:
        raise UnreadableWebhookError(f"the {raw_event.type} item: {error}") from None


def _attempts(item: Item) -> tuple[AttemptEvent, ...]:
    event, psp, extra = item.event_code, item.psp_reference, item.additional_data or {}
    succeeded = item.success == "true"
    amount = UNITS.from_wire(item.amount.value, item.amount.currency)

    reference, marks = read_reference(item.merchant_reference)

    def report(action: Action, response: ProviderResponse, payment: str | None) -> AttemptEvent:
        return AttemptEvent(
            action=action,
            answer=response,
            reference=reference,
            marks=marks,
            approval_ref=payment,
            amount=amount,
            currency=item.amount.currency,
        )

    def voided(payment: str | None, why: str) -> AttemptEvent:
        response = ProviderResponse(outcome="voided", code=why, provider_ref=payment)
        return report("authorize", response, payment)

    if event == "AUTHORISATION":
        if succeeded:
            response = responses.approval(psp, item.payment_method, extra)
        else:
            reason = code_for(item.reason) or "refused"
            response = responses.refusal(psp, reason, item.payment_method, extra)
        return (report("authorize", response, psp),)

    payment = item.original_reference
    if event in _EXPIRIES:
        return (voided(payment or psp, _EXPIRIES[event]),)
    if event in _REVERSALS:
        # A refund that the shopper's bank has returned is not sent again.
        final = event == "REFUNDED_REVERSED" or is_final(event, item.reason)
        response = ProviderResponse(
            outcome="reversed", code=event.lower(), provider_ref=psp, final=final
        )
        return (report(_REVERSALS[event], response, payment),)
    if event == "CANCEL_OR_REFUND":
        # We never request this, so it was made elsewhere, and matters only if it succeeded.
        if not succeeded:
            return ()
        match extra.get("modification.action"):
            case "cancel":
                return (voided(payment, "canceled"),)
            case "refund":
                event = "REFUND"
            case _:
                raise UnreadableWebhookError(
                    "the CANCEL_OR_REFUND item does not say which was done"
                )

    action = _RESULTS[event]
    if not succeeded:
        response = ProviderResponse(outcome="declined", code=f"{action}_refused", provider_ref=psp)
        return (report(action, response, payment),)
    captured = amount if action == "capture" else 0
    retried = is_retry(event, item.reason) or None
    response = ProviderResponse(
        outcome="approved", provider_ref=psp, captured=captured, retried=retried
    )
    done = report(action, response, payment)
    if action != "void":
        return (done,)
    # Our cancel can look like one from the Customer Area. Either way, the authorization is voided.
    gone = voided(payment, "canceled")
    return (done, gone) if item.merchant_reference else (gone,)


def _dispute(item: Item) -> DisputeEvent:
    event, extra = item.event_code, item.additional_data or {}
    if event == "INFORMATION_SUPPLIED" and extra.get("disputeStatus") == "Responded":
        # The reply to an inquiry, which a chargeback can still follow.
        event = "REQUEST_FOR_INFORMATION"
    step = _DISPUTE_STEPS[event]
    amount = UNITS.from_wire(item.amount.value, item.amount.currency)
    movement = DisputeMovement(
        key=event.lower(), amount=step.direction * amount, aliases=(item.psp_reference,)
    )
    return DisputeEvent(
        dispute_ref=item.psp_reference,
        reference=item.merchant_reference,
        approval_ref=item.original_reference,
        status=step.status,
        stage=_STAGES[event],
        amount=amount,
        currency=item.amount.currency,
        reason=code(str(extra.get("chargebackReasonCode") or "").strip()),
        respond_by=_instant(extra.get("defensePeriodEndsAt")),
        movements=(movement,) if movement.amount else (),
    )


def _instant(text: object) -> Instant | None:
    try:
        moment = datetime.fromisoformat(str(text))
    except ValueError:
        return None
    return to_instant(moment) if moment.tzinfo and 2000 <= moment.year < 9999 else None
