"""What one process of a paired region knows: its role, its lease, and whether the home answers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

from prometheus_client import Gauge

from domain.core.values import SECOND
from domain.recovery.regions import Role
from infra.clock import system_clock
from infra.observability.workers import PROCESS_WORKERS
from infra.processes import SharedNumbers
from infra.regions.paired_shard import PairedShard
from infra.regions.peer import PeerRefusedError, PeerState
from infra.regions.shard_state import ShardState, elapsed, lease_end_of, read_shard_state
from infra.settings.base import duration
from infra.tasks import run_together
from orchestration.ports import UnavailableError

Answer = TypeVar("Answer")

POLL_SECONDS = 0.2
_CATCH_UP_POLL_SECONDS = 0.01
# Several times the interval at which a home renews its lease.
_RENEWAL_SECONDS = 1.0

READERS_WAITING = SharedNumbers(1)
"""It rises while a request to any process of this `serve` waits for the standby's copy."""

_HOME = Gauge("counterfoil_region_is_home", "Whether this region is the home and holds the lease")
_LAG = Gauge("counterfoil_region_lag_seconds", "Since the standby last held all that the home had")


class SharedCall(Generic[Answer]):
    """Concurrent callers share one call, which starts after all of them have asked."""

    def __init__(self, call: Callable[[], Awaitable[Answer]]) -> None:
        self._call = call
        self._lock = asyncio.Lock()
        self._next: asyncio.Task[Answer] | None = None

    def __call__(self) -> Awaitable[Answer]:
        if self._next is None:
            self._next = asyncio.create_task(self._call_next())
            self._next.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asyncio.shield(self._next)

    async def _call_next(self) -> Answer:
        async with self._lock:
            self._next = None
            return await self._call()


class RegionState:
    """Polls the shards and the other region, so that requests can be routed without a query."""

    def __init__(self, shards: Sequence[PairedShard]) -> None:
        self.shards = shards
        self._lease_ends: dict[int, tuple[float, float]] = {}
        """Each shard's stored lease when it was last read, and when that read began."""
        self.peer = shards[0].peer
        self.shard_states: dict[int, ShardState] = {}
        self.refusal: PeerRefusedError | None = None
        """Why the other region refuses this one's calls, if it does."""
        self.refresh = SharedCall(self._refresh)
        self.ask_home = SharedCall(self._ask_home)
        self.home_lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done while the other region is not known to answer as the home."""
        self.home_lost.set_result(None)
        self.home_is_silent = False
        """The home times out rather than refusing connections, so trying it would be slow."""

    @property
    def role(self) -> Role:
        """The first shard's role, because a promotion changes that shard last."""
        if any(own.role == "deposed" for own in self.shard_states.values()):
            return "deposed"
        return self.shard_states[0].role if 0 in self.shard_states else "standby"

    @property
    def holds_lease(self) -> bool:
        """One shard's lease is enough, because a promotion waits for all of them to expire."""
        return any(shard.lease.holds for shard in self.shards)

    @property
    def lag_seconds(self) -> float | None:
        """None until a standby has once held all that the home had."""
        times = [own.current_at or 0 for own in self.shard_states.values()]
        if len(times) < len(self.shards) or not all(times):
            return None
        return max(system_clock() - min(times), 0) / SECOND

    async def run(self) -> None:
        await run_together(
            PROCESS_WORKERS.supervise("region_outlook", self.keep_refreshing),
            PROCESS_WORKERS.supervise("region_heartbeat", self._keep_asking_home),
        )

    async def look_for_lease(self) -> None:
        """A process that has just started, or has stalled, must first see the lease renewed."""
        give_up_at = elapsed() + _RENEWAL_SECONDS
        await self.refresh()
        while not self.holds_lease and elapsed() < give_up_at:
            if not any(own.lease_left for own in self.shard_states.values()):
                return
            await asyncio.sleep(POLL_SECONDS / 4)
            await self.refresh()

    async def catches_up_with(self, home: PeerState, seconds: float) -> bool:
        give_up_at = elapsed() + seconds
        while not all(
            number in self.shard_states and self.shard_states[number].mark.covers(theirs.mark)
            for number, theirs in enumerate(home.shards)
        ):
            if elapsed() > give_up_at:
                return False
            READERS_WAITING.cells[0] += 1
            await asyncio.sleep(_CATCH_UP_POLL_SECONDS)
            await self.refresh()
        return True

    async def _refresh(self) -> None:
        await asyncio.gather(*map(self._refresh_shard, self.shards))

    async def _refresh_shard(self, shard: PairedShard) -> None:
        with suppress(UnavailableError):
            asked_at = elapsed()
            end = await lease_end_of(shard.database)
            own = self.shard_states[shard.number] = await read_shard_state(shard.database)
            last_end, last_asked_at = self._lease_ends.get(shard.number, (end, asked_at))
            self._lease_ends[shard.number] = end, asked_at
            if own.role != "home":
                shard.lease.give_up()
            elif end > last_end:
                # Setting the database's clock back would revive an expired lease. So a renewal
                # counts only if this process saw it, and for one lease length from the previous
                # read.
                most = duration(shard.settings.lease_seconds - (asked_at - last_asked_at))
                shard.lease.extend(asked_at, min(own.lease_left, most))

    async def _ask_home(self) -> PeerState | None:
        state, asked_at = None, elapsed()
        try:
            state, self.refusal = await self.peer.state(), None
        except PeerRefusedError as refusal:
            self.refusal = refusal
        except UnavailableError:
            pass
        if state and state.is_home:
            self.home_is_silent = False
            if self.home_lost.done():
                self.home_lost = asyncio.get_running_loop().create_future()
            return state
        self.home_is_silent = elapsed() - asked_at > self.shards[0].settings.peer_wait_seconds / 2
        if not self.home_lost.done():
            self.home_lost.set_result(None)
        return None

    async def keep_refreshing(self) -> None:
        while True:
            await self.refresh()
            _HOME.set(self.holds_lease)
            lag = self.lag_seconds if self.role == "standby" else 0
            _LAG.set(float("inf") if lag is None else lag)
            await asyncio.sleep(POLL_SECONDS)

    async def _keep_asking_home(self) -> None:
        while True:
            if self.role != "home":
                await self.ask_home()
            await asyncio.sleep(POLL_SECONDS)
