"""Lets `serve` start while some shards are down, and take those into use when they are back.

The shards that are up must pass the usual start-up checks: the list of shards, the secret, their
high-water marks, and that none is a held copy. That is as much as a process that had kept running
would know. In a pair of regions, the standby is promoted instead.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import structlog

from infra.event_store.databases import database_of, open_databases
from infra.event_store.shard_identity import is_as_listed
from infra.postgres.backups.holding import restoration_of, shortfalls
from infra.postgres.database import Database
from infra.postgres.migrations import MigrationError, migrate
from infra.security.secret_keys import recognize_secret
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from orchestration.ports import UnavailableError

log = structlog.get_logger()

_POLL_SECONDS = 1.0


@asynccontextmanager
async def open_to_serve(installation: Installation) -> AsyncIterator[list[Database]]:
    """Like `open_databases`, but a database that is down is marked `is_absent`."""
    settings = installation.settings
    async with AsyncExitStack() as stack:
        try:
            databases = await stack.enter_async_context(open_databases(installation))
        except UnavailableError as error:
            if settings.database.shard_count == 1 or settings.region.is_paired:
                raise
            numbers = range(settings.database.shard_count)
            databases = [stack.enter_context(database_of(installation, n)) for n in numbers]
            if _is_refusal(error) or not await _open_present(stack, installation, databases):
                raise
        yield databases


def _is_refusal(error: UnavailableError) -> bool:
    """A wrong password or name is no outage, and a process with one must not replace a good one."""
    return "FATAL" in str(error) and "the database system is" not in str(error)


async def _open_present(
    stack: AsyncExitStack, installation: Installation, databases: Sequence[Database]
) -> bool:
    """Returns whether they can serve without the others."""
    answers = await asyncio.gather(*(each.answers() for each in databases))
    for number, database in enumerate(databases):
        if not answers[number]:
            database.is_absent = True
            stack.push_async_exit(database)
            continue
        await migrate(database)
        await stack.enter_async_context(database)
        if (
            not await is_as_listed(database, number, installation.settings)
            or await shortfalls([database], [installation.high_water[number]])
            or await restoration_of([database])
        ):
            return False
    return any(answers)


async def admit_absent(installation: Installation, databases: Sequence[Database]) -> None:
    """Takes each absent shard into use once it passes the checks of a start."""
    last_refusal = None
    while absent := [each for each in databases if each.is_absent]:
        await asyncio.sleep(_POLL_SECONDS)
        if not any(await asyncio.gather(*(each.answers() for each in absent))):
            continue
        try:
            async with open_to_serve(installation) as checked:
                await recognize_secret(installation, checked)
                for database, twin in zip(databases, checked, strict=False):
                    if database.is_absent and not twin.is_absent:
                        if found := await restoration_of([twin]):
                            raise SettingsError(found.why_not_served)
                        await database.admit()
        except (UnavailableError, SettingsError, MigrationError) as error:
            if str(error) != last_refusal:
                log.warning("shard_not_admitted", why=str(error))
            last_refusal = str(error)
    # A worker that returns is started again.
    await asyncio.Event().wait()
