"""A `serve` of several processes is one thing to its merchants and its operator."""

import errno
import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from infra.cores import usable_cores
from infra.event_store.databases import database_of
from infra.processes import PROCESSES
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from service import serving_runs
from tests.devtools.sandbox.process import SandboxProcess
from tests.site import AS_INSTALLED, Site, eventually, free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It finds the processes in /proc.")

TWO = {"COUNTERFOIL_PROCESSES": "2"}
READS = 10


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("site"), sandbox, postgres) as site,
    ):
        with site.edit() as settings:
            settings["database"]["more_shards"] = [{}]
            settings["limits"] = {"reads_per_second": 1, "burst_seconds": READS}
        site.serve(env=TWO)
        yield site


def serving_process(site, client):
    """The process that has this client's connection."""
    stream = client.http.get("/healthz").extensions["network_stream"]
    ends = [
        f"0100007F:{stream.get_extra_info(end)[1]:04X}" for end in ("server_addr", "client_addr")
    ]
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    wanted = {f"socket:[{row[9]}]" for row in rows if row[1:3] == ends}
    for pid in site.server.pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if str(descriptor.readlink()) in wanted:
                    return pid
    return None


def at_each_process(site, key):
    """A client that is connected to each process, the parent's first."""
    pids, found = site.server.pids, {}

    def connect_another():
        client = site.client(key)
        found[serving_process(site, client)] = client
        return found.keys() >= set(pids)

    eventually(connect_another)
    return [found[pid] for pid in pids]


def total(client, name, **labels):
    response = client.http.get("/metrics")
    families = list(text_string_to_metric_families(response.raise_for_status().text))
    assert len(families) == len({family.name for family in families})
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def is_refused(port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED


def test_each_process_writes_a_shard_and_takes_payments_for_both(site):
    holders = " UNION ".join(
        f"SELECT split_part(address, ':', 3) FROM {site.schema}{x}.shard" for x in ("", "_1")
    )
    assert len(site.sql(holders)) == 2
    for shard in (0, 1):
        first, second = at_each_process(site, site.merchant(shard=shard).key)
        for taker, other in ((first, second), (second, first)):
            payment = taker.pay(key=f"key-{id(taker)}")
            assert other.pay(key=f"key-{id(taker)}")["id"] == other.read(payment)["id"]
            assert len(eventually(lambda: site.charges(payment))) == 1  # noqa: B023


def test_any_process_shows_the_metrics_of_all(site):
    counted = {"route": "/v1/merchants", "method": "GET"}
    admins = at_each_process(site, site.admin_key)
    before = total(admins[0], "counterfoil_http_requests_total", **counted)
    for admin, requests in zip(admins, (2, 3), strict=True):
        for _ in range(requests):
            admin.get("/v1/merchants")
    for admin in admins:
        eventually(lambda: total(admin, "counterfoil_http_requests_total", **counted) == before + 5)  # noqa: B023
        assert total(admin, "counterfoil_lease_held") == 2


def test_a_merchants_limit_is_for_all_processes_together(site, shop):
    first, second = at_each_process(site, shop.key)
    began = site.sql("SELECT clock_timestamp()")[0][0]
    answers = [each.http.get("/v1/balances") for _ in range(2 * READS) for each in (first, second)]
    seconds = (site.sql("SELECT clock_timestamp()")[0][0] - began).total_seconds()
    assert READS <= sum(answer.status_code == 200 for answer in answers) <= READS + 1 + seconds


def test_a_reload_reaches_every_process_and_the_log_is_whole_lines(site):
    with site.edit() as settings:
        settings["providers"]["beta"]["calls_per_second"] = 777
    site.server.process.send_signal(signal.SIGHUP)
    eventually(lambda: site.server.log.read_text().count('"event": "reloaded"') == 2)
    lines = site.server.log.read_text().rpartition("\n")[0].splitlines()
    assert [json.loads(line)["event"] for line in lines].count("serving") == 1


def test_stopping_finishes_the_requests_of_every_process(new_site):
    """The child's request needs the writer in the parent, which has none of its own."""
    with new_site.edit() as settings:
        settings["providers"]["alpha"]["timeout_seconds"] = 30
        settings["payments"]["answer_wait_seconds"] = 10
    server = new_site.serve(env=TWO)
    pids, (_, at_the_child) = server.pids, at_each_process(new_site, new_site.merchant().key)
    new_site.sandbox.fault("alpha", "hang", seconds=1)
    with ThreadPoolExecutor() as threads:
        paying = threads.submit(at_the_child.pay)
        eventually(lambda: new_site.sandbox.charges("alpha"))
        assert server.stop() == 0
        assert paying.result()["status"] == "captured"
    assert not any(map(is_alive, pids)) and not server.errors()


def test_the_processes_end_together_however_one_is_killed(new_site):
    server = new_site.serve(env=TWO)
    _, child = server.pids
    os.kill(child, signal.SIGKILL)
    assert server.process.wait(40) == 1
    assert "Process 2 of 2 ended with signal 9" in server.log.read_text()

    server = new_site.serve(server.port, AS_INSTALLED)
    pids = server.pids
    assert len(pids) == min(usable_cores(), 2)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    server.kill()
    eventually(lambda: not any(map(is_alive, pids)) and is_refused(server.port))


def test_a_child_that_writes_is_reached_at_the_fixed_forwarding_port(new_site):
    port = free_port()
    with new_site.edit() as settings:
        settings["database"].update(forwarding_port=port, lease_seconds=1)
    server = new_site.serve(env=TWO)
    at_the_parent, _ = at_each_process(new_site, new_site.merchant().key)
    server.process.send_signal(signal.SIGSTOP)
    try:
        wanted = [(f"tcp://127.0.0.1:{port}/1",)]
        eventually(lambda: new_site.sql("SELECT address FROM shard") == wanted)
    finally:
        server.process.send_signal(signal.SIGCONT)
    eventually(lambda: "shard_unavailable" in server.log.read_text() and server.is_ready())
    at_the_parent.charge()


@pytest.mark.parametrize(
    ("room", "was_chosen", "count", "pool"),
    [(46, False, 8, 5), (21, False, 5, 4), (21, True, 8, 2), (3, False, 1, 8)],
)
async def test_the_pools_and_then_the_processes_shrink_to_fit_the_database(
    site, monkeypatch, room, was_chosen, count, pool
):
    async def room_for_pools(_):
        return room

    monkeypatch.setattr(serving_runs, "room_for_pools", room_for_pools)
    monkeypatch.setattr(PROCESSES, "count", 8)
    monkeypatch.setattr(PROCESSES, "max_pool_size", sys.maxsize)
    installation = Installation.load(site.folder)
    await serving_runs.fit_to_the_database(installation, was_chosen=was_chosen)
    with database_of(installation, 1) as database:
        assert (PROCESSES.count, database._pool.max_size) == (count, pool)


async def test_more_processes_than_the_database_has_room_for_are_refused(site, monkeypatch):
    ((most,),) = site.sql("SELECT current_setting('max_connections')::int")
    monkeypatch.setattr(PROCESSES, "count", most // 4)
    with pytest.raises(SettingsError, match="max_connections leaves room for"):
        await serving_runs.fit_to_the_database(Installation.load(site.folder), was_chosen=True)
