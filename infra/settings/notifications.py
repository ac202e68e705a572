"""`[notifications]`: webhooks to merchants."""

from pydantic import Field

from infra.settings.base import Seconds, Section, duration
from orchestration.notifications.deliveries import DeliveryRules


class NotificationSettings(Section):
    allow_private_addresses: bool = False
    """Also allows plain HTTP. Any merchant can then make the service call its own network."""

    timeout_seconds: float = Field(default=10, gt=0, le=60)
    retry_first_seconds: float = Field(default=5, ge=0.01, le=3600)
    retry_for_seconds: Seconds = 3 * 86_400

    calls_per_endpoint: int = Field(default=32, ge=1)
    calls_per_merchant: int = Field(default=64, ge=2)
    calls_per_shard: int = Field(default=256, ge=2)

    note_progress_every_seconds: Seconds = 300
    keep_deliveries_days: int = Field(default=30, ge=1, le=3650)

    def rules(self) -> DeliveryRules:
        return DeliveryRules(
            retry_first=duration(self.retry_first_seconds),
            per_endpoint=self.calls_per_endpoint,
            per_merchant=self.calls_per_merchant,
            overall=self.calls_per_shard,
        )
