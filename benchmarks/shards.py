"""The CPU time of a payment's whole life over 1, 2, 4 and 8 shards, with a process for each.

Payments come over HTTP for merchants in every shard, with the same number of connections for each
shard. Their webhooks are processed, the sandbox's settlement file is reconciled, and each merchant
requests a payout. `serve`, PostgreSQL and the `reconcile` command are counted.
"""

import argparse
import json
import resource
from statistics import mean
from typing import NamedTuple

from benchmarks.figures import report
from benchmarks.load import drive, payment_requests, process_cpu, served_site, site_cpu
from benchmarks.work import PRICING, wait_until_processed
from tests.site import Client, Site, checked

MERCHANTS = 16


class Cost(NamedTuple):
    """CPU seconds for each payment."""

    serve: list[float]
    database: float
    importer: float

    @property
    def total(self) -> float:
        return sum(self.serve) + self.database + self.importer

    @property
    def busiest_over_mean(self) -> float:
        return max(self.serve) / mean(self.serve)


def _spent(site: Site) -> list[float]:
    commands = resource.getrusage(resource.RUSAGE_CHILDREN)
    return [*process_cpu(site), site_cpu(site)["PostgreSQL"], commands.ru_utime + commands.ru_stime]


def _live(site: Site, shops: list[Client], count: int, connections: int) -> None:
    requests = payment_requests(*(shop.key for shop in shops))
    # Hundreds of connections saturate two cores, so a few payments are answered as pending. Their
    # settlement lines show that they were captured.
    run = drive(site.server.url, requests, count=count, connections=connections)
    if run.good != count:
        raise RuntimeError(f"{run.good} of {count} were taken: {dict(run.statuses)}")
    site.sandbox.wait_for_webhooks("alpha", 120)
    wait_until_processed(site)
    file = site.root / "settlement.csv"
    file.write_text(site.sandbox.settle("alpha"))
    imported = json.loads(site.run("reconcile", "--provider", "alpha", "--json", file).stdout)
    if imported["matched"] != count:
        raise RuntimeError(f"{imported['matched']} of {count} lines matched")
    for shop in shops:
        pending, available, _ = shop.balance()
        if pending:
            raise RuntimeError("a merchant's money is still pending")
        checked(shop.post("/v1/payouts", {"amount": available, "currency": "USD"}))


def measure(shards: int, count: int, connections: int) -> Cost:
    def prepare(site: Site) -> None:
        with site.edit() as settings:
            settings["processes"] = shards
            settings["database"]["more_shards"] = [{}] * (shards - 1)

    with served_site(prepare) as site:
        shops = [site.merchant(pricing=PRICING, shard=n % shards) for n in range(MERCHANTS)]
        _live(site, shops, count // 10, connections * shards)
        before = _spent(site)
        _live(site, shops, count, connections * shards)
        *serve, database, importer = (
            (now - then) / count for then, now in zip(before, _spent(site), strict=True)
        )
    cost = Cost(serve, database, importer)
    print(
        f"  {shards} shards: {1e6 * cost.total:,.0f} µs each, of which PostgreSQL "
        f"{1e6 * database:.0f}, reconcile {1e6 * importer:.0f}, and serve's processes "
        + " + ".join(f"{1e6 * each:.0f}" for each in serve),
        flush=True,
    )
    return cost


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--payments", type=int, default=4_000)
    parser.add_argument("--connections", type=int, default=64, help="for each shard")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    rounds = [
        [measure(shards, options.payments, options.connections) for shards in options.shards]
        for _ in range(options.rounds)
    ]
    fewest = options.shards[0]
    for index, shards in enumerate(options.shards):
        costs = [each[index] for each in rounds]
        report(f"CPU µs for a payment's life on {shards} shards", [1e6 * x.total for x in costs])
        if index:
            ratios = [each[index].total / each[0].total for each in rounds]
            report(f"That against {fewest}", ratios, at_most=1.15)
            spreads = [each.busiest_over_mean for each in costs]
            report("Its busiest process against the mean", spreads, at_most=1.3)
