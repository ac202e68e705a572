"""`counterfoil audit`: checking the books, with an installation or with none."""

import gc
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    fail,
    print_json,
    print_result,
    progress_bar,
    run,
)
from domain.bank.funds import Proof
from domain.core.money import EXPONENTS, format_money
from finance.audit import checkpoints
from finance.audit.checkpoints import AuditInputError, Checkpoint
from finance.audit.export import export_books, verify_export
from finance.audit.records import AuditResult
from finance.audit.shard import TAMPERED, problem_from, verify_shards
from finance.reports.formats import printable
from finance.reports.funds import BANK_RECONCILIATION, FUNDS, funds_rows, reconciliation_rows
from finance.reports.report import Layout, Row
from infra.clock import system_clock
from infra.event_store.databases import open_databases
from infra.projector.chains import Problem
from infra.settings.installation import Installation

CheckpointsOption = Annotated[
    list[Path] | None,
    typer.Option("--checkpoint", help="A file from `audit checkpoint`. Repeatable."),
]
PublicKeyOption = Annotated[
    str | None,
    typer.Option("--public-key", help="The key from `audit public-key`, or a file with it."),
]
OutputOption = Annotated[
    Path | None, typer.Option("--output", help="The file to write, instead of standard output.")
]


def register(app: typer.Typer) -> None:
    audit = add_group(app, "audit", "Check the ledger against the event log.")
    add_commands(audit, verify, public_key, checkpoint, export, ("verify-export", verify_offline))


def verify(
    folder: DirOption = DEFAULT_DIR,
    kept: CheckpointsOption = None,
    key: PublicKeyOption = None,
    as_json: JsonOption = False,
    print_progress: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Check that no record was changed or lost, and that every balance follows from the records.

    Exits with 1 on any problem.
    """
    genuine, forged = _authenticate(kept, key)

    async def work() -> AuditResult:
        try:
            async with open_databases(Installation.load(folder)) as databases:
                with progress_bar("Verifying") as bar:
                    progress = _print_percent if print_progress else bar
                    return await verify_shards(databases, progress, genuine, forged)
        except TAMPERED as error:
            return AuditResult(0, [problem_from(error)])

    collect_seldom()
    result = run(work())
    if as_json:
        print_json(_document(result))
    else:
        _show(result)
    raise typer.Exit(0 if result.ok else 1)


def _print_percent(percent: int, _: int) -> None:
    """For the console, which runs this command."""
    print(percent, flush=True)


async def public_key(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Print the key that checks this installation's checkpoints, for the auditor to keep."""
    with _readable():
        signing_key = checkpoints.signing_key(Installation.load(folder).folder)
    text = checkpoints.public_key_text(signing_key)
    print_result({"public_key": text}, text, as_json=as_json)


async def checkpoint(
    folder: DirOption = DEFAULT_DIR, output: OutputOption = None, as_json: JsonOption = False
) -> None:
    """Print a signed record of the log so far, as JSON, for the auditor to keep."""
    installation = Installation.load(folder)
    with _readable():
        key = checkpoints.signing_key(installation.folder)
    async with open_databases(installation) as databases:
        signed = await checkpoints.sign_checkpoint(
            databases, installation.settings.installation, key, system_clock()
        )
    with _writing(output) as write:
        write(signed.model_dump_json().encode() + b"\n")
    if output and as_json:
        print(signed.model_dump_json())


async def export(
    folder: DirOption = DEFAULT_DIR,
    book: Annotated[
        str | None,
        typer.Option(
            "--merchant",
            "--book",
            help="Only this merchant's id, or house for the platform's own events.",
        ),
    ] = None,
    output: OutputOption = None,
) -> None:
    """Export the event log, in a form that `audit verify-export` checks with no database."""
    installation = Installation.load(folder)
    async with open_databases(installation) as databases:
        with _writing(output) as write, progress_bar("Exporting") as progress:
            name = installation.settings.installation
            await export_books(databases, name, book, write, progress)


def verify_offline(
    file: Annotated[Path, typer.Argument(help="A file from `audit export`.")],
    kept: CheckpointsOption = None,
    key: PublicKeyOption = None,
    period: Annotated[
        str | None,
        typer.Option(
            "--closed", help="Print this closed day's or month's trial balance and proof of funds."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check an export and print its balances. It needs no installation and no database."""
    genuine, forged = _authenticate(kept, key)
    with _readable(), progress_bar("Verifying") as progress:
        checked = verify_export(file, genuine, progress, period)
    result, only, signed, balances, periods, proof = checked
    result = AuditResult(result.events, forged + result.problems)
    columns = ("book", "account", "currency", "amount")
    rows = [dict(zip(columns, (*at, n), strict=True)) for at, n in balances.items() if result.ok]
    proved = proof if proof and result.ok else Proof(funds=(), accounts=())
    funds, accounts = list(funds_rows(proved)), list(reconciliation_rows(proved))
    if as_json:
        more = {"only": only, "signed_events": signed, "closed_periods": periods, "balances": rows}
        print_json(_document(result) | more | {"funds": funds, "bank_reconciliation": accounts})
    else:
        print_balances(rows)
        _print_figures(FUNDS, funds)
        _print_figures(BANK_RECONCILIATION, accounts)
        _show(result)
        if result.ok:
            whose = f"only {only}" if only else "every book"
            print(f"The file holds {whose}. Checkpoints vouch for {signed:,} of its events.")
        if result.ok and periods:
            print(f"Closed periods that equal the sum of their entries: {len(periods):,}.")
    raise typer.Exit(0 if result.ok else 1)


def collect_seldom() -> None:
    """Collect garbage less often. Rescanning a replay's many live objects doubles its time."""
    gc.freeze()
    gc.set_threshold(1_000_000)


def print_balances(rows: Sequence[dict[str, Any]]) -> None:
    lines = [
        (
            printable("  ".join(filter(None, (row.get("book"), row["account"])))),
            printable(_money(abs(row["amount"]), row["currency"])),
            "credit" if row["amount"] < 0 else "debit",
        )
        for row in rows
        if row["amount"]
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, money, side in lines:
        print(f"{name:<{widths[0]}}  {money:>{widths[1]}} {side}")


def _print_figures(layout: Layout, rows: Sequence[Row]) -> None:
    for row in rows:
        print(f"\n{layout.title}")
        for name, heading, kind, *_ in layout.columns:
            value = _money(row[name], row["currency"]) if kind == "money" else row[name] or "none"
            print(printable(f"  {heading:<20}{value:>28}"))


def _money(amount: int, currency: str) -> str:
    # A currency may have left ISO 4217 since it was booked.
    return format_money(amount, currency) if currency in EXPONENTS else f"{amount} minor {currency}"


def _document(result: AuditResult) -> dict[str, Any]:
    problems = [problem._asdict() for problem in result.problems]
    return {"ok": result.ok, "events": result.events, "problems": problems}


def _show(result: AuditResult) -> None:
    for problem in result.problems:
        print(printable(f"{problem.kind}: {problem.detail}"))
    count = len(result.problems)
    print(f"Verified {result.events:,} events: {count or 'no'} problem{'s' * (count != 1)}.")


def _authenticate(
    paths: Iterable[Path] | None, key: str | None
) -> tuple[list[Checkpoint], list[Problem]]:
    if paths is None and key is None:
        return [], []
    if paths is None or key is None:
        fail(
            "Give --checkpoint and --public-key together. The installation's own key is not "
            "used, since whoever rewrote its log could replace that too."
        )
    with _readable():
        return checkpoints.authenticate(paths, checkpoints.read_public_key(key))


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except (AuditInputError, OSError) as error:
        fail(printable(str(error)))


@contextmanager
def _writing(path: Path | None) -> Iterator[Callable[[bytes], object]]:
    """Write a file atomically, and never overwrite an existing one."""
    if path is None:
        yield sys.stdout.buffer.write
        sys.stdout.buffer.flush()
        return
    if path.exists() or not path.parent.is_dir():
        fail(f"{path} exists already." if path.exists() else f"{path.parent} is not a folder.")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as drafts:
        draft = Path(drafts, path.name)
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            yield file.write
        draft.replace(path)
