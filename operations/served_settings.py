"""Compares the settings file with what the serving processes have, and checks a change to it."""

import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

import tomlkit

from infra.postgres.serving_processes import Served, ServingProcess
from infra.projector.reads import ShardStorage
from infra.settings import Settings
from infra.settings.base import SettingsError
from infra.settings.changes import Change, changed_files, changes, file_digests, refusal_of
from infra.settings.installation import Installation, parse_settings
from projections.provider_work import unresolved_payments


def served_from(installation: Installation) -> Served:
    # It is written out again without its comments, where people keep all kinds of things.
    text = tomlkit.dumps(tomllib.loads(installation.text))
    return Served(installation.settings.database.shard_count, text, file_digests(installation))


def settings_of(process: ServingProcess) -> Settings:
    """Our own environment overrides them as it does the file, so that it makes no difference."""
    origin = Path(f"The settings of {process.name}")
    return parse_settings(process.settings, origin).with_shards(process.shards)


def differences(process: ServingProcess, file: Installation) -> list[Change]:
    """What the process would have to change in order to serve the file."""
    found = changes(settings_of(process), file.settings)
    if not process.reads_from(file.folder):
        found = [each for each in found if each.is_shared]
    return found + changed_files(process.digests, file_digests(file))


def unserved_changes(processes: Iterable[ServingProcess], file: Installation) -> list[Change]:
    return list(dict.fromkeys(each for one in processes for each in differences(one, file)))


def advice_on(found: Sequence[Change]) -> str:
    return refusal_of(found) or "Run `counterfoil reload`."


async def require_no_work(shards: Sequence[ShardStorage], providers: Iterable[str]) -> None:
    """Refuse to remove a provider that a payment still needs."""
    for name in sorted(providers):
        found = [await shard.reads.query(unresolved_payments, name) for shard in shards]
        if count := sum(count for count, _ in found):
            example = next(payment_id for _, payment_id in found if payment_id)
            raise SettingsError(
                f"providers.{name} cannot be removed: it has unresolved work on {count:,} "
                f"payment{'s' * (count > 1)}, such as {example}. Put it back, stop new payments "
                f"with `counterfoil provider retire {name}`, and remove it when they have ended."
            )
