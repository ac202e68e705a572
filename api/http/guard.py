"""Checks each API request before its route runs: the key, rate limits and strict JSON."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ClassVar

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from api.http.problems import ProblemError, documented
from domain.core.ids import HOUSE, book_of, is_id, is_merchant_id
from domain.core.refusals import RefusalError, not_found
from domain.merchants.keys import Role
from domain.merchants.merchant import Merchant
from projections import merchants
from projections.merchants import Caller
from service.parts import Service

MAX_BODY_BYTES = 64 * 1024
BODY_LIMIT = "x-max-body-bytes"
"""In a route's `openapi_extra`, it raises that route's limit."""
SECURITY_SCHEME = "apiKey"
ACCOUNT_HEADER = "Counterfoil-Account"

_ACCOUNT = {
    "name": ACCOUNT_HEADER,
    "in": "header",
    "description": "With a merchant's key: the id of the sub-account to act for. With a platform "
    "key: any merchant's. With an admin key: the merchant to read. A path's own id needs none.",
    "schema": {"type": "string"},
}

# The merchants that are sending a large body to this process, which holds each in memory.
_large_bodies: Counter[str] = Counter()
_MOST_LARGE_BODIES = 4


def service_of(request: Request) -> Service:
    """Return the service for the caller's shard: a merchant's own, or else the first."""
    service: Service = request.scope.get("service") or request.app.state.service
    return service


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


async def known_merchant(request: Request, merchant_id: str) -> Merchant:
    if is_merchant_id(merchant_id):
        async with service_of(request).at(merchant_id).reads.fresh() as connection:
            if merchant := await merchants.merchant(connection, merchant_id):
                return merchant
    raise not_found("merchant")


def own_id(request: Request, object_id: str, prefix: str, noun: str) -> str:
    """Another merchant's object is reported as not found, like one that does not exist."""
    if not is_id(object_id, prefix) or book_of(object_id) != caller_of(request).book:
        raise not_found(noun)
    return object_id


def json_response(document: Any, status: int = 200, *, replayed: bool = False) -> Response:
    """Skips the response model's validation; tests hold these documents to it instead."""
    headers = {"Idempotent-Replayed": "true"} if replayed else None
    return Response(orjson.dumps(document), status, headers, "application/json")


async def read_body(request: Request, limit: int) -> bytes:
    declared = request.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else 0
    chunks = []
    if size <= limit:
        size, more = 0, True
        while more and size <= limit:
            message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunks.append(message.get("body", b""))
            size, more = size + len(chunks[-1]), message.get("more_body", False)
    if size > limit:
        raise ProblemError(413, "body_too_large", f"A body may be {limit:,} bytes at most.", "body")
    return b"".join(chunks)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        # Two JSON parsers could disagree on which of the values counts.
        raise ValueError("a field is given twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


class _CheckedRequest(Request):
    """Parses the body before FastAPI does, which would replace our errors with a bare 400."""

    _raw = b""
    _parsed: Any = None

    async def parse(self, limit: int) -> None:
        self._raw = await read_body(self, limit)
        if not self._raw:
            return
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type != "application/json":
            detail = "Send `Content-Type: application/json`."
            raise ProblemError(415, "unsupported_media_type", detail, "Content-Type")
        try:
            # orjson is not used, because it rejects a lone surrogate without naming the field.
            self._parsed = _DECODER.decode(self._raw.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            why = "it is nested too deeply" if isinstance(error, RecursionError) else error
            detail = f"The body is not valid JSON: {why}."
            raise ProblemError(400, "invalid_json", detail, "body") from None

    async def body(self) -> bytes:
        return self._raw

    async def json(self) -> Any:
        return self._parsed


def _apply_rate_limits(service: Service, merchant: str, *, writes: bool) -> None:
    now = time.monotonic()
    allowance = service.installation.limiter.allowance(merchant, writes, now)
    if excess := allowance.enter(now):
        kind = "writes" if writes else "reads"
        limit = f"{allowance.per_second:,} {kind} a second"
        if excess == "too_many_in_flight":
            limit = f"{allowance.most_in_flight:,} {kind} under way at once"
        detail = f"Your limit is {limit}. Nothing was done: retry with the same key."
        raise ProblemError(429, excess, detail)
    # Each request has its own task, so its callback runs however the request ends.
    if task := asyncio.current_task():
        task.add_done_callback(allowance.leave)


def _admit_large_body(request: Request, merchant: str) -> None:
    declared, task = request.headers.get("content-length", ""), asyncio.current_task()
    if task is None or (declared.isdecimal() and int(declared) <= MAX_BODY_BYTES):
        return
    if _large_bodies[merchant] >= _MOST_LARGE_BODIES:
        detail = f"Your limit is {_MOST_LARGE_BODIES} uploads under way at once. Nothing was done."
        raise ProblemError(429, "too_many_in_flight", detail)
    _large_bodies[merchant] += 1
    task.add_done_callback(lambda _: _large_bodies.subtract([merchant]))


async def _for_merchant(request: Request, caller: Caller) -> Caller:
    """Act for the merchant that the header names, or else for the owner of the path's object."""
    if caller.role == "admin" and request.scope["method"] != "GET":
        detail = "An admin key only reads a merchant's data. This takes its key, or a platform key."
        raise ProblemError(403, "forbidden", detail)
    book, noun, param = ",".join(request.headers.getlist(ACCOUNT_HEADER)), "merchant", None
    if ACCOUNT_HEADER in request.headers:
        param = ACCOUNT_HEADER
    elif name := next((name for name in request.path_params if name.endswith("_id")), None):
        value, noun = request.path_params[name], name.removesuffix("_id")
        book = book_of(value) if is_id(value, value.partition("_")[0]) else ""
    else:
        detail = (
            f"With a key of role {caller.role}, name the merchant: `{ACCOUNT_HEADER}: mer_...`."
        )
        raise ProblemError(400, "account_required", detail, ACCOUNT_HEADER)
    if (owner := await service_of(request).keys.owner_of(book)) is None:
        raise RefusalError("not_found", "not_found", f"There is no such {noun}.", param)
    return caller._replace(book=book, owner=owner)


def require_platform(request: Request, field: str) -> None:
    """Refuse a field that names another merchant or spends its money, but from a platform key."""
    if caller_of(request).role != "platform":
        raise ProblemError(403, "forbidden", f"`{field}` takes a platform key.", field)


async def authenticate(request: Request, roles: tuple[Role, ...]) -> Caller:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        detail = "Send your API key as `Authorization: Bearer KEY`."
        raise ProblemError(401, "unauthorized", detail, "Authorization")
    service = service_of(request)
    caller = await service.keys.caller(secret.strip())
    if caller is None:
        raise ProblemError(401, "unauthorized", "The key is unknown or revoked.", "Authorization")
    named = request.headers.getlist(ACCOUNT_HEADER)
    acts_for_others = caller.role in ("admin", "platform")
    if acts_for_others and "merchant" in roles and (named or caller.role not in roles):
        caller = await _for_merchant(request, caller)
    elif caller.role not in roles:
        raise ProblemError(403, "forbidden", f"This takes a key of role {' or '.join(roles)}.")
    elif named and caller.role != "platform":
        book = ",".join(named)
        if book != caller.book and await service.keys.owner_of(book) != caller.book:
            detail = "You have no such account. Only a platform key acts for other merchants."
            raise RefusalError("not_found", "not_found", detail, ACCOUNT_HEADER)
        caller = caller._replace(book=book)
    if caller.book != HOUSE and caller.role != "admin":
        _apply_rate_limits(service, caller.owner, writes=request.scope["method"] != "GET")
    return caller


def _check_query(request: Request, *, takes_one: bool) -> None:
    """Refuse unexpected parameters. If ignored, `refunds?amount=100` would refund everything."""
    query = request.query_params
    for name in query:
        if not takes_one:
            why = "This route takes no query."
        elif len(query.getlist(name)) > 1:
            why = "may be given only once"
        else:
            continue
        raise RequestValidationError([{"loc": ("query", name), "msg": why}])


async def admit(
    request: Request, roles: tuple[Role, ...], *, takes_query: bool, body_limit: int | None
) -> Request:
    """Authenticate the caller and parse the body, and return the request for the route."""
    caller = request.scope["caller"] = await authenticate(request, roles)
    request.scope["service"] = service_of(request).at(caller.book)
    if request.scope["query_string"]:
        _check_query(request, takes_one=takes_query)
    if body_limit is None:
        return request
    if body_limit > MAX_BODY_BYTES:
        _admit_large_body(request, caller.owner)
    checked = _CheckedRequest(request.scope, request.receive)
    await checked.parse(body_limit)
    return checked


class GuardedRoute(APIRoute):
    """A route for keys of its `roles`.

    A platform key can also do what a merchant's key can, and an admin key can read it. If `roles`
    has both `merchant` and `platform`, a platform key that names no merchant has the house book.
    """

    roles: ClassVar[tuple[Role, ...]]

    def __init__(self, *args: Any, **options: Any) -> None:
        roles = list(self.roles)
        if "merchant" in roles and "admin" not in roles and "GET" in options["methods"]:
            roles.append("admin")
        if "merchant" in roles and "platform" not in roles:
            roles.append("platform")
        security = {"security": [{SECURITY_SCHEME: roles}]}
        extra = options["openapi_extra"] = security | (options.get("openapi_extra") or {})
        if "merchant" in self.roles and _ACCOUNT not in (given := extra.get("parameters", [])):
            extra["parameters"] = [*given, _ACCOUNT]
        self._body_limit: int = options["openapi_extra"].get(BODY_LIMIT, MAX_BODY_BYTES)
        super().__init__(*args, **options)

    def admit(self, request: Request) -> Awaitable[Request]:
        takes_query = bool(self.dependant.query_params)
        limit = None if self.body_field is None else self._body_limit
        return admit(request, self.roles, takes_query=takes_query, body_limit=limit)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guard(request: Request) -> Response:
            return await handle(await self.admit(request))

        return guard


def guarded_router(tag: str, *allowed: Role) -> APIRouter:
    class RouteForRoles(GuardedRoute):
        roles = allowed

    limited = (429,) if "merchant" in allowed else ()
    responses = documented(400, 401, 403, 404, 409, 413, 415, 422, *limited, 503)
    return APIRouter(route_class=RouteForRoles, tags=[tag], responses=responses)
