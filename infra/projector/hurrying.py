"""A reader in one process asks the projector in another to project at once."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from domain.core.decision import Command, Decision
from infra.event_store.shard import CommandForwarder, Shard
from infra.projector.follower import Follower
from orchestration.ports import UnavailableError

# The reader then asks the database again, in case the lease holder has been replaced.
_LONGEST_WAIT_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class HurryProjector(Command[bool]):
    """Its result says whether the read models have got there. It is forwarded, never decided."""

    position: int

    def decide(self, decision: Decision) -> bool:
        raise NotImplementedError


async def hurry_at_the_holder(shard: Shard, forwarder: CommandForwarder, position: int) -> bool:
    if address := shard.holder_elsewhere:
        with suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(2 * _LONGEST_WAIT_SECONDS):
                command = HurryProjector(position=position)
                return bool(await forwarder.forward(address, command, None))
    return False


async def hurry_here(follower: Follower, position: int) -> bool:
    loop = asyncio.get_running_loop()
    give_up_at = loop.time() + _LONGEST_WAIT_SECONDS
    while follower.position < position and (left := give_up_at - loop.time()) > 0:
        follower.hurry()
        await follower.progress(left)
    return follower.position >= position
