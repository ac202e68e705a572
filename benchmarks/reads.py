"""Payment and balance reads over HTTP against a bare FastAPI route."""

import argparse
from collections import defaultdict
from statistics import median

from benchmarks.load import bare_route, drive
from benchmarks.seeding import seeded_site
from benchmarks.work import read, readings


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--payments", type=int, default=20_000)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    with bare_route() as bare_url, seeded_site(options.payments) as (site, keys):
        kinds, ratios = readings(site, keys, options.payments), defaultdict(list)
        read(site, kinds["payment"], 1)
        for _ in range(options.rounds):
            bare = drive(bare_url, kinds["payment"][0], seconds=options.seconds)
            shown = [f"bare {bare.rate:,.0f}/s"]
            for name, reading in kinds.items():
                run = read(site, reading, options.seconds)
                ratios[name].append(run.rate / bare.rate)
                shown.append(f"{name} {run.rate:,.0f}/s, P95 {run.percentile_ms(95):.0f} ms")
            print(f"  {'; '.join(shown)}", flush=True)
    print("  median ratios:", ", ".join(f"{k} {median(each):.2f}" for k, each in ratios.items()))
