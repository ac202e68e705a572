"""`counterfoil bank inspect`: looking at a bank's file without a database."""

import sys
from importlib import import_module
from json import dumps
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from domain.bank.statements import Balance
from domain.operations.wording import counted
from reconciliation.readers.bank.summary import BankSummary, inspect_bank_file
from reconciliation.readers.bank.values import money
from reconciliation.readers.errors import SettlementFileError

MAX_SHOWN = 50

_VERDICTS = {
    True: "The balances add up.",
    False: "It does not add up, so it cannot be imported:",
    None: "It has no opening and closing balance to check.",
}

app = typer.Typer(no_args_is_help=True)


def register(parent: typer.Typer) -> None:
    # The group's other commands load the whole service, which `inspect` starts sooner without.
    if sys.argv[1:3] != ["bank", "inspect"]:
        import_module("api.cli.bank_import")
    parent.add_typer(app, name="bank")


@app.callback()
def bank() -> None:
    """Work with banks' statements, status reports and returns."""


@app.command()
def inspect(
    file: Annotated[
        Path, typer.Argument(help="A camt, MT940, BAI2, pain.002 or NACHA file, or a ZIP of them.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Total a bank's file and check its balances. Nothing is booked.

    Exits with 1 if a statement does not add up, and with 2 if the file cannot be read.
    """
    errors = Console(stderr=True, markup=False, emoji=False, highlight=False)
    try:
        with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
            task = bar.add_task("Reading")
            summary = inspect_bank_file(
                file,
                lambda done, total: bar.update(task, completed=done, total=total),
                most_listed=MAX_SHOWN,
            )
    except SettlementFileError as error:
        errors.print(str(error), soft_wrap=True)
        raise typer.Exit(2) from None
    if as_json:
        document = {
            "format": summary.format,
            "entries": summary.entries,
            "net": summary.net,
            "adds_up": summary.adds_up,
            "statements": summary.statement_count,
            "answers": summary.answers_by_kind,
            "problems": summary.problems,
        }
        sys.stdout.write(dumps(document) + "\n")
    else:
        _show(summary, Console(markup=False, emoji=False, highlight=False))
    raise typer.Exit(1 if summary.adds_up is False else 0)


def _show(summary: BankSummary, console: Console) -> None:
    console.print(summary.format)
    if summary.answers or not summary.statement_count:
        console.print(counted(summary.answers, "answer"))
        for kind, count in sorted(summary.answers_by_kind.items()):
            console.print(f"  {kind.replace('_', ' ')}: {count:,}")
    if not summary.statement_count:
        return
    table = Table(
        Column("Account", overflow="fold"),
        Column("Day", no_wrap=True),
        *(Column(title, justify="right") for title in ("Opening", "Entries", "Closing")),
    )
    for head, end in summary.statements:
        table.add_row(
            head.account, end.day, _balance(end.opening), f"{end.entries:,}", _balance(end.closing)
        )
    console.print(table)
    if (unlisted := summary.statement_count - len(summary.statements)) > 0:
        console.print(f"and {unlisted:,} more")
    console.print(f"Booked entries: {summary.entries:,}")
    for currency, net in sorted(summary.net.items()):
        console.print(f"  Net: {money(net, currency)}")
    console.print(_VERDICTS[summary.adds_up])
    for problem in summary.problems:
        console.print(f"  {problem}", soft_wrap=True)


def _balance(balance: Balance | None) -> str:
    return money(balance.amount, balance.currency) if balance else ""
