"""An installation's folder: its settings, its secrets and, unless told otherwise, its database."""

import os
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import pydantic
import pydantic_settings
import tomlkit

from infra.event_store.high_water import HighWaterFiles
from infra.limits import Limiter
from infra.postgres.cluster.users import ensure_running, private_cluster
from infra.providers import registry
from infra.providers.connection import VaultAddress
from infra.providers.vault import Vault
from infra.security.keyring import Keyring
from infra.settings import Settings
from infra.settings.base import SettingsError
from infra.settings.database import read_url
from orchestration.providers import Finding, Provider

SETTINGS_FILE = "counterfoil.toml"


def write_privately(path: Path, text: str) -> None:
    """Replace a file all at once, readable by its owner only."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> None:
    """For a folder, this makes the names of its files survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def keep_secret(folder: Path, name: str, secret: str) -> Any:
    """Store a secret in the installation, and return the setting that points to it."""
    write_privately(folder / "secrets" / name, secret + "\n")
    place = tomlkit.inline_table()
    place["file"] = f"secrets/{name}"
    return place


def parse_settings(text: str, origin: Path) -> Settings:
    try:
        return Settings(**tomllib.loads(text))
    except (tomllib.TOMLDecodeError, pydantic_settings.SettingsError) as error:
        raise SettingsError(f"{origin}: {error}") from None
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise SettingsError(f"{origin}: {'; '.join(faults)}") from None


class Installation:
    def __init__(self, folder: Path, settings: Settings, text: str = "") -> None:
        self.folder = folder
        self.settings = settings
        self.text = text
        """The file as it was when the settings were read from it."""

    @classmethod
    def load(cls, folder: Path) -> "Installation":
        folder = folder.absolute()
        text = read_settings(folder)
        return cls(folder, parse_settings(text, folder / SETTINGS_FILE), text)

    def take_settings_of(self, loaded: "Installation") -> None:
        self.settings, self.text = loaded.settings, loaded.text
        vars(self).pop("high_water", None)

    def keep_to_shards(self, count: int) -> None:
        """Leave out the shards that the file lists, but that have not been added yet."""
        self.take_settings_of(
            Installation(self.folder, self.settings.with_shards(count), self.text)
        )

    @contextmanager
    def edit(self) -> Iterator[tomlkit.TOMLDocument]:
        """Change the settings file, keeping its comments. An invalid result is not saved."""
        document = tomlkit.parse(read_settings(self.folder))
        yield document
        text = tomlkit.dumps(document)
        self.settings, self.text = parse_settings(text, self.folder / SETTINGS_FILE), text
        write_privately(self.folder / SETTINGS_FILE, text)

    @cached_property
    def keyring(self) -> Keyring:
        return Keyring(lambda: self.settings.secret.read(self.folder))

    @property
    def secret_place(self) -> str:
        place = self.settings.secret
        return str(self.folder / place.file) if place.file else f"${place.env}"

    def key(self, purpose: str) -> bytes:
        """For keyed hashes. They must match earlier ones, so a rotation leaves these keys alone."""
        return self.keyring.key(self.keyring.first, purpose)

    def database(self, shard: int = 0) -> AbstractContextManager[str]:
        """The connection string. A private cluster runs for as long as this is held."""
        url = self.settings.database.url_of(shard)
        if url is None:
            return private_cluster(self.folder / "postgres")
        return nullcontext(read_url(url, self.folder))

    @cached_property
    def high_water(self) -> list[HighWaterFiles]:
        """Each shard's mark. The copy in the user's state folder is for the day when the whole
        installation's folder is put back from a snapshot."""
        database = self.settings.database
        place = sha256(os.fsencode(self.folder.resolve())).hexdigest()[:16]
        folders = [self.folder / database.high_water_folder / self.settings.installation]
        with suppress(RuntimeError):
            state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
            folders.append(state / "counterfoil" / f"{self.settings.installation}-{place}")
        return [
            HighWaterFiles([folder / database.schema_of(number) for folder in folders])
            for number in range(database.shard_count)
        ]

    def revive_database(self) -> None:
        if self.settings.database.url is None:
            ensure_running(self.folder / "postgres")

    def connect_provider(self, name: str) -> Provider:
        provider = self.settings.providers.get(name)
        if provider is None:
            known = ", ".join(self.settings.providers) or "none"
            raise SettingsError(f"No provider is named {name!r}. Configured: {known}.")
        try:
            connection = replace(provider.connection(self.folder), vault=self._vault_address())
            return registry.connect(provider.protocol, connection)
        except ValueError as error:
            raise SettingsError(f"providers.{name}: {error}") from None

    def connect_providers(self) -> dict[str, Provider]:
        return {name: self.connect_provider(name) for name in self.settings.providers}

    async def check_provider(self, name: str) -> list[Finding]:
        """Try its address, key and account, without moving money."""
        provider = self.connect_provider(name)
        try:
            return list(await provider.check())
        finally:
            await provider.close()

    @cached_property
    def limiter(self) -> Limiter:
        return Limiter(self.settings.limits)

    @cached_property
    def vault(self) -> Vault:
        return Vault(self._vault_address())

    async def close(self) -> None:
        """Ends the connections to the vault, if any were made."""
        if vault := vars(self).pop("vault", None):
            await vault.close()

    def _vault_address(self) -> VaultAddress | None:
        vault = self.settings.vault
        return vault.address(self.folder, self.settings.region.domain) if vault else None


def read_settings(folder: Path) -> str:
    path = folder / SETTINGS_FILE
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise SettingsError(
            f"There is no installation in {folder}. Make one with `counterfoil init`."
        ) from None
    except (OSError, UnicodeDecodeError) as error:
        raise SettingsError(f"{path} cannot be read: {error}") from None
