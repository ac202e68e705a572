"""Spreads new connections over the processes that share one listening socket.

Left alone, whichever process wakes first accepts a whole burst, and keeps those clients for as long
as they stay connected. So a process that has more than its share lets the others go first.
"""

import asyncio
import math
import select
import socket
from collections.abc import Callable, Sized
from contextlib import suppress

from infra.processes import MAX_PROCESSES, PROCESSES, SharedNumbers

_PAUSE_SECONDS = 0.001
# After this long it accepts all the same, in case the other processes are busy or frozen.
_LONGEST_WAIT_SECONDS = 0.05
_OUT_OF_FILES_SECONDS = 0.1
_MOST_AT_ONCE = 64

_LOADS = SharedNumbers(MAX_PROCESSES)
"""For each process, the load that it would have with one more connection. 0 if it takes none."""


class Acceptor:
    """Accepts this process's share of the connections, until it is closed."""

    def __init__(self, listener: socket.socket, most: int, weight: Callable[[], float]) -> None:
        """A process with twice the `weight` of another gets half as many connections."""
        self._listener = listener
        self._most = most
        self._weight = weight
        self._loop = asyncio.get_running_loop()
        self._loads = _LOADS.cells[: PROCESSES.count]
        self._starting: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None
        self._waiting_since = 0.0
        self._waiting_on: list[float] = []
        self._is_accepting = False

    def start(self, protocol: Callable[[], asyncio.Protocol], connections: Sized) -> None:
        self._protocol, self._connections, self._is_accepting = protocol, connections, True
        self._backlog = select.poll()
        self._backlog.register(self._listener, select.POLLIN)
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)
        self.publish_load()

    def publish_load(self) -> None:
        if self._is_accepting:
            count = len(self._connections) + len(self._starting)
            load = (count + 1) * self._weight() if count < self._most else math.inf
            self._loads[PROCESSES.number] = load

    def close(self) -> None:
        if not self._is_accepting:
            return
        self._is_accepting = False
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        self._loads[PROCESSES.number] = 0

    def _accept(self) -> None:
        for _ in range(_MOST_AT_ONCE):
            self.publish_load()
            if not self._has_its_turn():
                return self._pause_for(_PAUSE_SECONDS)
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                self._waiting_on = []
                return None
            except OSError:
                return self._pause_for(_OUT_OF_FILES_SECONDS)
            task = asyncio.create_task(self._start(accepted))
            self._starting.add(task)
            task.add_done_callback(self._started)
        return None

    def _has_its_turn(self) -> bool:
        loads: list[float] = list(self._loads)
        own = loads.pop(PROCESSES.number)
        # The margin saves taking strict turns when there are many connections.
        if all(own <= 1.125 * load for load in loads if load):
            return True
        if loads != self._waiting_on:
            self._waiting_since, self._waiting_on = self._loop.time(), loads
        return self._loop.time() > self._waiting_since + _LONGEST_WAIT_SECONDS

    def _pause_for(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener)
        self._pause = self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        if not self._backlog.poll(0):
            self._waiting_on = []
        self._loop.add_reader(self._listener, self._accept)

    async def _start(self, accepted: socket.socket) -> None:
        with suppress(OSError):
            await self._loop.connect_accepted_socket(self._protocol, accepted)

    def _started(self, task: asyncio.Task[None]) -> None:
        self._starting.discard(task)
        self.publish_load()
