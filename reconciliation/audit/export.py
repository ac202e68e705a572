"""Books as a file that can be checked with no database. docs/audit.md gives the format."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import orjson
from psycopg import AsyncConnection

from domain.ledger import EntryPosted
from domain.refusals import not_found
from domain.values import Value
from infra.log.rows import COLUMNS, Row
from infra.reading.chains import ChainChecker, Problem
from infra.reading.replay import Progress
from reconciliation.audit.checkpoints import (
    MAX_HEADS_BYTES,
    AuditInputError,
    BookHead,
    Checkpoint,
    Digest,
    Vouchers,
    Word,
    book_heads,
    first_fault,
)
from reconciliation.audit.records import Verdict

_STEP = 5_000
# The largest event, with every byte escaped, fits.
_MAX_LINE_BYTES = 2 * 1024 * 1024


class Header(Value):
    format: Literal["counterfoil-export-1"]
    installation: Word
    only: Word | None
    """The one book that was asked for, or null for all of them."""
    books: dict[Word, BookHead]

    @property
    def heads(self) -> dict[str, dict[str, int | bytes]]:
        return {
            book: {"sequence": head.sequence, "hash": bytes.fromhex(head.hash)}
            for book, head in self.books.items()
        }


class _Line(Value):
    """A `Row` without its position, in the same order."""

    book: Word
    sequence: int
    epoch: int
    recorded_at: int
    stream: str
    version: int
    topic: str
    actor: str
    ends_commit: bool
    claim: str | None
    state: str
    hash: Digest

    def row(self) -> Row:
        *hashed, state, digest = vars(self).values()
        return Row._make((0, *hashed, state.encode(), bytes.fromhex(digest)))


async def export_books(
    connection: AsyncConnection,
    installation: str,
    only: str | None,
    write: Callable[[bytes], object],
    progress: Progress | None = None,
) -> int:
    """Returns the count of events. Raises `DamagedLogError` at the first that is not sound."""
    books = await book_heads(connection, only)
    if not books:
        raise not_found("book")
    header = Header(
        format="counterfoil-export-1", installation=installation, only=only, books=books
    )
    write(header.model_dump_json().encode() + b"\n")
    chains, done, total = ChainChecker(), 0, sum(head.sequence for head in books.values())
    for book, head in books.items():
        for start in range(0, head.sequence, _STEP):
            cursor = await connection.execute(
                f"SELECT {COLUMNS} FROM events"
                " WHERE book = %s AND sequence > %s AND sequence <= %s ORDER BY sequence",
                [book, start, min(start + _STEP, head.sequence)],
                binary=True,
            )
            rows = list(map(Row._make, await cursor.fetchall()))
            for row in rows:
                chains.check(row)
            chains.raise_first()
            write(b"".join(map(_line_of, rows)))
            done += len(rows)
            if progress:
                progress(done, total)
    return done


def _line_of(row: Row) -> bytes:
    fields = row._asdict() | {"state": row.state.decode(), "hash": row.hash.hex()}
    del fields["position"]
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


class ExportVerdict(NamedTuple):
    verdict: Verdict
    only: str | None
    signed_events: int
    """How many of the events a checkpoint vouches for. The rest are only consistent."""
    balances: dict[tuple[str, str, str], int]
    """Debits less credits by book, account and currency. Empty unless the verdict is good."""


def verify_export(
    path: Path, checkpoints: Sequence[Checkpoint] = (), progress: Progress | None = None
) -> ExportVerdict:
    chains, events, problems = ChainChecker(), 0, []
    balances: Counter[tuple[str, str, str]] = Counter()
    with path.open("rb") as file:
        header = _header(file, path)
        total = sum(head.sequence for head in header.books.values())
        vouchers = Vouchers(checkpoints, [header.only] if header.only else None)
        for row in _rows(file):
            if isinstance(row, Problem):
                problems.append(row)
                break
            events += 1
            if event := chains.check(row):
                vouchers.see(row)
            if type(event) is EntryPosted:
                for account, currency, amount in event.postings:
                    balances[row.book, account, currency] += amount
            if progress and not events % _STEP:
                progress(events, total)
    if not problems:
        chains.compare_heads(header.heads)
        problems = vouchers.problems(chains)
    problems = [*chains.problems.values(), *problems]
    if checkpoints and not problems and not vouchers.vouched:
        problems = [Problem("not_signed", "No checkpoint that was given names this book.")]
    signed = sum(vouchers.vouched.values())
    shown = {} if problems else dict(sorted(balances.items()))
    return ExportVerdict(Verdict(events, problems), header.only, signed, shown)


def _header(file: BinaryIO, path: Path) -> Header:
    try:
        header = Header.model_validate_json(file.readline(MAX_HEADS_BYTES).decode("utf-8-sig"))
    except ValueError as error:
        raise AuditInputError(f"{path} is not an export: {first_fault(error)}.") from None
    if not header.books or (header.only and [header.only] != list(header.books)):
        raise AuditInputError(f"{path} is not an export: its first line names the wrong books.")
    return header


def _rows(file: BinaryIO) -> Iterator[Row | Problem]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 2):
        if line.strip():
            try:
                yield _Line.model_validate_json(line).row()
            except ValueError as error:
                detail = f"Line {number} is not an event: {first_fault(error)}."
                yield Problem("unreadable_event", detail)
