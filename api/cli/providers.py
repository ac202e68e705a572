"""`counterfoil provider`: adding and checking providers, and switching them on and off."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import tomlkit
import typer
from rich.table import Table

from api.cli.certify import certify
from api.cli.commands import add_commands, add_group, blocking
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    console,
    fail,
    print_json,
    print_result,
    run,
    service_in,
)
from domain.routing.platform import ProviderMode
from infra.providers import registry
from infra.settings.base import Secret, SettingsError
from infra.settings.installation import SETTINGS_FILE, Installation, parse_settings
from infra.settings.providers import PROVIDER_NAME, all_live_or_all_test
from orchestration.providers import Finding
from projections import merchants, payment_queries
from service.operations import set_provider_mode

NameArgument = Annotated[str, typer.Argument(help="Your own name for it, such as stripe_eu.")]

_MODES: dict[str, tuple[ProviderMode, str]] = {
    "on": ("on", "Force a provider on: it gets traffic even while it keeps failing."),
    "off": (
        "off",
        "Switch a provider off. New payments go elsewhere, and its captures and refunds wait.",
    ),
    "auto": (
        "auto",
        "Pause a provider automatically while it keeps failing. This undoes on, off and retire.",
    ),
    "retire": (
        "retired",
        "Stop new payments to a provider. Its captures, voids, refunds and disputes continue.",
    ),
}


def register(app: typer.Typer) -> None:
    group = add_group(app, "provider", "Add, check and switch payment providers.")
    add_commands(group, add, check, certify, ("list", list_providers))
    for word, (mode, meaning) in _MODES.items():
        group.command(word, help=meaning)(blocking(_switch_to(mode)))


def _option(meaning: str, metavar: str | None = None) -> Any:
    return typer.Option(help=meaning, metavar=metavar, show_default=False)


def add(
    name: NameArgument,
    protocol: Annotated[str | None, _option("stripe or adyen.")] = None,
    api_key_env: Annotated[
        str | None, _option("The environment variable with its API key.", "NAME")
    ] = None,
    api_key_file: Annotated[Path | None, _option("The file with its API key.")] = None,
    webhook_secret_env: Annotated[
        list[str] | None,
        _option("An environment variable with a webhook secret. Repeatable.", "NAME"),
    ] = None,
    webhook_secret_file: Annotated[
        list[Path] | None, _option("A file with a webhook secret. Repeatable.")
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="It is a live account, which moves real money.")
    ] = False,
    live_prefix: Annotated[str | None, _option("Adyen's live URL prefix.")] = None,
    account: Annotated[str | None, _option("The platform's merchant account there.")] = None,
    url: Annotated[
        str | None, _option("An API address other than the provider's usual one.")
    ] = None,
    fee_percent: Annotated[str | None, _option("Its fee in percent, such as 1.5.")] = None,
    fee_fixed: Annotated[
        list[str] | None, _option("Its fixed fee in minor units. Repeatable.", "EUR=25")
    ] = None,
    payment_method: Annotated[
        list[str] | None, _option("A payment method that it takes. Repeatable. By default, card.")
    ] = None,
    calls_per_second: Annotated[int | None, _option("Its rate limit. By default, 25.")] = None,
    multiple_captures: Annotated[
        bool | None, _option("Whether the account takes several captures of one hold.")
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Change the given settings of an existing provider.")
    ] = False,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Add a provider account to the settings, with the location of its secrets."""
    if not re.fullmatch(PROVIDER_NAME, name):
        fail("A provider's name is up to 16 of a-z, 0-9 and _, and begins with a letter.")
    keys = _places("--api-key", [api_key_env] if api_key_env else [], filter(None, [api_key_file]))
    secrets = _places("--webhook-secret", webhook_secret_env or [], webhook_secret_file or [])
    if len(keys) > 1 or not (update or (keys and protocol)):
        fail("Give --protocol, and one of --api-key-env and --api-key-file.")
    given = {
        "protocol": protocol,
        "live": live or None,
        "api_key": keys[0] if keys else None,
        "webhook_secrets": secrets or None,
        "live_prefix": live_prefix,
        "account": account,
        "url": url,
        "payment_methods": payment_method or None,
        "calls_per_second": calls_per_second,
        "multiple_captures": multiple_captures,
        "fee": _given({"percent": fee_percent, "fixed": _fixed_fees(fee_fixed or [])}) or None,
    }
    for setting, value in given.items():
        if isinstance(value, str) and not re.fullmatch("[!-~]+", value):
            fail(f"--{setting.replace('_', '-')} must be ASCII, with no spaces.")
    added = run(_save(folder, name, _given(given), update=update))
    if as_json:
        print_json(added)
        return
    print(f"Saved {name}, a {added['environment']} account at {added['endpoint']}.")
    print(f"\nHave it send these events to https://YOUR-HOST{added['webhook_path']}:")
    print("\n".join(f"  {each}" for each in added["webhook_types"]))
    if not added["webhook_secrets"]:
        print(f"\nThen run `counterfoil provider add {name} --update --webhook-secret-file FILE`.")
    print(f"\nTry it with `counterfoil provider check {name}`, and run `counterfoil reload`.")
    if added["environment"] == "test":
        print(f"Then prove each flow and webhook with `counterfoil provider certify {name}`.")


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _places(option: str, variables: Iterable[str], files: Iterable[Path]) -> list[Any]:
    """No message repeats an argument, in case it was the secret itself."""
    places = []
    for kind, where in (
        *(("env", variable) for variable in variables),
        *(("file", str(path.absolute())) for path in files),
    ):
        try:
            Secret.model_validate({kind: where}).read(Path())
        except SettingsError:
            holder = "variable" if kind == "env" else "readable file"
            fail(f"{option}-{kind} must name a {holder} that holds the secret, and this does not.")
        places.append(tomlkit.inline_table().add(kind, where))
    return places


def _fixed_fees(fees: list[str]) -> dict[str, int] | None:
    parts = [re.fullmatch(r"([A-Za-z]{3}|\*)=([0-9]{1,12})", fee) for fee in fees]
    if not all(parts):
        fail("--fee-fixed is a currency and whole minor units, such as EUR=25.")
    return {part[1].upper(): int(part[2]) for part in parts if part} or None


async def _save(folder: Path, name: str, given: dict[str, Any], *, update: bool) -> dict[str, Any]:
    installation = Installation.load(folder)
    earlier = installation.settings.providers.get(name)
    if update != (earlier is not None):
        advice = "exists. To change it, give --update" if earlier else "does not exist yet"
        raise SettingsError(f"The provider {name} {advice}.")
    for fixed in ("protocol", "live"):
        if earlier and fixed in given and given[fixed] != getattr(earlier, fixed):
            # Existing payments would be captured and refunded at an account that does not know
            # them.
            raise SettingsError(f"--{fixed} cannot change. Add a provider of another name.")

    with installation.edit() as document:
        table = document.setdefault("providers", {}).setdefault(name, {})
        if fee := given.pop("fee", None):
            if earlier and "fixed" in fee:
                fee["fixed"] = earlier.fee.fixed | fee["fixed"]
            table.setdefault("fee", tomlkit.inline_table()).update(fee)
        table.update(given)
        settings = parse_settings(tomlkit.dumps(document), folder / SETTINGS_FILE)
        try:
            all_live_or_all_test(settings.providers)
        except ValueError as error:
            raise SettingsError(f"providers.{name}: {error}") from None
        adapter = Installation(installation.folder, settings).connect_provider(name)
        await adapter.close()
    provider = settings.providers[name]
    return {
        "name": name,
        "environment": "live" if provider.live else "test",
        "endpoint": adapter.endpoint,
        "webhook_path": f"/webhooks/{name}",
        "webhook_types": registry.webhook_types(provider.protocol),
        "webhook_secrets": len(provider.webhook_secrets),
    }


async def check(
    names: Annotated[list[str] | None, typer.Argument(help="By default, all of them.")] = None,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Try each address, key and account without moving money. Exits with 1 on any fault."""
    installation = Installation.load(folder)
    known = installation.settings.providers
    chosen = names or list(known)
    if not chosen or set(chosen) - set(known):
        raise SettingsError(f"There is no such provider. Configured: {', '.join(known) or 'none'}.")
    findings = await asyncio.gather(*(_findings(installation, name) for name in chosen))
    found = dict(zip(chosen, findings, strict=True))
    rows = [{"provider": name, **each._asdict()} for name in found for each in found[name]]
    ok = all(row["ok"] for row in rows)
    if as_json:
        print_json({"ok": ok, "findings": rows})
    else:
        for row in rows:
            verdict = "ok    " if row["ok"] else "FAULT "
            print(f"{verdict}{row['provider']}: {row['check']}: {row['detail']}")
    raise typer.Exit(0 if ok else 1)


async def _findings(installation: Installation, name: str) -> list[Finding]:
    try:
        return await installation.check_provider(name)
    except SettingsError as error:
        return [Finding(False, "settings", str(error))]


async def list_providers(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Show each provider's mode, and how many of its requests have no result yet."""
    counts: Counter[tuple[str, str]] = Counter()
    async with service_in(folder) as service:
        platform = await service.reads.query(merchants.platform)
        for shard in service.shards:
            async with shard.reads.fresh() as connection:
                for each in await payment_queries.unfinished_attempts(connection):
                    counts[each.provider, each.status] += each.attempts
    configured = service.settings.providers
    rows = []
    # A provider that was removed from the settings is still listed while it has pending work.
    for name in dict.fromkeys([*configured, *(provider for provider, _ in counts)]):
        own = configured.get(name)
        rows.append(
            {
                "name": name,
                "protocol": own and own.protocol,
                "environment": own and ("live" if own.live else "test"),
                "mode": platform.mode(name) if own else "not_configured",
                **{s: counts[name, s] for s in ("queued", "pending", "unknown")},
            }
        )
    if as_json:
        print_json({"data": rows})
    elif not rows:
        print("There are no providers. Add one with `counterfoil provider add`.")
    else:
        table = Table(*rows[0], box=None, pad_edge=False)
        for row in rows:
            table.add_row(*("" if value is None else str(value) for value in row.values()))
        console().print(table)


def _switch_to(mode: ProviderMode) -> Callable[..., Awaitable[None]]:
    async def switch(
        name: NameArgument,
        why: Annotated[str, typer.Option(help="The reason. It is kept with your name.")] = "",
        folder: DirOption = DEFAULT_DIR,
        as_json: JsonOption = False,
    ) -> None:
        async with service_in(folder) as service:
            await set_provider_mode(service, name, mode, actor=actor(), why=why)
        print_result({"name": name, "mode": mode}, f"{name} is now {mode}.", as_json=as_json)

    return switch
