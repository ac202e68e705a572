"""Keeps the circuit breakers of a region's processes in step, through any shard that answers.

Payments consult only the breaker in memory. A few times a second, each process stores a change that
it has made, and adopts a newer one. One process at a time has the turn to probe a provider.
"""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from domain.core.values import MILLISECOND, SECOND, Instant
from orchestration.breaker import Breaker, BreakerChange
from orchestration.ports import Clock, UnavailableError
from orchestration.traffic import TrafficControl

_EXCHANGE_SECONDS = 0.3
# A store that has been silent for this long is backed up by the next one.
_SILENT = 700 * MILLISECOND
_TURN = 2 * SECOND


class SharedBreaker(NamedTuple):
    change: BreakerChange = BreakerChange()
    prober: str = ""
    """The process that may probe, until `turn_ends_at`."""
    turn_ends_at: Instant = 0
    next_prober: str = ""
    """A process that has a call to make, and waits for the turn."""


class BreakerStore(Protocol):
    async def read(self) -> Mapping[str, SharedBreaker]: ...

    async def replace(self, provider: str, old: SharedBreaker | None, new: SharedBreaker) -> bool:
        """Returns False, and stores nothing, if another process has replaced `old`."""


class SharedBreakers:
    """One process's side of the exchange. While no store answers, its breakers work alone."""

    def __init__(
        self,
        traffic: TrafficControl,
        clock: Clock,
        is_standby: Callable[[], bool] = lambda: False,
        name: str = "",
    ) -> None:
        self.stores: list[BreakerStore] = []
        self._traffic = traffic
        self._clock = clock
        self._is_standby = is_standby
        self._name = name or secrets.token_hex(8)
        self._answered_at: dict[int, float] = defaultdict(lambda: float("-inf"))

    async def load(self) -> None:
        """Reads every store, since the last change may have been made while the first was down."""

        async def load_from(number: int) -> None:
            with suppress(UnavailableError):
                for provider, stored in (await self._read(number)).items():
                    self._traffic.adopt(provider, stored.change, self._clock(), is_news=False)

        await asyncio.gather(*map(load_from, range(len(self.stores))))
        for breaker in self._traffic.breakers().values():
            breaker.may_probe_until = 0

    async def run(self) -> None:
        # Each exchange is a task, so that a store that hangs does not keep the next from its work.
        running: dict[int, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                for number in range(len(self.stores)):
                    if number not in running or running[number].done():
                        running[number] = tasks.create_task(self.exchange(number))
                    if self._silence(number) < _SILENT:
                        break
                if self._are_lost(len(self.stores)):
                    for breaker in self._traffic.breakers().values():
                        breaker.may_probe_until = None
                await asyncio.sleep(_EXCHANGE_SECONDS)

    async def exchange(self, number: int) -> None:
        with suppress(UnavailableError):
            found = await self._read(number)
            for provider, breaker in self._traffic.breakers().items():
                await self._exchange_one(number, provider, breaker, found.get(provider))

    async def _read(self, number: int) -> Mapping[str, SharedBreaker]:
        found = await self.stores[number].read()
        self._answered_at[number] = asyncio.get_running_loop().time()
        return found

    def _silence(self, number: int) -> float:
        return (asyncio.get_running_loop().time() - self._answered_at[number]) * SECOND

    def _are_lost(self, stores: int) -> bool:
        """Whether this many stores have been silent for so long that their turns have ended."""
        return all(self._silence(number) > _TURN for number in range(stores))

    async def _exchange_one(
        self, number: int, provider: str, breaker: Breaker, stored: SharedBreaker | None
    ) -> None:
        now, old = self._clock(), stored or SharedBreaker()
        self._traffic.adopt(provider, old.change, now)
        if self._is_standby() and breaker.state(now) != "closed":
            # It calls no provider, so nothing else would close a breaker from its time as home.
            self._traffic.adopt(provider, BreakerChange(breaker.change.number + 1), now)
        new, gives_turns = old._replace(change=breaker.change), self._are_lost(number)
        if gives_turns and breaker.state(now) != "closed":
            new = self._next_turn(new, breaker, now)
        if gives_turns and new.prober != self._name:
            breaker.may_probe_until = 0
        is_stored = new == old or await self.stores[number].replace(provider, stored, new)
        if gives_turns and is_stored and new.prober == self._name:
            breaker.may_probe_until = new.turn_ends_at

    def _next_turn(self, shared: SharedBreaker, breaker: Breaker, now: Instant) -> SharedBreaker:
        left, me = shared.turn_ends_at - now, self._name
        # A turn that is too long was given under a clock that has since been set back.
        if shared.prober != me and 0 < left <= 2 * _TURN:
            asks = breaker.wants_to_probe(now) and not shared.next_prober
            return shared._replace(next_prober=me) if asks else shared
        if shared.prober == me and left > _TURN // 2:
            return shared
        waiting = "" if shared.next_prober == me else shared.next_prober
        if shared.prober == me and waiting and not breaker.is_probing(now):
            return SharedBreaker(shared.change, waiting, now + _TURN)
        return SharedBreaker(shared.change, me, now + _TURN, waiting)
