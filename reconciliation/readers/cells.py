"""Cells as amounts, dates and identifiers.

A value with one reading is read by itself. One with two, such as 1,234 or 01/02/2024, takes an
option, or else what the whole file shows without exception. Only such a value costs that pass.
"""

import re
from decimal import Decimal
from functools import cached_property

from domain.money import EXPONENTS, MAX_AMOUNT, format_money
from reconciliation.readers import dates, numbers
from reconciliation.readers.errors import RowError, quoted
from reconciliation.readers.options import DateOrder, DecimalMark, ReadOptions
from reconciliation.readers.tables import Table

# A payout sums many payments. Sums of such amounts still fit PostgreSQL's bigint.
MAX_LINE_AMOUNT = 1000 * (MAX_AMOUNT + 1) - 1
MAX_WORD_LENGTH = 80
SPREADSHEET_DIGITS = 15

_is_plain_cents = re.compile(r"-?\d{1,13}\.\d\d", re.ASCII).fullmatch
_is_iso_date = re.compile(r"\d{4}-\d\d-\d\d(?: \d\d:\d\d(?::\d\d)?)?", re.ASCII).fullmatch
_is_identifier = re.compile(r"[\w-]{1,128}", re.ASCII).fullmatch
_is_reference = re.compile(r"[\w.:/#-]{1,128}", re.ASCII).fullmatch
_is_scientific = re.compile(r"\d(?:[.,]\d+)?[Ee]\+\d{2,3}", re.ASCII).fullmatch
_is_scientific_rate = re.compile(r"\d(?:[.,]\d{1,20})?[Ee][+-]\d\d?", re.ASCII).fullmatch
# The two ways in which people stop a spreadsheet from taking a reference for a number.
_GUARDED = re.compile(r"=\"(.*)\"|'(.*)")


class Cells:
    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.table = table
        self.name = table.header.name
        self._options = options
        self._days: dict[str, str] = {}
        self.doubt: str | None = None
        """Set by a cell that leaves the totals right and makes its line unfit to book."""

    def word(self, text: str, field: str) -> str:
        """A name that the provider chose, such as a row type or an account."""
        if not text:
            raise RowError(f"{self.name(field)} is empty")
        if len(text) > MAX_WORD_LENGTH or not text.isprintable():
            raise self._error(text, field, "is too long or is not printable")
        return text

    def currency(self, text: str, field: str) -> str:
        code = text.upper()
        if code not in EXPONENTS:
            raise self._error(text, field, "is not an ISO 4217 currency")
        return code

    def amount(self, text: str, currency: str, field: str) -> int:
        """In minor units. An empty cell is zero."""
        if not text:
            return 0
        exponent = EXPONENTS[currency]
        if exponent == 2 and _is_plain_cents(text):
            return int(text.replace(".", ""))
        units = numbers.in_minor_units(self.number(text, currency, field), exponent)
        if units is None:
            raise self._error(text, field, f"has more than the {exponent} decimals of {currency}")
        if abs(units) > MAX_LINE_AMOUNT:
            raise self._error(text, field, "is too large")
        return units

    def rate(self, text: str, field: str) -> Decimal:
        if _is_scientific_rate(text):
            return Decimal(text.replace(",", "."))
        return self.number(text, None, field)

    def number(self, text: str, currency: str | None, field: str) -> Decimal:
        found = numbers.readings(text, currency)
        values = set(found.values())
        if not values:
            raise self._error(text, field, "is not a number")
        if len(values) == 1:
            return values.pop()
        if self._options.decimal_mark:
            return found[self._options.decimal_mark]
        marks = self._decimal_marks
        if len(marks) == 1:
            return found[next(iter(marks))]
        # 1.234 is how the providers themselves write dinars, and a spreadsheet that groups digits
        # with points does not separate cells with commas.
        has_thousandths = EXPONENTS.get(currency or "", 3) == 3
        if marks and has_thousandths and "." in text and self.table.delimiter == ",":
            return found[DecimalMark.POINT]
        raise self._error(
            text,
            field,
            f"may be {' or '.join(map(str, sorted(values)))}, and the rest of the file does not "
            "say which; give --decimal-mark point or --decimal-mark comma",
        )

    def date(self, text: str, field: str) -> str | None:
        if not text:
            return None
        is_iso = _is_iso_date(text)
        if is_iso and (day := self._days.get(text[:10])):
            return day
        found = dates.readings(text)
        days = set(found.values())
        if not days:
            raise self._error(text, field, "is not a date")
        if len(days) > 1:
            given = self._options.date_order
            orders = found.keys() & ({given} if given else self._date_orders)
            days = {found[order] for order in orders} or days
        if len(days) > 1:
            self.distrust(
                text,
                field,
                f"may be {' or '.join(sorted(days))}, and the rest of the file does not say "
                f"which; give --date-order {' or '.join(found)}",
            )
            return None
        day = days.pop()
        if is_iso:
            self._days[day] = day
        return day

    def identifier(self, text: str, field: str) -> str | None:
        """An id that the provider made. Anything else in its place is damage."""
        if type(text) is str and _is_identifier(text):
            return text
        text = self.unrounded(text, field)
        if _is_identifier(text):
            return text
        if text:
            self.distrust(text, field, "is not an identifier")
        return None

    def reference(self, text: str, field: str) -> str | None:
        """A merchant's reference. Free text is left out: it may name a person, and is not ours."""
        if type(text) is str and _is_reference(text):
            return text
        text = self.unrounded(text, field)
        return text if _is_reference(text) else None

    def unrounded(self, text: str, field: str) -> str:
        """The cell as plain text, with a doubt if a spreadsheet took it for a number."""
        if not text:
            return ""
        if isinstance(text, numbers.NumericCell):
            if len(text) > SPREADSHEET_DIGITS:
                self.distrust_rounded(text, field)
            return str(text)
        if _is_scientific(text):
            self.distrust_rounded(text, field)
        guarded = _GUARDED.fullmatch(text)
        return guarded[guarded.lastindex or 0] if guarded else text

    def distrust_rounded(self, text: str, field: str) -> None:
        self.distrust(text, field, "was rounded by a spreadsheet; use the provider's original file")

    def distrust(self, text: str, field: str, cause: str) -> None:
        self.doubt = self.doubt or str(self._error(text, field, cause))

    def _error(self, text: str, field: str, cause: str) -> RowError:
        return RowError(f"{self.name(field)} {quoted(text)} {cause}")

    @cached_property
    def _decimal_marks(self) -> set[DecimalMark]:
        """The marks under which every number in the file can be read."""
        marks = set(DecimalMark)
        for _, text in self.table.survey(*self.table.fields("number")):
            marks.intersection_update(numbers.readings(text) or marks)
        return marks

    @cached_property
    def _date_orders(self) -> set[DateOrder]:
        """The orders under which every date in the file can be read."""
        orders = set(DateOrder)
        for _, text in self.table.survey(*self.table.fields("date")):
            orders.intersection_update(dates.readings(text) or orders)
        return orders


def imbalance(gross: int, fee: int, net: int, currency: str) -> str | None:
    if gross - fee == net:
        return None
    return (
        f"gross {format_money(gross, currency)} less fees of {format_money(fee, currency)} "
        f"is {format_money(gross - fee, currency)}, but net is {format_money(net, currency)}"
    )
