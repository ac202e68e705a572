"""Small settlement files written for these tests, and ways to save them again."""
# ruff: noqa: E501

import csv
import io

import pytest
from openpyxl import Workbook

from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.files import read
from reconciliation.readers.options import ReadOptions
from reconciliation.readers.summary import summarize


def table(text):
    return [row.split("|") for row in text.strip().splitlines()]


ITEMIZED = table("""
balance_transaction_id|created|currency|gross|fee|net|reporting_category|description|automatic_payout_id|automatic_payout_effective_at|source_id|charge_id|payment_intent_id|refund_metadata[reference]|payment_metadata[payment_id]|payment_metadata[reference]
txn_A1|2024-03-01 09:30:00|usd|1250.00|36.55|1213.45|charge|Ada Lovelace, ada@example.org|po_1|2024-03-15 00:00:00|ch_A|ch_A|pi_A||pay_A|att_A
txn_A2|2024-03-02 10:00:00|usd|-40.00|0.00|-40.00|refund|Zoë's refund|po_1|2024-03-15 00:00:00|re_A|ch_A|pi_A|att_R|pay_A|att_A
txn_B1|2024-03-13 23:59:59|jpy|5000|180|4820|charge||||ch_B|ch_B|pi_B||pay_B|att_B
txn_C1|2024-03-14 00:00:00|usd|-30.00|15.00|-45.00|dispute||po_1|2024-03-15 00:00:00|du_C|ch_C|pi_C|||
""")

HISTORY = table("""
id|Type|Source|Amount|Fee|Net|Currency|Created (UTC)|Description|Customer Facing Amount|Customer Facing Currency|reference (metadata)|payment_id (metadata)|Transfer Date (UTC)|Transfer
txn_P1|payout|po_1|-1128.45|0.00|-1128.45|usd|2024-03-14 02:00||||||2024-03-15 00:00|po_1
txn_C1|adjustment|du_C|-30.00|15.00|-45.00|usd|2024-03-14 00:00||||||2024-03-15 00:00|po_1
txn_A2|refund|re_A|-40.00|0.00|-40.00|usd|2024-03-02 10:00||-36.80|eur|att_R|pay_A|2024-03-15 00:00|po_1
txn_A1|charge|ch_A|1250.00|36.55|1213.45|usd|2024-03-01 09:30|Ada|1150.00|eur|att_A|pay_A|2024-03-15 00:00|po_1
""")

ADYEN = table("""
Company Account|Merchant Account|Psp Reference|Merchant Reference|Creation Date|Type|Modification Reference|Gross Currency|Gross Debit (GC)|Gross Credit (GC)|Exchange Rate|Net Currency|Net Debit (NC)|Net Credit (NC)|Commission (NC)|Markup (NC)|Scheme Fees (NC)|Interchange (NC)|Modification Merchant Reference|Batch Number
Acme|AcmeEU|8816000000000011|att_A|2024-03-01 09:30:00|Settled|8816000000000022|EUR||1200|1|EUR||1190.5||6|1.1|2.4|<auto>|71
Acme|AcmeEU|QX7K2M9P4T6V8B3C|att_B|2024-03-02 10:00:00|Settled|ZD5F7H9J2L4N6R8S|JPY||3158|0.0061237|EUR||19.04|.3||||att_C|71
Acme|AcmeEU|8816000000000011|att_A|2024-03-13 11:00:00|Refunded|8816000000000033|EUR|40||1|EUR|40.2|||0.2|||att_R|71
Acme|AcmeEU|||2024-03-14 01:00:00|MiscCosts||||||EUR|3.26|||||||71
Acme|AcmeEU|||2024-03-14 01:00:00|MiscCosts||||||EUR|3.26|||||||71
Acme|AcmeEU|||2024-03-14 01:00:00|Fee|Transaction Fees März  2024|USD||||EUR|0.36|||||||71
Acme|AcmeEU|||2024-03-14 02:00:00|MerchantPayout|TX123456XT batch 71, AcmeEU|||||EUR|1162.46|||||||71
""")

SAMPLES = pytest.mark.parametrize(
    "rows", [ITEMIZED, HISTORY, ADYEN], ids=["itemized", "history", "adyen"]
)


def to_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def to_xlsx(*sheets):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append([None if cell == "" else cell for cell in row])
    content = io.BytesIO()
    workbook.save(content)
    return content.getvalue()


def edited(rows, line, changes):
    """`rows` with some cells of one line, counted as in the file, replaced or added."""
    header = rows[0] + [name for name in changes if name not in rows[0]]
    result = [header] + [row + [""] * (len(header) - len(row)) for row in rows[1:]]
    for name, value in changes.items():
        result[line - 1][header.index(name)] = value
    return result


def without(rows, *names):
    return [[c for c, name in zip(row, rows[0], strict=True) if name not in names] for row in rows]


def respelled(rows, pattern, respell):
    """`rows` with every cell that matches `pattern` passed through `respell`."""
    return [[respell(cell) if pattern.fullmatch(cell) else cell for cell in row] for row in rows]


class PaymentContext:
    """Saves rows, text or bytes as one file, and reads it back."""

    def __init__(self, folder):
        self.path = folder / "report.csv"

    def save(self, content):
        if isinstance(content, list):
            content = to_csv(content)
        self.path.write_bytes(content.encode() if isinstance(content, str) else content)
        return self.path

    def lines(self, content, **options):
        return list(read(self.save(content), ReadOptions(**options)))

    def facts(self, content, **options):
        """The lines without their places in the file."""
        return [line._replace(number=0) for line in self.lines(content, **options)]

    def inspect(self, content, **options):
        return summarize(self.save(content), ReadOptions(**options))

    def refusal(self, content, **options):
        with pytest.raises(SettlementFileError) as caught:
            self.inspect(content, **options)
        assert str(caught.value).startswith(str(self.path))
        return str(caught.value)

    def unbookable(self, content):
        """Why a file that can be totalled must not be booked. Reading it fails the same way."""
        reason = self.inspect(content).unbookable
        with pytest.raises(SettlementFileError) as caught:
            self.lines(content)
        assert str(caught.value) == reason
        return reason
