"""Replays and checks beside a service that is taking payments."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from finance.audit.shard import verify_shards
from infra.postgres.database import Database
from infra.projector.rebuild import rebuild
from tests.finance.audit.support import outcome, start
from tests.site import eventually


@contextmanager
def shoppers(site, count=2):
    """Each pays and reads, and must at once see all that it has been told is captured."""
    stop, rounds = threading.Event(), []

    def shop_until_stopped(shop):
        captured = 0
        while not stop.wait(0.02):
            payment = shop.pay(100)
            if payment["status"] != "captured":
                shop.wait_for(payment, "captured")
            captured += 100
            assert shop.balance() == (captured, 0, 0)
            assert shop.read(payment)["status"] == "captured"
            rounds.append(1)

    with ThreadPoolExecutor(count) as threads:
        running = [threads.submit(shop_until_stopped, site.merchant()) for _ in range(count)]
        try:
            eventually(lambda: rounds)
            yield rounds
        finally:
            stop.set()
    for each in running:
        each.result()


def metric(site, name):
    lines = site.admin.http.get("/metrics").text.splitlines()
    values = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return float(values[f'counterfoil_self_check_{name}{{shard="0"}}'])


async def test_swaps_fail_no_request_and_no_check_raises_a_false_alarm(new_site, postgres):
    site = new_site
    # As if the last pass were long ago, so that one runs through all of this.
    site.sql("INSERT INTO self_check_progress VALUES (true, %s)", json.dumps({"resting_since": 0}))
    server = site.serve()
    database = Database(postgres, site.schema)
    with shoppers(site) as rounds:
        # Killed with its tables filled, while a reader holds its swap off.
        with site.connect() as reader, reader.transaction():
            reader.execute("LOCK checkpoint IN ROW SHARE MODE")
            with start(site, "replay") as killed:
                try:
                    assert any(b"swap_waiting" in line for line in killed.stderr)
                finally:
                    killed.kill()
        commands = [start(site, "replay"), start(site, "replay"), start(site, "audit", "verify")]
        while any(command.poll() is None for command in commands):
            assert (await verify_shards([database])).problems == []
        *replays, audit = map(outcome, commands)
        assert all(each["swapped"] for each in replays) and audit["ok"]
        before = len(rounds)
        for _ in range(3):
            await rebuild(database)
        assert len(rounds) > before

    assert (await verify_shards([database])).problems == []
    assert (metric(site, "problems"), server.errors()) == (0, [])
    assert metric(site, "busy_seconds_total") > 0

    eventually(lambda: metric(site, "lag_events") == 0)
    shop = site.merchant()
    shop.charge(100)
    site.sql("UPDATE account_totals SET amount = 0 WHERE book = %s AND amount > 0", shop.id)
    shop.charge(100)
    eventually(lambda: metric(site, "problems"))
    assert shop.id in server.errors()[0]
    assert server.is_ready()
