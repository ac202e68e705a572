"""What the commands share: options, output, progress, and how errors end a run."""

import asyncio
import getpass
import json
import logging
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import typer
import uvloop
from rich.console import Console
from rich.progress import Progress

from api.service import Service, open_service
from domain.events import BrokenInvariantError
from domain.refusals import RefusalError
from infra.cluster import ClusterError
from infra.installation import Installation
from infra.logs import configure_logs
from infra.migrations import MigrationError
from infra.settings.base import SettingsError
from orchestration.books import UnavailableError

Outcome = TypeVar("Outcome")

DEFAULT_DIR = Path(".counterfoil")
DirOption = Annotated[Path, typer.Option("--dir", help="The installation's folder.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_PLAIN_PROGRESS_SECONDS = 5


def console(*, stderr: bool = False) -> Console:
    """Merchants' and providers' text is printed as it is, never read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(document: Any) -> None:
    print(json.dumps(document), flush=True)


def fail(message: str, status: int = 2) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)


def actor() -> str:
    """Whoever can read the installation's folder is trusted, so the login name is all there is."""
    try:
        return f"cli:{getpass.getuser()}"
    except (KeyError, OSError):
        return "cli"


def run(work: Coroutine[Any, Any, Outcome], log_level: int = logging.WARNING) -> Outcome:
    configure_logs(log_level)
    try:
        return uvloop.run(_until_terminated(work))
    except (SettingsError, ClusterError, MigrationError, UnavailableError, RefusalError) as error:
        fail(str(error))
    except BrokenInvariantError as error:
        fail(f"The log cannot be used as it is: {error}. Run `counterfoil audit verify`.", 1)
    except BrokenPipeError:
        raise
    except OSError as error:
        fail(str(error))
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise typer.Exit(130) from None


async def _until_terminated(work: Coroutine[Any, Any, Outcome]) -> Outcome:
    """SIGTERM unwinds like Ctrl-C, so that the lease and a private cluster are given up."""
    task = asyncio.ensure_future(work)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await task


async def until_signalled() -> None:
    stop = asyncio.Event()
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(each) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(each, stop.set)
    await stop.wait()


@asynccontextmanager
async def books_in(folder: Path) -> AsyncIterator[Service]:
    """An installation's books, whether or not it is being served."""
    async with open_service(Installation.load(folder), serving=False) as service:
        yield service


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal; elsewhere, a line every few seconds."""
    errors = console(stderr=True)
    told_at = time.monotonic()

    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task(description, total=None)

        def report(done: int, total: int) -> None:
            nonlocal told_at
            bar.update(task, completed=done, total=total)
            if not errors.is_terminal and time.monotonic() - told_at > _PLAIN_PROGRESS_SECONDS:
                told_at = time.monotonic()
                errors.print(f"{description}: {done:,} of {total:,}")

        yield report
