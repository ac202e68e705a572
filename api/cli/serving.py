"""What `serve` does in its parent process, and in each child."""

import asyncio
import gc
import logging
import os
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

import structlog
import typer

from api.cli.common import Outcome, run, until_signalled
from api.http.held_copy import unless_held, wait_while_held
from api.http.server import listen, prepare_run, serving, url_of
from infra.observability.logs import service_log
from infra.observability.workers import RESTART_SECONDS
from infra.processes import PROCESSES
from infra.regions.other_domains import require_tls_in_public
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from infra.tasks import run_together
from orchestration.ports import UnavailableError
from service import serving_runs
from service.parts import Service
from service.region_roles import serve_until
from service.reloading import hang_up

log = structlog.get_logger()

LogRequest = Callable[[str], None] | None

_LISTENER = "listener"
# The children finish their work at the same time as the parent, and it has finished by then.
_CHILDREN_SECONDS = 30.0


class Options(NamedTuple):
    folder: Path
    host: str
    port: int
    notice_seconds: float
    request_log: bool
    processes: int | None


def serve(options: Options) -> None:
    chosen, default = options.processes, 1
    # The parent reads the settings again, and then reports what is wrong with them.
    with suppress(SettingsError):
        settings = Installation.load(options.folder).settings
        chosen, default = chosen or settings.processes, serving_runs.default_count(settings)
    count = chosen or default
    log_lock = tempfile.TemporaryFile() if count > 1 else None  # noqa: SIM115
    # A collection in a child would write to the imported objects, and so copy their pages.
    gc.freeze()
    PROCESSES.fork(count)
    if not PROCESSES.is_parent:
        _run_child(options, log_lock)
    try:
        status = _run(options, log_lock, was_chosen=chosen is not None)
    finally:
        serving_runs.leave()
        ended_well = PROCESSES.wait_for_children(_CHILDREN_SECONDS)
    if status or not ended_well:
        raise typer.Exit(status or 1)


def _run_child(options: Options, log_lock: IO[bytes] | None) -> NoReturn:
    status = 1
    try:
        # A terminal sends these to the parent too. A program that is started from here would
        # inherit SIG_IGN, but it does not inherit a handler.
        for each in (signal.SIGINT, signal.SIGHUP):
            signal.signal(each, lambda *_: None)
        status = _run(options, log_lock)
    finally:
        # What the program would do on its way out is for the parent to do.
        os._exit(status)


def _run(options: Options, log_lock: IO[bytes] | None, *, was_chosen: bool = False) -> int:
    """Returns the exit status."""
    with service_log(log_lock) as stderr:
        log_request = stderr.add_request if options.request_log else None
        try:
            if PROCESSES.is_parent:
                run(_lead(options, log_request, was_chosen=was_chosen), logging.INFO)
            else:
                run(_follow(options, log_request), logging.INFO)
        except typer.Exit as leaving:
            return leaving.exit_code
        except Exception:
            log.exception("serve_crashed")
            return 1
    return 0


async def _lead(options: Options, log_request: LogRequest, *, was_chosen: bool) -> None:
    PROCESSES.open_mailbox()
    installation = Installation.load(options.folder)
    await require_tls_in_public(installation.settings.region)
    with listen(options.host, options.port) as listener, installation.database():
        await serving_runs.fit_to_the_database(installation, was_chosen=was_chosen)
        for number in range(1, PROCESSES.count):
            PROCESSES.send_socket(number, _LISTENER, listener.fileno())
        url = url_of(listener)
        signalled: asyncio.Task[None] | None = None

        def may_wait() -> bool:
            return signalled is not None and not signalled.done()

        while True:
            signalled = await _outlasting_outages(
                partial(wait_while_held, installation, listener, url, signalled), may_wait
            )
            if signalled and signalled.done():
                return
            period = await prepare_run(installation, url)
            # The port stays open while a standby starts again with its home's new settings.
            async with _serving(
                installation, listener, period, options, log_request, may_wait
            ) as service:
                # A child may be ready first, so signals are handled from here on.
                signalled = signalled or asyncio.create_task(until_signalled(hang_up))
                until_stopped = unless_held(service, serve_until(signalled, service, url))
                await run_together(until_stopped, _announce(period, url))
                if signalled.done():
                    serving_runs.leave()
                    # When the last copy is closed, clients are refused instead of left waiting.
                    listener.close()
            if signalled.done():
                return
            installation = Installation.load(options.folder)


async def _announce(period: serving_runs.Run, url: str) -> None:
    """Logs when every process serves, and then watches the children."""
    await period.until_all_take_requests()
    log.info("serving", url=url, processes=PROCESSES.count)
    await period.until_over()


async def _follow(options: Options, log_request: LogRequest) -> None:
    loop, parent = asyncio.get_running_loop(), os.getppid()

    def stop_all() -> None:
        if not serving_runs.is_leaving():
            os.kill(parent, signal.SIGTERM)

    loop.add_signal_handler(signal.SIGTERM, stop_all)
    listener: asyncio.Future[socket.socket] = loop.create_future()
    with PROCESSES.receiving(_LISTENER, listener.set_result):
        PROCESSES.open_mailbox()
        period, has_served = None, False

        def may_wait() -> bool:
            return has_served and not serving_runs.is_leaving()

        while period := await serving_runs.next_run(period):
            installation, own = Installation.load(options.folder), await listener
            async with _serving(installation, own, period, options, log_request, may_wait):
                has_served = True
                await period.until_over()
                if serving_runs.is_leaving():
                    own.close()


@asynccontextmanager
async def _serving(
    installation: Installation,
    listener: socket.socket,
    period: serving_runs.Run,
    options: Options,
    log_request: LogRequest,
    may_wait: Callable[[], bool],
) -> AsyncIterator[Service]:
    async with AsyncExitStack() as stack:

        def start() -> Awaitable[Service]:
            return stack.enter_async_context(
                serving(installation, listener.dup(), period, options.notice_seconds, log_request)
            )

        yield await _outlasting_outages(start, may_wait)


async def _outlasting_outages(
    step: Callable[[], Awaitable[Outcome]], may_wait: Callable[[], bool]
) -> Outcome:
    """Only the first start gives up on the database. Nobody is watching a later one."""
    while True:
        try:
            return await step()
        except UnavailableError as error:
            if not may_wait():
                raise
            log.warning("restart_waiting", why=str(error))
            await asyncio.sleep(RESTART_SECONDS)
