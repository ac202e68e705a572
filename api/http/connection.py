"""uvicorn's fast HTTP/1.1 parser, without two habits that are unsafe here.

It drops the body of a request that offers an upgrade, as Java's client and `curl --http2` do over
plain HTTP, and a refund without its body takes everything. And it keeps headers of any size.
"""

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from api.http.problems import problem

MAX_HEAD_BYTES = 64 * 1024


class HttpConnection(HttpToolsProtocol):
    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data and not self.transport.is_closing():
            piece, data = data[:MAX_HEAD_BYTES], data[MAX_HEAD_BYTES:]
            self._head_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserError:
                self._refuse(400, "invalid_http", "The request is not valid HTTP/1.1.")
            except httptools.HttpParserUpgrade as upgrade:
                data = self._start_again() + piece[upgrade.args[0] :] + data
            if self._head_bytes >= MAX_HEAD_BYTES:
                detail = f"A request's URL and headers may be {MAX_HEAD_BYTES:,} bytes at most."
                self._refuse(431, "headers_too_large", detail)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _start_again(self) -> bytes:
        """The request's head without its offer, for a new parser to read."""
        method, version = self.parser.get_method(), self.parser.get_http_version()
        if method == b"CONNECT":
            self._refuse(405, "method_not_allowed", "This is not a proxy.")
        self.parser = httptools.HttpRequestParser(self)
        start = b"%s %s HTTP/%s\r\n" % (method, self.url, version.encode())
        return start + _lines([each for each in self.headers if each[0] != b"upgrade"])

    def _refuse(self, status: int, code: str, detail: str) -> None:
        if not self.transport.is_closing():
            answer = problem(status, code, detail, {"Connection": "close"})
            self.transport.write(STATUS_LINE[status] + _lines(answer.raw_headers) + answer.body)
            self.transport.close()


def _lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers) + b"\r\n"
