"""Captured, projected payments over HTTP against a bare FastAPI route."""

import argparse
import time
from statistics import median

from benchmarks.load import (
    bare_route,
    drive,
    is_captured,
    payment_requests,
    served_site,
    site_cpu,
)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    with bare_route() as bare_url, served_site() as site:
        shop = site.merchant(pricing={"percent": "2.9", "fixed": {"USD": 30}})
        requests = payment_requests(shop.key)
        drive(bare_url, requests, seconds=1)
        captured = drive(site.server.url, requests, seconds=2, is_good=is_captured).good
        ratios, tails = [], []
        for _ in range(options.rounds):
            site.sandbox.wait_for_webhooks("alpha", 120)
            time.sleep(2)
            bare = drive(bare_url, requests, seconds=options.seconds / 2)

            before, began = site_cpu(site), time.perf_counter()
            run = drive(site.server.url, requests, seconds=options.seconds, is_good=is_captured)
            # A read returns only once every acknowledged payment is projected.
            shop.balance()
            site.sandbox.wait_for_webhooks("alpha", 120)
            run.seconds = time.perf_counter() - began
            cpu = {name: spent - before[name] for name, spent in site_cpu(site).items()}

            captured += run.good
            ratios.append(run.rate / bare.rate)
            tails.append(run.percentile_ms(95))
            costs = ", ".join(f"{name} {1e6 * spent / run.good:.0f}" for name, spent in cpu.items())
            print(
                f"  bare {bare.rate:,.0f}/s; payments {run.rate:,.0f}/s, P95 {tails[-1]:.0f} ms, "
                f"{len(run.latencies) - run.good} not captured; CPU µs each: {costs}",
                flush=True,
            )

        charged = sum(charge["captured"] for charge in site.sandbox.charges("alpha"))
        ((booked,),) = site.sql("SELECT sum(captured) FROM payments")
        if not charged == booked >= 5000 * captured:
            raise RuntimeError(f"the sandbox charged {charged}, but {booked} is projected")
    print(f"  median ratio {median(ratios):.3f}, median P95 {median(tails):.0f} ms")
