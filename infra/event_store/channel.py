"""A connection between two processes, on which many commands are under way at once.

Each command or result is one line. The lines that are sent in one turn of the event loop go in one
message, so they share its system call and its signature.
"""

import asyncio
import socket
from collections.abc import Callable

MAX_LINE_BYTES = 16 * 1024 * 1024
MAX_LINES = 1000

_FULL_BYTES = 256 * 1024
_SIZE_BYTES = 4


class Channel:
    """A message is its size, a line for its signature, and its other lines."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        sign: Callable[[bytes], str] = lambda _: "",
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._sign = sign
        self._lines: list[bytes] = []
        self._bytes = 0
        self.is_closing = writer.transport.is_closing
        # Otherwise the connection from a machine that has vanished would stay for ever.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def send(self, line: bytes) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_soon(self._flush)
        self._lines.append(line)
        self._bytes += len(line) + 1
        if self._bytes > _FULL_BYTES or len(self._lines) == MAX_LINES:
            self._flush()

    async def receive(self) -> tuple[str, bytes]:
        """The next message's signature and lines. Raises `OSError` or `EOFError` at the end."""
        size = int.from_bytes(await self._reader.readexactly(_SIZE_BYTES))
        if size > MAX_LINE_BYTES + 2 * _FULL_BYTES:
            raise ConnectionError("The message is too long.")
        signature, _, lines = (await self._reader.readexactly(size)).partition(b"\n")
        return signature.decode("latin-1"), lines

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def abort(self) -> None:
        self._writer.transport.abort()

    def _flush(self) -> None:
        lines, self._lines, self._bytes = b"\n".join(self._lines), [], 0
        if lines and not self.is_closing():
            message = b"%b\n%b" % (self._sign(lines).encode(), lines)
            self._writer.write(len(message).to_bytes(_SIZE_BYTES) + message)
