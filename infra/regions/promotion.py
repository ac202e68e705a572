"""Promotes a standby to be the home. Every step is safe to repeat, and to take late.

It fences the old home at the witness, waits for it to step down or for its lease to expire, and
reads what Kafka still holds. Only then does it take the new epoch.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from psycopg import AsyncConnection

from domain.core.refusals import RefusalError, conflict
from domain.core.values import MINUTE, SECOND, Duration, Instant
from domain.recovery.regions import (
    Drained,
    LossReason,
    Renewal,
    ShardPosition,
    WitnessRecord,
    fencing_wait,
    loss_reasons,
    raise_epoch,
)
from infra.clock import system_clock
from infra.event_store.postgres import PostgresLease, PostgresLeases
from infra.event_store.store import FencedError
from infra.inbox.store import WITH_PAYLOAD
from infra.kafka.ports import StreamDownError
from infra.regions.paired_shard import PairedShard
from infra.regions.replica import Replica, is_missing_from_stream, stream_ends_before
from infra.regions.role_changes import OvertakenError, changing_role
from infra.regions.shard_state import NEW_TERM, ShardState, elapsed, read_shard_state
from infra.regions.silence import silent_for
from infra.regions.tables import continue_sequences, set_triggers
from infra.tasks import end_tasks
from orchestration.ports import UnavailableError

_TERM = timedelta(seconds=30)
_SERVICE_SECONDS = 4.0
# A margin for webhooks that were queued, and for the difference between two regions' clocks.
OVERLAP = MINUTE


class Loss(NamedTuple):
    """What one shard may lose: whatever the old home wrote from `since` to `until`."""

    shard: int
    why: list[LossReason]
    last_position: int
    events_at_least: int
    since: Instant
    until: Instant


class Promotion:
    """Promotes a standby that follows the last home. `Failback` promotes any other region."""

    def __init__(
        self, shards: Sequence[PairedShard], actor: str, say: Callable[[str], None]
    ) -> None:
        self._shards = shards
        self._actor = actor
        self._say = say
        self._waiting: list[PairedShard] = []
        self._following = 0

    async def prepare(self) -> bool:
        """Returns whether any shard still has to be promoted."""
        shard_states = [await read_shard_state(shard.database) for shard in self._shards]
        if any(own.role in ("alone", "deposed") or not own.epoch for own in shard_states):
            detail = (
                "Only a standby that has followed its home can be promoted. Run `counterfoil "
                "serve` here while the home is up, and see `counterfoil region status`."
            )
            raise conflict("not_a_standby", detail)
        # The first shard goes last: the region answers as the home only once all are.
        self._waiting = [
            shard
            for shard in reversed(self._shards)
            if shard_states[shard.number].role == "standby"
        ]
        self._following = shard_states[0].epoch - (shard_states[0].role == "home")
        return bool(self._waiting)

    @property
    def epoch(self) -> int:
        return self._following + 1

    async def predict_losses(self, *, home_is_off: bool) -> list[Loss]:
        """Predict the losses. This changes nothing, so the home can still carry on."""
        losses = await self.predict_losses_without_home(home_is_off=home_is_off)
        return [] if losses and await self.old_home_answers() else losses

    async def predict_losses_without_home(self, *, home_is_off: bool) -> list[Loss]:
        foreseen = await asyncio.gather(
            *(self._predict_loss(shard, home_is_off) for shard in self._waiting)
        )
        return [loss for loss in foreseen if loss]

    async def old_home_answers(self) -> bool:
        """An old home that answers will hand over whatever Kafka lacks."""
        with suppress(UnavailableError):
            return all(map(self._is_old_home, (await self._shards[0].peer.state()).shards))
        return False

    async def carry_out(self, accept: Callable[[list[Loss]], None]) -> list[Loss]:
        """Promote. `accept` raises to refuse a loss, and the old home then stays fenced."""
        try:
            return await self._carry_out(accept)
        except (UnavailableError, RefusalError):
            # A run that was frozen fails on its ended connections, which is not the real cause.
            await self._require_unfinished(self._waiting[-1])
            raise

    async def _carry_out(self, accept: Callable[[list[Loss]], None]) -> list[Loss]:
        fenced = await asyncio.gather(*map(self._fence, self._waiting))
        lease_ends_at = elapsed() + max(wait for _, wait in fenced) / SECOND
        was_served = await self._is_served()
        finals = await self._ask_to_step_down()
        if finals is None:
            await self._wait_out(lease_ends_at)
        for shard, (last, _) in zip(self._waiting, fenced, strict=True):
            await self._line_up(shard, last)
        async with AsyncExitStack() as stack:
            held = [await stack.enter_async_context(self._seized(shard)) for shard in self._waiting]
            drained = await self._drain([replica for _, replica in held], finals, lease_ends_at)
            losses = [
                await self._loss(shard, last, found)
                for shard, (last, _), found in zip(self._waiting, fenced, drained, strict=True)
            ]
            if any(losses):
                await self._require_unfinished(self._waiting[-1])
                accept([loss for loss in losses if loss])
                await self._reopen_webhooks(min(loss.since for loss in losses if loss) - OVERLAP)
            for shard, (lease, _), loss in zip(self._waiting, held, losses, strict=True):
                await self._become_home(shard, lease.term, loss)
        if was_served:
            await self._wait_for_service()
        return [loss for loss in losses if loss]

    async def _require_unfinished(self, shard: PairedShard) -> ShardState:
        own = await read_shard_state(shard.database)
        if (own.role == "home" and own.epoch >= self.epoch) or own.promised > self.epoch:
            raise OvertakenError
        return own

    @asynccontextmanager
    async def _seized(self, shard: PairedShard) -> AsyncIterator[tuple[PostgresLease, Replica]]:
        """Take the shard's lease from the standby's server, which takes it back afterwards."""
        leases = PostgresLeases(shard.database, _TERM)
        lease = None
        while not isinstance(lease, PostgresLease):
            await self._require_unfinished(shard)
            with suppress(FencedError):
                lease = await leases.take("http://127.0.0.1:0", serving=True, by_force=True)
        replica = Replica(lease, shard)
        keeping = asyncio.create_task(replica.keep_term())
        try:
            # From here the term protects the shard, because any change of role ends it.
            await self._require_unfinished(shard)
            await replica.begin()
            yield lease, replica
        finally:
            await end_tasks([keeping])
            await replica.end()

    async def _predict_loss(self, shard: PairedShard, home_is_off: bool) -> Loss | None:
        record = await read_witness(shard)
        if record is None and not home_is_off:
            detail = (
                "This witness has no record of the domain, so it cannot stop the old home. Make "
                "sure that the old home is off and stays off, and give --home-is-off."
            )
            raise conflict("unknown_to_witness", detail)
        last = record and await self._last_report(shard, self._raised(shard, record))
        return await self._expected_loss(shard, last)

    def _raised(self, shard: PairedShard, record: WitnessRecord) -> WitnessRecord:
        return raise_epoch(record, self._following, shard.name)

    def _unknown_report(self, shard: PairedShard) -> Renewal:
        """A new witness record counts as exposed, so a repeat cannot conclude that nothing was
        lost.
        """
        return Renewal(self._following, "", 0, exposed=True)

    async def _last_report(self, shard: PairedShard, record: WitnessRecord) -> Renewal:
        return record.report_of(self._following)

    async def _line_up(self, shard: PairedShard, last: Renewal) -> None:
        """Prepare to read that epoch from Kafka. A standby that follows it needs nothing."""

    async def _expected_loss(self, shard: PairedShard, last: Renewal | None) -> Loss | None:
        try:
            missed, reached = await is_missing_from_stream(shard), True
            missed = missed or bool(last and await stream_ends_before(shard, last))
        except StreamDownError:
            missed, reached = False, False
        own = await read_shard_state(shard.database)
        # Until Kafka has been read, assume that it holds everything that was released.
        hoped = own.mark
        if last and reached and not (missed or last.exposed):
            hoped = hoped.join(last.released)
        gap = missed or own.current_at is None
        return await self._loss(shard, last, Drained(hoped, gap, reached))

    async def _fence(self, shard: PairedShard) -> tuple[Renewal, Duration]:
        """Stop the witness and this region from renewing the old home's lease.

        Returns the old home's last report, and how much longer its lease may last.
        """
        async with aclosing(shard.witness()) as witness:
            raising = partial(self._raised, shard)
            record = await witness.change(raising)
            if record is None:
                await witness.create(
                    WitnessRecord(self.epoch, shard.name, report=self._unknown_report(shard))
                )
                record = await witness.change(raising)
        if record is None:
            raise UnavailableError("The witness did not keep its record.")
        ((granted,),) = await shard.database.fetch_all(
            "UPDATE region SET promised = greatest(promised, %s) RETURNING longest_lease",
            [self.epoch],
        )
        wait = fencing_wait(max(record.lease, granted)) - await silent_for(shard, record)
        return await self._last_report(shard, record), wait

    def _is_old_home(self, theirs: ShardState) -> bool:
        return theirs.role in ("home", "deposed") and theirs.epoch == self._following

    async def _ask_to_step_down(self) -> list[ShardPosition] | None:
        with suppress(UnavailableError):
            home = await self._shards[0].peer.step_down(self.epoch)
            if all(each.role == "deposed" and self._is_old_home(each) for each in home.shards):
                self._say("The old home has stepped down.")
                return [home.of_shard(shard.number).mark for shard in self._waiting]
        return None

    async def _wait_out(self, lease_ends_at: float) -> None:
        if (left := lease_ends_at - elapsed()) > 0:
            self._say(f"Waiting {left:.1f} s for the old home's lease to end.")
            await asyncio.sleep(left)

    async def _drain(
        self, replicas: list[Replica], finals: list[ShardPosition] | None, lease_ends_at: float
    ) -> list[Drained]:
        if finals is not None:
            with suppress(UnavailableError):
                return [await r.fetch_to(final) for r, final in zip(replicas, finals, strict=True)]
            await self._wait_out(lease_ends_at)
        return await asyncio.gather(*map(self._drain_shard, self._waiting, replicas))

    async def _drain_shard(self, shard: PairedShard, replica: Replica) -> Drained:
        return await replica.drain()

    async def _loss(
        self, shard: PairedShard, last: Renewal | None, drained: Drained
    ) -> Loss | None:
        if not (why := loss_reasons(last, drained)):
            return None
        ((position, since),) = await shard.database.fetch_all(
            "SELECT shard.position, greatest(current_at, recorded_at, 0)"
            " FROM region, shard LEFT JOIN events ON events.position = shard.position"
        )
        known = max(last.released.position - position, 0) if last else 0
        return Loss(shard.number, why, position, known, since, system_clock())

    async def _reopen_webhooks(self, since: Instant) -> None:
        async with self._shards[0].database.pooled(None) as connection:
            await reopen_webhooks(connection, since)

    async def _become_home(self, shard: PairedShard, term: int, loss: Loss | None) -> None:
        values = {"epoch": self.epoch, "term": term, "actor": self._actor, "now": system_clock()}
        schema = shard.database.schema
        async with changing_role(shard.database) as connection:
            cursor = await connection.execute(
                f"UPDATE shard SET role = 'home', epoch = %(epoch)s, {NEW_TERM}"
                " WHERE term = %(term)s AND role <> 'home'",
                values,
            )
            if not cursor.rowcount:
                raise FencedError("Another process took the shard. Run the command again.")
            await connection.execute(
                "UPDATE region SET epoch = %(epoch)s, parcel = coalesce(parcel, 0),"
                " parcel_streamed = coalesce(parcel, 0), current_at = NULL, comparison = NULL",
                values,
            )
            # From here changes are replicated, so the epoch's first batch holds its cut and loss.
            await set_triggers(connection, schema, at_home=True)
            await connection.execute(
                "INSERT INTO cuts SELECT %(epoch)s, position, (SELECT coalesce("
                " json_object_agg(book, sequence), '{}') FROM books), %(lossless)s, %(actor)s,"
                " %(now)s, (SELECT hash FROM events WHERE position = shard.position) FROM shard",
                values | {"lossless": loss is None},
            )
            if loss:
                await connection.execute(
                    "INSERT INTO losses (until, since, actor) VALUES (%s, %s, %s)",
                    [loss.until, loss.since, self._actor],
                )
            # Each relay resumes from the old home's last known position, so no event is skipped.
            await connection.execute(
                "UPDATE relays SET position = least(relays.position, shard.position) FROM shard"
            )
            await continue_sequences(connection, schema)

    async def _is_served(self) -> bool:
        async with self._shards[0].database.pooled() as connection:
            cursor = await connection.execute(
                "SELECT FROM shard WHERE serving AND holder IS NOT NULL"
                " AND lease_until > clock_timestamp()"
                " OR serving AND role = 'deposed' AND lease_until > clock_timestamp()"
            )
        return bool(cursor.rowcount)

    async def _wait_for_service(self) -> None:
        """Wait for the server's lease, so that a write sent right after the command succeeds."""
        give_up_at = elapsed() + _SERVICE_SECONDS
        for shard in self._waiting:
            while elapsed() < give_up_at:
                if (await read_shard_state(shard.database)).lease_left:
                    break
                await asyncio.sleep(0.05)


async def read_witness(shard: PairedShard) -> WitnessRecord | None:
    async with aclosing(shard.witness()) as witness:
        try:
            return await witness.read()
        except UnavailableError as error:
            raise UnavailableError(
                f"{error}. If it is lost for good, point `region.witness` at a new database, "
                "make sure that the old home is off, and give --home-is-off."
            ) from None


async def reopen_webhooks(connection: AsyncConnection, since: Instant) -> None:
    """Process recent webhooks again: the inbox may show as done what the log has lost."""
    await connection.execute(
        "INSERT INTO inbox_unfinished (number, received_at, due_at, provider, id, type, subject)"
        " SELECT number, received_at, %s, provider, id, type, subject"
        f" FROM inbox AS webhook {WITH_PAYLOAD} WHERE state = 'done' AND payload IS NOT NULL"
        " AND number > coalesce((SELECT number FROM inbox_events"
        " WHERE received_at < %s ORDER BY number DESC LIMIT 1), 0) ON CONFLICT (number)"
        " DO UPDATE SET state = 'waiting', due_at = excluded.due_at, retry_at = 0, tries = 0",
        [system_clock(), since],
    )
