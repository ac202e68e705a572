"""Importing an uploaded file in the background, with its progress in the database."""

import asyncio
import json
import re
import secrets
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import structlog
from psycopg.rows import dict_row

from domain.core.refusals import RefusalError, conflict, invalid
from domain.core.values import DAY, SECOND
from orchestration.ports import UnavailableError
from reconciliation.bank.matcher import BankMatcher
from reconciliation.bank.spool import check_files
from reconciliation.importing.importer import check_file, import_files, in_zones, preview_files
from reconciliation.importing.line_poster import LinePoster
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import ReadOptions
from service.parts import Service
from service.workers.bank import bank_importer

log = structlog.get_logger()

Poster = LinePoster | BankMatcher

MOST_AT_ONCE = 2
CASES_SHOWN = 25
RUNNING = ("checking", "importing")

_REPORT_SECONDS = 0.5
# An upload that reports no progress for this long is assumed to have lost its process.
_STALE_AFTER = 30 * SECOND
_KEPT_FOR = 30 * DAY

# A reader's error names command-line options. The console names its form fields instead.
_OPTIONS = re.compile(
    r"(?:give|name its encoding with) --(decimal-mark|date-order|encoding)[\w ,=-]*$"
)
_FIELDS = {"decimal-mark": "Decimals", "date-order": "Dates", "encoding": "Encoding"}

_running: set[asyncio.Task[None]] = set()
_import_slots = asyncio.Semaphore(MOST_AT_ONCE)


class _Upload:
    """One background import. It stores its progress, so that any process can show it."""

    def __init__(
        self, service: Service, poster: Poster, name: str, options: ReadOptions, dry_run: bool
    ) -> None:
        self.id = f"upl_{secrets.token_hex(8)}"
        self._service = service
        self._poster = poster
        self._name = name
        self._options = options
        self._dry_run = dry_run
        self._stage, self._done, self._total = "checking", 0, 0
        self._abandoned = False

    async def announce(self) -> None:
        now, poster = self._service.clock(), self._poster
        async with self._service.database.pooled() as connection:
            await connection.execute(
                "WITH old AS (DELETE FROM console_uploads WHERE started_at < %s)"
                " INSERT INTO console_uploads (id, started_at, touched_at, provider, name, actor,"
                " stage) VALUES (%s, %s, %s, %s, %s, %s, 'checking')",
                [now - _KEPT_FOR, self.id, now, now, poster.provider, self._name, poster.actor],
            )

    async def run(self, path: Path, cleanup: ExitStack) -> None:
        with cleanup:
            work = asyncio.create_task(self.outcome(path))
            try:
                while not (await asyncio.wait([work], timeout=_REPORT_SECONDS))[0]:
                    await self._report(self._stage, {})
                await self._report(*work.result())
            finally:
                self._abandoned = True
                work.cancel()

    async def outcome(self, path: Path) -> tuple[str, dict[str, Any]]:
        poster = self._poster
        try:
            if isinstance(poster, LinePoster):
                outcome = await self._settlement_file(poster, path)
            else:
                outcome = await self._bank_file(poster, path)
        except SettlementFileError as error:
            cause = _OPTIONS.sub(lambda m: f'set "{_FIELDS[m[1]]}" under More options', error.cause)
            fault = SettlementFileError(Path(self._name), error.line, cause)
            return "refused", {"message": str(fault)}
        except (RefusalError, UnavailableError) as error:
            return "stopped", {"message": str(error)}
        except Exception:
            log.exception("upload_failed", upload=self.id)
            return "stopped", {"message": "Something went wrong. The service's log has the cause."}
        cases = outcome["cases"][:CASES_SHOWN]
        return "done", outcome | {"cases": cases if self._dry_run else [x["id"] for x in cases]}

    async def _settlement_file(self, poster: LinePoster, path: Path) -> dict[str, Any]:
        protocol = poster.settings.providers[poster.provider].protocol
        options = in_zones(self._options, poster.settings, poster.provider)
        file = await asyncio.to_thread(
            check_file, path, protocol, options, self._progress, self._name
        )
        self._stage, self._done, self._total = "importing", 0, file.summary.lines
        if self._dry_run:
            return await preview_files(poster, [file], self._progress)
        return (await import_files(poster, [file], self._progress))._asdict()

    async def _bank_file(self, matcher: BankMatcher, path: Path) -> dict[str, Any]:
        files, importer = [(path, self._name)], bank_importer(self._service, matcher.actor)
        with await asyncio.to_thread(check_files, matcher.settings, files, self._progress) as spool:
            self._stage, self._done, self._total = "importing", 0, spool.files[0].entries
            outcome = await importer.run(spool, self._progress, dry_run=self._dry_run)
        return outcome | {"lines": outcome["entries"], "batch_remainders": []}

    def _progress(self, done: int, total: int) -> None:
        if self._abandoned:
            # Raising from this callback is the only way to stop a thread that is reading a file.
            raise UnavailableError("The service is stopping.")
        self._done, self._total = done, total

    async def _report(self, stage: str, outcome: dict[str, Any]) -> None:
        values = stage, self._done, self._total, json.dumps(outcome | {"dry_run": self._dry_run})
        with suppress(UnavailableError):
            async with self._service.database.pooled() as connection:
                await connection.execute(
                    "UPDATE console_uploads SET stage = %s, done = %s, total = %s, outcome = %s,"
                    " touched_at = %s WHERE id = %s",
                    [*values, self._service.clock(), self.id],
                )


async def start(
    service: Service,
    poster: Poster,
    source: IO[bytes],
    name: str,
    options: ReadOptions,
    dry_run: bool,
) -> str:
    if _import_slots.locked():
        raise conflict("busy", f"{MOST_AT_ONCE} files are being imported. Wait for one to end.")
    upload = _Upload(service, poster, name, options, dry_run)
    with ExitStack() as cleanup:
        await _import_slots.acquire()
        cleanup.callback(_import_slots.release)
        # Copy the upload: the readers need a path, and the original closes with the request.
        copy = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="counterfoil-upload-"))
        await asyncio.to_thread(shutil.copyfileobj, source, copy)
        copy.flush()
        await upload.announce()
        task = asyncio.create_task(upload.run(Path(copy.name), cleanup.pop_all()))
    _running.add(task)
    task.add_done_callback(_running.discard)
    return upload.id


async def preview(
    service: Service, poster: Poster, source: IO[bytes], name: str, options: ReadOptions
) -> dict[str, Any]:
    """Try a small file while the request waits. Refuses one that an import would refuse."""
    with tempfile.NamedTemporaryFile(prefix="counterfoil-upload-") as copy:
        await asyncio.to_thread(shutil.copyfileobj, source, copy)
        copy.flush()
        stage, outcome = await _Upload(service, poster, name, options, True).outcome(
            Path(copy.name)
        )
    if stage != "done":
        raise invalid("invalid_request", outcome["message"], "file")
    return outcome


async def recent(service: Service, most: int, only: str | None = None) -> list[dict[str, Any]]:
    async with service.database.pooled() as connection:
        cursor = await connection.cursor(row_factory=dict_row).execute(
            "SELECT * FROM console_uploads WHERE id = coalesce(%s, id)"
            " ORDER BY started_at DESC LIMIT %s",
            [only, most],
        )
        rows = await cursor.fetchall()
    for row in rows:
        if row["stage"] in RUNNING and row["touched_at"] < service.clock() - _STALE_AFTER:
            row |= {"stage": "stopped", "outcome": {"message": "Its process has ended."}}
    return rows
