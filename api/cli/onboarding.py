"""`counterfoil onboard`: starting on a provider account that already has a past."""

import re
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    console,
    fail,
    print_json,
    progress_bar,
    run,
    service_in,
)
from api.cli.previews import DryRunOption, Preview, YesOption
from api.cli.reconcile import ProviderOption
from domain.ledger.chart import opening_accounts, other_system
from domain.settlement.provider_accounts import DescribeProviderAccount, Rule
from reconciliation.importing import onboarding
from reconciliation.importing.line_poster import end_of_day
from reconciliation.readers.errors import SettlementFileError
from service.workers.settlement import line_poster_for

_DAY = ["%Y-%m-%d"]


def register(app: typer.Typer) -> None:
    group = add_group(app, "onboard", "Migrate a provider account that already has payments.")
    add_commands(group, cut_over, rule, show, balances, payments)


async def _describe(folder: Path, as_json: bool, command: DescribeProviderAccount) -> None:
    async with service_in(folder) as service:
        account = await service.bus.submit(command)
        if command.cut_over or command.rule:
            await line_poster_for(service, command.provider, actor()).retry_cases()
    if as_json:
        rules = {name: dict(each) for name, each in account.rules.items()}
        print_json({"cut_over": account.cut_over, "rules": rules})
        return
    print(f"Cut-over: {account.cut_over or 'none'}")
    for name, each in account.rules.items():
        tests = ", ".join(f"{test} {value}" for test, value in each if value)
        console().print(f"{other_system(name)}: {tests or 'every payment that is not ours'}")


async def cut_over(
    day: Annotated[
        datetime, typer.Argument(formats=_DAY, help="The first day on Counterfoil, as YYYY-MM-DD.")
    ],
    provider: ProviderOption,
    folder: DirOption = DEFAULT_DIR,
    replace: Annotated[
        bool, typer.Option("--replace", help="Correct a cut-over that is already set.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Set the cut-over day. Other systems' earlier lines count as opening balances.

    After a correction, import again the files of the days in between. If it moved later, reverse
    them first.
    """
    first = day.date().isoformat()
    command = DescribeProviderAccount(
        actor=actor(), provider=provider, cut_over=first, replace=replace
    )
    await _describe(folder, as_json, command)


async def rule(
    name: Annotated[str, typer.Argument(help="Lines go to the account other_system:NAME.")],
    provider: ProviderOption,
    reference_prefix: Annotated[
        str | None, typer.Option(help="The prefix of that system's references.")
    ] = None,
    provider_account: Annotated[
        str | None, typer.Option(help="That system's merchant account at the provider.")
    ] = None,
    everything_else: Annotated[
        bool, typer.Option("--everything-else", help="Every payment that is not ours.")
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the rule.")] = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Book another system's settlement lines to their own account, without opening cases."""
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
        fail("NAME must be up to 32 lower-case letters, digits and underscores.")
    tests = (reference_prefix or "") + (provider_account or "")
    if bool(tests) + everything_else + remove != 1:
        fail("Give --reference-prefix or --provider-account, or --everything-else, or --remove.")
    if len(tests) > 256 or not tests.isprintable():
        fail("A prefix and an account must be printable, and 256 characters at most.")
    wanted = Rule(reference_prefix=reference_prefix, provider_account=provider_account or None)
    command = DescribeProviderAccount(
        actor=actor(), provider=provider, name=name, rule=None if remove else wanted
    )
    await _describe(folder, as_json, command)


async def show(
    provider: ProviderOption, folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False
) -> None:
    """Show a provider's cut-over and rules."""
    await _describe(folder, as_json, DescribeProviderAccount(provider=provider))


def _tell(what: str, total: int, new: int, as_json: bool) -> None:
    if as_json:
        print_json({what: total, "new": new})
    else:
        print(f"{total:,} {what}, of which {new:,} are new.")


def balances(
    file: Annotated[
        Path, typer.Argument(help="CSV: account, merchant_id, currency, amount_minor.")
    ],
    day: Annotated[
        datetime,
        typer.Option(
            "--cut-over", formats=_DAY, help="The balances are as of the start of this day."
        ),
    ],
    by: Annotated[str, typer.Option(help="Your name.")],
    approved_by: Annotated[str | None, typer.Option(help="The second approver's name.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Correct balances that are already set.")
    ] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Book opening balances. Each account has one in each currency.

    A correction books the difference. To take a balance back, correct it to 0.
    """
    preview = Preview(dry_run, yes, as_json)

    async def work() -> tuple[int, int]:
        async with service_in(folder) as service:
            settings = service.settings
            listed = onboarding.read_balances(file, opening_accounts(list(settings.providers)))
            eve = (day.date() - timedelta(days=1)).isoformat()
            return len(listed), await onboarding.open_balances(
                service.bus,
                listed,
                end_of_day(eve, settings.finance.time_zone),
                settings.reconciliation.thresholds(),
                actor=actor(),
                by=by,
                approved_by=approved_by,
                replace=replace,
                allows=preview.allows if replace or dry_run else lambda _: True,
            )

    try:
        _tell("balances", *run(work()), as_json)
    except SettlementFileError as error:
        fail(str(error))


def payments(
    file: Annotated[
        Path,
        typer.Argument(
            help="CSV: merchant_id, provider_ref, amount_minor, currency, date, settled."
        ),
    ],
    provider: ProviderOption,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Import earlier payments, so that they can be settled, refunded and disputed."""

    async def work() -> tuple[int, int]:
        async with service_in(folder) as service:
            with progress_bar("Importing payments") as progress:
                poster = line_poster_for(service, provider, actor())
                return await onboarding.import_payments(poster, service.texts, file, progress)

    try:
        _tell("payments", *run(work()), as_json)
    except SettlementFileError as error:
        fail(str(error))
