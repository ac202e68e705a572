"""Books as a file that can be checked with no database. docs/audit.md gives the format."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import orjson
from psycopg import AsyncConnection

from domain.bank.funds import Proof
from domain.core.ids import HOUSE
from domain.core.refusals import not_found
from domain.core.values import Value
from domain.ledger.journal import EntryPosted
from finance.audit.checkpoints import (
    MAX_HEADS_BYTES,
    AuditInputError,
    BookHead,
    Checkpoint,
    CheckpointVerifier,
    Digest,
    Word,
    book_heads,
    first_fault,
)
from finance.audit.closes import Closes
from finance.audit.records import AuditResult
from finance.audit.transit import ExportedTransit, is_home
from infra.event_store.feed import select_rows
from infra.event_store.routing import for_shard_of
from infra.event_store.rows import Row
from infra.postgres.database import Database
from infra.projector.chains import ChainChecker, DamagedLogError, Problem
from infra.projector.replay import Progress

_STEP = 5_000
# The largest event, with every byte escaped, fits.
_MAX_LINE_BYTES = 2 * 1024 * 1024


class Header(Value):
    format: Literal["counterfoil-export-1"]
    installation: Word
    only: Word | None
    """The book that was requested, or null for all books."""
    books: dict[Word, BookHead]
    paired_to: dict[Word, int] | None = None
    """For each book that grew while the shards were read, its last event before any was read.

    A later one may be half of a transfer whose other half is not in the file.
    """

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
    databases: Sequence[Database],
    installation: str,
    only: str | None,
    write: Callable[[bytes], object],
    progress: Progress | None = None,
) -> int:
    """Returns the count of events. Raises `DamagedLogError` at the first that is not sound."""
    spans_shards = len(databases) > 1 and not only
    earlier = await book_heads(databases) if spans_shards and await is_home(databases) else {}
    books = await book_heads(databases, only)
    if not books:
        raise not_found("book")
    grown = {
        book: earlier[book].sequence if book in earlier else 0
        for book, head in books.items()
        if spans_shards and earlier.get(book) != head
    }
    header = Header(
        format="counterfoil-export-1",
        installation=installation,
        only=only,
        books=books,
        paired_to=grown,
    )
    write(header.model_dump_json(exclude=None if grown else {"paired_to"}).encode() + b"\n")
    done, total = 0, sum(head.sequence for head in books.values())
    for database, its_books in groupby(books, lambda book: for_shard_of(book, databases)):
        async with database.own_connection() as connection:
            for book in its_books:
                async for rows in _sound_rows(connection, book, books[book].sequence):
                    write(b"".join(map(_line_of, rows)))
                    done += len(rows)
                    if progress:
                        progress(done, total)
    return done


async def _sound_rows(connection: AsyncConnection, book: str, end: int) -> AsyncIterator[list[Row]]:
    chains = ChainChecker()
    for start in range(0, end, _STEP):
        rows = await select_rows(
            connection,
            "SELECT * FROM event_log"
            " WHERE book_key(stream) = book_key(%s) AND sequence > %s AND sequence <= %s",
            [book, start, min(start + _STEP, end)],
        )
        for row in rows:
            chains.check(row)
        chains.raise_first()
        yield rows


def _line_of(row: Row) -> bytes:
    fields = row._asdict() | {"state": row.state.decode(), "hash": row.hash.hex()}
    del fields["position"]
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


class ExportResult(NamedTuple):
    """The result of verifying an export offline."""

    result: AuditResult
    only: str | None
    signed_events: int
    """How many of the events a checkpoint vouches for. The rest are only consistent."""
    balances: dict[tuple[str | None, str, str], int]
    """Debits less credits by book, account and currency. A trial balance names no book."""
    closed_periods: list[str]
    """The periods whose frozen trial balance was recomputed."""
    proof: Proof | None = None
    """The proof of funds of the period that was asked for."""


def verify_export(
    path: Path,
    checkpoints: Sequence[Checkpoint] = (),
    progress: Progress | None = None,
    period: str | None = None,
) -> ExportResult:
    """With a closed `period`, the balances are its trial balance."""
    with path.open("rb") as file:
        header = _header(file, path)
        if period and header.only:
            raise AuditInputError(f"A close covers every book, and {path} holds only one.")
        reading = _Reading(header, checkpoints, progress)
        with closing(ExportedTransit(header.paired_to or {})) as transit:
            problems = reading.check_chains(file, transit)
            if not problems and not header.only:
                problems = transit.problems()
        if not problems and not header.only and reading.closes:
            file.seek(0)
            _header(file, path)
            problems = reading.check_closes(file)

    confirmed, balances = reading.verifier.confirmed, reading.balances
    proof = None
    if period and not problems:
        close = next((each for each in reading.closes if each.closed.period == period), None)
        if close is None:
            problems = [Problem("not_closed", f"The log has no close of {period}.")]
        elif checkpoints and confirmed.get(HOUSE, 0) < close.last_sequence:
            problems = [Problem("not_signed", f"No checkpoint was signed after {period} closed.")]
        else:
            balances = Counter({(None, *held): amount for held, amount in close.frozen.items()})
            proof = close.proof
    if checkpoints and not problems and not confirmed:
        problems = [Problem("not_signed", "No checkpoint that was given names this book.")]
    return ExportResult(
        AuditResult(reading.events, problems),
        header.only,
        sum(confirmed.values()),
        {} if problems else dict(sorted(balances.items())),
        [] if problems or header.only else [each.closed.period for each in reading.closes],
        None if problems else proof,
    )


class _Reading:
    """The state of one export's verification, which reads the file twice."""

    def __init__(
        self, header: Header, checkpoints: Sequence[Checkpoint], progress: Progress | None
    ) -> None:
        self._header = header
        self._progress = progress
        self.verifier = CheckpointVerifier(checkpoints, lambda book: header.only in (None, book))
        self.closes = Closes()
        self.balances: Counter[tuple[str | None, str, str]] = Counter()
        self.events = 0

    def check_chains(self, file: BinaryIO, transit: ExportedTransit) -> list[Problem]:
        chains = ChainChecker()
        try:
            for row in self._rows(file):
                self.events += 1
                if event := chains.check(row):
                    self.verifier.see(row)
                    self.closes.see(row, event)
                    transit.see(row, event)
                if type(event) is EntryPosted:
                    for account, currency, amount in event.postings:
                        self.balances[row.book, account, currency] += amount
        except DamagedLogError as error:
            return [*chains.problems.values(), error.problem]
        chains.compare_heads(self._header.heads)
        return [*chains.problems.values(), *self.verifier.problems(chains)]

    def check_closes(self, file: BinaryIO) -> list[Problem]:
        """Read the file again, because an entry's period depends on closes that come after it."""
        for row in self._rows(file):
            if row.topic == EntryPosted.topic:
                self.closes.book(row.book, row.sequence, EntryPosted.model_validate_json(row.state))
        return list(self.closes.problems())

    def _rows(self, file: BinaryIO) -> Iterator[Row]:
        total = sum(head.sequence for head in self._header.books.values())
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 2):
            if self._progress and not number % _STEP:
                self._progress(number, total)
            if line.strip():
                try:
                    yield _Line.model_validate_json(line).row()
                except ValueError as error:
                    detail = f"Line {number} is not an event: {first_fault(error)}."
                    raise DamagedLogError(Problem("unreadable_event", detail)) from None


def _header(file: BinaryIO, path: Path) -> Header:
    try:
        header = Header.model_validate_json(file.readline(MAX_HEADS_BYTES).decode("utf-8-sig"))
    except ValueError as error:
        raise AuditInputError(f"{path} is not an export: {first_fault(error)}.") from None
    if not header.books or (header.only and [header.only] != list(header.books)):
        raise AuditInputError(f"{path} is not an export: its first line names the wrong books.")
    return header
