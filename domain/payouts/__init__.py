"""Paying merchants: their payouts, their bank details, and the batches that go to the bank."""
