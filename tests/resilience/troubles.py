"""A home of two processes, a standby, PostgreSQL and Kafka, and what can befall each of them.

A trouble strikes when it is entered and is mended when it is left. Signals go by id, and only to
processes that were started here.
"""

import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from tests.infra.regions.pair import Pair
from tests.service.servers import Postgres
from tests.site import AS_INSTALLED, eventually, free_port

# The default. On a busy machine a shorter lease lapses again before any payment gets through.
LEASE_SECONDS = 5
ABSENT_IS_FINAL_SECONDS = 3


def _living(parent=None):
    """The ids of all processes that run, or of one process's children."""
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent_id = stat.read_text().rpartition(")")[2].split()[:2]
            if state != "Z" and parent in (None, int(parent_id)):
                yield int(stat.parent.name)


class Database(Postgres):
    def strike(self, number):
        """The server is stopped first, so that it neither starts a child nor frees a child's id."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)
        family = [*_living(self.process.pid), self.process.pid]
        for pid in family:
            os.kill(pid, number)
        return family


class Node:
    """A serving process that comes back at the same addresses."""

    def __init__(self, region, port):
        self.region, self.port, self.url = region, port, f"http://127.0.0.1:{port}"
        self.forwarding_port = free_port()

    def start(self):
        env = {"COUNTERFOIL_DATABASE__FORWARDING_PORT": str(self.forwarding_port)}
        self.server = self.region.serve(self.port, env | AS_INSTALLED)


class Deployment(Pair):
    def __init__(self, root, sandbox, database, kafka):
        max_wait = {"stream_wait_seconds": 1}
        super().__init__(root, sandbox, database.url(), kafka, **max_wait)
        self.database, self.home, self.standby = database, self.first, self.second
        for region in self.regions:
            with region.edit() as settings:
                # With retries a second apart, the usual twelve would not outlast an outage.
                settings["payments"]["max_retries"] = 100
                for provider in settings["providers"].values():
                    provider["not_found_is_final_after_seconds"] = ABSENT_IS_FINAL_SECONDS
        self.nodes = [Node(region, region.port) for region in self.regions]
        self.nodes.insert(1, Node(self.home, free_port()))

    def start(self):
        for node in self.nodes:
            node.start()
        return self.settle()

    def writer(self):
        def holder():
            ((address,),) = self.home.sql("SELECT coalesce(address, '') FROM shard")
            return [n for n in self.nodes if urlsplit(address).port == n.forwarding_port]

        return eventually(holder)[0]

    def forwarder(self):
        return self.nodes[self.writer() is self.nodes[0]]

    def kill_writer(self):
        return _killed(self.writer())

    def kill_forwarder(self):
        return _killed(self.forwarder())

    def kill_standby(self):
        return _killed(self.nodes[2])

    @contextmanager
    def freeze_writer(self):
        """Until it is replaced, so that it wakes deposed with requests in hand."""
        writer = self.writer()
        with _frozen(writer):
            eventually(lambda: self.writer() is not writer)
            yield

    def freeze_forwarder(self):
        return _frozen(self.forwarder())

    def freeze_standby(self):
        return _frozen(self.nodes[2])

    @contextmanager
    def kill_postgresql(self):
        family = self.database.strike(signal.SIGKILL)
        self.database.process.wait()
        try:
            yield
        finally:
            eventually(lambda: set(family).isdisjoint(_living()))
            self.database.start()

    @contextmanager
    def freeze_postgresql(self):
        self.database.strike(signal.SIGSTOP)
        try:
            time.sleep(LEASE_SECONDS)
            yield
        finally:
            self.database.strike(signal.SIGCONT)

    def kill_kafka(self):
        return self._without_kafka(self.kafka.kill)

    def freeze_kafka(self):
        return self._without_kafka(self.kafka.freeze)

    @contextmanager
    def _without_kafka(self, strike):
        """It strikes while answers wait for Kafka, and lasts until the home goes on alone."""
        eventually(lambda: not self.is_exposed(), 90)
        strike()
        try:
            eventually(self.is_exposed)
            yield
        finally:
            self.kafka.start()


@contextmanager
def _killed(node):
    node.server.kill()
    yield
    node.start()


@contextmanager
def _frozen(node):
    pids = node.server.pids
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
