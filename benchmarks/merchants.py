"""Payments over HTTP for one hot merchant against the same spread over many."""

import argparse
from statistics import median

from benchmarks.load import served_site
from benchmarks.work import PRICING, check_against_sandbox, describe, take_payments
from tests.site import checked


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--merchants", type=int, default=1_000)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args(argv)

    with served_site() as site:
        admin, shop = site.admin, {"name": "Shop", "pricing": PRICING}
        keys = [
            checked(admin.post("/v1/merchants", shop))["api_key"] for _ in range(options.merchants)
        ]
        take_payments(site, keys, 4)
        ratios = []
        for number in range(options.rounds):
            rates = {}
            # Neither always goes first, since the machine's speed drifts.
            for some in (keys, keys[:1]) if number % 2 else (keys[:1], keys):
                run, cpu = take_payments(site, some, options.seconds)
                rates[len(some)] = run.rate
                print(f"  {len(some):>5,}: {describe(run, cpu)}", flush=True)
            ratios.append(rates[len(keys)] / rates[1])
        check_against_sandbox(site)
    print(f"  median ratio of many to one {median(ratios):.2f}")
