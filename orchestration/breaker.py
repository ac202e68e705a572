"""A circuit breaker for one dependency. It counts outages, but not declines or rejections."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from domain.core.ids import PPM
from domain.core.values import MINUTE, SECOND, Duration, Instant
from domain.routing.traffic import BreakerState


@dataclass(frozen=True, kw_only=True)
class BreakerRules:
    window: Duration = 30 * SECOND
    window_calls: int = 100
    """Under heavy traffic only this many recent calls count, so an outage shows at once."""
    min_failures: int = 5
    """Under light traffic the window stretches to this many calls, so an outage still shows."""
    failure_ppm: int = 500_000
    open_first: Duration = 10 * SECOND
    open_longest: Duration = 2 * MINUTE
    probes: int = 3
    ramp: Duration = MINUTE
    forgiven_after: Duration = 10 * MINUTE
    """A breaker that trips again within this time stays open twice as long, to stop flapping."""


class BreakerChange(NamedTuple):
    """A breaker's last opening or closing. Of two, the greater is the newer."""

    number: int = 0
    at: Instant = 0
    is_open: bool = False
    open_for: Duration = 0


class Breaker:
    def __init__(self, rules: BreakerRules, call_timeout: Duration) -> None:
        self.configure(rules, call_timeout)
        self.change = BreakerChange()
        self.may_probe_until: Instant | None = None
        """The end of this process's turn to probe. None if it shares the breaker with no other."""
        self._refused_at: Instant = 0
        self._calls: deque[tuple[Instant, bool]] = deque()
        self._failures = 0
        self._changed_at: Instant = 0
        self._open_until: Instant | None = None
        # Resends have their own probe slot. A provider can replay a stored 500 to them for days,
        # which would otherwise crowd out the probes that could close the breaker.
        self._next_probe_at: dict[bool, Instant] = {}
        self._good_probes = 0

    def configure(self, rules: BreakerRules, call_timeout: Duration) -> None:
        self._rules = rules
        self._call_timeout = call_timeout

    def apply(self, change: BreakerChange, now: Instant) -> None:
        # Another process's clock may be ahead.
        self.change, self._changed_at = change, min(change.at, now)
        self._open_until = self._changed_at + change.open_for if change.is_open else None
        self._good_probes = self._failures = 0
        self._next_probe_at.clear()
        self._calls.clear()

    def state(self, now: Instant) -> BreakerState:
        if self._open_until is None:
            return "closed"
        return "open" if now < self._open_until else "half_open"

    def would_admit(self, now: Instant, *, resend: bool) -> bool:
        if self._open_until is None:
            return True
        return now >= max(self._open_until, self._next_probe_at.get(resend, 0))

    def has_turn(self, now: Instant) -> bool:
        """Whether this process may make a call that the breaker admits. If not, it asks to."""
        if self._open_until is None or self.may_probe_until is None or now < self.may_probe_until:
            return True
        self._refused_at = now
        return False

    def wants_to_probe(self, now: Instant) -> bool:
        return now - self._refused_at < SECOND

    def is_probing(self, now: Instant) -> bool:
        """Whether a probe is out, or has just come back. Resends alone could go on for days."""
        return now < self._next_probe_at.get(False, 0) + SECOND

    def take_permit(self, now: Instant, *, resend: bool) -> None:
        if self._open_until is not None:
            # The slot is freed by time, so that a probe that is never sent does not keep it.
            self._next_probe_at[resend] = now + self._call_timeout

    def return_permit(self, taken_at: Instant, *, resend: bool) -> None:
        if self._next_probe_at.get(resend) == taken_at + self._call_timeout:
            del self._next_probe_at[resend]

    def observe(
        self, began_at: Instant, now: Instant, *, resend: bool, failed: bool | None
    ) -> None:
        """Count a call's result. `failed` is None for an inconclusive one, such as a 429."""
        if began_at < self._changed_at:
            return
        if self._open_until is None:
            if failed is not None:
                self._count(now, failed)
        elif failed and now < self._open_until:
            self._good_probes = 0
        elif failed:
            self._trip(now)
        elif failed is None:
            self._next_probe_at[resend] = now + SECOND
        else:
            self._next_probe_at[resend] = now
            self._good_probes += 1
            if self._good_probes >= self._rules.probes:
                last = self.change
                self.apply(BreakerChange(last.number + 1, now, False, last.open_for), now)

    def _count(self, now: Instant, failed: bool) -> None:
        rules, calls = self._rules, self._calls
        calls.append((now, failed))
        self._failures += failed
        while len(calls) > rules.min_failures and (
            len(calls) > rules.window_calls or calls[0][0] < now - rules.window
        ):
            self._failures -= calls.popleft()[1]
        enough = self._failures >= rules.min_failures
        if failed and enough and self._failures * PPM >= rules.failure_ppm * len(calls):
            self._trip(now, is_forgiven=now - self._changed_at > rules.forgiven_after)

    def _trip(self, now: Instant, *, is_forgiven: bool = False) -> None:
        rules, last = self._rules, self.change
        doubled = 0 if is_forgiven else 2 * last.open_for
        open_for = min(max(rules.open_first, doubled), rules.open_longest)
        self.apply(BreakerChange(last.number + 1, now, True, open_for), now)
