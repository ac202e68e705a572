"""Adds a shard to a pair of regions that are serving. The standby takes it first.

The standby registers it with the witness as an empty copy, so a promotion can happen at any step.
"""

import asyncio
from contextlib import aclosing
from typing import NamedTuple

from pydantic import TypeAdapter

from domain.recovery.regions import Renewal, WitnessRecord
from infra.clock import system_clock
from infra.event_store.shard_identity import registered_shards
from infra.postgres import serving_processes
from infra.postgres.database import Database
from infra.postgres.serving_processes import ServingProcess
from infra.regions.paired_shard import PairedShard
from infra.regions.pairing import make_home
from infra.regions.peer import Peer
from infra.regions.shard_state import elapsed, read_shard_state
from infra.settings.base import SettingsError

_STANDBY_SECONDS = 45.0
_POLL_SECONDS = 0.1


class ServingRegion(NamedTuple):
    registered_shards: int
    processes: list[ServingProcess]


_SERVING_REGION = TypeAdapter(ServingRegion)


async def serving_here(house: Database) -> ServingRegion:
    return ServingRegion(await registered_shards(house), await serving_processes.listed(house))


async def serving_there(peer: Peer) -> ServingRegion:
    return _SERVING_REGION.validate_python(await peer.call("serving"))


async def add_at_the_standby(peer: Peer, count: int) -> None:
    """Has the standby reload, and returns once all of its processes have this many shards."""
    await peer.call("reload")
    give_up_at, why = elapsed() + _STANDBY_SECONDS, "It took too long."
    while (there := await serving_there(peer)).registered_shards < count:
        done = (each for each in there.processes if each.answers and not each.is_reloading)
        if lacking := next((each for each in done if each.shards < count), None):
            why = lacking.refusal or "Append it to [[database.more_shards]] there too."
        if lacking or elapsed() > give_up_at:
            raise SettingsError(f"The standby has not added shard {count - 1}. {why}")
        await asyncio.sleep(_POLL_SECONDS)


async def take_role(first: PairedShard, added: PairedShard) -> None:
    """Gives a new shard the role and the epoch of the first. It is safe to repeat."""
    own = await read_shard_state(first.database)
    if own.role == "home":
        await _lead(added, own.epoch)
    elif own.role == "standby" and own.epoch:
        await _follow(first, added, own.epoch)


async def _lead(added: PairedShard, epoch: int) -> None:
    unknown = Renewal(epoch, added.name, 0, exposed=True)
    ours = WitnessRecord(epoch, added.name, report=unknown)

    def unless_written(record: WitnessRecord) -> WitnessRecord:
        return ours if record.report is None and record.epoch <= epoch else record

    async with aclosing(added.witness()) as witness:
        await witness.create(ours)
        record = await witness.change(unless_written)
    if record is None or not record.is_of(unknown):
        raise SettingsError(f"The witness has another home or epoch for shard {added.number}.")
    await make_home(added, epoch)


async def _follow(first: PairedShard, added: PairedShard, epoch: int) -> None:
    async with aclosing(first.witness()) as witness:
        current = await witness.read()
    if current is None or current.epoch != epoch:
        raise SettingsError("This standby does not follow the home that the witness has.")
    unwritten = WitnessRecord(epoch, current.home)
    async with aclosing(added.witness()) as witness:
        if await witness.create(unwritten) != unwritten:
            # The home has the shard already, so it is copied like any other.
            return
    await added.database.run(
        "WITH empty AS (UPDATE shard SET role = 'standby'"
        " WHERE role = 'alone' AND position = 0 RETURNING 1)"
        " UPDATE region SET epoch = %(epoch)s, promised = %(epoch)s, parcel = 0,"
        " current_at = %(now)s FROM empty",
        {"epoch": epoch, "now": system_clock()},
    )
