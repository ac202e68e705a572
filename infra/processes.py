"""The processes of one `serve`: how they are forked, what they share, and how they talk.

They are forked after everything is imported and before any thread, connection or event loop
exists. The first is the parent. A program that forks none is a group of one.
"""

import asyncio
import ctypes
import mmap
import os
import pickle
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, ClassVar

MAX_PROCESSES = 64

_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.02
_LONGEST_TOPIC = 256


class SharedNumbers:
    """Numbers that all processes of the group see, at first 0. Make it when the module is imported.

    There is no lock, so a process that is stopped or killed holds up no other. Each number should
    have one writer, or be one whose update may occasionally be lost.
    """

    made: ClassVar[list["SharedNumbers"]] = []

    def __init__(self, size: int) -> None:
        self._size = size
        self.made.append(self)

    @cached_property
    def cells(self) -> "memoryview[float]":
        return memoryview(mmap.mmap(-1, 8 * self._size)).cast("d")


class ChildEndedError(Exception):
    """One of the processes has ended, and so the others must."""


class ProcessGroup:
    """This process's view of its group."""

    def __init__(self) -> None:
        self.number = 0
        self.name: str | None = None
        """What the processes of this group have in common, if there are several."""
        self.count = 1
        """It can be lowered after the fork. The processes beyond it then end."""
        self.max_pool_size = sys.maxsize
        """The largest pool that the database has room for, in each process and shard."""
        self._children: dict[int, int] = {}
        self._statuses: dict[int, int] = {}
        self._mailboxes: list[tuple[socket.socket, socket.socket]] = []
        self._receivers: dict[str, Callable[[socket.socket], None]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @property
    def is_parent(self) -> bool:
        return self.number == 0

    def fork(self, count: int) -> None:
        """Returns in each of `count` processes."""
        self.count = count
        if count == 1:
            return
        self.name = secrets.token_hex(8)
        for shared in SharedNumbers.made:
            _ = shared.cells
        self._mailboxes = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(count)]
        for mailbox in self._mailboxes:
            for end in mailbox:
                end.setblocking(False)
        lifeline, parents_end = os.pipe()
        for number in range(1, count):
            if pid := os.fork():
                self._children[number] = pid
            else:
                self.number, self._children = number, {}
                os.close(parents_end)
                _die_with_the_parent(lifeline)
                return
        os.close(lifeline)

    def signal_children(self, which: signal.Signals) -> None:
        for pid in self._children.values():
            os.kill(pid, which)

    def ended_children(self) -> dict[int, int]:
        """Their exit statuses by number, leaving out those that were never needed."""
        for number, pid in list(self._children.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del self._children[number]
                self._statuses[number] = os.waitstatus_to_exitcode(status)
        return {number: code for number, code in self._statuses.items() if number < self.count}

    def check_children(self) -> None:
        for number, status in self.ended_children().items():
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            raise ChildEndedError(f"Process {number + 1} of {self.count} ended with {how}.")

    def wait_for_children(self, seconds: float) -> bool:
        """Kill those that take longer. Returns whether all ended well."""
        give_up_at = time.monotonic() + seconds
        while self._children:
            if time.monotonic() > give_up_at:
                self.signal_children(signal.SIGKILL)
            time.sleep(_POLL_SECONDS)
            self.ended_children()
        return not any(self.ended_children().values())

    def open_mailbox(self) -> None:
        if self._mailboxes:
            mailbox = self._mailboxes[self.number][0]
            asyncio.get_running_loop().add_reader(mailbox, self._read_mail, mailbox)

    def send_socket(self, number: int, topic: str, descriptor: int) -> None:
        """Give another process a copy of a socket. Raises `OSError` if it takes no more."""
        socket.send_fds(self._mailboxes[number][1], [topic.encode()], [descriptor])

    @contextmanager
    def receiving(self, topic: str, receiver: Callable[[socket.socket], None]) -> Iterator[None]:
        """Take the sockets that are handed over under this topic. Otherwise they are closed."""
        self._receivers[topic] = receiver
        try:
            yield
        finally:
            del self._receivers[topic]

    def _read_mail(self, mailbox: socket.socket) -> None:
        with suppress(BlockingIOError):
            while True:
                topic, descriptors, _, _ = socket.recv_fds(mailbox, _LONGEST_TOPIC, 1)
                for descriptor in descriptors:
                    received = socket.socket(fileno=descriptor)
                    received.set_inheritable(False)
                    received.setblocking(False)
                    self._receivers.get(topic.decode(), socket.socket.close)(received)

    @contextmanager
    def answering(self, question: str, answer: Callable[[], object]) -> Iterator[None]:
        async def send(asker: socket.socket) -> None:
            with asker, suppress(OSError):
                await asyncio.get_running_loop().sock_sendall(asker, pickle.dumps(answer()))

        def start(asker: socket.socket) -> None:
            task = asyncio.create_task(send(asker))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

        with self.receiving(question, start):
            yield

    async def ask_others(self, question: str, seconds: float) -> list[Any]:
        """The answers of the other processes, with None for each that gave none in time."""
        others = (number for number in range(self.count) if number != self.number)
        return await asyncio.gather(*(self._ask(number, question, seconds) for number in others))

    async def _ask(self, number: int, question: str, seconds: float) -> Any:
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with ours, theirs, suppress(OSError, EOFError, pickle.UnpicklingError):
            self.send_socket(number, question, theirs.fileno())
            theirs.close()
            answer = b""
            async with asyncio.timeout(seconds):
                while more := await asyncio.get_running_loop().sock_recv(ours, 2**18):
                    answer += more
            # Only a process of this group can have written it.
            return pickle.loads(answer)
        return None


def _die_with_the_parent(lifeline: int) -> None:
    """Only the parent has the pipe's other end. On Linux the kernel kills a stopped child too."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    def wait() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()


PROCESSES = ProcessGroup()
