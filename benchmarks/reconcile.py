"""`counterfoil reconcile` on a small and a large file, 99% of whose lines match.

Payments for both files are seeded once, through the writer, and projected by a rebuild. Each file
is then imported by the real command, with no service running, until its read models have caught up.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.seeding import facts_of, seed
from domain.merchants.pricing import Pricing
from infra.settings.installation import Installation
from tests.devtools.sandbox.process import SandboxProcess
from tests.site import COUNTERFOIL, Site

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


def reconcile(site: Site, numbers: range) -> float:
    path = site.root / f"from{numbers.start}.csv"
    write_file(path, numbers)
    arguments = ["reconcile", "--dir", site.folder, "--provider", "alpha", "--json", path]
    output, seconds = timed(arguments, len(numbers), "lines")
    outcome, ours = json.loads(output), sum(map(is_ours, numbers))
    if (outcome["matched"], outcome["case_count"]) != (ours, len(numbers) - ours):
        raise RuntimeError(f"{outcome['matched']} matched, with {outcome['case_count']} cases")
    return seconds


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=100_000)
    parser.add_argument("--large", type=int, default=1_000_000)
    options = parser.parse_args(argv)
    total = options.small + options.large

    with tempfile.TemporaryDirectory() as folder:
        with SandboxProcess() as sandbox:
            site = Site(Path(folder), sandbox)
        with Installation.load(site.folder).database():
            seed(site.folder, total, is_ours)
            small = reconcile(site, range(options.small))
            large = reconcile(site, range(options.small, total))
            if site.sql("SELECT count(*) FROM unsettled") != [(0,)]:
                raise RuntimeError("some payments are left unsettled")
    print(f"  {options.large / options.small:g} times the lines, {large / small:.1f} times as long")
