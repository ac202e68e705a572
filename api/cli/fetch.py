"""`counterfoil fetch`: reading a provider's settlement lines now, and giving up a failed fetch."""

from contextlib import aclosing
from datetime import date
from typing import Annotated

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    WhyOption,
    actor,
    print_result,
    progress_bar,
    service_in,
)
from api.cli.reconcile import ProviderOption, protocol_of
from domain.core.refusals import conflict, invalid, not_found
from domain.core.values import to_datetime
from domain.operations.wording import counted
from finance.reports.calendar import parse_day
from finance.reports.formats import printable
from infra.providers.adyen.reports import Report
from operations.waiting_work import waiting_work
from reconciliation.fetching.adyen import AdyenFetcher
from reconciliation.fetching.fetcher import Fetcher
from reconciliation.fetching.queue import FetchQueue
from reconciliation.fetching.stripe import MAX_DAYS_BACK, StripeFetcher
from service.workers.fetching import fetcher_of


def register(app: typer.Typer) -> None:
    add_commands(add_group(app, "fetch", "Read settlement lines from providers."), now, skip)


async def now(
    provider: ProviderOption,
    folder: DirOption = DEFAULT_DIR,
    since: Annotated[
        str | None,
        typer.Option("--from", metavar="YYYY-MM-DD", help="Read Stripe again from this day on."),
    ] = None,
    report: Annotated[
        str | None,
        typer.Option(metavar="[ACCOUNT/]NAME", help="Also download this report from Adyen."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fetch without waiting for the next turn. Exits with 1 on a failure or an open case."""
    protocol_of(folder, provider)
    async with service_in(folder) as service:
        if not service.settings.providers[provider].fetch:
            raise conflict(
                "fetch_is_off", f"Set `fetch = true` under [providers.{provider}] first."
            )
        async with aclosing(fetcher_of(service, provider, actor())) as fetcher:
            if since is not None:
                await _read_again(fetcher, parse_day(since, "--from"))
            if report is not None:
                await _ask_for(fetcher, report)
            await fetcher.recover()
            await fetcher.queue.hurry(service.clock())
            with progress_bar("Fetching") as progress:
                tally = await fetcher.fetch_due(progress)
        failed = await service.database.query(waiting_work, [("fetch", provider)])
    failures = [reason for each in failed for reason in each.reasons]
    counts = {name: getattr(tally, name) for name in ("lines", "matched", "already_seen")}
    text = (
        f"{counted(tally.lines, 'line')}: {tally.matched:,} matched or booked, "
        f"{tally.already_seen:,} already seen. Open cases: {len(tally.cases):,}."
    )
    print_result(
        counts | {"cases": sorted(tally.cases), "failures": failures},
        "\n".join([text, *(f"Failed: {printable(each)}" for each in failures)]),
        as_json=as_json,
    )
    raise typer.Exit(1 if failures or tally.cases else 0)


async def _read_again(fetcher: Fetcher, day: date) -> None:
    if not isinstance(fetcher, StripeFetcher):
        raise invalid("invalid_request", "--from is for Stripe. For Adyen, give --report.")
    if not -1 <= (to_datetime(fetcher.poster.clock()).date() - day).days <= MAX_DAYS_BACK:
        raise invalid("invalid_request", f"--from must be in the last {MAX_DAYS_BACK} days.")
    await fetcher.read_again_from(day)


async def _ask_for(fetcher: Fetcher, text: str) -> None:
    if not isinstance(fetcher, AdyenFetcher):
        raise invalid("invalid_request", "--report is for Adyen. For Stripe, give --from.")
    account, _, name = text.rpartition("/")
    report = Report(account or fetcher.terms.account or "", name)
    if not report.is_settlement_report:
        detail = "--report must be a name such as settlement_detail_report_batch_12.csv."
        raise invalid("invalid_request", detail)
    await fetcher.ask_for(report)


async def skip(
    fetch_id: Annotated[
        str, typer.Argument(metavar="ID", help="As `counterfoil status` shows it.")
    ],
    provider: ProviderOption,
    why: WhyOption,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Give up a fetch that keeps failing, as when you have imported its file by hand."""
    protocol_of(folder, provider)
    async with service_in(folder) as service:
        note = printable(f"{actor()}: {why}")
        if not await FetchQueue(service.database, provider).skip(fetch_id, note):
            raise not_found("failing fetch")
    text = f"{fetch_id} is not tried again. `counterfoil fetch now` can ask for it once more."
    print_result({"skipped": fetch_id}, text, as_json=as_json)
