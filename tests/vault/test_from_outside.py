"""The service, the vault, the sandbox and a broker as processes, each database a cluster apart."""

import base64
import json
import socket
import subprocess
import uuid

import psycopg
import pytest

from infra.kafka.feeds import topics_of
from infra.kafka.subscriber import KafkaSubscriber
from infra.postgres.cluster.users import private_cluster
from infra.settings.installation import Installation
from tests.devtools.sandbox.process import SandboxProcess
from tests.launcher import run_command
from tests.site import Site, checked, eventually
from tests.vault.support import (
    CARD,
    CRYPTOGRAM,
    NETWORK_TOKEN,
    NUMBER,
    VaultProcess,
    from_browser,
    order,
    store_card,
)


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory, shared_kafka):
    shared_kafka.start()
    root = tmp_path_factory.mktemp("vaulted")
    with (
        (root / "sandbox.log").open("wb") as log,
        SandboxProcess(stderr=log) as sandbox,
        Site(root, sandbox) as site,
    ):
        vault = site.vault = VaultProcess(root / "vault")
        link = ["vault", "link", "--dir", vault.folder, "--installation", site.folder]
        run_command(*link, "--url", vault.url).check_returncode()
        with site.edit() as document:
            document["kafka"] = shared_kafka.settings()
            document["payments"].update(check_first_seconds=0.2, retry_first_seconds=0.1)
            # Only what a test takes down may decide where a payment goes.
            document["breakers"].update(open_first_seconds=0.1, open_longest_seconds=0.2)
            for name in ("alpha", "beta", "gamma"):
                document["providers"][name]["timeout_seconds"] = 8
        vault.start()
        try:
            site.serve()
            yield site
        finally:
            assert vault.stop() == 0


def only(site, provider):
    for name in site.sandbox.providers:
        site.sandbox.fault(name, "none" if name == provider else "down")


def pay(shop, token, key=None, **more):
    return checked(shop.post("/v1/payments", order(token, **more), key))


def charged_at(site, payment):
    return [(charge["provider"], charge["status"]) for charge in site.charges(payment)]


def files_holding(root, *texts):
    patterns = [word for text in texts for word in ("-e", text)]
    found = subprocess.run(["grep", "-rlaF", "-D", "skip", *patterns, root], capture_output=True)
    return found.stdout.decode().split()


async def test_one_token_pays_at_two_providers_and_its_number_is_found_nowhere(site, shop, kafka):
    token = store_card(shop)["token"]
    only(site, "alpha")
    first = shop.wait_for(pay(shop, token), "captured")
    only(site, "gamma")
    second = shop.wait_for(pay(shop, token), "captured")
    assert charged_at(site, first) == [("alpha", "captured")]
    assert charged_at(site, second) == [("gamma", "captured")]
    site.sandbox.heal()
    seen = site.sandbox.get("alpha/charges"), site.sandbox.get("gamma/charges")

    grant = checked(shop.post("/v1/vault/grants"))
    as_chain = {"vault_token": token, "network_transaction_id": NUMBER}
    with socket.create_connection(("127.0.0.1", site.vault.port)) as garbled:
        # The HTTP library's own log line would quote this.
        garbled.sendall(f"POST /v1/cards HTTP/1.1\r\n{NUMBER} \r\n\r\n".encode())
        assert b" 400 " in garbled.recv(100)
    errors = [
        shop.post("/v1/payments", order(NUMBER)),
        shop.post("/v1/payments", order(token, metadata={"card": NUMBER})),
        shop.post("/v1/payments", order(token) | {"payment_method": CARD}),
        shop.post("/v1/payments", order(token, payment_method=as_chain)),
        shop.http.get(f"/v1/vault/tokens/{NUMBER}"),
        from_browser(grant, CARD | {"exp_month": 13}),
        from_browser(grant, CARD | {"holder": NUMBER}),
        from_browser(grant, CARD | {NUMBER: NUMBER}),
        from_browser(grant, [NUMBER]),
        from_browser(grant | {"grant": NUMBER}, CARD),
        from_browser(grant | {"url": f"{site.vault.url}/{NUMBER}"}, CARD),
    ]
    assert all(400 <= error.status_code < 500 for error in errors)

    subscriber, messages = KafkaSubscriber(kafka.cluster()), []
    topic = topics_of(Installation.load(site.folder).settings).events(0, 1)
    while not any(b"payment.captured" in m and second["id"].encode() in m for m in messages):
        messages += [repr(m).encode() for m in await subscriber.read(topic, len(messages))]
    await subscriber.close()
    site.sql("CHECKPOINT")
    with private_cluster(site.vault.folder / "postgres") as url, psycopg.connect(url) as database:
        database.execute("CHECKPOINT")

    # The same searches do find the token, so they would find the number.
    holders = " ".join(files_holding(site.root, token))
    for cluster in ("installation", "vault"):
        assert f"{cluster}/postgres/server/data/base/" in holders
        assert f"{cluster}/postgres/server/data/pg_wal/" in holders
    assert token.encode() in b"".join(messages)
    spellings = [NUMBER, NUMBER.encode().hex(), base64.b64encode(NUMBER.encode()).decode()[:20]]
    assert files_holding(site.root, *spellings, '"cvc"', "Ada Byron") == []
    said = json.dumps([first, second, seen, [error.text for error in errors]]) + repr(messages)
    assert not [spelt for spelt in spellings if spelt in said]
    assert site.server.errors() == []


@pytest.mark.parametrize("provider", ["alpha", "gamma"])
def test_each_provider_is_given_the_cvc_a_network_token_and_a_card_on_file(site, shop, provider):
    only(site, provider)
    wrong = store_card(shop, CARD | {"cvc": "999"})["token"]
    assert shop.wait_for(pay(shop, wrong), "failed")["reason"] == "declined"
    # A CVC goes with one payment only.
    shop.wait_for(pay(shop, wrong), "captured")

    token = store_card(shop, NETWORK_TOKEN)["token"]
    saving = shop.wait_for(pay(shop, token, save_for="recurring"), "captured")
    chain = saving["card"]["network_transaction_id"]
    method = {"vault_token": token, "network_transaction_id": chain}
    renewal = pay(shop, token, initiator="recurring", payment_method=method)
    assert charged_at(site, shop.wait_for(renewal, "captured")) == [(provider, "captured")]
    assert files_holding(site.vault.folder, CRYPTOGRAM, NETWORK_TOKEN["number"]) == []


def test_a_lost_answer_is_resent_through_the_vault_and_charged_once(site, shop):
    only(site, "gamma")
    site.sandbox.delivery("gamma", paused=True)
    site.sandbox.fault("gamma", "drop_response", count=1)
    before = site.sandbox.requests("gamma")["authorize"]
    payment = pay(shop, store_card(shop)["token"], capture="manual")
    assert charged_at(site, shop.wait_for(payment, "authorized")) == [("gamma", "authorized")]
    assert site.sandbox.requests("gamma")["authorize"] == before + 2


def test_a_token_is_unknown_to_any_other_merchant(site, shop):
    token, other = store_card(shop)["token"], site.merchant()
    refusals = [other.post("/v1/payments", order(each)) for each in (token, "vt_never")]
    assert refusals[0].json() == refusals[1].json()
    assert refusals[0].json()["code"] == "unknown_vault_token"
    assert other.http.get(f"/v1/vault/tokens/{token}").status_code == 404
    assert other.http.delete(f"/v1/vault/tokens/{token}").status_code == 404
    assert shop.get(f"/v1/vault/tokens/{token}")["last4"] == NUMBER[-4:]


def test_a_key_replays_and_its_payment_goes_on_without_the_card_or_the_vault(site, shop):
    token, key = store_card(shop)["token"], uuid.uuid4().hex
    payment = shop.wait_for(pay(shop, token, key, capture="manual"), "authorized")

    def replays():
        again = shop.post("/v1/payments", order(token, capture="manual"), key)
        changed = shop.post("/v1/payments", order(token), key)
        assert changed.json()["code"] == "idempotency_key_reused"
        return again.json()["id"] == payment["id"] and again.headers["Idempotent-Replayed"]

    assert replays()
    assert checked(shop.http.delete(f"/v1/vault/tokens/{token}"))["deleted"]
    assert replays()
    assert shop.post("/v1/payments", order(token)).json()["code"] == "unknown_vault_token"

    waiting = store_card(shop)["token"]
    only(site, None)
    queued = pay(shop, waiting)
    site.vault.kill()
    site.sandbox.heal()
    assert replays()
    assert shop.post("/v1/payments", order(waiting)).status_code == 503
    shop.capture(payment)
    shop.wait_for(payment, "captured")
    eventually(
        lambda: "vault_connect_failed" in str(shop.get(f"/v1/payments/{queued['id']}/events"))
    )

    # The vault comes back without the CVC, and the payment that waited goes on without it.
    site.vault.start()
    assert len(site.charges(shop.wait_for(queued, "captured"))) == 1
