"""`counterfoil reconcile`: taking a provider's settlement files into the books."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    books_in,
    console,
    fail,
    print_json,
    progress_bar,
    run,
)
from api.cli.settlement import MAX_SHOWN, DateOrderOption, DecimalMarkOption, EncodingOption
from api.duties.settlement import clerk_of
from infra.installation import Installation
from infra.settings.base import SettingsError
from reconciliation.importing.importer import Outcome, check_file, import_files
from reconciliation.readers import ReadOptions, SettlementFileError

ProviderOption = Annotated[str, typer.Option("--provider", help="Its name in counterfoil.toml.")]
MistakenOption = Annotated[
    str | None,
    typer.Option(help="Go on although these lines were imported under this provider by mistake."),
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
    mistaken_provider: MistakenOption = None,
) -> None:
    """Import, match and book settlement files. It is always safe to run again.

    Exits with 1 if they leave cases open, and with 2, booking nothing, if one cannot be read.
    """
    options = ReadOptions(encoding, decimal_mark, date_order)

    async def work() -> Outcome:
        async with books_in(folder) as service:
            with progress_bar("Reconciling lines") as progress:
                clerk = clerk_of(service, provider, actor())
                return await import_files(
                    clerk, checked, progress, mistaken_provider=mistaken_provider
                )

    # The caches hold many small, acyclic values, which the collector would walk for nothing.
    gc.freeze()
    gc.set_threshold(1_000_000)
    try:
        protocol = protocol_of(folder, provider)
        with progress_bar("Checking bytes") as progress:
            checked = [check_file(path, protocol, options, progress) for path in files]
        outcome = run(work())
    except (SettlementFileError, SettingsError) as error:
        fail(str(error))
    if as_json:
        print_json(outcome._asdict())
    else:
        _show(outcome)
    raise typer.Exit(1 if outcome.case_count else 0)


def _show(outcome: Outcome) -> None:
    out = console()
    became_cases = outcome.lines - outcome.matched - outcome.already_seen
    out.print(
        f"{outcome.lines:,} lines: {outcome.matched:,} matched or booked, "
        f"{outcome.already_seen:,} already seen, {became_cases:,} with a new case"
    )
    for case in outcome.cases[:MAX_SHOWN]:
        out.print(f"  {case['id']} {case['kind']}: {case['summary']}", soft_wrap=True)
    if outcome.case_count > MAX_SHOWN:
        out.print(f"  and {outcome.case_count - MAX_SHOWN:,} more: see `counterfoil cases list`")
