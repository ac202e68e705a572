"""`init`, `serve` and `sandbox`."""

import asyncio
import logging
import sys
from pathlib import Path
from typing import Annotated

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
from api.roles import serve_until
from api.setup import install
from infra.installation import Installation

PortOption = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]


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
        str | None, typer.Option(help="The residency domain of its merchants, such as eu.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Make an installation, and print its first admin key."""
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
) -> None:
    """Run the API and all workers."""
    run(_serve(folder, host, port), logging.INFO)


async def _serve(folder: Path, host: str, port: int) -> None:
    # FastAPI takes longer to import than most commands take to run.
    from api.http.server import listen, serving, url_of

    installation = Installation.load(folder)
    with listen(host, port) as listener:
        url, signalled = url_of(listener), None
        while True:
            # The port stays open while a standby starts again with its home's new settings.
            async with serving(installation, listener.dup()) as service:
                print(f"Serving on {url}", file=sys.stderr, flush=True)
                signalled = signalled or asyncio.create_task(until_signalled())
                await serve_until(signalled, service, url)
            if signalled.done():
                return
            installation = Installation.load(folder)


def sandbox(port: PortOption = 8900) -> None:
    """Play the providers alpha and beta (Stripe's protocol) and gamma (Adyen's), on loopback."""
    from sandbox.server import run as play

    try:
        play(port)
    except OSError as error:
        fail(f"Cannot listen on port {port}: {error.strerror}.")
