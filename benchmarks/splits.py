"""Payments over HTTP with three splits against plain ones, until every share has arrived."""

import argparse
import json

from benchmarks.figures import report
from benchmarks.load import payment_requests, served_site
from benchmarks.work import PRICING, check_against_sandbox, describe, take_payments
from tests.site import Site, checked, eventually, payment_body

SHARE = 1_500


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=2, help="the sellers are spread over them")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args(argv)

    def add_shards(site: Site) -> None:
        with site.edit() as settings:
            settings["database"]["more_shards"] = [{}] * (options.shards - 1)

    with served_site(add_shards) as site:
        platform = checked(site.admin.post("/v1/keys", {"role": "platform"}))["api_key"]
        shop = site.merchant(pricing=PRICING, shard=0)
        sellers = [site.merchant(pricing=PRICING, shard=n % options.shards) for n in (1, 2, 3)]
        splits = [{"merchant_id": seller.id, "amount": SHARE} for seller in sellers]
        body = json.dumps(payment_body(5000, splits=splits)).encode()

        def wait_for_shares() -> None:
            eventually(lambda: not site.sql("SELECT FROM due_deliveries LIMIT 1"))
            for seller in sellers:
                seller.balance()

        def run_of(kind: str, seconds: float):
            more = {"body": body} if kind == "split" else {}
            requests = payment_requests(platform, account=shop.id, **more)
            return take_payments(site, [shop.key], seconds, requests, wait_for_shares)

        run_of("split", 2)
        ratios = []
        for number in range(options.rounds):
            rates = {}
            # Neither always goes first, since the machine's speed drifts.
            for kind in ("split", "plain") if number % 2 else ("plain", "split"):
                run, cpu = run_of(kind, options.seconds)
                rates[kind] = run.rate
                print(f"  {kind}: {describe(run, cpu)}", flush=True)
            ratios.append(rates["split"] / rates["plain"])
        check_against_sandbox(site)
        ((sales,),) = site.sql("SELECT count(*) FROM entries WHERE kind = 'shares_sent'")
        (share, *_) = sellers[0].get("/v1/shares", limit=1)["data"]
        if {seller.balance()[0] for seller in sellers} != {sales * share["net"]}:
            raise RuntimeError(f"not every seller has its share of {sales:,} sales")
    report("Split payments against plain ones", ratios, at_least=0.5)
