"""`python -m tests.golden.record NAME` keeps a log as this release writes it. Never redo one."""

import json
import sys
import tempfile
from pathlib import Path

from infra.log.rows import COLUMNS, Row
from tests.sandbox.process import SandboxProcess
from tests.site import Site, checked, eventually

HERE = Path(__file__).parent
FACTS = {
    "accounts": "SELECT book, account, currency, amount::bigint FROM account_totals",
    "payments": "SELECT id, status, captured, refunded, pending FROM payments",
    "cases": "SELECT id, kind, is_open FROM cases",
}


def facts(site):
    """What the log means. However the read models change, these must come out the same."""
    return {name: sorted(map(list, site.sql(query))) for name, query in FACTS.items()}


def live_a_little(site):
    sandbox = site.sandbox
    shop = site.merchant("Café ☕", pricing={"percent": "2.9", "fixed": {"USD": 30}})
    for provider in sandbox.providers:
        via = [provider]
        refunded = shop.charge(10_000, via=via, order_id=provider, metadata={"note": "é"})
        shop.refund(refunded, 2_500)
        shop.wait_for(refunded, amount_refunded=2_500)
        held = shop.wait_for(shop.pay(12_000, "JPY", via, capture="manual"), "authorized")
        shop.capture(held, 7_000)
        shop.wait_for(held, "captured")
        shop.wait_for(shop.cancel(shop.pay(500, via=via, capture="manual")), "canceled")
        shop.pay(700, via=via, token="pm_card_chargeDeclinedStolenCard")
        sandbox.fault(provider, "drop_request", count=1)
        disputed = shop.charge(4_000, "EUR", via)
        sandbox.post(f"{provider}/charges/{site.charges(disputed)[0]['id']}/dispute")
        shop.wait_for(disputed, amount_disputed=4_000)
        report = site.root / f"{provider}.csv"
        report.write_text(sandbox.settle(provider).replace("100.00,", "100.01,", 1))
        site.run("reconcile", "--provider", provider, report, status=None)
    sandbox.fault("alpha", "down")
    shop.charge(via=["alpha", "beta"])
    shop.cancel(shop.pay())
    sandbox.heal()
    shop.pay(via=["beta"], token="pm_card_threeDSecure2Required", return_url="https://s.example/")
    checked(shop.post("/v1/payouts", {"amount": 1_000, "currency": "JPY"}))
    eventually(lambda: shop.balance("JPY")[2])


def main(name):
    target = HERE / name
    target.mkdir()
    with (
        tempfile.TemporaryDirectory() as folder,
        SandboxProcess() as sandbox,
        Site(Path(folder), sandbox) as site,
    ):
        site.serve()
        live_a_little(site)
        rows = map(Row._make, site.sql(f"SELECT {COLUMNS} FROM events ORDER BY position"))
        lines = (row._replace(state=row.state.decode(), hash=row.hash.hex()) for row in rows)
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        (target / "events.jsonl").write_text(text, encoding="utf-8")
        (target / "facts.json").write_text(json.dumps(facts(site)) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
