"""A closed-loop HTTP load generator, light enough to share two cores with what it measures."""

import asyncio
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import httptools
import uvloop

from infra.settings.installation import Installation
from tests.devtools.sandbox.process import SandboxProcess
from tests.site import Site, eventually, free_port, payment_body

CONNECTIONS = 64
PAYMENT = json.dumps(payment_body(5000)).encode()


@dataclass
class Run:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    statuses: Counter[int] = field(default_factory=Counter)
    good: int = 0

    @property
    def rate(self) -> float:
        return self.good / self.seconds

    def percentile_ms(self, percent: float) -> float:
        return 1000 * sorted(self.latencies)[int((len(self.latencies) - 1) * percent / 100)]


def http_request(method: str, path: str, headers: dict[str, str], body: bytes = b"") -> bytes:
    headers = {"Host": "bench", "Content-Length": str(len(body)), **headers}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


def payment_requests(
    *api_keys: str, body: bytes = PAYMENT, account: str | None = None
) -> Callable[[], bytes]:
    """Each call gives a payment with a new idempotency key, for the merchants in turn."""
    headers = {"Content-Type": "application/json", "Idempotency-Key": f"{os.urandom(4).hex()}-%d"}
    headers |= {"Counterfoil-Account": account} if account else {}
    templates = itertools.cycle(
        http_request("POST", "/v1/payments", headers | {"Authorization": f"Bearer {key}"}, body)
        for key in api_keys
    )
    numbers = itertools.count()
    return lambda: next(templates) % next(numbers)


class _Connection(asyncio.Protocol):
    def __init__(self, next_request, is_good, run):
        self._next_request, self._is_good, self._run = next_request, is_good, run
        self._parser = httptools.HttpResponseParser(self)
        self.closed = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self._transport = transport
        self._send()

    def _send(self):
        self._body, self._sent_at = b"", time.perf_counter()
        if request := self._next_request():
            self._transport.write(request)
        else:
            self._transport.close()

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, chunk):
        self._body += chunk

    def on_message_complete(self):
        status = self._parser.get_status_code()
        self._run.latencies.append(time.perf_counter() - self._sent_at)
        self._run.statuses[status] += 1
        self._run.good += status < 300 and self._is_good(self._body)
        self._send()

    def connection_lost(self, error):
        self.closed.set_result(None)


def drive(
    url: str,
    make_request: Callable[[], bytes],
    *,
    seconds: float = 3600,
    count: int = sys.maxsize,
    connections: int = CONNECTIONS,
    is_good: Callable[[bytes], bool] = lambda body: True,
) -> Run:
    """Sends for `seconds`, or until `count` are sent. Only good 2xx answers make the rate."""
    target, run, sent = urlsplit(url), Run(), itertools.count()
    began = time.perf_counter()

    def next_request() -> bytes | None:
        going = next(sent) < count and time.perf_counter() - began < seconds
        return make_request() if going else None

    async def connection() -> None:
        _, protocol = await asyncio.get_running_loop().create_connection(
            lambda: _Connection(next_request, is_good, run), target.hostname, target.port
        )
        await protocol.closed

    async def all_connections() -> None:
        await asyncio.gather(*(connection() for _ in range(connections)))

    uvloop.run(all_connections())
    run.seconds = time.perf_counter() - began
    return run


def is_captured(body: bytes) -> bool:
    return b'"status":"captured"' in body


@contextmanager
def bare_route() -> Iterator[str]:
    """The URL of `benchmarks.bare`, under the same server, loop and parser as the product."""
    port = free_port()
    options = f"--port {port} --loop uvloop --http httptools --no-access-log --log-level warning"
    command = [sys.executable, "-m", "uvicorn", "benchmarks.bare:app", *options.split()]
    with subprocess.Popen(command, cwd=Path(__file__).parent.parent) as process:
        try:
            eventually(lambda: _is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def served_site(prepare: Callable[[Site], None] = lambda site: None) -> Iterator[Site]:
    """What `init --sandbox` and `serve` give a user: a private cluster with fsync on."""
    with (
        tempfile.TemporaryDirectory() as folder,
        SandboxProcess() as sandbox,
        Site(Path(folder), sandbox) as site,
        Installation.load(site.folder).database(),
    ):
        prepare(site)
        site.serve()
        durability = "SELECT current_setting('fsync'), current_setting('synchronous_commit')"
        if site.sql(durability) != [("on", "on")]:
            raise RuntimeError("the database is not durable")
        yield site


def cpu_seconds(pid: int, *, with_children: bool = True) -> float:
    """Of a process, its living children and its ended ones. Zero where there is no /proc."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0.0
    own = sum(map(int, fields[11 : 15 if with_children else 13])) / os.sysconf("SC_CLK_TCK")
    if not with_children:
        return own
    return own + sum(cpu_seconds(int(child)) for child in children)


def process_cpu(site: Site) -> list[float]:
    """The CPU seconds of each of `serve`'s processes, the parent's first."""
    # PostgreSQL is a child too, if `serve` started it.
    return [cpu_seconds(pid, with_children=False) for pid in site.server.pids]


def site_cpu(site: Site) -> dict[str, float]:
    postmaster = next(site.folder.glob("postgres/**/postmaster.pid")).read_text().split()[0]
    return {
        "serve": sum(process_cpu(site)),
        "PostgreSQL": cpu_seconds(int(postmaster)),
        "sandbox": cpu_seconds(site.sandbox.process.pid),
    }
