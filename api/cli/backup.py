"""`backup`, `restore`, and `restored`, which brings a restored copy into service."""

import os
import sys
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    fail,
    print_json,
    run,
    service_in,
)
from api.cli.region import BankFilesOption, CheckedOption
from api.cli.times import TimeOption
from domain.core.money import format_money
from finance.reports.formats import printable
from infra.clock import system_clock
from infra.event_store.databases import open_databases
from infra.postgres.backups import holding
from infra.postgres.backups.confirmations import TO_CONFIRM
from infra.postgres.backups.dumps import ProgressCallback
from infra.postgres.backups.manifest import Manifest
from infra.settings.installation import Installation
from operations.recovery.backup import back_up
from operations.recovery.restore import restore as restore_from
from service.erasure import redact_again
from service.recovery import release_copy, restored_copy
from vault.errors import VaultError

_TELL_EVERY_SECONDS = 3
_MOST_PRINTED = 50


def register(app: typer.Typer) -> None:
    add_commands(app, backup, restore)
    group = add_group(app, "restored", "Bring a restored copy into service.")
    add_commands(group, hold, check, release)


def _progress_printer() -> ProgressCallback:
    told_at = time.monotonic()

    def show(text: str) -> None:
        nonlocal told_at
        if time.monotonic() - told_at > _TELL_EVERY_SECONDS:
            told_at = time.monotonic()
            print(text, file=sys.stderr, flush=True)

    return show


def _finish(work: Coroutine[Any, Any, Manifest], as_json: bool) -> Manifest:
    try:
        manifest = run(work)
    except VaultError as error:
        fail(str(error))
    if as_json:
        shown = {"kind", "taken_at", "events", "dumps", "kept_apart", "elsewhere"}
        print_json(manifest.model_dump(mode="json", include=shown))
        raise typer.Exit
    return manifest


def _summary(manifest: Manifest) -> str:
    what = "the vault" if manifest.events is None else f"{manifest.events:,} events"
    return f"{what} as of {manifest.taken_at:%Y-%m-%dT%H:%M:%SZ}"


def backup(
    destination: Annotated[Path, typer.Argument(help="A new folder to write the backup to.")],
    folder: Annotated[
        Path, typer.Option("--dir", help="The installation's folder, or a vault's.")
    ] = DEFAULT_DIR,
    without_secrets: Annotated[
        bool,
        typer.Option(
            "--without-secrets", help="Leave the secrets out, as you keep them elsewhere."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Back up the databases, settings and secrets. The service may be running."""
    work = back_up(folder, destination, _progress_printer(), with_secrets=not without_secrets)
    manifest = _finish(work, as_json)
    print(f"Backed up {_summary(manifest)} in {destination}.")
    if manifest.kind == "installation" and not without_secrets:
        print("It holds the installation's secrets. Encrypt it before it leaves this machine.")
    if lacking := manifest.kept_apart + manifest.elsewhere:
        print(f"Not in it, and needed to restore it: {', '.join(lacking)}")
    if manifest.kind == "installation" and Installation.load(folder).settings.vault:
        print("The vault is not in it. Run this again with the vault's folder as --dir.")


def restore(
    source: Annotated[Path, typer.Argument(help="A backup's folder.")],
    folder: Annotated[
        Path, typer.Option("--dir", help="A new folder for the restored installation.")
    ] = DEFAULT_DIR,
    database_urls: Annotated[
        list[str] | None,
        typer.Option(
            "--database-url",
            help="A new database: one for all shards, or one each. Without it, a private cluster.",
        ),
    ] = None,
    secrets: Annotated[
        Path | None, typer.Option(help="A folder with the secrets that the backup left out.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Restore a backup to a new installation, which is on hold until `restored release`.

    While on hold it sends nothing to providers and pays nothing out.
    """
    # Typer's `envvar` is not used, because it would split a connection string at its spaces.
    urls = database_urls or list(filter(None, [os.environ.get("COUNTERFOIL_DATABASE_URL")]))
    progress = _progress_printer()

    async def work() -> Manifest:
        manifest = await restore_from(source, folder, urls, secrets, actor(), progress)
        if manifest.kind != "vault" and (count := await redact_again(folder, None, progress)):
            print(f"Redacted {count:,} again, as was done after this backup.", file=sys.stderr)
        return manifest

    manifest = _finish(work(), as_json)
    print(f"Restored {_summary(manifest)} in {folder}.")
    if manifest.kind != "vault":
        print(f"It is held. Next: `counterfoil restored check --dir {folder}`.")


async def hold(since: TimeOption, folder: DirOption = DEFAULT_DIR) -> None:
    """Put a database on hold after a point-in-time recovery to --since.

    This is needed only if Counterfoil has not noticed the recovery by itself.
    """
    installation, now = Installation.load(folder), system_clock()
    if since > now:
        fail("--since is the time that was restored, which cannot be in the future.")
    if installation.settings.region.is_paired:
        fail(
            "Promote the standby instead. If it is lost too, first take `name`, `peer_url` "
            "and `witness` out of [region]."
        )
    async with open_databases(installation, to_hold=True) as databases:
        earlier = await holding.restoration_of(databases)
        await holding.hold(
            databases,
            installation.high_water,
            since,
            now,
            actor(),
            origin=earlier and earlier.origin,
        )
    print(f"It is held. Next: `counterfoil restored check --dir {folder}`.")


def _print_check(found: dict[str, Any]) -> None:
    print(
        f"Read {found['listed']:,} of the providers' objects and events since {found['since']}, "
        f"and brought back {found['recovered']:,}."
    )
    if unexplained := found["unexplained"]:
        print(f"{len(unexplained):,} have a reference like ours, but match nothing in this copy:")
    for each in unexplained[:_MOST_PRINTED]:
        amount = format_money(each["amount"], each["currency"])
        what = f"{each['provider']}: {each['kind']} of {amount}"
        print(printable(f"  {what}, {each['reference']} ({each['approval_ref']})"))


async def check(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Recover the charges and refunds made since the backup. It only reads from providers."""
    async with service_in(folder) as service:
        found = await restored_copy(service).check(_progress_printer())
    if as_json:
        print_json(found)
    else:
        _print_check(found)
        for name in found["cannot_be_listed"]:
            print(f"{name} cannot be listed. If the original is gone, reconcile its files since.")
        print("Then `counterfoil restored release`, with --original if that can still be read.")
    raise typer.Exit(1 if found["unexplained"] else 0)


def release(
    folder: DirOption = DEFAULT_DIR,
    original: Annotated[
        Path | None,
        typer.Option(help="The original installation's folder. It is stopped permanently."),
    ] = None,
    gone: Annotated[
        bool,
        typer.Option(
            "--original-is-gone", help="You have made sure that the original cannot start."
        ),
    ] = False,
    bank_files: BankFilesOption = None,
    checked: CheckedOption = False,
    accept_loss: Annotated[
        bool,
        typer.Option(
            "--accept-loss", help="Continue even if the check finds something unexplained."
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """End the hold: stop the original, copy its later events, check providers, and go live."""
    if gone == (original is not None):
        fail("Two copies must never serve. Give either --original FOLDER or --original-is-gone.")
    if not checked:
        fail("Run `counterfoil restored check`, do what it says, and give --checked.")

    found = run(
        release_copy(
            folder, original, bank_files, actor(), _progress_printer(), accept_loss=accept_loss
        )
    )
    if as_json:
        print_json(found)
    else:
        _print_check(found)
        for problem in found["original_damaged"]:
            print(f"Only a part of the original's log could be taken over. {problem}")
        for chore in found["to_repeat"]:
            print(printable(f"The original's log has replaced what was done here. {chore}"))
        for number in found["batches"]:
            print(f"Batch {number} had been exported. Import the bank's statement, or mark it.")
        for name in found["files_awaited"]:
            print(f"{name} cannot be listed, and no file of it was reconciled since the restore.")
        still = "It is still held. To go on without these, give --accept-loss."
        print("It is released." if found["released"] else still)
        if found["released"] and found["to_confirm"]:
            print(TO_CONFIRM)
    raise typer.Exit(0 if found["released"] else 1)
