from collections.abc import Callable
from dataclasses import dataclass
from datetime import tzinfo
from enum import StrEnum

from domain.core.values import Instant


class DecimalMark(StrEnum):
    POINT = "point"
    COMMA = "comma"


class DateOrder(StrEnum):
    DMY = "dmy"
    MDY = "mdy"
    YMD = "ymd"


@dataclass(frozen=True)
class ReadOptions:
    """Settings for ambiguous files. A file's own decimal mark or date order overrides them."""

    encoding: str = "utf-8-sig"
    decimal_mark: DecimalMark | None = None
    date_order: DateOrder | None = None
    books_zone: tzinfo | None = None
    """The zone in which a line's day is counted. Without it, a day is as the file gives it."""
    file_zone: tzinfo | None = None
    """The zone that the provider's reports are set to, for times that do not name theirs."""
    on_available: Callable[[str, Instant], None] | None = None
    """Given each line's key and when its money becomes available, if its file says that."""


Progress = Callable[[int, int], None]
"""Called periodically with the bytes that have been read and the file's size."""
