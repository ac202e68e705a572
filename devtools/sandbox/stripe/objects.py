"""Stripe's API objects, as JSON."""

from devtools.sandbox.books import Cause, Charge, Dispute, Movement, Refund
from devtools.sandbox.cards import Token
from devtools.sandbox.outbox import Endpoint
from devtools.sandbox.parameters import names
from devtools.sandbox.stripe.errors import card_error
from devtools.sandbox.stripe.records import (
    API_VERSION,
    HOLD_SECONDS,
    Event,
    Intent,
    Payout,
    PayoutTransaction,
    SetupIntent,
)
from devtools.sandbox.wire import Json


def _nulls(spaced: str) -> Json:
    return dict.fromkeys(sorted(names(spaced)))


_INTENT_NULLS = _nulls("""application application_fee_amount customer_account
    excluded_payment_method_types payment_method_configuration_details processing receipt_email
    review shipping source statement_descriptor transfer_data transfer_group""")
_CHARGE_NULLS = _nulls("""application application_fee application_fee_amount
    failure_balance_transaction receipt_email receipt_number receipt_url review shipping
    source_transfer statement_descriptor transfer_data transfer_group""")
_REFUND_NULLS = _nulls("receipt_number source_transfer_reversal transfer_reversal")
_PAYOUT_NULLS = _nulls("""application_fee application_fee_amount destination
    failure_balance_transaction failure_code failure_message original_payout reversed_by
    statement_descriptor""")
_NO_BILLING_DETAILS = _nulls("address email name phone")
_DISPUTE_STATUSES = {"open": "needs_response", "won": "won"}
# By cause: the balance transaction's type, and its reporting category.
_TRANSACTION_KINDS = {
    Cause.CAPTURE: ("charge", "charge"),
    Cause.REFUND: ("refund", "refund"),
    Cause.REFUND_FAILED: ("refund_failure", "refund_failure"),
    Cause.CHARGEBACK: ("adjustment", "dispute"),
    Cause.CHARGEBACK_REVERSED: ("adjustment", "dispute_reversal"),
}


# A method other than a card has types of its own, in the same categories.
_OF_OTHER_METHODS = {
    Cause.CAPTURE: ("payment", "charge"),
    Cause.CAPTURE_FAILED: ("payment_failure_refund", "charge_failure"),
    Cause.REFUND: ("payment_refund", "refund"),
}


def transaction_kind(movement: Movement) -> tuple[str, str]:
    own = _OF_OTHER_METHODS.get(movement.cause) if movement.charge.token.method != "card" else None
    return own or _TRANSACTION_KINDS[movement.cause]


def payment_intent(intent: Intent) -> Json:
    return {
        "id": intent.id,
        "object": "payment_intent",
        "allowed_payment_method_types": intent.allowed_payment_method_types,
        "amount": intent.amount,
        "amount_capturable": (intent.amount - intent.amount_received)
        * (intent.status == "requires_capture"),
        "amount_received": intent.amount_received,
        "automatic_payment_methods": intent.automatic_payment_methods,
        "canceled_at": intent.canceled_at,
        "cancellation_reason": intent.cancellation_reason,
        "capture_method": intent.capture_method,
        "client_secret": intent.client_secret,
        "confirmation_method": "automatic",
        "created": int(intent.created),
        "currency": intent.currency.lower(),
        "customer": intent.customer,
        "description": intent.description,
        "last_payment_error": intent.last_payment_error,
        "latest_charge": intent.charge_id,
        "livemode": False,
        "metadata": intent.metadata,
        "next_action": intent.next_action,
        "on_behalf_of": intent.on_behalf_of,
        "payment_method": intent.token and intent.token.id,
        "payment_method_options": {
            "card": {"request_three_d_secure": intent.request_three_d_secure}
        },
        "payment_method_types": intent.allowed_payment_method_types or ["card"],
        "setup_future_usage": intent.setup_future_usage,
        "statement_descriptor_suffix": intent.statement_descriptor_suffix,
        "status": intent.status,
        **_INTENT_NULLS,
    }


def setup_intent(setup: SetupIntent) -> Json:
    return {
        "id": setup.id,
        "object": "setup_intent",
        "cancellation_reason": setup.cancellation_reason,
        "client_secret": setup.client_secret,
        "created": int(setup.created),
        "customer": setup.customer,
        "last_setup_error": setup.last_setup_error,
        "livemode": False,
        "metadata": setup.metadata,
        "next_action": setup.next_action,
        "on_behalf_of": setup.on_behalf_of,
        "payment_method": setup.token and setup.token.id,
        "payment_method_types": ["card"],
        "status": setup.status,
        "usage": setup.usage,
        **_nulls("application description latest_attempt mandate single_use_mandate"),
    }


def charge(charge: Charge, intent: Intent) -> Json:
    failure = card_error(charge.decline_code) if charge.decline_code else {}
    suffix = intent.statement_descriptor_suffix
    is_final = charge.status == "captured" and intent.status != "requires_capture"
    card = _card(charge.token) | {
        "amount_authorized": None if failure else charge.amount,
        "multicapture": {"status": "available" if charge.keeps_remainder else "unavailable"},
        "network": charge.token.card.brand,
        "network_transaction_id": charge.network_transaction_id,
        "three_d_secure": (
            {"authentication_flow": "challenge", "result": "authenticated", "version": "2.2.0"}
            if charge.authenticated
            else None
        ),
    }
    if intent.capture_method == "manual" and not failure:
        card["capture_before"] = int(charge.created) + HOLD_SECONDS
    return {
        "id": charge.id,
        "object": "charge",
        "amount": charge.amount,
        "amount_captured": charge.captured,
        "amount_refunded": charge.refunded,
        "balance_transaction": charge.capture and charge.capture.id,
        "billing_details": _NO_BILLING_DETAILS,
        "calculated_statement_descriptor": f"SANDBOX* {suffix}"[:22] if suffix else "SANDBOX",
        "captured": is_final,
        "created": int(charge.created),
        "currency": charge.currency.lower(),
        "customer": charge.customer,
        "description": intent.description,
        "disputed": charge.disputed,
        "failure_code": failure.get("code"),
        "failure_message": failure.get("message"),
        "fraud_details": {},
        "livemode": False,
        "metadata": charge.metadata,
        "on_behalf_of": intent.on_behalf_of,
        "outcome": {
            "advice_code": failure.get("advice_code"),
            "network_advice_code": None,
            "network_decline_code": failure.get("network_decline_code"),
            "network_status": "declined_by_network" if failure else "approved_by_network",
            "reason": charge.decline_code,
            "risk_level": "normal",
            "seller_message": "The bank declined it." if failure else "Payment complete.",
            "type": "issuer_declined" if failure else "authorized",
        },
        "paid": not failure and charge.status != "pending",
        "payment_intent": intent.id,
        "payment_method": charge.token.id,
        "payment_method_details": _by_type(charge.token, card),
        "refunded": is_final and charge.captured == charge.refunded,
        "statement_descriptor_suffix": suffix,
        "status": "failed" if failure else "pending" if charge.status == "pending" else "succeeded",
        **_CHARGE_NULLS,
        "failure_balance_transaction": charge.failure and charge.failure.id,
    }


def payment_method(token: Token, created: float) -> Json:
    return {
        "id": token.id,
        "object": "payment_method",
        "billing_details": _NO_BILLING_DETAILS,
        "created": int(created),
        "customer": token.customer,
        "livemode": False,
        "metadata": {},
        **_by_type(token, _card(token)),
    }


def _by_type(token: Token, card: Json) -> Json:
    details = card if token.method == "card" else {"iban_last4": token.card.last4}
    if token.method == "sepa_debit":
        mandate = token.id.replace("pm_", "mandate_")
        details = {"country": token.card.country, "last4": token.card.last4, "mandate": mandate}
    return {"type": token.method, token.method: details}


def _card(token: Token) -> Json:
    return {
        "brand": token.card.brand,
        "country": token.card.country,
        "exp_month": 12,
        "exp_year": 2040,
        "funding": "credit",
        "last4": token.card.last4,
        "wallet": token.wallet and {"type": token.wallet},
    }


def refund(refund: Refund) -> Json:
    document = _claim(refund) | {
        "object": "refund",
        "balance_transaction": refund.movements[0].id,
        "metadata": refund.metadata,
        "reason": refund.reason,
        "status": "pending" if refund.is_pending else refund.status,
        **_REFUND_NULLS,
    }
    if refund.status == "failed":
        document["failure_balance_transaction"] = refund.movements[1].id
        document["failure_reason"] = "expired_or_canceled_card"
    return document


def dispute(dispute: Dispute, now: float) -> Json:
    return _claim(dispute) | {
        "object": "dispute",
        "balance_transactions": [balance_transaction(each, now) for each in dispute.movements],
        "enhanced_eligibility_types": [],
        "evidence": {"enhanced_evidence": {}, **dispute.evidence},
        "evidence_details": {
            "due_by": dispute.respond_by,
            "enhanced_eligibility": {},
            "has_evidence": bool(dispute.evidence),
            "past_due": False,
            "submission_count": dispute.submissions,
        },
        "is_charge_refundable": dispute.status == "won",
        "livemode": False,
        "metadata": dict(dispute.metadata),
        "reason": "fraudulent" if dispute.charge.token.method == "card" else "insufficient_funds",
        "status": "under_review"
        if dispute.status == "open" and dispute.submissions
        else _DISPUTE_STATUSES.get(dispute.status, "lost"),
    }


def _claim(claim: Refund | Dispute) -> Json:
    return {
        "id": claim.id,
        "amount": claim.amount,
        "charge": claim.charge.id,
        "created": int(claim.created),
        "currency": claim.charge.currency.lower(),
        "payment_intent": claim.charge.intent_id,
    }


def balance_transaction(entry: Movement | PayoutTransaction, now: float) -> Json:
    if isinstance(entry, Movement):
        currency, gross, fee, rate = entry.settled
        source, available_at = entry.source_id, entry.available_at
        kind, category = transaction_kind(entry)
    else:
        currency, gross, fee, rate = entry.payout.currency, -entry.payout.amount, 0, None
        source, available_at = entry.payout.id, entry.created
        kind = category = "payout"
    fee_detail = {
        "amount": fee,
        "application": None,
        "currency": currency.lower(),
        "description": "Dispute fee" if category == "dispute" else "Stripe processing fees",
        "type": "stripe_fee",
    }
    return {
        "id": entry.id,
        "object": "balance_transaction",
        "amount": gross,
        "available_on": int(available_at),
        "balance_type": "payments",
        "created": int(entry.created),
        "currency": currency.lower(),
        "description": description(entry),
        "exchange_rate": rate and float(rate),
        "fee": fee,
        "fee_details": [fee_detail] if fee else [],
        "net": gross - fee,
        "reporting_category": category,
        "source": source,
        "status": "available" if int(available_at) <= now else "pending",
        "type": kind,
    }


def description(entry: Movement | PayoutTransaction) -> str | None:
    if isinstance(entry, PayoutTransaction):
        return "STRIPE PAYOUT"
    return {
        Cause.REFUND: "REFUND FOR CHARGE",
        Cause.REFUND_FAILED: "REFUND FAILURE",
        Cause.CHARGEBACK: f"Chargeback withdrawal for {entry.charge.id}",
        Cause.CHARGEBACK_REVERSED: f"Chargeback reversal for {entry.charge.id}",
    }.get(entry.cause)


def payout(payout: Payout) -> Json:
    return {
        "id": payout.id,
        "object": "payout",
        "amount": payout.amount,
        "arrival_date": int(payout.created),
        "automatic": True,
        "balance_transaction": payout.transaction_id,
        "created": int(payout.created),
        "currency": payout.currency.lower(),
        "description": "STRIPE PAYOUT",
        "livemode": False,
        "metadata": {},
        "method": "standard",
        "reconciliation_status": "completed",
        "source_type": "card",
        "status": "paid",
        "type": "bank_account",
        **_PAYOUT_NULLS,
    }


def event(event: Event) -> Json:
    return {
        "id": event.id,
        "object": "event",
        "api_version": API_VERSION,
        "created": int(event.created),
        "data": {"object": event.render(event.subject)},
        "livemode": False,
        "pending_webhooks": 0,
        "request": {"id": None, "idempotency_key": event.idempotency_key},
        "type": event.type,
    }


def webhook_endpoint(endpoint: Endpoint) -> Json:
    return {
        "id": endpoint.id,
        "object": "webhook_endpoint",
        "api_version": API_VERSION,
        "application": None,
        "created": int(endpoint.created),
        "description": endpoint.name,
        "enabled_events": sorted(endpoint.types) or ["*"],
        "livemode": False,
        "metadata": {},
        "status": "enabled",
        "url": endpoint.url,
    }
