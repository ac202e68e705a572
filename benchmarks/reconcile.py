"""`counterfoil reconcile` on a small and a large file, 99% of whose lines match.

Payments for both files are seeded once, through the writer, and projected by a rebuild. Each file
is then imported by the real command, with no service running, until its read models have caught up.
"""

import argparse
import asyncio
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from hashlib import blake2b
from multiprocessing import get_context
from pathlib import Path

import uvloop

from api.cli.common import progress_bar
from api.service import open_database
from domain.decision import Command, Decision
from domain.ids import book_of, derive_id
from domain.ledger import balance_id
from domain.merchants import CreateMerchant, MerchantProfile
from domain.policy import Policy
from domain.pricing import Pricing
from infra.clock import system_clock
from infra.installation import Installation
from infra.log.mapper import decode, encode
from infra.log.postgres import PostgresLeases
from infra.log.writer import Writer, WriterLimits
from infra.reading.rebuild import rebuild
from orchestration.traffic import NoTraffic
from tests.memory import SHOP, MemoryBooks, provider_terms
from tests.sandbox.process import SandboxProcess
from tests.site import COUNTERFOIL, Site

MERCHANTS = [f"mer_0000000000{number + 1:02}" for number in range(10)]
CONTRACT = Pricing(rate_ppm=22_000, fixed={"USD": 10})
SEEDED_AT_ONCE = 1_000
HEADER = (
    "balance_transaction_id,created,currency,gross,fee,net,reporting_category,automatic_payout_id,"
    "source_id,payment_intent_id,payment_metadata[payment_id],payment_metadata[reference]\n"
)


def is_ours(number: int) -> bool:
    return number % 100 != 99


def facts_of(number: int) -> tuple[str, int, str]:
    """A payment's id, its amount, and the random part of its ids at the provider."""
    payment_id = derive_id("pay", MERCHANTS[number % len(MERCHANTS)], str(number))
    return (
        payment_id,
        500 + 97 * (number % 101),
        blake2b(b"%d" % number, digest_size=12).hexdigest(),
    )


@cache
def events_of_a_payment(amount: int) -> tuple[str, list[tuple[str, int, str, str]]]:
    """Decided once by the real rules, since seeding would otherwise outlast what is measured."""
    policy = Policy(providers={"alpha": provider_terms("alpha")})
    books = MemoryBooks(policy, pricing=Pricing(rate_ppm=29_000))
    books.now = system_clock()
    start = len(books.log)
    payment_id = books.pay(amount, via=["alpha"])
    books.answer("approved", provider_ref="pi_@", aliases=("ch_@", "txn_@"), captured=amount)
    return payment_id, [
        (*fact[:2], fact.event.topic, encode(fact.event).decode()) for fact in books.log[start:]
    ]


@dataclass(frozen=True, kw_only=True)
class Seed(Command[None]):
    payments: list[tuple[str, int, str]]

    def streams(self) -> list[str]:
        return [balance_id(book) for book in MERCHANTS]

    def decide(self, decision: Decision) -> None:
        for payment_id, amount, ref in self.payments:
            model_id, events = events_of_a_payment(amount)
            for stream, version, topic, state in events:
                event = decode(
                    topic, state.replace(model_id, payment_id).replace("@", ref).encode()
                )
                if stream == balance_id(SHOP):
                    decision.record(balance_id(book_of(payment_id)), event)
                else:
                    step = decision.open if version == 1 else decision.record
                    step(stream.replace(model_id, payment_id), event)


async def seed(folder: Path, count: int) -> None:
    async with open_database(Installation.load(folder)) as database:
        tenure = await PostgresLeases(database, timedelta(seconds=60)).take("", serving=True)
        writer = Writer(
            tenure,
            policy=Policy(),
            traffic=NoTraffic(),
            clock=system_clock,
            on_release=lambda position, effects: None,
            limits=WriterLimits(cache=SEEDED_AT_ONCE),
        )
        running = asyncio.create_task(writer.run())
        profile = MerchantProfile(name="Shop", pricing=Pricing(rate_ppm=29_000))
        for book in MERCHANTS:
            await writer.submit(CreateMerchant(merchant_id=book, profile=profile, key_digest=book))
        with progress_bar("Seeding payments") as progress:
            for start in range(0, count, SEEDED_AT_ONCE):
                numbers = range(start, min(count, start + SEEDED_AT_ONCE))
                payments = [facts_of(number) for number in numbers if is_ours(number)]
                await writer.submit(Seed(payments=payments))
                progress(start, count)
        # Lets the last snapshots be saved.
        await writer.submit(Seed(payments=[]))
        running.cancel()
        await tenure.end()
        with progress_bar("Projecting events") as progress:
            await rebuild(database, progress)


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


def reconcile(site: Site, numbers: range) -> float:
    path = site.root / f"from{numbers.start}.csv"
    write_file(path, numbers)
    command = [
        *COUNTERFOIL,
        "reconcile",
        "--dir",
        site.folder,
        "--provider",
        "alpha",
        "--json",
        path,
    ]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - began
    outcome, ours = json.loads(output), sum(map(is_ours, numbers))
    if (outcome["matched"], outcome["case_count"]) != (ours, len(numbers) - ours):
        raise RuntimeError(f"{outcome['matched']} matched, with {outcome['case_count']} cases")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    cpu = (usage.ru_utime + usage.ru_stime) / len(numbers)
    print(
        f"  {len(numbers):,} lines in {seconds:.1f} s, {len(numbers) / seconds:,.0f}/s; "
        f"the command's CPU {1e6 * cpu:.0f} µs a line; peak memory {megabytes:.0f} MB",
        flush=True,
    )
    return seconds


def seed_apart(folder: Path, count: int) -> None:
    gc.freeze()
    gc.set_threshold(1_000_000)
    uvloop.run(seed(folder, count))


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
            began = time.perf_counter()
            # A child inherits its parent's peak memory, so this process must stay small.
            seeder = get_context("spawn").Process(target=seed_apart, args=(site.folder, total))
            seeder.start()
            seeder.join()
            if seeder.exitcode:
                raise RuntimeError("the payments could not be seeded")
            print(f"  seeded in {time.perf_counter() - began:.0f} s", flush=True)
            small = reconcile(site, range(options.small))
            large = reconcile(site, range(options.small, total))
            if site.sql("SELECT count(*) FROM unsettled") != [(0,)]:
                raise RuntimeError("some payments are left unsettled")
    print(f"  {options.large / options.small:g} times the lines, {large / small:.1f} times as long")
