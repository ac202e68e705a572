"""HTTP requests that are sent at most once. A failure reports whether it may have been sent."""

import asyncio
import errno
import ipaddress
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from yarl import URL

from domain.core.values import SECOND, Duration
from domain.payments.providers import LOCAL_SHORTAGE, Outcome, ProviderResponse
from infra.providers.connection import Connection
from infra.providers.connections import CaFileError, ConnectionPool, Download, TooLargeError

READ_TIMEOUT: Duration = 20 * SECOND
"""The time-out for reads that are not part of a provider call with its own."""

_WARM_EVERY_SECONDS = 1
_SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM
_is_path = re.compile(r"[!-~]*").fullmatch

Deadline = float
"""A time on the event loop's clock."""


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


class Transport:
    """A connection pool for one base URL, with a deadline for each request."""

    def __init__(self, url: str, headers: Mapping[str, str], connection: Connection) -> None:
        if not re.fullmatch(r"[!-~]+", connection.api_key):
            raise ValueError("the API key is empty, or has a space or a character outside ASCII")
        if connection.max_connections < 1:
            raise ValueError("max_connections must be at least 1")
        self.url = base_url(url)
        self._headers = {**headers, "User-Agent": "Counterfoil", "Accept-Encoding": "identity"}
        parts = URL(self.url)
        self._prefix = parts.raw_path.rstrip("/")
        host = {"Host": parts.host_port_subcomponent or "", "Accept": "*/*"}
        self._fixed_headers = _lines(host | self._headers)
        self._pool = ConnectionPool(
            parts.raw_host or "",
            parts.port or 0,
            connection.max_connections,
            tls=parts.scheme == "https",
            ca_file=connection.ca_file,
        )

    async def get(self, path: str, deadline: Deadline, download: Download | None = None) -> Reply:
        return await self._request("GET", path, None, None, deadline, download)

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
        with suppress(OSError, CaFileError):
            connection = await self._pool.take(deadline_in(READ_TIMEOUT))
            try:
                # Yield while holding it, so that each concurrent task takes its own connection.
                await asyncio.sleep(0)
            finally:
                self._pool.give_back(connection)

    async def close(self) -> None:
        self._pool.close()

    async def _request(
        self,
        method: str,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str] | None,
        deadline: Deadline,
        download: Download | None = None,
    ) -> Reply:
        sent = False
        try:
            request = self._encoded(method, path, body, headers or {})
            while True:
                connection = await self._pool.take(deadline, fresh=sent)
                try:
                    # Nothing is awaited between this check and the write.
                    if asyncio.get_running_loop().time() >= deadline:
                        raise TimeoutError
                    sent = True
                    return Reply(*await connection.send(request, deadline, download))
                except ConnectionError:
                    # Only a read is repeated, if the server had closed the idle connection.
                    was_stale = connection.idle_since is not None and not connection.bytes_received
                    if method != "GET" or not was_stale:
                        raise
                finally:
                    self._pool.give_back(connection)
        except Exception as error:
            # The cause is dropped, because it could quote the request or the response.
            raise NoReplyError(_error_code(error, connected=sent), maybe_sent=sent) from None

    def _encoded(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> bytes:
        if not _is_path(path):
            raise ValueError("the path is not percent-encoded")
        start = f"{method} {self._prefix + path or '/'} HTTP/1.1\r\n"
        length = "" if body is None else f"Content-Length: {len(body)}\r\n"
        return f"{start}{self._fixed_headers}{_lines(headers)}{length}\r\n".encode() + (body or b"")


def _lines(headers: Mapping[str, str]) -> str:
    lines = ""
    for name, value in headers.items():
        if not value.isprintable():
            raise ValueError(f"{name} has a control character")
        lines += f"{name}: {value}\r\n"
    return lines


def _error_code(error: Exception, *, connected: bool) -> str:
    match error:
        case TimeoutError():
            return "timeout" if connected else "connect_timeout"
        case TooLargeError():
            return "answer_too_large"
        case CaFileError():
            return "ca_file_unreadable"
        case ssl.SSLError():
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
