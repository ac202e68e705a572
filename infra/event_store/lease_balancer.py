"""Balances the shards' leases across the serving processes.

Each process records in the first shard how many leases it holds. A process with two more than
another gives one up. So does one with one more, if its `serve` has two more than the other's, since
they may be on different machines. All but the least loaded wait before taking a free lease. Neither
safety nor failover depends on this: if the first shard is down, leases just stay uneven.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from infra.event_store.shard import POLL_SECONDS, Shard
from infra.observability.workers import PROCESS_WORKERS
from infra.postgres.database import Database
from infra.processes import PROCESSES
from orchestration.ports import UnavailableError

_BEAT_SECONDS = 0.5
# Longer than it takes a process with too few leases to notice a free one.
_TAKEOVER_DELAY_SECONDS = 0.75
_SIBLING_DELAY_SECONDS = 2.0
_SETTLING_SECONDS = 1.5
_LONGEST_POLL_SECONDS = 1.0

_BEAT = """
WITH own AS (
    INSERT INTO processes SELECT %(id)s, %(leases)s, now() + %(lease)s WHERE %(able)s
    ON CONFLICT (id) DO UPDATE SET leases = excluded.leases, until = excluded.until
), gone AS (
    DELETE FROM processes WHERE id IN (
        SELECT id FROM processes WHERE until < now() - interval '1 hour' AND id <> %(id)s
        FOR UPDATE SKIP LOCKED
    )
)
SELECT leases, id FROM processes WHERE until > now() AND id <> %(id)s
"""


class LeaseBalancer:
    def __init__(self, house: Database, lease: timedelta) -> None:
        self._house = house
        self._lease = max(lease, timedelta(seconds=4 * _BEAT_SECONDS))
        self._id = f"{PROCESSES.name or secrets.token_hex(8)}-{PROCESSES.number:02}"
        self._others: list[tuple[int, str]] = []
        self.shards: Sequence[Shard] = ()

    def share(self) -> float:
        """The fraction of the shards that this process writes. Across processes it sums to at most
        1.
        """
        return len(self._held()) / len(self.shards)

    def takeover_delay(self, shard: int) -> float:
        """For how many seconds this process should leave a shard's free lease to others."""
        if not self._others:
            # The processes of one `serve` start together, so each has shards to take first.
            return 0.0 if shard % PROCESSES.count == PROCESSES.number else _SIBLING_DELAY_SECONDS
        *others, own = self._loads()
        return _TAKEOVER_DELAY_SECONDS if min(others)[:2] < own[:2] else 0.0

    def poll_seconds(self) -> float:
        """How long to wait between looks at a lease that another process holds.

        Every process watches every shard. While the leases are even they share that work, so that
        a shard is looked at about as often among many processes as among two.
        """
        leases = [each for each, _, _ in self._loads()]
        if sum(leases) != len(self.shards) or max(leases) - min(leases) > 1:
            return POLL_SECONDS
        return min(POLL_SECONDS * max(1, len(self._others)), _LONGEST_POLL_SECONDS)

    async def run(self) -> None:
        await PROCESS_WORKERS.supervise("spreader", self._keep_balancing)

    async def _keep_balancing(self) -> None:
        while True:
            try:
                await self._beat()
                if surplus := self._surplus():
                    await surplus.give_up()
                    await asyncio.sleep(_SETTLING_SECONDS)
            except UnavailableError:
                self._others = []
            await asyncio.sleep(_BEAT_SECONDS)

    async def leave(self) -> None:
        self._others = []
        with suppress(UnavailableError):
            async with self._house.pooled(1.0) as connection:
                await connection.execute("DELETE FROM processes WHERE id = %s", [self._id])

    def _held(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.is_holder]

    async def _beat(self) -> None:
        own = {"id": self._id, "leases": len(self._held()), "lease": self._lease}
        # A process that cannot reach a shard stays unlisted, or it would keep being offered that
        # lease.
        able = all(shard.is_reachable for shard in self.shards)
        self._others = await self._house.fetch_all(_BEAT, own | {"able": able})

    def _loads(self) -> list[tuple[int, int, str]]:
        """Each process's leases, those of its `serve`, and its id. This one's come last."""
        processes, by_serve = [*self._others, (len(self._held()), self._id)], Counter[str]()
        for leases, name in processes:
            by_serve[name.partition("-")[0]] += leases
        return [(leases, by_serve[name.partition("-")[0]], name) for leases, name in processes]

    def _surplus(self) -> Shard | None:
        loads = self._loads()
        # If the counts do not add up, a lease is changing hands or a listed process has died.
        settled = sum(leases for leases, _, _ in loads) == len(self.shards)
        own = loads[-1]
        has_more = (own[0] - 1, own[1] - 1) > min(loads)[:2]
        return self._held()[-1] if settled and own == max(loads) and has_more else None
