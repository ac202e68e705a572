"""The first shard's server is stopped or frozen, and the second shard's merchants go on."""

import signal
import subprocess
from contextlib import contextmanager
from os import kill

import psycopg
import pytest

from infra.settings.installation import keep_secret
from tests.devtools.sandbox.clients import RETURN_URL, finish_challenge
from tests.devtools.sandbox.process import SandboxProcess
from tests.orchestration.notifications.support import Receiver, subscribe
from tests.service.servers import Postgres
from tests.site import Server, Site, checked, eventually, payment_body


@pytest.fixture(scope="module")
def first_server():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def shared_site(postgres, first_server, tmp_path_factory):
    root = tmp_path_factory.mktemp("first_down")
    with SandboxProcess() as sandbox, Site(root, sandbox, first_server.url()) as site:
        with site.edit() as settings:
            url = keep_secret(site.folder, "shard_1", postgres)
            settings["database"]["more_shards"] = [{"url": url}]
            settings["notifications"] = {"allow_private_addresses": True}
        site.serve()
        yield site


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
        receiver.shutdown()


@contextmanager
def stopped(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    pairs = (map(int, line.split()) for line in listing.splitlines())
    children = [pid for pid, parent in pairs if parent == server.process.pid]
    try:
        for pid in children:
            kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in (*children, server.process.pid):
            kill(pid, signal.SIGCONT)


def on_charge(site, payment, action, **body):
    (charge,) = site.charges(payment)
    site.sandbox.post(f"{charge['provider']}/charges/{charge['id']}/{action}", **body)


def assert_payments_go_on(site, shop):
    for provider in ("alpha", "gamma"):
        fields = {"via": [provider], "capture": "manual", "metadata": {"to": "Ann"}}
        payment = shop.wait_for(shop.pay(5000, **fields), "authorized")
        shop.capture(payment)
        shop.wait_for(payment, "captured")
        shop.refund(payment, 1000)
        shop.wait_for(payment, amount_refunded=1000)
        # Stripe's dispute has no reference of ours.
        on_charge(site, payment, "dispute", amount=4000)
        shop.wait_for(payment, amount_disputed=4000, metadata={"to": "Ann"})

        challenged = {"token": "pm_card_threeDSecure2Required", "return_url": RETURN_URL}
        payment = shop.wait_for(shop.pay(via=[provider], **challenged), "requires_action")
        details = finish_challenge(payment["next_action"]["url"], "approve")
        del details["order"]
        if provider == "gamma":
            checked(shop.post(f"/v1/payments/{payment['id']}/complete", {"details": details}))
        shop.wait_for(payment, "captured")
    assert shop.balance() == (2000, 0, 0)
    assert shop.get("/readyz") == {"status": "degraded", "shards_down": [0]}


def platform_key(site, merchant):
    """Its client acts for this merchant."""
    issued = checked(site.admin.post("/v1/keys", {"role": "platform"}))
    client = site.client(issued["api_key"], issued["id"])
    client.http.headers["Counterfoil-Account"] = merchant.id
    return client


def wait_until_whole(site):
    eventually(lambda: site.admin.http.get("/readyz").json() == {"status": "ok"})


@pytest.mark.parametrize("outage", [stopped, pytest.param(frozen, marks=pytest.mark.long)])
def test_payments_go_on_and_the_first_shard_s_webhooks_are_kept_for_it(
    site, first_server, receiver, outage
):
    cut_off, shop = site.merchant(shard=0), site.merchant(shard=1)
    subscribe(shop, receiver, types=["refund.succeeded"])
    earlier = [cut_off.charge(via=[provider]) for provider in ("alpha", "gamma")]

    with outage(first_server):
        for payment in earlier:
            on_charge(site, payment, "refund", amount=400)
        assert_payments_go_on(site, shop)
        receiver.wait(2)
        # Every delivery was acknowledged, so no provider holds back or repeats any.
        for provider in ("alpha", "gamma"):
            site.sandbox.wait_for_webhooks(provider)

    wait_until_whole(site)
    for payment in earlier:
        cut_off.wait_for(payment, amount_refunded=400)
    subjects = [x["attempts"][0]["provider_reference"] for x in shop.everything("/v1/payments")]
    assert site.sql("SELECT id FROM inbox WHERE subject = ANY(%s)", subjects) == []
    assert site.server.errors() == []


def test_a_platform_key_goes_on_unless_it_was_revoked_or_may_have_been(
    site, first_server, postgres
):
    shop, seller = site.merchant(shard=1), site.merchant(shard=1)
    revoked, doubtful, platform = (platform_key(site, shop) for _ in range(3))
    with psycopg.connect(postgres, autocommit=True) as second:
        second.execute(f"SET search_path = {site.schema}_1")
        second.execute(
            "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql"
            " AS 'BEGIN RAISE cannot_connect_now; END';"
            "CREATE TRIGGER down BEFORE INSERT ON platform_keys EXECUTE FUNCTION fail()"
        )
        assert "shard 1 is down" in site.admin.http.delete(f"/v1/keys/{revoked.id}").text
        eventually(lambda: revoked.http.get("/v1/balances").status_code == 401)
        second.execute("DROP TRIGGER down ON platform_keys")
        checked(site.admin.http.delete(f"/v1/keys/{revoked.id}"))

        with stopped(first_server):
            # After a restore, the shard's epoch is later than that of its copies.
            second.execute(
                "UPDATE platform_keys SET epoch = epoch - 1 WHERE id = %s", [doubtful.id]
            )
            eventually(lambda: doubtful.http.get("/v1/balances").status_code == 503)
            payment = platform.charge(splits=[{"merchant_id": seller.id, "amount": 600}])
            assert platform.get("/v1/payment_methods", amount=1000, currency="EUR")["data"]
            assert revoked.post("/v1/payments", payment_body()).status_code == 401
            assert (shop.balance(), seller.balance()) == ((400, 0, 0), (600, 0, 0))

    wait_until_whole(site)
    assert len(site.charges(payment)) == 1
    assert site.server.errors() == []


def test_a_process_that_starts_meanwhile_serves_the_others_and_later_all(
    site, first_server, postgres
):
    keys = [site.merchant(shard=number).key for number in (0, 1)]
    with psycopg.connect(postgres, autocommit=True) as second:
        eventually(lambda: second.execute(f"TABLE {site.schema}_1.secret_keys").fetchall())
    secret = site.folder / site.settings.secret.file

    with stopped(first_server):
        site.server.stop()
        right = secret.read_text()
        secret.write_text("0" * 64)
        try:
            with pytest.raises(RuntimeError, match="has changed"):
                Server(site)
        finally:
            secret.write_text(right)
        site.serve()
        cut_off, shop = map(site.client, keys)
        assert shop.charge(via=["gamma"], metadata={"to": "Ann"})["metadata"] == {"to": "Ann"}
        assert shop.get("/readyz") == {"status": "degraded", "shards_down": [0]}
        assert cut_off.post("/v1/payments", payment_body()).status_code == 503

    wait_until_whole(site)
    assert cut_off.charge(via=["gamma"])
    assert site.server.errors() == []
