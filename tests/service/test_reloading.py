"""Settings change under payments at two processes, of which one has a folder of its own."""

import copy
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from infra.settings.installation import SETTINGS_FILE, keep_secret
from tests.devtools.sandbox.process import SandboxProcess
from tests.orchestration.notifications.support import Receiver
from tests.service.servers import Postgres
from tests.site import Site, eventually, payment_body

IS_BALANCED = """SELECT count(*) = 2 AND sum(leases) = %s AND max(leases) - min(leases) <= 1
FROM processes WHERE until > now()"""


class Machines:
    def __init__(self, site):
        with site.edit() as settings:
            self.gamma = settings["providers"].pop("gamma").unwrap()
        self.site, self.other = site, copy.copy(site)
        self.other.folder = shutil.copytree(site.folder, site.root / "other")
        self.servers = [site.serve(), self.other.serve()]

    @contextmanager
    def edit(self):
        with self.site.edit() as settings:
            yield settings
        shutil.copy(self.site.folder / SETTINGS_FILE, self.other.folder)

    def reload(self, status=0):
        return self.site.json("reload", status=status)

    def clients(self, client):
        return [self.site.client(client.key, client.id, server) for server in self.servers]

    @contextmanager
    def under_load(self):
        """Every payment must be taken at once, and leave one charge."""
        shops, done, paid = self.clients(self.site.merchant(shard=0)), Event(), []

        def pay(shop):
            while not done.wait(0.1):
                paid.append(shop.pay(via=("alpha", "beta")))

        with ThreadPoolExecutor() as pool:
            payers = [pool.submit(pay, shop) for shop in shops]
            try:
                eventually(lambda: paid)
                yield
                before = len(paid)
                eventually(lambda: len(paid) > before or any(each.done() for each in payers))
            finally:
                done.set()
        assert [each.result() for each in payers] == [None, None]
        for payment in paid:
            shops[0].wait_for(payment, "captured")
        charges = [each for name in ("alpha", "beta") for each in self.site.sandbox.charges(name)]
        ids = sorted(payment["id"] for payment in paid)
        assert sorted(each["payment_id"] for each in charges if each["payment_id"] in ids) == ids
        assert [server.errors() for server in self.servers] == [[], []]


@pytest.fixture(scope="module")
def shared(postgres, tmp_path_factory):
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("site"), sandbox, postgres) as site,
    ):
        yield Machines(site)


@pytest.fixture
def machines(shared):
    yield shared
    shared.site.sandbox.heal()


@contextmanager
def restoring(*files):
    contents = [file.read_bytes() for file in files]
    yield
    for file, content in zip(files, contents, strict=True):
        file.write_bytes(content)


def whys(outcome):
    return [each["why"] for each in outcome["processes"] if not each["ok"]]


def test_a_provider_is_added_and_is_removed_only_once_its_work_has_ended(machines):
    site, shops = machines.site, machines.clients(machines.site.merchant())
    with machines.under_load():
        with machines.edit() as settings:
            settings["providers"]["gamma"] = machines.gamma
        added = [{"setting": "providers.gamma", "what": "added"}]
        assert site.json("status")["unserved_settings"] == added
        findings = site.json("doctor", status=None)["findings"]
        assert any("served: providers.gamma: added" in each["detail"] for each in findings)
        outcome = machines.reload()
        assert (outcome["changes"], whys(outcome)) == (added, [])
        # Adyen's protocol reports a capture or a void only by webhook.
        shops[1].charge(via=("gamma",))
        hold = shops[0].wait_for(shops[0].pay(via=("gamma",), capture="manual"), "authorized")

        with machines.edit() as settings:
            del settings["providers"]["gamma"]
        refused = site.run("reload", status=2).stderr
        assert "providers.gamma cannot be removed" in refused
        assert hold["id"] in refused
        machines.servers[0].process.send_signal(signal.SIGHUP)
        eventually(lambda: "gamma cannot be removed" in machines.servers[0].log.read_text())
        shops[0].cancel(hold)
        eventually(lambda: site.run("reload", status=None).returncode == 0)
    assert [each["status"] for each in site.charges(hold)] == ["voided"]
    for shop in shops:
        answer = shop.post("/v1/payments", payment_body(via=("gamma",))).json()
        assert answer["code"] == "no_eligible_provider"


def test_a_call_in_flight_ends_on_the_old_client_and_sighup_reaches_every_process(machines):
    site, shop = machines.site, machines.site.merchant()
    keys = [each.folder / "secrets" / "beta.api_key" for each in (site, machines.other)]
    site.sandbox.fault("beta", "hang", seconds=1, count=1)
    with restoring(*keys), ThreadPoolExecutor() as pool:
        before = len(site.sandbox.charges("beta"))
        paying = pool.submit(shop.pay, via=("beta",))
        eventually(lambda: len(site.sandbox.charges("beta")) > before)
        for key in keys:
            key.write_text("sk_test_revoked")
        machines.servers[1].process.send_signal(signal.SIGHUP)
        for server in machines.servers:
            eventually(lambda server=server: "providers.beta.api_key" in server.log.read_text())
        slow = paying.result()
        assert shop.pay(via=("beta",))["status"] != "captured"
    assert machines.reload()["ok"]
    shop.wait_for(slow, "captured")
    assert len(site.charges(slow)) == 1


@pytest.mark.long
def test_an_unknown_outcome_outlasts_a_wrong_key_and_is_resent_to_no_other_address(new_site):
    site, sandbox = new_site, new_site.sandbox
    with site.edit() as settings:
        settings["payments"]["answer_wait_seconds"] = 0.1
    site.serve()
    shop, key = site.merchant(), site.folder / "secrets" / "gamma.api_key"
    sandbox.delivery("gamma", paused=True)
    sandbox.fault("gamma", "drop_response")
    payment = shop.pay(via=("gamma",), capture="manual")
    eventually(lambda: site.charges(payment))

    with restoring(key):
        key.write_text("revoked")
        site.run("reload")
        eventually(lambda: "not_processed" in str(shop.get(f"/v1/payments/{payment['id']}/events")))
        sandbox.fault("gamma", "none")
    with Receiver() as elsewhere:
        with site.edit() as settings:
            settings["providers"]["gamma"]["url"] = f"http://127.0.0.1:{elsewhere.server_port}/v72"
        site.run("reload")
        eventually(lambda: not site.sql("SELECT FROM due_work WHERE queue = 'gamma'"))
        assert shop.read(payment)["status"] == "pending"

        sandbox.heal()
        shop.wait_for(payment, "authorized")
        elsewhere.shutdown()
    assert (elsewhere.calls, len(site.charges(payment))) == ([], 1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[database]", "[database", "line"),
        ("[database]", "[database]\npool_size = 3", "database.pool_size cannot change"),
        ("alpha.api_key", "lost.api_key", "lost.api_key cannot be read"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused_whole(machines, old, new, cause):
    site, file = machines.site, machines.site.folder / SETTINGS_FILE
    with restoring(file):
        with site.edit() as settings:
            settings["providers"]["alpha"]["currencies"] = ["EUR"]
        file.write_text(file.read_text().replace(old, new))
        refused = site.run("reload", status=2).stderr
        assert cause in refused
        assert "the old settings stay in force" in refused
        logged = machines.servers[0].log.read_text().count("reload_refused")
        machines.servers[0].process.send_signal(signal.SIGHUP)
        eventually(lambda: machines.servers[0].log.read_text().count("reload_refused") > logged)
        machines.clients(site.merchant())[0].charge(currency="USD")


def test_a_shard_is_used_only_once_every_process_has_it(machines):
    site = machines.site
    number, admins = site.settings.database.shard_count, machines.clients(site.admin)
    wanted = {"name": "Shop", "shard": number}
    with machines.under_load():
        with site.edit() as settings:
            settings["database"]["more_shards"] = [{}] * number
        assert f"Its own file differs in database.more_shards.{number}" in str(machines.reload(1))
        assert [each.post("/v1/merchants", wanted).status_code for each in admins] == [422, 422]

        shutil.copy(site.folder / SETTINGS_FILE, machines.other.folder)
        assert machines.reload()["ok"]
        # The process that had the shard first hands it to the other.
        eventually(lambda: site.sql(IS_BALANCED, number + 1) == [(True,)])
        shops = machines.clients(site.merchant(**wanted))
        for payer, reader in (shops, shops[::-1]):
            assert reader.read(payer.charge())["status"] == "captured"
    for admin in admins:
        assert shops[0].id in [each["id"] for each in admin.everything("/v1/merchants")]


@pytest.mark.long
def test_a_process_that_was_frozen_while_a_shard_was_added_gives_no_partial_answer(machines):
    site, frozen = machines.site, machines.servers[1]
    number = site.settings.database.shard_count
    with machines.edit() as settings:
        settings["database"]["more_shards"] = [{}] * number
    frozen.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            assert whys(machines.reload(1)) == ["It does not answer. It reloads if it comes back."]
            admin = site.client(site.admin_key, server=machines.servers[0])
            made = admin.post("/v1/merchants", {"name": "Shop", "shard": number}).json()
            late = site.client(site.admin_key, server=frozen)
            paths = ("/v1/merchants?limit=100", f"/v1/merchants/{made['id']}")
            asked = [pool.submit(late.http.get, path) for path in paths]
        finally:
            frozen.process.send_signal(signal.SIGCONT)
    for answer in (each.result() for each in asked):
        assert answer.status_code == 503 or (answer.is_success and made["id"] in answer.text)
    eventually(lambda: late.http.get(paths[1]).is_success)


@pytest.mark.long
def test_the_processes_of_one_serve_all_reload_even_without_the_first_shard(postgres, tmp_path):
    with (
        Postgres() as first,
        SandboxProcess() as sandbox,
        Site(tmp_path, sandbox, first.url()) as site,
    ):
        server = site.serve(env={"COUNTERFOIL_PROCESSES": "2"})
        with site.edit() as settings:
            settings["database"]["more_shards"] = [{"url": keep_secret(site.folder, "1", postgres)}]
        assert [each["ok"] for each in site.json("reload")["processes"]] == [True, True]
        site.merchant(shard=1).charge()

        with site.edit() as settings:
            settings["routing"] = {"max_cascades": 7}
        first.kill()
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.log.read_text().count("routing.max_cascades") == 2)


def test_an_open_breaker_is_known_to_every_process_and_after_a_restart(new_site):
    site = new_site
    with site.edit() as settings:
        settings["breakers"].update(open_first_seconds=600, open_longest_seconds=600)
        settings["payments"]["answer_wait_seconds"] = 0.1
    first, second = site.serve(), site.serve()
    shop = site.merchant()
    site.sandbox.fault("alpha", "down")

    def is_open_at(server):
        metrics = site.client(site.admin_key, server=server).http.get("/metrics").text
        return 'counterfoil_breaker_state{provider="alpha",state="open"} 1' in metrics

    eventually(lambda: shop.pay(via=("alpha",)) and is_open_at(first))
    eventually(lambda: is_open_at(second))
    assert site.json("status")["breakers"] == {"alpha": "open", "beta": "closed", "gamma": "closed"}
    first.kill(), second.kill()
    site.sandbox.heal()
    shop = site.client(shop.key, shop.id, site.serve())
    assert [each["provider"] for each in shop.charge(via=("alpha", "beta"))["attempts"]] == ["beta"]
    assert site.sandbox.charges("alpha") == []
