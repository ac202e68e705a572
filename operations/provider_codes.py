"""What a provider's decline or error code means, in words for a person."""

from domain.payments.attempt import GIVEN_UP, NEVER_RAN
from domain.payments.cards import DO_NOT_RETRY

_MEANINGS = {
    "the issuer gave no reason": "card_declined generic_decline do_not_honor no_action_taken 2 27",
    "the shopper must contact the issuer": "call_issuer 3",
    "not enough funds": "insufficient_funds 12",
    "over the card's limit": "card_velocity_exceeded withdrawal_count_limit_exceeded 28 29",
    "the card has expired": "expired_card 6",
    "the card is reported lost": "lost_card",
    "the card is reported stolen": "stolen_card",
    "the card is blocked": "pickup_card restricted_card 5 25",
    "the account is no longer valid": "invalid_account new_account_information_available",
    "the card number is wrong": "incorrect_number invalid_number 8",
    "the security code is wrong": "incorrect_cvc invalid_cvc 24",
    "the expiry date is wrong": "invalid_expiry_month invalid_expiry_year",
    "the billing address is wrong": "incorrect_address incorrect_zip 32",
    "the PIN is wrong, or cannot be checked": "incorrect_pin invalid_pin 17 19",
    "too many wrong PINs": "pin_try_exceeded 18",
    "the card needs a PIN": "offline_pin_required online_or_offline_pin_required",
    "the issuer does not allow this amount": "invalid_amount 7",
    "the card cannot be used for this purchase": "card_not_supported not_permitted "
    "service_not_allowed transaction_not_allowed 10 23",
    "the card does not support this currency": "currency_not_supported",
    "fraud is suspected": "fraudulent security_violation 14 20 22 31",
    "the card is on the provider's block list": "merchant_blacklist",
    "the shopper has withdrawn permission to charge the card": "revocation_of_authorization "
    "revocation_of_all_authorizations stop_payment_order 26 50",
    "the card must not be charged again": f"do_not_try_again {DO_NOT_RETRY}",
    "blocked after too many retries": "46",
    "the same payment was made just before": "duplicate_transaction",
    "the issuer could not be reached": "issuer_not_available 9",
    "a temporary error, so a retry may succeed": "approve_with_id processing_error "
    "reenter_transaction try_again_later 4 21",
    "the issuer requires 3-D Secure": "authentication_required authentication_not_handled "
    "mobile_device_authentication_required payment_intent_action_required 38",
    "3-D Secure failed": "payment_intent_authentication_failure "
    "setup_intent_authentication_failure 11 39 42",
    "the shopper did not finish at the bank": "challenge_abandoned",
    "the shopper's bank has not answered yet": "awaiting_bank",
    "the shopper's bank refused the debit": "debit_failed",
    "it was canceled": "15",
    "the shopper canceled it": "16",
    "a test card was used": "testmode_decline",
    "an operator recorded the decline": "declined_per_operator",
    "an operator found no trace of it at the provider": NEVER_RAN,
    "an operator gave up on it": GIVEN_UP,
    "an operator corrected its outcome": "reversed_by_operator",
    "the provider did not answer in time": "timeout deadline_passed",
    "the provider could not be reached": "connect_failed connect_timeout tls_failed",
    "the provider's answer was lost": "connection_lost answer_lost",
    "the provider's answer could not be read": "unreadable_answer answer_too_large",
    "the provider had an internal error": "http_500 http_502 http_503 http_504",
    "too many requests to the provider": "rate_limit http_429",
}
_ERROR = "the provider returned an error"
_MEANING_OF = {code: meaning for meaning, codes in _MEANINGS.items() for code in codes.split()}


def code_text(code: str, *, is_decline: bool) -> str:
    """Give a code with its meaning, if that is known.

    The numbers are Adyen's refusal reasons. Its error codes are numbers too, and mean other things.
    """
    meaning = _MEANING_OF.get(code) if is_decline or not code.isdecimal() else _ERROR
    return f"{meaning}, code {code}" if meaning else f"code {code}"
