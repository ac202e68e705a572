"""The words that people read for the codes that the log stores.

A code that is not listed is shown with spaces for its underscores, so an old log always reads.
"""

from collections.abc import Mapping

from domain.core.values import DAY, HOUR, MINUTE, SECOND, Duration
from domain.ledger.chart import definition_of

_CASES = {
    "unknown_line": "Unrecognized settlement line",
    "unexpected_line": "Unexpected settlement line",
    "duplicate_line": "Duplicate settlement line",
    "ambiguous_refund": "Unidentified refund",
    "wrong_arithmetic": "Settlement line does not add up",
    "batch_mismatch": "Provider payout does not add up",
    "fee_mismatch": "Fee differs from contract",
    "unresolved_unknown": "Outcome still unknown",
    "undo_failed": "Void or refund failed",
    "conflicting_reports": "Conflicting reports from provider",
    "suspense_balance": "Balance left in suspense",
    "fraud_not_refunded": "Fraudulent payment not refunded",
    "unknown_attempt": "Unknown outcome",
    "unexplained_case": "Open case without a note",
    "transfer_under_way": "Transfer still on its way",
    "in_transit_not_zero": "Transfers do not balance",
    "shares_unknown": "Payment has lost its splits",
    "refund_shares_unknown": "Refund has lost its splits",
    "unmatched_bank_entry": "Unmatched bank entry",
    "statement_gap": "Bank statement missing",
    "missing_from_bank": "Money has not reached the bank",
    "payout_file_duplicate": "Payout file rejected as a duplicate",
    "payout_rejection_unclear": "Payout may have been rejected",
    "payout_return_unclear": "Unexpected return of a payout",
    "unknown_bank_answer": "Unrecognized answer from the bank",
    "bank_details_change_notice": "Bank asks to change bank details",
    "void_write": "Records lost in a failover",
}
_ENDINGS = {
    "rematched": "Matched",
    "adopted": "Payment recreated",
    "split": "Splits given",
    "superseded": "Replaced by another case",
    "reversed": "Import reversed",
    "never_released": "No effect",
}
_ENTRIES = {
    "release": "Funds made available",
    "write_off": "Write-off",
    "share_voided": "Share voided after a loss of data",
    "held_for_sellers": "Held until its splits are known",
    "held_for_sellers_released": "Released from suspense",
    "debt_write_off": "Debt written off",
    "debt_write_off_reversed": "Debt write-off reversed",
    "reserve_held": "Held in reserve",
    "reserve_held_reversed": "Reserve reversed",
    "reserve_drawn": "Paid from reserve",
    "reserve_restored": "Returned to reserve",
    "shares_sent": "To sellers' shares",
    "shares_returned": "From sellers' shares",
    "share": "Share of a payment",
    "share_refund": "Share refunded",
    "share_refund_released": "Share's refund canceled",
    "share_chargeback": "Share charged back",
    "share_chargeback_reversed": "Share's chargeback reversed",
    "platform_credit": "Credit from the platform",
    "platform_credit_reversed": "Credit from the platform reversed",
    "platform_debit": "Charge by the platform",
    "platform_debit_reversed": "Charge by the platform reversed",
    "bank_entry": "Bank statement entry",
    "bank_entry_reversed": "Bank statement entry reversed",
    "bank_transfer": "Transfer between bank accounts",
    "bank_transfer_reversed": "Transfer between bank accounts reversed",
    "unmatched": "Unmatched item",
    "unmatched_cleared": "Unmatched item cleared",
    "refund_released": "Refund canceled",
    "payout_released": "Payout failed",
    "payout_released_reversed": "Payout failure reversed",
    "payout_returned_reversed": "Payout return reversed",
    "surplus_charge": "Extra charge",
    "surplus_charge_reversed": "Extra charge reversed",
    "surplus_refund": "Extra charge refunded",
    "surplus_refund_reversed": "Refund of extra charge reversed",
    "debit_credited": "Uncollected debit credited",
    "debit_credited_reversed": "Credit of uncollected debit reversed",
    "uncaptured_credited": "Uncaptured amount credited",
    "uncaptured_reversed": "Uncaptured amount reversed",
    "other_system": "Another system's item",
    "other_system_reversed": "Another system's item reversed",
}
_REASONS = {
    "authentication_abandoned": "the shopper did not finish at the bank",
    "authentication_required": "the card's issuer requires 3-D Secure",
    "authorization_expired": "the authorization expired before it was captured",
    "awaiting_bank": "waiting for the shopper's bank",
    "awaiting_provider": "waiting for the provider's answer",
    "canceled_by_operator": "an operator gave up on it",
    "capture_failed": "the capture failed",
    "final_capture": "the final capture was made",
    "capture_retrying": "the provider is retrying the capture",
    "card_must_not_be_retried": "the card's issuer has forbidden further charges",
    "card_retry_limit_reached": "the card network allows no more retries",
    "card_retry_too_soon": "the card network does not allow a retry yet",
    "declined": "the shopper's bank declined it",
    "expired": "it was not approved in time",
    "fraud_check_timed_out": "the fraud review was not decided in time",
    "fraud_suspected": "fraud is suspected",
    "held_for_fraud_check": "held until it has a fraud score",
    "held_for_review": "held for a fraud review",
    "no_eligible_provider": "no provider accepts this payment",
    "not_authenticated": "the required 3-D Secure check did not take place",
    "provider_unavailable": "no provider is available",
    "reauthorized": "a new authorization replaces it",
    "rejected_by_provider": "the provider rejected the request",
    "requested_by_merchant": "the merchant canceled it",
    "retries_exhausted": "it has no retries left",
    "stopping": "it is being canceled",
    "undo_failed": "its void or refund failed",
    "voided_at_provider": "it was voided at the provider",
    "payouts_suspended": "the merchant's payouts are suspended",
    "bank_details_flagged": "a bank has flagged the merchant's bank details",
    "unsupported_bank_details": "the bank's file cannot pay the merchant's bank details",
    "amount_too_large": "it is more than the bank's file allows in one payout",
    "no_beneficiary": "the merchant has no bank details",
    "negative_balance": "the merchant's balance does not cover it",
}
_DECLINE_KINDS = {
    "hard": "not worth retrying",
    "soft": "another provider may approve it",
    "authenticate": "the issuer requires 3-D Secure",
}


def spaced(code: str) -> str:
    return code.replace("_", " ")


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def span(length: Duration) -> str:
    for unit, name, smaller, small_name in ((DAY, "d", HOUR, "h"), (HOUR, "h", MINUTE, "min")):
        if length >= unit:
            return f"{length // unit} {name} {length % unit // smaller} {small_name}"
    return f"{length // MINUTE} min" if length >= MINUTE else f"{max(length, 0) // SECOND} s"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _title(titles: Mapping[str, str], code: str) -> str:
    return titles.get(code) or capitalized(spaced(code))


def case_title(kind: str) -> str:
    return _title(_CASES, kind)


def ending_title(resolution: str) -> str:
    return _title(_ENDINGS, resolution)


def entry_title(kind: str) -> str:
    return _title(_ENTRIES, kind)


def account_title(account: str) -> str:
    definition = definition_of(account)
    return definition.title.format(account.partition(":")[2]) if definition else account


def reason_text(reason: str) -> str:
    """Say why a payment or a payout is in its present state."""
    return _REASONS.get(reason) or spaced(reason)


def decline_kind_text(kind: str) -> str:
    return _DECLINE_KINDS.get(kind, kind)
