"""What the id of a bank method's authorization says of its payment.

The id is on every settlement line. Such a payment has no capture whose reference could carry its
splits, so after a loss nothing else may show them, or that it was a direct debit.
"""

import re
from typing import NamedTuple

from domain.payments.methods import MethodType
from domain.payments.request import PaymentRequest

_LETTERS: dict[MethodType | None, str] = {"ideal": "i", "bancontact": "b", "sepa_debit": "d"}
_METHODS = {letter: method for method, letter in _LETTERS.items()}
_MARKED = re.compile(r"pay_[0-9a-f]{32}-[a-z0-9_]+-([ibd])(?:s([0-9]{1,3})_)?[0-9]{1,3}")


class MethodMark(NamedTuple):
    method: MethodType | None
    splits: int


def mark_of(request: PaymentRequest) -> str:
    """What goes before the authorization's number: `ds3_` for a debit with three splits."""
    letter = _LETTERS.get(request.method_type, "")
    return f"{letter}s{len(request.splits)}_" if letter and request.splits else letter


def read_mark(reference: str | None) -> MethodMark | None:
    match = _MARKED.fullmatch(reference or "")
    return MethodMark(_METHODS[match[1]], int(match[2] or 0)) if match else None
