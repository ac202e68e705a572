"""How two sets of settings differ, and whether a serving process can go from one to the other."""

import hmac
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel

from infra.settings import Settings
from infra.settings.base import Secret
from infra.settings.installation import Installation
from infra.settings.named_files import secrets_and_paths

RELOADED_SECTIONS = ("providers", "routing", "payments", "card_networks", "breakers")

_SHARDS = "database.more_shards."


class Change(NamedTuple):
    setting: str
    what: str

    def __str__(self) -> str:
        return f"{self.setting}: {self.what}"

    @property
    def is_shared(self) -> bool:
        """Whether every process should agree on it. Others can be a machine's or a region's own."""
        return self.setting.partition(".")[0] in RELOADED_SECTIONS or self.adds_a_shard

    @property
    def adds_a_shard(self) -> bool:
        return self.setting.startswith(_SHARDS) and self.what == "added"

    @property
    def refusal(self) -> str | None:
        if self.setting.startswith(_SHARDS) and not self.adds_a_shard:
            return f"{self.setting} is {self.what}. While serving, shards can only be appended."
        if re.fullmatch(r"providers\.\w+\.(protocol|live)", self.setting):
            # Its payments would be captured and refunded at an account that does not know them.
            return f"{self.setting} cannot change. Add a provider of another name."
        if not self.is_shared:
            return f"{self.setting} cannot change while serving. Undo that, or restart."
        return None


def changes(old: Settings, new: Settings) -> list[Change]:
    return list(_compared("", old, new))


def refusal_of(found: Iterable[Change]) -> str | None:
    return " ".join(filter(None, (each.refusal for each in found))) or None


def file_digests(installation: Installation) -> dict[str, str]:
    """Keyed digests of the files that providers' settings name, since a key can change in place."""
    key, digests = installation.key("fingerprints"), {}
    for name, place in secrets_and_paths(installation.settings.providers, "providers"):
        if path := place.file if isinstance(place, Secret) else place:
            with suppress(OSError):
                content = (installation.folder / path).read_bytes().strip()
                digests[name] = hmac.new(key, content, "sha256").hexdigest()[:16]
    return digests


def changed_files(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    changed = (name for name in new if name in old and old[name] != new[name])
    return [Change(name, "its file has changed") for name in changed]


def _compared(name: str, old: Any, new: Any) -> Iterator[Change]:
    if old == new:
        return
    if name == _SHARDS.rstrip("."):
        old, new = dict(enumerate(old, 1)), dict(enumerate(new, 1))
    if _is_table(old) and _is_table(new) and not name.startswith(_SHARDS):
        old, new = dict(old), dict(new)
        for key in old | new:
            yield from _compared(f"{name}.{key}".lstrip("."), old.get(key), new.get(key))
    elif _is_table(old) or _is_table(new) or not name.startswith(RELOADED_SECTIONS):
        yield Change(name, "added" if old is None else "removed" if new is None else "changed")
    else:
        yield Change(name, f"{_shown(old)} to {_shown(new)}")


def _is_table(value: object) -> bool:
    return isinstance(value, BaseModel | dict) and not isinstance(value, Secret)


def _shown(value: object) -> str:
    def plain(part: Any) -> object:
        if isinstance(part, Secret):
            return part.model_dump(mode="json", exclude_none=True)
        return sorted(part) if isinstance(part, frozenset) else str(part)

    return "unset" if value is None else json.dumps(value, default=plain)
