"""Imported settlement files, each identified by its provider and the hash of its bytes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.ids import HOUSE, derive_id
from domain.core.refusals import conflict

FileStatus = Literal["unfinished", "imported", "reversing", "reversed"]

ANOTHER_PROVIDERS = "imported_under_another_provider"
REVERSING = "file_is_being_reversed"


class ImportedFile(NamedTuple):
    id: str
    received: "FileReceived"
    is_claimed: bool = False
    """Whether every line is claimed. Until then the import is running, or was interrupted."""
    proposal: "ReversalProposed | None" = None
    reversal: "ReversalStarted | None" = None
    is_reversed: bool = False
    imports: int = 1
    """Rises each time that the file is imported after a reversal."""

    @property
    def status(self) -> FileStatus:
        if self.reversal:
            return "reversed" if self.is_reversed else "reversing"
        return "imported" if self.is_claimed else "unfinished"


class FileReceived(Opening[ImportedFile]):
    topic = "file.received.v1"

    provider: str
    sha256: str
    name: str
    format: str
    lines: int
    first_day: str | None = None
    """The earliest date among its lines, as YYYY-MM-DD."""
    last_day: str | None = None

    def open(self, stream: str) -> ImportedFile:
        return ImportedFile(stream, self)


class FileClaimed(Change[ImportedFile]):
    topic = "file.claimed.v1"

    def apply(self, file: ImportedFile) -> ImportedFile:
        return file._replace(is_claimed=True)


class ReversalProposed(Change[ImportedFile]):
    topic = "file.reversal_proposed.v1"

    amounts: dict[str, int]
    """By currency: the larger of the credits and the debits among the file's lines."""
    by: str
    why: str

    def apply(self, file: ImportedFile) -> ImportedFile:
        return file._replace(proposal=self)


class ReversalRejected(Change[ImportedFile]):
    topic = "file.reversal_rejected.v1"

    by: str
    why: str

    def apply(self, file: ImportedFile) -> ImportedFile:
        return file._replace(proposal=None)


class ReversalStarted(Change[ImportedFile]):
    topic = "file.reversal_started.v1"

    by: str
    why: str
    approved_by: str | None = None

    def apply(self, file: ImportedFile) -> ImportedFile:
        return file._replace(proposal=None, reversal=self, is_reversed=False)


class FileReversed(Change[ImportedFile]):
    topic = "file.reversed.v1"

    def apply(self, file: ImportedFile) -> ImportedFile:
        return file._replace(is_reversed=True)


class FileReceivedAgain(Change[ImportedFile]):
    """A file that was reversed is being imported afresh."""

    topic = "file.received_again.v1"

    name: str
    first_day: str | None = None
    last_day: str | None = None

    def apply(self, file: ImportedFile) -> ImportedFile:
        received = file.received.model_copy(update=dict(self))
        return ImportedFile(file.id, received, imports=file.imports + 1)


def file_id(provider: str, sha256: str) -> str:
    return derive_id("fil", HOUSE, f"{provider}:{sha256}")


def imported_under(what: str, other: str) -> str:
    return (
        f"{what} was imported under {other}. If that was the mistake, reverse that import first: "
        f"counterfoil settlement reverse --provider {other} FILE --why TEXT"
    )


def refuse_if_reversed(file: ImportedFile) -> None:
    if file.reversal:
        detail = (
            f"{file.reversal.by} is reversing the import of {file.received.name}. "
            "It can be imported again once that has ended."
        )
        raise conflict(REVERSING, detail)


@dataclass(frozen=True, kw_only=True)
class RecordFile(Command[ImportedFile]):
    received: FileReceived
    is_claimed: bool = False
    other_providers: tuple[str, ...] = ()

    def streams(self) -> list[str]:
        providers = self.received.provider, *self.other_providers
        return [file_id(provider, self.received.sha256) for provider in providers]

    def decide(self, decision: Decision) -> ImportedFile:
        stream, *others = self.streams()
        received, file = self.received, decision.find(stream, ImportedFile)
        # Two providers' reports of a day without lines can be the same to the byte.
        if (file is None or file.is_reversed) and received.lines:
            for other in (decision.find(each, ImportedFile) for each in others):
                if other and not other.is_reversed:
                    raise conflict(ANOTHER_PROVIDERS, imported_under("it", other.received.provider))
        if file is None:
            file = decision.open(stream, received)
        elif file.is_reversed and not self.is_claimed:
            facts = received.model_dump(include=set(FileReceivedAgain.model_fields))
            file = decision.record(stream, FileReceivedAgain(**facts))
        refuse_if_reversed(file)
        if self.is_claimed and not file.is_claimed:
            return decision.record(stream, FileClaimed())
        return file
