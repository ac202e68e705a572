"""`init`, `serve` and `sandbox`."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import structlog
import typer

from api.cli.common import (
    DEFAULT_DIR,
    DirOption,
    JsonOption,
    actor,
    fail,
    print_json,
    run,
    until_signalled,
)
from infra.observability.logs import service_log
from infra.regions.other_domains import require_tls_in_public
from infra.settings.installation import Installation
from service.install import install
from service.region_roles import serve_until
from service.reloading import hang_up

log = structlog.get_logger()

PortOption = Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 picks a free one.")]


def register(app: typer.Typer) -> None:
    for command in (init, serve, sandbox):
        app.command()(command)


def init(
    folder: DirOption = DEFAULT_DIR,
    sandbox_url: Annotated[
        str | None, typer.Option("--sandbox", help="Use the providers of the sandbox at this URL.")
    ] = None,
    database_url: Annotated[
        str | None,
        typer.Option(
            envvar="COUNTERFOIL_DATABASE_URL",
            help="PostgreSQL 15 or later. Without it, the folder keeps a private cluster.",
        ),
    ] = None,
    schema: Annotated[str, typer.Option(help="The PostgreSQL schema to use.")] = "counterfoil",
    domain: Annotated[
        str | None, typer.Option(help="Where its merchants' data must stay, such as eu.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Create an installation, and print its first admin key."""
    admin_key = run(
        install(
            folder,
            actor=actor(),
            sandbox_url=sandbox_url,
            database_url=database_url,
            schema=schema,
            domain=domain,
        )
    )
    if as_json:
        print_json({"admin_key": admin_key})
    else:
        print(f"Made an installation in {folder}. Its admin key, shown this once:\n\n{admin_key}")


def serve(
    folder: DirOption = DEFAULT_DIR,
    port: PortOption = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    notice_seconds: Annotated[
        float,
        typer.Option(
            min=0, max=300, help="After SIGTERM, go on serving this long while /readyz fails."
        ),
    ] = 0,
    request_log: Annotated[bool, typer.Option(help="Log a line for each request.")] = True,
) -> None:
    """Run the API, the console and all background work."""
    with service_log() as stderr:
        log_request = stderr.add_request if request_log else None
        try:
            run(_serve(folder, host, port, notice_seconds, log_request), logging.INFO)
        except typer.Exit:
            raise
        except Exception:
            log.exception("serve_crashed")
            raise typer.Exit(1) from None


async def _serve(
    folder: Path,
    host: str,
    port: int,
    notice_seconds: float,
    log_request: Callable[[str], None] | None,
) -> None:
    # FastAPI takes longer to import than most commands take to run.
    from api.http.held_copy import unless_held, wait_while_held
    from api.http.server import listen, serving, url_of

    installation = Installation.load(folder)
    await require_tls_in_public(installation.settings.region)
    with listen(host, port) as listener, installation.database():
        url, signalled = url_of(listener), None
        while True:
            signalled = await wait_while_held(installation, listener, url, signalled)
            if signalled and signalled.done():
                return
            # The port stays open while a standby starts again with its home's new settings.
            async with serving(
                installation, listener.dup(), notice_seconds=notice_seconds, log_request=log_request
            ) as service:
                log.info("serving", url=url)
                signalled = signalled or asyncio.create_task(until_signalled(hang_up))
                await unless_held(service, serve_until(signalled, service, url))
            if signalled.done():
                return
            installation = Installation.load(folder)


def sandbox(port: PortOption = 8900) -> None:
    """Run simulated providers on this machine: alpha and beta (as Stripe), gamma (as Adyen)."""
    from devtools.sandbox.server import run as play

    try:
        play(port)
    except OSError as error:
        fail(f"Cannot listen on port {port}: {error.strerror}.")
