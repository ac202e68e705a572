"""Forwards commands to the process that holds the lease, signed with the installation's secret."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache
from typing import Any, get_type_hints

import aiohttp
import orjson
import structlog
from aiohttp import web
from pydantic import TypeAdapter

from domain.core.decision import Command
from domain.core.events import BrokenInvariantError
from domain.core.refusals import RefusalError
from domain.core.values import SECOND, Duration
from infra.security.keyring import Keyring
from infra.security.request_signing import RequestSigner, SignatureError
from orchestration.ports import UnansweredError, UnavailableError
from orchestration.tracing import ID_HEADER, TRACE, Trace, id_header, note_wait

log = structlog.get_logger()

Decide = Callable[[Command[Any], Duration | None], Awaitable[Any]]

_MAX_COMMAND_BYTES = 16 * 1024 * 1024
_ANSWER_SECONDS = 15
_PURPOSE = "forwarded commands"
_SIGNATURE_HEADER = "counterfoil-signature"
_WAITED_HEADER = "counterfoil-waited-seconds"


@cache
def codecs_for(name: str) -> tuple[TypeAdapter[Any], TypeAdapter[Any]]:
    kind = Command.types[name]
    return TypeAdapter(kind), TypeAdapter(get_type_hints(kind.decide)["return"])


class NotDeliveredError(UnavailableError):
    """The command never reached a writer."""


class Forwarder:
    """The HTTP client that sends a command to the lease holder and returns its result."""

    def __init__(self, keyring: Keyring) -> None:
        self._signer = RequestSigner(keyring, _PURPOSE)
        self._session: aiohttp.ClientSession | None = None

    async def forward(self, address: str, command: Command[Any], max_wait: Duration | None) -> Any:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=10)
            self._session = aiohttp.ClientSession(connector=connector)
        name = type(command).__name__
        commands, results = codecs_for(name)
        sent = commands.dump_json(command)
        try:
            async with self._session.post(
                f"{address}/{name}",
                params={} if max_wait is None else {"patience": max_wait},
                data=sent,
                headers={**id_header(), _SIGNATURE_HEADER: self._signer.sign(name.encode(), sent)},
                timeout=aiohttp.ClientTimeout(total=_ANSWER_SECONDS + (max_wait or 0) / SECOND),
                allow_redirects=False,
            ) as response:
                status, body = response.status, await response.read()
                note_wait(float(response.headers.get(_WAITED_HEADER, 0)))
        except aiohttp.ClientConnectorError as error:
            raise NotDeliveredError("The writer cannot be reached.") from error
        except TimeoutError as error:
            raise UnansweredError("The writer did not answer.") from error
        except aiohttp.ClientError as error:
            raise UnavailableError("The writer did not answer.") from error
        if status == 200:
            return results.validate_json(body)
        if status == 409:
            raise RefusalError(*orjson.loads(body))
        if status == 500:
            raise BrokenInvariantError("The writer could not decide the command; see its log.")
        if status == 421:
            raise NotDeliveredError("The lease is changing hands.")
        if status == 401:
            raise NotDeliveredError(f"The writer refused: {body.decode(errors='replace')}")
        raise UnavailableError("The writer could not confirm the request.")

    async def close(self) -> None:
        if self._session:
            await self._session.close()


@asynccontextmanager
async def receive_commands(
    decide: Decide, keyring: Keyring, host: str, port: int
) -> AsyncIterator[str]:
    """Listen for forwarded commands, and yield the address to put in the lease row."""
    signer = RequestSigner(keyring, _PURPOSE)

    async def handle(request: web.Request) -> web.Response:
        name, sent = request.match_info["command"], await request.read()
        try:
            signer.check(request.headers.get(_SIGNATURE_HEADER, ""), name.encode(), sent)
        except SignatureError as error:
            return web.Response(status=401, text=str(error))
        kind = Command.types.get(name)
        if kind is None:
            return web.Response(status=503)
        commands, results = codecs_for(kind.__name__)
        trace = Trace(request.headers[ID_HEADER]) if ID_HEADER in request.headers else None
        TRACE.set(trace)
        try:
            max_wait = int(request.query["patience"]) if "patience" in request.query else None
            result = await decide(commands.validate_json(sent), max_wait)
        except RefusalError as refusal:
            body = orjson.dumps([refusal.kind, refusal.code, refusal.detail, refusal.field])
            return web.Response(status=409, body=body)
        except NotDeliveredError:
            return web.Response(status=421)
        except UnavailableError:
            return web.Response(status=503)
        except Exception:
            log.exception("forwarded_command_failed", command=kind.__name__)
            return web.Response(status=500)
        headers = {_WAITED_HEADER: f"{trace.waited:.6f}"} if trace else None
        return web.Response(body=results.dump_json(result), headers=headers)

    app = web.Application(client_max_size=_MAX_COMMAND_BYTES)
    app.router.add_post("/{command}", handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        name = f"[{host}]" if ":" in host else host
        yield f"http://{name}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
