"""Protects calls to the fraud vendor with a rate limit, a concurrency limit and breakers."""

from collections.abc import MutableSequence
from dataclasses import dataclass
from typing import Literal

from domain.core.values import MILLISECOND, SECOND, Duration, Instant
from domain.routing.traffic import BreakerState
from orchestration.breaker import Breaker, BreakerRules
from orchestration.ports import Clock
from orchestration.risk.ports import NoScore, Purchase, Vendor

Purpose = Literal["checkout", "rescoring"]

_BURST = SECOND // 4
_LEVEL, _FILLED_AT = range(2)


@dataclass(frozen=True, kw_only=True)
class GateRules:
    deadline: Duration = 300 * MILLISECOND
    rescore_timeout: Duration = 5 * SECOND
    calls_per_second: int = 100
    calls_at_once: int = 100
    """Per purpose, so that slow rescoring takes no connection from checkout."""
    breaker_window: Duration = 30 * SECOND
    breaker_failure_ppm: int = 500_000


class VendorGate:
    def __init__(
        self,
        vendor: Vendor,
        rules: GateRules,
        clock: Clock,
        bucket: MutableSequence[float] | None = None,
    ) -> None:
        """Gates that are given the same `bucket`, of two numbers, share one rate limit."""
        self.rules = rules
        self._vendor = vendor
        self._clock = clock
        breaker = BreakerRules(
            window=rules.breaker_window,
            window_calls=rules.calls_per_second * (rules.breaker_window // SECOND + 1) + 10,
            min_failures=10,
            failure_ppm=rules.breaker_failure_ppm,
            open_first=5 * SECOND,
            open_longest=15 * SECOND,
        )
        # Each purpose has a breaker, since a vendor too slow for checkout can still rescore.
        self._breakers: dict[Purpose, Breaker] = {
            "checkout": Breaker(breaker, rules.deadline),
            "rescoring": Breaker(breaker, rules.rescore_timeout),
        }
        self._in_flight: dict[Purpose, int] = {"checkout": 0, "rescoring": 0}
        # A token bucket, in millionths of a call. Rescoring never takes from its lower half.
        self._capacity = max(2 * SECOND, rules.calls_per_second * _BURST)
        self._bucket = bucket or [self._capacity, 0]
        self._pushed_back_until = 0

    def breaker(self, purpose: Purpose) -> BreakerState:
        return self._breakers[purpose].state(self._clock())

    def spare(self, now: Instant) -> int:
        """How many rescoring calls may begin now."""
        breaker = self._breakers["rescoring"]
        if now < self._pushed_back_until or not breaker.would_admit(now, resend=False):
            return 0
        calls = (self._fill(now) - self._capacity // 2) // SECOND
        room = self.rules.calls_at_once - self._in_flight["rescoring"]
        return max(0, min(calls, room, room if breaker.state(now) == "closed" else 1))

    def enter(self, purpose: Purpose, now: Instant) -> str | None:
        """Take a permit, which `leave` returns. If there is none, return the reason."""
        breaker = self._breakers[purpose]
        if not breaker.would_admit(now, resend=False):
            return "breaker_open"
        if self._in_flight[purpose] >= self.rules.calls_at_once:
            return "pool_full"
        reserved = self._capacity // 2 if purpose == "rescoring" else 0
        if self._fill(now) - SECOND < reserved:
            return "rate_limit"
        self._bucket[_LEVEL] -= SECOND
        self._in_flight[purpose] += 1
        breaker.take_permit(now, resend=False)
        return None

    def leave(
        self, purpose: Purpose, began_at: Instant, now: Instant, result: int | NoScore
    ) -> None:
        self._in_flight[purpose] -= 1
        failed: bool | None = False
        if isinstance(result, NoScore):
            failed = True if result.kind == "outage" else None
            if result.kind == "busy":
                self._pushed_back_until = now + SECOND
        self._breakers[purpose].observe(began_at, now, resend=False, failed=failed)

    async def call(self, purpose: Purpose, purchase: Purchase, within: Duration) -> int | NoScore:
        began_at = self._clock()
        if why := self.enter(purpose, began_at):
            return NoScore(why, "busy")
        result: int | NoScore = _INTERRUPTED
        try:
            result = await self._vendor.score(purchase, within)
        finally:
            self.leave(purpose, began_at, self._clock(), result)
        return result

    def _fill(self, now: Instant) -> int:
        level, filled_at = self._bucket
        level = min(self._capacity, level + max(0, now - filled_at) * self.rules.calls_per_second)
        self._bucket[_FILLED_AT], self._bucket[_LEVEL] = now, level
        return int(level)


_INTERRUPTED = NoScore("interrupted", "busy")
