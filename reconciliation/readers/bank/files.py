"""A bank's file of any known format, as a stream of what it says."""

from collections.abc import Iterator
from pathlib import Path

from domain.bank.answers import Answer
from domain.bank.statements import Entry, Statement, StatementEnd
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import Progress

BankItem = Statement | Entry | StatementEnd | Answer


def read_bank_file(path: Path, progress: Progress | None = None) -> Iterator[BankItem]:
    """Damage raises `SettlementFileError` when it is reached, so read to the end before booking."""
    raise SettlementFileError(path, None, "it is in no format that banks are known to use")
