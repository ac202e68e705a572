"""uvicorn's fast HTTP/1.1 parser, without the habits that are unsafe here.

It drops the body of a request that offers an upgrade, as Java's client and `curl --http2` do over
plain HTTP, and a refund without its body takes everything. It keeps headers of any size, queues any
number of pipelined requests, takes any number of connections, and waits for ever for a client that
has stopped. And it closes with input unread, which resets the connection before the client has
read its answer.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

import httptools
from prometheus_client import Counter
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from api.http.problems import problem

MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED = 100
TIMEOUT_SECONDS = 30
LEAST_BODY_BYTES = 16 * 1024
"""The least that an incomplete request must send in that time."""

_MOST_TO_SEARCH = 1_000
_CLOSED_FOR_ROOM = Counter("counterfoil_connections_evicted", "Idle ones closed to make room")


class _HeadWithBody:
    """Sends a response's headers with its first body chunk, which saves a system call."""

    __slots__ = ("_head", "_transport", "close", "is_closing")

    def __init__(
        self, transport: asyncio.Transport, close: Callable[[], None], joins: bool
    ) -> None:
        self._transport = transport
        self._head: bytes | None = None if joins else b""
        self.close = close
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""


class HttpConnection(HttpToolsProtocol):
    """One client connection, with limits on header size, idle time and pipelining."""

    _head_bytes = 0
    _body_bytes = 0
    _discards_input = False
    """If true, any further input is read and discarded."""

    most_connections: ClassVar[int]
    by_last_input: ClassVar[OrderedDict["HttpConnection", None]]
    """The server's connections, the longest idle first."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch = self.loop.call_later(TIMEOUT_SECONDS, self._check_timeouts, True, None)
        if len(self.by_last_input) >= self.most_connections and not self._close_idlest():
            self._refuse(503, "unavailable", "Too many requests are under way. Retry shortly.")
            self.transport.close()
        else:
            self.by_last_input[self] = None

    def _close_idlest(self) -> bool:
        """A request that has not fully arrived counts as idle, since no work has begun on it."""
        connections = self.by_last_input
        for _ in range(min(len(connections), _MOST_TO_SEARCH)):
            oldest = next(iter(connections))
            cycle = oldest.cycle
            if not cycle or cycle.response_complete or (cycle.more_body and not oldest.pipeline):
                del connections[oldest]
                oldest.transport.abort()
                _CLOSED_FOR_ROOM.inc()
                return True
            connections.move_to_end(oldest)
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self.by_last_input.pop(self, None)
        self._watch.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()
            self.timeout_keep_alive_task = None
        if self in self.by_last_input:
            self.by_last_input.move_to_end(self)
        while data and not self._discards_input and not self.transport.is_closing():
            piece, data = data[:MAX_HEAD_BYTES], data[MAX_HEAD_BYTES:]
            self._head_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserError:
                self._refuse(400, "invalid_http", "The request is not valid HTTP/1.1.")
            except httptools.HttpParserUpgrade as upgrade:
                data = self._head_without_upgrade() + piece[upgrade.args[0] :] + data
            if self._head_bytes >= MAX_HEAD_BYTES:
                detail = f"A request's URL and headers may be {MAX_HEAD_BYTES:,} bytes at most."
                self._refuse(431, "headers_too_large", detail)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self._discards_input and not self.parser.should_upgrade():
            super().on_headers_complete()
            # Joining is safe only when the first write is the headers and a body follows.
            joins = not self.expect_100_continue and self.scope["method"] != "HEAD"
            cycle: Any = self.cycle
            cycle.transport = _HeadWithBody(self.transport, self._close_gracefully, joins)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self._discards_input and not self.cycle.response_complete:
            self._body_bytes += len(body)
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._discards_input and not self.parser.should_upgrade():
            super().on_message_complete()
            self.cycle.more_body = False
            if len(self.pipeline) >= MAX_PIPELINED:
                self._discards_input, self.cycle.keep_alive = True, False

    def _check_timeouts(self, was_waiting: bool, was_at: object) -> None:
        """Enforce the time-outs. One timer per connection is cheaper than one per request."""
        cycle = self.cycle
        if cycle and not cycle.response_complete and not cycle.disconnected:
            is_held = self.pipeline or self.flow.read_paused or cycle.waiting_for_100_continue
            is_waiting = cycle.more_body and not is_held
        else:
            is_waiting = self._discards_input or not self.timeout_keep_alive_task
        if is_waiting and was_waiting and cycle is was_at and self._body_bytes < LEAST_BODY_BYTES:
            if self._discards_input or not (self._head_bytes or (cycle and cycle.more_body)):
                self.transport.close()
            else:
                self._refuse(408, "request_timeout", "The request came too slowly.")
        self._body_bytes = 0
        self._watch = self.loop.call_later(TIMEOUT_SECONDS, self._check_timeouts, is_waiting, cycle)

    def _head_without_upgrade(self) -> bytes:
        """Rebuild the request's headers without the upgrade offer, for a new parser to read."""
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":
            self._refuse(405, "method_not_allowed", "This is not a proxy.")
        self.parser = httptools.HttpRequestParser(self)
        start = b"%s %s HTTP/%s\r\n" % (method, self.url, version.encode())
        return start + _lines([each for each in self.headers if each[0] != b"upgrade"])

    def _refuse(self, status: int, code: str, detail: str) -> None:
        if self._discards_input or self.transport.is_closing():
            return
        self._discards_input, cycle = True, self.cycle
        if cycle and not cycle.response_complete:
            if self.pipeline or not cycle.more_body or cycle.response_started:
                # The client would mistake an error for the response to the request in progress.
                cycle.keep_alive = False
                return
            cycle.disconnected = True
            cycle.message_event.set()
        if not (cycle and cycle.more_body and cycle.response_complete):
            answer = problem(status, code, detail, {"Connection": "close"})
            self.transport.write(STATUS_LINE[status] + _lines(answer.raw_headers) + answer.body)
        self._close_gracefully()

    def _close_gracefully(self) -> None:
        """If the client may still be sending, wait until it closes or the timer expires."""
        if self.transport.is_closing() or not (self._discards_input or self.cycle.more_body):
            self.transport.close()
            return
        self._discards_input = True
        self.pipeline.clear()
        self.transport.write_eof()
        self.flow.resume_reading()


def limited_to(
    connections: int, on_close: Callable[[], None] = lambda: None
) -> type[HttpConnection]:
    """The protocol class for one server, which keeps at most this many connections open."""

    class Limited(HttpConnection):
        most_connections = connections
        by_last_input = OrderedDict()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            on_close()

    return Limited


def _lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers) + b"\r\n"
