"""The sandbox on loopback: a port for the controls, and one for each provider."""

import asyncio
import gc
import json
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from random import Random

import uvloop
from aiohttp import web

from devtools.sandbox.adyen.specification import Specification
from devtools.sandbox.bank.core import Bank
from devtools.sandbox.bank.routes import PREFIX, control_bank
from devtools.sandbox.controls import control
from devtools.sandbox.dispatcher import WebhookDispatcher
from devtools.sandbox.fraud import FraudVendor
from devtools.sandbox.provider import Provider
from devtools.sandbox.registry import NAMES, build_providers
from devtools.sandbox.wire import Request, Response
from devtools.sandbox.world import World

_HOST = "127.0.0.1"
_BACKLOG = 1024
_Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def run(port: int) -> None:
    """Serves until SIGTERM or SIGINT. Raises OSError if the port is taken."""
    # The books only grow, so full garbage collections would take ever longer and free very little.
    gc.set_threshold(20_000, 10, 1_000)
    uvloop.run(_serve(port))


class _Port:
    """A provider's port. A second socket stays bound to reserve it while the provider is down."""

    def __init__(self) -> None:
        self._reservation = _bind(0)
        self.number: int = self._reservation.getsockname()[1]
        self._open: tuple[asyncio.Server, web.Server] | None = None

    async def listen(self, handler: _Handler) -> None:
        if self._open is None:
            self._open = await _listen(_bind(self.number), handler)

    def refuse(self) -> None:
        if self._open is not None:
            _close_all(*self._open)
            self._open = None

    def close(self) -> None:
        self.refuse()
        self._reservation.close()


class _Sandbox:
    def __init__(self, ports: dict[str, _Port]) -> None:
        world = World(time.time, Random())
        origins = {name: f"http://{_HOST}:{port.number}" for name, port in ports.items()}
        self._ports = ports
        self._providers = build_providers(world, origins, Specification.find())
        self._bank = Bank(world, (each.backend.books for each in self._providers.values()))
        self._fraud = FraudVendor(time.monotonic)
        self._switching = asyncio.Lock()
        self.dispatcher = WebhookDispatcher(
            world, [each.backend.outbox for each in self._providers.values()]
        )

    async def switch_ports(self) -> None:
        async with self._switching:
            for name, provider in self._providers.items():
                if provider.backend.faults.down:
                    self._ports[name].refuse()
                else:
                    await self._ports[name].listen(partial(self._handle, provider))

    async def control(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path in FraudVendor.PATHS:
            return _write(await self._fraud.answer(await _read(request)))
        if request.path.startswith(PREFIX):
            return _write(control_bank(self._bank, await _read(request)))
        response = control(self._providers, await _read(request))
        await self.switch_ports()
        self.dispatcher.wake()
        return _write(response)

    async def _handle(self, provider: Provider, request: web.BaseRequest) -> web.StreamResponse:
        reply = provider.receive(await _read(request))
        self.dispatcher.wake()
        if reply.delay_seconds:
            await asyncio.sleep(reply.delay_seconds)
        if reply.response is not None:
            return _write(reply.response)
        if request.transport is not None:
            request.transport.abort()
        return web.Response()


async def _serve(port: int) -> None:
    with ExitStack() as stack:
        control_socket = stack.enter_context(socket.create_server((_HOST, port)))
        url = f"http://{_HOST}:{control_socket.getsockname()[1]}"
        site = _Sandbox({name: stack.enter_context(closing(_Port())) for name in NAMES})
        await site.switch_ports()
        stack.callback(_close_all, *await _listen(control_socket, site.control))
        dispatcher = asyncio.create_task(site.dispatcher.run())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, dispatcher.cancel)
        print(json.dumps({"url": url}), flush=True)
        await asyncio.wait([dispatcher])
        if not dispatcher.cancelled():
            dispatcher.result()


def _bind(port: int) -> socket.socket:
    bound = socket.socket()
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    bound.bind((_HOST, port))
    return bound


async def _listen(bound: socket.socket, handler: _Handler) -> tuple[asyncio.Server, web.Server]:
    server = web.Server(handler, access_log=None)
    loop = asyncio.get_running_loop()
    return await loop.create_server(server, sock=bound, backlog=_BACKLOG), server


def _close_all(listener: asyncio.Server, server: web.Server) -> None:
    listener.close()
    for connection in server.connections:
        if connection.transport is not None:
            connection.transport.abort()


async def _read(request: web.BaseRequest) -> Request:
    try:
        # `request.read` stops at 1 MiB, and a dispute's evidence is larger.
        body = await request.content.read()
    except ConnectionError as error:
        raise web.HTTPBadRequest(text="The request was cut off.") from error
    url = request.rel_url
    return Request(request.method, url.path, url.raw_query_string, request.headers, body)


def _write(response: Response) -> web.Response:
    headers = (("Content-Type", response.content_type), *response.headers)
    return web.Response(status=response.status, body=response.body, headers=headers)
