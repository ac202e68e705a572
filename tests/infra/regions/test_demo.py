"""`demo --regions` as it is documented, with the default lease."""

import asyncio
import json
import os
import signal
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from infra.postgres.cluster import processes
from tests.devtools.sandbox.process import SandboxProcess
from tests.infra.regions.load import Load
from tests.infra.regions.pair import Region
from tests.site import COUNTERFOIL, payment_body


class RunningSandbox(SandboxProcess):
    def __init__(self, url):
        self.url = url
        self._http = httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60)
        self.providers = {each["name"]: each for each in self.get("providers")["data"]}


@pytest.fixture
def demo(tmp_path):
    command = [*COUNTERFOIL, "demo", "--regions", "--dir", tmp_path / "demo"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())
            assert process.poll() is None
        finally:
            process.terminate()
    assert process.returncode == 0
    assert list(tmp_path.glob("demo/[sw]*/**/postmaster.pid")) == []


async def test_a_home_killed_with_its_database_loses_nothing_and_its_lease_is_waited_out(demo):
    sandbox = RunningSandbox(demo["sandbox_url"])
    home, standby = (
        Region(Path(each["dir"]), sandbox, demo["admin_key"], urlsplit(each["url"]).port)
        for each in (demo["home"], demo["standby"])
    )
    load = Load(home, [home, standby])
    at_standby = standby.client(load.shop.key)
    database = processes.named(home.sql("SHOW cluster_name")[0][0])

    async with load.running():
        await load.goes_on()
        ((lease_end,),) = home.sql("SELECT region_until FROM shard")
        os.killpg(demo["home"]["pid"], signal.SIGKILL)
        processes.send([*database.postmasters, *database.children], signal.SIGKILL)
        refused = at_standby.post("/v1/payments", payment_body())
        read = at_standby.http.get("/v1/balances")
        began = time.monotonic()
        promoted = await asyncio.to_thread(standby.promote)
        seconds = time.monotonic() - began
        load.site = standby

    print(f"promoted in {seconds:.1f} s; {len(load.acknowledged)} payments")
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert read.status_code == 200
    assert float(read.headers["Counterfoil-Lag-Seconds"]) > 0
    assert promoted == standby.promote() == {"epoch": 2}
    assert standby.sql("SELECT to_timestamp(at / 1e6) > %s FROM cuts", lease_end) == [(True,)]
    assert standby.json("audit", "verify")["ok"]
    assert '"level": "error"' not in (standby.folder / "serve.log").read_text()
