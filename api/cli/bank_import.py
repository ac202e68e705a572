"""`counterfoil bank import`, and the other commands on banks' files that need the books."""

import gc
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli import previews, reversal
from api.cli.bank import app
from api.cli.cases import By, Why
from api.cli.commands import add_commands
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    WhyOption,
    actor,
    fail,
    print_json,
    progress_bar,
    run,
    service_in,
)
from api.cli.reconcile import DryRunOption, show_outcome
from api.cli.reversal import ByOption, FileArgument
from domain.bank.cash_book import THE_BANK
from domain.core.money import format_money
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from reconciliation.bank.spool import Spool, check_files
from reconciliation.bank.summaries import account_summaries
from reconciliation.readers.errors import SettlementFileError
from service.workers.bank import bank_importer
from service.workers.settlement import bank_matcher, case_service

# The caches hold many small, acyclic values, which the collector would walk for nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def import_files(
    files: Annotated[
        list[Path], typer.Argument(help="camt, MT940, BAI2, pain.002 or NACHA files, or ZIPs.")
    ],
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
    dry_run: DryRunOption = False,
) -> None:
    """Import statements, status reports and returns. It is always safe to run again.

    Exits with 1 if they leave cases open, and with 2, booking nothing, if one cannot be read, does
    not add up or is not for an account of ours.
    """

    async def work(spool: Spool) -> dict[str, Any]:
        async with service_in(folder) as service:
            with progress_bar("Matching entries") as progress:
                return await bank_importer(service, actor()).run(spool, progress, dry_run=dry_run)

    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        settings = Installation.load(folder).settings
        with progress_bar("Reading files") as progress:
            checked = check_files(settings, [(path, path.name) for path in files], progress)
        with checked:
            outcome = run(work(checked))
    except (SettlementFileError, SettingsError) as error:
        fail(str(error))
    if as_json:
        print_json(outcome)
    else:
        show_outcome(outcome, "entry", "entries")
    raise typer.Exit(1 if outcome["case_count"] else 0)


async def accounts(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Show each bank account's last balance, and any gaps in its statements."""
    async with service_in(folder) as service:
        rows = await account_summaries(bank_matcher(service))
    if as_json:
        print_json({"data": rows})
        return
    for row in rows:
        name, currency = row["name"], row["currency"]
        if row["last_day"] is None:
            print(f"{name}: no statement yet")
            continue
        opening, balance = (format_money(row[x], currency) for x in ("opening_balance", "balance"))
        print(f"{name}: {balance} on {row['last_day']}, from {opening} on {row['first_day']}")
        for day, gap in row["gaps"].items():
            print(f"  {format_money(gap, currency)} is unexplained on {day}")
    if not rows:
        print("None is configured. Add one under [bank_accounts.NAME].")


def unmatch(
    item: Annotated[
        str,
        typer.Argument(
            help="The entry's id or case, or the provider payout or manual entry that it matches."
        ),
    ],
    by: By,
    why: Why,
    dry_run: previews.DryRunOption = False,
    yes: previews.YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Undo one entry's match, rule or resolution. It becomes a case again."""

    async def work(*, dry_run: bool) -> dict[str, Any]:
        async with service_in(folder) as service:
            cases = case_service(service, actor()).bank
            return (await cases.unmatch(item, by=by, why=why, dry_run=dry_run)).document()

    outcome = run(work(dry_run=True))
    if goes_on := previews.Preview(dry_run, yes, as_json).allows(outcome["consequences"]):
        outcome = run(work(dry_run=False))
    if as_json:
        print_json(outcome)
    elif goes_on:
        print(f"It is a case now. See `counterfoil cases show {outcome['case_id']}`.")


async def reverse(
    file: FileArgument,
    why: WhyOption,
    folder: DirOption = DEFAULT_DIR,
    by: ByOption = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Reverse a statement's import with new entries, or abandon an unfinished import.

    Above the threshold it waits for `bank approve`. The file can then be imported again.
    """
    await reversal.reverse(file, THE_BANK, why, folder, by, dry_run, as_json)


async def approve(
    file: FileArgument,
    folder: DirOption = DEFAULT_DIR,
    by: ByOption = None,
    as_json: JsonOption = False,
) -> None:
    """Approve and book a reversal that somebody else proposed."""
    await reversal.approve(file, THE_BANK, folder, by, as_json)


async def reject(
    file: FileArgument,
    why: WhyOption,
    folder: DirOption = DEFAULT_DIR,
    by: ByOption = None,
    as_json: JsonOption = False,
) -> None:
    """Reject a proposed reversal. The import stays booked."""
    await reversal.reject(file, THE_BANK, why, folder, by, as_json)


add_commands(app, ("import", import_files), accounts, unmatch, reverse, approve, reject)
