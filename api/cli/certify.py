"""`counterfoil provider certify`."""

import sys
import textwrap
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, print_json, run
from domain.core.money import MAX_AMOUNT, known_currency
from domain.payments.methods import METHODS, MethodType
from infra.event_store.databases import open_databases
from infra.providers import registry
from infra.settings.base import Secret, SettingsError, duration
from infra.settings.installation import Installation
from operations.certification.deliveries import Deliveries
from operations.certification.flows import Certification, Options, Step
from operations.certification.methods import MethodFlows


def certify(
    name: Annotated[str, typer.Argument(help="A provider with a test account.")],
    currency: Annotated[
        str | None, typer.Option(help="By default EUR, or else one of its `currencies`.")
    ] = None,
    amount: Annotated[
        int,
        typer.Option(
            min=1, max=MAX_AMOUNT, help="The amount of each test payment, in minor units."
        ),
    ] = 2000,
    account: Annotated[
        str | None, typer.Option(help="A merchant's own account there, instead of the platform's.")
    ] = None,
    wait: Annotated[
        float, typer.Option(min=0, max=3600, help="Seconds to wait for a webhook.")
    ] = 60,
    customer: Annotated[
        str | None, typer.Option(help="A test customer at the provider, to save a card for.")
    ] = None,
    in_browser: Annotated[
        bool,
        typer.Option("--browser", help="Also complete 3-D Secure and redirects, in a browser."),
    ] = False,
    methods: Annotated[
        list[str] | None,
        typer.Option("--method", help="Only this one of its `payment_methods`. Repeatable."),
    ] = None,
    wallet_tokens: Annotated[
        list[str] | None,
        typer.Option(
            "--wallet-token",
            metavar="METHOD=FILE",
            help="A file with a fresh token from a test wallet. Repeatable.",
        ),
    ] = None,
    with_disputes: Annotated[
        bool, typer.Option("--disputes", help="Also defend one test dispute, and accept another.")
    ] = False,
    with_card_setups: Annotated[
        bool,
        typer.Option("--card-setups", help="Require saving a card without a charge to work."),
    ] = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Run each payment flow on a test account, booking nothing. Exits with 1 on any fault."""
    steps: list[Step] = []

    def print_step(step: Step) -> None:
        steps.append(step)
        if not as_json:
            # Several steps can fail for one cause, so print each fix only once.
            is_new = step.fix not in (earlier.fix for earlier in steps[:-1])
            print(_line(step, with_fix=is_new), flush=True)

    async def work() -> None:
        installation = _test_installation(folder, name)
        provider = installation.connect_provider(name)
        settings = installation.settings.providers[name]
        try:
            wanted = _methods(methods, settings.payment_methods)
            tokens = dict(map(_wallet_token, wallet_tokens or ()))
            chosen = _currency(currency, settings.currencies)
            if why := provider.cannot_carry(amount, chosen):
                raise SettingsError(f"{name} cannot take {amount} minor units of {chosen} ({why}).")
            options = Options(
                name=name,
                amount=amount,
                currency=chosen,
                account=account,
                timeout=duration(settings.timeout_seconds),
                wait_seconds=wait,
                in_browser=in_browser,
                multiple_captures=settings.multiple_captures,
                customer=customer,
                with_disputes=with_disputes,
                with_card_setups=with_card_setups,
            )
            async with open_databases(installation) as databases:
                deliveries = await Deliveries.watch(databases, name, provider)
                guide = registry.guide(settings.protocol)
                progress = partial(print, file=sys.stderr, flush=True)
                cards = Certification(provider, guide, deliveries, options, print_step, progress)
                others = MethodFlows(cards, tokens, print_step, progress)
                for method in wanted if await cards.is_ready() else ():
                    await (cards.run() if method == "card" else others.run(method))
        finally:
            await provider.close()

    run(work())
    faults = sum(not step.ok for step in steps)
    if as_json:
        print_json({"ok": not faults, "provider": name, "steps": [s._asdict() for s in steps]})
    elif faults:
        print(f"\n{faults} of {len(steps)} checks failed. Fix them, and run this again.")
    else:
        print(f"\nAll {len(steps)} checks passed. Nothing was booked.")
    raise typer.Exit(1 if faults else 0)


def _test_installation(folder: Path, name: str) -> Installation:
    """An adapter refuses a live key or address by itself unless its provider is set to live."""
    installation = Installation.load(folder)
    settings = installation.settings.providers.get(name)
    if settings and settings.live:
        raise SettingsError(
            f"{name} is a live account, and certifying makes payments. Add its test account to "
            "another installation, and certify that."
        )
    return installation


def _methods(given: list[str] | None, enabled: frozenset[MethodType]) -> list[MethodType]:
    if unknown := set(given or ()) - enabled:
        known = ", ".join(each for each in METHODS if each in enabled)
        raise SettingsError(f"--method: {min(unknown)} is not among its payment_methods: {known}.")
    return [each for each in METHODS if each in (given or enabled)]


def _wallet_token(given: str) -> tuple[str, str]:
    method, _, file = given.partition("=")
    wallets = [kind for kind, each in METHODS.items() if each.flow == "card" and kind != "card"]
    if method not in wallets or not file:
        raise SettingsError(f"--wallet-token is {' or '.join(wallets)}, then = and a file.")
    return method, Secret(file=Path(file)).read(Path())


def _currency(given: str | None, enabled: frozenset[str] | None) -> str:
    if given is None:
        return "EUR" if not enabled or "EUR" in enabled else min(enabled)
    try:
        return known_currency(given)
    except ValueError as error:
        raise SettingsError(f"--currency: {error}") from None


def _line(step: Step, *, with_fix: bool) -> str:
    verdict = "FAULT " if not step.ok else "note  " if step.fix else "ok    "
    line = f"{verdict}{step.check}: {step.detail}"
    if not (step.fix and with_fix):
        return line
    indent = " " * len("FAULT ")
    fix = textwrap.fill(
        step.fix, 100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return f"{line}\n{fix}"
