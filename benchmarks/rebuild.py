"""`counterfoil replay` against the time that it took to make the same payments over HTTP.

Each command is timed whole, from the start of its process, beside the idle service.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from statistics import median

from benchmarks.load import drive, is_captured, payment_requests, served_site, site_cpu
from benchmarks.work import PRICING
from tests.site import COUNTERFOIL, Site

# Linux counts resident memory in KiB, and macOS in bytes.
_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


def timed(site: Site, payments: int, *args: str) -> float:
    before, began = site_cpu(site)["PostgreSQL"], time.perf_counter()
    command = [*COUNTERFOIL, *args, "--json", "--dir", site.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if status or (events := json.loads(output)["events"]) < payments:
        raise RuntimeError(f"{' '.join(args)} failed: {output!r}")
    python, postgres = usage.ru_utime + usage.ru_stime, site_cpu(site)["PostgreSQL"] - before
    print(
        f"  {' '.join(args)}: {events:,} events in {seconds:.1f} s, "
        f"{usage.ru_maxrss / _PER_MB:.0f} MB; CPU µs a payment: "
        f"Python {1e6 * python / payments:.0f}, PostgreSQL {1e6 * postgres / payments:.0f}",
        flush=True,
    )
    return seconds


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--payments", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    with served_site() as site:
        shop = site.merchant(pricing=PRICING)
        before, began = site_cpu(site), time.perf_counter()
        requests = payment_requests(shop.key)
        drive(site.server.url, requests, count=options.payments, is_good=is_captured)
        # A read returns only once every acknowledged payment is projected.
        shop.balance()
        making = time.perf_counter() - began
        cpu = {name: spent - before[name] for name, spent in site_cpu(site).items()}
        site.sandbox.wait_for_webhooks("alpha", 600)
        ((payments,),) = site.sql("SELECT count(*) FROM payments WHERE status = 'captured'")
        if payments != options.payments:
            raise RuntimeError(f"only {payments} payments were captured")
        costs = ", ".join(f"{name} {1e6 * spent / payments:.0f}" for name, spent in cpu.items())
        print(f"  HTTP: {payments:,} payments in {making:.1f} s; CPU µs each: {costs}", flush=True)

        rebuilding = median(timed(site, payments, "replay") for _ in range(options.rounds))
        # It fails unless the rebuilt tables are right.
        timed(site, payments, "audit", "verify")
    print(f"  median ratio {rebuilding / making:.3f}")
