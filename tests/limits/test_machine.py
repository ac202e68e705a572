"""Running out of open files or of disk: the service says so, and blames no provider."""

import os
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from infra.providers.connection import Connection
from infra.providers.transport import NoReplyError, Transport, deadline_in
from tests.devtools.sandbox.process import SandboxProcess
from tests.launcher import run_command
from tests.site import Site, checked, eventually, payment_body
from tests.vault.support import VaultProcess, order, store_card

IDLE = 1_100


def under_limit(options):
    def launch(module, *arguments, **pipes):
        command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        return subprocess.Popen(
            ["sh", "-c", f'ulimit {options}; exec "$@"', "sh", *command], **pipes
        )

    return launch


@contextmanager
def idle_connections(port):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * IDLE), hard))
    with ExitStack() as stack:
        yield [
            stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(IDLE)
        ]


def is_open(connection):
    try:
        return bool(connection.recv(1, socket.MSG_DONTWAIT))
    except BlockingIOError:
        return True
    except ConnectionError:
        return False


def metrics(site):
    return site.admin.http.get("/metrics").text


@pytest.mark.parametrize(("limit", "all_stay"), [("-Sn 1024", True), ("-n 1024", False)])
def test_idle_connections_stop_nobody_and_open_no_breaker(new_site, monkeypatch, limit, all_stay):
    site = new_site
    monkeypatch.setattr("tests.site.launch", under_limit(limit))
    site.serve()
    key = site.merchant().key

    with idle_connections(site.server.port) as idle:
        payments = [site.client(key).pay(via=[via]) for via in ("alpha", "beta", "gamma") * 3]
        assert all(map(is_open, idle)) is all_stay

    shop = site.client(key)
    attempts = [shop.wait_for(each, "captured")["attempts"] for each in payments]
    assert [len(each) for each in attempts] == [1] * 9
    assert "breaker_opened" not in site.server.log.read_text()


def test_idle_browsers_do_not_stop_the_vault(new_site, monkeypatch):
    site, vault = new_site, VaultProcess(new_site.root / "vault")
    link = "--dir", vault.folder, "--installation", site.folder, "--url", vault.url
    run_command("vault", "link", *link).check_returncode()
    (vault.folder / "database_url").write_text(site.postgres)
    with (vault.folder / "vault.toml").open("r+") as file:
        settings = file.read()
        file.seek(0)
        file.write(f'schema_name = "v{site.schema}"\n{settings}')
    monkeypatch.setattr("tests.vault.support.launch", under_limit("-n 1024"))
    vault.start()
    try:
        site.serve()
        shop = site.merchant()
        with idle_connections(vault.port):
            payment = checked(shop.post("/v1/payments", order(store_card(shop)["token"])))
            shop.wait_for(payment, "captured")
    finally:
        vault.stop()


async def test_a_send_that_finds_no_open_file_is_not_the_providers_outage():
    with socket.create_server(("127.0.0.1", 0)) as provider:
        url = f"http://127.0.0.1:{provider.getsockname()[1]}"
        transport = Transport(url, {}, Connection(api_key="key"))
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            with pytest.raises(NoReplyError) as raised:
                await transport.get("/", deadline_in(10**7))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        await transport.close()

    answer = raised.value.answer()
    assert (answer.outcome, answer.outage, answer.code) == (
        "not_processed",
        False,
        "local_shortage",
    )


def test_a_database_that_reports_a_full_disk_is_named_in_the_answer_the_log_and_a_metric(new_site):
    site = new_site
    site.serve()
    shop = site.merchant()
    site.sql(
        f"CREATE FUNCTION {site.schema}.full_disk() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN RAISE disk_full; END $$; CREATE TRIGGER full_disk BEFORE INSERT ON event_log"
        f" EXECUTE FUNCTION {site.schema}.full_disk()"
    )

    assert shop.post("/v1/payments", payment_body(), "once").status_code == 503

    eventually(lambda: any('"disk_full"' in line for line in site.server.errors()), 20)
    assert 'counterfoil_disk_full_total{place="database"} 0.0' not in metrics(site)
    site.sql(f"DROP FUNCTION {site.schema}.full_disk CASCADE")
    eventually(lambda: shop.post("/v1/payments", payment_body(), "once").status_code == 201)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "installation"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=200m,mode=700", "tmpfs", disk]
    if sys.platform != "linux" or os.geteuid() or subprocess.run(mount).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_disk_that_really_fills_is_named_and_the_service_goes_on_once_it_has_room(small_disk):
    with SandboxProcess() as sandbox, Site(small_disk.parent, sandbox) as site:
        site.serve()
        shop = site.merchant()
        before = shop.charge()
        metrics(site)
        filler = small_disk / "filler"
        with pytest.raises(OSError, match="No space"), filler.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

        eventually(lambda: any('"disk_full"' in line for line in site.server.errors()), 20)
        assert 'counterfoil_disk_free_bytes{place="database"} 0.0' in metrics(site)
        faults = [f for f in site.json("doctor", status=1)["findings"] if f["status"] == "fault"]
        assert any("The disk is full" in each["detail"] for each in faults)

        filler.unlink()
        eventually(lambda: shop.post("/v1/payments", payment_body(), "after").status_code == 201)
        assert shop.read(before)["status"] == "captured"
