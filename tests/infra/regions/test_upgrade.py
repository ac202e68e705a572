"""A pair that runs the last release's own code is upgraded one region at a time, under load."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from domain.recovery.regions import Renewal
from infra.regions.peer import dump
from infra.settings.installation import Installation
from tests import launcher, site
from tests.devtools.sandbox.process import SandboxProcess
from tests.infra.regions import release
from tests.infra.regions.load import Load
from tests.infra.regions.pair import Pair, Region, soon
from tests.resilience.shoppers import PRICING

PAUSED = ("alpha", "payment_intent.succeeded")


class LoadAcrossReleases(Load):
    def evidence(self):
        """The last release had no rolling reserve, and its balances show none."""
        for call in self.calls:
            if call.kind == "get_balances":
                for row in call.answer.get("data", ()):
                    row.setdefault("held", 0)
        return super().evidence()


@pytest.fixture(scope="module")
def launch_released(tmp_path_factory):
    return release.unpack(tmp_path_factory.mktemp("release"))


@pytest.fixture
def upgraded(launch_released, monkeypatch):
    """The folders whose programs run this release."""
    folders, launch_current = set(), launcher.launch

    def launch(*arguments, **options):
        is_current = folders.intersection(arguments)
        return (launch_current if is_current else launch_released)(*arguments, **options)

    for module in (launcher, site):
        monkeypatch.setattr(module, "launch", launch)
    return folders


@pytest.fixture
def pair(upgraded, postgres, kafka, tmp_path):
    # Nothing here waits these out, and on a busy machine a slow region must not count as lost.
    settings = {"shards": 2, "lease_seconds": 60, "peer_wait_seconds": 30}
    with SandboxProcess() as sandbox, Pair(tmp_path, sandbox, postgres, kafka, **settings) as pair:
        # The last release's settings do not know of several captures.
        sandbox.post("gamma/account", multiple_partial_captures=False)
        with ThreadPoolExecutor() as threads:
            list(threads.map(Region.start, pair.regions))
        pair.settle()
        for region in pair.regions:
            assert region.sql("SELECT max(number) FROM migrations") == [(15,)]
        yield pair


@pytest.fixture
def load(pair):
    """Its merchant is in the second shard, whose webhooks that release kept in the first."""
    shop = pair.first.merchant(pricing=PRICING, shard=1)
    return LoadAcrossReleases(pair.first, [pair.first], shop)


async def upgrade(region, upgraded, meanwhile=None):
    await asyncio.to_thread(region.server.stop)
    if meanwhile:
        await meanwhile(10)
    upgraded.add(region.folder)
    await asyncio.to_thread(region.start)


def unsigned_calls_taken(region):
    key = Installation.load(region.folder).key("regions").hex()
    headers = {"counterfoil-region-key": key, "counterfoil-region-domain": "default"}
    calls = {"state": {}, "tables": {"shard": 0}, "step_down": {"epoch": 0}}
    calls["renew"] = {"shard": 0, "renewal": Renewal(0, "", 0)}
    with httpx.Client(base_url=region.url, headers=headers, trust_env=False, timeout=60) as http:
        answers = {n: http.post(f"/region/{n}", content=dump(body)) for n, body in calls.items()}
        endless = {"shard": 0, "renewal": Renewal(0, "", 10**15)}
        assert http.post("/region/renew", content=dump(endless)).status_code == 409
    assert {answer.status_code for answer in answers.values()} <= {200, 409}
    return [name for name, answer in answers.items() if answer.is_success]


def webhooks(region):
    """The state of each, whichever shard has it."""
    schemas = map(region.settings.database.schema_of, range(2))
    query = " UNION ALL ".join(f"SELECT provider, id, state FROM {each}.inbox" for each in schemas)
    return {(provider, name): state for provider, name, state in region.sql(query)}


def assert_upgraded(pair):
    _, standby = pair.settle()
    assert standby.json("region", "compare")["differences"] == []
    for region in pair.regions:
        assert region.json("audit", "verify")["ok"]
        assert unsigned_calls_taken(region) == []
        assert region.sql("SELECT other_is_earlier FROM region") == [(False,)]
        assert region.server.errors() == []


async def test_the_standby_is_upgraded_and_promoted_and_then_the_old_home(pair, load, upgraded):
    home, standby = pair.regions
    home.sql("INSERT INTO inbox_pauses VALUES (%s, %s)", *PAUSED)
    async with load.running():
        await upgrade(standby, upgraded, meanwhile=load.goes_on)
        await asyncio.to_thread(pair.settle)
        await soon(lambda: standby.sql("SELECT renewals FROM region") > [(0,)])
        assert await asyncio.to_thread(unsigned_calls_taken, standby) == ["renew"]
        load.regions = [standby]
        await load.goes_on(10)
        await soon(lambda: "paused" in webhooks(home).values())
        acknowledged = webhooks(home)

        assert await asyncio.to_thread(standby.promote) == {"epoch": 2}
        load.site = standby
        await soon(lambda: unsigned_calls_taken(standby) == [])
        await asyncio.to_thread(standby.run, "webhooks", "resume", *PAUSED, "--why", "upgraded")
        await upgrade(home, upgraded, meanwhile=load.goes_on)
        load.regions = pair.regions

    await soon(
        lambda: {webhooks(standby).get(each) for each in acknowledged} <= {"done", "ignored"}
    )
    assert pair.settle() == (standby, home)
    assert_upgraded(pair)


@pytest.mark.long
async def test_the_home_is_upgraded_first_and_the_standby_waits_unharmed(pair, load, upgraded):
    home, standby = pair.regions
    async with load.running():
        await upgrade(home, upgraded)
        await load.goes_on()
        await soon(lambda: "Upgrade this region too" in standby.server.log.read_text())
        assert await asyncio.to_thread(unsigned_calls_taken, home) == []
        await upgrade(standby, upgraded, meanwhile=load.goes_on)
        await asyncio.to_thread(pair.settle)
        acknowledged = webhooks(home)

        assert await asyncio.to_thread(standby.promote) == {"epoch": 2}
        load.site, load.regions = standby, pair.regions

    assert acknowledged.keys() <= webhooks(standby).keys()
    assert_upgraded(pair)
