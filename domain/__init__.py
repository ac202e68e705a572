"""Aggregates, events, money and decisions. No I/O and no clock."""
