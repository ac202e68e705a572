"""The two workloads that several benchmarks share: taking payments, and reading."""

import random
import time
from collections.abc import Callable, Sequence

from benchmarks.load import Run, drive, http_request, is_captured, payment_requests, site_cpu
from benchmarks.seeding import MERCHANTS, facts_of
from domain.core.ids import book_of
from domain.core.values import rfc3339
from tests.site import Site, eventually

PRICING = {"percent": "2.9", "fixed": {"USD": 30}}

Reading = tuple[Callable[[], bytes], Callable[[bytes], bool]]
"""How to make the next request, and how to tell a good answer."""


def wait_until_processed(site: Site) -> None:
    """Waits for the webhooks in every shard. The shards must share one database."""
    database = site.settings.database
    due = " UNION ALL ".join(
        f"SELECT FROM {schema}.inbox_unfinished WHERE due_at IS NOT NULL"
        f" UNION ALL SELECT FROM {schema}.inbox_spool"
        for schema in map(database.schema_of, range(database.shard_count))
    )
    eventually(lambda: site.sql(f"SELECT NOT EXISTS ({due})")[0][0], 600)


def take_payments(
    site: Site,
    keys: Sequence[str],
    seconds: float,
    requests: Callable[[], bytes] | None = None,
    finish: Callable[[], None] = lambda: None,
) -> tuple[Run, dict[str, float]]:
    """Timed until all are projected and their webhooks are stored.

    Also each process's CPU seconds, counted until those webhooks are processed.
    """
    shop = site.client(keys[0])
    before, began = site_cpu(site), time.perf_counter()
    requests = requests or payment_requests(*keys)
    run = drive(site.server.url, requests, seconds=seconds, is_good=is_captured)
    # A read returns only once every acknowledged payment is projected.
    shop.balance()
    finish()
    site.sandbox.wait_for_webhooks("alpha", 120)
    run.seconds = time.perf_counter() - began
    wait_until_processed(site)
    return run, {name: spent - before[name] for name, spent in site_cpu(site).items()}


def describe(run: Run, cpu: dict[str, float]) -> str:
    costs = ", ".join(f"{name} {1e6 * spent / run.good:.0f}" for name, spent in cpu.items())
    return (
        f"{run.rate:,.0f} payments/s, P95 {run.percentile_ms(95):.0f} ms, "
        f"{len(run.latencies) - run.good} not captured; CPU µs each: {costs}"
    )


def check_against_sandbox(site: Site, *, seeded: int = 0) -> None:
    charged = sum(charge["captured"] for charge in site.sandbox.charges("alpha"))
    ((booked,),) = site.sql("SELECT sum(captured) FROM payments")
    if charged != booked - seeded:
        raise RuntimeError(f"the sandbox charged {charged}, but {booked - seeded} is projected")


def readings(site: Site, keys: dict[str, str], payments: int) -> dict[str, Reading]:
    """Spread evenly over all that is seeded, and over all the time that seeding took."""
    draw = random.Random(1)
    ((first, last),) = site.sql("SELECT min(recorded_at), max(recorded_at) FROM entries")
    since = first + (last - first) // 10
    templates = {
        book: http_request("GET", "%b", {"Authorization": f"Bearer {key}"})
        for book, key in keys.items()
    }

    def a_payment() -> bytes:
        payment_id = facts_of(draw.randrange(payments))[0]
        return templates[book_of(payment_id)] % f"/v1/payments/{payment_id}".encode()

    def a_balance(query: str = "") -> bytes:
        return templates[draw.choice(MERCHANTS)] % f"/v1/balances{query}".encode()

    def has_money(body: bytes) -> bool:
        return b'"currency":"USD"' in body and b'"pending":0' not in body

    return {
        "payment": (a_payment, is_captured),
        "balance": (a_balance, has_money),
        "as_of": (lambda: a_balance(f"?as_of={rfc3339(draw.randint(since, last))}"), has_money),
    }


def read(site: Site, reading: Reading, seconds: float) -> Run:
    run = drive(site.server.url, reading[0], seconds=seconds, is_good=reading[1])
    if run.good != len(run.latencies):
        raise RuntimeError(f"only {run.good} answers were good: {dict(run.statuses)}")
    return run
