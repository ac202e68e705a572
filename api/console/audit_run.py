"""Runs `counterfoil audit verify` for the console.

An audit replays the whole log, so it gets a process of its own, at a lower priority. In the
serving process it would take the time that payments need.
"""

import asyncio
import json
import os
import sys
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryFile
from typing import NamedTuple

import structlog

from domain.core.refusals import conflict
from domain.core.values import SECOND, Instant
from infra.tasks import end_tasks
from orchestration.ports import UnavailableError
from service.parts import Service

log = structlog.get_logger()

_REPORT_SECONDS = 1.0
# An audit that reports nothing for this long is assumed to have lost its process.
_STALE_AFTER = 30 * SECOND
_NICENESS = 5
_LONGEST_RESULT_BYTES = 64 * 1024 * 1024

_running: set[asyncio.Task[None]] = set()


class AuditRun(NamedTuple):
    """The audit that was last started in the console. `last_verification` has what it found."""

    started_at: Instant
    actor: str
    percent: int
    is_running: bool
    failure: str | None
    """Why it reached no result."""


async def latest(service: Service) -> AuditRun | None:
    async with service.database.pooled() as connection:
        cursor = await connection.execute(
            f"SELECT touched_at, {', '.join(AuditRun._fields)} FROM console_audit"
        )
        if (row := await cursor.fetchone()) is None:
            return None
    run = AuditRun(*row[1:])
    if run.is_running and row[0] < service.clock() - _STALE_AFTER:
        return run._replace(is_running=False, failure="The service was stopped while it ran.")
    return run


async def start(service: Service, actor: str) -> None:
    now = service.clock()
    async with service.database.pooled() as connection:
        cursor = await connection.execute(
            "INSERT INTO console_audit (started_at, touched_at, actor)"
            " VALUES (%(now)s, %(now)s, %(actor)s) ON CONFLICT (only_row) DO UPDATE"
            " SET started_at = %(now)s, touched_at = %(now)s, actor = %(actor)s, percent = 0,"
            " is_running = true, failure = NULL"
            " WHERE NOT console_audit.is_running OR console_audit.touched_at < %(stale)s",
            {"now": now, "actor": actor, "stale": now - _STALE_AFTER},
        )
    if not cursor.rowcount:
        raise conflict("busy", "An audit is running already. Wait for its result.")
    task = asyncio.create_task(_Audit(service, now).run())
    _running.add(task)
    task.add_done_callback(_running.discard)


class _Audit:
    """Watches the auditing process, and stores its progress so that any process can show it."""

    def __init__(self, service: Service, started_at: Instant) -> None:
        self._service = service
        self._started_at = started_at
        self._percent = 0

    async def run(self) -> None:
        work = asyncio.create_task(self._verify())
        try:
            while not (await asyncio.wait([work], timeout=_REPORT_SECONDS))[0]:
                await self._report(is_running=True)
            await self._report(is_running=False, failure=work.result())
        except OSError as error:
            await self._report(is_running=False, failure=f"It could not be started: {error}")
        finally:
            await end_tasks([work])

    async def _verify(self) -> str | None:
        """Return why there is no result, if there is none."""
        command = "audit", "verify", "--json", "--print-progress"
        with TemporaryFile() as errors:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "api.cli", *command),
                *("--dir", self._service.installation.folder),
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=errors,
                limit=_LONGEST_RESULT_BYTES,
            )
            try:
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
                result = process.stdout and await self._follow(process.stdout)
                status = await process.wait()
            finally:
                with suppress(ProcessLookupError):
                    process.terminate()
            if result:
                # What stops an audit before its first event may not have been stored.
                found = json.loads(result)
                return None if found["events"] or found["ok"] else found["problems"][0]["detail"]
            errors.seek(0)
            said = errors.read().decode(errors="replace")
        log.warning("audit_failed", status=status, output=said)
        return f"It ended with exit status {status}. The service's log has the cause."

    async def _follow(self, output: asyncio.StreamReader) -> bytes | None:
        async for line in output:
            if line.startswith(b"{"):
                return line
            self._percent = int(line)
        return None

    async def _report(self, *, is_running: bool, failure: str | None = None) -> None:
        with suppress(UnavailableError):
            async with self._service.database.pooled() as connection:
                await connection.execute(
                    "UPDATE console_audit SET percent = %s, is_running = %s, failure = %s,"
                    " touched_at = %s WHERE started_at = %s",
                    [self._percent, is_running, failure, self._service.clock(), self._started_at],
                )
