"""One hot account in another ledger, beside one hot merchant in ours.

Start the peer yourself, on this machine and with fsync on, and give its address. Each run adds
accounts and transfers to it, so give it a database that holds nothing of worth. Start Formance
with `--postgres-max-idle-conns 20`, or it connects again for each statement.
"""

import argparse
import itertools
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg

from benchmarks.figures import report
from benchmarks.load import drive, http_request, served_site
from benchmarks.work import PRICING, check_against_sandbox, describe, take_payments
from benchmarks.writer import writer_rounds

# A hot row gets slower with more writers, so each peer is shown at its best.
_PGLEDGER_CONNECTIONS = (1, 2, 4, 16)
_FORMANCE_CONNECTIONS = (1, 4, 64)
_PAYERS = 100


def pgledger_rate(url: str, connections: int, seconds: float) -> float:
    with psycopg.connect(url, autocommit=True) as connection:
        durable = "SELECT current_setting('fsync') || current_setting('synchronous_commit')"
        if connection.execute(durable).fetchone() != ("onon",):
            raise RuntimeError("the peer's database is not durable")
        opening = "SELECT id FROM pgledger_create_account('bench', 'USD')"
        hot, *payers = (connection.execute(opening).fetchone()[0] for _ in range(1 + _PAYERS))
    until = time.perf_counter() + seconds

    def transfer(_: int) -> int:
        query, done = "SELECT id FROM pgledger_create_transfer(%s, %s, 5000)", 0
        with psycopg.connect(url, autocommit=True) as connection:
            while time.perf_counter() < until:
                connection.execute(query, [payers[done % _PAYERS], hot])
                done += 1
        return done

    with ThreadPoolExecutor(connections) as threads:
        return sum(threads.map(transfer, range(connections))) / seconds


def against_pgledger(url: str, seconds: float, rounds: int) -> None:
    ratios = []
    for ours in writer_rounds(20_000, rounds):
        theirs = {n: pgledger_rate(url, n, seconds / 2) for n in _PGLEDGER_CONNECTIONS}
        ratios.append(ours.rate / max(theirs.values()))
        print(f"  pgledger {_by_connections(theirs)}; writer {ours.rate:,.0f}/s", flush=True)
    report("The writer against pgledger's best", ratios, at_least=4)


def formance_rate(url: str, connections: int, seconds: float) -> float:
    ledger = f"/v2/bench{uuid.uuid4().hex[:12]}"
    httpx.post(url + ledger, json={}, trust_env=False, timeout=60).raise_for_status()
    posting = {"source": "world", "destination": "merchant", "amount": 5000, "asset": "USD/2"}
    headers = {"Content-Type": "application/json", "Idempotency-Key": "%d"}
    body = json.dumps({"postings": [posting]}).encode()
    template = http_request("POST", f"{ledger}/transactions", headers, body)
    keys = itertools.count()
    run = drive(url, lambda: template % next(keys), seconds=seconds, connections=connections)
    if run.good != len(run.latencies):
        raise RuntimeError(f"Formance refused some transfers: {dict(run.statuses)}")
    return run.rate


def against_formance(url: str, seconds: float, rounds: int) -> None:
    ratios = []
    with served_site() as site:
        keys = [site.merchant(pricing=PRICING).key]
        take_payments(site, keys, 2)
        for _ in range(rounds):
            theirs = {n: formance_rate(url, n, seconds / 2) for n in _FORMANCE_CONNECTIONS}
            run, cpu = take_payments(site, keys, seconds)
            ratios.append(run.rate / max(theirs.values()))
            print(f"  Formance {_by_connections(theirs)}; ours {describe(run, cpu)}", flush=True)
        check_against_sandbox(site)
    report("Payments over HTTP against Formance's best", ratios)


def _by_connections(rates: dict[int, float]) -> str:
    return ", ".join(f"{rate:,.0f}/s on {count}" for count, rate in rates.items()) + " connections"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pgledger", metavar="URL", help="a database that has its functions")
    parser.add_argument("--formance", metavar="URL", help="the HTTP API of Formance Ledger v2")
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)
    if not (options.pgledger or options.formance):
        parser.error("give the address of at least one peer")
    if options.pgledger:
        against_pgledger(options.pgledger, options.seconds, options.rounds)
    if options.formance:
        against_formance(options.formance.rstrip("/"), options.seconds, options.rounds)
