"""`counterfoil status`."""

import typer

from api.cli.commands import add_commands
from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, print_result, service_in
from domain.core.values import rfc3339
from finance.reports.formats import printable
from operations.waiting_work import switched_on, waiting_work
from reconciliation.fetching.queue import progress

_TITLES = {"close": "Days close by themselves.", "payout_files": "Payout files are written."}


def register(app: typer.Typer) -> None:
    add_commands(app, status)


async def status(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Show what is fetched, closed and exported without a person. Exits with 1 if any waits."""
    async with service_in(folder) as service:
        watched = switched_on(service.settings)
        fetched = await service.database.query(progress, [name for _, name in watched if name])
        waiting = await service.database.query(waiting_work, watched)
    lines = [
        f"{each['provider']} is fetched. Last read: {each['read_at'] or 'never'}."
        for each in fetched
    ]
    lines += [_TITLES[work] for work, provider in watched if provider is None]
    for each in waiting:
        lines.append(f"{each.summary} Since {rfc3339(each.since)}:")
        lines += [f"  {printable(reason)}" for reason in each.reasons]
    document = {
        "switched_on": sorted({work for work, _ in watched}),
        "fetched": fetched,
        "waiting": [each.document() for each in waiting],
    }
    nothing = "Nothing is fetched, closed or exported without a person."
    print_result(document, "\n".join(lines) or nothing, as_json=as_json)
    raise typer.Exit(1 if waiting else 0)
