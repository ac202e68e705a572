"""`counterfoil settlement inspect`: looking at a provider's file without a database."""

import sys
from dataclasses import asdict
from importlib import import_module
from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from domain.core.money import format_money
from domain.operations.wording import counted
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import DateOrder, DecimalMark, ReadOptions
from reconciliation.readers.summary import Summary, summarize

MAX_SHOWN = 20

EncodingOption = Annotated[
    str, typer.Option("--encoding", help="The encoding of a CSV file, such as cp1252 or utf-16.")
]
DecimalMarkOption = Annotated[
    DecimalMark | None,
    typer.Option("--decimal-mark", help="How to read 1,234 where the file does not show it."),
]
DateOrderOption = Annotated[
    DateOrder | None,
    typer.Option("--date-order", help="How to read 01/02/2024 where the file does not show it."),
]

app = typer.Typer(no_args_is_help=True)


def register(parent: typer.Typer) -> None:
    # The group's other commands load the whole service, which `inspect` starts sooner without.
    if sys.argv[1:3] != ["settlement", "inspect"]:
        import_module("api.cli.reversal")
    parent.add_typer(app, name="settlement")


@app.callback()
def settlement() -> None:
    """Inspect providers' settlement files, and reverse their imports."""


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="A Stripe or Adyen file, as CSV or XLSX.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    encoding: EncodingOption = ReadOptions.encoding,
    decimal_mark: DecimalMarkOption = None,
    date_order: DateOrderOption = None,
) -> None:
    """Total a settlement file and check its arithmetic. Nothing is booked.

    Exits with 1 if a row does not add up, and with 2 if the file cannot be read.
    """
    errors = _console(stderr=True)
    try:
        with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
            task = bar.add_task("Reading")
            summary = summarize(
                file,
                ReadOptions(encoding, decimal_mark, date_order),
                lambda done, total: bar.update(task, completed=done, total=total),
            )
    except SettlementFileError as error:
        errors.print(str(error), soft_wrap=True)
        raise typer.Exit(2) from None
    if as_json:
        sys.stdout.write(dumps(asdict(summary)) + "\n")
    else:
        _show(summary, _console(stderr=False))
    # A batch's remainder is no proof of a fault: a file may hold only part of the batch.
    raise typer.Exit(1 if summary.wrong_rows else 0)


def _console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _show(summary: Summary, console: Console) -> None:
    console.print(f"{summary.format}, {counted(summary.lines, 'line')}")
    console.print(f"SHA-256 {summary.sha256}", soft_wrap=True)
    table = Table(Column("Type", overflow="fold"), Column("Net", justify="right", overflow="fold"))
    for row_type, totals in sorted(summary.net.items()):
        for currency, net in sorted(totals.items()):
            table.add_row(row_type, format_money(net, currency))
    console.print(table)

    _list(
        console,
        "Rows that do not add up",
        summary.wrong_rows,
        [f"line {row.line}: {row.problem}" for row in summary.row_problems],
    )
    _list(
        console,
        "Provider payouts that do not sum to zero, so are wrong or only partly in this file",
        len(summary.batch_remainders),
        [
            f"{' '.join(filter(None, (batch.account, batch.batch)))}: "
            f"{format_money(batch.remainder, batch.currency)} left, "
            f"{'after its' if batch.has_payout else 'with no'} payout"
            for batch in summary.batch_remainders[:MAX_SHOWN]
        ],
    )
    _list(
        console,
        "Rows that repeat an earlier one, counted above but booked once",
        summary.repeated_keys,
        [f"line {repeat.line}: {repeat.key}" for repeat in summary.repeats],
    )
    if summary.unbookable:
        console.print(f"Cannot be reconciled: {summary.unbookable}", style="red", soft_wrap=True)


def _list(console: Console, heading: str, count: int, entries: list[str]) -> None:
    if not count:
        return
    console.print(f"{heading}: {count:,}", style="bold", soft_wrap=True)
    for entry in entries[:MAX_SHOWN]:
        console.print(f"  {entry}", soft_wrap=True)
    if count > MAX_SHOWN:
        console.print(f"  and {count - MAX_SHOWN:,} more")
