"""Banks' files, read into statements and answers. No database is involved."""

from reconciliation.readers.bank.files import BankItem, is_bank_file, read_bank_file
from reconciliation.readers.bank.summary import BankSummary, inspect_bank_file

__all__ = ["BankItem", "BankSummary", "inspect_bank_file", "is_bank_file", "read_bank_file"]
