"""`counterfoil key`: the platform's API keys, for whoever holds the installation's folder."""

from typing import Annotated, Literal

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import DEFAULT_DIR, DirOption, JsonOption, actor, print_json, service_in
from domain.core.ids import HOUSE
from domain.merchants.keys import IssueKey
from infra.security.api_keys import new_key
from operations.api_keys import issue_in_shards, revoke_and_list_issued


def register(app: typer.Typer) -> None:
    keys = add_group(app, "key", "Issue and revoke the platform's API keys.")
    add_commands(keys, issue, revoke)


async def issue(
    folder: DirOption = DEFAULT_DIR,
    role: Annotated[
        Literal["admin", "finance", "metrics", "platform"],
        typer.Option(
            help="A platform key acts for any merchant. A metrics key reads only /metrics."
        ),
    ] = "admin",
    as_json: JsonOption = False,
) -> None:
    """Issue an API key, which is shown only once. An admin key can act as a second approver."""
    async with service_in(folder) as service:
        key = new_key(service.settings.region.domain, role)
        command = IssueKey(actor=actor(), book=HOUSE, role=role, digest=key.digest)
        issued = await issue_in_shards(service.bus, service.shards, command)
    if as_json:
        print_json({"id": issued.id, "api_key": key.secret})
    else:
        print(f"{issued.id}\n{key.secret}")


async def revoke(
    key_id: Annotated[str, typer.Argument(help="Its id, which begins with key_.")],
    folder: DirOption = DEFAULT_DIR,
) -> None:
    """Revoke any key, a merchant's too."""
    async with service_in(folder) as service:
        left = await revoke_and_list_issued(service.bus, service.shards, actor(), key_id)
    print(f"Revoked {key_id}.")
    if left:
        print(f"Keys issued with it still work. After a leak, revoke them: {' '.join(left)}")
