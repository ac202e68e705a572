"""Stripe's decline codes, classified as hard, soft, or needing authentication."""

from domain.payments.providers import DeclineKind
from infra.providers.networks import apply_network_rules
from infra.providers.stripe.objects import Failure

_GROUPS: tuple[tuple[DeclineKind, str], ...] = (
    # The card must never be tried again.
    (
        "hard",
        """do_not_try_again fraudulent incorrect_number invalid_account invalid_number lost_card
        merchant_blacklist pickup_card restricted_card revocation_of_all_authorizations
        revocation_of_authorization security_violation stolen_card stop_payment_order
        transaction_not_allowed""",
    ),
    # The same data would fail anywhere.
    (
        "hard",
        """card_not_supported currency_not_supported expired_card incorrect_address incorrect_cvc
        incorrect_pin incorrect_zip invalid_amount invalid_cvc invalid_expiry_month
        invalid_expiry_year invalid_pin new_account_information_available not_permitted
        offline_pin_required online_or_offline_pin_required pin_try_exceeded service_not_allowed
        testmode_decline""",
    ),
    # Only waiting helps. Another provider would ask the same issuer and use up a permitted retry.
    ("hard", "card_velocity_exceeded insufficient_funds withdrawal_count_limit_exceeded"),
    # The issuer has just seen this payment, so a retry could charge twice.
    ("hard", "duplicate_transaction"),
    (
        "soft",
        """approve_with_id call_issuer do_not_honor generic_decline issuer_not_available
        no_action_taken processing_error reenter_transaction try_again_later""",
    ),
    (
        "authenticate",
        """authentication_not_handled authentication_required mobile_device_authentication_required
        payment_intent_action_required payment_intent_authentication_failure
        setup_intent_authentication_failure""",
    ),
)
KINDS = {code: kind for kind, codes in _GROUPS for code in codes.split()}


def decline_kind(failure: Failure) -> DeclineKind:
    kind = KINDS.get(failure.decline_code or failure.code or "", "hard")
    if failure.advice_code == "do_not_try_again":
        return "hard"
    if failure.advice_code == "confirm_card_data" and kind == "soft":
        return "hard"
    return apply_network_rules(kind, failure.network_decline_code, failure.network_advice_code)
