"""Each merchant's share of one provider's rate limit and connections.

A merchant may exceed its share, but only by using capacity that no other merchant needs.
"""

from collections import Counter, OrderedDict

from domain.core.values import SECOND, Duration, Instant
from domain.routing.traffic import Priority

_ACTIVE_FOR = 2 * SECOND
_MOST_REMEMBERED = 10_000
# How far ahead of its share a merchant may run. Its live payments get the share first.
_HEADROOM: dict[Priority, Duration] = {
    Priority.LIVE: SECOND // 2,
    Priority.UNKNOWN: SECOND // 3,
    Priority.BACKLOG: SECOND // 4,
}


class FairShares:
    """Gives equal shares to the merchants with live payments, and keeps one for a newcomer."""

    def __init__(self, max_connections: int) -> None:
        self.max_connections = max_connections
        self._last_live: OrderedDict[str, Instant] = OrderedDict()
        self._used_until: dict[str, Instant] = {}
        """For each merchant, the time until which its past calls have used up its share."""
        self._in_flight = Counter[str]()

    def is_within_share(self, merchant: str, priority: Priority, now: Instant) -> bool:
        """Whether the merchant has share left. Asking for a live call also marks it as active."""
        last_live = self._last_live
        if priority == Priority.LIVE:
            last_live[merchant] = now
            last_live.move_to_end(merchant)
        while last_live and next(iter(last_live.values())) < now - _ACTIVE_FOR:
            last_live.popitem(last=False)
        return (
            self._used_until.get(merchant, 0) <= now + _HEADROOM[priority]
            and self._in_flight[merchant] * self._shares < self.max_connections
        )

    def charge(self, merchant: str, calls_per_second: float, now: Instant, calls: int = 1) -> None:
        if len(self._used_until) > max(_MOST_REMEMBERED, 2 * self._shares):
            self._used_until = {each: at for each, at in self._used_until.items() if at > now}
        interval = round(calls * SECOND * self._shares / max(calls_per_second, 1))
        self._used_until[merchant] = max(now, self._used_until.get(merchant, 0)) + interval

    def began(self, merchant: str) -> None:
        self._in_flight[merchant] += 1

    def ended(self, merchant: str) -> None:
        self._in_flight[merchant] -= 1
        if not self._in_flight[merchant]:
            del self._in_flight[merchant]

    @property
    def _shares(self) -> int:
        return len(self._last_live) + 1
