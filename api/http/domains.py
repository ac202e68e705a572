"""A request whose key names another residency domain passes through to that domain's home.

No other layer reads it first. The body is streamed and never parsed, so nothing of it reaches this
domain's database, disk or log. A request that has come from another domain is never sent on.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

import aiohttp
from fastapi import Request
from fastapi.responses import PlainTextResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from yarl import URL

from api.http.problems import ProblemError, problem_for
from api.http.relaying import LONGEST_SILENCE_SECONDS, pass_back
from infra.regions.other_domains import PROOF_HEADER, ROLE_PATH, ForeignDomain
from infra.security.api_keys import domain_of
from infra.tasks import end_tasks
from orchestration.ports import UnavailableError
from orchestration.tracing import ID_HEADER, id_header
from service.parts import Service

Result = TypeVar("Result")

# Forward only the headers that the API reads, so that this domain's signature does not vouch for
# others that the caller sent.
_PASSED_ON = frozenset(
    {"accept", "authorization", "content-length", "content-type"}
    | {"counterfoil-account", "idempotency-key"}
)
_NOT_PASSED_BACK = frozenset(
    {b"connection", b"date", b"keep-alive", b"transfer-encoding", ID_HEADER.encode()}
)


class DomainLayer:
    """ASGI middleware that forwards a request to the residency domain of its API key."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._others = service.other_domains

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            other = self._destination(request)
            if other:
                return await _forward(request, other, send)
        except (ProblemError, UnavailableError, ClientDisconnect) as error:
            return await problem_for(error)(scope, receive, send)
        if scope["path"] == ROLE_PATH and PROOF_HEADER in request.headers:
            region = self._service.region
            at_home = region is None or (region.role == "home" and region.holds_lease)
            return await PlainTextResponse("home" if at_home else "standby")(scope, receive, send)
        return await self._app(scope, receive, send)

    def _destination(self, request: Request) -> ForeignDomain | None:
        if (proof := request.headers.get(PROOF_HEADER)) is not None:
            sender = self._others.get(proof.partition(" ")[0])
            if sender is None or not sender.has_sent(proof):
                raise ProblemError(403, "unknown_domain", "That domain is not known here.")
            return None
        if not request.scope["raw_path"].startswith(b"/v1/"):
            return None
        secret = request.headers.get("authorization", "").partition(" ")[2].strip()
        return self._others.get(domain_of(secret) or "")


async def _forward(request: Request, other: ForeignDomain, send: Send) -> None:
    answer = await _send_on(request, other)

    def next_chunk() -> Awaitable[bytes]:
        return _while_it_answers(other, answer.content.readany())

    await pass_back(answer, next_chunk, send, without=_NOT_PASSED_BACK)


async def _send_on(request: Request, other: ForeignDomain) -> aiohttp.ClientResponse:
    home, scope = await other.home(), request.scope
    query = scope["query_string"] and b"?" + scope["query_string"]
    headers = [(name, value) for name, value in request.headers.items() if name in _PASSED_ON]
    has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
    sending = other.session.request(
        request.method,
        URL(home + (scope["raw_path"] + query).decode("latin-1"), encoded=True),
        headers=[*headers, *id_header().items(), (PROOF_HEADER, other.proof)],
        data=request.stream() if has_body else None,
        allow_redirects=False,
        timeout=aiohttp.ClientTimeout(
            connect=other.timeout_seconds, sock_read=LONGEST_SILENCE_SECONDS
        ),
    )
    return await _while_it_answers(other, sending, home)


async def _while_it_answers(
    other: ForeignDomain, work: Awaitable[Result], home: str | None = None
) -> Result:
    """A report may take minutes, so probe the other domain to tell a hung one from a busy one."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=other.timeout_seconds))[0]:
            if home not in (await other.home(), None):
                raise other.unreachable()
        return task.result()
    except (aiohttp.ClientError, TimeoutError):
        # The cause is dropped, because the HTTP client's message may quote the request.
        raise other.unreachable() from None
    finally:
        if not task.done():
            await end_tasks([task])
