"""The demo's scenes about balances, reconciliation and the audit."""

import csv
import io
from contextlib import aclosing
from decimal import Decimal

from devtools.demo.stage import Stage
from domain.core.money import format_money
from service.workers.fetching import fetcher_of

_SHORTFALL = Decimal("10.00")


async def _show_balances(stage: Stage) -> None:
    parts = ("pending", "available", "reserved")
    stage.table(
        [f"{part.title()}>" for part in parts],
        (
            [format_money(row[part], row["currency"]) for part in parts]
            for row in (await stage.call("/v1/balances"))["data"]
        ),
    )


async def show_balances(stage: Stage) -> None:
    stage.scene("The merchant's balances: pending, until the providers settle")
    await _show_balances(stage)


def _shortchange(report: str) -> str:
    rows = list(csv.DictReader(io.StringIO(report)))
    victim = next(row for row in rows if row["Type"] == "charge")
    for column in ("Amount", "Net", "Customer Facing Amount"):
        victim[column] = str(Decimal(victim[column]) - _SHORTFALL)
    changed = io.StringIO()
    writer = csv.DictWriter(changed, list(victim))
    writer.writeheader()
    writer.writerows(rows)
    return changed.getvalue()


async def reconcile(stage: Stage) -> None:
    stage.scene(f"The providers settle. One line of alpha's file is made {_SHORTFALL} USD short")
    report = (await stage.sandbox("alpha/settle?format=balance_history", {})).decode()
    (stage.folder / "alpha.csv").write_text(_shortchange(report), encoding="utf-8", newline="")
    result = await stage.command("reconcile", "--provider", "alpha", "alpha.csv")
    stage.say(f"{result['matched']} of {result['lines']} lines matched.")
    for case in result["cases"]:
        stage.say(f"Case, {case['kind']}: {case['summary']}", "yellow")
    found = [case["kind"] for case in result["cases"]]
    stage.expect(found == ["amount_mismatch"], "to find the planted discrepancy and no other")

    await stage.sandbox("gamma/settle", {})
    await stage.sandbox("beta/settle", {})
    # The service would read beta only at its next turn, in an hour.
    async with aclosing(fetcher_of(stage.service, "beta")) as fetcher:
        await fetcher.queue.hurry(stage.service.clock())
        fetched = await fetcher.fetch_due()
    stage.expect(not (fetched.cases or fetched.is_cut_short), "all of beta's lines to match")

    async def gamma_has_settled() -> bool:
        balances = (await stage.call("/v1/balances"))["data"]
        return not any(row["pending"] for row in balances if row["currency"] == "JPY")

    await stage.eventually(gamma_has_settled, "gamma's report to be downloaded")
    stage.say("beta's lines are read by API, and gamma's report is downloaded by itself.")
    stage.say("What has settled is now available. The payment in that case stays pending.")
    await _show_balances(stage)


async def audit(stage: Stage) -> None:
    stage.scene("The audit replays the log and checks every hash, entry and read model")
    verdict = await stage.command("audit", "verify")
    stage.expect(verdict["ok"], f"a clean audit, but found {verdict['problems']}")
    stage.say(f"{verdict['events']} events verified: no problems.", "green")
