"""The writer alone against `eventsourcing`'s stock PostgreSQL recorder, on the same events.

The events of real payments, six in two commits, are decided beforehand. Both sides then encode
and commit those. The writer also loads, folds, hashes and fences them; the stock side does not.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import uvloop
from eventsourcing.persistence import EventStore
from eventsourcing.postgres import PostgresApplicationRecorder, PostgresDatastore
from psycopg.conninfo import conninfo_to_dict

from domain.core.decision import Command, Decision
from domain.core.events import Fact
from domain.core.policy import Policy
from infra.clock import system_clock
from infra.event_store.feed import feed_position
from infra.event_store.mapper import EventMapper
from infra.event_store.postgres import PostgresLeases
from infra.event_store.writer import Writer, WriterLimits
from infra.postgres.cluster.users import private_cluster
from infra.postgres.database import Database
from infra.postgres.migrations import migrate
from orchestration.traffic import NoTraffic
from tests.memory import MemoryBooks

IN_FLIGHT = 256
STOCK_THREADS = (1, 8)

Commits = tuple[list[Fact], ...]


@dataclass(frozen=True, kw_only=True)
class Append(Command[None]):
    facts: list[Fact]

    def streams(self) -> list[str]:
        # As in the product, a new payment's id is looked up, and its attempt's is known to be new.
        first, *others = self.facts
        return [first[0], *(stream for stream, version, _ in others if version > 1)]

    def decide(self, decision: Decision) -> None:
        for stream, version, event in self.facts:
            (decision.open if version == 1 else decision.record)(stream, event)


def decide_payments(count: int) -> tuple[list[Fact], list[Commits]]:
    books = MemoryBooks()
    opening, payments = list(books.log), []
    for number in range(count):
        start = len(books.log)
        books.pay(5000)
        middle = len(books.log)
        aliases = (f"ch_{number:024}", f"txn_{number:024}")
        books.answer("approved", provider_ref=f"pi_{number:024}", aliases=aliases, captured=5000)
        payments.append((books.log[start:middle], books.log[middle:]))
    return opening, payments


async def through_writer(conninfo: str, schema: str, opening, payments: list[Commits]) -> float:
    database = Database(conninfo, schema)
    await migrate(database)
    async with database:
        lease = await PostgresLeases(database, timedelta(seconds=5)).take("", serving=True)
        writer = Writer(
            lease,
            policy=Policy(),
            traffic=NoTraffic(),
            clock=system_clock,
            on_release=lambda position, effects: None,
            limits=WriterLimits(),
        )
        running = asyncio.create_task(writer.run())
        await writer.submit(Append(facts=opening))
        waiting = iter(payments)

        async def client() -> None:
            for commits in waiting:
                for facts in commits:
                    await writer.submit(Append(facts=facts))

        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(IN_FLIGHT)))
        seconds = time.perf_counter() - began
        running.cancel()
        await lease.end()
        async with database.pooled() as connection:
            stored = await feed_position(connection)
    if stored != len(opening) + sum(len(facts) for commits in payments for facts in commits):
        raise RuntimeError(f"the log holds {stored} events")
    return len(payments) / seconds


def through_stock_recorder(conninfo: str, table: str, payments: list[Commits], count: int) -> float:
    place = conninfo_to_dict(conninfo)
    datastore = PostgresDatastore(
        *(place[name] for name in ("dbname", "host", "port", "user")),
        password="",
        pool_size=count,
        originator_id_type="text",
    )
    recorder = PostgresApplicationRecorder(datastore, events_table_name=f"{table}_{count}")
    recorder.create_table()
    store = EventStore(EventMapper(), recorder)

    def save(commits: Commits) -> None:
        for facts in commits:
            store.put(facts)

    with ThreadPoolExecutor(count) as threads:
        began = time.perf_counter()
        list(threads.map(save, payments))
        seconds = time.perf_counter() - began
    datastore.close()
    return len(payments) / seconds


class Round(NamedTuple):
    rate: float
    stock_rate: Callable[[int], float]
    """Of the stock recorder, with so many threads."""


def writer_rounds(count: int, rounds: int) -> Iterator[Round]:
    opening, payments = decide_payments(count)
    # As `serve` sets it.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    # A fifth of them is enough to time the slower side, and keeps its table smaller.
    share = payments[: count // 5]
    with tempfile.TemporaryDirectory() as folder, private_cluster(Path(folder) / "pg") as conninfo:
        for number in range(rounds):
            rate = uvloop.run(through_writer(conninfo, f"ours_{number}", opening, payments))
            yield Round(rate, partial(through_stock_recorder, conninfo, f"stock_{number}", share))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--payments", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    ratios = []
    for ours in writer_rounds(options.payments, options.rounds):
        stock = {threads: ours.stock_rate(threads) for threads in STOCK_THREADS}
        ratios.append(ours.rate / max(stock.values()))
        shown = ", ".join(f"{rate:,.0f}/s on {threads}" for threads, rate in stock.items())
        print(f"  stock recorder {shown} threads; writer {ours.rate:,.0f} payments/s", flush=True)
    print(f"  median ratio to the stock recorder's best {median(ratios):.1f}")
