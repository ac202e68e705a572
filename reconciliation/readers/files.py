"""A settlement file of any known format, as a stream of lines."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import compress
from pathlib import Path

from domain.settlement.lines import Line
from reconciliation.readers.adyen import SETTLEMENT_DETAILS, AdyenReader
from reconciliation.readers.adyen_external import EXTERNAL_SETTLEMENT, ExternalReader
from reconciliation.readers.cells import Cells
from reconciliation.readers.errors import RowError, SettlementFileError
from reconciliation.readers.layouts import Protocol
from reconciliation.readers.options import Progress, ReadOptions
from reconciliation.readers.stripe import BALANCE_HISTORY, ITEMIZED, StripeReader
from reconciliation.readers.tables import CUT_OFF, Table

LAYOUTS = (ITEMIZED, SETTLEMENT_DETAILS, BALANCE_HISTORY, EXTERNAL_SETTLEMENT)
_ADYEN_READERS = {
    SETTLEMENT_DETAILS.format: AdyenReader,
    EXTERNAL_SETTLEMENT.format: ExternalReader,
}

# Values of this length that all have one shape were made by a program, not typed.
_GENERATED_LENGTH = 16


class SettlementFile:
    """Its header is read at once. Each iteration reads its lines afresh."""

    def __init__(self, path: Path, options: ReadOptions, progress: Progress | None) -> None:
        self.path = path
        self._options = options
        self._progress = progress
        self._table = Table(path, options.encoding, LAYOUTS)
        self._layout = self._table.header.layout
        self.format: str = self._layout.format
        self.protocol: Protocol = self._layout.protocol
        self.has_booking_dates = (
            self.protocol == "stripe" or "booked" in self._table.header.positions
        )
        # Adyen's keys count equal rows, and a workbook's row costs as much to skip as to parse.
        self.has_independent_rows = self.protocol == "stripe" and self._table.delimiter is not None

    def __iter__(self) -> Iterator[Line]:
        return self.lines(on_defect=_refuse)

    def lines(
        self, on_defect: Callable[[SettlementFileError], None], wanted: Iterable[bool] | None = None
    ) -> Iterator[Line]:
        """The callback is given each line whose amounts can be read but which is unfit to book.

        Rows that are independent can be skipped: `wanted` says of each whether to parse it.
        """
        table = self._table
        cells = Cells(table, self._options)
        reader = (
            _ADYEN_READERS[self.format](cells) if self.protocol == "adyen" else StripeReader(cells)
        )
        with closing(table.rows(self._progress)) as rows:
            for number, row in rows if wanted is None else compress(rows, wanted):
                try:
                    line = reader.line(number, row)
                except RowError as error:
                    cause = self._explain(number, row, error)
                    raise SettlementFileError(self.path, number, cause) from None
                if number == table.unended_line and self._ends_early(line, row):
                    raise SettlementFileError(self.path, number, CUT_OFF)
                if cells.defect:
                    on_defect(SettlementFileError(self.path, number, cells.defect))
                    cells.defect = None
                yield line

    def _explain(self, number: int, row: Sequence[str], error: RowError) -> str:
        header = self._table.header
        row_type = row[list(self._layout.columns).index("type")]
        if row_type.lower() == header.cells[header.positions["type"]].strip().lower():
            return "this is a second header; give joined files one by one"
        if number == self._table.unended_line:
            return f"{error}; the file may be cut off here"
        if not row_type:
            return f"{error}; if this row is a total or a note, remove it"
        return str(error)

    def _ends_early(self, line: Line, row: Sequence[str]) -> bool:
        """Whether the last cell of a file with no final line break shows that it was cut."""
        header = self._table.header
        field = next((f for f, at in header.positions.items() if at == len(header.cells) - 1), None)
        if field is None:
            return False
        text = row[list(self._layout.columns).index(field)]
        role = self._layout.columns[field].role
        if role == "number":
            return line.problem is not None
        if role == "type":
            kinds = self._layout.kinds
            return line.type not in kinds and any(name.startswith(line.type) for name in kinds)
        shapes, begins_another = set(), False
        for number, other in self._table.survey(field):
            if number != line.number:
                shapes.add(_shape(other))
                begins_another = begins_another or other.startswith(text)
                if len(shapes) > 1:
                    return False
        return any(
            0 < len(text) < len(shape)
            and shape.startswith(_shape(text))
            and (begins_another or len(shape) >= _GENERATED_LENGTH)
            for shape in shapes
        )


def _shape(text: str) -> str:
    return re.sub(r"[^\W_]", "x", text)


def _refuse(error: SettlementFileError) -> None:
    raise error


def read(
    path: Path, options: ReadOptions | None = None, progress: Progress | None = None
) -> SettlementFile:
    """The lines of a file, for booking. Iteration stops with an error at the first unfit one."""
    return SettlementFile(path, options or ReadOptions(), progress)
