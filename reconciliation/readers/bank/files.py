"""A bank's file of any known format, as a stream of what it says.

The format is told from the content, since banks name their files in every way.
"""

import io
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipInfo

from domain.bank.answers import Answer
from domain.bank.statements import Entry, Statement, StatementEnd
from reconciliation.readers import archives
from reconciliation.readers.bank import bai2, camt, mt940, nacha, status_reports
from reconciliation.readers.bank.text import BLOCK, FormatError, blocks, lines
from reconciliation.readers.bank.values import one_line
from reconciliation.readers.bank.xml_records import Messages
from reconciliation.readers.errors import RowError, SettlementFileError, quoted
from reconciliation.readers.options import Progress

BankItem = Statement | Entry | StatementEnd | Answer

_UNKNOWN = "it is not a camt, MT940, BAI2, pain.002 or NACHA file"
_ZIP = b"PK"
_MESSAGES = Messages(camt.MESSAGES | status_reports.MESSAGES)
_BAI2 = re.compile(r"\s*01,[^,\n]*,[^,\n]*,")
_BAI2_PACKED = re.compile(r"\s*01,[^\n]*/ *02,")
_NACHA = re.compile(r"\s*(?:1[ 0-9]{2}.{20}[0-9]{6}.{5}094|[56][0-9]{2}.{91}\n[67])")
_MT940 = re.compile(r"(?:^|\{4:|@@)[\x00-\x09\x0b-\x20]{0,80}:(?:20|25|60F):", re.MULTILINE)
# Early German online banking wrote two at signs for a line break, and some exports still do.
_AT_SIGNS = re.compile(r"\n|@@")
_ISO_MESSAGE = re.compile(r"BkToCstmr|CstmrPmtStsRpt|camt\.05[234]|pain\.002")


def read_bank_file(path: Path, progress: Progress | None = None) -> Generator[BankItem]:
    """Damage raises `SettlementFileError` when it is reached, so read to the end before booking."""
    member = None
    try:
        with closing(_members(path, progress)) as members:
            for member, read in members:
                for item in _items(blocks(read)):
                    if member and isinstance(item, Statement):
                        item = item._replace(member=member)
                    yield item
                member = None
    except FormatError as error:
        if member is None:
            raise SettlementFileError(path, error.line, error.cause) from None
        place = f"in {member}" + (f", line {error.line}" if error.line else "")
        raise SettlementFileError(path, None, f"{place}: {error.cause}") from None
    except archives.ArchiveError as error:
        raise SettlementFileError(path, None, str(error)) from None
    except OSError as error:
        raise SettlementFileError(path, None, error.strerror or "it cannot be read") from None


def is_bank_file(path: Path) -> bool:
    """Whether it begins like one. It may still be damaged."""
    try:
        with closing(_members(path, None)) as members:
            for _, read in members:
                head = next(blocks(read))
                if head.lstrip().startswith("<"):
                    return bool(_ISO_MESSAGE.search(head))
                return any(start.match(head) for start in (_BAI2, _NACHA)) or _is_mt940(head)
    except (FormatError, archives.ArchiveError, OSError):
        pass
    return False


def _is_mt940(head: str) -> bool:
    return bool(_MT940.search(head, 0, 4096))


def _items(text: Iterator[str]) -> Iterator[BankItem]:
    head = next(text)
    text = chain([head], text)
    if head.lstrip().startswith("<"):
        return _iso_20022(text)
    if _BAI2.match(head):
        # Only the header can show this safely, because a payer's text can imitate a record.
        return bai2.read(lines(text, bai2.PACKED_BREAKS if _BAI2_PACKED.match(head) else None))
    if _NACHA.match(head):
        is_unbroken = len(head.lstrip().partition("\n")[0]) >= 2 * nacha.WIDTH
        return nacha.read(lines(nacha.unbroken(text) if is_unbroken else text))
    if _is_mt940(head):
        return mt940.read(lines(text, _AT_SIGNS if "@@:25:" in head else None))
    raise FormatError(None, _UNKNOWN if head.strip() else "it is empty")


def _iso_20022(text: Iterable[str]) -> Iterator[BankItem]:
    statements, statuses = camt.CamtReader(), status_reports.StatusReader()
    record = None
    for record in _MESSAGES.records(text):
        reader = statuses if record.name in status_reports.RECORDS else statements
        try:
            yield from reader.read(record)
        except RowError as error:
            raise FormatError(record.line, str(error)) from None
    if record is None:
        raise FormatError(None, f"it holds no statement or status report: {_UNKNOWN}")


def _members(
    path: Path, progress: Progress | None
) -> Generator[tuple[str | None, Callable[[int], bytes]]]:
    """The file itself, or each file in a ZIP archive with its name."""
    if path.exists() and not path.is_file():
        raise FormatError(None, "it is not a regular file")
    done = 0

    def counted(stream: IO[bytes]) -> Callable[[int], bytes]:
        def read(most: int) -> bytes:
            nonlocal done
            try:
                data = stream.read(most)
            except (BadZipFile, zlib.error, EOFError):
                raise FormatError(None, "the archive is damaged") from None
            done += len(data)
            if progress:
                progress(done, size)
            return data

        return read

    with io.FileIO(path) as file:
        size = path.stat().st_size
        is_archive = file.read(len(_ZIP)) == _ZIP
        file.seek(0)
        if not is_archive:
            yield None, counted(io.BufferedReader(file, BLOCK))
            return
        try:
            archive = archives.open_zip(file)
            parts = _statement_files(archive.infolist(), size)
            size = sum(part.file_size for part in parts)
            for part in parts:
                with archive.open(part) as stream:
                    yield one_line(part.filename)[:200], counted(stream)
        except (BadZipFile, NotImplementedError, ValueError, OverflowError):
            raise FormatError(None, "the archive is damaged or cut off") from None


def _statement_files(parts: list[ZipInfo], size: int) -> list[ZipInfo]:
    """Banks add a PDF of each statement, and operating systems add hidden files."""
    wanted = [
        part
        for part in sorted(parts, key=lambda part: part.filename)
        if not part.filename.lower().endswith(("/", ".pdf"))
        and not part.filename.rpartition("/")[2].startswith(".")
    ]
    limit = max(archives.MAX_UNPACKED, archives.MAX_COMPRESSION * size)
    if sum(part.file_size for part in wanted) > limit:
        raise FormatError(None, f"it unpacks to more than {limit // archives.MEBIBYTE:,} MiB")
    for part in wanted:
        name = quoted(part.filename)
        if part.filename == "[Content_Types].xml":
            raise FormatError(None, f"it is a workbook or a document: {_UNKNOWN}")
        if part.flag_bits & 1:
            raise FormatError(None, f"{name} has a password; unpack the archive first")
        if part.compress_type not in archives.METHODS or part.filename.lower().endswith(".zip"):
            raise FormatError(None, f"{name} is packed in another way; unpack the archive first")
    if not wanted:
        raise FormatError(None, "the archive holds no statement")
    return wanted
