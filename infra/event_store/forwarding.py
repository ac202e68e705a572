"""Forwards commands to the process that holds the lease, signed with the installation's secret.

A command is the line `NUMBER NAME MAX_WAIT REQUEST_ID JSON`, and its result is the line
`NUMBER OUTCOME SECONDS_WAITED JSON`. A field that has no value is empty.

A signature also covers a nonce that the receiver chose for the connection, and the number of the
message on it. So a recorded message cannot be replayed.
"""

import asyncio
import re
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import Context
from functools import cache
from itertools import count, islice
from typing import Any, get_type_hints
from urllib.parse import urlsplit

import orjson
import structlog
from pydantic import TypeAdapter

from domain.core.decision import Command
from domain.core.events import BrokenInvariantError
from domain.core.refusals import RefusalError
from domain.core.values import SECOND, Duration
from domain.payments.commands import Reply
from infra.event_store.channel import MAX_LINE_BYTES, MAX_LINES, Channel
from infra.processes import PROCESSES
from infra.security.keyring import Keyring
from infra.security.request_signing import RequestSigner, SignatureError
from infra.tasks import end_tasks
from orchestration.ports import UnansweredError, UnavailableError
from orchestration.tracing import TRACE, Trace, note_wait

log = structlog.get_logger()

Decide = Callable[[Command[Any], Duration | None], Awaitable[Any]]

_ANSWER_SECONDS = 15
_CONNECT_SECONDS = 5
_CLOSE_SECONDS = 1
# A firewall may have forgotten a connection that has been idle for longer.
_IDLE_SECONDS = 10
_PURPOSE = "forwarded commands"
_GREETING = re.compile(rb"counterfoil ([0-9]{1,2})\n")
_READY = re.compile(rb"ready ([0-9a-f]{32})\n")
_NUMBER = re.compile(rb"(?m)^[0-9]{1,20}")
_NO_ANSWER = "The writer did not answer."


@cache
def codecs_for(name: str) -> tuple[TypeAdapter[Any], TypeAdapter[Any]]:
    kind = Command.types[name]
    return TypeAdapter(kind), TypeAdapter(get_type_hints(kind.decide)["return"])


def encoded_result(results: TypeAdapter[Any], result: object) -> bytes:
    # A payment's optional fields default to None, and leaving them out halves the time to read it.
    return results.dump_json(result, exclude_none=type(result) is Reply)


def _message_ids(nonce: bytes) -> Iterator[bytes]:
    return (b"%b %d" % (nonce, number) for number in count())


class NotDeliveredError(UnavailableError):
    """The command never reached a writer."""


class _Connection:
    """The commands that are under way to one address."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._loop = asyncio.get_running_loop()
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[list[bytes]]] = {}
        self._heard_at = self._loop.time()
        self.reading = asyncio.create_task(self._read())

    def is_usable(self) -> bool:
        if not self._waiting and self._loop.time() > self._heard_at + _IDLE_SECONDS:
            self._channel.abort()
        return not (self._channel.is_closing() or self.reading.done())

    async def ask(self, line: bytes, seconds: float) -> list[bytes]:
        number = next(self._numbers)
        answer: asyncio.Future[list[bytes]] = self._loop.create_future()
        self._waiting[number] = answer
        timer = self._loop.call_later(seconds, self._time_out, answer, self._heard_at)
        self._channel.send(b"%d %b" % (number, line))
        try:
            return await answer
        finally:
            timer.cancel()
            del self._waiting[number]

    def _time_out(self, answer: asyncio.Future[list[bytes]], heard_at: float) -> None:
        if not answer.done():
            answer.set_exception(UnansweredError(_NO_ANSWER))
        if self._heard_at == heard_at:
            self._channel.abort()

    async def _read(self) -> None:
        try:
            with suppress(OSError, EOFError, ValueError):
                while True:
                    _, lines = await self._channel.receive()
                    self._heard_at = self._loop.time()
                    for line in lines.split(b"\n"):
                        number, *fields = line.split(b" ", 3)
                        if (answer := self._waiting.get(int(number))) and not answer.done():
                            answer.set_result(fields)
        finally:
            self._channel.abort()
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_exception(UnavailableError(_NO_ANSWER))


class Forwarder:
    """Sends a command to the lease holder and returns its result."""

    def __init__(self, keyring: Keyring) -> None:
        self._signer = RequestSigner(keyring, _PURPOSE)
        self._connections: dict[str, _Connection] = {}
        self._connecting: dict[str, asyncio.Task[None]] = {}

    async def forward(self, address: str, command: Command[Any], max_wait: Duration | None) -> Any:
        name, trace = type(command).__name__, TRACE.get()
        commands, results = codecs_for(name)
        head = f"{name} {'' if max_wait is None else max_wait} {trace.id if trace else ''} "
        line = head.encode() + commands.dump_json(command)
        if len(line) > MAX_LINE_BYTES:
            raise UnavailableError("The command is too large to forward to the writer.")
        connection = self._usable(address) or await self._connected(address)
        outcome, waited, body = await connection.ask(
            line, _ANSWER_SECONDS + (max_wait or 0) / SECOND
        )
        note_wait(float(waited or 0))
        if outcome == b"done":
            return results.validate_json(body)
        if outcome == b"refused":
            raise RefusalError(*orjson.loads(body))
        if outcome == b"crashed":
            raise BrokenInvariantError("The writer could not decide the command; see its log.")
        if outcome == b"undelivered":
            raise NotDeliveredError(orjson.loads(body))
        raise UnavailableError(orjson.loads(body))

    async def close(self) -> None:
        await end_tasks(self._connecting.values())
        await end_tasks(each.reading for each in self._connections.values())

    def _usable(self, address: str) -> _Connection | None:
        connection = self._connections.get(address)
        return connection if connection and connection.is_usable() else None

    async def _connected(self, address: str) -> _Connection:
        if (connecting := self._connecting.get(address)) is None:
            connecting = asyncio.create_task(self._connect(address), context=Context())
            self._connecting[address] = connecting
        await asyncio.wait([connecting])
        if connection := self._usable(address):
            return connection
        raise NotDeliveredError("The writer cannot be reached.")

    async def _connect(self, address: str) -> None:
        try:
            with suppress(OSError, ValueError), ExitStack() as unless_ready:
                place = urlsplit(address)
                async with asyncio.timeout(_CONNECT_SECONDS):
                    reader, writer = await asyncio.open_connection(place.hostname, place.port)
                    unless_ready.callback(writer.transport.abort)
                    writer.write(b"counterfoil %d\n" % int(place.path[1:] or 0))
                    if not (ready := _READY.fullmatch(await reader.readline())):
                        return
                ids, sign = _message_ids(ready[1]), self._signer.sign
                made = _Connection(Channel(reader, writer, lambda lines: sign(next(ids), lines)))
                unless_ready.pop_all()
                others = self._connections.items()
                self._connections = {at: c for at, c in others if not c.reading.done()}
                self._connections[address] = made
        finally:
            del self._connecting[address]


class _Receiver:
    """Decides the commands that other processes send to one shard."""

    def __init__(self, decide: Decide, keyring: Keyring, topic: str) -> None:
        self._decide = decide
        self._signer = RequestSigner(keyring, _PURPOSE)
        self._topic = topic
        self._connections: set[asyncio.Task[None]] = set()
        self._commands: set[asyncio.Task[None]] = set()

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        _start(self._greet(reader, writer), self._connections)

    def take_over(self, greeted: socket.socket) -> None:
        async def serve() -> None:
            await self._serve(*await asyncio.open_connection(sock=greeted))

        _start(serve(), self._connections)

    async def close(self) -> None:
        if self._commands:
            await asyncio.wait(self._commands, timeout=_CLOSE_SECONDS)
        await end_tasks([*self._connections, *self._commands])

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The greeting names the process. With a fixed port, the parent listens for them all."""
        try:
            with suppress(OSError, ValueError):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    greeting = _GREETING.fullmatch(await reader.readline())
                if greeting and (number := int(greeting[1])) < PROCESSES.count:
                    if number == 0:
                        await self._serve(reader, writer)
                    else:
                        descriptor = writer.get_extra_info("socket").fileno()
                        PROCESSES.send_socket(number, self._topic, descriptor)
        finally:
            writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel, nonce = Channel(reader, writer), secrets.token_hex(16).encode()
        try:
            with suppress(OSError, EOFError):
                writer.write(b"ready %b\n" % nonce)
                for message_id in _message_ids(nonce):
                    self._take(channel, message_id, *await channel.receive())
                    await writer.drain()
        finally:
            channel.close()

    def _take(self, channel: Channel, message_id: bytes, signature: str, lines: bytes) -> None:
        try:
            self._signer.check(signature, message_id, lines)
        except SignatureError as error:
            why = orjson.dumps(f"The writer refused: {error}")
            for number in islice(_NUMBER.finditer(lines), MAX_LINES):
                channel.send(b"%b undelivered  %b" % (number[0], why))
        else:
            for line in lines.split(b"\n"):
                _start(self._answer(channel, line), self._commands)

    async def _answer(self, channel: Channel, line: bytes) -> None:
        number, name, max_wait, request_id, sent = line.split(b" ", 4)
        trace = Trace(request_id.decode()) if request_id else None
        TRACE.set(trace)
        outcome, body = b"unconfirmed", b'"The writer does not know this command."'
        try:
            if (kind := name.decode()) in Command.types:
                commands, results = codecs_for(kind)
                command = commands.validate_json(sent)
                result = await self._decide(command, int(max_wait) if max_wait else None)
                outcome, body = b"done", encoded_result(results, result)
        except RefusalError as refusal:
            facts = [refusal.kind, refusal.code, refusal.detail, refusal.field]
            outcome, body = b"refused", orjson.dumps(facts)
        except NotDeliveredError:
            outcome, body = b"undelivered", b'"The lease is changing hands."'
        except UnavailableError as error:
            body = orjson.dumps(str(error))
        except Exception:
            log.exception("forwarded_command_failed", command=name.decode())
            outcome = b"crashed"
        channel.send(b"%b %b %.6f %b" % (number, outcome, trace.waited if trace else 0, body))


def _start(work: Coroutine[Any, Any, None], running: set[asyncio.Task[None]]) -> None:
    task = asyncio.create_task(work)
    running.add(task)
    task.add_done_callback(running.discard)


@asynccontextmanager
async def receive_commands(
    decide: Decide, keyring: Keyring, host: str, port: int
) -> AsyncIterator[str]:
    """Listen for forwarded commands, and yield the address to put in the lease row."""
    topic, name = f"commands at port {port}", f"[{host}]" if ":" in host else host
    receiver = _Receiver(decide, keyring, topic)
    try:
        with ExitStack() as stack:
            if port and not PROCESSES.is_parent:
                stack.enter_context(PROCESSES.receiving(topic, receiver.take_over))
                yield f"tcp://{name}:{port}/{PROCESSES.number}"
            else:
                server = await asyncio.start_server(receiver.accept, host, port)
                stack.callback(server.close)
                yield f"tcp://{name}:{server.sockets[0].getsockname()[1]}"
    finally:
        await receiver.close()
