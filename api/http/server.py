"""Running the API and the workers until a signal ends them."""

import asyncio
import gc
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from api.http.app import create_app
from api.http.connection import HttpConnection
from api.sandbox_link import link_to_sandbox
from api.service import Service, open_service
from infra.installation import Installation
from infra.settings.base import SettingsError

_SHUTDOWN_SECONDS = 10


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again afterwards, before the lease is given back.
        yield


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


@asynccontextmanager
async def serving(installation: Installation, listener: socket.socket) -> AsyncIterator[Service]:
    """On leaving, requests and provider calls in flight are finished first."""
    await link_to_sandbox(installation, url_of(listener))
    async with open_service(installation, serving=True) as service:
        config = uvicorn.Config(
            create_app(service),
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server = _Server(config)
        running = asyncio.create_task(server.serve([listener]))
        # The caches hold many small, acyclic values, which the collector would walk for nothing.
        gc.freeze()
        gc.set_threshold(50_000, 20, 100)
        try:
            yield service
        finally:
            server.should_exit = True
            await running
