"""Rows of an XLSX workbook.

openpyxl's own iteration silently skips a row that is out of order, and keeps every row's height in
memory. So openpyxl reads the workbook's structure, strings and styles, and this module the rows.
"""

import io
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import takewhile
from math import isfinite
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring, iterparse

from reconciliation.readers.archives import MEBIBYTE, NAMESPACE, Archive, ArchiveError
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.layouts import MAX_COLUMNS, MAX_HEADER_LINE, HeaderSearch
from reconciliation.readers.numbers import NumericCell, without_noise
from reconciliation.readers.sources import Cursor, Row

MAX_SHEETS = 50
MAX_SHEET_ROWS = 1_048_576

_ROW, _VALUE, _INLINE_TEXT = (f"{{{NAMESPACE}}}{tag}" for tag in ("row", "v", "is"))
_STYLES = "xl/styles.xml"


class WorkbookSource:
    delimiter: str | None = None

    def __init__(self, path: Path, search: HeaderSearch) -> None:
        self._path = path
        found = []
        with self._workbook() as workbook:
            for sheet in workbook.sheets:
                with closing(workbook.rows(sheet, width=MAX_COLUMNS + 1)) as rows:
                    for number, cells in takewhile(lambda row: row[0] <= MAX_HEADER_LINE, rows):
                        while cells and not cells[-1]:
                            cells.pop()
                        if header := search.offer(number, cells):
                            found.append((sheet, header))
                            break
        if not found:
            raise search.failure
        if len(found) > 1:
            cause = "several sheets hold settlement lines; save each as its own file"
            raise SettlementFileError(path, None, cause)
        self._sheet, self.header = found[0]

    def rows(self, cursor: Cursor) -> Generator[Row, None, None]:
        with self._workbook() as workbook:
            for number, cells in workbook.rows(self._sheet, width=len(self.header.cells)):
                if number > self.header.line:
                    cursor.bytes_read = workbook.archive.file.tell()
                    yield number, cells

    @contextmanager
    def _workbook(self) -> Iterator["_Workbook"]:
        with io.FileIO(self._path) as file:
            try:
                yield _Workbook(Archive(file, self._path.stat().st_size))
            except SettlementFileError:
                raise
            except ArchiveError as error:
                raise SettlementFileError(self._path, None, str(error)) from None
            except Exception as error:
                # openpyxl has no exception of its own for damage: it lets through what is raised.
                cause = f"it is damaged, cut off or not an XLSX workbook ({type(error).__name__})"
                raise SettlementFileError(self._path, None, cause) from error


class _Workbook:
    def __init__(self, archive: Archive) -> None:
        # Imported here, as it would add a fifth of a second to the start of every command.
        from openpyxl.reader import excel
        from openpyxl.styles.stylesheet import Stylesheet

        # Its warnings are about styles and extensions that it would lose on saving.
        warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
        self.archive = archive
        self._characters = 0
        self._reader = reader = excel.ExcelReader(archive.file, keep_links=False)
        reader.archive = archive
        reader.read_manifest()
        reader.read_workbook()
        self.sheets: list[str] = [
            link.target for _, link in reader.parser.find_sheets() if "chartsheet" not in link.Type
        ]
        if len(self.sheets) > MAX_SHEETS:
            raise ArchiveError(f"it has more than {MAX_SHEETS} sheets")
        if len(set(self.sheets)) < len(self.sheets):
            raise ArchiveError("it is damaged: it lists a sheet twice")
        reader.read_strings()
        # Only its style tells a date from a number.
        styles = archive.read(_STYLES) if _STYLES in archive.namelist() else b"<styleSheet/>"
        self._styles = Stylesheet.from_tree(fromstring(styles))

    def rows(self, sheet: str, width: int) -> Generator[Row, None, None]:
        last = 0
        with self.archive.sheet(sheet) as part:
            for _, row in iterparse(part):
                if row.tag != _ROW:
                    continue
                number = int(float(row.get("r", last + 1)))
                if number > MAX_SHEET_ROWS:
                    raise ArchiveError(f"a sheet has more than {MAX_SHEET_ROWS:,} rows")
                if number <= last:
                    raise ArchiveError(f"it is damaged: the row after {last} is out of order")
                last, cells = number, list(self._values(row))
                row.clear()
                if cells:
                    yield number, self._texts(number, cells, width)

    def _values(self, row: Element) -> Iterator[tuple[int, object]]:
        """Yields each cell's column and value. For a formula, that is its last result."""
        from openpyxl.cell.text import Text
        from openpyxl.utils import coordinate_to_tuple, datetime

        column, epoch = 0, self._reader.wb.epoch
        dates, durations = self._styles.date_formats, self._styles.timedelta_formats
        for cell in row:
            column = coordinate_to_tuple(at)[1] if (at := cell.get("r")) else column + 1
            kind, text = cell.get("t", "n"), cell.findtext(_VALUE)
            value: object = text
            if kind == "inlineStr" and (inline := cell.find(_INLINE_TEXT)) is not None:
                value = Text.from_tree(inline).content
            elif text and kind == "n":
                value = number = float(text) if "." in text or "e" in text.lower() else int(text)
                if (style := int(cell.get("s") or 0)) in dates:
                    try:
                        value = datetime.from_excel(number, epoch, style in durations)
                    except (OverflowError, ValueError):
                        value = "#VALUE!"
            elif text and kind == "s":
                value = self._reader.shared_strings[int(text)]
            elif text and kind in ("b", "d"):
                value = bool(int(text)) if kind == "b" else datetime.from_ISO8601(text)
            yield column, value

    def _texts(self, number: int, cells: list[tuple[int, object]], width: int) -> list[str]:
        values = dict(cells)
        if len(values) < len(cells):
            raise ArchiveError(f"it is damaged: row {number} has a cell twice")
        texts = [""] * width
        for column, value in values.items():
            if value is not None and column <= width:
                texts[column - 1] = _text(value)
                self._characters += len(value) if type(value) is str else 0
        # A shared string is stored once, however many cells show it.
        if self._characters > (limit := self.archive.allowance):
            raise ArchiveError(f"it unpacks to more than {limit // MEBIBYTE} MiB; use CSV")
        return texts


def _text(value: object) -> str:
    if type(value) is int:
        return NumericCell(value)
    if type(value) is float and isfinite(value):
        return NumericCell(f"{without_noise(value):f}")
    return str(value).strip()
