"""Works through one provider's fetches: tries each that is due, and records how it went."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import structlog

from domain.core.refusals import RefusalError
from domain.core.values import HOUR, SECOND, Duration, Instant
from domain.settlement.files import file_id
from infra.settings.base import SettingsError, duration
from orchestration.ports import UnavailableError
from orchestration.providers import ProviderUnreachableError
from reconciliation.fetching.queue import Fetch, FetchQueue
from reconciliation.importing.importer import check_file, import_files, in_zones
from reconciliation.importing.line_poster import LinePoster
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import ReadOptions

log = structlog.get_logger()

_FIRST_RETRY = 5 * SECOND
_REST_AFTER_FAILURE = 30 * SECOND


class FetchError(Exception):
    """One fetch cannot be completed, though the provider answers."""


@dataclass
class Tally:
    """What one round of fetching has imported."""

    lines: int = 0
    matched: int = 0
    already_seen: int = 0
    cases: set[str] = field(default_factory=set)
    is_cut_short: bool = False


@dataclass
class Reading:
    """One try of a fetch."""

    fetch: Fetch
    began_at: Instant
    folder: Path
    tally: Tally
    file_id: str | None


class Fetcher(ABC):
    def __init__(self, poster: LinePoster, queue: FetchQueue) -> None:
        self.poster = poster
        self.queue = queue
        self.terms = poster.settings.providers[poster.provider]
        self.interval: Duration = duration(self.terms.fetch_every_seconds)

    @abstractmethod
    async def read(self, reading: Reading) -> Instant | None:
        """Import what the provider has. Returns when to read it again, if ever."""

    async def plan(self) -> None:  # noqa: B027
        """Add to the queue whatever the passing of time has made due."""

    async def aclose(self) -> None:  # noqa: B027
        """End any connections."""

    async def run(self) -> None:
        await self.recover()
        while True:
            rest = _REST_AFTER_FAILURE if (await self.fetch_due()).is_cut_short else SECOND
            await asyncio.sleep(min(rest, self.interval) / SECOND)

    async def recover(self) -> None:
        await self.poster.shards.catch_up()
        await self.queue.reopen_lost(self.poster.clock())

    async def fetch_due(self, progress: Callable[[int, int], None] = lambda *_: None) -> Tally:
        """Try each once, with any that they add. A provider that fails is not asked for more."""
        await self.plan()
        tally, tried = Tally(), set[str]()
        while due := [x for x in await self.queue.due(self.poster.clock()) if x.id not in tried]:
            total = len(tried) + len(due)
            # One that keeps failing goes last, so that it does not hold up the others.
            for fetch in sorted(due, key=lambda each: each.failures):
                tried.add(fetch.id)
                try:
                    await self._try(fetch, tally)
                except (ProviderUnreachableError, SettingsError, OSError) as error:
                    await self._record_failure(fetch, str(error))
                    tally.is_cut_short = True
                    return tally
                except SettlementFileError as error:
                    why = str(error).replace(str(error.path), error.path.name)
                    await self._record_failure(fetch, why)
                except (FetchError, RefusalError) as error:
                    await self._record_failure(fetch, str(error))
                except UnavailableError:
                    raise
                except Exception as error:
                    # A worker that keeps crashing would make the whole service unready.
                    log.exception("fetch_crashed", provider=self.poster.provider, fetch=fetch.id)
                    await self._record_failure(fetch, f"internal error: {type(error).__name__}")
                progress(len(tried), total)
        return tally

    async def _try(self, fetch: Fetch, tally: Tally) -> None:
        with TemporaryDirectory(prefix="counterfoil-fetch-") as folder:
            reading = Reading(fetch, self.poster.clock(), Path(folder), tally, fetch.file_id)
            due_at = await self.read(reading)
        await self.queue.succeeded(fetch, reading.began_at, reading.file_id, due_at)

    async def _record_failure(self, fetch: Fetch, why: str) -> None:
        now, pause = self.poster.clock(), _FIRST_RETRY * 2 ** min(fetch.failures, 10)
        await self.queue.failed(fetch, why, now, now + min(pause, self.interval, HOUR))
        # The cause may quote a report's cell, so it stays out of the log.
        log.warning("fetch_failed", provider=self.poster.provider, fetch=fetch.id)

    async def take(self, reading: Reading, path: Path) -> None:
        """Import a file, unless it is the one that this fetch gave last time."""
        poster, tally = self.poster, reading.tally
        options = in_zones(ReadOptions(), poster.settings, poster.provider)
        file = await asyncio.to_thread(check_file, path, self.terms.protocol, options)
        if (imported := file_id(poster.provider, file.summary.sha256)) == reading.fetch.file_id:
            return
        outcome = await import_files(poster, [file])
        reading.file_id = imported
        tally.lines += outcome.lines
        tally.matched += outcome.matched
        tally.already_seen += outcome.already_seen
        tally.cases.update(case["id"] for case in outcome.cases)
        log.info(
            "settlement_file_imported",
            provider=poster.provider,
            sha256=file.summary.sha256,
            lines=outcome.lines,
            cases=outcome.case_count,
        )
