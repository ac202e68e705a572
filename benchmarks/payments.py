"""Captured, projected payments over HTTP against a bare FastAPI route."""

import argparse
from statistics import median

from benchmarks.load import bare_route, drive, payment_requests, served_site
from benchmarks.work import PRICING, check_against_sandbox, describe, take_payments
from tests.site import Site

_SIZES = """
SELECT CASE WHEN schemaname = %s AND tablename LIKE 'inbox%%' THEN 'webhooks'
            WHEN schemaname = %s THEN 'log' ELSE 'read models' END,
       sum(pg_total_relation_size(format('%%I.%%I', schemaname, tablename)))::bigint
FROM pg_tables WHERE schemaname IN (%s, %s || '_read') GROUP BY 1
"""


def bytes_stored(site: Site) -> dict[str, int]:
    return dict(site.sql(_SIZES, *[site.schema] * 4))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    with bare_route() as bare_url, served_site() as site:
        keys = [site.merchant(pricing=PRICING).key]
        drive(bare_url, payment_requests(*keys), seconds=1)
        take_payments(site, keys, 2)
        ratios, tails, payments, before = [], [], 0, bytes_stored(site)
        for _ in range(options.rounds):
            bare = drive(bare_url, payment_requests(*keys), seconds=options.seconds / 2)
            run, cpu = take_payments(site, keys, options.seconds)
            payments += run.good
            ratios.append(run.rate / bare.rate)
            tails.append(run.percentile_ms(95))
            print(f"  bare {bare.rate:,.0f}/s; {describe(run, cpu)}", flush=True)
        check_against_sandbox(site)
        grown = {name: size - before[name] for name, size in bytes_stored(site).items()}
    sizes = ", ".join(f"{name} {size / payments:,.0f}" for name, size in sorted(grown.items()))
    print(f"  bytes stored for each, with indexes: {sizes}")
    print(f"  median ratio {median(ratios):.3f}, median P95 {median(tails):.0f} ms")
