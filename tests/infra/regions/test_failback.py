"""Whichever region survives can be made the home, and a working home is not stopped for nothing.

The tests share one pair with two shards. Each ends with both regions back, and their logs equal.
"""

import pytest

from tests.operations.erasure.support import readable
from tests.site import checked, eventually


@pytest.fixture(scope="module")
def shared(new_pair):
    pair = new_pair(shards=2)
    pair.start()
    return pair


@pytest.fixture
def pair(shared):
    # The module's set-up and each test's teardown leave the pair settled.
    epoch = shared.first.epoch
    yield shared
    come_back(shared)
    home, standby = shared.settle()
    if home.epoch > epoch:
        assert standby.json("region", "compare")["differences"] == []
        # The logs are equal, so this covers the home's too.
        assert standby.json("audit", "verify")["ok"]
    assert [error for region in shared.regions for error in region.errors()] == []
    for schema in map(home.settings.database.schema_of, range(2)):
        home.sql(f"DELETE FROM {schema}.losses; DELETE FROM {schema}.inbox_pauses")


def come_back(pair):
    pair.mend()
    for region in pair.regions:
        if not region.is_running:
            region.launch()
    return pair.settle()


def lose_the_home(pair):
    """Returns the lost home, and the one that has taken its place."""
    first, second = pair.settle()
    first.server.kill()
    assert "loss" not in second.promote()
    return first, second


def void_cases(region, epoch=""):
    """The objects whose writes are open cases, from that epoch or from any."""
    rows = region.sql("SELECT subject FROM cases WHERE kind = 'void_write' AND is_open")
    subjects = (subject.partition("@") for (subject,) in rows)
    return {name for name, _, written_in in subjects if str(epoch) in ("", written_in)}


def key_id(region, shop):
    (key,) = region.admin.get("/v1/keys", merchant_id=shop.id)["data"]
    return key["id"]


def test_a_working_home_is_not_stopped_for_a_standby_that_is_not_served(pair):
    home, standby = pair.settle()
    records = [record[:2] for record in pair.records()]
    standby.server.kill()

    with_the_home_in_reach = standby.run("region", "promote", "--accept-loss", status=2)
    standby.links["peer"].cut()
    with_only_the_witness = standby.run("region", "promote", "--accept-loss", status=2)

    for refused in (with_the_home_in_reach, with_only_the_witness):
        assert "`counterfoil serve` is not running here" in refused.stderr
    assert [record[:2] for record in pair.records()] == records
    home.merchant().charge()


@pytest.mark.parametrize(
    ("secret", "fault"), [("alpha.api_key", "alpha: "), ("beta.webhook_secret", "webhook secrets")]
)
def test_a_working_home_is_not_stopped_for_a_standby_with_a_wrong_secret(
    pair, secret, fault, monkeypatch
):
    # On a busy machine the command would take a slow home for a lost one.
    monkeypatch.setenv("COUNTERFOIL_REGION__PEER_WAIT_SECONDS", "20")
    home, standby = pair.settle()
    file = standby.folder / "secrets" / secret
    kept = file.read_text()
    file.write_text(kept.strip() + "0")
    try:
        refused = standby.run("region", "promote", status=2)
    finally:
        file.write_text(kept)

    assert fault in refused.stderr
    assert home.role == "home"


def test_a_replaced_home_is_promoted_whether_it_has_not_rejoined_or_has_copied_nothing_yet(pair):
    first, second = lose_the_home(pair)
    shop = second.merchant()
    payment = shop.charge()
    assert "rejoined" in first.run("region", "promote", status=2).stderr
    second.server.kill()

    done = first.run("region", "promote")

    assert f"epoch {second.epoch + 1}" in done.stdout
    assert "once `counterfoil serve` runs" in done.stderr
    first.start()
    assert first.client(shop.key).read(payment) == payment

    second.run("region", "rejoin")
    later = first.client(shop.key).charge()
    first.server.kill()

    assert "loss" not in second.promote()

    second.start()
    assert [shop.read(each) for each in (payment, later)] == [payment, later]


@pytest.mark.long
def test_a_home_that_was_fenced_by_an_unfinished_promotion_comes_back_whole(pair):
    home, standby = pair.settle()
    shop = home.merchant()
    payment, epoch = shop.charge(), home.epoch
    with standby.connect() as holding, holding.transaction():
        holding.execute("LOCK cuts IN EXCLUSIVE MODE")
        promotion = standby.launch_command("region", "promote")
        try:
            eventually(lambda: standby.shards("role") == [("standby",), ("home",)])
        finally:
            standby.server.kill()
            promotion.kill()
            promotion.wait()

    assert home.promote() == {"epoch": epoch + 2}

    assert shop.read(payment) == payment
    shop.charge()


def test_without_the_stream_the_loss_is_stated_and_the_successor_s_writes_become_cases(pair):
    shop = pair.settle()[0].merchant()
    dismissed = pair.settle()[0].merchant()
    kept, redacted = shop.charge(), shop.charge(reference="Rosalind")
    first, second = lose_the_home(pair)
    lost = second.client(shop.key).charge()
    checked(second.client(shop.key).post(f"/v1/payments/{redacted['id']}/redact"))
    checked(second.admin.http.delete(f"/v1/keys/{key_id(second, dismissed)}"))
    second.server.kill()
    pair.kafka.stop()
    first.launch()

    refused = first.promote(status=1)
    assert {record.home for record in pair.records()} == {second.root.name}
    accepted = first.promote("--accept-loss")

    for loss in refused["loss"] + accepted["loss"]:
        assert "stream_unreachable" in loss["why"]
        assert loss["since"] <= lost["created_at"] <= loss["until"]
    assert shop.read(kept) == kept
    assert come_back(pair) == (first, second)
    eventually(lambda: lost["id"] in void_cases(first))
    eventually(lambda: dismissed.http.get("/v1/balances").status_code == 401)
    shop.wait_for(redacted, redaction="completed")
    assert "Rosalind" not in readable(first)


@pytest.mark.long
def test_a_loss_that_the_successor_accepted_stays_frozen_and_its_tail_is_set_aside(pair):
    first, second = pair.settle()
    shop = first.merchant()
    pair.settle()
    second.links["peer"].cut()
    pair.kafka.stop()
    lost = shop.charge()
    first.server.kill()
    assert second.promote("--accept-loss")["loss"]
    pair.mend()
    later = second.client(shop.key).charge()
    eventually(lambda: not pair.is_exposed())
    second.server.kill()
    first.launch()

    assert "loss" not in first.promote()

    assert shop.read(later) == later
    assert first.json("region", "status", status=1)["frozen"]
    eventually(lambda: lost["id"] in void_cases(first))


@pytest.mark.long
def test_a_tail_that_the_successor_never_had_stays_when_its_stream_is_lost_too(pair):
    """The two logs then part before the place where the newest epoch begins."""
    first, second = pair.settle()
    shop = first.merchant()
    pair.settle()
    second.links["peer"].cut()
    pair.kafka.stop()
    kept, epoch = [shop.charge(), shop.charge()], first.epoch
    first.server.kill()
    second.promote("--accept-loss")
    lost = second.client(shop.key).charge()
    second.server.kill()
    first.launch()

    assert first.promote("--accept-loss")["loss"]

    assert [shop.read(payment) for payment in kept] == kept
    assert come_back(pair) == (first, second)
    eventually(lambda: lost["id"] in void_cases(first))
    # The successor may have recovered these payments from their webhooks. Only its writes are void.
    assert not void_cases(first, epoch)
    assert lost["id"] in void_cases(first, epoch + 1)
    assert [shop.read(payment) for payment in kept] == kept


@pytest.mark.long
def test_with_the_witness_lost_too_the_stream_still_tells_of_the_successor(pair):
    first, second = lose_the_home(pair)
    shop = second.merchant()
    payment = shop.charge()
    second.server.kill()
    first.sql("DELETE FROM counterfoil_witness.seats WHERE name ^@ %s", first.settings.installation)

    assert "region promote" in first.run("region", "pair", status=2).stderr
    assert "--home-is-off" in first.run("region", "promote", "--accept-loss", status=2).stderr
    assert first.promote("--home-is-off", "--accept-loss")["epoch"] == second.epoch + 1

    first.start()
    assert first.client(shop.key).read(payment) == payment


def test_a_home_that_has_moved_to_other_topics_is_not_taken_to_be_protected(pair):
    """The standby keeps up by asking the home, and its own topic looks drained."""
    home, standby = pair.settle()
    shop, file = home.merchant(), home.folder / "counterfoil.toml"
    kept = file.read_text()
    home.server.stop()
    with home.edit() as document:
        document["kafka"]["topic_prefix"] = "elsewhere"
    home.start()
    shop.charge()
    eventually(
        lambda: (
            [(record.report.released.position,) for record in pair.records()]
            == home.shards("position")
        )
    )
    pair.settle()
    status = home.json("region", "status", status=None)
    home.server.kill()
    file.write_text(kept)

    answer = standby.promote(status=None)

    assert {why for loss in answer.get("loss", ()) for why in loss["why"]} == {"gap"}
    assert any("kafka.inbound" in problem for problem in status["problems"])
