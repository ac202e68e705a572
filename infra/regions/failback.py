"""Failback: promotes a region that never followed the last home, usually the home before it.

The last home published to this region's Kafka, starting with its row of `cuts`, which says where
the two logs diverge. This region sets its own later events aside and reads on from there as a
standby would. If Kafka lacks what that needs, the region keeps its own log and reports the loss.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import orjson

from domain.core.refusals import conflict
from domain.core.values import Instant
from domain.recovery.regions import (
    Drained,
    Renewal,
    ShardPosition,
    WitnessRecord,
    next_epoch,
    take_back,
)
from infra.clock import system_clock
from infra.event_store.feed import read_rows
from infra.inbox.replication import RECEIVED_SINCE, store_kept
from infra.kafka.envelope import to_row
from infra.kafka.ports import GapError, Message, StreamDownError
from infra.postgres.backups.holding import restoration_of
from infra.regions import shared_settings
from infra.regions import tail as tails
from infra.regions.paired_shard import PairedShard
from infra.regions.promotion import OVERLAP, Loss, Promotion, read_witness, reopen_webhooks
from infra.regions.replica import Replica
from infra.regions.replication_batches import from_messages
from infra.regions.role_changes import OvertakenError, changing_role, require_unchanged
from infra.regions.shard_state import ShardState, depose, read_shard_state
from infra.regions.tables import set_triggers
from infra.settings.base import SettingsError
from orchestration.ports import CommandBus, UnavailableError


class EpochStart(NamedTuple):
    """The point at which an epoch's two Kafka topics continue from this region's data."""

    position: int
    shared_until: Instant
    """When the last event that both regions hold was recorded."""
    batch: int
    batches_offset: int
    lossless: bool
    """Whether the promotion that began the epoch had all that was acknowledged."""
    complete: bool
    """Whether the topics hold everything that this region lacks."""


async def promotion_for(
    shards: Sequence[PairedShard], actor: str, say: Callable[[str], None]
) -> Promotion:
    """An ordinary promotion if this region follows the last home, and otherwise a failback."""
    own = [await read_shard_state(shard.database) for shard in shards]
    ordinary = Promotion(shards, actor, say)
    if own[0].role == "alone" or not own[0].position or all(each.lease_left for each in own):
        return ordinary
    if found := await restoration_of([shard.database for shard in shards]):
        raise conflict("not_a_standby", found.why_not_served)
    records = await asyncio.gather(*map(read_witness, shards))
    for shard, mine, record in zip(shards, own, records, strict=True):
        if mine.role == "home":
            is_current = record is not None and (record.epoch, record.home) == (
                mine.epoch,
                shard.name,
            )
        else:
            is_current = mine.role == "standby" and mine.epoch > 0
            is_current &= mine.promised <= mine.epoch + 1
            is_current &= record is None or next_epoch(record, shard.name) <= mine.epoch + 1
        if not is_current:
            return Failback(shards, actor, say)
    return ordinary


class Failback(Promotion):
    """A promotion that must first find where the last home's log diverges from this one."""

    _by_shard: dict[int, ShardState]
    _unknown: dict[int, int]
    """For each shard that the witness has no record of, the last epoch that probably wrote."""
    _settled: dict[int, Drained]
    """The shards that will read nothing from the stream."""
    _began: dict[int, EpochStart]

    async def prepare(self) -> bool:
        self._by_shard = {
            shard.number: await read_shard_state(shard.database) for shard in self._shards
        }
        self._unknown, self._settled, self._began = {}, {}, {}
        await self._defer_to_the_other_region()
        records, epochs = [await read_witness(shard) for shard in self._shards], []
        for shard, record in zip(self._shards, records, strict=True):
            own = self._by_shard[shard.number]
            if record is None:
                last = self._unknown[shard.number] = await self._last_epoch_without_witness(shard)
                epochs.append(max(last, own.promised) + 1)
            elif own.role == "home" and (record.epoch, record.home) == (own.epoch, shard.name):
                epochs.append(record.epoch)
            else:
                epochs.append(max(next_epoch(record, shard.name), own.epoch + 1))
        for shard in self._shards:
            # An old role with a newer record would have a working home replace itself.
            before, now = self._by_shard[shard.number], await read_shard_state(shard.database)
            if now.epoch != before.epoch:
                raise OvertakenError
        self._following = max(epochs) - 1
        self._waiting = [
            shard
            for shard in reversed(self._shards)
            if self._by_shard[shard.number][:2] != ("home", self.epoch)
        ]
        return bool(self._waiting)

    async def old_home_answers(self) -> bool:
        """Always False: if the old home answered, `prepare` would have refused."""
        return False

    async def _defer_to_the_other_region(self) -> None:
        try:
            other = await self._shards[0].peer.state()
        except UnavailableError:
            return
        theirs = other.shards[0]
        if theirs.role == "standby" or theirs.epoch <= await _last_epoch_held(self._shards[0]):
            return
        advice = (
            "Run `counterfoil serve` here until this region has rejoined, and then promote it."
            if other.is_home
            else "Run `counterfoil region promote` there."
        )
        detail = f"{other.name!r} answers, and has written since this region did. {advice}"
        raise conflict("stale_standby", detail)

    async def _last_epoch_without_witness(self, shard: PairedShard) -> int:
        own, held = self._by_shard[shard.number], await _last_epoch_held(shard)
        streamed = await last_streamed_epoch(shard, held, own.promised + 1)
        if streamed is None and own.role == "home":
            detail = (
                "This region is the home as far as it can tell, and the witness has no record of "
                "the domain. Run `counterfoil region pair`."
            )
            raise conflict("unknown_to_witness", detail)
        return streamed or held + 1

    def _raised(self, shard: PairedShard, record: WitnessRecord) -> WitnessRecord:
        return take_back(record, self.epoch, shard.name)

    def _unknown_report(self, shard: PairedShard) -> Renewal:
        return Renewal(self._unknown[shard.number], "", 0, exposed=True)

    async def _last_report(self, shard: PairedShard, record: WitnessRecord) -> Renewal:
        """The report of the last epoch that wrote. An unfinished promotion leaves none."""
        own = self._by_shard[shard.number]
        # A region rejoins only under a home that serves, whether or not the witness has heard.
        least = own.epoch or await _last_epoch_held(shard) + 1
        return record.report_of(max(least, record.report.epoch if record.report else 0))

    async def _expected_loss(self, shard: PairedShard, last: Renewal | None) -> Loss | None:
        plan = await self._plan(shard, last or self._unknown_report(shard))
        if plan is None:
            return await super()._expected_loss(shard, last)
        if isinstance(plan, Drained):
            return await self._loss(shard, last, plan)
        hoped = Drained(last.released if last else ShardPosition(), gap=not plan.complete)
        loss = await self._loss(shard, last, hoped)
        # How far the stream goes is known only once it has been read.
        return loss and loss._replace(
            last_position=plan.position, events_at_least=0, since=plan.shared_until
        )

    async def _plan(self, shard: PairedShard, last: Renewal) -> EpochStart | Drained | None:
        """None if the shard already follows that epoch, or `Drained` if it will not read Kafka."""
        own = await read_shard_state(shard.database)
        if last.epoch <= own.epoch:
            if own.role == "standby":
                return None
            # Nobody has written since this region did.
            return Drained(own.mark, final=last.released)
        try:
            return await _beginning(shard, own, last.epoch) or Drained(own.mark, gap=True)
        except (StreamDownError, GapError):
            return Drained(own.mark, stream_reached=False)

    async def _ask_to_step_down(self) -> list[ShardPosition] | None:
        """If the other region answers, it has nothing to hand over, but it must stop writing."""
        with suppress(UnavailableError):
            await self._shards[0].peer.step_down(self.epoch)
        for shard in self._waiting:
            await depose(shard.database, self.epoch)
        return None

    async def _line_up(self, shard: PairedShard, last: Renewal) -> None:
        own = await self._require_unfinished(shard)
        plan = await self._plan(shard, last)
        if isinstance(plan, Drained):
            self._settled[shard.number] = plan
        elif plan:
            self._say(f"Shard {shard.number} reads what epoch {last.epoch} wrote from Kafka.")
            self._began[shard.number] = plan
            await _follow(shard, own, last.epoch, plan)

    async def _drain_shard(self, shard: PairedShard, replica: Replica) -> Drained:
        if shard.number in self._settled:
            return self._settled[shard.number]
        drained = await replica.drain()
        if shard.number == 0:
            await self._take_the_settings(shard)
        return drained

    async def _take_the_settings(self, shard: PairedShard) -> None:
        """The last home may have added a provider, and have payments there."""
        offered = await shared_settings.offered(shard.database)
        if offered not in (None, shared_settings.shared_part(shard.installation)) and offered:
            try:
                await shared_settings.adopt(shard.installation, offered)
            except SettingsError as error:
                self._say(f"The last home's settings differ, and cannot be used here: {error}")
            else:
                self._say("Took over the last home's settings. Restart `counterfoil serve`.")

    async def _loss(
        self, shard: PairedShard, last: Renewal | None, drained: Drained
    ) -> Loss | None:
        loss, began = await super()._loss(shard, last, drained), self._began.get(shard.number)
        if loss and began and not began.complete:
            return loss._replace(since=began.shared_until)
        return loss


async def last_streamed_epoch(shard: PairedShard, after: int, highest: int) -> int | None:
    """The last epoch in that range that has published here, as far as Kafka can be asked."""
    subscriber = shard.subscriber()
    try:
        with suppress(StreamDownError):
            for epoch in range(highest, after, -1):
                for topic in (shard.batches_topic(epoch), shard.events_topic(epoch)):
                    if (await subscriber.bounds(topic)).end:
                        return epoch
    finally:
        await subscriber.close()
    return None


async def _last_epoch_held(shard: PairedShard) -> int:
    """`region.epoch` is 0 from a rejoin until the new home is first followed."""
    ((epoch,),) = await shard.database.fetch_all(
        "SELECT coalesce(nullif(region.epoch, 0), shard.epoch) FROM region, shard"
    )
    return int(epoch)


async def _first_messages(shard: PairedShard, topic: str) -> tuple[int, list[Message]]:
    """A topic's oldest offset, and the messages of its first event or replication batch."""
    subscriber, found = shard.subscriber(), list[Message]()
    try:
        first, end = await subscriber.bounds(topic)
        async with asyncio.timeout(shard.installation.settings.kafka.for_standby.timeout_seconds):
            while first + len(found) < end:
                for _, message in await subscriber.read(topic, first + len(found)):
                    found.append(message)
                    headers = message.headers
                    if int(headers.get("piece", 0)) + 1 == int(headers.get("pieces", 1)):
                        return first, found
        return first, []
    except TimeoutError:
        raise StreamDownError("Kafka has stopped giving what it holds.") from None
    finally:
        await subscriber.close()


async def _beginning(shard: PairedShard, own: ShardState, epoch: int) -> EpochStart | None:
    """None unless the stream shows that the epoch continues a log that this region holds."""
    events_offset, events = await _first_messages(shard, shard.events_topic(epoch))
    batches_offset, pieces = await _first_messages(shard, shard.batches_topic(epoch))
    pieces = pieces and pieces[-int(pieces[-1].headers["pieces"]) :]
    lines = from_messages(pieces, shard.sealer()).split("\n") if pieces else []
    rows = (orjson.loads(line.split(" ", 2)[2]) for line in lines if line.startswith("cuts row "))
    cut = next((row for row in rows if row["epoch"] == epoch), None)
    if events_offset or not (cut or events):
        return None
    # Earlier releases did not publish the cut. It lies just before the epoch's first event.
    position = cut["position"] if cut else to_row(events[0]).position - 1
    shared = await shard.database.query(read_rows, position - 1, 1) if position else []
    if position > own.position or (cut and shared and cut["hash"] != f"\\x{shared[0].hash.hex()}"):
        return None
    return EpochStart(
        position,
        shared[0].recorded_at if shared else 0,
        int(pieces[-1].key) - 1 if pieces else own.batch or 0,
        batches_offset,
        lossless=bool(cut and cut["lossless"]),
        complete=bool(cut) and epoch == await _last_epoch_held(shard) + 1,
    )


async def _follow(shard: PairedShard, own: ShardState, epoch: int, began: EpochStart) -> None:
    """Become a standby of that epoch, in one transaction so that a promotion can be repeated."""
    database = shard.database
    tail = tails.describe(shard, own, began.position, lossless=began.lossless)
    since = began.shared_until - OVERLAP
    async with changing_role(database) as connection:
        await require_unchanged(connection, own)
        await set_triggers(connection, database.schema, at_home=False)
        await tails.become_standby(connection, database, tail | {"unreported": True})
        await connection.execute(
            "UPDATE region SET epoch = %s, parcel = %s, events_offset = 0, parcels_offset = %s,"
            " current_at = %s",
            [
                epoch,
                began.batch,
                began.batches_offset,
                began.shared_until if began.complete else None,
            ],
        )
        await connection.execute(
            f"INSERT INTO inbox_kept {RECEIVED_SINCE} ON CONFLICT DO NOTHING", [since]
        )
        await reopen_webhooks(connection, since)


async def finish_failback(shards: Sequence[PairedShard], bus: CommandBus) -> None:
    """At the serving home, report its own lost events and webhooks, as a rejoin would."""
    note, revoke = partial(tails.open_cases, bus), partial(tails.revoke_again, bus)
    for shard in shards:
        await store_kept(shard.database, system_clock())
        for tail in await tails.tails(shard.database):
            if tail.get("unreported"):
                await tails.report(shard, tail, tail["schema"], note, revoke)
                await tails.mark_reported(shard.database, tail)
