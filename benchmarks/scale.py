"""Writes, reads and restart with many payments stored against a tenth as many.

Two installations take turns. Only the one that is being measured is serving, and its turn ends
with a kill.
"""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.console import time_pages
from benchmarks.scrape import time_scrapes
from benchmarks.seeding import facts_of, seeded_site
from benchmarks.work import Reading, check_against_sandbox, read, readings, take_payments
from tests.site import Site


def memory_mb(site: Site) -> float:
    """The peaks of all its processes, so pages that they share count for each. Linux only."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in site.server.pids)
    return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024


def measure(site: Site, keys: list[str], kinds: dict[str, Reading], seconds: float) -> dict:
    """Each figure is a cost, so more is worse."""
    began = time.perf_counter()
    site.serve()
    site.client(keys[0]).charge()
    costs = {"restart to a captured payment, ms": 1e3 * (time.perf_counter() - began)}
    run, _ = take_payments(site, keys, 2 * seconds)
    costs["payment taken, µs"] = 1e6 / run.rate
    for name, reading in kinds.items():
        costs[f"{name} read, µs"] = 1e6 / read(site, reading, seconds).rate
    costs["memory of serve, MB"] = memory_mb(site)
    site.server.kill()
    return costs


def compare(seeded: dict[int, tuple[Site, dict[str, str]]], seconds: float, rounds: int) -> None:
    sites = {}
    for count, (site, keys) in seeded.items():
        # As a store that has grown over time would be, and not just after a bulk load.
        site.sql("VACUUM ANALYZE")
        site.sql("CHECKPOINT")
        sites[count] = (site, list(keys.values()), readings(site, keys, count))
    costs = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for count, each in sites.items():
            measured = measure(*each, seconds)
            print(f"  {count:>9,}: {', '.join(f'{n:,.0f}' for n in measured.values())}")
            for name, cost in measured.items():
                costs[name][count].append(cost)
    for name, by_count in costs.items():
        small, large = map(median, by_count.values())
        print(f"  {name}: {small:,.0f} and {large:,.0f}, {large / small:.2f} times", flush=True)
    for count, (site, *_) in sites.items():
        check_against_sandbox(site, seeded=sum(facts_of(n)[1] for n in range(count)))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=100_000)
    parser.add_argument("--large", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    with ExitStack() as stack:
        seeded = {}
        for count in (options.small, options.large):
            site, _ = seeded[count] = stack.enter_context(seeded_site(count))
            site.server.stop()
        compare(seeded, options.seconds, options.rounds)
        site.serve()
        time_pages(site)
        time_scrapes(site)
