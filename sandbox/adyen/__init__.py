"""Adyen's Checkout API v72, as provider gamma speaks it."""
