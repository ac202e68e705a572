"""`counterfoil dead-letters`: webhooks and payments that wait for a person."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    LimitOption,
    WhyOption,
    actor,
    fail,
    print_json,
    print_rows,
    progress_bar,
    run,
    service_in,
)
from api.cli.previews import DryRunOption, Preview, YesOption
from domain.core.money import format_money
from domain.core.refusals import RefusalError
from domain.core.values import Instant, to_instant
from domain.operations.consequences import Consequences
from domain.operations.wording import capitalized, reason_text, span
from domain.payments.operators import ActionResult, DeclinedAs, ManualOutcome
from infra.inbox.controls import Operator
from infra.inbox.dead_letters import DeadLetters, Kind
from operations.provider_codes import code_text
from operations.provider_failures import meaning_of, webhook_failure
from operations.unknowns import OperatorFinding, UnknownOutcomes
from projections.paging import Page, PageRequest
from projections.provider_errors import dead_letter_causes
from service.operations import dead_letters_of, unknown_outcomes
from service.parts import Service

IdsArgument = Annotated[list[str] | None, typer.Argument(help="Ids from the list: whk_… or pay_….")]
AllOption = Annotated[Kind | None, typer.Option("--all", help="Every dead letter of this kind.")]
EvidenceOption = Annotated[str, typer.Option(help="Your evidence. It is kept with your name.")]

Row = dict[str, Any]

_DONE = {"redriven": "Retried", "canceled": "Given up"}
_KINDS: tuple[Kind, ...] = ("payment", "webhook")
_PAGE = 1_000


def register(app: typer.Typer) -> None:
    group = add_group(
        app, "dead-letters", "Webhooks and payments that failed every retry, and unknown outcomes."
    )
    add_commands(group, ("list", show_list), redrive, cancel, unknowns, settle, correct)


async def show_list(
    folder: DirOption = DEFAULT_DIR,
    kind: Annotated[Kind | None, typer.Option(help="Only this kind.")] = None,
    limit: LimitOption = 100,
    as_json: JsonOption = False,
) -> None:
    """List the dead letters of each kind, newest first."""
    async with service_in(folder) as service:
        letters, kinds = dead_letters_of(service), (kind,) if kind else _KINDS
        pages = [await letters.page(each, PageRequest(limit)) for each in kinds]
        rows = [row for page in pages for row in page.rows]
        shown = rows if as_json else await _described(service, rows)
    more = any(page.next_cursor for page in pages)
    print_rows(shown, more=more, as_json=as_json, empty="There are no dead letters.")


async def _described(service: Service, rows: list[Row]) -> list[Row]:
    """Give each dead letter its age and its cause, in words."""
    ids = [row["id"] for row in rows]
    causes: dict[str, Row] = {}
    for shard in service.shards:
        causes |= {each["id"]: each for each in await shard.reads.query(dead_letter_causes, ids)}

    def describe(row: Row) -> Row:
        cause = causes.get(row["id"], {})
        age = span(service.clock() - (cause.get("at") or _created_at(row)))
        if row["kind"] == "webhook":
            age, what = f"received {age} ago", f"{row['type']} from {row['provider']}"
            what, why = f"{what} ({row['event']})", webhook_failure(row["reason"])
        else:
            age, what = f"stuck for {age}", f"payment of {_amount(row)} to {row['merchant']}"
            why = f"{capitalized(reason_text(row['reason']))}."
            if code := cause.get("code"):
                why += f" Last error at {cause['provider']}: {meaning_of(code)} ({code})"
        return {"id": row["id"], "age": age, "what": what, "why": why}

    return list(map(describe, rows))


def _created_at(row: Row) -> Instant:
    return to_instant(datetime.fromisoformat(row["created_at"]))


def _amount(row: Row) -> str:
    return format_money(row["amount"], row["currency"])


def redrive(
    why: WhyOption,
    ids: IdsArgument = None,
    every: AllOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Retry dead letters. A capture, void or refund cannot happen twice."""
    preview = Preview(dry_run, yes, as_json)
    _act_on_each(folder, DeadLetters.redrive, "redriven", ids, every, why, preview)


def cancel(
    why: WhyOption,
    ids: IdsArgument = None,
    every: AllOption = None,
    void: Annotated[
        bool, typer.Option("--void", help="With a capture: also cancel the sale and void its hold.")
    ] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Give up: the webhook is never processed, or what could not be sent is never sent."""
    act = partial(DeadLetters.cancel, void=void)
    _act_on_each(folder, act, "canceled", ids, every, why, Preview(dry_run, yes, as_json))


def _act_on_each(
    folder: Path,
    act: Callable[..., Awaitable[Consequences]],
    done_as: str,
    ids: list[str] | None,
    every: Kind | None,
    why: str,
    preview: Preview,
) -> None:
    if bool(ids) == bool(every):
        fail("Give either ids or --all KIND.")
    refused: dict[str, str] = {}

    async def each(chosen: list[str], *, dry_run: bool) -> dict[str, list[str]]:
        by, follows = Operator(actor(), why), {}
        async with service_in(folder) as service:
            letters = dead_letters_of(service)
            if every and dry_run:
                chosen = await _all_ids(partial(letters.page, every))
            with progress_bar("Dead letters") as report:
                for count, letter_id in enumerate(dict.fromkeys(chosen), start=1):
                    try:
                        caused = await act(letters, letter_id, by, dry_run=dry_run)
                        follows[letter_id] = caused.sentences()
                    except RefusalError as refusal:
                        refused[letter_id] = refusal.detail
                    report(count, len(chosen))
        return follows

    follows = run(each(ids or [], dry_run=True))
    done = []
    if follows and preview.allows([f"{key}: {s}" for key in follows for s in follows[key]]):
        follows = run(each(list(follows), dry_run=False))
        done = list(follows)
    if preview.as_json:
        print_json({done_as: done, "refused": refused, "consequences": follows})
    elif not preview.dry_run:
        print(f"{_DONE[done_as]}: {len(done):,}.")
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


async def unknowns(
    folder: DirOption = DEFAULT_DIR, limit: LimitOption = 100, as_json: JsonOption = False
) -> None:
    """List unknown outcomes: requests that a provider has given no result for."""
    async with service_in(folder) as service:
        rows, cursor = await dead_letters_of(service).unknowns(PageRequest(limit))
        now = service.clock()
    if not as_json:
        rows = [
            {
                "id": row["id"],
                "age": f"{span(now - _created_at(row))} old",
                "what": f"{row['action']} {_amount(row)} at {row['provider']}: {row['status']}",
                "why": row["code"] and f"({code_text(row['code'], is_decline=False)})",
            }
            for row in rows
        ]
    print_rows(rows, more=bool(cursor), as_json=as_json, empty="There are no unknown outcomes.")


def settle(
    attempt_id: Annotated[str, typer.Argument(help="An id from `dead-letters unknowns`.")],
    outcome: Annotated[
        ManualOutcome,
        typer.Option(help="The provider did it, refused it, or has no trace of it."),
    ],
    evidence: EvidenceOption,
    provider_ref: Annotated[
        str | None, typer.Option(help="The provider's id of the charge, capture or refund.")
    ] = None,
    captured: Annotated[
        int,
        typer.Option(
            min=0, help="For an authorization: the amount already captured, in minor units."
        ),
    ] = 0,
    decline: Annotated[
        DeclinedAs | None,
        typer.Option(
            help="Of a declined authorization: hard (the default) fails the payment, do_not_retry "
            "also blocks a saved card, soft tries another provider, "
            "authenticate asks for 3-D Secure."
        ),
    ] = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Record an unknown outcome, from evidence such as the provider's dashboard."""
    finding = OperatorFinding(outcome, provider_ref, captured, decline)
    act = partial(UnknownOutcomes.resolve, attempt_id=attempt_id, finding=finding)
    _act_on_attempt(folder, act, "Recorded", evidence, Preview(dry_run, yes, as_json))


def correct(
    attempt_id: Annotated[
        str, typer.Argument(help="A request whose outcome an operator recorded.")
    ],
    provider_ref: Annotated[str, typer.Option(help="The provider's correct id.")],
    evidence: EvidenceOption,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Correct the provider's id that was typed when an outcome was recorded."""
    act = partial(UnknownOutcomes.correct, attempt_id=attempt_id, ref=provider_ref)
    _act_on_attempt(folder, act, "Corrected", evidence, Preview(dry_run, yes, as_json))


def _act_on_attempt(
    folder: Path,
    act: Callable[..., Awaitable[ActionResult]],
    done_as: str,
    evidence: str,
    preview: Preview,
) -> None:
    async def work(*, dry_run: bool) -> ActionResult:
        by = Operator(actor(), evidence)
        async with service_in(folder) as service:
            return await act(unknown_outcomes(service, by), dry_run=dry_run)

    state, follows = run(work(dry_run=True))
    if preview.allows(follows.sentences()):
        state, follows = run(work(dry_run=False))
    if preview.as_json:
        print_json(
            {
                "payment_id": state.payment.id,
                "status": state.status,
                "consequences": follows.sentences(),
            }
        )
    elif not preview.dry_run:
        print(f"{done_as}. The status of {state.payment.id} is {state.status}.")
