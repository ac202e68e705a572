"""The shared circuit breakers of one shard, in memory."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from orchestration.shared_breakers import SharedBreaker


@dataclass(frozen=True)
class MemoryBreakers:
    rows: dict[str, SharedBreaker]
    reach: Callable[[], Awaitable[object]]
    """One way of a round trip, which can fail or hang."""

    async def read(self) -> dict[str, SharedBreaker]:
        await self.reach()
        return dict(self.rows)

    async def replace(self, provider: str, old: SharedBreaker | None, new: SharedBreaker) -> bool:
        await self.reach()
        if is_current := self.rows.get(provider) == old:
            self.rows[provider] = new
        await self.reach()
        return is_current
