"""Checks the list of shards in the settings against the identity stored in each shard."""

from collections.abc import Sequence
from typing import NamedTuple

from domain.core.ids import HOUSE
from infra.postgres import serving_processes
from infra.postgres.database import Database
from infra.settings import Settings
from infra.settings.base import SettingsError
from orchestration.ports import UnavailableError

_READ = """
SELECT installation, domain, number, shards, position > 0,
       EXISTS (SELECT FROM books WHERE book > %s),
       serving AND lease_until > clock_timestamp()
       AND EXISTS (SELECT FROM pg_stat_activity WHERE application_name = holder)
FROM shard_identity, shard
"""
_ADVICE = "Check `url` under [database] and the order of [[database.more_shards]]."


class _Identity(NamedTuple):
    installation: str | None
    domain: str | None
    number: int | None
    shards: int
    has_events: bool
    has_merchants: bool
    is_served: bool


async def recognize(databases: Sequence[Database], settings: Settings) -> None:
    """Refuse shards that are not this installation's, and register any that are new."""
    ours, count = settings.installation, len(databases)
    found = [await _read(database) for database in databases]
    for number, identity in enumerate(found):
        _check(identity, number, settings)
    known = max((each.shards for each in found if each.installation == ours), default=0)
    if known > count:
        raise SettingsError(
            f"This installation has {known} shards, and its settings list {count}. "
            "A shard cannot be taken out of [[database.more_shards]]."
        )
    if any(each.is_served and 0 < each.shards < count for each in found):
        raise SettingsError(
            "A process is still serving with fewer shards, and would not see the new one's "
            "books. Run `counterfoil reload` to add the shard."
        )
    # In a paired region an empty shard only ever becomes a copy of the home's.
    for number in range(0 if settings.region.is_paired else known):
        # It is read again, because another process may have been registering it meanwhile.
        if ours not in (found[number].installation, (await _read(databases[number])).installation):
            raise SettingsError(
                f"Shard {number} is not in the database that the settings lead to. {_ADVICE}"
            )

    for number, identity in enumerate(found):
        await _name(databases[number], identity, number, settings)
    if any((each.installation, each.shards) != (ours, count) for each in found):
        await register(databases)


async def is_as_listed(database: Database, number: int, settings: Settings) -> bool:
    """Whether this shard is already the one that the settings say, of as many as they list."""
    listed = settings.installation, settings.region.domain, number, settings.database.shard_count
    return (await _read(database))[:4] == listed


async def recognize_new(database: Database, number: int, settings: Settings) -> None:
    """Refuse a shard to be added whose database is another's, and otherwise mark it as ours."""
    identity = await _read(database)
    _check(identity, number, settings)
    await _name(database, identity, number, settings)


async def register(databases: Sequence[Database]) -> None:
    """Let data be placed in all of these shards, and stop every process that has fewer.

    Whoever places data asks the first shard, which goes last. By then a read of any shard fails in
    a process that would miss that data.
    """
    for database in reversed(databases):
        await _write(database, "shards = greatest(shards, %s)", len(databases))


async def registered_shards(database: Database) -> int:
    ((count,),) = await database.fetch_all("SELECT shards FROM shard_identity")
    return int(count)


def require_all_shards(known: int, registered: int) -> None:
    if registered > known:
        raise UnavailableError("A shard was added after this process started. Try again.")


async def is_served(house: Database) -> bool:
    """The lease shows a process that has not listed itself yet, or is of an earlier release."""
    return (await _read(house)).is_served or bool(await serving_processes.listed(house))


async def _name(database: Database, identity: _Identity, number: int, settings: Settings) -> None:
    if identity[:3] != (wanted := (settings.installation, settings.region.domain, number)):
        assignments = (
            "installation = %s, domain = %s, number = %s,"
            " shards = CASE WHEN installation = %s THEN shards ELSE 0 END"
        )
        await _write(database, assignments, *wanted, settings.installation)


def _check(identity: _Identity, number: int, settings: Settings) -> None:
    if identity.installation is None or not identity.has_events:
        return
    if identity.installation != settings.installation:
        raise SettingsError(
            f"The database of shard {number} belongs to the installation "
            f"{identity.installation!r}, and this one is {settings.installation!r}. {_ADVICE}"
        )
    if identity.number != number:
        raise SettingsError(
            f"The database of shard {number} holds shard {identity.number}. {_ADVICE}"
        )
    if identity.has_merchants and identity.domain != settings.region.domain:
        raise SettingsError(
            f"These merchants were created in the residency domain {identity.domain!r}, and "
            f"`region.domain` is {settings.region.domain!r}. A merchant's domain cannot change."
        )


async def _read(database: Database) -> _Identity:
    (row,) = await database.fetch_all(_READ, [HOUSE])
    return _Identity(*row)


async def _write(database: Database, assignments: str, *values: object) -> None:
    await database.run(f"UPDATE shard_identity SET {assignments}", values)
