"""Lines booked by `counterfoil reconcile`, against payments taken over HTTP.

Each size has a database with just its payments, and a file of which 99% of the lines match. Each
round imports that into a copy of the database, by the real command, with no service running. The
time includes the command's start and the read models.
"""

import argparse
import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from benchmarks.figures import report
from benchmarks.load import drive, is_captured, payment_requests, served_site
from benchmarks.seeding import facts_of, seed
from benchmarks.work import PRICING, describe, take_payments
from domain.merchants.pricing import Pricing
from infra.settings.installation import Installation
from tests.devtools.sandbox.process import SandboxProcess
from tests.site import COUNTERFOIL, Site, eventually

CONTRACT = Pricing(rate_ppm=22_000, fixed={"USD": 10})
HEADER = (
    "balance_transaction_id,created,currency,gross,fee,net,reporting_category,automatic_payout_id,"
    "source_id,payment_intent_id,payment_metadata[payment_id],payment_metadata[reference]\n"
)


def is_ours(number: int) -> bool:
    return number % 100 != 99


def write_file(path: Path, numbers: range) -> None:
    today = datetime.now(UTC).date()
    with path.open("w") as file:
        file.write(HEADER)
        for number in numbers:
            payment_id, amount, ref = facts_of(number)
            fee = CONTRACT.fee(amount, "USD")
            money = ",".join(
                f"{each // 100}.{each % 100:02}" for each in (amount, fee, amount - fee)
            )
            ours = f"{payment_id},{payment_id}-alpha-1" if is_ours(number) else ","
            file.write(
                f"txn_{ref},{today} 12:00:00,usd,{money},charge,po_{path.stem},"
                f"ch_{ref},pi_{ref},{ours}\n"
            )


def timed(arguments: list, count: int, plural: str) -> tuple[bytes, float]:
    """Runs a command that imports so many things. Returns its output, and the seconds it took."""
    began = time.perf_counter()
    with subprocess.Popen([*COUNTERFOIL, *arguments], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - began
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    cpu = (usage.ru_utime + usage.ru_stime) / count
    print(
        f"  {count:,} {plural} in {seconds:.1f} s, {count / seconds:,.0f}/s; "
        f"the command's CPU {1e6 * cpu:.0f} µs each; peak memory {megabytes:.0f} MB",
        flush=True,
    )
    return output, seconds


def importing(site: Site, path: Path) -> list:
    return ["reconcile", "--dir", site.folder, "--provider", "alpha", "--json", path]


def check_outcome(output: bytes, lines: int) -> None:
    outcome, ours = json.loads(output), sum(map(is_ours, range(lines)))
    if (outcome["matched"], outcome["case_count"]) != (ours, lines - ours):
        raise RuntimeError(f"{outcome['matched']} matched, with {outcome['case_count']} cases")


def import_seconds(seeded: Site, path: Path, lines: int, *, is_last: bool) -> float:
    """The last import of all needs no copy."""
    with copy.copy(seeded) as site:
        if not is_last:
            # A folder's high-water mark outlives it, so each copy has a name of its own.
            site.folder = site.root / f"copy-{time.time_ns()}"
            subprocess.run(["cp", "-a", seeded.folder, site.folder], check=True)
            os.sync()
        with Installation.load(site.folder).database():
            output, seconds = timed(importing(site, path), lines, "lines")
            check_outcome(output, lines)
            if site.sql("SELECT count(*) FROM unsettled") != [(0,)]:
                raise RuntimeError("some payments are left unsettled")
    shutil.rmtree(site.folder)
    return seconds


def with_a_service(path: Path, lines: int, seconds: float, connections: int) -> tuple[float, float]:
    """Returns the rate of payments alone, and the P95 of those taken during an import."""
    with served_site(lambda site: seed(site.folder, lines, is_ours)) as site:
        keys = [site.merchant(pricing=PRICING).key]
        take_payments(site, keys, 2)
        alone, cpu = take_payments(site, keys, seconds)
        print(f"  {describe(alone, cpu)}", flush=True)
        command, requests = [*COUNTERFOIL, *importing(site, path)], payment_requests(*keys)
        with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output) as job:
            eventually(lambda: site.sql("SELECT id FROM settlement_files"))
            live = drive(
                site.server.url,
                lambda: requests() if job.poll() is None else b"",
                connections=connections,
                is_good=is_captured,
            )
            output.seek(0)
            check_outcome(output.read(), lines)
    if live.good != len(live.latencies):
        raise RuntimeError(f"only {live.good} live payments were captured: {dict(live.statuses)}")
    print(
        f"  together: {lines / live.seconds:,.0f} lines/s, and {live.rate:,.0f} payments/s on "
        f"{connections} connections with a P95 of {live.percentile_ms(95):.0f} ms",
        flush=True,
    )
    return alone.rate, live.percentile_ms(95)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20_000, 100_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--largest-rounds", type=int, help="for the largest size, if fewer")
    parser.add_argument("--seconds", type=float, default=8, help="of payments alone, each round")
    parser.add_argument("--connections", type=int, default=16, help="paying during an import")
    options = parser.parse_args(argv)
    sizes = sorted(set(options.sizes))
    served, times = [], {size: [] for size in sizes}

    with tempfile.TemporaryDirectory() as folder:
        with SandboxProcess() as sandbox:
            site = Site(Path(folder), sandbox)
        path = site.root / "lines.csv"
        for start, size in zip([0, *sizes], sizes, strict=False):
            with Installation.load(site.folder).database():
                seed(site.folder, size, is_ours, start)
            write_file(path, range(size))
            is_largest = size == sizes[-1]
            for left in reversed(range((is_largest and options.largest_rounds) or options.rounds)):
                if not start:
                    served.append(with_a_service(path, size, options.seconds, options.connections))
                is_last = is_largest and not left
                times[size].append(import_seconds(site, path, size, is_last=is_last))

    rates, tails = zip(*served, strict=True)
    for size, rounds in times.items():
        # Only the smallest size has its rounds beside those of the payments.
        beside = rates if size == sizes[0] else [median(rates)] * len(rounds)
        ratios = [size / seconds / rate for seconds, rate in zip(rounds, beside, strict=True)]
        report(f"Lines booked for each payment taken, at {size:,} lines", ratios, at_least=4)
    if len(sizes) > 1:
        smaller, larger = sizes[-2:]
        report(
            f"Time for {larger:,} lines over that for {smaller:,}",
            [seconds / median(times[smaller]) for seconds in times[larger]],
            at_most=1.1 * larger / smaller,
        )
    report("P95 of payments during an import, in ms", tails, at_most=200)
