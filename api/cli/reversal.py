"""`counterfoil settlement reverse`, and the commands that decide on a reversal that waits."""

from collections.abc import Awaitable, Callable
from hashlib import file_digest
from pathlib import Path
from typing import Annotated

import typer

from api.cli.commands import add_commands
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    LimitOption,
    WhyOption,
    actor,
    console,
    fail,
    print_json,
    print_rows,
    progress_bar,
    service_in,
)
from api.cli.reconcile import DryRunOption, ProviderOption, protocol_of, show_postings
from api.cli.settlement import MAX_SHOWN, app
from domain.bank.cash_book import THE_BANK
from domain.core.ids import is_id
from domain.core.money import format_money
from domain.core.refusals import RefusalError
from domain.settlement.files import file_id
from projections import settlement_files, settlement_queries
from projections.paging import PageRequest
from reconciliation.importing.reversal import Document, Reversal
from service.workers.settlement import reversal_of

FileArgument = Annotated[
    str, typer.Argument(help="The file that was imported, or its id from `settlement files`.")
]
ByOption = Annotated[str | None, typer.Option("--by", help="Your name, if not your login.")]


async def files(
    folder: DirOption = DEFAULT_DIR, limit: LimitOption = 50, as_json: JsonOption = False
) -> None:
    """List the imported files, newest first."""
    async with service_in(folder) as service, service.reads.fresh() as connection:
        page = await settlement_queries.files(connection, PageRequest(limit), provider=None)
    rows = [settlement_files.file_document(row) for row in page.rows]
    if not as_json:
        shown = ("id", "provider", "status", "first_day", "last_day", "name")
        rows = [
            {name: row[name] for name in shown}
            | {"_": row["proposal"] and "(reversal awaits approval)"}
            for row in rows
        ]
    print_rows(rows, more=bool(page.next_cursor), as_json=as_json, empty="There are none.")


async def reverse(
    file: FileArgument,
    provider: ProviderOption,
    why: WhyOption,
    folder: DirOption = DEFAULT_DIR,
    by: ByOption = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Reverse a file's import with new entries, or abandon an unfinished import.

    Above the threshold it waits for `settlement approve`. The file can then be imported again.
    """

    def step(reversal: Reversal) -> Awaitable[Document]:
        return reversal.preview() if dry_run else reversal.propose(by=by or actor(), why=why)

    await _work_on(folder, provider, file, step, as_json)


async def approve(
    file: FileArgument,
    provider: ProviderOption,
    folder: DirOption = DEFAULT_DIR,
    by: ByOption = None,
    as_json: JsonOption = False,
) -> None:
    """Approve and book a reversal that somebody else proposed."""
    await _work_on(folder, provider, file, lambda each: each.approve(by=by or actor()), as_json)


async def reject(
    file: FileArgument,
    provider: ProviderOption,
    why: WhyOption,
    folder: DirOption = DEFAULT_DIR,
    by: ByOption = None,
    as_json: JsonOption = False,
) -> None:
    """Reject a proposed reversal. The import stays booked."""
    await _work_on(
        folder, provider, file, lambda each: each.reject(by=by or actor(), why=why), as_json
    )


async def _work_on(
    folder: Path,
    provider: str,
    file: str,
    step: Callable[[Reversal], Awaitable[Document]],
    as_json: bool,
) -> None:
    detail = f"{file} was not imported under {provider}. See `counterfoil settlement files`."
    never_imported = RefusalError("not_found", "not_found", detail)
    stream = file if is_id(file, "fil") else file_id(provider, _sha256(Path(file)))
    if provider != THE_BANK:
        protocol_of(folder, provider)
    async with service_in(folder) as service:
        with progress_bar("Reversing lines") as progress:
            try:
                reversal = await reversal_of(service, stream, actor(), progress)
            except RefusalError as refusal:
                raise (never_imported if refusal.code == "not_found" else refusal) from None
            if reversal.file.received.provider != provider:
                raise never_imported
            document = await step(reversal)
    if as_json:
        print_json(document)
    else:
        _show(document)


def _sha256(path: Path) -> str:
    try:
        with path.open("rb") as content:
            return file_digest(content, "sha256").hexdigest()
    except OSError as error:
        fail(f"{path}: {error.strerror}. Give its id from `counterfoil settlement files` instead.")


def _show(file: Document) -> None:
    out, name = console(), f"{file['name']} under {file['provider']}"
    counts = f"Lines taken back: {file['lines_reversed']:,}. Cases ended: {file['cases_ended']:,}."
    if file["dry_run"]:
        out.print(f"Nothing is booked yet. Reversing {name} would give:", soft_wrap=True)
    elif file["reversal"]:
        out.print(f"The import of {name} is reversed.", soft_wrap=True)
    else:
        out.print(f"The import of {name} stays booked.", soft_wrap=True)
        return
    show_postings(file["postings"])
    out.print(counts, *file["notes"], sep="\n", soft_wrap=True)
    if file["needs_approval"] and not file["proposal"]:
        out.print("It is above the approval threshold, so it would need a second approver.")
    if file["kept"]:
        out.print("These were first reported by this file. They stay, and await a correct line:")
    for each in file["kept"][:MAX_SHOWN]:
        money = format_money(each["amount"], each["currency"])
        out.print(f"  {each['payment_id']} {each['kind']} of {money}", soft_wrap=True)
    if (more := len(file["kept"]) - MAX_SHOWN) > 0:
        out.print(f"  and {more:,} more: see --json")
    if names := ", ".join(each["name"] for each in file["import_again"]):
        out.print(f"These may hold some of its lines, so import them again afterwards: {names}")
    if proposal := file["proposal"]:
        amounts = ", ".join(format_money(n, code) for code, n in proposal["amounts"].items())
        command = f"counterfoil settlement approve --provider {file['provider']} {file['id']}"
        if file["provider"] == THE_BANK:
            command = f"counterfoil bank approve {file['id']}"
        out.print(f"{amounts} is above the threshold, so a second approver must run:")
        out.print(f"  {command} --by NAME", soft_wrap=True)


add_commands(app, files, reverse, approve, reject)
