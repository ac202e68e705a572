"""A pay run: what it pays, whose bank details have changed, and its one approval."""

import re

from api.console.areas.payouts import NO_ENTRY_YET, counted_payouts, signatory
from api.console.request import ConsoleRequest
from api.console.routing import Area, Done, Preview, View
from domain.core.money import format_money
from domain.core.refusals import not_found
from domain.operations.consequences import Consequences
from finance.payouts import cover
from service.finance import pay_run_service_of

area = Area("payouts")


def _number(request: ConsoleRequest) -> int:
    if found := re.fullmatch("run-([0-9]{1,9})", request.params["run"]):
        return int(found[1])
    raise not_found("pay run")


@area.page("/payouts/runs/{run}")
async def pay_run_page(request: ConsoleRequest) -> View:
    run = await pay_run_service_of(request.service).review(_number(request))
    names = await request.merchant_names(line["payout_id"] for line in run["changed_details"])
    return View("pay_run", {"run": run, "names": names, "short": cover.warnings(run["batches"])})


@area.action(
    "/payouts/runs/{run}/approve",
    "payouts.approve_run",
    "Approve a pay run",
    role="finance",
    previews=True,
)
async def approve(request: ConsoleRequest) -> Done | Preview:
    runs, number = pay_run_service_of(request.service), _number(request)
    if not request.is_preview:
        await runs.approve(signatory(request), number)
        return Done("Approved. Its files can go to the bank.")
    run = await runs.approvable(request.me.actor, number)
    totals = " and ".join(format_money(total, code) for code, total in run["totals"].items())
    note = (
        f"Its batches can then be exported, to pay {totals} in {counted_payouts(run['payouts'])}."
    )
    follows = Consequences((note, *cover.warnings(run["batches"])))
    return Preview(follows, "Your approval is the only one needed.", NO_ENTRY_YET)
