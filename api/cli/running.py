"""`init`, `serve` and `sandbox`."""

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
)
from infra.processes import MAX_PROCESSES
from service.install import install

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
    processes: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_PROCESSES, help="By default one for each core, and two a shard at most."
        ),
    ] = None,
) -> None:
    """Run the API, the console and all background work."""
    # FastAPI takes longer to import than most commands take to run.
    from api.cli import serving

    serving.serve(serving.Options(folder, host, port, notice_seconds, request_log, processes))


def sandbox(port: PortOption = 8900) -> None:
    """Run simulated providers on this machine: alpha and beta (as Stripe), gamma (as Adyen)."""
    from devtools.sandbox.server import run as play

    try:
        play(port)
    except OSError as error:
        fail(f"Cannot listen on port {port}: {error.strerror}.")
