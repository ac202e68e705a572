"""HTTP requests that are sent at most once. A failure reports whether it may have been sent."""

import asyncio
import errno
import ipaddress
import re
import socket
import ssl
import struct
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.connector import Connection as PooledConnection
from yarl import URL

from domain.core.values import SECOND, Duration
from domain.payments.providers import LOCAL_SHORTAGE, Outcome, ProviderResponse
from infra.providers.connection import Connection

MAX_REPLY_BYTES = 8 * 1024 * 1024
READ_TIMEOUT: Duration = 20 * SECOND
"""The time-out for reads that are not part of a provider call with its own."""

_WARM_EVERY_SECONDS = 1
_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM

Deadline = float
"""A time on the event loop's clock."""
BodyReader = Callable[[aiohttp.ClientResponse], Awaitable[bytes]]


def deadline_in(timeout: Duration) -> Deadline:
    return asyncio.get_running_loop().time() + timeout / SECOND


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    def unreadable(self) -> ProviderResponse:
        """For a reply that is not the provider's documented one: a proxy may have written it."""
        succeeded = 200 <= self.status < 300
        code = "unreadable_answer" if succeeded else f"http_{self.status}"
        return ProviderResponse(outcome="unknown", code=code, outage=not 400 <= self.status < 500)


class NoReplyError(Exception):
    """No response arrived. If `maybe_sent` is true, the provider may have acted on the request."""

    def __init__(self, code: str, *, maybe_sent: bool) -> None:
        super().__init__(code)
        self.code = code
        self.maybe_sent = maybe_sent

    def answer(self) -> ProviderResponse:
        outcome: Outcome = "unknown" if self.maybe_sent else "not_processed"
        return ProviderResponse(outcome=outcome, code=self.code, outage=self.code != LOCAL_SHORTAGE)


class TooLargeError(Exception):
    """Raised while a body is being read, to end the request as `answer_too_large`."""


class _CaFileError(Exception):
    pass


@dataclass(slots=True)
class _Progress:
    deadline: Deadline
    connected: bool = False
    transport: asyncio.Transport | None = None

    def is_late(self) -> bool:
        return asyncio.get_running_loop().time() >= self.deadline


_progress: ContextVar[_Progress] = ContextVar("progress")


class _WatchedConnector(aiohttp.TCPConnector):
    """Records when a request gets its connection, before which nothing can have been sent.

    The exception type cannot show this, since one time-out covers the pool, connecting and reading.
    """

    async def connect(self, *args: Any, **kwargs: Any) -> PooledConnection:
        connection = await super().connect(*args, **kwargs)
        progress = _progress.get()
        # A busy loop can hand over a connection after the deadline but before its timer has run.
        if progress.is_late():
            connection.release()
            raise TimeoutError
        progress.connected = True
        progress.transport = connection.transport
        return connection


class _DeadlineCheckedBody(aiohttp.BytesPayload):
    """Checks the deadline just before writing, because aiohttp's write task can start late."""

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        if _progress.get().is_late():
            raise TimeoutError
        await super().write_with_length(writer, content_length)


def _socket_that_drops_unsent_bytes(address: aiohttp.AddrInfoType) -> socket.socket:
    """Otherwise the kernel goes on delivering a request for minutes after we gave up on it."""
    family, kind, protocol, _, _ = address
    made = socket.socket(family, kind, protocol)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return made


class Transport:
    """A connection pool for one base URL, with a deadline for each request."""

    def __init__(self, url: str, headers: Mapping[str, str], connection: Connection) -> None:
        if not re.fullmatch(r"[!-~]+", connection.api_key):
            raise ValueError("the API key is empty, or has a space or a character outside ASCII")
        if connection.max_connections < 1:
            raise ValueError("max_connections must be at least 1")
        self.url = base_url(url)
        self._headers = {**headers, "User-Agent": "Counterfoil", "Accept-Encoding": "identity"}
        self._connection = connection
        self._session: aiohttp.ClientSession | None = None

    async def get(self, path: str, deadline: Deadline, read: BodyReader | None = None) -> Reply:
        """`read` takes the body instead, for one that is too large for memory."""
        return await self._request("GET", path, None, None, deadline, read)

    async def post(
        self, path: str, body: bytes, *, content_type: str, key: str | None, deadline: Deadline
    ) -> Reply:
        headers = {"Content-Type": content_type}
        if key is not None:
            headers["Idempotency-Key"] = key
        return await self._request("POST", path, body, headers, deadline)

    async def keep_warm(self, connections: int) -> None:
        """Keeps this many idle connections open until cancelled, without sending anything on them.

        A request that times out during its handshake loses its connection, so requests with a short
        deadline could never fill the pool themselves.
        """
        while True:
            await asyncio.gather(*(self._warm_one() for _ in range(connections)))
            await asyncio.sleep(_WARM_EVERY_SECONDS)

    async def _warm_one(self) -> None:
        _progress.set(_Progress(deadline_in(READ_TIMEOUT)))
        request = aiohttp.ClientRequest("POST", URL(self.url), loop=asyncio.get_running_loop())
        with suppress(aiohttp.ClientError, OSError, _CaFileError):
            pool = (self._session or self._open()).connector
            if pool is not None:
                async with asyncio.timeout_at(_progress.get().deadline):
                    connection = await pool.connect(request, [], aiohttp.ClientTimeout())
                try:
                    # Yield while holding it, so that each concurrent task takes its own connection.
                    await asyncio.sleep(0)
                finally:
                    connection.release()

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _request(
        self,
        method: str,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str] | None,
        deadline: Deadline,
        read: BodyReader | None = None,
    ) -> Reply:
        progress = _Progress(deadline)
        _progress.set(progress)
        try:
            session = self._session or self._open()
            async with asyncio.timeout_at(deadline):
                # aiohttp repeats a request on a dead pooled connection only if its method is
                # idempotent, so never a POST.
                response = await session.request(
                    method,
                    URL(self.url + path, encoded=True),
                    data=None if body is None else _DeadlineCheckedBody(body),
                    headers=headers,
                    allow_redirects=False,
                )
                # The connection may now be in use by another request, so it must not be aborted.
                progress.transport = None
                try:
                    return Reply(response.status, response.headers, await (read or _read)(response))
                finally:
                    response.release()
        except Exception as error:
            code = _error_code(error, connected=progress.connected)
            # The cause is dropped because aiohttp's errors can quote the request's headers.
            raise NoReplyError(code, maybe_sent=progress.connected) from None
        finally:
            if progress.transport is not None:
                progress.transport.abort()

    def _open(self) -> aiohttp.ClientSession:
        verification: ssl.SSLContext | bool = True
        if self._connection.ca_file is not None:
            try:
                verification = ssl.create_default_context(cafile=self._connection.ca_file)
            except OSError as error:
                raise _CaFileError from error
        self._session = aiohttp.ClientSession(
            connector=_WatchedConnector(
                limit=self._connection.max_connections,
                ssl=verification,
                socket_factory=_socket_that_drops_unsent_bytes,
            ),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            trust_env=False,
        )
        return self._session


async def _read(response: aiohttp.ClientResponse) -> bytes:
    chunks = []
    size = 0
    while chunk := await response.content.readany():
        size += len(chunk)
        if size > MAX_REPLY_BYTES:
            raise TooLargeError
        chunks.append(chunk)
    return b"".join(chunks)


def _error_code(error: Exception, *, connected: bool) -> str:
    match error:
        case TimeoutError():
            return "timeout" if connected else "connect_timeout"
        case TooLargeError():
            return "answer_too_large"
        case _CaFileError():
            return "ca_file_unreadable"
        case aiohttp.ClientSSLError():
            return "tls_failed"
        case OSError() if not connected and error.errno in _SHORTAGES:
            return LOCAL_SHORTAGE
        case _:
            return "connection_lost" if connected else "connect_failed"


def base_url(text: str) -> str:
    try:
        url = URL(text)
    except ValueError:
        raise ValueError("the URL is malformed") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("the URL must begin with https:// and name a host")
    if url.user or url.password or url.query_string or url.fragment:
        raise ValueError("the URL must have no credentials, query or fragment")
    if url.scheme == "http" and not is_loopback(url.host):
        raise ValueError(f"plain http is allowed only to loopback, not to {url.host}: use https")
    return str(url).rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
