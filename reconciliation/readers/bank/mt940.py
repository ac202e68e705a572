"""SWIFT statements (MT940 and MT950) and intraday reports (MT942).

A statement runs from `:20:` to its closing balance. What lies between statements is ignored,
because every bank wraps them in headers of its own.
"""

import re
from collections.abc import Iterable, Iterator

from stdnum import iban

from domain.bank.statements import Balance, Entry, Statement, StatementEnd
from reconciliation.readers.bank.mt940_entries import read_entry
from reconciliation.readers.bank.text import MAX_TEXT, FormatError
from reconciliation.readers.bank.totals import Totals
from reconciliation.readers.bank.values import (
    account_number,
    known_currency,
    minor_units,
    reference,
    short_day,
)
from reconciliation.readers.errors import RowError, quoted

_TAG = re.compile(
    r"[\x00-\x20\ufeff]*(?:[-{].*\{4:)?"
    r":(20|21|25P?|28[CD]?|34F|13D?|6[02][FM]?|61|64|65F?|86|90[CD]|NS):"
)
_PART_OF_A_TAG = re.compile(r":[0-9]{0,2}[A-Z]?")
_BALANCE = re.compile(r"([CD]) ?([0-9]{6}) ?([A-Z]{3})? ?([0-9]+(?:[,.][0-9]*)?)\s*(?:-.*)?")
_HEAD_TAGS = ("20", "21", "25", "28", "34", "13")

_Field = tuple[int, str, list[str]]
"""A line number, a tag without its letter, and the field's lines."""


def read(lines: Iterable[tuple[int, str]]) -> Iterator[Statement | Entry | StatementEnd]:
    page: _Page | None = None
    for number, tag, text in _fields(lines):
        try:
            if page and (tag == "20" or (page.closed and tag in ("25", "28", "60"))):
                yield from page.end(number)
                # Some banks do not repeat the head for a further page or account.
                page = _Page(number, {} if tag == "20" else page.head)
            page = page or _Page(number, {})
            yield from page.take(number, tag, text)
        except RowError as error:
            raise FormatError(number, str(error)) from None
    if page:
        yield from page.end(None)


def _fields(lines: Iterable[tuple[int, str]]) -> Iterator[_Field]:
    start, tag, size = 0, "", 0
    text: list[str] = []
    among_entries = False
    for number, line in lines:
        match = _TAG.match(line)
        # A time such as 14:20:05 can be wrapped so that a line of text begins like a tag.
        if match and not (among_entries and tag == "86" and match[1][:2] in _HEAD_TAGS):
            if tag:
                yield start, tag, text
            start, tag, text, size = number, match[1][:2], [line[match.end() :]], len(line)
            among_entries = tag == "60" or (among_entries and tag != "62")
        else:
            text.append(line)
            if (size := size + len(line) + 1) > MAX_TEXT:
                raise FormatError(start or 1, f"a field is longer than {MAX_TEXT:,} characters")
    if tag:
        yield start, tag, text
    if len(text) > 1 and _PART_OF_A_TAG.fullmatch(text[-1]):
        raise FormatError(start + len(text) - 1, "the file is cut off in a tag")


class _Page:
    """One statement, or one page of it."""

    def __init__(self, line: int, head: dict[str, str]) -> None:
        self.head = dict(head)
        self.closed = False
        self._line = self._last_line = line
        self._statement: Statement | None = None
        self._currency = ""
        self._opening: Balance | None = None
        self._closing: Balance | None = None
        self._totals = Totals()
        self._entry: tuple[int, list[str]] | None = None
        self._details: list[str] = []
        self._size = 0

    def take(self, number: int, tag: str, text: list[str]) -> Iterator[Statement | Entry]:
        self._last_line = number + len(text) - 1
        if tag in ("86", "NS"):
            if self._entry:
                # Each line of the bank's own field begins with a number that says what it is.
                self._details += text if tag == "86" else [line[2:] for line in text]
                self._size += sum(map(len, text)) + len(text)
                if self._size > MAX_TEXT:
                    raise RowError(f"an entry's text is longer than {MAX_TEXT:,} characters")
            return
        if self._entry:
            yield self._finish_entry(*self._entry)
        if tag == "61":
            if self.closed:
                raise RowError("an entry follows the closing balance")
            if not self._statement:
                yield self._begin()
            self._entry, self._details, self._size = (number, text), [], 0
        elif tag == "60":
            if self._statement:
                raise RowError(f"the statement from line {self._line} has no closing balance")
            self._opening = self._balance(text[0])
            yield self._begin()
        elif tag == "62":
            if self.closed:
                raise RowError("the statement has a second closing balance")
            self._closing, self.closed = self._balance(text[0]), True
        elif tag in _HEAD_TAGS:
            self.head[tag] = text[0].strip()

    def end(self, following: int | None) -> Iterator[Statement | Entry | StatementEnd]:
        """`following` is the line at which the next statement begins, if one does."""
        if not self.closed and not self._is_intraday:
            cause = f"the statement from line {self._line} has no closing balance"
            cause = cause if following else f"the file is cut off: {cause}"
            raise FormatError(following or self._last_line, cause)
        if not self._statement:
            yield self._begin()
        if self._entry:
            yield self._finish_entry(*self._entry)
        day = self._closing.day if self._closing else short_day(self.head.get("13", "")[:6])
        yield self._totals.end(self._opening, self._closing, day)

    @property
    def _is_intraday(self) -> bool:
        return "34" in self.head and self._opening is None

    def _begin(self) -> Statement:
        try:
            if self._opening:
                self._currency = self._opening.currency
            elif self._is_intraday:
                self._currency = known_currency(self.head["34"][:3])
            else:
                raise RowError("the statement has no opening balance")
            bank, account = _account(self.head.get("25", ""), self._currency)
        except RowError as error:
            raise FormatError(self._line, str(error)) from None
        self._statement = Statement(
            format="mt942" if self._is_intraday else "mt940",
            kind="intraday" if self._is_intraday else "statement",
            id=reference(self.head.get("20")) or "",
            account=account,
            currency=self._currency,
            bank=bank,
            sequence=reference(self.head.get("28")),
            line=self._line,
        )
        return self._statement

    def _finish_entry(self, number: int, text: list[str]) -> Entry:
        self._entry = None
        try:
            return self._totals.add(read_entry(number, text, self._details, self._currency))
        except RowError as error:
            raise FormatError(number, str(error)) from None

    def _balance(self, text: str) -> Balance:
        match = _BALANCE.fullmatch(text.strip(" \t\x00\x03\x1a"))
        if not match or not (day := short_day(match[2])):
            raise RowError(f"{quoted(text)} is not a balance, such as C240131EUR1234,56")
        currency = match[3] or self._currency
        amount = minor_units(match[4].replace(",", "."), currency)
        return Balance(amount if match[1] == "C" else -amount, currency, day)


def _account(text: str, currency: str) -> tuple[str | None, str]:
    """The bank and the account. Many banks put the one before it, or the currency after it."""
    number = account_number(text)
    if not iban.is_valid(number, check_country=False):
        number = number.removesuffix(currency).rstrip("/")
    bank, _, account = number.rpartition("/")
    return bank or None, account_number(account.replace(".", ""))
