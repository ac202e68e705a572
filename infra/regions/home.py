"""The writer's lease at the home, which adds the region's lease and replication to Kafka.

The writer releases a batch when `confirm` returns. That is only when Kafka has the batch, or the
witness has recorded that it may not, and the region's lease still holds.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import structlog
from eventsourcing.persistence import StoredEvent
from prometheus_client import Gauge

from domain.recovery.regions import Exposure, Renewal, ShardPosition, renew_at_witness
from infra.event_store.postgres import PostgresLease
from infra.event_store.rows import Head, Row
from infra.event_store.store import FencedError, Loaded
from infra.observability.workers import PROCESS_WORKERS
from infra.regions.paired_shard import PairedShard
from infra.regions.replication_batches import ReplicationBatchRelay
from infra.regions.shard_state import Lease, depose, elapsed
from infra.regions.tables import pack, set_triggers
from infra.settings.base import duration
from infra.tasks import end_tasks
from orchestration.ports import UnavailableError

log = structlog.get_logger()

_RENEWALS_PER_LEASE = 5
_LONGEST_REST_SECONDS = 0.3
_CATCH_UP_SECONDS = 1.0
_SECOND_OPINION_SECONDS = 0.3
# When one of its tasks crashes the term ends, and the next term starts them all again.
_WORKER = "region_home"

_EXPOSED = Gauge(
    "counterfoil_region_exposed", "Whether the home releases what Kafka does not have", ["shard"]
)


class _Answer(NamedTuple):
    position: int
    """The end of the log, as far as the grantor knows."""
    renews: bool = True


_Ask = Callable[[], Awaitable[_Answer]]


class HomeLease:
    """Wraps a `PostgresLease`. It renews the region's lease and publishes what is committed."""

    def __init__(self, inner: PostgresLease, shard: PairedShard) -> None:
        self._inner = inner
        self._shard = shard
        self._settings = shard.settings
        self.epoch, self.position = inner.epoch, inner.position
        self._witness = shard.witness()
        self._relay = shard.relay()
        self._batches = ReplicationBatchRelay(
            shard.database, shard.publisher(), shard.batches_topic(self.epoch), shard.sealer()
        )
        self._released = ShardPosition()
        self._exposure = Exposure(ShardPosition(inner.position))
        self._reporting = asyncio.Lock()
        self._count = itertools.count(1)
        self._tasks: list[asyncio.Task[Any]] = []
        self._granted = False
        # `shard.lease` also depends on the database's clock, which can be set back. This does not.
        self._lease = Lease()
        self._troubles: dict[str, str] = {}
        self._ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def begin(self) -> None:
        """Start renewing. Raises unless this region is still the home and its log is complete."""
        database = self._shard.database
        PROCESS_WORKERS.expect(_WORKER)
        await database.query(set_triggers, database.schema, at_home=True)
        self._exposure = Exposure(ShardPosition(self.position, await pack(database)))
        first = [asyncio.create_task(self._ask(*each)) for each in self._grantors().items()]
        self._tasks += first
        # Wait briefly for the second answer: it may know of a later epoch or a longer log.
        await asyncio.wait(first, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(first, timeout=_SECOND_OPINION_SECONDS if self._granted else None)
        known = [each for task in first if task.done() and (each := task.result()) is not None]
        if self._ended.done():
            raise FencedError(self._ended.result())
        if not known:
            raise FencedError(f"Nobody renews the lease: {' '.join(self._troubles.values())}")
        if max(known) > self.position:
            await self._give_up_lease()
            raise FencedError(
                f"The log ends at {self.position:,}, but {max(known):,} events were released: "
                "this database was restored or has lost its end. Promote the standby."
            )
        work: list[Coroutine[Any, Any, None]] = [
            self._keep_relaying(),
            self._batches.keep_packing(self._inner.term),
            self._batches.keep_publishing(),
            self._watch_stream(),
            *itertools.starmap(self._keep_asking, self._grantors().items()),
        ]
        self._tasks += map(asyncio.create_task, work)
        for task in self._tasks:
            task.add_done_callback(self._task_ended)

    def load(self, streams: Collection[str]) -> Coroutine[Any, Any, Loaded]:
        return self._inner.load(streams)

    def prefetch(self, streams: Collection[str]) -> Coroutine[Any, Any, Loaded]:
        return self._inner.prefetch(streams)

    def heads(self, books: Collection[str]) -> Coroutine[Any, Any, dict[str, Head]]:
        return self._inner.heads(books)

    async def save_snapshots(self, snapshots: Sequence[StoredEvent]) -> None:
        await self._inner.save_snapshots(snapshots)

    async def append(self, rows: Iterable[Row]) -> None:
        rows = list(rows)
        await self._inner.append(rows)
        self._relay.offer(rows)

    async def check_fence(self) -> None:
        await self._inner.check_fence()

    async def confirm(self, position: int) -> None:
        await self._release(ShardPosition(position))

    async def renew(self) -> None:
        await self._inner.renew()
        self._check_lease()

    async def replicate_tables(self) -> None:
        packed = self._batches.packed()
        either: list[asyncio.Future[Any]] = [packed, self._ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        self._check_lease()
        await self._release(ShardPosition(0, packed.result()))

    async def end(self) -> None:
        self._end("The writer has lost its lease.")
        for task in self._tasks:
            task.cancel()
        await self._inner.end()
        await end_tasks(self._tasks)
        # The next lease holder reports this metric from now on.
        _EXPOSED.labels(self._shard.number).set(0)
        await self._witness.aclose()

    @property
    def _streamed(self) -> ShardPosition:
        return ShardPosition(self._relay.published, self._batches.published)

    async def _release(self, mark: ShardPosition) -> None:
        if not self._exposure.may_release(mark, self._streamed):
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.stream_wait_seconds):
                    await self._relay.reached(mark.position)
                    await self._batches.reached(mark.batch)
        if not self._exposure.may_release(mark, self._streamed):
            self._check_lease()
            await self._ask("witness", partial(self._report, needed=mark))
            if not self._exposure.may_release(mark, self._streamed):
                raise UnavailableError("Neither Kafka nor the witness can be reached.")
        self._check_lease()
        self._exposure = self._exposure.releasing(mark)
        self._released = self._released.join(mark)

    def _check_lease(self) -> None:
        if self._ended.done():
            raise FencedError(self._ended.result())
        if not (self._lease.holds and self._shard.lease.holds):
            raise FencedError("This region's lease has lapsed.")

    async def _keep_relaying(self) -> None:
        while True:
            with suppress(UnavailableError):
                await self._relay.run()
            await asyncio.sleep(0.1)

    async def _watch_stream(self) -> None:
        """Once Kafka has nearly caught up, go back to waiting for it before each release."""
        while self._settings.mode == "protected":
            owed, was_alone = self._exposure.owed, self._exposure.alone
            await asyncio.sleep(0.2)
            if was_alone and self._streamed.covers(owed):
                async with self._reporting:
                    self._exposure = self._exposure.waiting_again()
                log.info("stream_caught_up")
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CATCH_UP_SECONDS):
                        await self._relay.reached(self._exposure.owed.position)
                        await self._batches.reached(self._exposure.owed.batch)
                await self._ask("witness", self._report)

    def _grantors(self) -> dict[str, _Ask]:
        return {"witness": self._report, "standby": self._ask_standby}

    async def _keep_asking(self, name: str, ask: _Ask) -> None:
        rest = min(self._settings.lease_seconds / _RENEWALS_PER_LEASE, _LONGEST_REST_SECONDS)
        while True:
            await asyncio.sleep(rest)
            await self._ask(name, ask)

    async def _ask(self, name: str, ask: _Ask) -> int | None:
        """Renew the lease. Returns the log position that the grantor knows of, if it answers."""
        try:
            asked_at = elapsed()
            (asked_at_database,) = await self._inner.query_under_lease("SELECT clock_timestamp()")
            known, renews = await ask()
            if renews:
                await self._extend_lease(asked_at, asked_at_database)
        except UnavailableError as error:
            if name not in self._troubles and self._granted:
                log.warning("lease_not_renewed", by=name, why=str(error))
            self._troubles[name] = str(error)
            return None
        self._troubles.pop(name, None)
        self._granted = True
        return known

    def _renewal(self) -> Renewal:
        lease, stamp = duration(self._settings.lease_seconds), (self._inner.term, next(self._count))
        return Renewal(self.epoch, self._shard.name, lease, stamp, self._released)

    async def _report(self, needed: ShardPosition | None = None) -> _Answer:
        async with self._reporting:
            stuck = needed is not None and not self._streamed.covers(needed)
            alone = stuck or self._settings.mode == "async"
            exposed = self._exposure.exposure(self._streamed, wants_to_go_alone=alone)
            renewal = self._renewal()._replace(exposed=exposed)
            record = await self._witness.change(partial(renew_at_witness, renewal=renewal))
            if record is None:
                raise UnavailableError("The witness has no record: run `counterfoil region pair`.")
            if not record.is_of(renewal):
                await self._yield_to(record.epoch)
                raise UnavailableError(f"The witness has {record.home!r} at epoch {record.epoch}.")
            if stuck and not self._exposure.alone:
                log.warning("region_exposed", why=self._relay.last_error or "Kafka is slow.")
            self._exposure = self._exposure.answered(renewal, record)
            recorded = record.report_of(self.epoch)
            _EXPOSED.labels(self._shard.number).set(bool(recorded.exposed))
            return _Answer(recorded.released.position, record.has_recorded(renewal))

    async def _ask_standby(self) -> _Answer:
        granted, shard_state = await self._shard.peer.renew(self._shard.number, self._renewal())
        if not granted:
            await self._yield_to(shard_state.promised)
            raise UnavailableError(f"The other region does not follow epoch {self.epoch}.")
        self._batches.delivered = shard_state.batch or 0
        return _Answer(shard_state.position)

    async def _yield_to(self, epoch: int) -> None:
        if epoch > self.epoch:
            self._shard.lease.give_up()
            self._end(f"The other region has taken epoch {epoch}.")
            await depose(self._shard.database, epoch)
            log.warning("region_deposed", epoch=epoch)

    async def _extend_lease(self, asked_at: float, asked_at_database: datetime) -> None:
        seconds = self._settings.lease_seconds
        await self._inner.query_under_lease(
            "UPDATE shard SET region_until = least(clock_timestamp() + %s * interval '1s',"
            " greatest(region_until, %s + %s * interval '1s')), released = %s"
            " WHERE term = %s RETURNING 1",
            [seconds, asked_at_database, seconds, self._released.position, self._inner.term],
        )
        if not self._ended.done():
            for lease in (self._lease, self._shard.lease):
                lease.extend(asked_at, duration(seconds))

    async def _give_up_lease(self) -> None:
        self._shard.lease.give_up()
        await self._inner.query_under_lease(
            "UPDATE shard SET region_until = '-infinity' RETURNING 1"
        )

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, UnavailableError):
                PROCESS_WORKERS.crashed(_WORKER, error)
            self._end(str(error))

    def _end(self, why: str) -> None:
        if not self._ended.done():
            self._ended.set_result(why)
