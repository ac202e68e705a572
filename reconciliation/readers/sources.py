"""Where rows of text come from. This module reads delimited text; `workbooks` reads XLSX."""

import csv
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Protocol, TextIO

from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.layouts import MAX_COLUMNS, MAX_HEADER_LINE, Header, HeaderSearch

MAX_ROW_LENGTH = 1_000_000
DELIMITERS = ",;\t|"

Row = tuple[int, list[str]]
"""A line number and the cells that start there."""


class Source(Protocol):
    header: Header
    delimiter: str | None
    """None for a workbook, whose cells cannot slip into the next column or be cut off."""

    def rows(self, cursor: "Cursor") -> Generator[Row, None, None]:
        """Every row below the header, afresh on each call."""


class Cursor:
    """How far one pass over a file has come."""

    def __init__(self) -> None:
        self.bytes_read = 0
        self.row_length = 0
        self.line_ended = True


class TextSource:
    def __init__(self, path: Path, encoding: str, search: HeaderSearch) -> None:
        self._path = path
        self._encoding = encoding
        cursor = Cursor()
        with closing(self._lines(cursor)) as lines:
            for number, line in enumerate(islice(lines, MAX_HEADER_LINE), start=1):
                cursor.row_length = 0
                for delimiter in DELIMITERS:
                    if header := search.offer(number, _split(line, delimiter)):
                        self.header = header
                        self.delimiter: str | None = delimiter
                        return
        raise search.failure

    def rows(self, cursor: Cursor) -> Generator[Row, None, None]:
        above = self.header.line
        with closing(self._lines(cursor)) as lines:
            for _ in islice(lines, above):
                cursor.row_length = 0
            reader = csv.reader(
                lines, delimiter=self.delimiter or ",", skipinitialspace=True, strict=True
            )
            number = above + 1
            try:
                for cells in reader:
                    yield number, cells
                    number = above + reader.line_num + 1
                    cursor.row_length = 0
            except csv.Error as error:
                cause = (
                    "the file is cut off, or a quotation mark is never closed"
                    if "end of data" in str(error)
                    else f"it is not well-formed CSV ({error})"
                )
                raise SettlementFileError(self._path, number, cause) from None

    def _open(self) -> TextIO:
        try:
            return self._path.open(encoding=self._encoding, newline="")
        except (LookupError, ValueError):
            cause = f"{self._encoding!r} is not a text encoding"
            raise SettlementFileError(self._path, None, cause) from None

    def _lines(self, cursor: Cursor) -> Generator[str, None, None]:
        number = 0
        with self._open() as file:
            try:
                for number, line in enumerate(bounded_lines(self._path, file, cursor), start=1):
                    cursor.line_ended = line[-1] in "\r\n"
                    if not number % 1024:
                        cursor.bytes_read = file.buffer.tell()
                    yield line
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    # Text is decoded a block ahead of the line that is being read.
                    number += error.object[: error.start].count(b"\n")
                cause = (
                    f"it is not {self._encoding.removesuffix('-sig')} text; save it as UTF-8, "
                    "or name its encoding with --encoding, such as cp1252 or utf-16"
                )
                raise SettlementFileError(self._path, number + 1, cause) from None


def bounded_lines(path: Path, file: TextIO, cursor: Cursor) -> Iterator[str]:
    """A row can span lines, so whoever parses them resets `cursor.row_length` after each row."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_LENGTH + 1), ""), start=1):
        cursor.row_length += len(line)
        if cursor.row_length > MAX_ROW_LENGTH:
            cause = f"the row is longer than {MAX_ROW_LENGTH:,} characters"
            raise SettlementFileError(path, number, cause)
        yield line


def _split(line: str, delimiter: str) -> Sequence[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return cells[: MAX_COLUMNS + 1]
