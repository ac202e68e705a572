"""Recognising a card number in text, so that it never reaches a log that cannot be erased."""

import re
import unicodedata

# A whole run of digits, plain or in groups, that is not part of a longer word, id or number.
_CANDIDATE = re.compile(
    r"(?<![0-9A-Za-z_.-])(?:[0-9]{13,19}|[0-9]{4}([ -])[0-9]{4,6}(?:\1[0-9]{3,5}){1,3})"
    r"(?![0-9A-Za-z_]|[.-][0-9A-Za-z])"
)
# Issuer prefixes with their lengths. One number in ten passes the checksum, so without these a
# tenth of all timestamps and long ids would be refused.
_ISSUED = re.compile(
    r"4[0-9]{15}(?:[0-9]{3})?"
    r"|(?:5[1-5][0-9]|22[2-9]|2[3-6][0-9]|27[0-2])[0-9]{13}"
    r"|3[47][0-9]{13}"
    r"|3(?:0[0-5]|[689][0-9])[0-9]{11}(?:[0-9]{2})?"
    r"|(?:35|62|65|64|60)[0-9]{14,17}"
    r"|(?:220[0-4]|5018|5020|5038|5893|6304|6759|676[1-3]|81[0-7][0-9])[0-9]{12,15}"
)


def passes_checksum(digits: str) -> bool:
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (sum(map(int, digits[::-2])) + sum(doubled)) % 10 == 0


def holds_card_number(text: str) -> bool:
    # A number pasted from a page or a form has no-break spaces, tabs or full-width digits.
    plain = " ".join(unicodedata.normalize("NFKC", text).split())
    for match in _CANDIDATE.finditer(plain):
        groups = re.split("[ -]", match[0])
        # The last group may be the CVC or the expiry, typed after the number.
        for digits in ("".join(groups), "".join(groups[:-1])):
            if _ISSUED.fullmatch(digits) and passes_checksum(digits):
                return True
    return False
