"""`counterfoil webhooks`: the inbox's status, pausing a type, and sweeping a time window."""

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
    service_in,
)
from api.cli.times import TimeOption, TimeOrNowOption
from domain.core.refusals import conflict, invalid
from domain.core.values import DAY, Instant, rfc3339
from infra.inbox.controls import Operator, WebhookId
from infra.inbox.maintenance import PostgresBookmarks, unfinished
from infra.providers import registry
from orchestration.providers import ProviderUnreachableError
from orchestration.webhooks.inbox import COMPARISON
from orchestration.webhooks.sweeps import Kind, slices
from projections.paging import PageRequest
from service.operations import inbox_controls
from service.parts import Service
from service.workers.webhooks import sweeper_for

MAX_WINDOW_DAYS = 92

ProviderArgument = Annotated[str, typer.Argument(help="The provider's name in the settings.")]
TypeArgument = Annotated[str, typer.Argument(metavar="TYPE", help="Such as refund.updated.")]


def register(app: typer.Typer) -> None:
    group = add_group(app, "webhooks", "Inspect, pause and recover providers' webhooks.")
    add_commands(group, status, show, pause, resume, backfill, compare, history)


async def status(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Count waiting, paused and failed webhooks, and show the search for missed ones."""
    async with service_in(folder) as service:
        bookmarks = PostgresBookmarks(service.database)
        databases = [each.database for each in service.shards]
        counts = [
            {"provider": name, "state": state, "count": count, "oldest_at": rfc3339(oldest_at)}
            for name, state, count, oldest_at in await unfinished(databases)
        ]
        sweeps = [
            {"provider": name, "kind": each.kind, "reached": rfc3339(progress.reached)}
            for name in service.providers
            for each in service.settings.webhooks.schedules()
            if (progress := await bookmarks.progress(name, each.kind))
        ]
        pauses = await inbox_controls(service).pauses()
        standing = {"unfinished": counts, "paused": pauses, "sweeps": sweeps}
    if as_json:
        print_json(standing)
        return
    for row in counts:
        row["state"] = "out of retries" if row["state"] == "dead" else row["state"]
    if not standing["unfinished"]:
        print("Every webhook is processed.")
    for template, rows in (
        ("{provider}: {count:,} {state}, the oldest from {oldest_at}", standing["unfinished"]),
        ("{provider}: {type} is paused", standing["paused"]),
        (
            "{provider}: missed webhooks were sought by {kind} up to {reached}",
            standing["sweeps"],
        ),
    ):
        for row in rows:
            print(template.format_map(row))


async def show(
    webhook_id: Annotated[str, typer.Argument(metavar="ID", help="The webhook's id: whk_...")],
    folder: DirOption = DEFAULT_DIR,
) -> None:
    """Print one webhook as JSON, with its raw payload. That can hold personal data."""
    async with service_in(folder) as service:
        webhook = await inbox_controls(service).webhook(WebhookId.parse(webhook_id))
    print_json(webhook)


async def pause(
    provider: ProviderArgument,
    event_type: TypeArgument,
    why: WhyOption,
    folder: DirOption = DEFAULT_DIR,
) -> None:
    """Stop processing one type of webhook. They are still stored."""
    by = Operator(actor(), why)
    async with service_in(folder) as service:
        _check_provider(service, provider)
        protocol = service.settings.providers[provider].protocol
        if event_type not in (types := (*registry.webhook_types(protocol), COMPARISON)):
            raise invalid("unknown_type", f"The types of {provider} are {', '.join(types)}.")
        await inbox_controls(service).pause(provider, event_type, by)
    print(f"Paused {event_type} from {provider}.")


async def resume(
    provider: ProviderArgument,
    event_type: TypeArgument,
    why: WhyOption,
    folder: DirOption = DEFAULT_DIR,
) -> None:
    """Resume a paused type, and process the webhooks that have waited."""
    by = Operator(actor(), why)
    async with service_in(folder) as service:
        released = await inbox_controls(service).resume(provider, event_type, by)
    print(f"Resumed {event_type} from {provider}. Released: {released:,}.")


async def backfill(
    provider: ProviderArgument,
    since: TimeOption,
    why: WhyOption,
    until: TimeOrNowOption = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Fetch a provider's events for a period, and store those that never arrived."""
    _print_swept(await _sweep(folder, "backfill", provider, since, until, why), as_json=as_json)


async def compare(
    provider: ProviderArgument,
    since: TimeOption,
    why: WhyOption,
    until: TimeOrNowOption = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Fetch a period's payments, refunds and disputes, and process those that differ from ours."""
    _print_swept(await _sweep(folder, "comparison", provider, since, until, why), as_json=as_json)


async def _sweep(
    folder: Path, kind: Kind, provider: str, since: Instant, until: Instant | None, why: str
) -> dict[str, Any]:
    by = Operator(actor(), why)
    async with service_in(folder) as service:
        _check_provider(service, provider)
        if not service.providers[provider].has_lookup:
            detail = f"{provider} cannot be listed. Have it send the events again from its side."
            raise conflict("no_lookup", detail)
        until = service.clock() if until is None else min(until, service.clock())
        if not 0 < until - since <= MAX_WINDOW_DAYS * DAY:
            detail = f"--since must be before --until and now, by {MAX_WINDOW_DAYS} days at most."
            raise invalid("invalid_window", detail)
        await inbox_controls(service).note(kind, provider, f"{rfc3339(since)}/{rfc3339(until)}", by)

        sweeper, parts = sweeper_for(service, provider), list(slices(since, until))
        found: dict[str, Any] = {"listed": 0, "stored": 0}
        with progress_bar(kind.capitalize()) as report:
            for count, (start, end) in enumerate(parts, start=1):
                try:
                    swept = await sweeper.sweep(kind, start, end)
                except ProviderUnreachableError as error:
                    return found | {"error": f"{error}. Go on with --since {rfc3339(start)}"}
                found["listed"] += swept.listed
                found["stored"] += swept.stored
                report(count, len(parts))
        return found


def _print_swept(found: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        print_json(found)
    else:
        print(f"Listed {found['listed']:,}; stored {found['stored']:,} for the service to process.")
    if "error" in found:
        fail(f"Stopped: {found['error']}")


async def history(
    folder: DirOption = DEFAULT_DIR, limit: LimitOption = 100, as_json: JsonOption = False
) -> None:
    """List what operators have done to webhooks, and why, newest first."""
    async with service_in(folder) as service:
        rows, cursor = await inbox_controls(service).actions(PageRequest(limit))
    print_rows(rows, more=bool(cursor), as_json=as_json, empty="Nothing has been done.")


def _check_provider(service: Service, provider: str) -> None:
    if provider not in service.providers:
        names = ", ".join(service.providers) or "none"
        raise invalid("unknown_provider", f"No provider has that name. There are: {names}.")
