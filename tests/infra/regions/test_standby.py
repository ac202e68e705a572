"""What reaches a standby, and what it does with requests. The tests share one pair."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from infra.kafka.feeds import topics_of
from infra.kafka.subscriber import KafkaSubscriber
from infra.regions.peer import Peer
from infra.regions.signatures import DOMAIN_HEADER, ORIGIN_HEADER, SIGNATURE_HEADER
from infra.settings.installation import Installation
from tests.log import tamper
from tests.operations.erasure.support import found_in, readable
from tests.operations.recovery.support import Copy, new_database
from tests.site import checked, eventually, payment_body


@pytest.fixture(scope="module")
def shared(new_pair):
    """The standby starts from nothing, after Kafka has forgotten how the log began."""
    pair = new_pair(compare_every_seconds=0.5)
    home = pair.first
    with home.edit() as document:
        document["payments"]["answer_wait_seconds"] = 7
    home.start()
    shop = home.merchant()
    early = [shop.charge(via=[provider]) for provider in ("alpha", "gamma")]
    topics = topics_of(home.settings)
    eventually(lambda: home.sql("SELECT 1 FROM region WHERE parcel_streamed > 1"))
    pair.kafka.expire(topics.events(0, 1), 10)
    pair.kafka.expire(topics.inbox(0, 1), 1)
    pair.second.start()
    eventually(lambda: '"event": "reloaded"' in pair.second.server.log.read_text())
    return pair, shop, early


@pytest.fixture
def pair(shared):
    pair, *_ = shared
    pair.settle()
    yield pair
    pair.mend()


def test_a_new_standby_gets_what_kafka_has_forgotten_and_the_home_s_settings(shared, pair):
    _, shop, early = shared
    home, standby = pair.settle()
    standby.links["peer"].cut()
    there = standby.client(shop.key)

    response = there.http.get("/v1/payments")

    assert response.json()["data"] == early[::-1]
    assert float(response.headers["Counterfoil-Lag-Seconds"]) > 0
    assert standby.settings.payments.answer_wait_seconds == 7
    letters = (
        "SELECT provider, id, payload FROM inbox JOIN inbox_payloads USING (number) ORDER BY 2"
    )
    assert standby.sql(letters) == home.sql(letters) != []


def test_a_standby_reads_what_was_just_written_and_forgets_a_revoked_key(pair):
    home, standby = pair.settle()
    shop = home.merchant()
    there = standby.client(shop.key)
    for _ in range(5):
        payment = shop.pay()
        response = there.http.get(f"/v1/payments/{payment['id']}")
        assert (response.status_code, response.headers["Counterfoil-Lag-Seconds"]) == (200, "0")

    (key,) = standby.admin.get("/v1/keys", merchant_id=shop.id)["data"]
    checked(standby.admin.http.delete(f"/v1/keys/{key['id']}"))
    assert there.http.get("/v1/balances").status_code == 401


def test_a_restarted_standby_never_accepts_a_key_that_was_revoked_while_it_was_down(pair):
    home, standby = pair.settle()
    issued = home.json("key", "issue")
    pair.settle()
    standby.server.kill()
    home.run("key", "revoke", issued["id"])
    client = standby.client(issued["api_key"])

    # It cannot catch up while its log is locked.
    with standby.connect() as holding, holding.transaction():
        holding.execute("LOCK events IN EXCLUSIVE MODE")
        standby.launch()
        behind = [client.http.get(path).status_code for path in ("/v1/keys", "/metrics")]
        assert standby.admin.http.get("/metrics").status_code == 200
    catching_up = [client.http.get("/v1/keys").status_code for _ in range(5)]

    assert behind + catching_up == [401] * 7


def test_a_standby_does_not_go_on_trusting_a_key_that_it_checked_while_behind(pair):
    home, standby = pair.settle()
    issued = home.json("key", "issue")
    client = standby.client(issued["api_key"])
    pair.settle()

    with standby.connect() as holding, holding.transaction():
        holding.execute("LOCK events IN EXCLUSIVE MODE")
        standby.links["peer"].cut()
        home.run("key", "revoke", issued["id"])
        assert float(client.http.get("/v1/keys").headers["Counterfoil-Lag-Seconds"]) > 0
        standby.links["peer"].mend()
        eventually(lambda: client.http.get("/v1/keys").status_code == 401)
        standby.admin.http.get("/metrics")

    assert [client.http.get("/v1/keys").status_code for _ in range(5)] == [401] * 5


def test_one_key_sent_to_both_regions_at_once_is_one_payment(pair):
    home, standby = pair.settle()
    key = standby.merchant().key
    clients = [region.client(key) for region in (home, standby) * 4]

    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda c: c.post("/v1/payments", payment_body(), "k"), clients))

    assert len({checked(answer)["id"] for answer in answers}) == 1
    assert sum("Idempotent-Replayed" not in answer.headers for answer in answers) == 1
    assert len(home.charges(answers[0].json())) == 1
    assert clients[1].post("/v1/payments", payment_body(7), "k").status_code == 422
    assert clients[1].post("/v1/payments", {"pad": "x" * 2_000_000}).status_code == 413


@pytest.mark.parametrize("path", ["/region/step_down", "/region/tables", "/v1/payments"])
def test_nobody_without_the_secret_can_speak_as_a_region(pair, path):
    home, _ = pair.settle()
    headers = {SIGNATURE_HEADER: "0" * 64, DOMAIN_HEADER: "default"}
    response = httpx.post(home.url + path, json={"epoch": 9}, headers=headers, trust_env=False)
    assert (response.status_code, response.json()["code"]) == (403, "other_secret")
    assert home.role == "home"


def test_a_forwarded_request_is_never_taken_for_the_other_region_s_own_call(pair):
    """As when a proxy before the home tidies a client's `//region/state`."""
    home, standby = pair.settle()
    peer, url = Peer(Installation.load(standby.folder)), f"{home.url}/region/state"
    requests = [
        peer.signed(("POST", "/region/state", b""), headers, 2)
        for headers in ([], [(ORIGIN_HEADER, '["127.0.0.1", "http", "localhost"]')])
    ]
    statuses = [
        httpx.post(
            url, content=each.whole(b"{}"), headers=each.headers, trust_env=False
        ).status_code
        for each in requests
    ]
    assert statuses == [200, 404]


def test_redacted_text_is_in_neither_region_nor_in_a_restored_backup(pair, tmp_path):
    home, standby = pair.settle()
    shop, backup, copy = home.merchant(), tmp_path / "backup", Copy(home, tmp_path)
    copy.schema = home.schema
    words = ["4000056655665556", "zelda@example.com", "back-to-zelda", "Zelda Quince", "too-small"]
    text = {"reference": words[0], "order_id": words[1], "metadata": {"name": words[3]}}
    text |= {"return_url": f"https://shop.example/{words[2]}"}
    payment = shop.charge(via=["gamma"], key="k", shopper={"email": words[1]}, **text)
    path, kept = f"/v1/payments/{payment['id']}", shop.charge(reference="kept-as-it-is")
    checked(shop.post(f"{path}/refunds", {"amount": 100, "reason": words[4]}))
    shop.wait_for(payment, amount_refunded=100)
    home.run("backup", backup)
    pair.settle()
    assert found_in(readable(standby), words) == words

    redacted = checked(shop.post(f"{path}/redact"))

    assert (redacted["metadata"], redacted["reference"], redacted["amount"]) == ({}, None, 1000)
    shop.wait_for(payment, redaction="completed")
    repeat = payment_body(via=["gamma"], **text)
    assert checked(shop.post("/v1/payments", repeat, "k"))["metadata"] == {}
    assert shop.post("/v1/payments", repeat).json()["code"] == "order_has_payment"
    home.run("replay")
    copy.run("restore", backup, "--database-url", new_database(pair.postgres))
    pair.settle()
    with copy:
        seen = [readable(each) for each in (home, standby, copy)]
    seen += [repr(shop.get(x)) for x in (path, f"{path}/events", "/v1/payments", "/v1/events")]
    seen += [each.run("export", "journal", "--format", "csv").stdout for each in (home, copy)]
    seen += [server.log.read_text() for each in pair.regions for server in each.servers]
    assert found_in("".join(seen), words) == []
    assert sum(kept["reference"] in each for each in seen) == 7
    assert home.json("audit", "verify")["ok"] and copy.json("audit", "verify")["ok"]


def test_a_standby_in_another_domain_is_refused_and_gets_nothing(pair, tmp_path):
    _, standby = pair.settle()
    abroad = standby.copy_to(tmp_path)
    with abroad.edit() as document:
        document["region"]["domain"] = "us"

    refused = abroad.run("serve", "--port", "0", status=2)

    assert "residency domain is 'default'" in refused.stderr
    assert abroad.shards("position, parcel") == [(0, None)]


def test_status_tells_whether_the_standby_could_take_over(pair):
    home, standby = pair.settle()
    status = home.json("region", "status")
    assert (status["role"], status["other"]["role"], status["protected"]) == (
        "home",
        "standby",
        True,
    )
    assert status["shards"][0]["lease_seconds_left"] > 0
    fit = ("same_hashing_keys", "same_webhook_keys", "same_settings", "credentials_work")
    assert all(status["standby"][each] for each in fit)

    secrets = [
        standby.folder / "secrets" / name for name in ("alpha.api_key", "beta.webhook_secret")
    ]
    kept = [secret.read_text() for secret in secrets]
    for secret, text in zip(secrets, kept, strict=True):
        secret.write_text(text.strip() + "0")
    try:
        status = home.json("region", "status", status=1)
    finally:
        for secret, text in zip(secrets, kept, strict=True):
            secret.write_text(text)
    assert [status["standby"][each] for each in fit] == [True, False, True, False]


def test_the_periodic_comparison_names_the_merchant_and_hour_that_differ(shared, pair):
    _, shop, early = shared
    _, standby = pair.settle()

    def set_actor(actor):
        with standby.connect() as connection:
            query = "UPDATE events SET actor = %s WHERE stream = %s AND version = 1"
            tamper(connection, query, [actor, early[0]["id"]])

    def differences():
        return standby.sql("SELECT comparison->3 FROM region")[0][0]

    ((actor,),) = standby.sql(
        "SELECT actor FROM events WHERE stream = %s AND version = 1", early[0]["id"]
    )
    set_actor("somebody else")
    try:
        ((book, hour, here, there, _),) = eventually(differences)
    finally:
        set_actor(actor)
    assert (book, hour[:13], here) == (shop.id, early[0]["created_at"][:13], there)
    eventually(lambda: differences() == [])


def test_a_home_whose_log_is_shorter_than_was_released_does_not_write(pair):
    """As after a restore from a backup, which would otherwise fork the log."""
    home, _ = pair.settle()
    shop = home.merchant()
    record = (
        "UPDATE counterfoil_witness.seats SET version = version + 1, seat = {} WHERE name ^@ %s"
    )
    for link in (region.links["peer"] for region in pair.regions):
        link.cut()
    released = "jsonb_set(seat::jsonb, '{{3,4,0}}', '{}')".format
    home.sql(record.format(released(1_000_000)), home.settings.installation)
    home.sql("UPDATE shard SET term = term + 1")
    try:
        eventually(lambda: "was restored" in home.server.log.read_text())
        assert shop.post("/v1/payments", payment_body()).status_code == 503
    finally:
        home.sql(record.format(released(0)), home.settings.installation)
    eventually(lambda: shop.post("/v1/payments", payment_body(), "k").is_success)


def test_a_database_clock_that_is_set_back_does_not_lengthen_the_lease(pair):
    home, _ = pair.settle()
    shop = home.merchant()
    shop.charge()
    for link in home.links.values():
        link.cut()
    home.sql("UPDATE shard SET region_until = region_until + interval '1 hour'")

    eventually(lambda: shop.post("/v1/payments", payment_body()).status_code == 503)

    for link in home.links.values():
        link.mend()
    eventually(lambda: shop.post("/v1/payments", payment_body(), "k").is_success)
    assert home.shards("region_until < now() + interval '1 minute'") == [(True,)]


def test_a_standby_that_reads_another_stream_than_the_home_s_promises_nothing(pair):
    """It keeps up all the same, by asking the home, but would lack the last moments."""
    home, standby = pair.settle()
    home.merchant()
    kept = (standby.folder / "counterfoil.toml").read_text()
    standby.server.kill()
    with standby.edit() as document:
        document["kafka"]["topic_prefix"] = "elsewhere"
    standby.start()
    try:
        eventually(lambda: standby.shards("events_offset, parcels_offset") == [(0, 0)])
        pair.settle()
        (problem,) = home.json("region", "status", status=1)["problems"]
        home.signal(signal.SIGSTOP)
        (loss,) = standby.promote(status=1)["loss"]
    finally:
        standby.server.kill()
        (standby.folder / "counterfoil.toml").write_text(kept)
        standby.start()
    assert "kafka.inbound" in problem
    assert loss["why"] == ["gap"]
    assert {record.home for record in pair.records()} == {home.root.name}


def test_a_webhook_that_the_lost_home_acknowledged_is_processed_by_the_new_one(pair):
    home, standby = pair.settle()
    shop = home.merchant()
    home.sql("INSERT INTO inbox_pauses VALUES ('gamma', 'CAPTURE')")
    # Only Kafka can bring it.
    standby.links["peer"].cut()
    payment = shop.pay(via=["gamma"])
    eventually(lambda: home.sql("SELECT 1 FROM inbox WHERE type = 'CAPTURE' AND state = 'paused'"))
    pair.sandbox.wait_for_webhooks("gamma")
    home.signal(signal.SIGSTOP)

    assert "loss" not in standby.promote()

    there = standby.client(shop.key)
    assert there.read(payment)["status"] != "captured"
    standby.run("webhooks", "resume", "gamma", "CAPTURE", "--why", "test")
    there.wait_for(payment, "captured")


def test_a_gap_stops_a_promotion_until_the_old_home_is_back_to_fill_it(pair):
    home, standby = pair.settle()
    shop, ((epoch,),) = home.merchant(), home.shards("region.epoch")
    standby.server.kill()
    payment = shop.charge()
    home.signal(signal.SIGSTOP)
    topic = topics_of(home.settings).events(0, epoch)
    pair.kafka.expire(topic, asyncio.run(end_offset(pair.kafka, topic)) - 1)

    (loss,) = standby.promote(status=1)["loss"]
    home.signal(signal.SIGCONT)
    standby.start()

    assert loss["why"] == ["gap"]
    assert standby.promote() == {"epoch": epoch + 1}
    assert standby.client(shop.key).read(payment) == payment


async def end_offset(kafka, topic):
    subscriber = KafkaSubscriber(kafka.cluster())
    try:
        return (await subscriber.bounds(topic)).end
    finally:
        await subscriber.close()


def test_a_webhook_whose_effect_was_lost_is_applied_again(pair):
    home, standby = pair.settle()
    shop = home.merchant()
    home.sql("INSERT INTO inbox_pauses VALUES ('gamma', 'CAPTURE')")
    payment = shop.pay(via=["gamma"])
    # As the standby would find it if the inbox had reached it, and the log's last events had not.
    done = "DELETE FROM inbox_unfinished WHERE state = 'paused' RETURNING 1"
    eventually(lambda: home.sql(done))
    home.sql("DELETE FROM inbox_pauses")
    pair.settle()
    home.signal(signal.SIGSTOP)
    pair.kafka.stop()

    assert standby.promote("--accept-loss")["loss"]

    standby.client(shop.key).wait_for(payment, "captured")
    standby.sql("DELETE FROM losses")


def test_a_witness_that_knows_nothing_allows_no_promotion_unless_the_home_is_sworn_off(pair):
    home, standby = pair.settle()
    shop = home.merchant()
    payment = shop.charge()
    home.signal(signal.SIGSTOP)
    home.sql("DELETE FROM counterfoil_witness.seats WHERE name ^@ %s", home.settings.installation)

    assert "--home-is-off" in standby.run("region", "promote", "--accept-loss", status=2).stderr
    assert standby.role == "standby"
    assert standby.promote("--home-is-off", "--accept-loss")["loss"][0]["events_at_least"] == 0
    assert standby.client(shop.key).read(payment) == payment
