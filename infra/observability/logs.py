"""Logs are JSON lines on standard error. They hold ids and codes, never bodies or secrets."""

import fcntl
import io
import json
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from datetime import UTC, datetime
from select import select
from typing import IO

import structlog
from prometheus_client import Counter
from structlog.typing import EventDict, Processor

from infra.observability.redaction import redacted
from orchestration.tracing import TRACE

_WRITE_EVERY_SECONDS = 0.1
_LAST_WRITE_SECONDS = 2.0
_MOST_WAITING_LINES = 50_000
# Request lines have a lower limit, so that they cannot crowd out errors.
_MOST_WAITING_REQUESTS = 40_000

_DROPPED = Counter("counterfoil_log_lines_dropped", "Lines that standard error did not take")


def configure_logs(level: int) -> None:
    stamp: list[Processor] = [
        _add_request_id,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    render: list[Processor] = [
        structlog.processors.format_exc_info,
        lambda _logger, _method, event: redacted(event),
        structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=[*stamp, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=stamp,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # psycopg warns at every retry while the database is down. The shard logs that once.
    logging.getLogger("psycopg").setLevel(logging.ERROR)


def _add_request_id(_logger: object, _method: str, event: EventDict) -> EventDict:
    if trace := TRACE.get():
        event["request_id"] = trace.id
    return event


class ServiceLog(io.TextIOBase):
    """Standard error for a service: all JSON, and written by a thread.

    A collector that stalls must not stop payments, so past a limit lines are dropped and counted.
    """

    def __init__(self, descriptor: int, lock: IO[bytes] | None = None) -> None:
        """Processes that share the descriptor lock one file, or a pipe would mix their lines."""
        self._descriptor = descriptor
        self._lock = lock
        self._lines: deque[str] = deque()
        self._unfinished = ""
        self._urgent = threading.Event()
        self._ending = False
        self._writer = threading.Thread(target=self._keep_writing, name="log", daemon=True)
        self._writer.start()

    def add_request(self, line: str) -> None:
        if len(self._lines) < _MOST_WAITING_REQUESTS:
            self._lines.append(line)
        else:
            _DROPPED.inc()

    def write(self, text: str) -> int:
        if text.startswith('{"') and text.endswith("}\n"):
            self._add(text)
        else:
            # A warning, or something that a library printed.
            whole, _, self._unfinished = (self._unfinished + text).rpartition("\n")
            if whole.strip():
                now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
                said = {"text": redacted(whole), "event": "message", "level": "warning"}
                self._add(json.dumps(said | {"timestamp": now}) + "\n")
        return len(text)

    def fileno(self) -> int:
        return self._descriptor

    def end(self) -> None:
        self.write("\n")
        self._ending = True
        self._urgent.set()
        self._writer.join(_LAST_WRITE_SECONDS)

    def _add(self, line: str) -> None:
        if len(self._lines) < _MOST_WAITING_LINES:
            self._lines.append(line)
            self._urgent.set()
        else:
            _DROPPED.inc()

    def _keep_writing(self) -> None:
        while self._lines or not self._ending:
            self._urgent.wait(_WRITE_EVERY_SECONDS)
            self._urgent.clear()
            take = self._lines.popleft
            if lines := "".join([take() for _ in range(len(self._lines))]):
                self._set_lock(fcntl.LOCK_EX)
                self._write_all(lines.encode())
                self._set_lock(fcntl.LOCK_UN)

    def _set_lock(self, operation: int) -> None:
        if self._lock:
            with suppress(OSError):
                fcntl.lockf(self._lock, operation)

    def _write_all(self, rest: bytes) -> None:
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select([], [self._descriptor], [])
            except OSError:
                _DROPPED.inc(rest.count(b"\n"))
                break


@contextmanager
def service_log(lock: IO[bytes] | None = None) -> Iterator[ServiceLog]:
    """Enter it before `configure_logs`."""
    log = ServiceLog(sys.stderr.fileno(), lock)
    try:
        with redirect_stderr(log):
            yield log
    finally:
        log.end()
