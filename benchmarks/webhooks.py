"""The webhook receiver against a bare FastAPI route, with the processor running and stopped."""

import argparse
import hmac
import itertools
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

from benchmarks.load import (
    bare_route,
    drive,
    http_request,
    payment_requests,
    served_site,
    site_cpu,
)
from benchmarks.work import wait_until_processed
from infra.inbox.payloads import unpack
from tests.site import Site

PAYMENTS = 500
PROMPT_SECONDS = 0.5

_WITHOUT_PROCESSOR = (
    "import service.workers.webhooks as webhooks; webhooks.shard_workers = lambda _: {};"
    "import api.cli; api.cli.main()"
)


def launch_without_processor(_: str, *arguments: object, **options) -> subprocess.Popen:
    command = [sys.executable, "-P", "-c", _WITHOUT_PROCESSOR, *map(str, arguments)]
    return subprocess.Popen(command, **options)


def deliveries(site: Site) -> Callable[[], bytes]:
    """The sandbox's events about real payments of ours, each time under a new id."""
    secret = site.sandbox.providers["alpha"]["webhook_secret"].encode()
    rows = site.sql(
        "SELECT id, type, subject, payload, format FROM inbox JOIN inbox_payloads USING (number)"
        " WHERE provider = 'alpha'"
    )
    events, numbers = itertools.cycle([unpack(*row) for row in rows]), itertools.count()

    def delivery() -> bytes:
        event_id, _, _, payload, _ = next(events)
        body = payload.replace(event_id.encode(), b"%b_%d" % (event_id.encode(), next(numbers)))
        at = int(time.time())
        signature = hmac.digest(secret, b"%d.%b" % (at, body), "sha256").hex()
        headers = {"Content-Type": "application/json", "Stripe-Signature": f"t={at},v1={signature}"}
        return http_request("POST", "/webhooks/alpha", headers, body)

    return delivery


def count(site: Site, condition: str = "true") -> int:
    return site.sql(f"SELECT count(*) FROM inbox WHERE {condition}")[0][0]


def measure(site, bare_url, make_delivery, options, *, processing: bool) -> None:
    ratios, latencies = [], []
    drive(site.server.url, make_delivery, seconds=0.5)
    for _ in range(options.rounds):
        if processing:
            wait_until_processed(site)
        bare = drive(bare_url, payment_requests("none"), seconds=options.seconds / 2)
        stored, before = count(site), site_cpu(site)
        run = drive(site.server.url, make_delivery, seconds=options.seconds)
        if processing:
            wait_until_processed(site)
        cpu = {name: spent - before[name] for name, spent in site_cpu(site).items()}
        if not count(site) - stored == run.good == len(run.latencies):
            raise RuntimeError(
                f"{count(site) - stored} were stored, and the answers {run.statuses}"
            )

        ratios.append(run.rate / bare.rate)
        latencies += run.latencies
        costs = ", ".join(f"{n} {1e6 * cpu[n] / run.good:.0f}" for n in ("serve", "PostgreSQL"))
        print(
            f"  bare {bare.rate:,.0f}/s; webhooks {run.rate:,.0f}/s, "
            f"P99.9 {run.percentile_ms(99.9):.0f} ms; CPU µs each: {costs}",
            flush=True,
        )
    prompt = sum(seconds <= PROMPT_SECONDS for seconds in latencies) / len(latencies)
    print(
        f"  processor {'running' if processing else 'stopped'}: median ratio {median(ratios):.2f}, "
        f"{prompt:.3%} answered within {1000 * PROMPT_SECONDS:.0f} ms",
        flush=True,
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    with bare_route() as bare_url, served_site() as site:
        shop, waits = site.merchant(), []
        for _ in range(21):
            began = time.perf_counter()
            shop.charge(via=("gamma",))
            waits.append(time.perf_counter() - began)
        print(f"  a payment that waits for its CAPTURE webhook: {1000 * median(waits):.0f} ms")

        drive(site.server.url, payment_requests(shop.key), count=PAYMENTS)
        site.sandbox.wait_for_webhooks("alpha", 120)
        make_delivery = deliveries(site)
        drive(bare_url, payment_requests("none"), seconds=1)
        measure(site, bare_url, make_delivery, options, processing=True)
        if undone := count(site, "state <> 'done'"):
            raise RuntimeError(f"{undone} webhooks did not end as done")

        site.server.stop()
        with patch("tests.site.launch", launch_without_processor):
            site.serve()
        done = count(site, "state = 'done'")
        measure(site, bare_url, make_delivery, options, processing=False)
        if count(site, "state = 'done'") != done:
            raise RuntimeError("the processor was not stopped")
