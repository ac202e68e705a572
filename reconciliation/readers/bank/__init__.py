"""Banks' files, read into statements and answers. No database is involved."""

from reconciliation.readers.bank.files import BankItem, read_bank_file

__all__ = ["BankItem", "read_bank_file"]
