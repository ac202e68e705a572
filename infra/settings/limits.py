"""`[limits]`: rate and concurrency limits for each merchant, in each `serve`."""

from typing import Annotated

from pydantic import Field

from infra.settings.base import Section

Count = Annotated[int, Field(ge=1, le=1_000_000_000)]


class MerchantLimits(Section):
    writes_per_second: Count = 2_500
    reads_per_second: Count = 10_000
    # This allows 1,000 payments a second that each wait for an unresponsive provider, and is still
    # less than a third of the writer's queue.
    writes_in_flight: Count = 3_000
    reads_in_flight: Count = 1_000
    burst_seconds: float = Field(default=2, ge=1, le=3_600)


class LimitSettings(MerchantLimits):
    connections: int = Field(default=16_000, ge=16, le=1_000_000)
    """The limit for all clients together. Beyond it, the longest idle connection is closed."""
    merchants: dict[Annotated[str, Field(pattern="^mer_[0-9a-f]{12}$")], MerchantLimits] = {}

    def of(self, merchant: str) -> MerchantLimits:
        """A merchant's limits: its own overrides, with the general limits for the rest."""
        own = self.merchants.get(merchant)
        return self.model_copy(update=own.model_dump(exclude_unset=True)) if own else self
