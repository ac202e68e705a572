"""Numbers as providers and spreadsheets spell them, read exactly."""

import re
from decimal import Decimal

from reconciliation.readers.options import DecimalMark

MAX_NUMBER_LENGTH = 48
SPREADSHEET_DIGITS = 15


class NumericCell(str):
    """A workbook's number, written out: its point is a decimal point, whatever the locale."""

    __slots__ = ()


def _grammar(decimal: str, grouping: str) -> re.Pattern[str]:
    # Groups of two before the last are the Indian way: 1,23,456.
    whole = (
        rf"\d*|[1-9]\d{{0,2}}(?P<by>[{grouping}' ])(?:\d{{3}}(?P=by))*\d{{3}}"
        r"|[1-9]\d?(?:,\d\d)+,\d{3}(?!,)"
    )
    return re.compile(rf"(?P<whole>{whole})(?:[{decimal}](?P<fraction>\d+))?", re.ASCII)


_GRAMMARS = {DecimalMark.POINT: _grammar(".", ","), DecimalMark.COMMA: _grammar(",", ".")}
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '")
_UNIT = re.compile(r"[A-Z]{0,2}\$|[£¥€₹₩₪₺]|[A-Z]{3}")
_SCIENTIFIC = re.compile(r"-?\d(?:[.,]\d+)?[Ee][+-]\d\d?", re.ASCII)
_SIGNED = re.compile(r"\((?P<a>.+)\)|-(?P<b>.+)|(?P<c>.+)-|\+?(?P<plain>.+)")


def readings(text: str, currency: str | None = None) -> dict[DecimalMark, Decimal]:
    """What `text` means under each decimal mark that it can be read with.

    A currency's code beside the number must be that of `currency`, where one is given.
    """
    if len(text) > MAX_NUMBER_LENGTH:
        return {}
    if isinstance(text, NumericCell):
        return dict.fromkeys(DecimalMark, Decimal(text))
    if _SCIENTIFIC.fullmatch(text):
        return dict.fromkeys(DecimalMark, Decimal(text.replace(",", ".")))
    text = text.translate(_TYPOGRAPHY).removeprefix("'")
    if unit := _UNIT.search(text):
        if currency and unit[0].isalpha() and unit[0] != currency:
            return {}
        text = text[: unit.start()] + text[unit.end() :]
        if text[: unit.start()][-1:].isdigit() and text[unit.start() :].strip(" )-"):
            return {}
    signed = _SIGNED.fullmatch(text.strip())
    if not signed:
        return {}
    digits = signed[signed.lastgroup or 0].strip()
    if digits == "-":
        # An accounting format's zero.
        return dict.fromkeys(DecimalMark, Decimal(0))
    sign = "" if signed["plain"] else "-"
    found = {}
    for mark, grammar in _GRAMMARS.items():
        if digits and (match := grammar.fullmatch(digits)):
            whole = re.sub(r"\D", "", match["whole"])
            found[mark] = Decimal(f"{sign}{whole}.{match['fraction'] or ''}")
    return found


def is_scientific(text: str) -> bool:
    return bool(_SCIENTIFIC.fullmatch(text))


def without_noise(value: Decimal | float) -> Decimal:
    """A spreadsheet keeps 15 digits. What its binary numbers show past them means nothing."""
    return Decimal(f"{value:.{SPREADSHEET_DIGITS}g}")


def in_minor_units(value: Decimal, exponent: int) -> int | None:
    """None where `value` is finer than the minor unit: an amount is never rounded."""
    numerator, denominator = value.as_integer_ratio()
    units, rest = divmod(numerator * 10**exponent, denominator)
    return None if rest else int(units)
