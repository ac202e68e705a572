"""`counterfoil reconcile`: taking a provider's settlement files into the books."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Column, Table

from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    console,
    fail,
    print_json,
    progress_bar,
    run,
    service_in,
)
from api.cli.import_processes import MAX_PROCESSES, checked_files, default_processes
from api.cli.settlement import MAX_SHOWN, DateOrderOption, DecimalMarkOption, EncodingOption
from domain.core.money import format_money
from domain.operations.wording import account_title, case_title, counted
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from reconciliation.importing.importer import CheckedFile, import_files, in_zones, preview_files
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import ReadOptions
from service.workers.settlement import line_poster_for

ProviderOption = Annotated[
    str, typer.Option("--provider", help="The provider's name in counterfoil.toml.")
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Show what would be booked, and book nothing.")
]
ProcessesOption = Annotated[
    int | None,
    typer.Option(
        min=1, max=MAX_PROCESSES, help="How many work at once. For large files, one for each core."
    ),
]


def register(app: typer.Typer) -> None:
    app.command()(reconcile)


def protocol_of(folder: Path, provider: str) -> str:
    providers = Installation.load(folder).settings.providers
    if provider not in providers:
        known = ", ".join(providers) or "none"
        raise SettingsError(f"No provider is named {provider!r}. Configured: {known}.")
    return providers[provider].protocol


def reconcile(
    files: Annotated[list[Path], typer.Argument(help="Settlement files, as CSV or XLSX.")],
    provider: ProviderOption,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
    encoding: EncodingOption = ReadOptions.encoding,
    decimal_mark: DecimalMarkOption = None,
    date_order: DateOrderOption = None,
    dry_run: DryRunOption = False,
    processes: ProcessesOption = None,
) -> None:
    """Import, match and book settlement files. It is always safe to run again.

    Exits with 1 if they leave cases open, and with 2, booking nothing, if one cannot be read or is
    another account's.
    """
    options = ReadOptions(encoding, decimal_mark, date_order)

    async def work(checked: list[CheckedFile]) -> dict[str, Any]:
        async with service_in(folder) as service:
            with progress_bar("Reconciling lines") as progress:
                poster = line_poster_for(service, provider, actor())
                poster = replace(poster, is_alone=lambda: service.shard.is_holder)
                if dry_run:
                    return await preview_files(poster, checked, progress)
                return (await import_files(poster, checked, progress))._asdict()

    # The caches hold many small, acyclic values, which the collector would walk for nothing.
    gc.freeze()
    gc.set_threshold(1_000_000)
    try:
        protocol = protocol_of(folder, provider)
        settings = Installation.load(folder).settings
        with checked_files(
            folder,
            files,
            protocol,
            in_zones(options, settings, provider),
            processes=processes or default_processes(files),
            shards=settings.database.shard_count,
        ) as checked:
            outcome = run(work(checked))
    except (SettlementFileError, SettingsError) as error:
        fail(str(error))
    if as_json:
        print_json(outcome)
    else:
        show_outcome(outcome, "line", "lines")
    raise typer.Exit(1 if outcome["case_count"] else 0)


def show_postings(postings: list[dict[str, Any]]) -> None:
    sides = (Column(side, justify="right", overflow="fold") for side in ("Debit", "Credit"))
    table = Table(Column("Account", overflow="fold"), *sides)
    for each in postings:
        money = format_money(abs(each["amount"]), each["currency"])
        table.add_row(
            account_title(each["account"]), *((money, "") if each["amount"] > 0 else ("", money))
        )
    console().print(table if postings else "No balance changes.")


def show_outcome(outcome: dict[str, Any], noun: str, plural: str) -> None:
    out = console()
    lines, matched, seen = outcome[plural], outcome["matched"], outcome["already_seen"]
    if is_dry := outcome.get("dry_run"):
        out.print("This is a dry run, and nothing was booked. An import would book:")
        show_postings(outcome["postings"])
    out.print(
        f"{counted(lines, noun, plural)}: {matched:,} matched or booked, "
        f"{seen:,} already seen, {lines - matched - seen:,} with a new case"
    )
    for note in outcome["notes"]:
        out.print(note, soft_wrap=True)
    for case in outcome["cases"][:MAX_SHOWN]:
        name = case_title(case["kind"]) if is_dry else f"{case['id']} {case['kind']}"
        out.print(f"  {name}: {case['summary']}", soft_wrap=True)
    if (more := outcome["case_count"] - MAX_SHOWN) > 0:
        out.print(f"  and {more:,} more: see {'--json' if is_dry else '`counterfoil cases list`'}")
    for batch in outcome.get("batch_remainders", ())[:MAX_SHOWN]:
        left = format_money(batch["remainder"], batch["currency"])
        out.print(f"  Provider payout {batch['batch']} differs from its lines by {left}.")
