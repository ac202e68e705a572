"""Stops a frozen promotion or rejoin from blocking a later run, or from undoing it on waking.

The server takes its locks away after a few seconds of silence. It may still wake at any later time,
so no step relies on the lock: each is harmless when it comes late, or checks the shard's state.
"""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from psycopg import AsyncConnection

from infra.event_store.store import FencedError
from infra.postgres.database import Database
from infra.postgres.locks import exclusive_lock
from infra.regions.shard_state import ShardState, shard_state_in

_SILENCE_SECONDS = 4.0


class OvertakenError(FencedError):
    """The shard's role or epoch is no longer the one that this run was planned for."""

    def __init__(self) -> None:
        super().__init__(
            "This region's role has changed since the command began, so it has stopped. See "
            "`counterfoil region status`."
        )


def one_at_a_time(database: Database) -> AbstractAsyncContextManager[object]:
    """Makes a second run wait for one that is working, so that they do not stop each other."""
    return exclusive_lock(database, "role", _SILENCE_SECONDS)


@asynccontextmanager
async def changing_role(database: Database) -> AsyncIterator[AsyncConnection]:
    """A transaction that may take long, but that the server ends if this process freezes."""
    async with database.pooled(None) as connection, connection.transaction():
        await connection.execute(
            "SELECT set_config('idle_in_transaction_session_timeout', %s, true)",
            [f"{_SILENCE_SECONDS:.0f}s"],
        )
        yield connection


async def require_unchanged(connection: AsyncConnection, seen: ShardState) -> None:
    """In a transaction, the shard then stays as it was seen until the commit."""
    await connection.execute("SELECT FROM shard FOR UPDATE")
    now = await shard_state_in(connection)
    if (now.stage, now.position) != (seen.stage, seen.position):
        raise OvertakenError
