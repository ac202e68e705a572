"""In a paired region, what happens to a request before the application sees it.

The home answers, but only while it holds the lease. The other region answers reads from its copy
and forwards the rest, once. A region that stands alone has no such layer.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import aiohttp
import orjson
from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from yarl import URL

from api.console.outage_page import outage_page, wants_page
from api.console.request import SIGN_OUT
from api.http.problems import ProblemError, outage_sentence, problem_for
from api.http.region_calls import RegionCalls
from api.http.region_signatures import checked, text_headers
from api.http.relaying import LONGEST_SILENCE_SECONDS, pass_back
from domain.core.refusals import RefusalError
from infra.regions.peer import OTHER_DOMAIN
from infra.regions.region_state import RegionState
from infra.regions.signatures import BODY_HEADER, DOMAIN_HEADER, ORIGIN_HEADER, SIGNATURE_HEADER
from orchestration.ports import UnavailableError
from orchestration.tracing import ID_HEADER, id_header
from service.parts import Service

Result = TypeVar("Result")

LAG_HEADER = b"counterfoil-lag-seconds"

_SIGNATURE = SIGNATURE_HEADER.encode()
_CALLS = "/region/"
_OF_THIS_PROCESS = frozenset({"/healthz", "/readyz", "/openapi.json"})
# The status reports on circuit breakers, which only the home region has.
_HOME_ONLY_PATHS = frozenset({"/v1/status"})
_READING = frozenset({"GET", "HEAD"})
_ONE_HOP = frozenset(
    f"connection date expect host keep-alive te transfer-encoding upgrade "
    f"{SIGNATURE_HEADER} {BODY_HEADER} {DOMAIN_HEADER} {ORIGIN_HEADER} {ID_HEADER}".encode().split()
)
_NOT_SENT_ON = {name.decode() for name in _ONE_HOP} | {"content-length"}
_CATCH_UP_SECONDS = 0.5
_NO_LEASE = "This region does not hold its domain's lease."
_NO_HOME = "The home region cannot be reached, and this one has not been promoted."


def _error_response(scope: Scope, error: Exception) -> ASGIApp:
    if isinstance(error, UnavailableError) and wants_page(scope["path"], Headers(scope=scope)):
        return outage_page(scope["method"], outage_sentence(error))
    return problem_for(error)


class RegionLayer:
    """ASGI middleware that serves or forwards a request, according to the region's role."""

    def __init__(self, app: ASGIApp, service: Service, region: RegionState) -> None:
        self._app = app
        self._service = service
        self._region = region
        self._calls = RegionCalls(service, region)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OF_THIS_PROCESS:
            return await self._app(scope, receive, send)
        try:
            await self._handle(scope, receive, send)
        except (UnavailableError, ProblemError, RefusalError, ClientDisconnect) as error:
            await _error_response(scope, error)(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        region = self._region
        if scope["path"] == "/metrics":
            await self._check_key_at_home(scope)
            return await self._app(scope, receive, send)
        if scope["path"].startswith(_CALLS):
            call = scope["path"].removeprefix(_CALLS)
            if not region.peer.earlier_release.admits(call, Headers(scope=scope), region.role):
                receive = self._admit(scope, receive)
            # A forwarded client request is signed too, and a proxy may have normalized its path
            # into a region call.
            if ORIGIN_HEADER in Headers(scope=scope):
                raise ProblemError(404, "not_found", "There is no such path.")
            arguments = orjson.loads(await Request(scope, receive).body())
            response = await self._calls.answer(call, arguments)
            return await response(scope, receive, send)
        if forwarded := any(name == _SIGNATURE for name, _ in scope["headers"]):
            receive = self._admit(scope, receive)
            self._restore_origin(scope)
        if not (region.role == "home" and region.holds_lease) and region.home_lost.done():
            await region.look_for_lease()
        if region.role == "home" and region.holds_lease:
            return await self._at_home(scope, receive, send)
        if scope["path"] == SIGN_OUT:
            return await self._app(scope, receive, send)
        if region.role == "home" or forwarded:
            raise UnavailableError(_NO_LEASE)
        if scope["method"] in _READING and region.role == "standby":
            return await self._read(scope, receive, send)
        return await self._forward(scope, receive, send)

    def _admit(self, scope: Scope, receive: Receive) -> Receive:
        receive = checked(self._region.peer.signer, scope, receive)
        domain = self._service.settings.region.domain
        if Headers(scope=scope).get(DOMAIN_HEADER) != domain:
            detail = f"Its residency domain is {domain!r}, and a standby has to be in the same."
            raise ProblemError(403, OTHER_DOMAIN, detail)
        return receive

    async def _check_key_at_home(self, scope: Scope) -> None:
        """A standby serves its own metrics even while it lags, and may lack a revocation."""
        region, key = self._region, Headers(scope=scope).get("authorization", "").partition(" ")[2]
        if not key or region.role == "home" or region.home_is_silent:
            return
        with suppress(UnavailableError):
            asking = region.peer.call("knows_key", key=key.strip())
            if await self._unless_home_is_lost(asking) is False:
                detail = "The key is unknown or revoked."
                raise ProblemError(401, "unauthorized", detail, "Authorization")

    def _restore_origin(self, scope: Scope) -> None:
        """Restore the client's address, so that checks such as `webhook_sources` see the real
        sender.
        """
        if origin := Headers(scope=scope).get(ORIGIN_HEADER):
            address, scope["scheme"], host = orjson.loads(origin)
            scope["client"] = (address, 0)
            others = [pair for pair in scope["headers"] if pair[0] != b"host"]
            scope["headers"] = [(b"host", host.encode()), *others]

    async def _at_home(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, shards, withheld = scope["path"], self._service.shards, False
        # The writer has already replicated a payment, and the inbox's router a webhook.
        if scope["method"] in _READING or path.startswith(("/v1/payments", "/webhooks/")):
            shards = []

        async def once_replicated(message: Message) -> None:
            nonlocal withheld
            if message["type"] == "http.response.start" and message["status"] < 500:
                try:
                    if shards and message["status"] < 400:
                        await asyncio.gather(*(each.shard.replicate_tables() for each in shards))
                    # The process may have been paused for any time since the request began.
                    if not self._region.holds_lease:
                        raise UnavailableError(_NO_LEASE)
                except UnavailableError as error:
                    withheld = True
                    await _error_response(scope, error)(scope, receive, send)
            if not withheld:
                await send(message)

        return await self._app(scope, receive, once_replicated)

    async def _read(self, scope: Scope, receive: Receive, send: Send) -> None:
        """While the home is reachable, a read includes every write acknowledged before it began."""
        region, home, lag = self._region, None, None
        if not region.home_is_silent:
            home = await self._unless_home_is_lost(region.ask_home())
        if home is None:
            lag = region.lag_seconds
        elif scope["path"].startswith("/v1/") and scope["path"] not in _HOME_ONLY_PATHS:
            lag = 0 if await region.catches_up_with(home, _CATCH_UP_SECONDS) else None

        async def with_lag(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (LAG_HEADER, b"%g" % round(lag or 0, 3))]
            await send(message)

        self._service.keys.invalidate()
        await (self._forward if lag is None else self._app)(scope, receive, with_lag)

    async def _unless_home_is_lost(self, work: Awaitable[Result]) -> Result | None:
        """Give up once the heartbeat finds the home lost, or a hung home would block the caller."""
        lost = self._region.home_lost
        if lost.done():
            return await work
        task = asyncio.ensure_future(work)

        def give_up(_: object) -> None:
            task.cancel()

        lost.add_done_callback(give_up)
        try:
            await asyncio.wait([task])
        finally:
            lost.remove_done_callback(give_up)
            task.cancel()
        return None if task.cancelled() else task.result()

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        region, response = self._region, None
        if region.home_lost.done() and not region.home_is_silent:
            await region.ask_home()
        if not region.home_lost.done():
            with suppress(aiohttp.ClientError, TimeoutError):
                response = await self._unless_home_is_lost(self._send_to_home(scope, receive))
        if response is None:
            raise UnavailableError(_NO_HOME)
        await pass_back(response, partial(self._next_chunk, response), send, without=_ONE_HOP)

    async def _next_chunk(self, response: aiohttp.ClientResponse) -> bytes:
        with suppress(aiohttp.ClientError, TimeoutError):
            if response.content.is_eof():
                return response.content.read_nowait()
            if not self._region.home_lost.done():
                chunk = await self._unless_home_is_lost(response.content.readany())
                if chunk is not None:
                    return chunk
        raise UnavailableError(_NO_HOME)

    async def _send_to_home(self, scope: Scope, receive: Receive) -> aiohttp.ClientResponse:
        peer, first = self._region.peer, await receive()
        if first["type"] != "http.request":
            raise ClientDisconnect

        async def body() -> AsyncIterator[bytes]:
            yield first["body"]
            async for chunk in Request(scope, receive).stream():
                yield chunk

        client = scope["client"][0] if scope.get("client") else ""
        origin = [client, scope["scheme"], Headers(scope=scope).get("host", "")]
        headers = [pair for pair in text_headers(scope) if pair[0] not in _NOT_SENT_ON]
        headers += [(ORIGIN_HEADER, orjson.dumps(origin).decode()), *id_header().items()]
        length: int | None = len(first["body"])
        if is_streamed := first.get("more_body"):
            declared = Headers(scope=scope).get("content-length", "")
            length = int(declared) if declared.isdecimal() else None
        signed = peer.signed(
            (scope["method"], scope["path"], scope["query_string"]), headers, length
        )
        data: AsyncIterator[bytes] | bytes | None = None
        if length != 0:
            data = signed.streamed(body()) if is_streamed else signed.whole(first["body"])
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
        if not target.startswith(b"/"):
            raise ProblemError(404, "not_found", "There is no such path.")
        return await peer.session.request(
            scope["method"],
            URL(f"{peer.url}{target.decode('latin-1')}", encoded=True),
            headers=signed.headers,
            data=data,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_read=LONGEST_SILENCE_SECONDS),
        )
