"""The standby's side of replication: it reads Kafka, and asks the home to fill any gap."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog

from domain.recovery.regions import Drained, Renewal, ShardPosition
from infra.clock import system_clock
from infra.event_store.postgres import PostgresLease
from infra.event_store.store import FencedError
from infra.kafka.envelope import to_row
from infra.kafka.ports import GapError, Received, StreamDownError
from infra.regions.comparison import keep_comparing
from infra.regions.copiers import Copier, DivergedError, EventCopier, TableCopier
from infra.regions.paired_shard import PairedShard
from infra.regions.region_state import READERS_WAITING
from infra.regions.shard_state import ShardState, shard_state_in
from infra.regions.silence import keep_timing_silence
from infra.regions.tables import set_triggers
from infra.tasks import run_together
from orchestration.ports import UnavailableError

log = structlog.get_logger()

_TICK_SECONDS = 0.25
_GAP_RETRY_SECONDS = 1.0
# Many of the home's batches are committed together. The wait is repeated while no reader waits.
_GATHER_SECONDS = 0.03
_MOST_WAITS = 5
_ENOUGH_MESSAGES = 1_000
_REPEATS = 20_000


class Reader:
    """Reads one Kafka topic into a `Copier`, and keeps track of the offset."""

    def __init__(self, shard: PairedShard, copier: Copier, epoch: int, offset: int) -> None:
        self.copier = copier
        self._topic = copier.topic(epoch)
        self._subscriber = shard.subscriber()
        self._next = offset
        self._unapplied: list[Received] = []
        self.has_gap = False
        """Whether messages are missing from the topic, so that the next one does not follow on."""

    @property
    def offset(self) -> int:
        """Where another reader would have to begin."""
        return self._unapplied[0].offset if self._unapplied else self._next

    async def end_offset(self) -> int:
        return (await self._subscriber.bounds(self._topic)).end

    async def step(self) -> None:
        try:
            received = await self._subscriber.read(self._topic, self._next, _TICK_SECONDS)
        except GapError:
            self.jump((await self._subscriber.bounds(self._topic)).first)
            self.has_gap = True
            return
        if received:
            # Skipped offsets are no gap if the next message follows on anyway.
            self._next = received[-1].offset + 1
            self._unapplied += received
            done, self.has_gap = await self.copier.take([each.message for each in self._unapplied])
            del self._unapplied[:done]

    def jump(self, offset: int) -> None:
        self._next, self._unapplied, self.has_gap = offset, [], False

    async def drain(self, timeout_seconds: float) -> None:
        """Read to where the topic ends now, or to a gap."""
        end = await self.end_offset()
        if self._next > end:
            await self.step()
        while self._next < end and not (self.has_gap and self._unapplied):
            before = self._next
            try:
                async with asyncio.timeout(timeout_seconds):
                    while self._next == before:
                        await self.step()
            except TimeoutError:
                raise StreamDownError("Kafka has stopped giving what it holds.") from None

    async def close(self) -> None:
        await self._subscriber.close()


async def gather_after(messages: int) -> None:
    """Let more messages arrive, unless the topic is idle or the standby is far behind."""
    waiting = READERS_WAITING.cells[0]
    for _ in range(_MOST_WAITS if 0 < messages < _ENOUGH_MESSAGES else 1):
        await asyncio.sleep(_GATHER_SECONDS)
        if READERS_WAITING.cells[0] != waiting:
            return


async def is_missing_from_stream(shard: PairedShard) -> bool:
    """Whether the standby has events of this epoch although its topic has never had one.

    It then keeps up only by asking the home, and would lose the latest events if the home failed.
    """
    ((following, last_held),) = await shard.database.fetch_all(
        "SELECT region.epoch, events.epoch"
        " FROM region, shard LEFT JOIN events ON events.position = shard.position"
    )
    subscriber = shard.subscriber()
    try:
        bounds = await subscriber.bounds(shard.events_topic(following))
    finally:
        await subscriber.close()
    return bool(last_held == following and not bounds.end)


async def stream_ends_before(shard: PairedShard, last: Renewal) -> bool:
    """Whether the home has released events that this region's topic never received.

    The home then publishes elsewhere, and a topic that has stopped would look fully read.
    """
    if last.exposed:
        return False
    topic, subscriber = shard.events_topic(last.epoch), shard.subscriber()
    try:
        first, end = await subscriber.bounds(topic)
        async with asyncio.timeout(shard.installation.settings.kafka.for_standby.timeout_seconds):
            # The last message is the furthest, unless the relay had gone back to repeat some.
            for offset in (max(first, end - 1), max(first, end - _REPEATS)):
                while offset < end:
                    for each in await subscriber.read(topic, offset):
                        if to_row(each.message).position >= last.released.position:
                            return False
                        offset = each.offset + 1
    except (TimeoutError, GapError):
        raise StreamDownError("Kafka has stopped giving what it holds.") from None
    finally:
        await subscriber.close()
    return first < end


class Replica:
    """One term of a shard's lease at the standby, during which it copies from the home."""

    def __init__(self, lease: PostgresLease, shard: PairedShard, *, copying: bool = True) -> None:
        self._lease = lease
        self._shard = shard
        self._copying = copying
        self._epoch = 0
        self._was_current = False
        self._readers: list[Reader] = []
        self._saved: list[int] = []

    @property
    def held(self) -> ShardPosition:
        return ShardPosition(*(reader.copier.held for reader in self._readers))

    async def begin(self) -> None:
        shard, lease = self._shard, self._lease
        async with shard.database.pooled() as connection:
            tables = await set_triggers(connection, shard.database.schema, at_home=False)
            own = await shard_state_in(connection)
            cursor = await connection.execute("SELECT events_offset, parcels_offset FROM region")
            self._saved = list((await cursor.fetchall())[0])
        self._epoch, self._was_current = own.epoch, own.current_at is not None
        copiers = (
            EventCopier(shard, lease, own.position),
            TableCopier(shard, lease, own.mark.batch, tables),
        )
        self._readers = [
            Reader(shard, copier, own.epoch, offset)
            for copier, offset in zip(copiers, self._saved, strict=True)
        ]

    async def run(self, on_position: Callable[[int], None]) -> None:
        """Until the term ends, or the home's epoch changes."""
        work = [self.keep_term(), self._keep_announcing(on_position)]
        if self._copying:
            work += [self._keep_current(), keep_comparing(self._shard)]
            work += [keep_timing_silence(self._shard)]
            work += [self._keep_reading(each, on_position) for each in self._readers if self._epoch]
        await run_together(*work)

    async def fetch_to(self, final: ShardPosition) -> Drained:
        """Get the rest from an old home that has stepped down."""
        await self._fetch(final)
        return Drained(self.held, final=final)

    async def drain(self) -> Drained:
        timeout_seconds = self._shard.installation.settings.kafka.for_standby.timeout_seconds
        outcomes = await asyncio.gather(
            *(reader.drain(timeout_seconds) for reader in self._readers), return_exceptions=True
        )
        for outcome in outcomes:
            if outcome and not isinstance(outcome, StreamDownError):
                raise outcome
        gap = not self._was_current or any(reader.has_gap for reader in self._readers)
        if not any(outcomes):
            with suppress(StreamDownError):
                return Drained(self.held, gap or await is_missing_from_stream(self._shard))
        return Drained(self.held, gap, stream_reached=False)

    async def end(self) -> None:
        await self._lease.end()
        await asyncio.gather(*(reader.close() for reader in self._readers))

    async def keep_term(self) -> None:
        while True:
            await self._lease.query_under_lease(
                "UPDATE shard SET lease_until = clock_timestamp() + lease"
                " WHERE term = %s RETURNING 1",
                [self._lease.term],
            )
            await asyncio.sleep(_TICK_SECONDS)

    async def _keep_announcing(self, on_position: Callable[[int], None]) -> None:
        while True:
            on_position(self.held.position)
            await asyncio.sleep(_TICK_SECONDS / 5)

    async def _keep_reading(self, reader: Reader, on_position: Callable[[int], None]) -> None:
        while True:
            try:
                before = reader.offset
                await reader.step()
                on_position(self.held.position)
                await gather_after(reader.offset - before)
                if reader.has_gap:
                    await self._close_gap(reader)
            except FencedError:
                raise
            except StreamDownError:
                await asyncio.sleep(_TICK_SECONDS)

    async def _close_gap(self, reader: Reader) -> None:
        # The home committed everything up to this offset before we ask it, so the fetch covers it.
        end = await reader.end_offset()
        try:
            await self._fetch((await self._ask_home()).mark, reader)
        except FencedError:
            raise
        except UnavailableError:
            # Retry from the gap, so that later messages do not pile up in memory behind it.
            reader.jump(reader.offset)
            reader.has_gap = True
            await asyncio.sleep(_GAP_RETRY_SECONDS)
        else:
            log.info("gap_closed", track=reader.copier.name, held=reader.copier.held)
            reader.jump(end)

    async def _keep_current(self) -> None:
        """Record when the standby was last up to date, and fetch what Kafka is slow to deliver."""
        while True:
            try:
                asked_at, home = system_clock(), await self._ask_home()
                before = self.held
                await asyncio.sleep(_TICK_SECONDS if before.batch >= 0 else 0)
                if before.batch >= 0 and not self.held.covers(home.mark):
                    # The readers may be gathering, and a fetch would bring it all a second time.
                    await asyncio.sleep(_TICK_SECONDS)
                for reader, had, wanted in zip(self._readers, before, home.mark, strict=True):
                    if reader.copier.held == had:
                        await reader.copier.fetch(wanted)
                await self._save(asked_at if self.held.covers(home.mark) else None)
            except FencedError:
                raise
            except UnavailableError:
                await self._save(None)
                await asyncio.sleep(_TICK_SECONDS)

    async def _ask_home(self) -> ShardState:
        held, shard = self.held, self._shard
        state = await shard.peer.state()
        count, ours = len(state.shards), shard.installation.settings.database.shard_count
        # A shard that is being added starts before the settings count it, and before the home's.
        if shard.number < ours < count or (shard.number >= count and not self._epoch):
            raise DivergedError(f"the home has {count} shards, and this region has not")
        if state.name == shard.name:
            raise DivergedError(f"both regions are named {shard.name!r}")
        home = state.of_shard(shard.number)
        if home.role not in ("home", "deposed") or home.epoch < self._epoch:
            raise UnavailableError("The other region is not the home.")
        if home.epoch > self._epoch:
            await self._follow(home.epoch)
        if home.position < held.position:
            raise UnavailableError("The home's log is shorter than this one.")
        return home

    async def _follow(self, epoch: int) -> None:
        await self._shard.database.run(
            "UPDATE region SET epoch = %(epoch)s, promised = greatest(promised, %(epoch)s),"
            " parcel = NULL, current_at = NULL, events_offset = 0, parcels_offset = 0"
            " WHERE EXISTS (SELECT FROM shard WHERE term = %(term)s)",
            {"epoch": epoch, "term": self._lease.term},
        )
        raise FencedError(f"This standby now follows epoch {epoch}.")

    async def _fetch(self, until: ShardPosition, only: Reader | None = None) -> None:
        for reader, wanted in zip(self._readers, until, strict=True):
            if only in (None, reader):
                await reader.copier.fetch(wanted)

    async def _save(self, current_at: int | None) -> None:
        # The saved offset stays before a gap, so that the next reader detects it too.
        self._saved = [
            saved if reader.has_gap else reader.offset
            for reader, saved in zip(self._readers, self._saved, strict=True)
        ]
        await self._shard.database.run(
            "UPDATE region SET events_offset = %s, parcels_offset = %s,"
            " current_at = coalesce(%s, current_at)"
            " WHERE EXISTS (SELECT FROM shard WHERE term = %s)",
            [*self._saved, current_at, self._lease.term],
        )
