"""Making a backup. It writes nothing to the database, not even a migration."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

from psycopg import AsyncConnection, errors, sql

from domain.core.values import Instant, to_datetime
from infra.clock import system_clock
from infra.inbox.maintenance import keep_partitions
from infra.postgres.backups.dumps import ProgressCallback, dump, find_program
from infra.postgres.backups.manifest import (
    FILES,
    Manifest,
    checksum,
    copy_privately,
    is_inside,
    new_folder,
)
from infra.postgres.cluster.users import private_cluster
from infra.postgres.database import Database
from infra.security.secret_keys import check_secret
from infra.settings.base import Secret, SettingsError
from infra.settings.installation import SETTINGS_FILE, Installation
from infra.settings.named_files import secrets_and_paths
from vault import settings as vault_settings
from vault.instance import database_of

# These settings point at the original's databases, which a restored copy must never use.
_OF_THE_ORIGINAL = ("database.", "region.witness")

# A standby may lag by any amount, so its backup is dated by its last event.
_POSITION = """
SELECT shard.position,
       CASE WHEN role IN ('alone', 'home') THEN NULL ELSE coalesce(recorded_at, 0) END
FROM {0}.shard LEFT JOIN {0}.events ON events.position = shard.position
"""


class _Snapshot(NamedTuple):
    conninfo: str
    connection: AsyncConnection
    name: str


def fingerprint(installation: Installation) -> str:
    return installation.key("backup fingerprint")[:8].hex()


async def back_up(
    folder: Path, backup: Path, progress: ProgressCallback, *, with_secrets: bool
) -> Manifest:
    folder, backup = folder.absolute(), backup.absolute()
    if (folder / vault_settings.SETTINGS_FILE).exists():
        return await _back_up_vault(folder, backup, progress)
    installation = Installation.load(folder)
    database = installation.settings.database
    numbers = range(database.shard_count)
    schemas = [database.schema_of(number) for number in numbers]
    with new_folder(backup):
        async with AsyncExitStack() as stack:
            conninfos = [stack.enter_context(installation.database(n)) for n in numbers]
            taken_at = system_clock()
            shards = [
                await stack.enter_async_context(each.own_connection())
                for each in map(Database, conninfos, schemas)
            ]
            for connection, schema in zip(shards, schemas, strict=True):
                await keep_partitions(connection, schema)
            snapshots = await _snapshots(stack, conninfos)
            positions = [await _position(*pair) for pair in zip(snapshots, schemas, strict=True)]
            # With another secret beside it, the backup could not be restored.
            await check_secret(installation, shards)
            dumped = await _dump(snapshots, schemas, backup, progress)
        plain, secret, elsewhere = _files_named_by(installation.settings, folder)
        copied = [SETTINGS_FILE, *plain, *(secret if with_secrets else ())]
        dumped["checksums"] |= _copy(folder, copied, backup)
        manifest = Manifest(
            kind="installation",
            taken_at=to_datetime(min(taken_at if at is None else at for _, at in positions)),
            origin=str(folder),
            events=sum(position for position, _ in positions),
            kept_apart=[] if with_secrets else secret,
            elsewhere=elsewhere,
            secret_fingerprint=fingerprint(installation),
            **dumped,
        )
        manifest.save(backup)
    return manifest


async def _back_up_vault(folder: Path, backup: Path, progress: ProgressCallback) -> Manifest:
    """Leaves out the vault's keys: with them the cards stay readable after a key is retired."""
    settings = vault_settings.load(folder)
    with new_folder(backup):
        async with AsyncExitStack() as stack:
            conninfo = stack.enter_context(database_of(folder, private_cluster))
            taken_at = system_clock()
            snapshots = await _snapshots(stack, [conninfo])
            dumped = await _dump(snapshots, [settings.schema_name], backup, progress)
            in_use = sql.SQL(
                "SELECT key_id FROM {0}.cards WHERE key_id > '' UNION SELECT key_id FROM {0}.state"
            ).format(sql.Identifier(settings.schema_name))
            keys = await (await snapshots[0].connection.execute(in_use)).fetchall()
        plain, _, elsewhere = _files_named_by(settings, folder)
        secret = [name for name in plain if Path(name) == settings.tls.key]
        copied = [vault_settings.SETTINGS_FILE, *(name for name in plain if name not in secret)]
        dumped["checksums"] |= _copy(folder, copied, backup)
        secret += [vault_settings.SERVICE_KEY_FILE, "keys/identity"]
        manifest = Manifest(
            kind="vault",
            taken_at=to_datetime(taken_at),
            origin=str(folder),
            kept_apart=secret + [f"keys/{key_id}.key" for (key_id,) in sorted(keys)],
            elsewhere=elsewhere,
            **dumped,
        )
        manifest.save(backup)
    return manifest


async def _snapshots(stack: AsyncExitStack, conninfos: Sequence[str]) -> list[_Snapshot]:
    """Opens a snapshot for each shard. Shards in the same database share one.

    The house's is taken first, as for a report, so that the others contain every entry that its
    period closes counted.
    """
    connections = {
        conninfo: await stack.enter_async_context(Database(conninfo, "public").own_connection())
        for conninfo in dict.fromkeys(conninfos)
    }
    snapshots = {}
    for conninfo, connection in connections.items():
        await connection.execute(
            "SET idle_in_transaction_session_timeout = 0;"
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        )
        ((name,),) = await (await connection.execute("SELECT pg_export_snapshot()")).fetchall()
        snapshots[conninfo] = _Snapshot(conninfo, connection, name)
    return [snapshots[conninfo] for conninfo in conninfos]


async def _position(snapshot: _Snapshot, schema: str) -> tuple[int, Instant | None]:
    try:
        cursor = await snapshot.connection.execute(
            sql.SQL(_POSITION).format(sql.Identifier(schema))
        )
    except (errors.UndefinedTable, errors.InsufficientPrivilege):
        raise SettingsError(f"There is no ledger to be read in the schema {schema}.") from None
    ((position, behind_at),) = await cursor.fetchall()
    return position, behind_at


async def _dump(
    snapshots: Sequence[_Snapshot], schemas: Sequence[str], backup: Path, progress: ProgressCallback
) -> dict[str, Any]:
    newest = max(each.connection.info.server_version for each in snapshots) // 10_000
    program, major = find_program("pg_dump", newest)
    checksums = {}
    for (conninfo, _, snapshot), schema in zip(snapshots, schemas, strict=True):
        name = f"{schema}.dump"
        checksums[name] = await dump(program, conninfo, schema, snapshot, backup / name, progress)
    return {"postgresql": major, "dumps": list(checksums), "checksums": checksums}


def _files_named_by(settings: object, folder: Path) -> tuple[list[str], list[str], list[str]]:
    """Returns the folder's plain files, its secret files, and what is kept elsewhere."""
    plain, elsewhere = set(), set()
    # No setting names some of these, such as the key that signs audit checkpoints.
    secret = {str(path.relative_to(folder)) for path in folder.glob("secrets/*") if path.is_file()}
    for name, place in secrets_and_paths(settings):
        path = place.file if isinstance(place, Secret) else place
        if name.startswith(_OF_THE_ORIGINAL):
            secret.discard(str(path))
        elif path is None or not is_inside(path):
            elsewhere.add(str(path or f"${getattr(place, 'env', '')}"))
        elif isinstance(place, Secret):
            secret.add(str(path))
        elif (folder / path).is_file():
            plain.add(str(path))
    return sorted(plain), sorted(secret), sorted(elsewhere)


def _copy(folder: Path, names: Sequence[str], backup: Path) -> dict[str, str]:
    return {
        f"{FILES}/{name}": checksum(copy_privately(folder / name, backup, f"{FILES}/{name}"))
        for name in names
    }
