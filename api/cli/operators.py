"""`counterfoil operators`: the people who may sign in to the console."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from api.cli.commands import add_commands, add_group
from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    print_json,
    print_result,
    print_rows,
    service_in,
)
from domain.core.values import HOUR, rfc3339
from domain.operations.operators import ChangeOperator, OperatorRole
from infra.inbox.controls import Operator
from infra.security.sign_in_links import LINK_LIFE
from operations.operators import audited, link_to
from projections import operators
from service.operations import links_of, operator_accounts
from service.parts import Service

NameArgument = Annotated[str, typer.Argument(help="Such as ada.lovelace.")]
WhyOption = Annotated[str, typer.Option(help="The reason. It is kept with your login name.")]
UrlOption = Annotated[str, typer.Option(help="The service's address, as a browser reaches it.")]

_URL = "http://127.0.0.1:8000"
_WHY = "From the command line."


def register(app: typer.Typer) -> None:
    group = add_group(app, "operators", "Manage who may sign in to the console.")
    add_commands(
        group, ("list", list_operators), add, link, links, cancel_link, role, disable, enable
    )


@asynccontextmanager
async def _audited(
    folder: Path, action: str, name: str, why: str, new_role: OperatorRole | None = None
) -> AsyncIterator[Service]:
    by, detail = Operator(actor(), why), new_role and f"role: {new_role}"
    async with (
        service_in(folder) as service,
        audited(service.bus, by, f"operator.{action}", name, detail=detail),
    ):
        yield service


def _print_link(name: str, url: str, token: str, as_json: bool) -> None:
    if as_json:
        print_json({"name": name, "link": link_to(url, token)})
    else:
        print(f"This signs {name} in once, within {LINK_LIFE // HOUR} hours:")
        print(link_to(url, token))


async def add(
    name: NameArgument,
    role: Annotated[OperatorRole, typer.Option(help="What they may do.")] = "viewer",
    why: WhyOption = _WHY,
    url: UrlOption = _URL,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Add an operator, and print a one-time sign-in link. There is no default password."""
    async with _audited(folder, "add", name, why, role) as service:
        token = await operator_accounts(service).add(actor(), name, role)
    _print_link(name, url, token, as_json)


async def link(
    name: NameArgument,
    why: WhyOption = _WHY,
    url: UrlOption = _URL,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Print a new one-time sign-in link, with which a password can be set."""
    async with _audited(folder, "link", name, why) as service:
        token = await links_of(service).make(name, actor())
    _print_link(name, url, token, as_json)


async def links(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Show the sign-in links that still work: whose each is, who made it, and when it expires."""
    async with service_in(folder) as service:
        rows = [
            {"name": account.name, "made_by": made_by, "expires_at": rfc3339(expires_at)}
            for account, made_by, expires_at in await links_of(service).working()
        ]
    print_rows(rows, more=False, as_json=as_json, empty="No link is waiting to be used.")


async def cancel_link(
    name: NameArgument, why: WhyOption = _WHY, folder: DirOption = DEFAULT_DIR
) -> None:
    """Cancel an operator's sign-in link. Their password and sessions stay as they are."""
    async with _audited(folder, "cancel_link", name, why) as service:
        await links_of(service).cancel(name)
    print(f"The sign-in link for {name} no longer works.")


async def _change(
    folder: Path, action: str, why: str, change: ChangeOperator, as_json: bool
) -> None:
    async with _audited(folder, action, change.name, why, change.role) as service:
        account = await service.bus.submit(change)
    print_result(_document(account._asdict()), _line(account._asdict()), as_json=as_json)


async def role(
    name: NameArgument,
    role: Annotated[OperatorRole, typer.Argument(help="What they may do.")],
    why: WhyOption = _WHY,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Change an operator's role. It takes effect at once."""
    await _change(folder, "role", why, ChangeOperator(actor=actor(), name=name, role=role), as_json)


async def disable(
    name: NameArgument,
    why: WhyOption = _WHY,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """End an operator's sessions and password at once, and any link for them or made by them."""
    change = ChangeOperator(actor=actor(), name=name, enabled=False)
    await _change(folder, "disable", why, change, as_json)


async def enable(
    name: NameArgument,
    why: WhyOption = _WHY,
    folder: DirOption = DEFAULT_DIR,
    as_json: JsonOption = False,
) -> None:
    """Let a disabled operator in again. They need a new link."""
    change = ChangeOperator(actor=actor(), name=name, enabled=True)
    await _change(folder, "enable", why, change, as_json)


def _document(row: dict[str, Any]) -> dict[str, Any]:
    return {field: row[field] for field in ("name", "role", "enabled")}


def _line(row: dict[str, Any]) -> str:
    makers = (
        f"  cannot be second approver for {', '.join(row['makers'])}" if row.get("makers") else ""
    )
    return f"{row['name']}  {row['role']}{'' if row['enabled'] else '  disabled'}{makers}"


async def list_operators(folder: DirOption = DEFAULT_DIR, as_json: JsonOption = False) -> None:
    """Show every operator and their role."""
    async with service_in(folder) as service:
        rows = await service.reads.query(operators.accounts)
        rows = [
            row | {"makers": await operator_accounts(service).makers_of(row["name"])}
            for row in rows
        ]
    if as_json:
        print_json({"data": list(map(_document, rows))})
    else:
        print("\n".join(map(_line, rows)) or "There are none. Run `counterfoil operators add`.")
