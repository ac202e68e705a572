"""Recognising a card number in text, so that it never reaches a log that cannot be erased."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from domain.core.refusals import invalid

_SHORTEST = 13

# A whole run of digits that is not part of a longer word, id or number.
_UNGROUPED = re.compile(r"(?<![0-9A-Za-z_.-])[0-9]{13,19}(?![0-9A-Za-z_]|[.-][0-9A-Za-z])")
# Groups as they are printed on cards. It looks ahead, since a match may begin at any group.
_GROUPED = re.compile(
    r"(?<![0-9])(?=([0-9]{4}(?:(?:[ ./_]| ?- ?)[0-9]{3,6}){2,3}(?:[ ./_-][0-9]{1,6})?)(?![0-9]))"
)
# As in "card no.4242…". In a text without spaces, such a dot is part of an id.
_AFTER_ABBREVIATION = re.compile(r"(?<=[A-Za-z])\.(?=[0-9])")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_BARE = re.compile(r"\W*[0-9]+\W*|\w+://\S+")
# Our ids and most tokens. The digits in one are neither alone nor in groups.
_ONE_WORD = re.compile(r"[a-z]+_[0-9A-Za-z]+")
_SOME_DIGITS = re.compile(r"\d{4}")
# Issuer prefixes with their lengths. One number in ten passes the checksum, so without these a
# tenth of all timestamps and long ids would be refused.
_ISSUED = re.compile(
    r"4[0-9]{12}(?:[0-9]{3}){0,2}"
    r"|(?:5[1-5][0-9]|22[2-9]|2[3-6][0-9]|27[0-2])[0-9]{13}"
    r"|3[47][0-9]{13}"
    r"|3(?:0[0-5]|[689][0-9])[0-9]{11}(?:[0-9]{2})?"
    r"|(?:35|62|65|64|60)[0-9]{14,17}"
    r"|(?:220[0-4]|81[0-7][0-9])[0-9]{12,15}"
    r"|(?:5018|5020|5038|5893|6304|6759|676[1-3])[0-9]{9,15}"
)


def passes_checksum(digits: str) -> bool:
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0


def holds_card_number(text: str, *, allow_bare: bool = False) -> bool:
    """A bare number is one that is alone or in a URL, where it could be an order number.

    A bare number of 13 digits is always allowed, as many barcodes and order numbers are that long.
    """
    if len(text) < _SHORTEST or not _SOME_DIGITS.search(text):
        return False
    if _ONE_WORD.fullmatch(text):
        return False
    # A number pasted from a page or a form has no-break spaces, tabs or full-width digits.
    plain = " ".join(unicodedata.normalize("NFKC", text).split())
    ungrouped = _UNGROUPED.findall(_AFTER_ABBREVIATION.sub(" ", plain) if " " in plain else plain)
    if ungrouped and _BARE.fullmatch(plain):
        ungrouped = [] if allow_bare else [each for each in ungrouped if len(each) > _SHORTEST]
    numbers = (*ungrouped, *_in_groups(_UUID.sub("id", plain)))
    return any(_ISSUED.fullmatch(digits) and passes_checksum(digits) for digits in numbers)


def _in_groups(text: str) -> Iterator[str]:
    for written in _GROUPED.findall(text):
        groups = re.findall("[0-9]+", written)
        # The last groups may be the expiry or the CVC, typed after the number.
        yield from ("".join(groups[:count]) for count in range(3, len(groups) + 1))


def refuse_card_numbers(fields: dict[str, Any]) -> None:
    """Check every field, nested ones too, so that a field that is added later is covered."""
    for name, value in fields.items():
        if value is None or type(value) in (int, bool):
            continue
        if type(value) is str:
            if len(value) >= _SHORTEST and holds_card_number(value, allow_bare=True):
                detail = "holds what looks like a card number, which could never be erased."
                raise invalid("card_number_refused", f"{name}: {detail}", name)
        elif type(value) is dict:
            for text in (*value, *value.values()):
                refuse_card_numbers({name: text})
        # The text that `sealed` holds is checked in the fields that still have it in the clear.
        elif name != "sealed" and hasattr(type(value), "model_fields"):
            refuse_card_numbers(vars(value))
