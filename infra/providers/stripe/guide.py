"""Setup instructions for a Stripe account, using the labels of its Dashboard."""

from infra.providers.guide import Guide

_CREDENTIALS = (
    "Under Developers > API keys, take this account's secret test key, or a restricted key that "
    "writes payment intents, setup intents and refunds, and reads charges, disputes and events."
)

GUIDE = Guide(
    events={
        "authorize": "payment_intent.amount_capturable_updated",
        "capture": "payment_intent.succeeded",
        "paid": "payment_intent.succeeded",
        "refund": "refund.created",
        "void": "payment_intent.canceled",
        "card setup": "setup_intent.succeeded",
        "decline": "payment_intent.payment_failed",
    },
    setup_faults={"credentials": _CREDENTIALS, "permissions": _CREDENTIALS},
    errors={"amount_too_small": "Give a larger --amount."},
    endpoint=(
        "Under Developers > Webhooks, add a destination for your own account's snapshot events "
        "that points to https://YOUR-HOST{path}. If there is one, look at its failed deliveries."
    ),
    event_types="Under Developers > Webhooks, add {event} to the destination's events.",
    secret="Under Developers > Webhooks, reveal the destination's signing secret.",
    enable_method="Under Settings > Payments > Payment methods, turn the method on.",
    test_iban="AT611904300234573201",
    wallet_token="tok_visa",
    disputes="Under Developers > API keys, let a restricted key write disputes and files.",
    three_d_secure="Under Radar > Rules, see that no rule blocks the 3-D Secure test card.",
)
