"""Turns a replaced home into the standby. Its events after the cut are set aside, never merged.

The cut is the position at which the new home took over. The change is one transaction, and the
shard's own tables stay in place throughout.
"""

from contextlib import suppress
from functools import partial

from infra.event_store.feed import read_rows
from infra.inbox.payloads import unpack
from infra.inbox.replication import RECEIVED_SINCE
from infra.regions import tail as tails
from infra.regions.paired_shard import PairedShard
from infra.regions.peer import BULK_SECONDS
from infra.regions.role_changes import (
    OvertakenError,
    changing_role,
    one_at_a_time,
    require_unchanged,
)
from infra.regions.shard_state import ShardState, depose, read_shard_state
from orchestration.ports import UnavailableError

_WEBHOOKS_AT_ONCE = 20


async def rejoin(shard: PairedShard) -> None:
    """Does nothing unless this shard has been replaced as the home."""
    database = shard.database
    async with one_at_a_time(database):
        if (await read_shard_state(database)).role == "home":
            await depose(database, (await shard.peer.state()).shards[shard.number].promised)
        own = await read_shard_state(database)
        if own.role == "deposed":
            with suppress(OvertakenError):
                await _rejoin(shard, own)


async def _rejoin(shard: PairedShard, own: ShardState) -> None:
    database = shard.database

    async def tell(name: str, found: tails.TailReport | tails.Revocations) -> None:
        # Once another run has moved the tail, its positions hold the home's events, which count.
        await database.query(require_unchanged, own)
        await shard.peer.call(name, BULK_SECONDS, **found._asdict())

    async with changing_role(database) as connection:
        await require_unchanged(connection, own)
        # Only a home erases shoppers' details, and no home would ever see these rows.
        await connection.execute("DELETE FROM fraud_checks; DELETE FROM inbox_kept")
    cut = await shard.peer.call("cut", shard=shard.number, epoch=own.epoch)
    if cut is None:
        raise UnavailableError("The other region's promotion is not finished.")
    position, lossless = cut
    shared = await _last_shared(shard, min(position, own.position))
    tail = tails.describe(shard, own, shared, lossless=lossless)
    await tails.report(
        shard, tail, database.schema, partial(tell, "tail"), partial(tell, "revocations")
    )
    if not lossless:
        await _hand_over_webhooks(shard)
    async with changing_role(database) as connection:
        await require_unchanged(connection, own)
        await tails.become_standby(connection, database, tail)


async def _last_shared(shard: PairedShard, cut: int) -> int:
    """The cut, unless the new home took over without ever having followed this one.

    An event's hash covers its epoch, and an epoch has one writer. So two logs that agree at one
    position agree at every earlier one.
    """

    async def logs_agree_at(position: int) -> bool:
        theirs = await shard.peer.events(shard.number, position - 1)
        ours = await shard.database.query(read_rows, position - 1, 1)
        if not ours:
            raise OvertakenError
        if not theirs:
            raise UnavailableError(f"The home's log ends before {position:,}.")
        return theirs[0].hash == ours[0].hash

    if not cut or await logs_agree_at(cut):
        return cut
    shared, differing = 0, cut
    while differing - shared > 1:
        middle = (shared + differing) // 2
        shared, differing = (middle, differing) if await logs_agree_at(middle) else (shared, middle)
    return shared


async def _hand_over_webhooks(shard: PairedShard) -> None:
    """Send the new home the webhooks it may lack, because providers will not resend them."""
    since = await shard.peer.call("lost_since")
    async with (
        shard.database.own_connection() as connection,
        connection.transaction(),
        connection.cursor("letters") as cursor,
    ):
        await cursor.execute(RECEIVED_SINCE, [since])
        while rows := await cursor.fetchmany(_WEBHOOKS_AT_ONCE):
            webhooks = [(provider, *unpack(*stored)[:4]) for provider, *stored in rows]
            await shard.peer.call("webhooks", BULK_SECONDS, letters=webhooks)
