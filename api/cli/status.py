"""`counterfoil status`."""

import typer

from api.cli.commands import add_commands
from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, print_result, service_in
from domain.core.values import rfc3339
from finance.auto_close import describe
from finance.reports.formats import printable
from operations.waiting_work import switched_on, waiting_work
from reconciliation.fetching.queue import progress
from service.workers.back_office import as_waiting, upcoming_close


def register(app: typer.Typer) -> None:
    add_commands(app, status)


async def status(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Show what is fetched, closed and exported without a person. Exits with 1 if any waits."""
    async with service_in(folder) as service:
        watched = switched_on(service.settings)
        fetched = await service.database.query(progress, [name for _, name in watched if name])
        recorded = [each for each in watched if each[0] != "close"]
        waiting = await service.database.query(waiting_work, recorded)
        upcoming = await upcoming_close(service) if service.settings.finance.auto_close else None
    lines = [
        f"{each['provider']} is fetched. Last read: {each['read_at'] or 'never'}."
        for each in fetched
    ]
    if payout_folder := service.settings.finance.payout_folder:
        lines.append(f"Payout files are written to {payout_folder}.")
    if upcoming:
        waiting += filter(None, [as_waiting(upcoming)])
        lines.append(
            f"Days close by themselves. {'' if upcoming.waits_for else describe(upcoming)}"
        )
    for each in waiting:
        lines.append(f"{each.summary} Since {rfc3339(each.since)}:")
        lines += [f"  {printable(reason)}" for reason in each.reasons]
    document = {
        "switched_on": sorted({work for work, _ in watched}),
        "fetched": fetched,
        "next_close": upcoming and upcoming.period.name,
        "waiting": [each.document() for each in waiting],
    }
    nothing = "Nothing is fetched, closed or exported without a person."
    print_result(document, "\n".join(lines) or nothing, as_json=as_json)
    raise typer.Exit(1 if waiting else 0)
