"""The two workloads that several benchmarks share: taking payments, and reading."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Sequence

from benchmarks.load import Run, drive, http_request, is_captured, payment_requests, site_cpu
from benchmarks.seeding import facts_of
from domain.ids import book_of
from domain.values import rfc3339
from tests.site import Site

PRICING = {"percent": "2.9", "fixed": {"USD": 30}}

_DISTINCT_READS = 20_000

Reading = tuple[Callable[[], bytes], Callable[[bytes], bool]]
"""How to make the next request, and how to tell a good answer."""


def take_payments(site: Site, keys: Sequence[str], seconds: float) -> tuple[Run, dict[str, float]]:
    """Timed until all are projected and their webhooks are in. Also CPU seconds, by process."""
    shop = site.client(keys[0])
    before, began = site_cpu(site), time.perf_counter()
    run = drive(site.server.url, payment_requests(*keys), seconds=seconds, is_good=is_captured)
    # A read returns only once every acknowledged payment is projected.
    shop.balance()
    site.sandbox.wait_for_webhooks("alpha", 120)
    run.seconds = time.perf_counter() - began
    cpu = {name: spent - before[name] for name, spent in site_cpu(site).items()}
    # The last webhooks are still being looked at, which must not slow whatever is measured next.
    time.sleep(2)
    return run, cpu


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
    ids = [facts_of(draw.randrange(payments))[0] for _ in range(_DISTINCT_READS)]
    ((first, last),) = site.sql("SELECT min(recorded_at), max(recorded_at) FROM entries")
    since = first + (last - first) // 10

    def asking(paths: Iterable[str]) -> Callable[[], bytes]:
        requests = [
            http_request("GET", path, {"Authorization": f"Bearer {keys[book_of(each)]}"})
            for each, path in zip(ids, paths, strict=True)
        ]
        return itertools.cycle(requests).__next__

    def has_a_balance(body: bytes) -> bool:
        return b'"currency":"USD"' in body

    past = (f"/v1/balances?as_of={rfc3339(draw.randint(since, last))}" for _ in ids)
    return {
        "payment": (asking(f"/v1/payments/{each}" for each in ids), is_captured),
        "balance": (asking("/v1/balances" for _ in ids), has_a_balance),
        "as_of": (asking(past), has_a_balance),
    }


def read(site: Site, reading: Reading, seconds: float) -> Run:
    run = drive(site.server.url, reading[0], seconds=seconds, is_good=reading[1])
    if run.good != len(run.latencies):
        raise RuntimeError(f"only {run.good} answers were good: {dict(run.statuses)}")
    return run
