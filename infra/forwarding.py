"""Commands from other processes to the lease holder, under the installation's secret."""

import hmac
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache
from typing import Any, get_type_hints

import aiohttp
import orjson
import structlog
from aiohttp import web
from pydantic import TypeAdapter

from domain.decision import Command
from domain.events import BrokenInvariantError
from domain.refusals import RefusalError
from domain.values import SECOND, Duration
from orchestration.books import UnavailableError
from orchestration.tracing import ID_HEADER, TRACE, Trace, id_header, note_wait

log = structlog.get_logger()

Decide = Callable[[Command[Any], Duration | None], Awaitable[Any]]

_MAX_COMMAND_BYTES = 16 * 1024 * 1024
_ANSWER_SECONDS = 15
_WAITED_HEADER = "counterfoil-waited-seconds"


@cache
def _codecs(name: str) -> tuple[TypeAdapter[Any], TypeAdapter[Any]]:
    kind = Command.types[name]
    return TypeAdapter(kind), TypeAdapter(get_type_hints(kind.decide)["return"])


class NotDeliveredError(UnavailableError):
    """The command never reached a writer."""


class Forwarder:
    def __init__(self, secret: str) -> None:
        self._headers = {"Authorization": f"Bearer {secret}"}
        self._session: aiohttp.ClientSession | None = None

    async def forward(self, address: str, command: Command[Any], patience: Duration | None) -> Any:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=10)
            self._session = aiohttp.ClientSession(connector=connector, headers=self._headers)
        commands, results = _codecs(type(command).__name__)
        try:
            async with self._session.post(
                f"{address}/{type(command).__name__}",
                params={} if patience is None else {"patience": patience},
                data=commands.dump_json(command),
                headers=id_header(),
                timeout=aiohttp.ClientTimeout(total=_ANSWER_SECONDS + (patience or 0) / SECOND),
                allow_redirects=False,
            ) as response:
                status, body = response.status, await response.read()
                note_wait(float(response.headers.get(_WAITED_HEADER, 0)))
        except aiohttp.ClientConnectorError as error:
            raise NotDeliveredError("The writer cannot be reached.") from error
        except (aiohttp.ClientError, TimeoutError) as error:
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
            raise NotDeliveredError("The writer belongs to an installation with another secret.")
        raise UnavailableError("The writer could not confirm the request.")

    async def close(self) -> None:
        if self._session:
            await self._session.close()


@asynccontextmanager
async def receive_commands(decide: Decide, secret: str, host: str, port: int) -> AsyncIterator[str]:
    """Listen for forwarded commands, and yield the address to put in the lease row."""
    expected = f"Bearer {secret}".encode()

    async def handle(request: web.Request) -> web.Response:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, expected):
            return web.Response(status=401)
        kind = Command.types.get(request.match_info["command"])
        if kind is None:
            return web.Response(status=503)
        commands, results = _codecs(kind.__name__)
        trace = Trace(request.headers[ID_HEADER]) if ID_HEADER in request.headers else None
        TRACE.set(trace)
        try:
            patience = int(request.query["patience"]) if "patience" in request.query else None
            result = await decide(commands.validate_json(await request.read()), patience)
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
