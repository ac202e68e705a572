"""The numbers and names of bank accounts, as checked fields of settings and requests."""

import re
from collections.abc import Callable
from typing import Annotated

from pydantic import AfterValidator, Field
from stdnum import bic as bics
from stdnum import iban as ibans
from stdnum.exceptions import InvalidChecksum, ValidationError
from stdnum.us import rtn


def _checked_by(validate: Callable[[str], str], what: str) -> AfterValidator:
    def check(text: str) -> str:
        try:
            number = validate(text)
        except InvalidChecksum:
            raise ValueError(f"is not {what}: its check digits do not match") from None
        except (ValidationError, ValueError):
            raise ValueError(f"is not {what}") from None
        if not (number.isascii() and number.isalnum()):
            raise ValueError(f"is not {what}")
        return number

    return AfterValidator(check)


def _shaped_like(pattern: str, what: str) -> AfterValidator:
    def validate(text: str) -> str:
        number = re.sub(r"[\s-]", "", text).upper()
        if not re.fullmatch(pattern, number):
            raise ValueError
        return number

    return _checked_by(validate, what)


def _one_line(text: str) -> str:
    tidy = " ".join(text.split())
    if not tidy.isprintable() or not any(map(str.isalnum, tidy)):
        raise ValueError("must be printable, and have a letter or digit")
    return tidy


_Number = Annotated[str, Field(max_length=64)]

Iban = Annotated[_Number, _checked_by(ibans.validate, "an IBAN")]
Bic = Annotated[_Number, _checked_by(bics.validate, "a BIC")]
AccountNumber = Annotated[_Number, _shaped_like("[0-9A-Z]{4,34}", "4 to 34 letters or digits")]
RoutingNumber = Annotated[_Number, _checked_by(rtn.validate, "an ABA number")]
SortCode = Annotated[_Number, _shaped_like("[0-9]{6}", "six digits")]

Line = Annotated[str, Field(max_length=70), AfterValidator(_one_line)]
Town = Annotated[str, Field(max_length=35), AfterValidator(_one_line)]
Postcode = Annotated[str, Field(max_length=16), AfterValidator(_one_line)]
Country = Annotated[_Number, _shaped_like("[A-Z]{2}", "a country's code, such as DE")]


def bic_fault(bic: str | None, format: str) -> str | None:
    """Version 03's schema is stricter than today's BICs, and one misfit fails the whole file."""
    if format == "pain.001.001.03" and bic and not re.match("[A-Z]{6}[A-Z2-9][A-NP-Z0-9]", bic):
        return "allows no bic with 0 or 1 in its seventh place, or the letter O in its eighth"
    return None


def check_address(*, town: str | None, country: str | None, rest: str | None) -> None:
    if bool(town) != bool(country) or (rest and not town):
        raise ValueError("an address needs both its town and its country")
