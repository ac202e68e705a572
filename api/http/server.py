"""Running the API and the workers until a signal ends them."""

import asyncio
import gc
import math
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

import structlog
import uvicorn
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from api.http.accepting import Acceptor
from api.http.app import create_app, layered, route_templates
from api.http.connection import limited_to
from api.http.observer import Observer
from infra.observability.disks import watch_disks
from infra.open_files import room_for_clients
from infra.processes import PROCESSES
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from reconciliation.importing.watched_folder import create_watched_folders
from service.parts import Service
from service.process import Process
from service.reloading import reloading
from service.sandbox_link import link_to_sandbox
from service.serving_runs import Run, begin_run
from service.siblings import answering_siblings
from service.wiring import open_process
from service.workers.catalog import workers_of

log = structlog.get_logger()

_UNREADY_SECONDS = 5
_SHUTDOWN_SECONDS = 10
# A process that writes no shard has time for this many times the clients of one that does.
_WRITERS_WEIGHT = 4


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again afterwards, before the lease is released.
        yield

    def new_connection(self) -> asyncio.Protocol:
        protocol: Any = self.config.http
        made: asyncio.Protocol = protocol(self.config, self.server_state, {})
        return made

    def leave_if_crashed(self, _: object) -> None:
        """Exit if the HTTP server has crashed, so that another process takes over the leases."""
        if not self.should_exit:
            signal.raise_signal(signal.SIGTERM)


class _Reloadable:
    """Gives each request to the service as of the last reload."""

    def __init__(
        self, app: FastAPI, process: Process, log_request: Callable[[str], None] | None
    ) -> None:
        self._app, self._log_request = app, log_request
        self._use(process.service)
        process.on_reload.append(self._use)

    def _use(self, service: Service) -> None:
        self._app.state.service = service
        layers = layered(self._app, service)
        self._observer = Observer(layers, route_templates(), service.providers, self._log_request)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._observer(scope, receive, send)


def _weight(process: Process) -> float:
    return _WRITERS_WEIGHT if any(each.shard.is_holder for each in process.service.shards) else 1


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise SettingsError(f"Cannot listen on {host} port {port}: {error.strerror}.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def prepare_run(installation: Installation, url: str) -> Run:
    """Do what only one process must, and then let the others start."""
    await link_to_sandbox(installation, url)
    create_watched_folders(installation)
    return begin_run()


@asynccontextmanager
async def serving(
    installation: Installation,
    listener: socket.socket,
    run: Run,
    notice_seconds: float = 0,
    log_request: Callable[[str], None] | None = None,
) -> AsyncIterator[Service]:
    """On leaving, `/readyz` fails first. Then requests and provider calls in flight finish."""
    installation.limiter.connections = room_for_clients(installation.settings)
    most = math.ceil(installation.limiter.connections / PROCESSES.count)
    async with (
        open_process(installation, serving=True, workers_of=workers_of) as process,
        reloading(process, url_of(listener)),
        answering_siblings(lambda: process.service),
    ):
        service = process.service
        app = create_app(service)
        acceptor = Acceptor(listener, most, partial(_weight, process))
        config = uvicorn.Config(
            _Reloadable(app, process, log_request),
            interface="asgi3",
            http=limited_to(most, acceptor.publish_load),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server = _Server(config)
        running = asyncio.create_task(server.serve([listener] if PROCESSES.count == 1 else []))
        if PROCESSES.count > 1:
            acceptor.start(server.new_connection, server.server_state.connections)
        running.add_done_callback(server.leave_if_crashed)
        watching = asyncio.create_task(watch_disks(installation.folder))
        # The caches hold many small, acyclic values, which the collector would walk for nothing.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        try:
            run.take_requests()
            yield service
        finally:
            run.end()
            watching.cancel()
            app.state.leaving = True
            log.info("shutting_down")
            try:
                await asyncio.sleep(notice_seconds)
                if in_flight := set(server.server_state.tasks):
                    await asyncio.wait(in_flight, timeout=_UNREADY_SECONDS)
            finally:
                acceptor.close()
                server.should_exit = True
                await running
                await run.finish_requests(_UNREADY_SECONDS + _SHUTDOWN_SECONDS)
            # Other processes still forward payments here, whose calls would be cut off half-way.
            service.traffic.close()
            log.info("requests_finished")
