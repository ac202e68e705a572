"""Reads exported bank files, to recover payouts that the event log has lost."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from domain.core.refusals import RefusalError, invalid
from domain.payouts.batches import MAX_BATCH_LINES, BatchLine
from domain.payouts.beneficiaries import UNKNOWN
from domain.payouts.files import PayoutFile
from domain.payouts.recovery import LostBatch
from finance.payouts.formats import nacha, pain001
from finance.payouts.formats.rows import FileRow, read_csv

MAX_FILE_BYTES = 64 * 1024 * 1024

_Found = dict[int, tuple[str, dict[str, int]]]


def read_bank_files(folder: Path) -> list[LostBatch]:
    """Read every file, in subfolders too: payouts in a skipped file would be paid twice."""
    if not folder.is_dir():
        raise _refusal(f"{folder} is not a folder.")
    found: _Found = {}
    headers: dict[int, PayoutFile] = {}
    for path in sorted(folder.rglob("*")):
        if path.is_dir() or path.name.startswith("."):
            continue
        if path.stat().st_size > MAX_FILE_BYTES:
            raise _refusal(f"{path} is larger than any export, at over {MAX_FILE_BYTES >> 20} MiB.")
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf").lstrip()
        if not data.startswith((b"<", b"101")):
            _add_csv(path, data, found)
            continue
        try:
            header, rows = (pain001 if data.startswith(b"<") else nacha).read(data)
            _add(rows, found)
            if headers.setdefault(rows[0].batch, header).message_id != header.message_id:
                raise ValueError("another file has its batch. Keep the one that the bank has had")
        except ValueError as error:
            raise _refusal(f"{path}: {error}.") from None
    return [
        LostBatch(
            number,
            currency,
            tuple(BatchLine(*line, UNKNOWN) for line in amounts.items()),
            file=headers.get(number),
        )
        for number, (currency, amounts) in sorted(found.items())
    ]


def _add_csv(path: Path, data: bytes, found: _Found) -> None:
    rows = csv.DictReader(io.StringIO(data.decode(errors="replace"), newline=""))
    try:
        _add(read_csv(rows), found)
    except (ValueError, csv.Error) as error:
        raise _refusal(f"{path}, line {rows.line_num}: {error}.") from None


def _add(rows: Iterable[FileRow], found: _Found) -> None:
    for number, payout_id, amount, currency in rows:
        known_currency, amounts = found.setdefault(number, (currency, {}))
        if (known_currency, amounts.setdefault(payout_id, amount)) != (currency, amount):
            raise ValueError("it contradicts an earlier row of its batch")
        if len(amounts) > MAX_BATCH_LINES:
            raise ValueError(f"a batch holds at most {MAX_BATCH_LINES:,} payouts")


def _refusal(detail: str) -> RefusalError:
    return invalid("invalid_bank_file", detail)
