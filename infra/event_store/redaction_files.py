"""A shard's redactions, listed in files beside its high-water mark.

A backup holds the keys that were destroyed after it was made. These files are outside every
database, so a restore can read them and redact again.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from domain.core.values import Instant
from infra.event_store.high_water import HighWaterFiles
from infra.settings.installation import sync_to_disk
from orchestration.ports import UnavailableError

_LINE = re.compile(rb"([a-z]{3}_[0-9a-f]{12,32}) ([a-z]{3}_[0-9a-f]{12,32}) ([0-9]{1,18})\.\n")


class Redacted(NamedTuple):
    owner_id: str
    subject: str
    at: Instant


def read(mark: HighWaterFiles) -> Iterator[Redacted]:
    """Yields each redaction at least once, and passes over a line that a crash cut short."""
    for path in (path for folder in mark.folders for path in _files_in(folder)):
        with path.open("rb") as file:
            for found in filter(None, map(_LINE.fullmatch, file)):
                yield Redacted(found[1].decode(), found[2].decode(), int(found[3]))


def _files_in(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.glob("redactions.*"))
    return []


def append(mark: HighWaterFiles, redactions: Iterable[Redacted]) -> None:
    """They are on disk when this returns. As for the mark, one of the folders is enough."""
    lines = "".join(f"{each.owner_id} {each.subject} {each.at}.\n" for each in redactions)
    failures = []
    for folder in mark.folders if lines else ():
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Each user has a file, since the service could not add to one that root has made.
            with (folder / f"redactions.{os.getuid()}").open("ab", buffering=0) as file:
                os.fchmod(file.fileno(), 0o644)
                # The first line break ends a line that a crash cut short.
                if file.write(text := f"\n{lines}".encode()) != len(text):
                    raise OSError(0, "The disk is full")
                os.fsync(file.fileno())
            sync_to_disk(folder)
        except OSError as error:
            failures.append(f"{folder}: {error.strerror}")
    if len(failures) == len(mark.folders):
        raise UnavailableError(f"The list of redactions cannot be kept ({'; '.join(failures)}).")
