"""Promises P1 to P6 with real processes, judged by the simulation's model.

The tests look at one run, in the order that they stand in.
"""

import asyncio
import os
import random
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from devtools.simulation.model.judgement import judge
from tests.devtools.sandbox.process import SandboxProcess
from tests.infra.kafka.support import rows_in, without_repeats
from tests.launcher import LONG, launch
from tests.resilience.chaos import FAULTS, Chaos
from tests.resilience.shoppers import PROVIDERS, log_of
from tests.resilience.troubles import Database, Deployment
from tests.site import eventually

SEED = int(os.environ.get("COUNTERFOIL_TEST_SEED", "1"))
TROUBLES = [
    ["freeze_kafka"],
    ["kill_writer"],
    ["kill_postgresql"],
    ["freeze_writer"],
    ["kill_kafka", "kill_standby"],
    ["freeze_postgresql"],
]
MORE_TROUBLES = [
    ["kill_writer"],
    ["kill_forwarder"],
    ["freeze_forwarder", "freeze_standby", "freeze_postgresql"],
    ["freeze_kafka", "kill_writer", "kill_postgresql"],
    ["freeze_writer", "kill_postgresql"],
    ["freeze_kafka", "freeze_writer"],
    ["freeze_standby", "kill_writer"],
    ["kill_forwarder", "kill_writer", "kill_standby"],
]

pytestmark = [
    pytest.mark.timeout(2400 if LONG else 400),
    pytest.mark.skipif(not Path("/proc").is_dir(), reason="it finds PostgreSQL's children there"),
]


@pytest.fixture(scope="module")
def chaos(shared_kafka, tmp_path_factory):
    shared_kafka.start()
    root, troubles = tmp_path_factory.mktemp("chaos"), TROUBLES
    if LONG:
        troubles = TROUBLES + MORE_TROUBLES
        random.Random(SEED).shuffle(troubles)
    with (
        SandboxProcess() as sandbox,
        Database() as database,
        Deployment(root, sandbox, database, shared_kafka) as deployment,
    ):
        chaos = Chaos(deployment, SEED)
        asyncio.run(chaos.run(troubles, *((2_100, 32) if LONG else (100, 14))))
        yield chaos


def test_no_fault_kill_or_freeze_breaks_a_promise(chaos):
    began = time.monotonic()
    found, evidence = chaos.verdict()

    payments = [each for merchant in evidence.merchants.values() for each in merchant.payments]
    print(
        f"At rest after {time.monotonic() - began:.0f} s:", Counter(p["status"] for p in payments)
    )
    print("Requests:", Counter(call.status for call in chaos.calls), dict(chaos.suffered))
    print("Provider faults:", chaos.struck.total(), "Events:", len(evidence.log))
    assert found == []
    assert {payment["id"] for payment in payments} == chaos.acknowledged.keys()
    assert set(chaos.struck) == {(provider, fault) for provider in PROVIDERS for fault in FAULTS}
    assert any(payment["amount_refunded"] for payment in payments)


def test_the_providers_files_settle_it_all_and_a_rebuild_agrees(chaos):
    chaos.settle()
    found, evidence = chaos.verdict()
    chaos.site.run("replay")

    assert found == []
    assert judge(replace(evidence, rebuilt=chaos.merchants())) == []
    assert {row["pending"] for each in evidence.merchants.values() for row in each.balances} == {0}
    assert chaos.site.json("audit", "verify")["ok"]


def test_the_standby_and_the_stream_hold_the_whole_log(chaos):
    deployment = chaos.deployment
    hashes = [row["hash"] for row in log_of(chaos.site)]
    topics = {f["feed"]: f["topic"] for f in chaos.site.json("stream", "status")["feeds"]}
    deployment.settle()

    assert [row["hash"] for row in log_of(deployment.standby)][: len(hashes)] == hashes
    streamed = without_repeats(asyncio.run(rows_in(deployment.kafka, topics["events"])))
    # The built-in broker keeps only its last few megabytes.
    lost = 0 if deployment.kafka.is_apache else streamed[0].position - 1
    assert [row.hash for row in streamed][: len(hashes) - lost] == hashes[lost:]


def test_no_process_logged_an_error(chaos):
    assert [error for region in chaos.deployment.regions for error in region.errors()] == []


def test_the_model_convicts_a_service_that_resends_under_a_fresh_key(chaos):
    home, sandbox = chaos.site, chaos.sandbox
    for server in home.servers:
        server.kill()

    async def shop():
        async with chaos.shopping(clients=2, rest_seconds=0.5):
            await chaos.goes_on(2)

    command = ["tests.resilience.broken", "serve", "--dir", home.folder, "--port", home.port]
    with (home.root / "broken.log").open("wb") as log, launch(*command, stderr=log) as process:
        try:
            sandbox.delivery("gamma", paused=True)
            sandbox.fault("gamma", "drop_response", count=1)
            chaos.regions, chaos.providers = [home], ["gamma"]
            asyncio.run(shop())
            eventually(
                lambda: any(
                    promise == "P1" and "gamma made the charge" in detail
                    for promise, detail in judge(chaos.evidence())
                )
            )
        finally:
            process.kill()
