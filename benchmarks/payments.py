"""Captured, projected payments over HTTP against a bare FastAPI route."""

import argparse

from benchmarks.figures import report
from benchmarks.load import bare_route, drive, payment_requests, process_cpu, served_site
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
        ratios, tails, sizes = [], [], []
        for _ in range(options.rounds):
            bare = drive(bare_url, payment_requests(*keys), seconds=options.seconds / 2)
            stored, spent = bytes_stored(site), process_cpu(site)
            run, cpu = take_payments(site, keys, options.seconds)
            spent = [now - then for then, now in zip(spent, process_cpu(site), strict=True)]
            grown = {name: (n - stored[name]) / run.good for name, n in bytes_stored(site).items()}
            ratios.append(run.rate / bare.rate)
            tails.append(run.percentile_ms(95))
            sizes.append(sum(grown.values()))
            shares = ", ".join(f"{each / sum(spent):.0%}" for each in spent)
            parts = ", ".join(f"{name} {size:,.0f}" for name, size in sorted(grown.items()))
            print(f"  bare {bare.rate:,.0f}/s; {describe(run, cpu)}")
            print(f"    serve's processes: {shares}; bytes each: {parts}", flush=True)
        check_against_sandbox(site)
    report("payments over HTTP against the bare route", ratios, at_least=0.16)
    report("their P95, ms", tails, at_most=200)
    report("bytes stored for each, with indexes", sizes, at_most=5_000)
