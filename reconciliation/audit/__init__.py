"""Checking the log against itself, and everything derived from it against the log."""

from infra.reading.chains import Problem
from reconciliation.audit.records import Verdict, last_verification, standing_findings
from reconciliation.audit.shard import verify_shards

__all__ = ["Problem", "Verdict", "last_verification", "standing_findings", "verify_shards"]
