"""`counterfoil fraud`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    console,
    print_json,
    run,
    service_in,
)
from api.cli.previews import DryRunOption, Preview
from domain.core.money import format_money
from domain.core.values import Instant, to_instant
from operations import fraud
from projections.documents import payment_document
from projections.paging import PageRequest
from projections.risk import review_document

PaymentArgument = Annotated[
    str, typer.Argument(metavar="PAYMENT", help="The payment's id: pay_...")
]
ByOption = Annotated[str, typer.Option(help="Who reviewed it.")]
WhyOption = Annotated[
    str, typer.Option(help="The reason. It is kept permanently: leave personal data out.")
]
DayOption = Annotated[
    datetime | None, typer.Option(formats=["%Y-%m-%d"], help="A day. It begins at midnight UTC.")
]


def register(app: typer.Typer) -> None:
    group = add_group(app, "fraud", "Review suspected fraud, and report chargeback rates.")
    add_commands(group, reviews, approve, reject, report)


async def reviews(
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The most to show.")] = 100,
    cursor: Annotated[str | None, typer.Option(help="Where the last page ended.")] = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """List the payments that await a fraud review, newest first."""
    async with service_in(folder) as service:
        page = await fraud.review_queue(service.shards, PageRequest(limit, cursor))
    rows = list(map(review_document, page.rows))
    if as_json:
        print_json({"data": rows, "next_cursor": page.next_cursor})
        return
    for each in rows:
        score = "no score" if each["score"] is None else f"score {each['score']:g}"
        state = f"held until {each['held_until'][:16]}Z" if each["held_until"] else "not held"
        amount = format_money(each["amount"], each["currency"])
        print(f"{each['payment_id']}  {amount}, {score}, {state}")
    if page.next_cursor:
        print(f"For more, add --cursor {page.next_cursor}")
    elif not rows:
        print("No payment awaits a review.")


def approve(
    payment_id: PaymentArgument,
    by: ByOption,
    why: WhyOption,
    folder: DirOption = DEFAULT_DIR,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Approve a payment that is held for review, so that it can be captured."""
    _review(folder, payment_id, "approved", by, why, Preview(dry_run, True, as_json))


def reject(
    payment_id: PaymentArgument,
    by: ByOption,
    why: WhyOption,
    folder: DirOption = DEFAULT_DIR,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Void a payment as fraud, or refund it if it is captured."""
    _review(folder, payment_id, "rejected", by, why, Preview(dry_run, True, as_json))


def _review(
    folder: Path, payment_id: str, outcome: fraud.ReviewOutcome, by: str, why: str, preview: Preview
) -> None:
    signed = {"actor": actor(), "by": by, "why": why}

    async def work() -> dict[str, Any]:
        async with service_in(folder) as service:
            books, settings = service.bus, service.settings.payments
            follows = (await fraud.preview_review(books, payment_id, outcome, **signed)).sentences()
            if not preview.allows(follows):
                return {"id": payment_id, "consequences": follows}
            reply = await fraud.review(books, settings, payment_id, outcome, **signed)
            return await service.texts.reveal(payment_document(reply.state))

    payment = run(work())
    if preview.as_json:
        print_json(payment)
    elif not preview.dry_run:
        print(f"{payment_id} is {outcome}. Its status is {payment['status']}.")


async def report(
    since: DayOption = None,
    until: DayOption = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Show the chargeback rate for each kind of fraud decision."""
    async with service_in(folder) as service:
        found = await fraud.chargeback_report(service.shards, _midnight(since), _midnight(until))
    if as_json:
        print_json(found.model_dump())
        return
    table = Table("Source", box=box.SIMPLE_HEAD)
    for heading in ("Decided", "Rejected", "Captured", "Charged back", "Rate"):
        table.add_column(heading, justify="right")
    for line in found.data:
        counts = line.decided, line.rejected, line.captured, line.charged_back
        rate = "" if line.chargeback_percent is None else f"{line.chargeback_percent:.2f}%"
        table.add_row(line.source, *(f"{count:,}" for count in counts), rate)
    console().print(table)


def _midnight(day: datetime | None) -> Instant | None:
    return None if day is None else to_instant(day.replace(tzinfo=UTC))
