"""`counterfoil payouts`."""

import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    fail,
    print_json,
    print_result,
    progress_bar,
    run,
    service_in,
)
from domain.core.money import format_money
from domain.ledger.payout_rules import Outcome
from domain.operations.wording import account_title, capitalized, counted, reason_text, spaced
from domain.payouts.batches import MAX_BATCH_NUMBER
from domain.payouts.payout import NewOutcome, Reason
from finance.payouts import cover
from finance.payouts.exporting import Signatory
from finance.payouts.outcomes import Marks
from finance.payouts.service import PayoutService
from finance.reports.formats import printable
from projections.payout_queries import proposal_document
from service import finance

ByOption = Annotated[str, typer.Option("--by", help="Your name, for the record.")]
BatchArgument = Annotated[
    int, typer.Argument(min=1, max=MAX_BATCH_NUMBER, help="The payout batch's number.")
]
ProposalArgument = Annotated[
    str, typer.Argument(metavar="PROPOSAL", help="An id from `payouts proposals`.")
]

_NEXT_STEPS = {
    "awaiting_approval": "somebody else must run `counterfoil payouts approve {number}`, after "
    "`counterfoil payouts show {number}`",
    "empty": "nothing is left to export",
    "written": "written to {file}",
    "already_there": "already in {file}",
    "not_here": "exported by a run that did not finish, and not in this folder. If the bank does "
    "not have it, send it what `counterfoil payouts file {number}` prints",
}


def register(app: typer.Typer) -> None:
    payouts = add_group(
        app, "payouts", "Export payout batches for the bank, and record their outcomes."
    )
    add_commands(
        payouts, export, show, approve, file, mark, proposals, approve_outcome, reject_outcome
    )


@asynccontextmanager
async def payouts_in(folder: Path) -> AsyncIterator[PayoutService]:
    async with service_in(folder) as service:
        yield finance.payout_service_of(service)


def _print_withheld(batch: dict[str, Any]) -> None:
    for payout_id, why in batch["withheld_for"].items():
        print(f"  Withheld {payout_id}: {reason_text(why)}.")


def print_shortfalls(batches: Iterable[dict[str, Any]], *, ask: bool = False) -> None:
    warnings = cover.warnings(batches)
    for warning in warnings:
        print(f"  {warning}")
    if warnings and ask and sys.stdin.isatty() and sys.stdout.isatty():
        typer.confirm("Approve it regardless?", abort=True)


def batch_headline(batch: dict[str, Any]) -> str:
    total = format_money(batch["total"], batch["currency"])
    return f"Payout batch {batch['number']}, {counted(batch['payouts'], 'payout')}, {total}"


def account_text(shown: dict[str, Any]) -> str:
    account = f"{shown['name']}, ending {shown['account_ends_in']}" if shown["name"] else "erased"
    when = _minute(shown["given_at"])
    return printable(
        f"{account} (given by {shown['given_by']}, {when}, with {shown['given_with']})"
    )


def _minute(time: str) -> str:
    return f"{time[:10]} {time[11:16]} UTC"


def _changes(line: dict[str, Any]) -> Iterator[str]:
    if previous := line["previous"]:
        fields = ", ".join(previous["changed_fields"]) or "details"
        yield f"CHANGED {fields} on {_minute(line['given_at'])}. Before: {account_text(previous)}"
    elif line["details_changed"]:
        yield "NEW: no approved batch has gone to these details."
    if line["replaced_at"]:
        yield f"REPLACED on {_minute(line['replaced_at'])}, after this payout was batched."


def print_line(line: dict[str, Any], currency: str) -> None:
    print(
        f"  {line['payout_id']}  {format_money(line['amount'], currency):>20}  {account_text(line)}"
    )
    for change in _changes(line):
        print(f"    {change}")


async def export(
    out: Annotated[Path, typer.Option(help="The folder for the bank's files.")],
    by: Annotated[str | None, typer.Option(help="Your name, if not your login.")] = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Group due payouts into batches, and write the bank file of each that is ready.

    Exits with 1 if a batch needs attention other than an approval.
    """
    maker = Signatory(actor(), actor() if by is None else by)
    async with payouts_in(folder) as payouts:
        with progress_bar("Batches") as progress:
            batches = await payouts.pay_run(maker, out, progress)
        held = await payouts.holds()
    if as_json:
        print_json({"batches": batches, "held": held})
    else:
        for batch in batches:
            step = batch["problem"] or _NEXT_STEPS[batch["result"]].format(**batch)
            if batch["run"] and batch["result"] == "awaiting_approval":
                step = f"somebody must run `counterfoil pay-run approve {batch['run']}`"
            print(f"{batch_headline(batch)}: {step}")
            print_shortfalls([batch])
            _print_withheld(batch)
        for why, count in held.items():
            print(f"Held back, as {reason_text(why)}: {count:,}. See `counterfoil report payouts`.")
        if not batches:
            print("There is nothing to export.")
    raise typer.Exit(int(any(batch["result"] in ("not_here", "refused") for batch in batches)))


async def show(
    number: BatchArgument, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """Show a payout batch: who gets how much, and which bank details changed."""
    async with payouts_in(folder) as payouts:
        batch = await payouts.review(number)
    if as_json:
        print_json(batch)
        return
    print(f"{batch_headline(batch)}, made by {batch['made_by']}: {spaced(batch['status'])}")
    print_shortfalls([batch])
    if (file := batch["file"])["bank_account"]:
        facts = (f"{spaced(name)}: {value}" for name, value in file.items() if value)
        print(f"  {capitalized('; '.join(facts))}")
    for line in batch["lines"]:
        print_line(line, batch["currency"])
        if line["held_for"]:
            fate = "wait" if line["waits"] else "be withheld"
            print(f"    It will {fate}: {line['problem'] or reason_text(line['held_for'])}.")


async def approve(
    number: BatchArgument,
    by: ByOption,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Approve a payout batch that somebody else made. The next export writes it."""
    async with payouts_in(folder) as payouts:
        reviewed = await payouts.review(number)
        changed = [line for line in reviewed["lines"] if any(_changes(line))]
        if changed and not as_json:
            print("Check these bank details:")
            for line in changed:
                print_line(line, reviewed["currency"])
        if not as_json:
            print_shortfalls([reviewed], ask=True)
        batch = await payouts.approve(Signatory(actor(), by), number)
    if as_json:
        print_json(batch | {"changed_details": changed})
    else:
        print(f"{batch_headline(batch)}: approved by {batch['approved_by']}.")
        _print_withheld(batch)


async def file(number: BatchArgument, by: ByOption, folder: DirOption = DEFAULT_DIR) -> None:
    """Print a payout batch's bank file, byte for byte as it was first exported."""
    async with payouts_in(folder) as payouts:
        made, first = await payouts.export(Signatory(actor(), by), number)
    if not first:
        print(f"Batch {number} was exported before. The bank must get it once.", file=sys.stderr)
    sys.stdout.buffer.write(made.text.encode())
    sys.stdout.buffer.flush()


def mark(
    outcome: Annotated[NewOutcome, typer.Argument(help="What became of the payouts.")],
    by: ByOption,
    payout_ids: Annotated[
        list[str] | None, typer.Argument(metavar="[PAYOUT]...", help="Their ids, or give --batch.")
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_BATCH_NUMBER,
            help="This batch's payouts that have no outcome, or the one in --instead-of.",
        ),
    ] = None,
    instead_of: Annotated[
        Outcome | None, typer.Option(help="Correct this outcome, which was booked by mistake.")
    ] = None,
    reason: Annotated[Reason | None, typer.Option(help="Why they failed or came back.")] = None,
    date: Annotated[
        str | None, typer.Option(help="The date on the bank statement, as YYYY-MM-DD.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would be booked.")
    ] = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Record payouts as paid, failed or returned, or correct such an outcome.

    Above the threshold, giving back an exported payout's money or correcting an outcome waits for a
    second approver. With --batch it asks first, on a terminal. Exits with 1 if any is refused.
    """
    if bool(payout_ids) == (batch is not None):
        fail("Name payouts, or give --batch.")

    async def work(ids: list[str] | None, *, dry_run: bool) -> Marks:
        async with service_in(folder) as service:
            outcomes = finance.payout_outcomes(service)
            marking = await finance.marking(service, outcome, reason, date, instead_of)
            ids = ids or await outcomes.of_batch(batch or 0, marking)
            return await outcomes.mark(Signatory(actor(), by), ids, marking, dry_run=dry_run)

    if batch and not dry_run and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        preview = run(work(None, dry_run=True))
        if payout_ids := [each.payout.id for each in preview.planned]:
            print(_entries(preview.document()), file=sys.stderr)
            typer.confirm(f"Mark these {len(payout_ids):,} {outcome}?", abort=True, err=True)
    marks = run(work(payout_ids, dry_run=dry_run))
    _report(marks, None if dry_run else outcome, as_json)


async def proposals(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """List the payout outcomes that await a second approver, and what each would book."""
    async with service_in(folder) as service:
        outcomes = finance.payout_outcomes(service)
        waiting = await outcomes.open_proposals()
        reviews = [(await outcomes.review(each.id)).document() for each in waiting]
    if as_json:
        print_json({"data": reviews})
        return
    for review in reviews:
        print(_proposal_headline(review["proposal"]))
        print(_entries(review))
        _print_refused(review)
    if not reviews:
        print("No outcome awaits approval.")


async def approve_outcome(
    proposal_id: ProposalArgument,
    by: ByOption,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Approve and book an outcome that somebody else proposed. Exits with 1 if any is refused."""
    async with service_in(folder) as service:
        marks = await finance.payout_outcomes(service).approve(Signatory(actor(), by), proposal_id)
    _report(marks, marks.proposal.proposed.outcome if marks.proposal else None, as_json)


async def reject_outcome(
    proposal_id: ProposalArgument,
    by: ByOption,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Reject a proposed outcome, or withdraw your own. Nothing is booked."""
    async with service_in(folder) as service:
        outcomes = finance.payout_outcomes(service)
        rejected = proposal_document(await outcomes.reject(Signatory(actor(), by), proposal_id))
    print_result(rejected, _proposal_headline(rejected), as_json=as_json)


def _report(marks: Marks, marked_as: NewOutcome | None, as_json: bool) -> None:
    """`marked_as` is None after a dry run."""
    shown = marks.document()
    if as_json:
        print_json(shown)
    else:
        if marked_as is None or marks.needs_approval:
            print(_entries(shown))
        if marked_as is None:
            second = ", and it would need a second approver" if marks.needs_approval else ""
            print(f"Nothing was booked{second}.")
        else:
            notes = () if marks.needs_approval else marks.notes
            print(f"Marked {marked_as}: {len(marks.marked):,}.", *notes, sep="\n")
        if marks.needs_approval and marks.proposal:
            command = f"counterfoil payouts approve-outcome {marks.proposal.id}"
            print(f"It is above the threshold, so somebody else must run `{command}`.")
        _print_refused(shown)
    raise typer.Exit(1 if marks.refused else 0)


def _entries(marks: dict[str, Any]) -> str:
    lines = [
        f"  {entry['payout_id']}  {format_money(entry['amount'], entry['currency']):>20}  "
        f"{entry['effective_at'][:10]}  debit {account_title(entry['debit'])}; "
        f"credit {account_title(entry['credit'])}"
        for entry in marks["entries"]
    ]
    return "\n".join(
        [*lines, f"  In all: {totals_text(marks['totals']) or 'nothing'}", *marks["notes"]]
    )


def totals_text(totals: dict[str, int]) -> str:
    return ", ".join(format_money(total, currency) for currency, total in totals.items())


def _proposal_headline(proposal: dict[str, Any]) -> str:
    what = proposal["outcome"]
    what += f" instead of {proposal['instead_of']}" if proposal["instead_of"] else ""
    what += f" ({spaced(proposal['reason'])})" if proposal["reason"] else ""
    return (
        f"{proposal['id']}: {totals_text(proposal['totals'])} {what}, "
        f"proposed by {proposal['proposed_by']}: {spaced(proposal['status'])}"
    )


def _print_refused(marks: dict[str, Any]) -> None:
    for refused in marks["refused"]:
        print(printable(f"Refused {refused['id']}: {refused['detail']}"))
