"""Adyen's Checkout API."""

from infra.providers.adyen.adapter import Adyen as connect
from infra.providers.adyen.reports import WEBHOOK_TYPES

__all__ = ["WEBHOOK_TYPES", "connect"]
