"""`counterfoil status`."""

import typer

from api.cli.commands import add_commands
from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, print_result, service_in
from domain.core.values import rfc3339
from domain.routing.traffic import BreakerState
from finance.auto_close import describe
from finance.reports.formats import printable
from infra.postgres.breakers import PostgresBreakers
from infra.postgres.serving_processes import listed
from infra.settings.installation import Installation
from operations.served_settings import advice_on, unserved_changes
from operations.waiting_work import switched_on, waiting_work
from orchestration.shared_breakers import SharedBreakers
from reconciliation.fetching.queue import progress
from service.parts import Service
from service.workers.back_office import as_waiting, upcoming_close

_PAUSED = {"open": "is paused after errors", "half_open": "is being tested after errors"}


def register(app: typer.Typer) -> None:
    add_commands(app, status)


async def status(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Show what is fetched, closed and exported without a person. Exits with 1 if any waits.

    It also names paused providers, and settings in the file that are not being served.
    """
    async with service_in(folder) as service:
        unserved = unserved_changes(await listed(service.database), Installation.load(folder))
        breakers = await _breakers(service)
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
    lines = lines or ["Nothing is fetched, closed or exported without a person."]
    lines += [f"{name} {_PAUSED[state]}." for name, state in breakers.items() if state != "closed"]
    if unserved:
        lines.append("The settings file differs from what is being served:")
        lines += [*(f"  {each}" for each in unserved), advice_on(unserved)]
    document = {
        "switched_on": sorted({work for work, _ in watched}),
        "fetched": fetched,
        "next_close": upcoming and upcoming.period.name,
        "waiting": [each.document() for each in waiting],
        "breakers": breakers,
        "unserved_settings": [each._asdict() for each in unserved],
    }
    print_result(document, "\n".join(lines), as_json=as_json)
    raise typer.Exit(1 if waiting else 0)


async def _breakers(service: Service) -> dict[str, BreakerState]:
    shared = SharedBreakers(service.traffic, service.clock)
    shared.stores += (PostgresBreakers(each.database) for each in service.shards)
    await shared.load()
    return {name: each.state(service.clock()) for name, each in service.traffic.breakers().items()}
