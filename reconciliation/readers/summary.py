"""What a whole file adds up to, and what is wrong with it, before anything is booked."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from hashlib import file_digest
from pathlib import Path

from domain.settlement.claims import ABOUT_A_PAYMENT
from domain.settlement.lines import Line
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.files import SettlementFile, read
from reconciliation.readers.layouts import Protocol
from reconciliation.readers.options import Progress, ReadOptions
from reconciliation.readers.tables import accessing, file_version

MAX_TYPES = 500
MAX_LISTED = 100

LineSource = Callable[[SettlementFile, Callable[[SettlementFileError], None]], Iterator[Line]]
"""Gives a file's lines and reports their defects, as `SettlementFile.lines` does."""


@dataclass(frozen=True)
class RowProblem:
    line: int
    problem: str


@dataclass(frozen=True)
class Repeat:
    """A line with the same key as an earlier line of its file."""

    line: int
    key: str


@dataclass(frozen=True)
class BatchRemainder:
    """A batch whose lines in this file do not sum to zero: it is wrong, or not all here."""

    account: str | None
    batch: str
    currency: str
    remainder: int
    has_payout: bool


@dataclass
class Summary:
    format: str
    protocol: Protocol
    sha256: str
    lines: int = 0
    first_day: str | None = None
    last_day: str | None = None
    has_booking_dates: bool = True
    """Otherwise a payment's line has the day on which its batch closed, if the file shows that."""
    accounts: list[str] = field(default_factory=list)
    """The accounts at the provider that its rows name."""
    net: dict[str, dict[str, int]] = field(default_factory=dict)
    """By row type and currency, over every row, repeats too."""
    wrong_rows: int = 0
    row_problems: list[RowProblem] = field(default_factory=list)
    """The first of the wrong rows."""
    batch_remainders: list[BatchRemainder] = field(default_factory=list)
    repeated_keys: int = 0
    repeats: list[Repeat] = field(default_factory=list)
    """The first of the rows that have the key of an earlier row."""
    unbookable: str | None = None
    """Why no line of this file may be booked, with the file and line."""


class _Tally:
    def __init__(self, path: Path, summary: Summary) -> None:
        self._path = path
        self._summary = summary
        # Adyen's keys count occurrences, so only Stripe's can repeat.
        self._seen: dict[str, int] | None = {} if summary.protocol == "stripe" else None
        self._batches: Counter[tuple[str | None, str, str]] = Counter()
        self._paid_out: set[tuple[str | None, str, str]] = set()

    def defect(self, error: SettlementFileError) -> None:
        self._summary.unbookable = self._summary.unbookable or str(error)

    def add(self, line: Line) -> None:
        summary = self._summary
        summary.lines += 1
        totals = summary.net.get(line.type)
        if totals is None:
            if len(summary.net) == MAX_TYPES:
                cause = f"it has more than {MAX_TYPES} row types"
                raise SettlementFileError(self._path, line.number, cause)
            totals = summary.net[line.type] = {}
        totals[line.currency] = totals.get(line.currency, 0) + line.net
        if line.problem:
            summary.wrong_rows += 1
            if summary.wrong_rows <= MAX_LISTED:
                summary.row_problems.append(RowProblem(line.number, line.problem))
        if not self._is_repeat(line) and line.batch:
            batch = line.account, line.batch, line.currency
            self._batches[batch] += line.net
            if line.kind == "payout":
                self._paid_out.add(batch)

    def _is_repeat(self, line: Line) -> bool:
        if self._seen is None or not line.key:
            return False
        facts = hash(f"{line.type} {line.currency} {line.gross} {line.fee} {line.net}")
        earlier = self._seen.get(line.key)
        if earlier is None:
            self._seen[line.key] = facts
            return False
        self._summary.repeated_keys += 1
        if self._summary.repeated_keys <= MAX_LISTED:
            self._summary.repeats.append(Repeat(line.number, line.key))
        if earlier != facts:
            cause = f"{line.key} is on an earlier line too, with another type or amount"
            self.defect(SettlementFileError(self._path, line.number, cause))
        return True

    def remainders(self) -> list[BatchRemainder]:
        # Stripe's lines sum to their payout, which most of its reports leave out.
        return [
            BatchRemainder(*batch, remainder, has_payout=batch in self._paid_out)
            for batch, remainder in self._batches.items()
            if remainder and (self._summary.protocol == "adyen" or batch in self._paid_out)
        ]


def summarize(
    path: Path,
    options: ReadOptions | None = None,
    progress: Progress | None = None,
    on_account_line: Callable[[Line], None] = lambda line: None,
    lines: LineSource = SettlementFile.lines,
) -> Summary:
    """Reads the whole file. Unless the result is `unbookable`, `read` then yields every line."""
    with accessing(path):
        before = file_version(path)
        file = read(path, options, progress)
        with path.open("rb") as original:
            summary = Summary(
                file.format, file.protocol, file_digest(original, "sha256").hexdigest()
            )
        tally = _Tally(path, summary)
        days, accounts = set(), set()
        for line in lines(file, tally.defect):
            tally.add(line)
            days.add(line.date)
            accounts.add(line.account)
            if line.kind not in ABOUT_A_PAYMENT:
                on_account_line(line)
        if dated := sorted(filter(None, days)):
            summary.first_day, summary.last_day = dated[0], dated[-1]
        summary.has_booking_dates = file.has_booking_dates
        summary.accounts = sorted(filter(None, accounts))
        summary.batch_remainders = tally.remainders()
        if file_version(path) != before:
            raise SettlementFileError(path, None, "it changed while it was being read")
    return summary
