"""Setup instructions for an Adyen account, using the labels of its Customer Area."""

from infra.providers.guide import Guide

_CREDENTIALS = (
    "Under Developers > API credentials, check the API key, that it has the Checkout webservice "
    "role, and that it may use this merchant account. `account` is the merchant account's name, "
    "not the company's."
)
_METHODS = (
    "Under Settings > Payment methods, add Visa to this merchant account, for this currency "
    "and country."
)


def _additional(setting: str, of_webhook: str | None = None) -> str:
    fix = f'Switch on "{setting}" under Developers > Additional data'
    if of_webhook:
        return f'{fix}, and "{of_webhook}" under Developers > Webhooks > Additional settings.'
    return f"{fix}. A webhook has no setting for it, so ask Adyen if only the webhook lacks it."


GUIDE = Guide(
    events={
        "authorize": "AUTHORISATION",
        "capture": "CAPTURE",
        "paid": "AUTHORISATION",
        "refund": "REFUND",
        "void": "CANCELLATION",
        "card setup": "AUTHORISATION",
        "decline": "AUTHORISATION",
    },
    setup_faults={
        "credentials": _CREDENTIALS,
        "permissions": _CREDENTIALS,
        "payment_method": _METHODS,
    },
    errors={
        "138": "Give a --currency that Adyen takes.",
        **dict.fromkeys(
            ("20", "22"), "A risk rule refused the test card. Relax it under Risk > Risk profiles."
        ),
    },
    endpoint=(
        "Under Developers > Webhooks, add a Standard webhook with the method JSON that points "
        "to https://YOUR-HOST{path}, includes this merchant account and is enabled. If there is "
        "one, look at its failed deliveries: one failure holds back every later event."
    ),
    event_types="Under Developers > Webhooks, select {event} among the webhook's events.",
    secret="Under Developers > Webhooks, generate an HMAC key in the webhook's Security section.",
    enable_method="Under Settings > Payment methods, add the method to this merchant account.",
    test_iban="NL13TEST0123456789",
    disputes='Under Developers > API credentials, add the role "API dispute management".',
    three_d_secure=(
        "Have Adyen enable 3D Secure for this merchant account, and see that no Dynamic 3D "
        "Secure rule switches it off."
    ),
    details={
        "authentication": _additional("3D Secure Result", "Include 3D Secure Result"),
        "network_transaction_id": _additional("Network transaction reference"),
        "saved_token": _additional("Recurring details"),
        "network_code": _additional("Raw acquirer result", "Add Raw Acquirer Result"),
    },
    declined_card={"holderName": "DECLINED : 05 : Do not honor"},
    customer="counterfoil-certify",
)
