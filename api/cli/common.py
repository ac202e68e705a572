"""What the commands share: options, output, progress, and how errors end a run."""

import asyncio
import getpass
import json
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import structlog
import typer
import uvloop
from rich.console import Console
from rich.progress import Progress

from domain.core.events import BrokenInvariantError
from domain.core.refusals import RefusalError
from infra.observability.logs import configure_logs
from infra.postgres.cluster.errors import ClusterError
from infra.postgres.migrations import MigrationError
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from infra.tasks import ends_this_task
from orchestration.ports import UnavailableError
from service.parts import Service
from service.wiring import open_service

log = structlog.get_logger()

Outcome = TypeVar("Outcome")

DEFAULT_DIR = Path(".counterfoil")
DirOption = Annotated[Path, typer.Option("--dir", help="The installation's folder.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
WhyOption = Annotated[str, typer.Option(help="The reason. It is kept with your name.")]
LimitOption = Annotated[int, typer.Option(min=1, max=10_000, help="The most to show.")]

_PLAIN_PROGRESS_SECONDS = 5


def console(*, stderr: bool = False) -> Console:
    """Merchants' and providers' text is printed as it is, never read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(document: Any) -> None:
    print(json.dumps(document), flush=True)


def print_result(document: Any, text: str, *, as_json: bool) -> None:
    print(json.dumps(document) if as_json else text, flush=True)


def print_rows(rows: Sequence[dict[str, Any]], *, more: bool, as_json: bool, empty: str) -> None:
    """Print one row per line and truncate nothing, because people copy ids from the output."""
    if as_json:
        print_json({"data": rows, "more": more})
        return
    for row in rows:
        print("  ".join(" ".join(str(v).split()) for v in row.values() if v is not None))
    if more or not rows:
        print("There are more: raise --limit." if more else empty, file=sys.stderr)


def fail(message: str, status: int = 2) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)


def actor() -> str:
    """Identify the user by login name.

    Anybody who can read the installation's folder is trusted.
    """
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
        # A TimeoutError has an empty message.
        fail(str(error) or repr(error))
    except (KeyboardInterrupt, asyncio.CancelledError):
        log.info("interrupted")
        raise typer.Exit(130) from None


async def _until_terminated(work: Coroutine[Any, Any, Outcome]) -> Outcome:
    """Handle SIGTERM like Ctrl-C, to release the lease and stop a private cluster."""
    task, terminated = asyncio.ensure_future(work), False

    def terminate() -> None:
        nonlocal terminated
        terminated = True
        task.cancel()

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate)
    try:
        return await task
    except asyncio.CancelledError as error:
        if terminated or ends_this_task(error):
            raise
        raise RuntimeError("The command was cancelled, and not by a signal.") from error


async def until_signalled(on_hangup: Callable[[], None] | None = None) -> None:
    """With `on_hangup`, SIGHUP calls that instead, unless it comes from a terminal that closed."""
    received: asyncio.Queue[signal.Signals] = asyncio.Queue()
    had_terminal = _has_terminal()
    stopping = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    stopping = [each for each in stopping if signal.getsignal(each) != signal.SIG_IGN]
    for each in {*stopping, *([signal.SIGHUP] if on_hangup else [])}:
        asyncio.get_running_loop().add_signal_handler(each, received.put_nowait, each)
    while True:
        which = await received.get()
        if on_hangup and which == signal.SIGHUP and had_terminal == _has_terminal():
            on_hangup()
        elif which in stopping:
            log.info("signalled", signal=which.name)
            return
        else:
            had_terminal = False


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


@asynccontextmanager
async def service_in(folder: Path) -> AsyncIterator[Service]:
    """Open an installation's service for a command, whether or not it is being served."""
    async with open_service(Installation.load(folder), serving=False) as service:
        yield service


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show a bar on a terminal, and otherwise print a line every few seconds."""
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
