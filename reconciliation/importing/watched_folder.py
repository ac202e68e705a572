"""Watched folders: a file dropped into a provider's or the bank's is imported and filed away."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from domain.bank.cash_book import THE_BANK
from domain.core.refusals import RefusalError
from domain.settlement.files import ANOTHER_PROVIDERS, REVERSING
from infra.settings.installation import Installation
from reconciliation.bank.importer import BankImporter
from reconciliation.importing.importer import check_file, import_files, in_zones
from reconciliation.importing.line_poster import LinePoster
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import ReadOptions

log = structlog.get_logger()

# Programs use these names for files that they are still writing or have open.
_UNFINISHED_BEGINNINGS = (".", "~")
_UNFINISHED_ENDINGS = (".part", ".partial", ".filepart", ".crdownload", ".tmp")
# An upload can stall under its final name, and a file that ends between two rows looks complete.
_STILL_FOR_NS = 10 * 10**9


def create_watched_folders(installation: Installation) -> None:
    """A service whose folder is read-only must still start, so a failure is only logged."""
    root = installation.folder / installation.settings.reconciliation.watch_folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        settings = installation.settings
        for provider in [*settings.providers, *([THE_BANK] if settings.bank_accounts else [])]:
            (root / provider).mkdir(exist_ok=True)
    except OSError as error:
        log.warning("settlement_folder_not_created", folder=error.filename, error=error.strerror)


Imported = tuple[str, int, int]
"""A file's hash, and how many lines and cases it has."""


async def import_settlement_file(poster: LinePoster, path: Path) -> Imported:
    protocol = poster.settings.providers[poster.provider].protocol
    options = in_zones(ReadOptions(), poster.settings, poster.provider)
    file = await asyncio.to_thread(check_file, path, protocol, options)
    outcome = await import_files(poster, [file])
    return file.summary.sha256, outcome.lines, outcome.case_count


async def import_bank_file(importer: BankImporter, path: Path) -> Imported:
    outcome = await importer.take([(path, path.name)])
    return outcome["files"][0]["sha256"], outcome["entries"], outcome["case_count"]


class WatchedFolder:
    """The folder is named for its provider."""

    def __init__(self, import_file: Callable[[Path], Awaitable[Imported]], folder: Path) -> None:
        self._import_file = import_file
        self._folder = folder
        self._last_seen: dict[Path, tuple[int, int]] = {}

    async def look(self) -> None:
        """Import the files that have stopped changing."""
        before, self._last_seen = self._last_seen, self._versions()
        for path, version in sorted(self._last_seen.items()):
            if before.get(path) == version and abs(time.time_ns() - version[1]) > _STILL_FOR_NS:
                await self._take(path)

    def _versions(self) -> dict[Path, tuple[int, int]]:
        versions = {}
        for path in self._folder.iterdir() if self._folder.is_dir() else ():
            name = path.name.lower()
            if name.startswith(_UNFINISHED_BEGINNINGS) or name.endswith(_UNFINISHED_ENDINGS):
                continue
            if path.is_file() and (status := path.stat()).st_size:
                versions[path] = status.st_size, status.st_mtime_ns
        return versions

    async def _take(self, path: Path) -> None:
        provider = self._folder.name
        try:
            sha256, lines, cases = await self._import_file(path)
        except (SettlementFileError, RefusalError) as error:
            # Any other refusal, such as that of a frozen installation, is not the file's fault.
            if isinstance(error, RefusalError) and error.code not in (ANOTHER_PROVIDERS, REVERSING):
                raise
            if archived := self._archive(path, "refused"):
                archived.with_name(f"{archived.name}.why.txt").write_bytes(
                    f"{error}\n".encode(errors="replace")
                )
                log.warning("settlement_file_refused", provider=provider, file=archived.name)
        else:
            self._archive(path, "imported")
            log.info(
                "settlement_file_imported",
                provider=provider,
                sha256=sha256,
                lines=lines,
                cases=cases,
            )

    def _archive(self, path: Path, subfolder: str) -> Path | None:
        """Move the file to a subfolder, unless it has changed meanwhile and must be read again."""
        if self._versions().get(path) != self._last_seen[path]:
            return None
        destination = self._folder / subfolder / path.name
        destination.parent.mkdir(exist_ok=True)
        if destination.exists():
            destination = destination.with_name(f"{time.time_ns()}-{path.name[-100:]}")
        return path.rename(destination)
