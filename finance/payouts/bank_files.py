"""A batch of payouts as a file for the bank, and putting that file in a folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from domain.core.refusals import conflict
from domain.payouts.batches import PayoutBatch
from domain.payouts.files import PayoutFormat
from finance.payouts.formats import nacha, pain001
from finance.payouts.formats.rows import write_csv
from infra.security.beneficiaries import BankDetails
from infra.settings.installation import sync_to_disk

Delivery = Literal[
    "written",
    "already_there",
    # Another run exported it. It wrote to another folder, or its file has been taken from this one.
    "not_here",
]

_KINDS = {"csv": ("csv", "text/csv"), "nacha": ("ach", "text/plain")}
_XML = ("xml", "application/xml")


def format_of(batch: PayoutBatch) -> PayoutFormat:
    return batch.file.format if batch.file else "csv"


def _stem(batch: PayoutBatch) -> str:
    return f"payouts-{batch.number:06}-{batch.currency}"


def file_name(batch: PayoutBatch) -> str:
    return f"{_stem(batch)}.{_KINDS.get(format_of(batch), _XML)[0]}"


class BankFile(NamedTuple):
    """A batch's file for the bank. It is staged under a hidden name and then published."""

    batch: PayoutBatch
    text: str

    @property
    def name(self) -> str:
        return file_name(self.batch)

    @property
    def media_type(self) -> str:
        return _KINDS.get(format_of(self.batch), _XML)[1]

    def stage(self, folder: Path, ticket: str) -> None:
        # A file of this batch that a lost log exported may still wait here, in any format.
        for extension, _ in (*_KINDS.values(), _XML):
            path = folder / f"{_stem(self.batch)}.{extension}"
            if path.exists() and not (path.name == self.name and self._is_in(folder)):
                raise conflict("file_in_the_way", f"{path} exists, and is another file.")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with os.fdopen(os.open(self._staged(folder, ticket), flags, 0o600), "wb") as file:
            file.write(self.text.encode())
            file.flush()
            os.fsync(file.fileno())
        sync_to_disk(folder)

    def discard(self, folder: Path, ticket: str) -> None:
        self._staged(folder, ticket).unlink(missing_ok=True)

    def publish(self, folder: Path, ticket: str) -> Delivery:
        """Rename the staged file whose ticket the log recorded, and delete any others."""
        delivery: Delivery = "written"
        try:
            self._staged(folder, ticket).rename(folder / self.name)
            sync_to_disk(folder)
        except FileNotFoundError:
            delivery = "already_there" if self._is_in(folder) else "not_here"
        for loser in folder.glob(f".{_stem(self.batch)}.*.part"):
            loser.unlink(missing_ok=True)
        return delivery

    def _staged(self, folder: Path, ticket: str) -> Path:
        return folder / f".{self.name}.{ticket}.part"

    def _is_in(self, folder: Path) -> bool:
        try:
            return (folder / self.name).read_bytes() == self.text.encode()
        except FileNotFoundError:
            return False


def bank_file(batch: PayoutBatch, payees: Mapping[str, BankDetails]) -> BankFile:
    """`payees` has the details of each payout."""
    if batch.file is None or batch.file.format == "csv":
        return BankFile(batch, write_csv(batch, payees))
    write = nacha.write if batch.file.format == "nacha" else pain001.write
    return BankFile(batch, write(batch, batch.file, payees))
