"""`counterfoil pay-run`: the runs that payout schedules make."""

from typing import Annotated, Any

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, actor, print_json, service_in
from api.cli.payouts import ByOption, batch_headline, print_line, print_shortfalls, totals_text
from domain.operations.wording import spaced
from domain.payouts.batches import MAX_BATCH_NUMBER
from finance.payouts.exporting import Signatory
from projections import pay_runs
from projections.paging import PageRequest
from service.finance import pay_run_service_of

RunArgument = Annotated[
    int, typer.Argument(min=1, max=MAX_BATCH_NUMBER, help="The pay run's number.")
]

_LISTED = 50


def register(app: typer.Typer) -> None:
    group = add_group(app, "pay-run", "Review and approve the runs that payout schedules make.")
    add_commands(group, ("list", list_runs), show, approve)


def _headline(run: dict[str, Any]) -> str:
    count = "1 payout" if run["payouts"] == 1 else f"{run['payouts']:,} payouts"
    paid = f"{count}, {totals_text(run['totals'])}"
    return f"Pay run {run['number']}, {run['day']}, {paid}: {spaced(run['stage'])}"


def _print_changes(run: dict[str, Any]) -> None:
    if run["changed"]:
        print(f"Check these bank details ({len(run['changed_details']):,} of {run['changed']:,}):")
    for line in run["changed_details"]:
        print_line(line, line["currency"])


async def list_runs(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """List the latest 50 pay runs."""
    async with service_in(folder) as service:
        runs = (await service.reads.query(pay_runs.pay_runs, PageRequest(_LISTED))).rows
    if as_json:
        print_json({"data": runs})
    else:
        print("\n".join(map(_headline, runs)) or "No payout schedule has made a pay run yet.")


async def show(
    number: RunArgument, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """Show a pay run: its batches, and which bank details changed."""
    async with service_in(folder) as service:
        run = await pay_run_service_of(service).review(number)
    if as_json:
        print_json(run)
        return
    print(_headline(run))
    for batch in run["batches"]:
        print(f"  {batch_headline(batch)}: {spaced(batch['stage'])}")
    print_shortfalls(run["batches"])
    _print_changes(run)


async def approve(
    number: RunArgument, by: ByOption, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """Approve every batch of a pay run. The next `payouts export` writes their files."""
    async with service_in(folder) as service:
        runs = pay_run_service_of(service)
        reviewed = await runs.review(number)
        if not as_json:
            _print_changes(reviewed)
            print_shortfalls(reviewed["batches"], ask=True)
        run = reviewed | await runs.approve(Signatory(actor(), by), number)
    if as_json:
        print_json(run)
    else:
        print(f"{_headline(run)}. Approved by {', '.join(run['approved_by'])}.")
