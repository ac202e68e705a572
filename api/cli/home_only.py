"""In a paired region, a command runs only in the home's folder unless it is listed here.

So a new command that writes needs no check of its own, and one that is forgotten is refused.
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

READING = frozenset(
    {
        *("audit checkpoint", "audit export", "beneficiary show", "cases list", "cases show"),
        *("close check", "close list", "close show", "close verify", "dead-letters list"),
        *("dead-letters unknowns", "explain", "export journal", "fraud report", "fraud reviews"),
        *("incident list", "incident report", "incident show", "onboard show", "operators list"),
        *("journal list", "journal show"),
        *("operators links", "payouts proposals", "payouts show", "provider list"),
        *("report cash-forecast", "report failover", "report fraud-screening", "report journal"),
        *("report journal-summary", "report merchant-balances", "report payouts"),
        *("report providers", "report reconciliation", "report statement"),
        *("report statement-totals", "report trial-balance", "stream status"),
        *("report bank-reconciliation", "report funds", "report outstanding-items"),
        *("pay-run list", "pay-run show", "bank accounts", "status"),
        *("settlement files", "webhooks history", "webhooks show", "webhooks status"),
    }
)
"""These commands read this region's copy, and warn if it is not the home."""

LOCAL = frozenset(
    {
        *("audit public-key", "audit verify", "backup", "demo", "doctor", "init"),
        *("provider check", "reload", "replay", "restore", "restored hold", "serve", "vault"),
        *("region compare", "region pair", "region promote", "region rejoin", "region status"),
        # Without the secret it cannot ask the other region, so it checks this one's role itself.
        "secret accept-loss",
        *("vault add-key", "vault cards", "vault delete-cards", "vault import", "vault init"),
        *("vault link", "vault retire-key", "vault rotate", "vault share-again", "vault status"),
    }
)
"""These commands concern only this folder or region, whatever its role."""


def guard_commands(app: typer.Typer, path: tuple[str, ...] = ()) -> None:
    class Guarded(TyperCommand):
        def invoke(self, ctx: Any) -> Any:
            name = " ".join((*path, self.name or ""))
            folders = [ctx.params[each.name] for each in self.params if "--dir" in each.opts]
            if folders and name not in LOCAL:
                _check(Path(folders[0]), reads=name in READING)
            return super().invoke(ctx)

    for command in app.registered_commands:
        command.cls = Guarded
    for group in app.registered_groups:
        if group.typer_instance:
            guard_commands(group.typer_instance, (*path, str(group.name)))


def _check(folder: Path, *, reads: bool) -> None:
    # These imports are local, so that commands with no folder, such as `sandbox`, start faster.
    from api.cli.common import run
    from infra.regions.home_only import require_home, why_not_the_home
    from infra.settings.base import SettingsError
    from infra.settings.installation import Installation
    from service.wiring import paired_shards_in

    try:
        if not Installation.load(folder).settings.region.is_paired:
            return
    except SettingsError:
        # The command reports this itself, or takes another kind of folder.
        return

    async def refuse_elsewhere() -> None:
        async with paired_shards_in(folder) as shards:
            await require_home(shards)

    async def warn_elsewhere() -> None:
        # Reading needs neither Kafka's nor the witness's secrets, which may be unavailable.
        with suppress(SettingsError):
            async with paired_shards_in(folder) as shards:
                if why := await why_not_the_home(shards):
                    print(f"This region's copy may be out of date. {why}", file=sys.stderr)

    run(warn_elsewhere() if reads else refuse_elsewhere())
