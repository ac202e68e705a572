"""Responding to a dispute, with evidence or by accepting it. Its money is in `domain.payments`."""
