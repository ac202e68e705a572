"""Stripe's PaymentIntents API."""

from infra.providers.stripe.adapter import Stripe as connect
from infra.providers.stripe.webhooks import WEBHOOK_TYPES

__all__ = ["WEBHOOK_TYPES", "connect"]
