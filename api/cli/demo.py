"""`counterfoil demo`."""

import logging
from typing import Annotated

import typer

from api.cli.common import console, fail, run, until_signalled
from api.cli.running import PortOption


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    exit_after: Annotated[bool, typer.Option("--exit", help="Do not keep serving.")] = False,
    port: PortOption = 0,
) -> None:
    """Show the whole story on throwaway data, then keep serving."""
    from api.demo import story
    from api.demo.stage import DemoError, set_stage

    async def work() -> None:
        screen = console()
        screen.print("Starting a private PostgreSQL, three sandbox providers and the service.")
        async with set_stage(screen, port) as stage:
            await story.tell(stage)
            if not exit_after:
                story.invite(stage)
                await until_signalled()

    try:
        run(work(), logging.ERROR)
    except DemoError as error:
        fail(str(error), 1)
