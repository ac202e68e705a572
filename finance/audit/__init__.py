"""Verifies the event log's integrity, and that everything derived from it agrees with it."""
