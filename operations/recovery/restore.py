"""Making a new installation, or a new vault, from a backup."""

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from psycopg import sql

from domain.core.values import to_instant
from infra.clock import system_clock
from infra.event_store import redaction_files
from infra.event_store.databases import open_databases
from infra.postgres.backups.dumps import ProgressCallback, find_program, load
from infra.postgres.backups.holding import hold
from infra.postgres.backups.manifest import FILES, Manifest, copy_privately, new_folder
from infra.postgres.cluster.users import private_cluster
from infra.postgres.database import Database
from infra.projector.rebuild import rebuild
from infra.security.secret_keys import recognize_secret
from infra.settings.base import Secret, SettingsError
from infra.settings.database import read_url
from infra.settings.installation import (
    SETTINGS_FILE,
    Installation,
    keep_secret,
    parse_settings,
    write_privately,
)
from operations.recovery.backup import fingerprint
from orchestration.ports import UnavailableError
from vault import settings as vault_settings
from vault.deletions import append_deletions, read_deletions
from vault.instance import DATABASE_FILE, database_of, open_vault


class _Backup(NamedTuple):
    path: Path
    manifest: Manifest
    progress: ProgressCallback

    def report_rebuild(self, done: int, total: int) -> None:
        self.progress(f"Read models: {done:,} of {total:,} events")


async def restore(
    backup: Path,
    folder: Path,
    urls: Sequence[str],
    secrets: Path | None,
    actor: str,
    progress: ProgressCallback,
) -> Manifest:
    """Without URLs the copy keeps a private cluster."""
    manifest, folder = Manifest.load(backup), folder.absolute()
    if len(urls) not in (0, 1, len(manifest.dumps)):
        raise SettingsError(
            f"Give --database-url once, or once for each of the {len(manifest.dumps)} shards."
        )
    missing = [name for name in manifest.kept_apart if not (secrets and (secrets / name).is_file())]
    if missing:
        raise SettingsError(
            f"These were kept apart from the backup: {', '.join(missing)}. "
            "Give --secrets a folder that holds them under those names."
        )
    with new_folder(folder):
        for name in manifest.checksums.keys() - {*manifest.dumps, f"{FILES}/{SETTINGS_FILE}"}:
            copy_privately(backup / name, folder, name.removeprefix(f"{FILES}/"))
        for name in manifest.kept_apart:
            copy_privately((secrets or backup) / name, folder, name)
        if manifest.kind == "vault":
            for place in filter(None, (secrets, Path(manifest.origin))):
                append_deletions(folder, read_deletions(place))
            await _restore_vault(_Backup(backup, manifest, progress), folder, urls)
        else:
            await _restore_installation(_Backup(backup, manifest, progress), folder, urls, actor)
    return manifest


async def _restore_installation(
    backup: _Backup, folder: Path, urls: Sequence[str], actor: str
) -> None:
    manifest = backup.manifest
    text = _settings_of_the_copy(backup.path, folder, urls, len(manifest.dumps))
    installation = Installation(folder, parse_settings(text, folder / SETTINGS_FILE))
    if fingerprint(installation) != manifest.secret_fingerprint:
        raise SettingsError(
            "The installation's secret is not the one that this backup was made under, so what "
            "is sealed in it could not be read."
        )
    database = installation.settings.database
    with ExitStack() as stack:
        targets = [
            (stack.enter_context(installation.database(number)), database.schema_of(number))
            for number in range(len(manifest.dumps))
        ]
        async with _loaded(backup, targets):
            async with open_databases(installation, to_hold=True) as databases:
                await recognize_secret(installation, databases)
                since = to_instant(manifest.taken_at)
                high_water, now = installation.high_water, system_clock()
                await hold(databases, high_water, since, now, actor, origin=manifest.origin)
                # This verifies every book's hash chain, so a damaged log fails the restore.
                for each in databases:
                    await rebuild(each, backup.report_rebuild)
            settings = backup.path / FILES / SETTINGS_FILE
            theirs = parse_settings(settings.read_text("utf-8-sig"), settings)
            inherit_redactions(installation, Installation(Path(manifest.origin), theirs))
            # The settings are written last, so that no command can run on a copy that is not held.
            write_privately(folder / SETTINGS_FILE, text)


def inherit_redactions(copy: Installation, original: Installation) -> None:
    """Add the original's list of redactions to the copy's, from wherever its mark was kept."""
    if original.settings.installation == copy.settings.installation:
        for ours, theirs in zip(copy.high_water, original.high_water, strict=False):
            missing = set(redaction_files.read(theirs)).difference(redaction_files.read(ours))
            redaction_files.append(ours, sorted(missing))


def _settings_of_the_copy(backup: Path, folder: Path, urls: Sequence[str], shards: int) -> str:
    """Returns the original's settings, changed to use the copy's own databases and no standby."""
    document: Any = tomlkit.parse((backup / FILES / SETTINGS_FILE).read_text("utf-8-sig"))
    for name in ("name", "peer_url", "witness"):
        document.get("region", {}).pop(name, None)
    database = document.setdefault("database", {})
    for name in ("url", "pooled_url", "more_shards", "high_water_folder"):
        database.pop(name, None)
    places = [
        {"url": keep_secret(folder, f"database_url_{number}" if number else "database_url", url)}
        for number, url in enumerate(urls)
    ]
    places += [{} for _ in range(shards - len(places))]
    database.update(places[0])
    if shards > 1:
        database["more_shards"] = places[1:]
    return tomlkit.dumps(document)


async def _restore_vault(backup: _Backup, folder: Path, urls: Sequence[str]) -> None:
    if urls:
        write_privately(folder / DATABASE_FILE, urls[0] + "\n")
        read_url(Secret(file=Path(DATABASE_FILE)), folder)
    schema = vault_settings.load(folder).schema_name
    with database_of(folder, private_cluster) as conninfo:
        # Opening the vault checks that the keys belong to this database.
        async with _loaded(backup, [(conninfo, schema)]), open_vault(folder, private_cluster):
            pass


@asynccontextmanager
async def _loaded(backup: _Backup, targets: Sequence[tuple[str, str]]) -> AsyncIterator[None]:
    """If the work fails, the schemas that this run made are dropped again."""
    path, manifest, progress = backup
    program, _ = find_program("pg_restore", manifest.postgresql)
    for conninfo, schema in targets:
        await _require_room(Database(conninfo, schema), manifest)
    made = []
    try:
        for (conninfo, schema), name in zip(targets, manifest.dumps, strict=True):
            await load(program, conninfo, path / name, progress)
            made.append(Database(conninfo, schema))
        yield
    except BaseException:
        for database in made:
            with suppress(UnavailableError):
                await _drop(database)
        raise


async def _require_room(database: Database, manifest: Manifest) -> None:
    async with database.own_connection() as connection:
        if connection.info.server_version // 10_000 < manifest.postgresql:
            raise SettingsError(f"This backup needs PostgreSQL {manifest.postgresql} or later.")
        cursor = await connection.execute(
            "SELECT FROM pg_namespace WHERE nspname IN (%s, %s)",
            [database.schema, database.read_schema],
        )
        if cursor.rowcount:
            raise SettingsError(
                f"The database {connection.info.dbname} already has the schema {database.schema}. "
                "A restore overwrites nothing: give it a new database."
            )


async def _drop(database: Database) -> None:
    names = map(sql.Identifier, (database.schema, database.read_schema))
    async with database.own_connection() as connection:
        await connection.execute(sql.SQL("DROP SCHEMA IF EXISTS {}, {} CASCADE").format(*names))
