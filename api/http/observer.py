"""The outermost layer: it gives each request an id, and counts, times and logs it.

Every request pays for this, so labels are bound once and the log line is formatted by hand. Neither
holds anything that the caller wrote, except a well-formed id: a route is named by its template.
"""

import re
from collections.abc import Awaitable, Callable, Iterable
from random import getrandbits
from time import gmtime, perf_counter, strftime, time

import structlog
from prometheus_client import Counter, Histogram
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.http.problems import problem_for
from infra.redaction import redacted
from orchestration.tracing import ID_HEADER, TRACE, Trace

log = structlog.get_logger()

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 5, 10)
_LABELS = ("route", "method")
_REQUESTS = Counter("counterfoil_http_requests", "Requests answered", [*_LABELS, "status"])
_WHOLE, _OWN, _ACKNOWLEDGING = (
    Histogram(f"counterfoil_{name}_seconds", meaning, labels, buckets=_BUCKETS)
    for name, meaning, labels in (
        ("http_request", "From a request's head to the end of its answer", _LABELS),
        ("http_own", "The same, less waiting for providers and the fraud vendor", _LABELS),
        ("webhook_ack", "Time to answer a provider's delivery", ("provider", "result")),
    )
)

_ID = ID_HEADER.encode()
# What proxies make, and what we do. Any other id is looked at more closely.
_is_usual_id = re.compile(rb"[0-9a-f]{8}(?:-?[0-9a-f]{4}){4}[0-9a-f]{8}").fullmatch
_is_plain_id = re.compile(rb"[A-Za-z0-9_.:=-]{8,64}").fullmatch
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_FORWARDED, _UNMATCHED, _REGION_CALLS = "forwarded", "unmatched", "/region/{call}"
_ROUTINE = frozenset({"/healthz", "/readyz", "/metrics", _REGION_CALLS})
_NO_ANSWER = 499
_LINE = (
    '{"request_id": "%s", %s, "ms": %.1f, "waited_ms": %.1f, "key": "%s", '
    '"event": "request", "level": "info", "timestamp": "%s.%06dZ"}\n'
)


class _Series:
    """Where the requests of one route, method and status are counted."""

    __slots__ = ("count", "fields", "own", "routine", "whole")

    def __init__(self, route: str, method: str, status: int, provider: str | None) -> None:
        self.count = _REQUESTS.labels(route, method, status).inc
        self.whole = _WHOLE.labels(route, method).observe
        if provider and method == "POST":
            result = "acknowledged" if status < 400 else "refused" if status < 499 else "failed"
            self.own = _ACKNOWLEDGING.labels(provider, result).observe
        else:
            self.own = _OWN.labels(route, method).observe
        self.fields = f'"method": "{method}", "route": "{route}", "status": {status}'
        self.routine = route in _ROUTINE and status == 200


class Observer:
    def __init__(
        self,
        app: ASGIApp,
        templates: Iterable[str],
        providers: Iterable[str],
        write: Callable[[str], None] | None,
    ) -> None:
        """`templates` are the routes' paths, the busiest first. `write` takes the log's lines."""
        self._app = app
        self._write = write
        self._webhooks = {f"/webhooks/{name}": name for name in providers}
        paths = dict.fromkeys([*self._webhooks, *templates, _REGION_CALLS])
        self._fixed = {path for path in paths if "{" not in path}
        self._varying = [path for path in paths if "{" in path]
        self._match = re.compile("|".join(map(_as_one_group, self._varying))).fullmatch
        self._series: dict[tuple[str, str, int], _Series] = {}
        self._second, self._stamp = 0, ""
        for route in ("/v1/payments", *self._webhooks):
            for status in (200, 400, 503) if route in self._webhooks else (201, 500, 503):
                self._series_of(route, "POST", status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = perf_counter(), _NO_ANSWER
        for name, request_id in scope["headers"]:
            if name == _ID and (_is_usual_id(request_id) or _is_harmless(request_id)):
                break
        else:
            request_id = b"%032x" % getrandbits(128)
        trace = Trace(request_id.decode())
        # Each request has a task, and so a context, of its own.
        TRACE.set(trace)

        def with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_ID, request_id)]
            return send(message)

        try:
            await self._app(scope, receive, with_id)
        except Exception as error:
            log.exception("request_crashed", route=self._route_of(scope["path"]))
            if status == _NO_ANSWER:
                await problem_for(error)(scope, receive, with_id)
            # Half of an answer is left so, and the server drops the connection.
            status = 500
        finally:
            self._record(scope, trace, status, perf_counter() - began)

    def _route_of(self, path: str) -> str:
        if path in self._fixed:
            return path
        found = self._match(path)
        return self._varying[(found.lastindex or 0) - 1] if found else _UNMATCHED

    def _series_of(self, route: str, method: str, status: int) -> _Series:
        key = route, method if method in _METHODS else "OTHER", status
        if key not in self._series:
            self._series[key] = _Series(*key, self._webhooks.get(route))
        return self._series[key]

    def _record(self, scope: Scope, trace: Trace, status: int, seconds: float) -> None:
        key = (
            _FORWARDED if trace.relayed else self._route_of(scope["path"]),
            scope["method"],
            status,
        )
        series = self._series.get(key) or self._series_of(*key)
        # The waits are timed by coarser clocks.
        waited = trace.waited if trace.waited < seconds else seconds
        series.count()
        series.whole(seconds)
        series.own(seconds - waited)
        if self._write and not series.routine:
            second, micros = divmod(int(time() * 1e6), 1_000_000)
            if second != self._second:
                self._second, self._stamp = second, strftime("%Y-%m-%dT%H:%M:%S", gmtime(second))
            who = scope["caller"].key_id if "caller" in scope else ""
            self._write(
                _LINE
                % (trace.id, series.fields, seconds * 1e3, waited * 1e3, who, self._stamp, micros)
            )


def _is_harmless(request_id: bytes) -> bool:
    return bool(_is_plain_id(request_id)) and redacted(request_id.decode()) == request_id.decode()


def _as_one_group(template: str) -> str:
    pattern = compile_path(template)[0].pattern.removeprefix("^").removesuffix("$")
    return "({})".format(re.sub(r"\(\?P<\w+>", "(?:", pattern))
