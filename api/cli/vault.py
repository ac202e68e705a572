"""`vault`: its own commands, a private cluster for it, and linking it to an installation."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from domain.core.ids import shard_number
from vault.cli import DEFAULT_DIR, Folder, build_app, plain_errors
from vault.errors import VaultError


def register(app: typer.Typer) -> None:
    commands = build_app(_cluster, _knows_merchant, _log_deletions)
    commands.command()(link)
    app.add_typer(commands, name="vault")


@contextmanager
def _cluster(folder: Path) -> Iterator[str]:
    from infra.postgres.cluster.errors import ClusterError
    from infra.postgres.cluster.users import private_cluster

    try:
        with private_cluster(folder) as conninfo:
            yield conninfo
    except ClusterError as error:
        raise VaultError(str(error)) from None


def _knows_merchant(installation: Path, merchant_id: str) -> bool:
    from api.cli.common import run, service_in
    from projections.merchants import merchant

    async def find_merchant() -> bool:
        async with service_in(installation) as service:
            if shard_number(merchant_id) >= len(service.shards):
                return False
            return await service.at(merchant_id).reads.query(merchant, merchant_id) is not None

    return run(find_merchant())


def _log_deletions(installation: Path, merchant_id: str, tokens: list[str]) -> None:
    from api.cli.common import actor, run, service_in
    from domain.payments.deleted_cards import RecordTokenDeletion

    async def record() -> None:
        async with service_in(installation) as service:
            for token in tokens:
                command = RecordTokenDeletion(actor=actor(), book=merchant_id, token=token)
                await service.bus.submit(command)

    if _knows_merchant(installation, merchant_id):
        run(record())


def link(
    folder: Folder = DEFAULT_DIR,
    installation: Annotated[Path, typer.Option(help="The installation's folder.")] = Path(
        ".counterfoil"
    ),
    url: Annotated[str, typer.Option(help="Where the vault listens.")] = "http://127.0.0.1:8800",
) -> None:
    """Let an installation use the vault, and the vault send to that installation's providers."""
    # These imports are local, so that the process that holds cards loads as little as possible.
    from infra.settings.base import SettingsError
    from infra.settings.installation import Installation
    from service.vault_link import allow_providers, point_at_vault

    with plain_errors():
        try:
            ours = Installation.load(installation)
            allowed = allow_providers(ours, folder)
            point_at_vault(ours, folder, url)
        except SettingsError as error:
            raise VaultError(str(error)) from None
    print(*(f"Cards may go to {each}" for each in allowed), sep="\n")
    print("Restart the vault and the service for this to take effect.", file=sys.stderr)
