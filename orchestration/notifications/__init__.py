"""Delivering webhooks to merchants: when, and how many at once."""
