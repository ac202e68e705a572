"""The fields of a payment intent that depend on a payment method other than a plain card."""

from collections.abc import Mapping

from domain.core.policy import MethodTerms
from domain.core.values import DAY, SECOND
from domain.payments.methods import method_named
from domain.payments.providers import Instruction
from orchestration.checkout_details import BankAccount, CheckoutDetails

_EIGHT_DIGITS = 99_999_999
_REFUND_PERIOD = 180 * DAY

METHODS: Mapping[str, MethodTerms] = {
    "card": MethodTerms(),
    "ideal": MethodTerms(max_amount=_EIGHT_DIGITS, refund_period=_REFUND_PERIOD),
    "bancontact": MethodTerms(max_amount=_EIGHT_DIGITS),
    "sepa_debit": MethodTerms(max_amount=1_000_000, refund_period=_REFUND_PERIOD),
    "apple_pay": MethodTerms(),
    "google_pay": MethodTerms(),
}

_BILLING = "payment_method_data[billing_details]"
_ACCEPTANCE = "mandate_data[customer_acceptance]"
_SHORTEST_DESCRIPTOR = 5

Fields = dict[str, str | int | None]


def with_method(form: Fields, instruction: Instruction, shopper: CheckoutDetails) -> Fields:
    """Turn a card's form into that of the instruction's method. Stripe has our names for them."""
    method, flow = instruction.method, method_named(instruction.method).flow
    # Only this tells a payment's method after a loss, since to Stripe a wallet is a card.
    form = form | {"metadata[method]": method}
    if flow == "card":
        if not (instruction.token or "").startswith("tok_"):
            return form
        token = {"payment_method_data[card][token]": instruction.token}
        return form | {"payment_method": None, "payment_method_data[type]": "card", **token}

    descriptor = instruction.descriptor or ""
    form = {name: value for name, value in form.items() if "[card]" not in name} | {
        "allowed_payment_method_types[0]": method,
        "capture_method": "automatic",
        "error_on_requires_action": None,
        # Only a card's statement has a suffix.
        "statement_descriptor_suffix": None,
        "statement_descriptor": descriptor if len(descriptor) >= _SHORTEST_DESCRIPTOR else None,
    }
    if instruction.token != method:
        return form
    form |= {
        "payment_method": None,
        "payment_method_data[type]": method,
        f"{_BILLING}[name]": shopper.name,
        f"{_BILLING}[email]": shopper.email,
    }
    account = shopper.bank_account
    return form | _debit(account, shopper) if account else form


def _debit(account: BankAccount, shopper: CheckoutDetails) -> Fields:
    fields: Fields = {
        "payment_method_data[sepa_debit][iban]": account.iban,
        f"{_BILLING}[name]": account.account_holder,
        f"{_ACCEPTANCE}[type]": "online" if account.ip_address else "offline",
        f"{_ACCEPTANCE}[accepted_at]": account.accepted_at and account.accepted_at // SECOND,
        f"{_ACCEPTANCE}[online][ip_address]": account.ip_address,
        f"{_ACCEPTANCE}[online][user_agent]": account.user_agent,
    }
    if address := shopper.billing_address:
        parts = {
            "line1": f"{address.street} {address.house_number or ''}".strip(),
            "city": address.city,
            "postal_code": address.postal_code,
            "country": address.country,
        }
        fields |= {f"{_BILLING}[address][{name}]": value for name, value in parts.items()}
    return fields
