"""Registers a ledger with the witness, so that it can have a standby."""

from collections.abc import Sequence
from contextlib import aclosing, suppress

from domain.core.refusals import conflict
from domain.recovery.regions import Renewal, WitnessRecord
from infra.regions.failback import last_streamed_epoch
from infra.regions.paired_shard import PairedShard
from infra.regions.shard_state import NEW_TERM, read_shard_state
from infra.regions.tables import set_triggers
from orchestration.ports import UnavailableError


async def pair(shards: Sequence[PairedShard]) -> int:
    """Returns the epoch. It is also run for a new witness, or a shard added while stopped."""
    first = await read_shard_state(shards[0].database)
    if first.role in ("standby", "deposed") or not first.position:
        detail = "Only the home is paired. A standby needs nothing but `counterfoil serve`."
        raise conflict("not_the_home", detail)
    epoch = max(first.epoch, 1)
    with suppress(UnavailableError):
        other = await shards[0].peer.state()
        if other.is_home or other.shards[0].promised > epoch:
            raise conflict("not_the_home", f"{other.name!r} has taken over as the home.")
    # A new witness does not know that this region was replaced, but the stream shows it.
    if first.role == "home" and (later := await last_streamed_epoch(shards[0], epoch, epoch + 1)):
        detail = (
            f"The other region has written under epoch {later}. If it is lost, run "
            "`counterfoil region promote` here, which recovers that from Kafka."
        )
        raise conflict("not_the_home", detail)
    for shard in reversed(shards):
        # The record starts as exposed, until the home reports that Kafka has everything.
        unknown = Renewal(epoch, shard.name, 0, exposed=True)
        async with aclosing(shard.witness()) as witness:
            record = await witness.create(WitnessRecord(epoch, shard.name, report=unknown))
        if record is None or (record.epoch, record.home) != (epoch, shard.name):
            raise conflict("not_the_home", "The witness has another home or epoch for this domain.")
        await make_home(shard, epoch)
    return epoch


async def make_home(shard: PairedShard, epoch: int) -> None:
    async with shard.database.pooled(None) as connection, connection.transaction():
        cursor = await connection.execute(
            f"UPDATE shard SET role = 'home', epoch = %s, {NEW_TERM}"
            " WHERE role = 'alone' OR (role = 'standby' AND position = 0)",
            [epoch],
        )
        if cursor.rowcount:
            await connection.execute(
                "UPDATE region SET epoch = %(epoch)s, promised = %(epoch)s, parcel = 0",
                {"epoch": epoch},
            )
            await set_triggers(connection, shard.database.schema, at_home=True)
