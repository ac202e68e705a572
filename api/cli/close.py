"""`counterfoil close`."""

from pathlib import Path
from typing import Annotated

import typer

from api import finance
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    books_in,
    print_json,
    progress_bar,
    run,
)
from api.cli.reports import FormatOption, print_report
from domain.refusals import invalid
from reconciliation import closing
from reconciliation.payouts import Clerk
from reconciliation.reports.calendar import parse_period
from reconciliation.reports.formats import printable

CloserOption = Annotated[str | None, typer.Option("--by", help="Your name, if not your login.")]


def register(app: typer.Typer) -> None:
    close = typer.Typer(help="Close days and months.", no_args_is_help=True)
    for command in (day, month, show, verify):
        close.command()(command)
    close.command("list")(list_closed)
    app.add_typer(close, name="close")


def day(
    period: Annotated[str, typer.Argument(metavar="YYYY-MM-DD")],
    folder: DirOption = DEFAULT_DIR,
    by: CloserOption = None,
    as_json: JsonOption = False,
) -> None:
    """Close a day and all before it, and freeze its trial balance. Exits with 1 if blocked."""
    _close(folder, period, by, as_json, is_day=True)


def month(
    period: Annotated[str, typer.Argument(metavar="YYYY-MM")],
    folder: DirOption = DEFAULT_DIR,
    by: CloserOption = None,
    as_json: JsonOption = False,
) -> None:
    """Close a month and all before it, and freeze its trial balance. Exits with 1 if blocked."""
    _close(folder, period, by, as_json, is_day=False)


def _close(folder: Path, name: str, by: str | None, as_json: bool, *, is_day: bool) -> None:
    async def work() -> closing.Closing:
        period = parse_period(name, "period")
        if period.is_day != is_day:
            raise invalid("invalid_request", f"{name} is not a {'day' if is_day else 'month'}.")
        async with books_in(folder) as service:
            with progress_bar("Closing"):
                return await finance.close(service, Clerk(actor(), by or actor()), period)

    closed, blockers, count = run(work())
    if as_json:
        found = {"blockers": [blocker._asdict() for blocker in blockers], "blocker_count": count}
        facts = closing.close_document(closed) if closed else {"period": name}
        print_json({"closed": closed is not None, **facts, **found})
    elif closed:
        print(f"{name} is closed, in {closed.time_zone}. See `counterfoil close show {name}`.")
    else:
        print(f"{name} stays open. Resolve these unknowns, cases and unfinished imports:")
        for blocker in blockers:
            print(f"  {blocker.id}  {printable(blocker.detail)}")
        if count > len(blockers):
            print(f"  and {count - len(blockers):,} more")
    raise typer.Exit(0 if closed else 1)


def list_closed(
    folder: DirOption = DEFAULT_DIR, form: FormatOption = "table", as_json: JsonOption = False
) -> None:
    """The closed periods, in the order that they were closed."""
    print_report(folder, closing.closed_periods, form, as_json)


def show(
    period: Annotated[str, typer.Argument(help="YYYY-MM-DD or YYYY-MM.")],
    folder: DirOption = DEFAULT_DIR,
    form: FormatOption = "table",
    as_json: JsonOption = False,
) -> None:
    """The trial balance that a close froze."""
    print_report(
        folder,
        lambda moment: closing.frozen_trial_balance(moment, parse_period(period, "period")),
        form,
        as_json,
    )


def verify(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Add up each closed period afresh from its entries. Exits with 1 if one has moved."""

    async def work() -> tuple[int, list[str]]:
        async with books_in(folder) as service, finance.moment_of(service) as moment:
            with progress_bar("Adding up"):
                moved = await closing.periods_that_moved(moment)
            return len(moment.calendar.closes), moved

    periods, moved = run(work())
    if as_json:
        print_json({"ok": not moved, "periods": periods, "moved": moved})
    elif moved:
        print(f"These differ from what was frozen: {', '.join(moved)}.")
    else:
        print(f"Closed periods: {periods:,}, each as it was frozen.")
    raise typer.Exit(1 if moved else 0)
