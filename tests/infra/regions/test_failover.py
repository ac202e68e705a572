"""P1, P2 and P4 in protected mode: real processes under load, judged by the sandbox's books.

The tests share one pair of regions, with two shards. Each takes whichever is then the home. They
share one `Load` too, since the model takes any other charge in the sandbox for a lost payment.
"""

import asyncio
import signal
from contextlib import ExitStack

import psycopg
import pytest

from tests.infra.regions.load import Load
from tests.infra.regions.pair import soon
from tests.site import checked, payment_body


@pytest.fixture(scope="module")
def shared(new_pair):
    pair = new_pair(shards=2)
    home, _ = pair.start()
    return pair, Load(home, pair.regions)


@pytest.fixture
def pair(shared):
    pair, _ = shared
    yield pair
    pair.mend()
    assert [error for region in pair.regions for error in region.errors()] == []


@pytest.fixture
def load(shared, pair):
    _, load = shared
    load.site, _ = pair.settle()
    load.regions = pair.regions
    return load


def epoch_of(region):
    return region.shards("region.epoch")[0][0]


def tails(region, epoch):
    query = "SELECT obj_description(oid)::json FROM pg_namespace WHERE nspname LIKE %s"
    return [tail for (tail,) in region.sql(query, f"{region.schema}%_epoch_{epoch}")]


async def test_a_frozen_home_is_replaced_and_thaws_into_a_standby(pair, load):
    home, standby = pair.settle()
    epoch = epoch_of(home)
    async with load.running():
        home.signal(signal.SIGSTOP)
        refused = standby.client(load.shop.key).post("/v1/payments", payment_body())
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")

        assert await asyncio.to_thread(standby.promote) == {"epoch": epoch + 1}
        load.site, load.regions = standby, [standby]
        await load.goes_on()
        load.regions = pair.regions
        home.signal(signal.SIGCONT)

    assert pair.settle() == (standby, home)
    assert not any(tail["may_have_been_acknowledged"] for tail in tails(home, epoch))
    assert standby.sql("SELECT id FROM cases WHERE kind = 'void_write' AND is_open") == []


async def test_a_home_that_is_cut_off_stops_by_itself_though_clients_reach_it(pair, load):
    """It can still publish, so only its lease keeps it from acknowledging."""
    home, standby = pair.settle()
    epoch = epoch_of(home)
    async with load.running():
        for link in (*home.links.values(), standby.links["peer"]):
            link.cut()
        assert await asyncio.to_thread(standby.promote) == {"epoch": epoch + 1}
        load.site = standby
        written = home.shards("position")

        old = home.client(load.shop.key)
        assert old.post("/v1/payments", payment_body()).status_code == 503
        assert old.http.get("/v1/balances").status_code == 503
        with pytest.raises(psycopg.Error, match="does not hold the lease"):
            home.sql("UPDATE shard SET position = position + 1")
        await load.goes_on()
        assert (home.role, home.shards("position")) == ("home", written)
        for link in (*home.links.values(), standby.links["peer"]):
            link.mend()

    assert pair.settle() == (standby, home)


async def test_a_promotion_that_freezes_half_way_is_finished_by_another_and_then_stops(pair, load):
    home, standby = pair.settle()
    epoch = epoch_of(home)
    waiting = "SELECT pid FROM pg_locks WHERE relation = 'cuts'::regclass AND NOT granted"
    async with load.running():
        home.server.kill()
        with ExitStack() as stack:
            # The first shard goes last, and stays in its transaction while `cuts` is locked.
            with standby.connect() as holding, holding.transaction():
                holding.execute("LOCK cuts IN EXCLUSIVE MODE")
                frozen = stack.enter_context(standby.launch_command("region", "promote"))
                stack.callback(frozen.kill)
                await soon(lambda: standby.sql(waiting))
                frozen.send_signal(signal.SIGSTOP)
            assert standby.shards("role") == [("standby",), ("home",)]
            refused = standby.client(load.shop.key).post("/v1/payments", payment_body())
            assert refused.status_code == 503

            assert await asyncio.to_thread(standby.promote) == {"epoch": epoch + 1}
            load.site = standby
            frozen.send_signal(signal.SIGCONT)
            assert await asyncio.to_thread(frozen.wait, 60) == 2
        await asyncio.to_thread(home.start)

    assert pair.settle() == (standby, home)
    assert epoch_of(standby) == epoch + 1


@pytest.mark.long
async def test_the_first_home_recovers_from_the_stream_all_that_its_lost_successor_did(pair, load):
    first, second = pair.settle()
    epoch, pause = epoch_of(first), ("beta", "comparison", "--why", "test")
    async with load.running():
        first.server.kill()
        await asyncio.to_thread(second.promote)
        load.site = second
        await load.goes_on()
        dismissed = second.merchant()
        (key,) = second.admin.get("/v1/keys", merchant_id=dismissed.id)["data"]
        checked(second.admin.http.delete(f"/v1/keys/{key['id']}"))
        await asyncio.to_thread(second.run, "webhooks", "pause", *pause)
        second.server.kill()
        await asyncio.to_thread(first.launch)

        assert await asyncio.to_thread(first.promote) == {"epoch": epoch + 2}
        load.site = first
        await asyncio.to_thread(second.launch)

    assert first.client(dismissed.key).http.get("/v1/balances").status_code == 401
    assert first.sql("DELETE FROM inbox_pauses RETURNING *") == [pause[:2]]
    assert pair.settle() == (first, second)
    assert first.sql("SELECT id FROM cases WHERE kind = 'void_write' AND is_open") == []
    assert second.json("region", "compare")["differences"] == []
    assert all(region.json("audit", "verify")["ok"] for region in pair.regions)


async def test_a_planned_switchover_needs_no_kafka_and_waits_for_no_lease(pair, load, monkeypatch):
    # On a busy machine the command would take a slow home for a lost one.
    monkeypatch.setenv("COUNTERFOIL_REGION__PEER_WAIT_SECONDS", "20")
    home, standby = pair.settle()
    epoch = epoch_of(home)
    async with load.running():
        pair.kafka.freeze()
        await soon(pair.is_exposed)
        await load.goes_on()
        home.sql(
            "INSERT INTO fraud_checks (at, amount, id, currency, card, details)"
            " VALUES (9e18, 1, 'check', 'USD', 'card', 'sealed')"
        )
        done = await asyncio.to_thread(standby.run, "region", "promote")
        load.site = standby
        pair.kafka.start()

    assert "Nothing that was acknowledged will be lost" in done.stderr
    assert "Waiting" not in done.stderr
    assert pair.settle() == (standby, home)
    assert epoch_of(standby) == epoch + 1
    assert tails(home, epoch) == []
    assert home.sql("SELECT details FROM fraud_checks") == []


@pytest.mark.long
async def test_payments_outlast_the_witness_then_kafka_then_the_standby_with_kafka(pair, load):
    home, standby = pair.settle()
    load.regions = [home]
    async with load.running():
        home.links["witness"].cut()
        await asyncio.sleep(1.5 * home.settings.region.lease_seconds)
        await load.goes_on()
        home.links["witness"].mend()

        pair.kafka.freeze()
        await soon(pair.is_exposed)
        await load.goes_on()
        pair.kafka.start()
        await soon(lambda: not pair.is_exposed())

        standby.server.kill()
        pair.kafka.freeze()
        await soon(pair.is_exposed)
        await asyncio.sleep(home.settings.region.lease_seconds)
        await load.goes_on()
        pair.kafka.start()
        await asyncio.to_thread(standby.start)

    assert pair.settle() == (home, standby)
    assert standby.json("region", "compare")["differences"] == []
