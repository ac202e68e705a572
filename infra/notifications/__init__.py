"""Webhooks to merchants: their queue, their signatures, and the way out."""
