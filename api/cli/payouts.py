"""`counterfoil payouts` and `counterfoil beneficiary`."""

import sys
import tomllib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic import ValidationError

from api import finance
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    books_in,
    fail,
    print_json,
    progress_bar,
    run,
)
from domain.money import format_money, known_currency
from domain.payouts.batches import MAX_BATCH_NUMBER
from domain.payouts.payout import Outcome, Reason
from infra.beneficiaries import BankDetails
from projections.payouts import batch_document
from reconciliation.payouts import Clerk, PayoutOffice, marks_document
from reconciliation.reports.formats import printable

Result = TypeVar("Result")

ByOption = Annotated[str, typer.Option("--by", help="Your name, for the record.")]
BatchArgument = Annotated[int, typer.Argument(min=1, max=MAX_BATCH_NUMBER, help="Its number.")]
MerchantArgument = Annotated[str, typer.Argument(help="The merchant's id.")]

_MAX_DETAILS_BYTES = 64 * 1024
_NEXT_STEPS = {
    "awaiting_approval": "somebody else must run `counterfoil payouts approve {number}`",
    "written": "written to {file}",
    "already_there": "already in {file}",
    "not_here": "exported by a run that did not finish, and not in this folder. If the bank does "
    "not have it, send it what `counterfoil payouts file {number}` prints",
}


def register(app: typer.Typer) -> None:
    payouts = typer.Typer(help="Get payouts to the bank.", no_args_is_help=True)
    for command in (export, show, approve, file, mark):
        payouts.command()(command)
    app.add_typer(payouts, name="payouts")
    beneficiary = typer.Typer(help="Where merchants are paid.", no_args_is_help=True)
    beneficiary.command("set")(set_beneficiary)
    beneficiary.command("remove")(remove_beneficiary)
    beneficiary.command("show")(show_beneficiaries)
    app.add_typer(beneficiary, name="beneficiary")


def _at_office(folder: Path, task: Callable[[PayoutOffice], Awaitable[Result]]) -> Result:
    async def work() -> Result:
        async with books_in(folder) as service:
            return await task(finance.payout_office(service))

    return run(work())


def _headline(batch: dict[str, Any]) -> str:
    total = format_money(batch["total"], batch["currency"])
    count = "1 payout" if batch["payouts"] == 1 else f"{batch['payouts']:,} payouts"
    return f"Batch {batch['number']}, {count}, {total}"


def _account(shown: dict[str, Any]) -> str:
    account = f"{shown['name']}, ending {shown['account_ends_in']}" if shown["name"] else "erased"
    return printable(f"{account} (given by {shown['given_by']}, {shown['given_at'][:10]})")


def export(
    by: ByOption,
    out: Annotated[Path, typer.Option(help="The folder for the bank's files.")],
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Batch the payouts that are due, and write each batch that is ready, once.

    Exits with 1 if a batch needs attention other than an approval.
    """

    async def task(office: PayoutOffice) -> tuple[list[dict[str, Any]], dict[str, int]]:
        with progress_bar("Batches") as progress:
            return await office.pay_run(Clerk(actor(), by), out, progress), await office.holds()

    batches, held = _at_office(folder, task)
    if as_json:
        print_json({"batches": batches, "held": held})
    else:
        for batch in batches:
            step = batch["problem"] or _NEXT_STEPS[batch["result"]].format(**batch)
            print(f"{_headline(batch)}: {step}")
        for why, count in held.items():
            print(f"Held back for {why}: {count:,}. See `counterfoil report payouts`.")
        if not batches:
            print("There is nothing to export.")
    raise typer.Exit(int(any(batch["result"] in ("not_here", "refused") for batch in batches)))


def show(
    number: BatchArgument, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """A batch: who gets how much, and who gave those bank details when."""
    batch = _at_office(folder, lambda office: office.review(number))
    if as_json:
        print_json(batch)
        return
    print(f"{_headline(batch)}, made by {batch['made_by']}: {batch['stage']}")
    for line in batch["lines"]:
        amount = format_money(line["amount"], batch["currency"])
        print(f"  {line['payout_id']}  {amount:>20}  {_account(line)}")


def approve(
    number: BatchArgument,
    by: ByOption,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Approve a batch that somebody else made. The next export writes it."""
    batch = batch_document(_at_office(folder, lambda o: o.approve(Clerk(actor(), by), number)))
    if as_json:
        print_json(batch)
    else:
        print(f"{_headline(batch)}: approved by {batch['approved_by']}.")


def file(number: BatchArgument, by: ByOption, folder: DirOption = DEFAULT_DIR) -> None:
    """Print a batch's file, byte for byte as it was first exported."""
    made, first = _at_office(folder, lambda office: office.export(Clerk(actor(), by), number))
    if not first:
        print(f"Batch {number} was exported before. The bank must get it once.", file=sys.stderr)
    sys.stdout.buffer.write(made.text.encode())
    sys.stdout.buffer.flush()


def mark(
    outcome: Annotated[Outcome, typer.Argument()],
    by: ByOption,
    payout_ids: Annotated[list[str] | None, typer.Argument(metavar="[PAYOUT]...")] = None,
    batch: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_BATCH_NUMBER, help="Its payouts that have no outcome yet."),
    ] = None,
    reason: Reason | None = None,
    date: Annotated[str | None, typer.Option(help="The bank's day, as YYYY-MM-DD.")] = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Book what the bank did, or withhold payouts as failed. Exits with 1 if any is refused."""
    if bool(payout_ids) == (batch is not None):
        fail("Name payouts, or give --batch.")

    async def work() -> dict[str, Any]:
        async with books_in(folder) as service:
            office = finance.payout_office(service)
            marking = await finance.marking(service, outcome, reason, date)
            ids = payout_ids or await office.unanswered(batch or 0)
            return marks_document(await office.mark(Clerk(actor(), by), ids, marking))

    marks = run(work())
    if as_json:
        print_json(marks)
    else:
        print(f"Marked {outcome}: {len(marks['marked']):,}.")
        for refused in marks["refused"]:
            print(printable(f"Refused {refused['id']}: {refused['detail']}"))
    raise typer.Exit(1 if marks["refused"] else 0)


def set_beneficiary(
    merchant: MerchantArgument,
    currency: str,
    details: Annotated[
        typer.FileBinaryRead,
        typer.Argument(help='A file of lines such as `iban = "DE89..."`, or - for standard input.'),
    ],
    by: ByOption,
    folder: DirOption = DEFAULT_DIR,
) -> None:
    """Give a merchant's bank details. They come from a file, to stay out of the shell's history."""
    try:
        text = details.read(_MAX_DETAILS_BYTES).decode("utf-8-sig")
        account = BankDetails(**tomllib.loads(text))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        fail(f"The details cannot be read as TOML: {error}")
    except ValidationError as error:
        faults = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        fail("; ".join(faults).replace("Value error, ", ""))
    _change(folder, Clerk(actor(), by), merchant, currency, account)


def remove_beneficiary(
    merchant: MerchantArgument, currency: str, by: ByOption, folder: DirOption = DEFAULT_DIR
) -> None:
    """Hold back a merchant's further payouts in a currency."""
    _change(folder, Clerk(actor(), by), merchant, currency, None)


def _change(folder: Path, clerk: Clerk, book: str, code: str, account: BankDetails | None) -> None:
    try:
        currency = known_currency(code)
    except ValueError as error:
        fail(f"{printable(code)} {error}.")
    changed = _at_office(folder, lambda o: o.set_beneficiary(clerk, book, currency, account))
    print("Changed." if changed else "Nothing has changed.")


def show_beneficiaries(
    merchant: MerchantArgument, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """Where a merchant is paid, in each currency."""
    accounts = _at_office(folder, lambda office: office.beneficiaries(merchant))
    if as_json:
        print_json({"data": accounts})
    else:
        print("\n".join(f"{each['currency']}  {_account(each)}" for each in accounts) or "None.")
