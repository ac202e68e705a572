"""Opens and migrates the databases of an installation's shards."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from infra.clock import system_clock
from infra.event_store.shard_identity import is_served, recognize, registered_shards
from infra.postgres.backups.holding import hold_if_behind
from infra.postgres.database import Database
from infra.postgres.migrations import migrate
from infra.processes import PROCESSES
from infra.settings.database import read_url
from infra.settings.installation import Installation


@contextmanager
def database_of(installation: Installation, number: int) -> Iterator[Database]:
    settings = installation.settings.database
    pooled_url = settings.pooled_url_of(number)
    pooler = read_url(pooled_url, installation.folder) if pooled_url else None
    pool_size = min(settings.pool_size, PROCESSES.max_pool_size)
    with installation.database(number) as conninfo:
        yield Database(conninfo, settings.schema_of(number), pool_size=pool_size, pooler=pooler)


@asynccontextmanager
async def open_database(installation: Installation, number: int = 0) -> AsyncIterator[Database]:
    with database_of(installation, number) as database:
        await migrate(database)
        async with database:
            yield database


@asynccontextmanager
async def open_databases(
    installation: Installation, *, to_hold: bool = False
) -> AsyncIterator[list[Database]]:
    """Opens every shard's database, and holds the installation if one has lost acknowledged events.

    A caller that holds the databases itself, as a restore does, passes `to_hold`. While others
    are serving, a shard that has only been appended to the settings waits for a reload.
    """
    async with AsyncExitStack() as stack:
        databases = [await stack.enter_async_context(open_database(installation))]
        count = listed = installation.settings.database.shard_count
        if 0 < (added := await registered_shards(databases[0])) < listed:
            count = added if await is_served(databases[0]) else listed
        while (number := len(databases)) < count:
            databases.append(await stack.enter_async_context(open_database(installation, number)))
            # The first shard is the last to learn of an addition.
            count = max(count, min(await registered_shards(databases[-1]), listed))
        if count < listed:
            installation.keep_to_shards(count)
        await recognize(databases, installation.settings)
        # A paired home's writer refuses such a log instead, so that the standby can be promoted.
        if not (to_hold or installation.settings.region.is_paired):
            await hold_if_behind(databases, installation.high_water, system_clock())
        yield databases
