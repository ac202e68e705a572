"""The processes of one `counterfoil reconcile`.

They parse the files together. Then, where no service writes the shards, they divide those between
them. The parent does the work of any that ends early.
"""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

from api.cli.common import progress_bar, run, service_in, until_signalled
from infra.cores import usable_cores
from infra.processes import PROCESSES
from reconciliation.importing.importer import CheckedFile, check_file
from reconciliation.importing.parallel_reading import (
    ParallelReader,
    ReadingInterruptedError,
    read_share,
)
from reconciliation.readers.options import ReadOptions
from reconciliation.readers.tables import file_version

MAX_PROCESSES = 8

# About 4,000 lines. Below that, other processes would cost more than they save.
_LARGE_BYTES = 2**20
_SECONDS_TO_END = 30.0


def default_processes(paths: Sequence[Path]) -> int:
    with suppress(OSError):
        if sum(path.stat().st_size for path in paths) >= _LARGE_BYTES:
            return min(usable_cores(), MAX_PROCESSES)
    return 1


@contextmanager
def checked_files(
    folder: Path,
    paths: Sequence[Path],
    protocol: str,
    options: ReadOptions,
    *,
    processes: int,
    shards: int,
) -> Iterator[list[CheckedFile]]:
    """Read the files to their ends. Enter it before any thread or event loop has started."""

    def check_with(check: Callable[..., CheckedFile]) -> list[CheckedFile]:
        with progress_bar("Reading files") as progress:
            return [check(path, protocol, options, progress) for path in paths]

    if processes == 1:
        yield check_with(check_file)
        return
    versions = {path: file_version(path) for path in paths}
    pipes = [Pipe() for _ in range(processes)]
    PROCESSES.fork(1 + processes)
    number, PROCESSES.count = PROCESSES.number, min(processes, shards)
    for place, (parents_end, childs_end) in enumerate(pipes, 1):
        if number:
            parents_end.close()
        if number != place:
            childs_end.close()
    if number:
        parent = pipes[number - 1][1]
        _work(folder, parent, lambda: read_share(parent, number - 1, processes, paths, options))

    children = [parents_end for parents_end, _ in pipes]
    with ExitStack() as stack:
        stack.callback(_end_children, children)
        try:
            spool = stack.enter_context(TemporaryFile())
            files = check_with(ParallelReader(children, spool, versions).check)
        except (ReadingInterruptedError, OSError):
            _end_children(children)
            files = check_with(check_file)
        for child in children:
            with suppress(OSError):
                child.send_bytes(b"The files are fit to import.")
        yield files


def _end_children(children: Sequence[Connection]) -> None:
    PROCESSES.signal_children(signal.SIGTERM)
    PROCESSES.wait_for_children(_SECONDS_TO_END)
    PROCESSES.count = 1
    for child in children:
        child.close()


def _work(folder: Path, parent: Connection, read: Callable[[], None]) -> NoReturn:
    """A child. The parent meets any error again when it takes over, and reports it once."""

    async def write_shards() -> None:
        async with service_in(folder):
            await until_signalled()

    try:
        # Ctrl-C reaches every process, and the parent then ends the others in order.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        read()
        if PROCESSES.number < PROCESSES.count:
            parent.recv_bytes()
            run(write_shards())
    finally:
        os._exit(0)
