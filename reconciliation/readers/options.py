from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum


class DecimalMark(StrEnum):
    POINT = "point"
    COMMA = "comma"


class DateOrder(StrEnum):
    DMY = "dmy"
    MDY = "mdy"
    YMD = "ymd"


@dataclass(frozen=True)
class ReadOptions:
    """What a file cannot say for itself. Its own decimal mark or date order wins over these."""

    encoding: str = "utf-8-sig"
    decimal_mark: DecimalMark | None = None
    date_order: DateOrder | None = None


Progress = Callable[[int, int], None]
"""Told now and then how many of the file's bytes are read, and how many there are."""
