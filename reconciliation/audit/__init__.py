"""Checking the log against itself, and everything derived from it against the log."""

from reconciliation.audit.problems import Problem, Verdict
from reconciliation.audit.shard import verify_shard

__all__ = ["Problem", "Verdict", "verify_shard"]
