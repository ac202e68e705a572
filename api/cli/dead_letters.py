"""`counterfoil dead-letters`: webhooks and payments that wait for a person."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    LimitOption,
    WhyOption,
    actor,
    books_in,
    fail,
    print_json,
    print_rows,
    progress_bar,
    run,
)
from api.controls import dead_letters_of
from domain.refusals import RefusalError
from infra.inbox.controls import Operator
from infra.inbox.dead_letters import DeadLetters, Kind
from projections.paging import Page, PageRequest

IdsArgument = Annotated[list[str] | None, typer.Argument(help="Ids from the list: whk_… or pay_….")]
AllOption = Annotated[Kind | None, typer.Option("--all", help="Every dead letter of this kind.")]

_KINDS: tuple[Kind, ...] = ("payment", "webhook")
_PAGE = 1_000


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Webhooks and payments that wait for a person.", no_args_is_help=True)
    group.command("list")(show_list)
    for command in (redrive, cancel, unknowns, settle):
        group.command()(command)
    app.add_typer(group, name="dead-letters")


def show_list(
    folder: DirOption = DEFAULT_DIR,
    kind: Annotated[Kind | None, typer.Option(help="Only this kind.")] = None,
    limit: LimitOption = 100,
    as_json: JsonOption = False,
) -> None:
    """List the dead letters of each kind, newest first."""

    async def work() -> list[Page]:
        async with books_in(folder) as service:
            letters, kinds = dead_letters_of(service), (kind,) if kind else _KINDS
            return [await letters.page(each, PageRequest(limit)) for each in kinds]

    pages = run(work())
    rows, more = [row for page in pages for row in page.rows], any(p.next_cursor for p in pages)
    print_rows(rows, more=more, as_json=as_json, empty="There are no dead letters.")


def redrive(
    why: WhyOption,
    ids: IdsArgument = None,
    every: AllOption = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Try again with a full set of retries. A capture, void or refund keeps its key."""
    _act_on_each(folder, DeadLetters.redrive, "redriven", ids, every, why, as_json=as_json)


def cancel(
    why: WhyOption,
    ids: IdsArgument = None,
    every: AllOption = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Give up: the webhook is never processed, or what could not be sent is never sent."""
    _act_on_each(folder, DeadLetters.cancel, "canceled", ids, every, why, as_json=as_json)


def _act_on_each(
    folder: Path,
    act: Callable[[DeadLetters, str, Operator], Awaitable[None]],
    done_as: str,
    ids: list[str] | None,
    every: Kind | None,
    why: str,
    *,
    as_json: bool,
) -> None:
    if bool(ids) == bool(every):
        fail("Give either ids or --all KIND.")
    done: list[str] = []
    refused: dict[str, str] = {}

    async def work() -> None:
        by = Operator(actor(), why)
        async with books_in(folder) as service:
            letters = dead_letters_of(service)
            chosen = await _all_ids(partial(letters.page, every)) if every else ids or []
            with progress_bar("Dead letters") as report:
                for count, letter_id in enumerate(dict.fromkeys(chosen), start=1):
                    try:
                        await act(letters, letter_id, by)
                        done.append(letter_id)
                    except RefusalError as refusal:
                        refused[letter_id] = refusal.detail
                    report(count, len(chosen))

    run(work())
    if as_json:
        print_json({done_as: done, "refused": refused})
    else:
        print(f"{done_as.capitalize()}: {len(done):,}.")
    if refused:
        fail("\n".join(f"{letter_id}: {detail}" for letter_id, detail in refused.items()))


async def _all_ids(fetch: Callable[[PageRequest], Awaitable[Page]]) -> list[str]:
    """Oldest first."""
    page = await fetch(PageRequest(_PAGE))
    ids = [row["id"] for row in page.rows]
    while page.next_cursor:
        page = await fetch(PageRequest(_PAGE, page.next_cursor))
        ids += [row["id"] for row in page.rows]
    return ids[::-1]


def unknowns(
    folder: DirOption = DEFAULT_DIR, limit: LimitOption = 100, as_json: JsonOption = False
) -> None:
    """List the attempts that a provider has given no result for, newest first."""

    async def work() -> Page:
        async with books_in(folder) as service:
            return await dead_letters_of(service).unknowns(PageRequest(limit))

    rows, cursor = run(work())
    print_rows(rows, more=bool(cursor), as_json=as_json, empty="Nothing is unknown.")


def settle(
    attempt_id: Annotated[str, typer.Argument(help="An id from `dead-letters unknowns`.")],
    outcome: Annotated[Literal["approved", "not_done"], typer.Option(help="What became of it.")],
    evidence: Annotated[str, typer.Option(help="What shows this. It is kept with your name.")],
    provider_ref: Annotated[str | None, typer.Option(help="The provider's id of it.")] = None,
    captured: Annotated[
        int, typer.Option(min=0, help="Of an authorization: the minor units already captured.")
    ] = 0,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Settle an unknown by hand, from evidence such as the provider's dashboard."""

    async def work() -> dict[str, str]:
        by = Operator(actor(), evidence)
        async with books_in(folder) as service:
            file = await dead_letters_of(service).settle(
                attempt_id, outcome, by, provider_ref=provider_ref, captured=captured
            )
        return {"payment_id": file.payment.id, "status": file.status}

    settled = run(work())
    if as_json:
        print_json(settled)
    else:
        print(f"Settled. {settled['payment_id']} is {settled['status']}.")
