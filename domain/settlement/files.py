"""The files that were imported, each under the hash of its bytes."""

from dataclasses import dataclass
from typing import NamedTuple

from domain.decision import Command, Decision
from domain.events import Change, Opening
from domain.ids import HOUSE, derive_id


class ImportedFile(NamedTuple):
    id: str
    received: "FileReceived"
    is_claimed: bool = False
    """Every line of it is claimed. Until then its import is under way, or was cut short."""


class FileReceived(Opening[ImportedFile]):
    topic = "file.received.v1"

    provider: str
    sha256: str
    name: str
    format: str
    lines: int
    first_day: str | None = None
    """Of its lines, as YYYY-MM-DD."""
    last_day: str | None = None

    def open(self, stream: str) -> ImportedFile:
        return ImportedFile(stream, self)


class FileClaimed(Change[ImportedFile]):
    topic = "file.claimed.v1"

    def apply(self, file: ImportedFile) -> ImportedFile:
        return file._replace(is_claimed=True)


def file_id(provider: str, sha256: str) -> str:
    return derive_id("fil", HOUSE, f"{provider}:{sha256}")


@dataclass(frozen=True, kw_only=True)
class RecordFile(Command[ImportedFile]):
    received: FileReceived
    is_claimed: bool = False

    def streams(self) -> tuple[str]:
        return (file_id(self.received.provider, self.received.sha256),)

    def decide(self, decision: Decision) -> ImportedFile:
        (stream,) = self.streams()
        file = decision.find(stream, ImportedFile) or decision.open(stream, self.received)
        if self.is_claimed and not file.is_claimed:
            return decision.record(stream, FileClaimed())
        return file
