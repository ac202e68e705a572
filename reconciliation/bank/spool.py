"""Reads whole files before any of them is booked, so that a bad one is refused whole.

A statement's balances may come after its entries, and an entry's identity depends on them. So the
entries wait in a temporary SQLite database, which keeps memory flat and saves a second parse.
"""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from hashlib import file_digest
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

import orjson

from domain.bank import chain
from domain.bank.answers import Answer
from domain.bank.cash_book import THE_BANK
from domain.bank.chain import Day, StatementFacts
from domain.bank.entries import Facts
from domain.bank.statements import Entry, Statement, StatementEnd
from domain.settlement.files import FileReceived, file_id
from infra.settings import Settings
from infra.settings.bank_accounts import account_called
from reconciliation.bank.clues import ClueFinder, facts_from, short_hash
from reconciliation.importing.line_poster import end_of_day
from reconciliation.readers.bank.files import read_bank_file
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import Progress
from reconciliation.readers.tables import file_version

ENTRIES_PER_COMMAND = 500

_NAME_LENGTH = 200
_MOST_AMOUNT = 10**17
_HASH_BITS = 2**64 - 1

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE raw (day, stated_day, amount, charges, fingerprint, clues, shown);
CREATE TABLE entries (raw, day, first_id, number DEFAULT 1, is_repeat DEFAULT false);
"""
_MARKS = """
SELECT coalesce(first_id || ':' || json_extract(CAST(clues AS TEXT), '$.bank_reference'), '')
       AS mark, entries.rowid - :start
FROM entries JOIN raw ON raw.rowid = entries.raw WHERE entries.rowid BETWEEN :start AND :last
"""
_NUMBER_EQUALS = """
UPDATE entries SET number = n FROM (
    SELECT rowid AS place, row_number() OVER (PARTITION BY first_id ORDER BY rowid) AS n
    FROM entries WHERE rowid >= ? AND rowid < ?) WHERE n > 1 AND entries.rowid = place
"""
_MARK_REPEATS = """
UPDATE entries SET is_repeat = true WHERE rowid IN (SELECT place FROM (
    SELECT rowid AS place, row_number() OVER (PARTITION BY first_id, number ORDER BY rowid) AS n
    FROM entries WHERE NOT is_repeat) WHERE n > 1)
"""


@dataclass
class SpooledStatement:
    """A statement, or the pages of one. Its entries are the spool's `places`."""

    id: str
    facts: StatementFacts
    places: range
    path: Path
    where: str
    """Its place in its file, in words."""

    def refusal(self, cause: str) -> SettlementFileError:
        return SettlementFileError(self.path, None, f"{self.where}: {cause}")


@dataclass
class SpooledFile:
    name: str
    sha256: str
    formats: set[str] = field(default_factory=set)
    statements: list[SpooledStatement] = field(default_factory=list)
    notifications: list[Facts] = field(default_factory=list)
    """The entries of intraday reports and notifications that may name our payouts."""
    unbooked: int = 0
    """How many entries of that kind it has."""
    answers: list[Answer] = field(default_factory=list)

    @property
    def id(self) -> str:
        return file_id(THE_BANK, self.sha256)

    @property
    def entries(self) -> int:
        return sum(len(each.places) for each in self.statements)

    @property
    def received(self) -> FileReceived:
        days = [day.day for each in self.statements for day in each.facts.days]
        return FileReceived(
            provider=THE_BANK,
            sha256=self.sha256,
            name=self.name,
            format=", ".join(sorted(self.formats)) or "answers",
            lines=self.entries,
            first_day=min(days, default=None),
            last_day=max(days, default=None),
        )


class SpooledEntry(NamedTuple):
    id: str
    facts: Facts
    shown: bytes
    """The counterparty and the text, as JSON. It must not reach the log."""


class Spool:
    """Files that have been read to their ends. Closing it erases what it holds of them."""

    def __init__(self) -> None:
        self.files: list[SpooledFile] = []
        # Files are read in one thread and imported in another, but never at the same time.
        self.database = sqlite3.connect("", check_same_thread=False)
        self.database.executescript(_TABLES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    @property
    def statements(self) -> list[SpooledStatement]:
        return [each for file in self.files for each in file.statements]

    def chunks(
        self, statement: SpooledStatement, amounts: Collection[int] | None = None
    ) -> Iterator[list[SpooledEntry]]:
        """Yield a statement's entries, or those of these amounts. Repeats are left out."""
        among = "IN (SELECT value FROM json_each(:amounts))"
        which = "true" if amounts is None else f"(amount {among} OR amount + charges {among})"
        rows = self.database.execute(
            "SELECT first_id, number, e.day, amount, clues, shown"
            " FROM entries AS e CROSS JOIN raw ON raw.rowid = e.raw"
            f" WHERE e.rowid >= :start AND e.rowid < :stop AND NOT is_repeat AND {which}"
            " ORDER BY e.rowid",
            {
                "start": statement.places.start,
                "stop": statement.places.stop,
                "amounts": orjson.dumps(list(amounts or ())).decode(),
            },
        )
        account, currency = statement.facts.account, statement.facts.currency
        while chunk := rows.fetchmany(ENTRIES_PER_COMMAND):
            yield [
                SpooledEntry(
                    chain.nth_entry_id(first_id, number),
                    facts_from(account, currency, day, amount, orjson.loads(clues)),
                    shown,
                )
                for first_id, number, day, amount, clues, shown in chunk
            ]

    def ids(self, places: range) -> list[tuple[int, str, int]]:
        """The place, the first id and the number of each of these entries."""
        query = "SELECT rowid, first_id, number FROM entries WHERE rowid >= ? AND rowid < ?"
        return self.database.execute(query, (places.start, places.stop)).fetchall()

    def earlier(self, first_ids: Collection[str], before: int) -> list[tuple[int, str, int]]:
        """The same for the entries before a place that have one of these first ids."""
        self.database.execute("CREATE INDEX IF NOT EXISTS by_id ON entries (first_id)")
        query = """SELECT rowid, first_id, number FROM entries INDEXED BY by_id WHERE rowid < ?
            AND NOT is_repeat AND first_id IN (SELECT value FROM json_each(?))"""
        names = orjson.dumps(list(first_ids)).decode()
        return self.database.execute(query, (before, names)).fetchall()

    def marked(self, marks: Collection[str], places: range) -> list[tuple[str, int]]:
        """Those of these entries that have one of the marks, each with its place among them."""
        query = f"{_MARKS} AND mark <> '' AND mark IN (SELECT value FROM json_each(:marks))"
        wanted = {"marks": orjson.dumps(list(marks)).decode()}
        bounds = {"start": places.start, "last": places.stop - 1}
        return self.database.execute(query, wanted | bounds).fetchall()

    def renumber(self, numbers: Sequence[tuple[int, int]]) -> None:
        """Each pair is a new number and a place."""
        self.database.executemany("UPDATE entries SET number = ? WHERE rowid = ?", numbers)

    def reset(self) -> None:
        """Undo all renumbering and skipping."""
        self.database.execute("UPDATE entries SET number = 1, is_repeat = false")
        for each in self.statements:
            self.database.execute(_NUMBER_EQUALS, (each.places.start, each.places.stop))

    def skip(self, places: range) -> None:
        query = "UPDATE entries SET is_repeat = true WHERE rowid >= ? AND rowid < ?"
        self.database.execute(query, (places.start, places.stop))

    def skip_repeats(self) -> None:
        if len(self.statements) > 1:
            self.database.execute(_MARK_REPEATS)


def check_files(
    settings: Settings, files: Sequence[tuple[Path, str]], progress: Progress | None = None
) -> Spool:
    """Read files, each given with its name. Raises `SettlementFileError` if one is not fit."""
    with ExitStack() as on_failure:
        spool = on_failure.enter_context(Spool())
        for path, name in files:
            try:
                spool.files.append(_Reader(settings, spool, path).read(name, progress))
            except OSError as error:
                raise SettlementFileError(
                    path, None, f"it cannot be read: {error.strerror}"
                ) from None
            except sqlite3.OperationalError as error:
                cause = f"the folder for temporary files cannot hold its entries: {error}"
                raise SettlementFileError(path, None, cause) from None
        on_failure.pop_all()
    return spool


class _Pages(NamedTuple):
    """A statement as far as it has been read. Its entries are these rows of `raw`."""

    head: Statement
    account: str
    rows: range
    opening: int | None
    closing: int | None
    last_day: str
    sequence: str | None

    def goes_on_with(self, page: "_Pages") -> bool:
        if (self.account, self.closing) != (page.account, page.opening):
            return False
        if self.closing is None:
            return (self.head.member, self.last_day) == (page.head.member, page.last_day)
        ours, theirs = (self.sequence or "").partition("/"), (page.sequence or "").partition("/")
        return ours[:2] == theirs[:2] and ours[2] != theirs[2]


class _Reader:
    """Reads one file into the spool."""

    def __init__(self, settings: Settings, spool: Spool, path: Path) -> None:
        self._settings = settings
        self._database = spool.database
        self._path = path
        self._finders: dict[str, ClueFinder] = {}

    def read(self, name: str, progress: Progress | None) -> SpooledFile:
        path, version = self._path, file_version(self._path)
        printable = "".join(each if each.isprintable() else "?" for each in name)
        with path.open("rb") as content:
            file = SpooledFile(printable[:_NAME_LENGTH], file_digest(content, "sha256").hexdigest())
        items, pages = read_bank_file(path, progress), list[_Pages]()
        for item in items:
            if not isinstance(item, Statement):
                file.answers += [] if isinstance(item, Entry | StatementEnd) else [item]
                continue
            file.formats.add(item.format)
            page = self._read_page(file, item, items)
            if page and pages and pages[-1].goes_on_with(page):
                first, rows = pages[-1], range(pages[-1].rows.start, page.rows.stop)
                pages[-1] = page._replace(head=first.head, rows=rows, opening=first.opening)
            elif page:
                pages.append(page)
        if file_version(path) != version:
            raise SettlementFileError(path, None, "it changed while it was being read")
        file.statements = [self._statement(file, *numbered) for numbered in enumerate(pages)]
        return file

    def _refusal(self, head: Statement, cause: str) -> SettlementFileError:
        return SettlementFileError(self._path, None, f"{_where(head)}: {cause}")

    def _account(self, head: Statement, currency: str | None) -> str:
        accounts = self._settings.bank_accounts
        # A German account number is known from its IBAN only together with the bank's code.
        for name in (head.account, f"{head.bank or ''}{head.account}"):
            if account := account_called(accounts, name, currency):
                return account
        what = " in ".join(filter(None, (head.account, currency)))
        raise self._refusal(
            head,
            f"the account {what} is not in [bank_accounts]. If it is ours, add it there, or add "
            "what the bank calls it to its statement_ids",
        )

    def _next_row(self, table: str) -> int:
        query = f"SELECT coalesce(max(rowid), 0) + 1 FROM {table}"
        return int(self._database.execute(query).fetchone()[0])

    def _read_page(self, file: SpooledFile, head: Statement, items: Iterator[Any]) -> _Pages | None:
        """Read up to the statement's end. A report that books nothing gives no page."""
        start, account = self._next_row("raw"), None
        ends: list[StatementEnd] = []

        def rows() -> Iterator[tuple[Any, ...]]:
            nonlocal account
            while not isinstance(entry := next(items), StatementEnd):
                account = account or self._account(head, head.currency or entry.currency)
                if row := self._row(file, head, account, entry):
                    yield row
            ends.append(entry)

        self._database.executemany("INSERT INTO raw VALUES (?, ?, ?, ?, ?, ?, ?)", rows())
        (end,) = ends
        opening, closing = end.opening, end.closing
        stated = closing or opening
        account = account or self._account(head, head.currency or (stated and stated.currency))
        if head.kind != "statement":
            return None
        if end.problem:
            raise self._refusal(head, end.problem)
        currency = self._settings.bank_accounts[account].currency
        if stated and (stated.currency != currency or abs(stated.amount) > _MOST_AMOUNT):
            raise self._refusal(head, f"its balance is not one that {account} can have")
        (latest,) = self._database.execute(
            "SELECT max(day) FROM raw WHERE rowid >= ?", (start,)
        ).fetchone()
        if not (last_day := (closing and closing.day) or end.day or latest):
            raise self._refusal(head, "it has no date")
        # An entry that is dated outside the statement's period moved the balance within it.
        self._database.execute(
            "UPDATE raw SET day = :last WHERE rowid >= :start"
            " AND (day IS NULL OR day > :last OR day < :first)",
            {"start": start, "first": opening and opening.day, "last": last_day},
        )
        net = end.net.get(currency, 0)
        begins = opening.amount if opening else closing.amount - net if closing else None
        ends_with = None if begins is None else begins + net
        rows_read = range(start, self._next_row("raw"))
        return _Pages(head, account, rows_read, begins, ends_with, last_day, head.sequence)

    def _row(
        self, file: SpooledFile, head: Statement, account: str, entry: Entry
    ) -> tuple[Any, ...] | None:
        is_final = head.kind == "statement"
        if is_final and not entry.booked:
            return None
        currency = self._settings.bank_accounts[account].currency
        if entry.currency != currency or abs(entry.amount) > _MOST_AMOUNT:
            cause = f"the amount on line {entry.line} is not one that {account} can have"
            raise self._refusal(head, cause)
        if account not in self._finders:
            self._finders[account] = ClueFinder(self._settings, account)
        clues, shown, whole = self._finders[account].read(entry)
        if abs(charges := clues.get("charges", 0)) > _MOST_AMOUNT:
            raise self._refusal(head, f"the charges on line {entry.line} are too large")
        if is_final:
            texts = orjson.dumps(clues), orjson.dumps(shown)
            return entry.day, entry.day, entry.amount, charges, short_hash(whole), *texts
        file.unbooked += 1
        day = entry.day or entry.value_day
        if (day or "bank_reference" in clues) and ("payouts" in clues or "blocks" in clues):
            file.notifications.append(facts_from(account, currency, day or "", entry.amount, clues))
        return None

    def _statement(self, file: SpooledFile, number: int, pages: _Pages) -> SpooledStatement:
        start, days = self._next_row("entries"), list[Day]()
        rows = self._database.execute(
            "SELECT day, rowid, stated_day, amount, fingerprint FROM raw"
            " WHERE rowid >= ? AND rowid < ? ORDER BY day, rowid",
            (pages.rows.start, pages.rows.stop),
        )
        for day, own in groupby(rows, itemgetter(0)):
            opening = 0 if pages.opening is None else days[-1].closing if days else pages.opening
            days.append(self._identify(pages.account, self._day(day, opening), own))
        if not days or days[-1].day != pages.last_day:
            days.append(self._day(pages.last_day, pages.closing or 0))
        if len(days) > chain.MAX_DAYS:
            raise self._refusal(pages.head, f"it has entries on more than {chain.MAX_DAYS:,} days")
        places = range(start, self._next_row("entries"))
        self._database.execute(_NUMBER_EQUALS, (places.start, places.stop))
        head = pages.head
        facts = StatementFacts(
            file_id=file.id,
            account=pages.account,
            currency=self._settings.bank_accounts[pages.account].currency,
            format=head.format,
            label=short_hash(f"{head.id}|{head.sequence}"),
            has_balances=pages.opening is not None,
            days=tuple(days),
        )
        stream = chain.statement_id(file.id, number, pages.account)
        return SpooledStatement(stream, facts, places, self._path, _where(head))

    def _day(self, day: str, balance: int) -> Day:
        return Day(day, end_of_day(day, self._settings.finance.time_zone), balance, balance)

    def _identify(self, account: str, day: Day, rows: Iterator[tuple[Any, ...]]) -> Day:
        """Give each of a day's entries its id, and return the day with its totals."""
        balance, amounts, start = day.opening, 0, self._next_row("entries")
        while chunk := list(islice(rows, ENTRIES_PER_COMMAND)):
            identified = []
            for _, row, stated_day, amount, _ in chunk:
                first_id = chain.first_entry_id(account, stated_day or day.day, balance, amount)
                identified.append((row, day.day, first_id))
                balance += amount
                amounts += int(short_hash(str(amount)), 16)
            self._database.executemany(
                "INSERT INTO entries (raw, day, first_id) VALUES (?, ?, ?)", identified
            )
            first, last = day.first or chunk[0][-1], chunk[-1][-1]
            day = day._replace(entries=day.entries + len(chunk), first=first, last=last)
        first_mark, last_mark = (
            self._database.execute(_MARKS, {"start": row, "last": row}).fetchone()[0]
            for row in (start, start + day.entries - 1)
        )
        day = day._replace(first_mark=first_mark, last_mark=last_mark)
        return day._replace(closing=balance, amounts=f"{amounts & _HASH_BITS:x}")


def _where(head: Statement) -> str:
    place = f"the statement on line {head.line}"
    return f"in {head.member}, {place}" if head.member else place
