"""A bank file's bytes as text, in blocks or lines of a bounded size."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from io import IncrementalNewlineDecoder

from reconciliation.readers.errors import quoted

BLOCK = 64 * 1024
MAX_TEXT = 100_000
"""The most characters in a line, a field or a record with its continuations."""

_DECLARED = re.compile(rb"""\s*<\?xml[^>]{0,80}encoding\s*=\s*["']([\w.-]{1,40})["']""")
_STRAY_BYTES = "counterfoil.stray_bytes"


class FormatError(Exception):
    """What is wrong at a line, raised where the file's name is not known."""

    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(line, cause)
        self.line = line
        self.cause = cause


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# Banks pass on a payer's text in whatever encoding it came. Amounts, dates and references are
# ASCII, so a stray byte can spoil only a name, and is no reason to refuse a day's statement.
codecs.register_error(_STRAY_BYTES, _as_windows_1252)


def blocks(read: Callable[[int], bytes]) -> Iterator[str]:
    """The text, with every kind of line break as a line feed."""
    data = read(BLOCK)
    decoder = IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(_encoding(data))(_STRAY_BYTES), translate=True
    )
    while data:
        yield decoder.decode(data)
        data = read(BLOCK)
    yield decoder.decode(b"", final=True)


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if not (declared := _DECLARED.match(head)):
        return "utf-8-sig"
    name = declared[1].decode().lower()
    if name.startswith("utf"):
        # The declaration was readable as ASCII, so it is not UTF-16, whatever it says.
        return "utf-8"
    try:
        if declared[0].decode(name) == declared[0].decode():
            return name
    except (LookupError, ValueError):
        pass
    raise FormatError(1, f"its encoding {quoted(name)} is not known")


def lines(text: Iterable[str], breaks: re.Pattern[str] | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number. `breaks` says what ends a line, if more than a line feed does."""
    number, rest = 0, ""
    for block in text:
        *whole, rest = breaks.split(rest + block) if breaks else (rest + block).split("\n")
        yield from enumerate(whole, number + 1)
        number += len(whole)
        if len(rest) > MAX_TEXT:
            raise FormatError(number + 1, f"the line is longer than {MAX_TEXT:,} characters")
    if rest:
        yield number + 1, rest
