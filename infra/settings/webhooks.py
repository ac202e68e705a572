"""`[webhooks]`: what providers send us."""

from pydantic import Field

from infra.settings.base import Seconds, Section, duration
from orchestration.webhooks.examiner import RetryRules


class WebhookSettings(Section):
    retries: int = Field(default=8, ge=0, le=12)
    retry_first_seconds: float = Field(default=1, gt=0, le=3600)
    outage_patience_seconds: Seconds = 3 * 86_400
    concurrent_reads: int = Field(default=16, ge=1)

    def retry_rules(self) -> RetryRules:
        return RetryRules(
            retries=self.retries,
            retry_first=duration(self.retry_first_seconds),
            outage_patience=duration(self.outage_patience_seconds),
            concurrent_reads=self.concurrent_reads,
        )
