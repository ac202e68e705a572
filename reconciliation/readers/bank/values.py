"""Amounts, days, references and text, as every bank format writes them."""

import re
from calendar import monthrange
from decimal import Decimal
from functools import lru_cache
from unicodedata import normalize

from domain.core.money import EXPONENTS
from reconciliation.readers.errors import RowError, quoted

MAX_DIGITS = 18
MAX_REFERENCE = 140

# Old statements are in currencies that ISO 4217 has withdrawn. CNH is the offshore yuan.
_EXPONENTS = {
    **dict.fromkeys(("ANG", "ATS", "BGN", "CNH", "CUC", "CYP", "DEM", "EEK", "FIM", "FRF"), 2),
    **dict.fromkeys(("HRK", "IEP", "LTL", "LVL", "MRO", "MTL", "NLG", "SIT", "SKK", "SLL"), 2),
    **dict.fromkeys(("STD", "VEF", "ZMK", "ZWL"), 2),
    **dict.fromkeys(("BEF", "BYR", "ESP", "GRD", "ITL", "LUF", "PTE", "ROL", "TRL"), 0),
    **EXPONENTS,
}
_DECIMAL = re.compile(r"\+?(?=\.?[0-9])([0-9]*)(?:\.([0-9]*))?")
_ISO_DAY = re.compile(r"([0-9]{4})-([0-9]{2})-([0-9]{2})")
# What banks write where there is no reference, or where it is to be found in another field.
_FILLERS = frozenset(
    {"", "NOTPROVIDED", "NOT PROVIDED", "NONREF", "NOREF", "EREF", "PREF", "MARF", "KREF", "KREF+"}
)


def known_currency(code: str) -> str:
    if code not in _EXPONENTS:
        raise RowError(f"{quoted(code)} is not a currency" if code else "the currency is missing")
    return code


def minor_units(text: str, currency: str) -> int:
    """An amount with a decimal point and no sign."""
    exponent = _EXPONENTS[known_currency(currency)]
    if not (match := _DECIMAL.fullmatch(text)):
        raise RowError(f"{quoted(text)} is not an amount" if text else "the amount is missing")
    whole, fraction = match.groups("")
    if fraction[exponent:].strip("0"):
        raise RowError(f"{quoted(text)} has more decimals than {currency} has")
    digits = (whole + fraction[:exponent].ljust(exponent, "0")).lstrip("0")
    if len(digits) > MAX_DIGITS:
        raise RowError(f"{quoted(text)} has more than {MAX_DIGITS} digits")
    return int(digits or 0)


def stated_amount(text: str | None, currency: str | None) -> int | None:
    """For an amount that is only a detail: one that cannot be read is left out."""
    try:
        return minor_units(text, currency) if text and currency else None
    except RowError:
        return None


def money(amount: int, currency: str) -> str:
    return f"{Decimal(amount).scaleb(-_EXPONENTS[currency]):,} {currency}"


def calendar_day(year: int, month: int, day: int) -> str | None:
    """Interest is counted in months of 30 days, so 30 February occurs. It is the month's last."""
    if not (1900 <= year <= 2999 and 1 <= month <= 12 and 1 <= day <= 31):
        return None
    return f"{year}-{month:02}-{min(day, monthrange(year, month)[1]):02}"


@lru_cache(maxsize=1024)
def short_day(text: str) -> str | None:
    """A day that is written YYMMDD."""
    if len(text) != 6 or not (text.isascii() and text.isdigit()):
        return None
    year = int(text[:2])
    return calendar_day(year + (1900 if year >= 80 else 2000), int(text[2:4]), int(text[4:]))


def iso_day(text: str | None) -> str | None:
    """The day of a date or a time, in the bank's own zone."""
    return _iso_day(text[:10]) if text else None


@lru_cache(maxsize=1024)
def _iso_day(text: str) -> str | None:
    match = _ISO_DAY.fullmatch(text)
    return calendar_day(*map(int, match.groups())) if match else None


def one_line(text: str) -> str:
    if not text.isascii():
        text = normalize("NFC", text)
    if not text.isprintable():
        text = "".join(each if each.isprintable() else " " for each in text)
    return " ".join(text.split())


def reference(text: str | None) -> str | None:
    if not text:
        return None
    text = one_line(text[:MAX_REFERENCE])
    return None if text.upper() in _FILLERS else text


def account_number(text: str) -> str:
    if not (number := one_line(text[:MAX_REFERENCE]).replace(" ", "").upper()):
        raise RowError("the statement names no account")
    return number
