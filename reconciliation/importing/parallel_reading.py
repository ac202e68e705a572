"""Reading files with several processes, each of which parses every so many chunks.

The parent takes the chunks in the file's order, so it finds what one process would, errors too. It
keeps them in a temporary file, from which they are booked without being parsed again.
"""

import pickle
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, cycle, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from domain.core.values import Instant
from domain.settlement.lines import Line
from reconciliation.importing.importer import CheckedFile, Chunk, check_file
from reconciliation.importing.line_poster import LINES_PER_COMMAND
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.files import SettlementFile, read
from reconciliation.readers.options import Progress, ReadOptions


class ReadingInterruptedError(Exception):
    """A process has ended, or the temporary file is full. Nothing is known to be wrong."""


def _sharing(file: SettlementFile, processes: int) -> int:
    return processes if file.has_independent_rows else 1


def read_share(
    parent: Connection, number: int, processes: int, paths: Sequence[Path], options: ReadOptions
) -> None:
    """Send this process's chunks of each file. An error takes the place of its chunk."""
    lines: list[tuple[Any, ...]] = []
    defects: dict[int, SettlementFileError] = {}
    available: dict[str, Instant] = {}
    progress = [0, 0]

    def note_progress(done: int, total: int) -> None:
        progress[:] = done, total

    def send(error: SettlementFileError | None = None) -> None:
        parent.send((lines, available, defects, progress, error))
        for each in (lines, available, defects):
            each.clear()

    if options.on_available:
        options = replace(options, on_available=available.__setitem__)
    try:
        for path in paths:
            file = read(path, options, note_progress)
            if number >= (sharing := _sharing(file, processes)):
                continue
            is_own = (row // LINES_PER_COMMAND % sharing == number for row in count())
            for line in file.lines(lambda error: defects.update({len(lines): error}), is_own):
                lines.append(tuple(line))
                if len(lines) == LINES_PER_COMMAND:
                    send()
            send()
    except SettlementFileError as error:
        send(error)


def _as_lines(rows: list[tuple[Any, ...]]) -> list[Line]:
    return [tuple.__new__(Line, row) for row in rows]


class ParallelReader:
    """The parent's side. Files must be checked in the order in which its children read them."""

    def __init__(
        self, children: Sequence[Connection], spool: IO[bytes], versions: Mapping[Path, object]
    ) -> None:
        """`versions` are those of the files before any child began to read."""
        self._versions = versions
        self._children = children
        self._spool = spool

    def check(
        self, path: Path, protocol: str, options: ReadOptions, progress: Progress
    ) -> CheckedFile:
        offsets: list[int] = []

        def lines(
            file: SettlementFile, on_defect: Callable[[SettlementFileError], None]
        ) -> Iterator[Line]:
            children = self._children[: _sharing(file, len(self._children))]
            turns = cycle(children)
            for child in turns:
                rows, _, defects, how_far, error = self._receive(child, offsets)
                progress(*how_far)
                for place, line in enumerate(_as_lines(rows)):
                    if place in defects:
                        on_defect(defects[place])
                    yield line
                if error:
                    raise error
                if len(rows) < LINES_PER_COMMAND:
                    break
            # The others end the file with an empty chunk.
            for child in islice(turns, len(children) - 1):
                self._receive(child, [])

        def chunks() -> Generator[Chunk, None, None]:
            for offset in offsets:
                self._spool.seek(offset)
                rows, available, *_ = pickle.load(self._spool)
                if rows:
                    yield _as_lines(rows), available

        file = check_file(path, protocol, options, lines=lines)
        if file.version != self._versions[path]:
            raise SettlementFileError(path, None, "it changed while it was being read")
        return file._replace(spooled=chunks)

    def _receive(self, child: Connection, offsets: list[int]) -> Any:
        with suppress(EOFError, OSError):
            message = child.recv_bytes()
            offsets.append(self._spool.tell())
            self._spool.write(message)
            self._spool.flush()
            return pickle.loads(message)
        raise ReadingInterruptedError
