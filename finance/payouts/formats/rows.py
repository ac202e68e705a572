"""What a file of any format says of one payout, and the CSV format, which says little else."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple

from domain.core.ids import book_of, is_merchant_id
from domain.core.money import EXPONENTS, MAX_AMOUNT, major_units
from domain.payouts.batches import PayoutBatch
from domain.payouts.files import full_reference, payout_id_in
from infra.security.beneficiaries import BankDetails

_DETAILS = ("name", "iban", "bic", "account_number", "routing_number", "sort_code")
_NEEDED = ("batch", "reference", "amount", "currency")
_PATTERNS = (r"[1-9][0-9]{0,8}", r"PO[0-9A-F]{32}", r"[0-9]{1,18}(\.[0-9]{1,4})?", "[A-Z]{3}")


class FileRow(NamedTuple):
    batch: int
    payout_id: str
    amount: int
    currency: str

    @classmethod
    def checked(cls, *cells: object) -> "FileRow":
        """Takes the batch, the full reference, the amount in major units, and the currency."""
        batch, reference, major, currency = texts = [str(cell or "").strip() for cell in cells]
        for name, pattern, text in zip(_NEEDED, _PATTERNS, texts, strict=True):
            if not re.fullmatch(pattern, text) or (name == "currency" and text not in EXPONENTS):
                raise ValueError(f"its {name} is not as an export writes it")
        amount, parts = Decimal(major).scaleb(EXPONENTS[currency]).as_integer_ratio()
        if parts != 1 or not 0 < amount <= MAX_AMOUNT:
            raise ValueError(f"its amount is no amount of {currency}")
        payout_id = payout_id_in(reference) or ""
        if not is_merchant_id(book_of(payout_id)):
            raise ValueError("its reference names no merchant")
        return cls(int(batch), payout_id, amount, currency)


def write_csv(batch: PayoutBatch, payees: Mapping[str, BankDetails]) -> str:
    text = io.StringIO()
    rows = csv.writer(text)
    rows.writerow(("batch", "payout_id", "reference", "amount", "currency", *_DETAILS))
    for payout_id, amount, _ in batch.lines:
        money = (f"{major_units(amount, batch.currency):f}", batch.currency)
        fields = (getattr(payees[payout_id], name) for name in _DETAILS)
        rows.writerow((batch.number, payout_id, full_reference(payout_id), *money, *fields))
    return text.getvalue()


def read_csv(rows: "csv.DictReader[str]") -> Iterator[FileRow]:
    if not set(_NEEDED) <= set(rows.fieldnames or ()):
        raise ValueError(f"it needs the columns {', '.join(_NEEDED)}")
    for row in rows:
        cells = [(row[name] or "").strip() for name in _NEEDED]
        if any(cells):
            yield FileRow.checked(*cells)
