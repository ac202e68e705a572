"""Issuing and revoking an API key, for the API, the console and the command line."""

import asyncio
from collections.abc import Sequence

from domain.core.ids import HOUSE, book_of
from domain.merchants.keys import ApiKey, IssueKey, RevokeKey
from infra.security import platform_keys
from infra.security.api_keys import TRUST_SECONDS
from infra.security.evidence import WrittenShard
from orchestration.ports import CommandBus
from projections import merchants


async def issue_in_shards(
    bus: CommandBus, shards: Sequence[WrittenShard], command: IssueKey
) -> ApiKey:
    issued = await bus.submit(command)
    if issued.role == "platform":
        await platform_keys.copy_to_all(shards)
    return issued


async def revoke_and_list_issued(
    bus: CommandBus, shards: Sequence[WrittenShard], actor: str, key_id: str
) -> list[str]:
    """Revokes a key. Returns the working platform keys that it issued, directly or not.

    Those keys stay valid, because rotating a key means having it issue its own replacement.
    """
    await bus.submit(RevokeKey(actor=actor, key_id=key_id))
    try:
        if book_of(key_id) == HOUSE:
            await platform_keys.revoke_copies(shards, key_id)
    finally:
        await asyncio.sleep(TRUST_SECONDS)
    working, makers = [], [key_id]
    async with shards[0].reads.fresh() as connection:
        while made := await merchants.keys_issued_by(connection, makers):
            working += [each for each, works in made if works]
            makers = [each for each, _ in made]
    return working
