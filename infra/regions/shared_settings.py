"""Replicates the home's settings to the standby. They refer to secrets, but never contain one."""

import tomllib
from typing import Any

import tomlkit

from infra.postgres.database import Database
from infra.settings.installation import SETTINGS_FILE, Installation, parse_settings

_OWN = frozenset({"database", "installation", "kafka", "region", "secret", "vault"})


def shared_part(installation: Installation) -> dict[str, Any]:
    return shared_in((installation.folder / SETTINGS_FILE).read_text("utf-8-sig"))


def shared_in(text: str) -> dict[str, Any]:
    return {name: value for name, value in tomllib.loads(text).items() if name not in _OWN}


async def offer(database: Database, shared: dict[str, Any]) -> None:
    await database.run(
        "INSERT INTO shared_settings (document) VALUES (%s) ON CONFLICT (only_row) DO UPDATE"
        " SET document = excluded.document WHERE shared_settings.document <> excluded.document",
        [tomlkit.dumps(shared)],
    )


async def offered(database: Database) -> dict[str, Any] | None:
    row = await database.fetch_one("SELECT document FROM shared_settings")
    return tomllib.loads(row[0]) if row else None


async def adopt(installation: Installation, shared: dict[str, Any]) -> None:
    """Raises `SettingsError`, and changes nothing, if this region could not start with them."""
    folder = installation.folder
    with Installation.load(folder).edit() as document:
        for name in [name for name in document if name not in _OWN | shared.keys()]:
            del document[name]
        for name, value in shared.items():
            if document.get(name) != value:
                document[name] = value
        trial = Installation(
            folder, parse_settings(tomlkit.dumps(document), folder / SETTINGS_FILE)
        )
        for name in trial.settings.providers:
            await trial.connect_provider(name).close()
