"""How the large tables store ids: a payment's in 16 bytes, and its parts' without that prefix.

Each `stored_NAME` table has a view `NAME` that gives the ids as text again. No index holds that
text, so a query that looks for a payment must compare `payment_key`.

The key is the id's digits in reverse. Pages show only the end of an id, and this lets the primary
key find a payment by that too.
"""

import re
from collections.abc import Iterable

_PAYMENT_ID = re.compile(r"pay_[0-9a-f]{32}")
_DIGITS = "encode(uuid_send(payment_key), 'hex')"

PAYMENT_ID = f"""('pay_' || reverse({_DIGITS})) COLLATE "C\""""
BOOK = f"""('mer_' || reverse(right({_DIGITS}, 12))) COLLATE "C\""""
FULL_NAME = f"""CASE WHEN name < '0' THEN {PAYMENT_ID} || name ELSE name END"""
"""SQL for the id that `short_name` was given."""


def payment_key(payment_id: str) -> str:
    """The key of a payment id that is known to be valid."""
    return payment_id[:3:-1]


def key_named_by(text: str) -> str | None:
    """For any text: the key of the payment whose id it begins with."""
    found = _PAYMENT_ID.match(text)
    return payment_key(found[0]) if found else None


def keys_named_by(texts: Iterable[str]) -> str:
    """A value for `%s::uuid[]`."""
    return array(filter(None, map(key_named_by, texts)))


def array(keys: Iterable[str]) -> str:
    """A value for `%s::uuid[]`. The driver would take longer over a list than the query does."""
    return "{" + ",".join(keys) + "}"


def key_range(start: str) -> tuple[str, str]:
    """The first and last key that begin with these digits."""
    return start.ljust(32, "0"), start.ljust(32, "f")


def key_of(column: str) -> str:
    """SQL for the key of the payment whose id is in this column."""
    return f"reverse(substr({column}, 5, 32))::uuid"


def operation(column: str) -> str:
    """The FROM and WHERE that find an attempt whose id does not begin with its payment's."""
    by_index = f"name >= '0' AND right(name, 7) = right({column}, 7)"
    return f"stored_attempts WHERE {by_index} AND name = {column}"


def short_name(object_id: str, payment_id: str | None) -> str:
    """The id without its payment's, if the rest sorts before any whole id, as `-` and `/` do."""
    rest = object_id.removeprefix(payment_id or "")
    return rest if rest < "0" else object_id
