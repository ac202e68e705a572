"""Stripe's API v1, as providers alpha and beta speak it."""
