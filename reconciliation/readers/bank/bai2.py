"""BAI2 balance reports. Each account's section, from its `03` record to its `49`, is a statement.

The trailers' control totals are checked. Their counts of records are not, because banks disagree
on whether a continuation counts.
"""

import re
from collections.abc import Iterable, Iterator

from domain.bank.statements import (
    Balance,
    Entry,
    Party,
    References,
    Statement,
    StatementEnd,
    StatementKind,
    Transaction,
)
from reconciliation.readers.bank.text import MAX_TEXT, FormatError
from reconciliation.readers.bank.totals import Totals
from reconciliation.readers.bank.values import (
    MAX_DIGITS,
    account_number,
    known_currency,
    one_line,
    reference,
    short_day,
)
from reconciliation.readers.errors import RowError, quoted

PACKED_BREAKS = re.compile(
    r"\n|(?<=/) *(?=0[12],[^,]*,[^,]*,[0-9]+,|03,[^,]+,[A-Z]{0,3}[,/]|16,[0-9]{3},|88,"
    r"|(?:49|98|99),[-+]?[0-9]*,[0-9]+[,/])"
)
"""What ends a record in a file that puts several on a line."""

_NAMES = {
    "01": "a file header (01)",
    "02": "a group header (02)",
    "03": "an account (03)",
    "16": "an entry (16)",
    "49": "an account trailer (49)",
    "98": "a group trailer (98)",
    "99": "the file trailer (99)",
}
_FOLLOWERS = {
    "01": ("02", "99"),
    "02": ("03", "98"),
    "03": ("16", "49"),
    "16": ("16", "49"),
    "49": ("03", "98"),
    "98": ("02", "99"),
    "99": ("01",),
}
_AMOUNT = re.compile(rf"[-+]?0{{0,40}}[0-9]{{1,{MAX_DIGITS}}}")
_LABEL = re.compile(r"^ *(EREF|CREF|CRNM|DBNM|CACT|DACT): *(.*)", re.MULTILINE)
_TRACE = re.compile(r"TRACE[^0-9]{0,12}([0-9]{15})\b", re.IGNORECASE)
_ACH_REASON = re.compile(r"\bR[0-8][0-9]\b")
_OPENING_LEDGER, _CLOSING_LEDGER, _INFORMATION = "010", "015", "890"
# Returned ACH entries, cheques and wires, and rejected credits.
_RETURNS = frozenset({"168", "255", "257", "261", "266", "468", "496", "555", "557"})
_REVERSALS = frozenset({"252", "552"})


def read(lines: Iterable[tuple[int, str]]) -> Iterator[Statement | Entry | StatementEnd]:
    file = _File()
    number, last = 0, "99"
    for number, code, text in _records(lines):
        try:
            if code not in _FOLLOWERS[last]:
                expected = " or ".join(_NAMES[each] for each in _FOLLOWERS[last])
                raise RowError(f"{expected} must come here, and not {_NAMES[code]}")
            if code == "16":
                yield file.entry(number, text)
            else:
                yield from file.take(number, code, _split(text))
        except RowError as error:
            raise FormatError(number, str(error)) from None
        last = code
    if last != "99":
        raise FormatError(number, "the file is cut off: it has no file trailer (99)")


def _records(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    """Each record's line, code and fields. A line feed stands where a continuation begins."""
    start, code, text = 0, "", ""
    for number, line in lines:
        if not (line := line.strip(" \t\x00\x1a\ufeff")):
            continue
        line = line.removesuffix("/")
        if line[:2] in _NAMES and line[2:3] == ",":
            if code:
                yield start, code, text
            start, code, text = number, line[:2], line[3:]
        elif line.startswith("88,") or code == "16":
            # Some banks leave the line breaks of a payer's text as they are.
            text += "\n" + line.removeprefix("88,")
            if len(text) > MAX_TEXT:
                raise FormatError(start, f"the record is longer than {MAX_TEXT:,} characters")
        else:
            raise FormatError(number, "this is not a BAI2 record; the file may be cut off here")
    if code:
        yield start, code, text


def _split(text: str) -> list[str]:
    """Fields that are left out at a record's end are empty."""
    return [field.strip() for field in text.replace("\n", ",").split(",")] + [""] * 8


def _amount(text: str) -> int:
    if text and not _AMOUNT.fullmatch(text):
        raise RowError(f"{quoted(text)} is not an amount in minor units")
    return int(text or 0)


def _after_funds(fields: list[str], at: int) -> int:
    """Where the next field is. A funds type says how many fields of availability follow it."""
    funds = fields[at].upper()
    if funds == "D" and fields[at + 1].isdecimal() and len(fields[at + 1]) < 4:
        return at + 2 + 2 * int(fields[at + 1])
    if funds not in ("", "Z", "0", "1", "2", "V", "S"):
        raise RowError(f"{quoted(funds)} is not a funds type")
    return at + {"V": 3, "S": 4}.get(funds, 1)


class _File:
    """The group and the account that are being read, and the control totals so far."""

    def __init__(self) -> None:
        self._id = self._currency = self._day = ""
        self._group: list[str] = []
        self._balances: dict[str, Balance] = {}
        self._totals = Totals()
        self._sums = {"49": 0, "98": 0, "99": 0}
        # An account's end is held back, so that a later trailer can still find fault with it.
        self._end: StatementEnd | None = None

    def take(self, line: int, code: str, fields: list[str]) -> Iterator[Statement | StatementEnd]:
        if code == "01":
            self._id = fields[4]
        elif code == "02":
            if not (day := short_day(fields[3])):
                raise RowError(f"{quoted(fields[3])} is not a date")
            self._group, self._day = fields, day
        elif code == "03":
            if self._end:
                yield self._end
            yield self._account(line, fields)
        else:
            self._trailer(line, code, fields)
            if code == "99" and self._end:
                yield self._end
                self._end = None

    def _account(self, line: int, fields: list[str]) -> Statement:
        self._currency = known_currency((fields[1] or self._group[5] or "USD").upper())
        self._balances, self._totals = {}, Totals()
        at = 2
        while at + 4 < len(fields):
            kind, text = fields[at : at + 2]
            if not kind:
                # Some banks write a comma too many, so an empty field is passed over by itself.
                at += 1
                continue
            amount = _amount(text)
            self._sums["49"] += amount
            if text and kind in (_OPENING_LEDGER, _CLOSING_LEDGER):
                self._balances[kind] = Balance(amount, self._currency, self._day)
            at = _after_funds(fields, at + 3)
        return Statement(
            format="bai2",
            kind=self._kind(),
            id=reference(self._id) or "",
            account=account_number(fields[0]),
            currency=self._currency,
            bank=reference(self._group[1]),
            line=line,
        )

    def _kind(self) -> StatementKind:
        status, modifier = self._group[2], self._group[6]
        if status in ("2", "4"):
            # The group withdraws an earlier one, or is a test.
            return "notification"
        interim = modifier == "3" or (modifier == "1" and _CLOSING_LEDGER not in self._balances)
        return "intraday" if interim else "statement"

    def _trailer(self, line: int, code: str, fields: list[str]) -> None:
        if not fields[1 if code == "49" else 2].isdecimal():
            raise RowError(f"{_NAMES[code]} has no count of records; the file may be cut off here")
        if code == "49":
            opening, closing = map(self._balances.get, (_OPENING_LEDGER, _CLOSING_LEDGER))
            self._end = self._totals.end(opening, closing, self._day)
        if self._end is None:
            if code == "99":
                raise RowError("it holds no statement")
            return
        found, self._sums[code] = self._sums[code], 0
        stated = _amount(fields[0]) if fields[0] else found
        if code != "99":
            self._sums["98" if code == "49" else "99"] += stated
        if stated != found and self._end.problem is None:
            problem = f"the control total at line {line} is {stated}, but the amounts give {found}"
            self._end = self._end._replace(problem=problem)

    def entry(self, line: int, record: str) -> Entry:
        fields = _split(record)
        code, amount = fields[0], _amount(fields[1])
        self._sums["49"] += amount
        amount *= _sign(code)
        at = _after_funds(fields, 2)
        bank, customer, *_ = (*fields[at : at + 2], "", "")
        # The text is the rest of the record, with any commas that it has.
        text = record[len(",".join(record.replace("\n", ",").split(",")[: at + 2])) + 1 :]
        labels = dict(reversed(_LABEL.findall(text))) if ":" in text else {}
        trace = _TRACE.search(text)
        references = References(
            end_to_end=reference(labels.get("EREF")),
            customer=reference(customer),
            bank=reference(bank),
            trace=trace[1] if trace else reference(labels.get("CREF")),
        )
        name = reference(labels.get("DBNM" if amount > 0 else "CRNM"))
        account = reference(labels.get("DACT" if amount > 0 else "CACT"))
        reason = _ACH_REASON.search(text) if code in _RETURNS else None
        transaction = Transaction(
            amount=amount,
            references=references,
            counterparty=Party(name, account) if name or account else None,
            text=one_line(text.replace("\n", " ")),
            is_return=code in _RETURNS,
            return_reason=reason[0] if reason else None,
        )
        entry = Entry(
            line=line,
            amount=amount,
            currency=self._currency,
            day=self._day,
            transactions=(transaction,),
            references=references,
            code=code,
            value_day=short_day(fields[3]) if fields[2].upper() == "V" else None,
            booked=code != _INFORMATION,
            is_reversal=code in _REVERSALS,
        )
        return self._totals.add(entry)


def _sign(code: str) -> int:
    """An amount has no sign of its own. The 700s are for loans, and the 900s are a bank's own."""
    if len(code) == 3 and code.isascii() and code.isdigit():
        if "100" <= code <= "399" or "720" <= code <= "728" or "920" <= code <= "959":
            return 1
        if "400" <= code <= "699" or code >= "960":
            return -1
        if code == _INFORMATION:
            return 0
    raise RowError(f"the type code {quoted(code)} is neither a credit nor a debit")
