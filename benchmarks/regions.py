"""Protected regions against one region, at 20 ms between them, and the time of a promotion.

Each round has installations of its own, so that no idle pair slows the single region down.

The sandbox sends 16 webhooks at a time, and in a pair each waits for the other region. They
therefore fall behind the payments, so the rate is also given with the time that they take to end.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import report
from benchmarks.load import cpu_seconds, drive, is_captured, payment_requests
from benchmarks.work import PRICING, check_against_sandbox, describe
from infra.postgres.cluster.users import private_cluster
from infra.settings.installation import keep_secret
from infra.settings.region import RegionSettings
from tests.devtools.sandbox.process import SandboxProcess
from tests.infra.kafka.kafka import BuiltInBroker
from tests.infra.regions.pair import Pair, Region
from tests.site import COUNTERFOIL, Site, eventually


class Rates(NamedTuple):
    answered: float
    finished: float
    """Until the webhooks are stored and everything is projected, in each region."""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--connections", type=int, default=256)
    parser.add_argument("--round-trip-ms", type=int, default=20)
    parser.add_argument("--forwarded", action="store_true", help="also pay through the standby")
    options = parser.parse_args(argv)

    answered, finished, promotions = [], [], []
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        near, far = (stack.enter_context(private_cluster(root / name)) for name in ("near", "far"))
        parts = {
            "PostgreSQL": _postmaster(root / "near"),
            "standby's PostgreSQL": _postmaster(root / "far"),
        }
        for number in range(options.rounds):
            (folder := root / str(number)).mkdir()
            with SandboxProcess() as sandbox, Site(folder, sandbox, near) as site:
                url = site.serve().url
                single = _measure("one region", url, site, parts, options)
            paired, seconds = _paired_round(folder, near, far, parts, options)
            answered.append(paired.answered / single.answered)
            finished.append(paired.finished / single.finished)
            promotions.append(seconds)
    report("Protected regions against one region", answered, at_least=0.7)
    report("The same until the last webhook is in both regions", finished)
    report("Seconds from killing the home until it is replaced", promotions, at_most=5)


def _paired_round(folder, near, far, parts, options) -> tuple[Rates, float]:
    """The rates of payments, and the seconds that a promotion then takes."""
    with ExitStack() as stack:
        sandbox, kafka = stack.enter_context(SandboxProcess()), BuiltInBroker()
        stack.callback(kafka.close)
        delay, lease = options.round_trip_ms / 2e3, RegionSettings().lease_seconds
        pair = Pair(folder, sandbox, near, kafka, delay=delay, lease_seconds=lease)
        stack.enter_context(pair)
        keep_secret(pair.second.folder, "database_url", far)
        kafka._tell(f"delay {options.round_trip_ms}")
        home, standby = pair.start()
        parts = parts | {"standby's serve": standby.server.process.pid, "Kafka": kafka.process.pid}

        def catch_up() -> None:
            (written,) = home.shards("position, parcel")
            query = "SELECT checkpoint.position, parcel FROM checkpoint, region"
            eventually(lambda: all(map(int.__ge__, standby.sql(query)[0], written)))

        told = len(home.server.log.read_text())
        rates = _measure("protected", home.url, home, parts, options, catch_up)
        if options.forwarded:
            _measure("protected, forwarded", standby.url, home, parts, options, catch_up)
        if "region_exposed" in home.server.log.read_text()[told:]:
            raise RuntimeError("the home went on without Kafka, so this was not protected mode")
        return rates, _fail_over(home, standby)


def _fail_over(home: Region, standby: Region) -> float:
    """Timed from the kill until `region promote`, which is started at once, has ended."""
    shop = standby.client(home.merchant(pricing=PRICING).key)
    drive(home.url, payment_requests(shop.key), count=200)
    began = time.perf_counter()
    home.server.kill()
    command = [*COUNTERFOIL, "region", "promote", "--dir", standby.folder]
    subprocess.run(command, check=True, capture_output=True)
    seconds = time.perf_counter() - began
    shop.pay()
    paid = time.perf_counter() - began
    print(f"  promoted after {seconds:.1f} s, first payment after {paid:.1f} s", flush=True)
    return seconds


def _postmaster(folder: Path) -> int:
    return int(next(folder.glob("**/postmaster.pid")).read_text().split()[0])


def _measure(name, url, site, parts, options, catch_up: Callable[[], None] = lambda: None) -> Rates:
    """CPU is counted until everything has finished."""
    shop = site.merchant(pricing=PRICING)
    requests = payment_requests(shop.key)
    parts = {"serve": site.server.process.pid, **parts, "sandbox": site.sandbox.process.pid}

    def load(seconds):
        began = time.perf_counter()
        run = drive(
            url, requests, seconds=seconds, connections=options.connections, is_good=is_captured
        )
        site.sandbox.wait_for_webhooks("alpha", 120)
        shop.balance()
        catch_up()
        return run, run.good / (time.perf_counter() - began)

    load(1)
    before = {part: cpu_seconds(pid) for part, pid in parts.items()}
    run, finished = load(options.seconds)
    cpu = {part: cpu_seconds(pid) - before[part] for part, pid in parts.items()}
    print(f"  {name}: {describe(run, cpu)}; {finished:,.0f}/s to the end", flush=True)
    check_against_sandbox(site)
    return Rates(run.rate, finished)
