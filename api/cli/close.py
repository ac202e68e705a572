"""`counterfoil close`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    print_json,
    progress_bar,
    run,
    service_in,
)
from api.cli.reports import FormatOption, print_report
from domain.core.refusals import invalid
from finance import closing
from finance.awaited_files import awaited_files
from finance.checklist import Checklist, as_text, checklist
from finance.payouts.exporting import Signatory
from finance.reports.calendar import Period, parse_period
from finance.reports.formats import printable
from service import finance

CloserOption = Annotated[str | None, typer.Option("--by", help="Your name, if not your login.")]


def register(app: typer.Typer) -> None:
    close = add_group(app, "close", "Close accounting periods: days and months.")
    add_commands(close, check, day, month, show, verify, ("list", list_closed))


def day(
    period: Annotated[str, typer.Argument(metavar="YYYY-MM-DD", help="The day to close.")],
    folder: DirOption = DEFAULT_DIR,
    by: CloserOption = None,
    as_json: JsonOption = False,
) -> None:
    """Close a day and all before it, and freeze its trial balance. Exits with 1 if blocked."""
    _close(folder, period, by, as_json, is_day=True)


def month(
    period: Annotated[str, typer.Argument(metavar="YYYY-MM", help="The month to close.")],
    folder: DirOption = DEFAULT_DIR,
    by: CloserOption = None,
    as_json: JsonOption = False,
) -> None:
    """Close a month and all before it, and freeze its trial balance. Exits with 1 if blocked."""
    _close(folder, period, by, as_json, is_day=False)


async def check(
    period: Annotated[str, typer.Argument(help="YYYY-MM-DD or YYYY-MM.")],
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """List what to review before a close. Exits with 1 if something would block it."""
    parsed = parse_period(period, "period")
    async with service_in(folder) as service, finance.snapshot_of(service) as snapshot:
        blocked, found = await closing.blocking(snapshot, parsed), await checklist(snapshot, parsed)
        covering = closing.close_covering(snapshot.calendar, parsed)
        awaited = [] if covering else await awaited_files(snapshot, parsed.last_day)
    closed_with = covering.period if covering else None
    if as_json:
        facts = {"period": period, "closed_with": closed_with, "awaited_files": awaited}
        print_json(facts | _blockers(blocked) | found)
    else:
        if closed_with:
            print(f"{period} is closed already, by the close of {closed_with}.")
        _show_checklist(found)
        if awaited:
            print("Still to come, which only the automatic close waits for:", *awaited, sep="\n  ")
        _show_blockers(period, blocked)
    raise typer.Exit(1 if blocked.blocker_count else 0)


def _close(folder: Path, name: str, by: str | None, as_json: bool, *, is_day: bool) -> None:
    async def read_checklist() -> tuple[Period, Checklist]:
        period = parse_period(name, "period")
        if period.is_day != is_day:
            raise invalid("invalid_request", f"{name} is not a {'day' if is_day else 'month'}.")
        async with service_in(folder) as service, finance.snapshot_of(service) as snapshot:
            return period, await checklist(snapshot, period)

    async def work() -> closing.Closing:
        async with service_in(folder) as service:
            with progress_bar("Closing"):
                return await finance.close(service, Signatory(actor(), by or actor()), period)

    period, found = run(read_checklist())
    if not as_json:
        _show_checklist(found)
        if sys.stdin.isatty() and sys.stdout.isatty():
            typer.confirm(f"Close {name} and all before it? This cannot be undone.", abort=True)
    outcome = run(work())
    if as_json:
        facts = closing.close_document(outcome.closed) if outcome.closed else {"period": name}
        print_json({"closed": outcome.closed is not None, **facts, **_blockers(outcome), **found})
    elif closed := outcome.closed:
        print(f"{name} is closed, in {closed.time_zone}. See `counterfoil close show {name}`.")
    else:
        _show_blockers(name, outcome)
    raise typer.Exit(0 if outcome.closed else 1)


def _blockers(outcome: closing.Closing) -> dict[str, object]:
    listed = [blocker._asdict() for blocker in outcome.blockers]
    return {"blockers": listed, "blocker_count": outcome.blocker_count}


def _show_checklist(found: Checklist) -> None:
    print("\n".join(map(printable, as_text(found))))


def _show_blockers(name: str, outcome: closing.Closing) -> None:
    _, blockers, count = outcome
    if count:
        print(f"{name} stays open. These must be finished or resolved first:")
    for blocker in blockers:
        print(f"  {blocker.id}  {printable(blocker.detail)}")
    if count > len(blockers):
        print(f"  and {count - len(blockers):,} more")


def list_closed(
    folder: DirOption = DEFAULT_DIR, form: FormatOption = "table", as_json: JsonOption = False
) -> None:
    """List the closed periods, in the order that they were closed."""
    print_report(folder, closing.closed_periods, form, as_json)


def show(
    period: Annotated[str, typer.Argument(help="YYYY-MM-DD or YYYY-MM.")],
    folder: DirOption = DEFAULT_DIR,
    form: FormatOption = "table",
    as_json: JsonOption = False,
) -> None:
    """Show the trial balance of a closed period."""
    print_report(
        folder,
        lambda snapshot: closing.frozen_trial_balance(snapshot, parse_period(period, "period")),
        form,
        as_json,
    )


async def verify(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Recompute each closed period from its entries. Exits with 1 if one has changed."""
    async with service_in(folder) as service, finance.snapshot_of(service) as snapshot:
        with progress_bar("Adding up"):
            moved = await closing.periods_that_moved(snapshot)
    periods = len(snapshot.calendar.closes)
    if as_json:
        print_json({"ok": not moved, "periods": periods, "moved": moved})
    elif moved:
        print(f"These differ from what was frozen: {', '.join(moved)}.")
    else:
        print(f"Closed periods: {periods:,}, each as it was frozen.")
    raise typer.Exit(1 if moved else 0)
