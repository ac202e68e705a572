import pytest

from domain.bank.statements import Entry
from reconciliation.readers.bank.files import read_bank_file
from reconciliation.readers.bank.summary import inspect_bank_file
from reconciliation.readers.errors import SettlementFileError


class Files:
    """Saves a file's content, and reads it as a bank's."""

    def __init__(self, folder):
        self.path = folder / "from-the-bank"

    def save(self, content):
        self.path.write_bytes(content.encode() if isinstance(content, str) else content)
        return self.path

    def items(self, content):
        return list(read_bank_file(self.save(content)))

    def entries(self, content):
        return [item for item in self.items(content) if isinstance(item, Entry)]

    def summary(self, content):
        return inspect_bank_file(self.save(content))

    def refusal(self, content):
        with pytest.raises(SettlementFileError) as raised:
            self.items(content)
        return raised.value.line, raised.value.cause


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("bank"))
