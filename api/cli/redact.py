"""`counterfoil redact`: erasing personal data."""

from collections.abc import Sequence
from typing import Annotated

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    fail,
    print_result,
    progress_bar,
    service_in,
)
from api.cli.previews import DryRunOption, Preview, YesOption
from domain.core.ids import is_id, is_merchant_id
from domain.core.refusals import not_found
from domain.erasure.commands import Erasure
from infra.security.payment_text import payment_filter
from operations.erasure import AT_ONCE, Eraser, consequences
from projections import merchants
from projections.paging import PageRequest
from projections.payment_queries import PaymentFilter
from service.erasure import eraser_of
from service.parts import Service


def register(app: typer.Typer) -> None:
    group = add_group(app, "redact", "Erase personal data for good. The books do not change.")
    add_commands(group, payments, merchant)


async def payments(
    ids: Annotated[list[str] | None, typer.Argument(help="The payments' ids.")] = None,
    folder: DirOption = DEFAULT_DIR,
    book: Annotated[
        str | None, typer.Option("--merchant", help="Find them among this merchant's payments.")
    ] = None,
    reference: Annotated[str | None, typer.Option(help="Those with this reference.")] = None,
    order_id: Annotated[str | None, typer.Option(help="Those of this order.")] = None,
    customer: Annotated[str | None, typer.Option(help="Those of this provider's customer.")] = None,
    every: Annotated[bool, typer.Option("--all", help="All of the merchant's payments.")] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Redact payments: by their ids, or a merchant's by reference, order or customer."""
    ways = sum(map(bool, (ids, reference, order_id, customer, every)))
    if ways != 1 or bool(ids) == bool(book):
        fail("Give ids, or --merchant with one of --reference, --order-id, --customer and --all.")
    if wrong := [each for each in ids or () if not is_id(each, "pay")]:
        fail(f"{wrong[0]} is not a payment's id.")
    async with service_in(folder) as service:
        eraser = eraser_of(service, actor())
        if book:
            fields = {"reference": reference, "order_id": order_id, "customer": customer}
            ids = await _matching(service, eraser, book, payment_filter(service.texts, **fields))
        if not ids:
            fail("No payment matches. One that is redacted is no longer found by its text.", 1)
        erasures = await _in_turn(eraser, ids, dry_run=True)
        if Preview(dry_run, yes, as_json).allows(consequences(erasures).sentences()):
            erasures = await _in_turn(eraser, ids, dry_run=False)
    _tell(erasures, dry_run=dry_run, as_json=as_json)


async def _matching(
    service: Service, eraser: Eraser, book: str, wanted: PaymentFilter
) -> list[str]:
    """A shopper may have paid through any of the merchant's sub-accounts."""
    reads = service.at(book).reads
    owner = await reads.query(merchants.merchant, book) if is_merchant_id(book) else None
    if owner is None:
        raise not_found("merchant")
    ids: list[str] = []
    for account in (book, *owner.sub_accounts.values()):
        cursor = None
        while True:
            some, cursor = await eraser.matching(account, wanted, PageRequest(10 * AT_ONCE, cursor))
            ids += some
            if cursor is None:
                break
    return ids


async def _in_turn(eraser: Eraser, ids: Sequence[str], *, dry_run: bool) -> list[Erasure]:
    erasures: list[Erasure] = []
    with progress_bar("Checking" if dry_run else "Redacting") as progress:
        for start in range(0, len(ids), AT_ONCE):
            erasures += await eraser.payments(ids[start : start + AT_ONCE], dry_run=dry_run)
            progress(len(erasures), len(ids))
    return erasures


async def merchant(
    merchant_id: Annotated[str, typer.Argument(help="Its id, which begins with mer_.")],
    folder: DirOption = DEFAULT_DIR,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Redact a merchant that has left: its payments are suspended, and its balances are zero."""
    async with service_in(folder) as service:
        eraser = eraser_of(service, actor())
        erasure = await eraser.merchant(merchant_id, dry_run=True)
        if Preview(dry_run, yes, as_json).allows(consequences([erasure]).sentences()):
            erasure = await eraser.merchant(merchant_id)
    _tell([erasure], dry_run=dry_run, as_json=as_json)


def _tell(erasures: list[Erasure], *, dry_run: bool, as_json: bool) -> None:
    ids = [each.subject for each in erasures]
    if dry_run:
        print_result({"matched": ids}, "\n".join(ids), as_json=as_json)
        return
    pending = [each.subject for each in erasures if not each.completed]
    text = f"Redacted {len(ids):,}."
    if pending:
        text += f" The service finishes {len(pending):,} of them once no provider needs the text."
    print_result({"redacted": ids, "pending": pending}, text, as_json=as_json)
