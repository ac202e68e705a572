"""`counterfoil journal`: manual journal entries, and write-offs of merchants' debts."""

import re
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    LimitOption,
    actor,
    fail,
    print_json,
    print_result,
    print_rows,
    service_in,
)
from api.cli.previews import DryRunOption, Preview, YesOption
from domain.core.money import EXPONENTS, MAX_AMOUNT, format_money
from domain.ledger.chart import Account
from domain.ledger.entries import Posting
from domain.manual_entries.entry import EntryStatus
from domain.operations.consequences import Booking
from domain.operations.wording import spaced
from finance.manual_entries import Document, EntryRequest, EntryResult, ManualEntries
from finance.payouts.exporting import Signatory
from projections.paging import PageRequest
from service.finance import manual_entries_of

_LINE = "ACCOUNT=AMOUNT"
_LINE_HELP = "In minor units, such as bank=1250, or bank=1250EUR for another currency. Repeat it."

EntryArgument = Annotated[str, typer.Argument(help="The entry's id, from `journal list`.")]
ByOption = Annotated[str | None, typer.Option("--by", help="Your name, if not your login.")]
DescriptionOption = Annotated[str, typer.Option(help="What the entry is for.")]
DateOption = Annotated[
    str | None, typer.Option("--date", help="An open day, as YYYY-MM-DD. By default, today.")
]
CurrencyOption = Annotated[str, typer.Option(help="An ISO 4217 code, such as USD.")]
KeyOption = Annotated[
    str | None,
    typer.Option("--idempotency-key", help="A second run with this key books nothing more."),
]

Step = Callable[[ManualEntries, str | None], Awaitable[EntryResult]]
"""Takes the idempotency key, or None for a dry run."""


def register(app: typer.Typer) -> None:
    group = add_group(app, "journal", "Make, approve and reverse manual journal entries.")
    add_commands(group, post, write_off, ("list", list_entries), show, approve, reject, reverse)


async def post(
    description: DescriptionOption,
    currency: CurrencyOption,
    debit: Annotated[list[str], typer.Option(metavar=_LINE, help=_LINE_HELP)],
    credit: Annotated[list[str], typer.Option(metavar=_LINE, help=_LINE_HELP)],
    folder: DirOption = DEFAULT_DIR,
    day: DateOption = None,
    by: ByOption = None,
    key: KeyOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Book an entry on the platform's accounts. Above the threshold it waits for approval."""
    sides = ((debit, 1), (credit, -1))
    postings = [_posting(text, currency, sign) for texts, sign in sides for text in texts]

    def step(entries: ManualEntries, key: str | None) -> Awaitable[EntryResult]:
        return entries.post(EntryRequest(_signatory(by), key, description, day), postings)

    await _carry_out(folder, Preview(dry_run, yes, as_json), key, step)


async def write_off(
    merchant: Annotated[str, typer.Argument(help="The id of the merchant that is in debt.")],
    description: DescriptionOption,
    currency: CurrencyOption,
    folder: DirOption = DEFAULT_DIR,
    amount: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_AMOUNT, help="In minor units. By default, the whole debt."),
    ] = None,
    by: ByOption = None,
    key: KeyOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Propose to write off a merchant's debt. It is booked once somebody else approves it."""
    code = currency_code(currency)

    def step(entries: ManualEntries, key: str | None) -> Awaitable[EntryResult]:
        request = EntryRequest(_signatory(by), key, description)
        return entries.write_off(request, merchant, code, amount)

    await _carry_out(folder, Preview(dry_run, yes, as_json), key, step)


async def reverse(
    entry: EntryArgument,
    description: DescriptionOption,
    folder: DirOption = DEFAULT_DIR,
    day: DateOption = None,
    by: ByOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Reverse an entry or a write-off with a new entry, which needs approval as that one did."""

    def step(entries: ManualEntries, key: str | None) -> Awaitable[EntryResult]:
        return entries.reverse(EntryRequest(_signatory(by), key, description, day), entry)

    await _carry_out(folder, Preview(dry_run, yes, as_json), None, step)


async def approve(
    entry: EntryArgument,
    folder: DirOption = DEFAULT_DIR,
    by: ByOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Approve and book an entry or a write-off that somebody else proposed."""

    def step(entries: ManualEntries, key: str | None) -> Awaitable[EntryResult]:
        return entries.approve(_signatory(by), entry, dry_run=key is None)

    await _carry_out(folder, Preview(dry_run, yes, as_json), None, step)


async def reject(
    entry: EntryArgument,
    folder: DirOption = DEFAULT_DIR,
    by: ByOption = None,
    as_json: JsonOption = False,
) -> None:
    """Reject an entry or a write-off that awaits approval. Nothing is booked."""
    async with service_in(folder) as service:
        document = (await manual_entries_of(service).reject(_signatory(by), entry)).document
    print_result(document, _status(document), as_json=as_json)


async def list_entries(
    folder: DirOption = DEFAULT_DIR,
    status: Annotated[EntryStatus | None, typer.Option(help="Only those in this state.")] = None,
    limit: LimitOption = 50,
    as_json: JsonOption = False,
) -> None:
    """List manual journal entries and write-offs, newest first."""
    async with service_in(folder) as service:
        page = await manual_entries_of(service).page(PageRequest(limit), status=status)
    rows = page.rows
    if not as_json:
        shown = ("id", "status", "totals", "merchant_id", "description")
        rows = [{name: row[name] for name in shown} | {"totals": _totals(row)} for row in rows]
    print_rows(rows, more=bool(page.next_cursor), as_json=as_json, empty="There are none.")


async def show(
    entry: EntryArgument, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """Show one entry with its postings, and who proposed and decided it."""
    async with service_in(folder) as service:
        found = await manual_entries_of(service).get(entry)
    booking = Booking(found["kind"], tuple(Posting(**each) for each in found["postings"]))
    named = ("description", "merchant_id", "effective_at", "proposed_by", "decided_by", "reverses")
    facts = [f"{spaced(x).capitalize()}: {found[x]}" for x in (*named, "reversal_id") if found[x]]
    print_result(found, "\n".join([_status(found), booking.sentence(), *facts]), as_json=as_json)


def currency_code(text: str) -> str:
    if text.upper() not in EXPONENTS:
        fail(f"{text} is not an ISO 4217 currency.")
    return text.upper()


def _posting(text: str, currency: str, sign: int) -> Posting:
    found = re.fullmatch(r"([!-<>-~]+)=([0-9]{1,15}) ?([A-Za-z]{3})?", text)
    if found is None:
        fail(f"{text}: give an account and an amount in minor units, such as bank=1250.")
    return Posting(Account(found[1]), currency_code(found[3] or currency), sign * int(found[2]))


def _signatory(name: str | None) -> Signatory:
    return Signatory(actor(), name or actor())


async def _carry_out(folder: Path, preview: Preview, key: str | None, step: Step) -> None:
    async with service_in(folder) as service:
        entries = manual_entries_of(service)
        # A repeated run may find its work done, which a dry run of it would be refused for.
        if key is None or preview.dry_run:
            tried = await step(entries, None)
            follows = tried.follows._replace(needs_approval=False).sentences()
            waits = ["It waits for a second approver."] * tried.follows.needs_approval
            if not preview.allows([*follows, *waits] or [_status(tried.document)]):
                if preview.as_json:
                    postings, needed = tried.document["postings"], tried.follows.needs_approval
                    print_json({"postings": postings, "needs_approval": needed, "notes": follows})
                return
        document = (await step(entries, key or secrets.token_hex(16))).document
    print_result(document, _status(document), as_json=preview.as_json)


def _totals(document: Document) -> str:
    return ", ".join(format_money(amount, code) for code, amount in document["totals"].items())


def _status(document: Document) -> str:
    text = f"{document['id']}, of {_totals(document)}, is {spaced(document['status'])}."
    if document["status"] == "awaiting_approval":
        text += (
            f" Somebody else must run:\n  counterfoil journal approve {document['id']} --by NAME"
        )
    return text
