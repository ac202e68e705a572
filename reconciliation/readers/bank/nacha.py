"""NACHA files of returns and notifications of change. Any other entries in them are passed over."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from domain.bank.answers import AchReturn, ChangeNotice
from reconciliation.readers.bank.text import FormatError
from reconciliation.readers.bank.values import one_line, reference, short_day
from reconciliation.readers.errors import RowError, quoted

WIDTH = 94

_NAMES = {
    "1": "a file header (1)",
    "5": "a batch header (5)",
    "6": "an entry (6)",
    "7": "an addenda record (7)",
    "8": "a batch control (8)",
    "9": "the file control (9)",
}
_FOLLOWERS = {"1": "59", "5": "68", "6": "678", "7": "678", "8": "59", "9": "1"}
_FILLER = "9" * WIDTH
_REASON = re.compile(r"R[0-9]{2}|C[0-9]{2}")
_CONTROLS = ("count of entries and addenda", "entry hash", "total of debits", "total of credits")
_BATCH_CONTROLS = (slice(4, 10), slice(10, 20), slice(20, 32), slice(32, 44))
_FILE_CONTROLS = (slice(13, 21), slice(21, 31), slice(31, 43), slice(43, 55))
# Where each change code puts the routing number, the account number and the transaction code.
_NOWHERE = slice(0)
_CORRECTIONS = {
    "C01": (_NOWHERE, slice(0, 17), _NOWHERE),
    "C02": (slice(0, 9), _NOWHERE, _NOWHERE),
    "C03": (slice(0, 9), slice(9, 29), _NOWHERE),
    "C05": (_NOWHERE, _NOWHERE, slice(0, 1)),
    "C06": (_NOWHERE, slice(0, 17), slice(20, 21)),
    "C07": (slice(0, 9), slice(9, 26), slice(26, 27)),
}
_ACCOUNT_TYPES: dict[str, Literal["checking", "savings"]] = {"2": "checking", "3": "savings"}


def unbroken(text: Iterable[str]) -> Iterator[str]:
    """Puts line breaks into a file that has none, as the standard allows."""
    rest = ""
    for block in text:
        rest += block.replace("\n", "")
        whole = len(rest) - len(rest) % WIDTH
        yield "".join(f"{rest[at : at + WIDTH]}\n" for at in range(0, whole, WIDTH))
        rest = rest[whole:]
    yield rest


def read(lines: Iterable[tuple[int, str]]) -> Iterator[AchReturn | ChangeNotice]:
    file = _File()
    number, last, answers = 0, "9", 0
    for number, line in lines:
        # Editors and mail programs trim the blanks at a record's end.
        line = line.rstrip(" \t\x00\x1a")
        if not line or (last == "9" and _FILLER.startswith(line)):
            continue
        try:
            if len(line) > WIDTH:
                raise RowError(f"the record has {len(line):,} characters, and must have {WIDTH}")
            if line[0] not in _FOLLOWERS[last]:
                expected = " or ".join(_NAMES[each] for each in _FOLLOWERS[last])
                raise RowError(f"{expected} must come here")
            if answer := file.take(number, line.ljust(WIDTH)):
                answers += 1
                yield answer
        except RowError as error:
            raise FormatError(number, str(error)) from None
        last = line[0]
    if last != "9":
        raise FormatError(number, "the file is cut off: it has no file control (9)")
    if not answers and file.has_entries:
        raise FormatError(None, "it holds payments, and no return or notification of change")


def _number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise RowError(f"the {what} {quoted(text)} is not a number; the file may be cut off here")
    return int(text)


def _check(record: str, places: tuple[slice, ...], sums: list[int]) -> None:
    for what, place, total in zip(_CONTROLS, places, sums, strict=True):
        stated, found = _number(record[place], what), total % 10 ** (place.stop - place.start)
        if stated != found:
            raise RowError(f"the {what} is {stated}, but the records give {found}")


class _File:
    """The batch and the entry that are being read, and the control totals so far."""

    def __init__(self) -> None:
        self.has_entries = False
        self._day: str | None = None
        self._batch = self._entry = ""
        self._entry_line = 0
        self._unexplained = False
        self._batch_sums, self._file_sums = [0] * 4, [0] * 4

    def take(self, number: int, record: str) -> AchReturn | ChangeNotice | None:
        kind = record[0]
        if kind == "7":
            self._batch_sums[0] += 1
            return self._answer(record) if record[1:3] in ("98", "99") else None
        if self._unexplained:
            cause = "the entry is a return or a notification, but no addenda record says why"
            raise FormatError(self._entry_line, cause)
        if kind == "1":
            self._day, self._file_sums = short_day(record[23:29]), [0] * 4
        elif kind == "5":
            self._batch, self._batch_sums = record, [0] * 4
        elif kind == "6":
            self._entry, self._entry_line, self.has_entries = record, number, True
            code = _number(record[1:3], "transaction code") % 10
            self._unexplained = code in (1, 6)
            self._batch_sums[0] += 1
            self._batch_sums[1] += _number(record[3:11], "routing number")
            self._batch_sums[3 if code < 5 else 2] += _number(record[29:39], "amount")
        elif kind == "8":
            _check(record, _BATCH_CONTROLS, self._batch_sums)
            self._file_sums = [*map(sum, zip(self._file_sums, self._batch_sums, strict=True))]
        else:
            _check(record, _FILE_CONTROLS, self._file_sums)
        return None

    def _answer(self, addenda: str) -> AchReturn | ChangeNotice:
        self._unexplained = False
        entry, code = self._entry, addenda[3:6]
        if not _REASON.fullmatch(code) or (code[0] == "R") != (addenda[1:3] == "99"):
            raise RowError(f"{quoted(code)} is not a return reason or a change code")
        # These classes of entry keep the identification number elsewhere, or have none.
        place = {"CIE": slice(54, 76), "MTE": slice(54, 76), "IAT": _NOWHERE}
        ours = reference(entry[place.get(self._batch[50:53], slice(39, 54))])
        original, trace = one_line(addenda[6:21]), one_line(addenda[79:])
        company = one_line(self._batch[40:50])
        if code[0] == "R":
            return AchReturn(
                reason=code,
                original_trace=original,
                reference=ours,
                amount=int(entry[29:39]),
                of_credit=entry[2] < "5",
                trace=trace,
                company_id=company,
                day=self._day,
                text=one_line(addenda[35:79]),
                line=self._entry_line,
            )
        routing, account, kind = (
            reference(addenda[35:64][at]) for at in _CORRECTIONS.get(code, (_NOWHERE,) * 3)
        )
        return ChangeNotice(
            code=code,
            original_trace=original,
            reference=ours,
            trace=trace,
            company_id=company,
            routing_number=routing,
            account_number=account,
            account_type=_ACCOUNT_TYPES.get(kind or ""),
            day=self._day,
            line=self._entry_line,
        )
