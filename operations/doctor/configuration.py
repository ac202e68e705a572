"""Checks the settings, and the secrets that they name."""

import shlex
import stat
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydantic
import pydantic_settings

from infra.settings import Settings
from infra.settings.base import Secret, SettingsError
from infra.settings.installation import SETTINGS_FILE, Installation, read_settings
from infra.settings.named_files import secrets_and_paths
from operations.doctor.findings import Finding, Findings, fault, ok, warning

# If these sections fell back to defaults, the checks would examine the wrong installation.
_ESSENTIAL = ("installation", "secret", "database", "region")
_SHORTEST_SECRET = 32


def usable_settings(folder: Path) -> tuple[Settings | None, list[Finding]]:
    """A section that is wrong is left out, so that all the others can still be checked."""
    path = folder / SETTINGS_FILE
    try:
        document = tomllib.loads(read_settings(folder))
        return Settings(**document), [ok("settings: file", f"{path} is valid.")]
    except (tomllib.TOMLDecodeError, pydantic_settings.SettingsError) as error:
        raise SettingsError(f"{path}: {error}") from None
    except pydantic.ValidationError as error:
        errors = error.errors()
    cure = f"Correct it in {path}, or in the COUNTERFOIL_ variable that overrides it."
    found = [fault(f"settings: {'.'.join(map(str, e['loc']))}", e["msg"], cure) for e in errors]
    with suppress(pydantic.ValidationError):
        if all(_leave_out(document, each["loc"]) for each in errors):
            return Settings(**document), found
    return None, [*found, warning("settings", "Nothing else was checked.", "Fix these first.")]


def _leave_out(document: dict[str, Any], location: tuple[int | str, ...]) -> bool:
    section, *within = map(str, location)
    if section in ("providers", "bank_accounts") and within:
        document.get(section, {}).pop(within[0], None)
    else:
        document.pop(section, None)
    return section not in _ESSENTIAL


async def check_secrets(installation: Installation) -> Findings:
    folder = installation.folder
    secrets = [(n, p) for n, p in secrets_and_paths(installation.settings) if isinstance(p, Secret)]
    named = {secret.file for _, secret in secrets}
    # No setting names some secrets, such as the key that signs audit checkpoints.
    others = {path.relative_to(folder) for path in folder.glob("secrets/*") if path.is_file()}
    secrets += [(path.name, Secret(file=path)) for path in sorted(others - named)]
    troubles = [each for name, secret in secrets for each in _secret_problems(name, secret, folder)]
    for path in (folder, folder / SETTINGS_FILE, folder / "secrets"):
        if path.exists() and path.stat().st_mode & stat.S_IWOTH:
            detail = f"Every user of this machine can change {path}."
            troubles.append(fault("permissions", detail, f"Run `chmod o-w {_quoted(path)}`."))
    for finding in troubles or [ok("all", f"{len(secrets)} can be read, and by nobody else.")]:
        yield finding


def _secret_problems(name: str, secret: Secret, folder: Path) -> Iterator[Finding]:
    try:
        value = secret.read(folder)
    except SettingsError as error:
        cure = "Put the secret there, or run this with the service's user and environment."
        yield fault(name, str(error), cure)
        return
    if name == "secret" and len(value) < _SHORTEST_SECRET:
        detail = f"It is shorter than {_SHORTEST_SECRET} characters, and every key derives from it."
        yield warning(name, detail, "Before going live, make a new installation with `init`.")
    if secret.file:
        path = folder / secret.file
        mode = stat.S_IMODE(path.stat().st_mode)
        cure = f"Run `chmod 600 {_quoted(path)}`."
        if mode & (stat.S_IROTH | stat.S_IWOTH):
            yield fault(name, f"{path} is open to every user (mode {mode:o}).", cure)
        elif mode & (stat.S_IRGRP | stat.S_IWGRP):
            yield warning(name, f"{path} is open to its group (mode {mode:o}).", cure)


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))


async def check_choices(installation: Installation) -> Findings:
    settings = installation.settings
    if not settings.providers:
        detail = "No provider can be used, so no payment can be taken."
        yield warning("providers", detail, "Add one with `counterfoil provider add`.")
    if not any(provider.live for provider in settings.providers.values()):
        return
    if settings.database.url is None:
        detail = "Live payments are kept in the private cluster, which is one copy on one disk."
        cure = "Move to a server with a replica: `counterfoil backup`, then `restore`."
        yield warning("database.url", detail, cure)
    if settings.notifications.allow_private_addresses:
        detail = "A merchant can have webhooks sent into your own network."
        yield warning("notifications.allow_private_addresses", detail, "Set it to false.")
