"""Stops a command of this process before one of its steps, as SIGSTOP or SIGKILL would.

A step is a round trip to a database, to the witness or to the other region. It is known by the
calls that lead to it, so a step that is added to the product is tested without being listed. Only
the long form stops before reads too.
"""

import asyncio
import inspect
import re
from contextvars import ContextVar
from pathlib import Path

from psycopg import AsyncConnection
from psycopg.pq import TransactionStatus

import infra.regions
from domain.core.refusals import RefusalError
from orchestration.ports import UnavailableError
from tests.launcher import LONG

RUN = ContextVar("run", default=None)

_REGIONS = str(Path(infra.regions.__file__).parent)
_WRITE = re.compile(r"UPDATE|DELETE|INSERT|ALTER")
_ALWAYS_WRITE = {"AsyncTransaction.__aexit__", "DirectPeer._answer"}
_TIMEOUTS = {
    TransactionStatus.IDLE: b"SHOW idle_session_timeout",
    TransactionStatus.INTRANS: b"SHOW idle_in_transaction_session_timeout",
}


def _this_step():
    """The calls and their shard, or None for a step that is passed over."""
    frame, calls, shard, writes = inspect.currentframe(), [], None, False
    while frame := frame.f_back:
        code = frame.f_code
        if code.co_qualname == "Database.connect":
            return None
        if code.co_qualname == "AsyncCursor.execute":
            writes |= bool(_WRITE.search(str(frame.f_locals["query"])))
        writes |= code.co_qualname in _ALWAYS_WRITE
        if code.co_filename.startswith(_REGIONS):
            calls.append(f"{code.co_name}:{frame.f_lineno}")
            names = frame.f_locals
            shard = shard or names.get("shard") or getattr(names.get("self"), "_shard", None)
    if calls and (writes or LONG):
        return " < ".join(calls), getattr(shard, "number", shard)
    return None


def step_through_statements(monkeypatch):
    wait = AsyncConnection.wait

    async def stepping(connection, *arguments, **options):
        run = connection.last_run = RUN.get()
        if run is None:
            return await wait(connection, *arguments, **options)
        run.connections.add(connection)
        if not await run.step():
            connection.pgconn.finish()
        run.under_way += 1
        try:
            return await wait(connection, *arguments, **options)
        finally:
            run.under_way -= 1

    monkeypatch.setattr(AsyncConnection, "wait", stepping)


class Run:
    """Runs a command up to the first step that is not in `tried`, and adds that step."""

    def __init__(self, command, tried):
        self.connections, self.under_way, self.stopped_at = set(), 0, None
        self._tried = tried
        self._stopped = asyncio.get_running_loop().create_future()
        self._woken, self._is_killed = asyncio.Event(), False
        self._task = asyncio.create_task(self._run(command))

    async def _run(self, command):
        RUN.set(self)
        try:
            await command()
        except (UnavailableError, RefusalError):
            if not self.stopped_at:
                raise

    async def step(self):
        """Returns whether the command may take it."""
        if not self.stopped_at and (step := _this_step()) and step not in self._tried:
            self._tried.add(step)
            self.stopped_at = step
            self._stopped.set_result(None)
        if self.stopped_at:
            await self._woken.wait()
        return not self._is_killed

    async def stops(self):
        """False if it has finished instead."""
        await asyncio.wait([self._task, self._stopped], return_when=asyncio.FIRST_COMPLETED)
        if not self.stopped_at:
            await self._task
        return bool(self.stopped_at)

    async def outlast_timeouts(self):
        """End each session that the server would end by itself, without waiting for that."""
        self._end_silent_sessions()
        while self.under_way:
            await asyncio.sleep(0.001)
            self._end_silent_sessions()

    def _end_silent_sessions(self):
        for connection in self.connections:
            query = _TIMEOUTS.get(connection.info.transaction_status)
            ask = connection.pgconn.exec_
            if query and connection.last_run is self and ask(query).get_value(0, 0) != b"0":
                ask(b"SELECT pg_terminate_backend(pg_backend_pid())")

    async def wake(self):
        self._woken.set()
        await self._task

    async def kill(self):
        self._is_killed = True
        await self.wake()
