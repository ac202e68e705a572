"""Per-merchant limits in one `serve`: a request rate, and a number of requests in flight.

A rate limit alone is not enough. When the writer or a provider slows down, requests pile up even at
a permitted rate, and would fill the queue that all merchants share.
"""

from array import array
from typing import Literal

from infra.processes import MAX_PROCESSES, PROCESSES, SharedNumbers
from infra.settings.limits import LimitSettings

Excess = Literal["rate_limited", "too_many_in_flight"]

_FIRST_SWEEP_AT = 10_000

# An allowance is a row of numbers. It ends with a count of requests in flight for each process.
_KEY, _TOKENS, _COUNTED_AT, _FULL_AT, _IN_FLIGHT = range(5)
_ROWS = 2**15
_ROWS_TO_SEARCH = 64
_TABLE = SharedNumbers(_ROWS * (_IN_FLIGHT + MAX_PROCESSES))
"""The allowances of a `serve` that has several processes, as a hash table."""


def _is_as_new(row: "memoryview[float]", now: float) -> bool:
    return now >= row[_FULL_AT] and not any(row[_IN_FLIGHT:])


def _shared_row(key: float, now: float) -> "memoryview[float] | None":
    """Find the key's row, or take over an idle one. None if the table is too full."""
    width, idle = _IN_FLIGHT + PROCESSES.count, None
    for place in range(int(key), int(key) + _ROWS_TO_SEARCH):
        row = _TABLE.cells[place % _ROWS * width :][:width]
        if row[_KEY] == key:
            return row
        if idle is None and _is_as_new(row, now):
            idle = row
        if not row[_KEY]:
            break
    return idle


class Allowance:
    """A token bucket, and a count of the requests that have not ended.

    Two processes that take a token in the same microsecond may take the same one.
    """

    __slots__ = (
        *("_burst", "_burst_seconds", "_in_flight", "_key", "_row"),
        *("most_in_flight", "per_second"),
    )

    def __init__(
        self, per_second: int, burst_seconds: float, most_in_flight: int, now: float, key: int = 1
    ) -> None:
        """The allowances that processes of one `serve` make with one `key` are the same one."""
        self.per_second = per_second
        self.most_in_flight = most_in_flight
        self._burst, self._burst_seconds, self._key = per_second * burst_seconds, burst_seconds, key
        row = _shared_row(key, now) if PROCESSES.count > 1 else None
        self._row = row = row or memoryview(array("d", [0] * (_IN_FLIGHT + PROCESSES.count)))
        self._in_flight = row[_IN_FLIGHT:]
        if row[_KEY] != key:
            row[_FULL_AT] = now + burst_seconds
            row[_TOKENS], row[_COUNTED_AT], row[_KEY] = self._burst, now, key

    @property
    def has_its_row(self) -> bool:
        """False once another merchant has taken the row over, which it does only when idle."""
        return self._row[_KEY] == self._key

    def enter(self, now: float) -> Excess | None:
        """A refused request costs nothing, so a merchant that keeps trying still gets its rate."""
        row = self._row
        if sum(self._in_flight) >= self.most_in_flight:
            return "too_many_in_flight"
        # Another process may have counted since this one read the clock.
        now = max(now, counted_at := row[_COUNTED_AT])
        tokens = row[_TOKENS] + (now - counted_at) * self.per_second
        if tokens < 1:
            return "rate_limited"
        row[_COUNTED_AT], row[_TOKENS] = now, (tokens if tokens < self._burst else self._burst) - 1
        row[_FULL_AT] = now + self._burst_seconds
        self._in_flight[PROCESSES.number] += 1
        return None

    def leave(self, _: object = None) -> None:
        self._in_flight[PROCESSES.number] -= 1

    def is_as_new(self, now: float) -> bool:
        return _is_as_new(self._row, now)


class Limiter:
    """Keeps an `Allowance` for each merchant's reads and another for its writes."""

    def __init__(self, settings: LimitSettings) -> None:
        self._settings = settings
        self._allowances: dict[tuple[str, bool], Allowance] = {}
        self._sweep_at = _FIRST_SWEEP_AT
        self.connections = settings.connections
        """How many connections `serve` can hold. The limit on open files may lower it."""

    def __len__(self) -> int:
        return len(self._allowances)

    def allowance(self, merchant: str, writes: bool, now: float) -> Allowance:
        """Reads are limited separately, so that runaway polling does not block payments."""
        known = self._allowances.get((merchant, writes))
        return known if known and known.has_its_row else self._new(merchant, writes, now)

    def _new(self, merchant: str, writes: bool, now: float) -> Allowance:
        if len(self._allowances) >= self._sweep_at:
            # An idle allowance equals a new one, so dropping it only frees memory.
            self._allowances = {k: a for k, a in self._allowances.items() if not a.is_as_new(now)}
            self._sweep_at = max(_FIRST_SWEEP_AT, 2 * len(self._allowances))
        limits = self._settings.of(merchant)
        rate = limits.writes_per_second if writes else limits.reads_per_second
        most = limits.writes_in_flight if writes else limits.reads_in_flight
        # Each request in flight occupies a connection, so no merchant may take most of them.
        most = min(most, self.connections // 3)
        # Forked processes hash alike, and a number in the table holds 53 bits.
        key = hash((merchant, writes)) % 2**52 + 1
        made = Allowance(rate, limits.burst_seconds, most, now, key)
        self._allowances[merchant, writes] = made
        return made
