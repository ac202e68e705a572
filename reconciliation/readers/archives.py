"""A workbook's ZIP archive, whose parts reach openpyxl only while they stay within size limits.

A part is checked as it is read, and by how it will be used, because the name and size that the
archive states cannot be trusted.
"""

import io
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, BinaryIO, cast
from xml.parsers import expat
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MEBIBYTE = 2**20
MAX_PARTS = 1_000
MAX_UNPACKED = 512 * MEBIBYTE
MAX_COMPRESSION = 100
MAX_STRINGS = 64 * MEBIBYTE
MAX_LOADED_WHOLE = 8 * MEBIBYTE
MAX_ITEMS = 2**21
MAX_NODES = 500_000
MAX_DEPTH = 64
# With any other method, zipfile unpacks a block in full before it looks at the size.
METHODS = (ZIP_STORED, ZIP_DEFLATED)
NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"

_MAX_BETWEEN_TAGS = MEBIBYTE
_BLOCK = 64 * 1024
_TOO_LARGE = "a part of it is too large to load; use CSV"
_TOO_MANY_PARTS = f"the archive has more than {MAX_PARTS:,} parts"


class ArchiveError(Exception):
    """Why an archive or a workbook is refused, raised where its path is not known."""


class _ShortReads(io.BufferedReader):
    """zipfile reads the directory in one piece, and makes an object of each entry in it."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_PARTS * 1024:
            raise ArchiveError(_TOO_MANY_PARTS)
        return super().read(size)


def open_zip(file: io.FileIO) -> ZipFile:
    archive = ZipFile(_ShortReads(file))
    if len(archive.infolist()) > MAX_PARTS:
        raise ArchiveError(_TOO_MANY_PARTS)
    return archive


class Archive:
    def __init__(self, file: io.FileIO, size: int) -> None:
        self._zip = open_zip(file)
        self.file = cast(BinaryIO, self._zip.fp)
        self.allowance = MAX_LOADED_WHOLE + MAX_COMPRESSION * size
        parts = self._zip.infolist()
        if "[Content_Types].xml" not in self.namelist():
            raise ArchiveError("it is a ZIP archive and not an XLSX workbook; unpack it first")
        if any(part.compress_type not in METHODS for part in parts):
            raise ArchiveError("it is packed as no spreadsheet would; save it again")
        limit = min(MAX_UNPACKED, self.allowance)
        if sum(part.file_size for part in parts) > limit:
            raise ArchiveError(f"it unpacks to more than {limit // MEBIBYTE} MiB; use CSV")

    def namelist(self) -> list[str]:
        return self._zip.namelist()

    def read(self, name: str) -> bytes:
        """For a part that openpyxl loads whole."""
        with self._part(name, None, MAX_LOADED_WHOLE) as part:
            return part.read()

    def open(self, name: str) -> io.RawIOBase:
        """For the shared strings, which are all that openpyxl opens by itself."""
        return self._part(name, f"{NAMESPACE} si", MAX_STRINGS)

    def sheet(self, name: str) -> io.RawIOBase:
        return self._part(name, f"{NAMESPACE} row", MAX_UNPACKED)

    def _part(self, name: str, item: str | None, limit: int) -> io.RawIOBase:
        if self._zip.getinfo(name).file_size > limit:
            raise ArchiveError(_TOO_LARGE)
        return _WatchedPart(self._zip.open(name), _Watch(item).feed)


class _WatchedPart(io.RawIOBase):
    def __init__(self, stream: IO[bytes], watch: Callable[[bytes], None]) -> None:
        self._stream = stream
        self._watch = watch

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        space = memoryview(buffer)
        block = self._stream.read(min(len(space), _BLOCK))
        self._watch(block)
        space[: len(block)] = block
        return len(block)

    def close(self) -> None:
        self._stream.close()
        super().close()


class _Watch:
    """Limits the XML held in memory. A parser frees each `item` once read, and keeps the rest."""

    def __init__(self, item: str | None) -> None:
        self._item = item
        self._parser = expat.ParserCreate(namespace_separator=" ", intern=None)
        self._parser.StartElementHandler = self._start
        self._parser.EndElementHandler = self._end
        self._parser.StartDoctypeDeclHandler = self._refuse_dtd
        self._depth = self._item_depth = self._items = 0
        self._nodes = self._nodes_outside = 0
        self._bytes_since_tag = self._bytes_since_item = 0

    def feed(self, block: bytes) -> None:
        self._bytes_since_tag += len(block)
        self._bytes_since_item += len(block)
        self._parser.Parse(block)
        if (
            self._bytes_since_tag > _MAX_BETWEEN_TAGS
            or self._bytes_since_item > MAX_LOADED_WHOLE
            or self._nodes > MAX_NODES
            or self._items > MAX_ITEMS
        ):
            raise ArchiveError(_TOO_LARGE)

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ArchiveError(f"its XML is nested more than {MAX_DEPTH} deep")
        if name == self._item and not self._item_depth:
            self._item_depth, self._nodes_outside = self._depth, self._nodes
            self._items += 1
            self._bytes_since_item = 0
        self._nodes += 1 + len(attributes)
        self._bytes_since_tag = 0

    def _end(self, _: str) -> None:
        if self._depth == self._item_depth:
            self._item_depth, self._nodes = 0, self._nodes_outside
        self._depth -= 1

    def _refuse_dtd(self, *_: object) -> None:
        raise ArchiveError("it has a DTD, which no spreadsheet writes")
