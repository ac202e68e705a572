"""Rows of an XLSX workbook, which is a ZIP archive and so may unpack to far more than it weighs."""

import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from math import isfinite
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile, ZipInfo

from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.layouts import MAX_COLUMNS, MAX_HEADER_LINE, HeaderSearch
from reconciliation.readers.numbers import NumericCell, without_noise
from reconciliation.readers.sources import Cursor, Row

MEBIBYTE = 2**20
MAX_PARTS = 1_000
MAX_SHEETS = 50
MAX_SHEET_ROWS = 1_048_576
MAX_UNPACKED = 512 * MEBIBYTE
MAX_COMPRESSION = 100
# openpyxl streams a sheet row by row, keeps the shared strings, and loads any other part whole.
MAX_STRINGS = 64 * MEBIBYTE
MAX_LOADED_WHOLE = 8 * MEBIBYTE

_ITEM_END = re.compile(rb"[</:](?:row|si)[ >]")


class WorkbookSource:
    delimiter: str | None = None

    def __init__(self, path: Path, search: HeaderSearch) -> None:
        self._path = path
        with self._reading(), ZipFile(path) as archive:
            self._check_size(archive)
        found = []
        with self._workbook() as (_, sheets):
            if len(sheets) > MAX_SHEETS:
                raise self._refusal(f"it has more than {MAX_SHEETS} sheets")
            for index, sheet in enumerate(sheets):
                rows = self._sheet_rows(sheet, width=MAX_COLUMNS + 1)
                for number, cells in islice(rows, MAX_HEADER_LINE):
                    while cells and not cells[-1]:
                        cells.pop()
                    if header := search.offer(number, cells):
                        found.append((index, header))
                        break
        if not found:
            raise search.failure
        if len(found) > 1:
            raise self._refusal("several sheets hold settlement lines; save each as its own file")
        self._sheet, self.header = found[0]

    def rows(self, cursor: Cursor) -> Generator[Row, None, None]:
        with self._workbook() as (file, sheets):
            rows = self._sheet_rows(sheets[self._sheet], width=len(self.header.cells))
            for row in islice(rows, self.header.line, None):
                cursor.bytes_read = file.tell()
                yield row

    def _refusal(self, cause: str) -> SettlementFileError:
        return SettlementFileError(self._path, None, cause)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except SettlementFileError:
            raise
        except Exception as error:
            # openpyxl has no exception of its own for damage: it lets through whatever is raised.
            cause = f"it is damaged, cut off or not an XLSX workbook ({type(error).__name__})"
            raise self._refusal(cause) from error

    @contextmanager
    def _workbook(self) -> Iterator[tuple[BinaryIO, list[Any]]]:
        # Imported here, as it would add a fifth of a second to the start of every command.
        from openpyxl import load_workbook  # type: ignore[import-untyped, unused-ignore]

        # Its warnings are about styles and extensions that it would lose on saving.
        warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
        # Given a file, not a path, openpyxl does not judge it by the ending of its name.
        with self._path.open("rb") as file, self._reading():
            workbook = load_workbook(file, read_only=True, data_only=True, keep_links=False)
            yield file, workbook.worksheets

    def _sheet_rows(self, sheet: Any, width: int) -> Iterator[Row]:
        # A sheet's record of its own size can be wrong, and rows past it would be left out.
        sheet.reset_dimensions()
        for number, values in enumerate(sheet.iter_rows(max_col=width, values_only=True), start=1):
            if number > MAX_SHEET_ROWS:
                raise self._refusal(f"a sheet has more than {MAX_SHEET_ROWS:,} rows")
            yield number, [_text(value) for value in values]

    def _check_size(self, archive: ZipFile) -> None:
        parts = archive.infolist()
        if len(parts) > MAX_PARTS:
            raise self._refusal(f"the archive has more than {MAX_PARTS:,} parts")
        if "[Content_Types].xml" not in archive.namelist():
            raise self._refusal("it is a ZIP archive and not an XLSX workbook; unpack it first")
        # zipfile never unpacks more of a part than the size that is declared for it.
        limit = min(MAX_UNPACKED, MAX_LOADED_WHOLE + MAX_COMPRESSION * self._path.stat().st_size)
        if sum(part.file_size for part in parts) > limit:
            raise self._refusal(f"it unpacks to more than {limit // MEBIBYTE} MiB; use CSV")
        for part in parts:
            if not part.filename.startswith("xl/media/") and not _is_modest(archive, part):
                raise self._refusal("a part of it is too large to load, or has a DTD; use CSV")


def _is_modest(archive: ZipFile, part: ZipInfo) -> bool:
    """Whether the part can be parsed in bounded memory: it is small, or a run of small items."""
    if not part.filename.startswith("xl/worksheets/"):
        is_strings = part.filename.lower().endswith("sharedstrings.xml")
        if part.file_size > (MAX_STRINGS if is_strings else MAX_LOADED_WHOLE):
            return False
    unbroken, overlap = 0, b""
    with archive.open(part) as stream:
        while block := stream.read(MEBIBYTE):
            unbroken = 0 if _ITEM_END.search(block) else unbroken + len(block)
            if unbroken > MAX_LOADED_WHOLE or b"<!DOCTYPE" in overlap + block:
                return False
            overlap = block[-8:]
    return True


def _text(value: object) -> str:
    if value is None:
        return ""
    if type(value) is int:
        return NumericCell(value)
    if type(value) is float and isfinite(value):
        return NumericCell(f"{without_noise(value):f}")
    return str(value).strip()
