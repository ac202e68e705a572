"""Pooled HTTP/1.1 connections to one host, on which the caller decides when a request is written.

A general client hides that moment. Everything that a payment concludes from a failure depends on
it, and here it is one call: `HttpConnection.send`. The responses are parsed by llhttp.
"""

import asyncio
import socket
import ssl
import struct
from collections import deque
from functools import cache
from typing import IO, Any, NamedTuple, cast

import aiohappyeyeballs
import httptools
from multidict import CIMultiDict

MAX_REPLY_BYTES = 8 * 1024 * 1024

_MAX_HEAD_BYTES = 256 * 1024
# Servers close idle connections, and a request that meets the close has an unknown outcome.
_IDLE_SECONDS = 15
_ADDRESS_SECONDS = 10
_NEXT_ADDRESS_SECONDS = 0.25

Received = tuple[int, CIMultiDict[str], bytes]
"""A response's status, headers and body."""


class TooLargeError(Exception):
    """The response is larger than its reader allows."""


class CaFileError(Exception):
    """The file of trusted certificates cannot be read."""


class Download(NamedTuple):
    """Where the body of a 200 response goes if it is too large for memory."""

    file: IO[bytes]
    most_bytes: int
    longest_silence_seconds: float


class HttpConnection(asyncio.Protocol):
    """One connection, with one request on it at a time."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._response: asyncio.Future[Received] | None = None
        self._is_reusable = True
        self.idle_since: float | None = None
        """None until it has been in the pool."""
        self.bytes_received = 0
        """Since the last request was sent."""

    @property
    def is_idle(self) -> bool:
        return self._is_reusable and self._response is None and not self.transport.is_closing()

    def send(
        self, request: bytes, deadline: float, download: Download | None = None
    ) -> asyncio.Future[Received]:
        """Write the request at once. If no whole response comes, the connection is reset."""
        response = self._response = self._loop.create_future()
        self._deadline, self._download = deadline, download
        due = self._loop.time() + download.longest_silence_seconds if download else deadline
        self._timer = self._loop.call_at(min(due, deadline), self.abort, TimeoutError)
        self._status = self._body_bytes = self.bytes_received = 0
        self._headers = CIMultiDict[str]()
        self._chunks: list[bytes] = []
        self.transport.write(request)
        return response

    def abort(self, error: type[Exception] = ConnectionError) -> None:
        self._is_reusable = False
        self.transport.abort()
        if response := self._end():
            response.set_exception(error())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_reusable = False
        if self._response and self._status and exc is None and self._ends_with_the_connection():
            self._finish()
        elif response := self._end():
            response.set_exception(ConnectionError())

    def data_received(self, data: bytes) -> None:
        self.bytes_received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            is_too_large = isinstance(error.__context__, TooLargeError)
            return self.abort(TooLargeError if is_too_large else ConnectionError)
        if self._response is None:
            return None
        # Headers, trailers and the framing of chunks are bounded too.
        if self.bytes_received > _MAX_HEAD_BYTES + 2 * self._body_bytes:
            return self.abort(TooLargeError)
        if self._download:
            self._timer.cancel()
            due = self._loop.time() + self._download.longest_silence_seconds
            self._timer = self._loop.call_at(min(due, self._deadline), self.abort, TimeoutError)
        return None

    def on_message_begin(self) -> None:
        if self._response is None:
            # It would be taken for the response to the next request.
            raise ConnectionError("a response that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.add(name.decode("latin-1"), value.decode("latin-1").rstrip(" \t"))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self._headers.clear()
            return
        self._status = status
        if status != 200:
            self._download = None
        if self._download and int(self._headers.get("content-length", 0)) > self._most_bytes:
            raise TooLargeError

    def on_body(self, chunk: bytes) -> None:
        self._body_bytes += len(chunk)
        if self._body_bytes > self._most_bytes:
            raise TooLargeError
        if self._download:
            self._download.file.write(chunk)
        else:
            self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if self._status:
            # If the response came early, the rest of the request must not follow it.
            is_written = not self.transport.get_write_buffer_size()
            self._is_reusable = is_written and self._parser.should_keep_alive()
            self._finish()

    @property
    def _most_bytes(self) -> int:
        return self._download.most_bytes if self._download else MAX_REPLY_BYTES

    def _ends_with_the_connection(self) -> bool:
        return "content-length" not in self._headers and "transfer-encoding" not in self._headers

    def _finish(self) -> None:
        if response := self._end():
            response.set_result((self._status, self._headers, b"".join(self._chunks)))
        self._chunks = []

    def _end(self) -> asyncio.Future[Received] | None:
        """End the exchange, and return its future if the caller still waits for it."""
        response, self._response = self._response, None
        if response is None:
            return None
        self._timer.cancel()
        return None if response.done() else response


class ConnectionPool:
    """Lends at most `size` connections at once, in the order in which they were asked for."""

    def __init__(self, host: str, port: int, size: int, *, tls: bool, ca_file: str | None) -> None:
        self._host = host
        self._port = port
        self._uses_tls = tls
        self._ca_file = ca_file
        self._tls: ssl.SSLContext | None = None
        self._room = asyncio.Semaphore(size)
        self._idle: deque[HttpConnection] = deque()
        self._lent: set[HttpConnection] = set()
        self._addresses: asyncio.Task[list[Any]] | None = None
        self._addresses_until = 0.0

    async def take(self, deadline: float, *, fresh: bool = False) -> HttpConnection:
        """Nothing has been sent if this raises. `give_back` must follow if it does not."""
        if self._room.locked():
            async with asyncio.timeout_at(deadline):
                await self._room.acquire()
        else:
            await self._room.acquire()
        try:
            if fresh or not (connection := self._idle_connection()):
                async with asyncio.timeout_at(deadline):
                    connection = await self._connect()
        except BaseException:
            self._room.release()
            raise
        self._lent.add(connection)
        return connection

    def give_back(self, connection: HttpConnection) -> None:
        self._lent.discard(connection)
        if connection.is_idle:
            connection.idle_since = asyncio.get_running_loop().time()
            self._idle.append(connection)
        else:
            connection.abort()
        self._room.release()

    def close(self) -> None:
        for connection in (*self._idle, *self._lent):
            connection.abort()
        self._idle.clear()

    def _idle_connection(self) -> HttpConnection | None:
        idle, stale_at = self._idle, asyncio.get_running_loop().time() - _IDLE_SECONDS
        while idle and (idle[0].idle_since or 0) < stale_at:
            idle.popleft().abort()
        while idle:
            if (connection := idle.pop()).is_idle:
                return connection
        return None

    async def _connect(self) -> HttpConnection:
        if self._uses_tls and self._tls is None:
            self._tls = await asyncio.to_thread(_trusting, self._ca_file)
        connected = await aiohappyeyeballs.start_connection(
            await self._resolved(),
            happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS,
            socket_factory=_socket_that_drops_unsent_bytes,
        )
        name = self._host.rstrip(".") if self._tls else None
        _, connection = await asyncio.get_running_loop().create_connection(
            HttpConnection, sock=connected, ssl=self._tls, server_hostname=name
        )
        return connection

    def _resolved(self) -> asyncio.Future[list[Any]]:
        """Connections that are opened together share one lookup of the host's name."""
        loop, last = asyncio.get_running_loop(), self._addresses
        has_failed = last and last.done() and (last.cancelled() or last.exception())
        if last is None or has_failed or loop.time() > self._addresses_until:
            lookup = loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            last = self._addresses = asyncio.ensure_future(lookup)
            last.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._addresses_until = loop.time() + _ADDRESS_SECONDS
        return asyncio.shield(last)


_system_certificates = cache(ssl.create_default_context)


def _trusting(ca_file: str | None) -> ssl.SSLContext:
    if ca_file is None:
        return _system_certificates()
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise CaFileError from error


def _socket_that_drops_unsent_bytes(address: aiohappyeyeballs.AddrInfoType) -> socket.socket:
    """Otherwise the kernel goes on delivering a request for minutes after we gave up on it."""
    family, kind, protocol, _, _ = address
    made = socket.socket(family, kind, protocol)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return made
