"""Adyen's Settlement details report, with its default columns."""

import csv
import io
from collections import Counter
from collections.abc import Iterator

from devtools.sandbox.adyen.account import COMPANY, EXPONENTS, Account, brand, local_time
from devtools.sandbox.books import Cause, Movement
from devtools.sandbox.csv_files import as_text, write_csv
from devtools.sandbox.money import major_units
from devtools.sandbox.wire import Json

DOWNLOADS = "/reports/download/MerchantAccount/"

_COLUMNS = (
    "Company Account",
    "Merchant Account",
    "Psp Reference",
    "Merchant Reference",
    "Payment Method",
    "Creation Date",
    "TimeZone",
    "Type",
    "Modification Reference",
    "Gross Currency",
    "Gross Debit (GC)",
    "Gross Credit (GC)",
    "Exchange Rate",
    "Net Currency",
    "Net Debit (NC)",
    "Net Credit (NC)",
    "Commission (NC)",
    "Markup (NC)",
    "Scheme Fees (NC)",
    "Interchange (NC)",
    "Payment Method Variant",
    "Modification Merchant Reference",
    "Batch Number",
    *(f"Reserved{number}" for number in range(4, 11)),
)
_TYPES = {
    Cause.CAPTURE: "Settled",
    Cause.CAPTURE_FAILED: "CaptureFailed",
    Cause.REFUND: "Refunded",
    Cause.REFUND_FAILED: "RefundFailed",
    Cause.REFUND_REVERSED: "RefundedReversed",
    Cause.CHARGEBACK: "Chargeback",
    Cause.CHARGEBACK_REVERSED: "ChargebackReversed",
    Cause.SECOND_CHARGEBACK: "SecondChargeback",
}


class Batches:
    """Settlement batches. A negative balance is carried into the next batch in its currency."""

    def __init__(self, account: Account, origin: str) -> None:
        self._origin = origin
        # By merchant account and file name: the batch's report for all accounts.
        self._reports: dict[tuple[str, str], str] = {}
        self._account = account
        self._number = 0
        # By merchant account and currency: the batch it came from, and the negative balance.
        self._debts: dict[tuple[str, str], tuple[int, int]] = {}

    def settle(self) -> str:
        batch = self._account.books.close_batch()
        self._number += bool(batch)
        shared = {"Company Account": COMPANY, "Batch Number": self._number}
        report = write_csv(_COLUMNS, (shared | row for row in self._rows(batch)))
        name = f"settlement_detail_report_batch_{self._number}.csv"
        for merchant in dict.fromkeys(each.charge.merchant_account or "" for each in batch):
            self._reports[merchant, name] = report
            self._announce(merchant, name)
        return report

    def download(self, merchant: str, name: str) -> str | None:
        """Each merchant account has a file of its own."""
        if (report := self._reports.get((merchant, name))) is None:
            return None
        rows = csv.DictReader(io.StringIO(report))
        return write_csv(_COLUMNS, (row for row in rows if row["Merchant Account"] == merchant))

    def _announce(self, merchant: str, name: str) -> None:
        self._account.publish(
            {
                "amount": {"currency": "EUR", "value": 0},
                "eventCode": "REPORT_AVAILABLE",
                "merchantAccountCode": merchant,
                "merchantReference": "",
                "pspReference": name,
                "reason": f"{self._origin}{DOWNLOADS}{merchant}/{name}",
                "success": "true",
            }
        )

    def _rows(self, batch: list[Movement]) -> Iterator[Json]:
        totals: Counter[tuple[str, str]] = Counter()
        for movement in batch:
            merchant = movement.charge.merchant_account or ""
            totals[merchant, movement.settled.currency] += movement.net
            yield _movement_row(movement)
        for (merchant, currency), total in totals.items():
            yield from self._closing_rows(merchant, currency, total)

    def _closing_rows(self, merchant: str, currency: str, total: int) -> Iterator[Json]:
        world = self._account.world

        def transfer(net: int, direction: str) -> Json:
            row = _row("Balancetransfer", merchant, world.now(), currency, net)
            return row | {"Modification Merchant Reference": f"Balancetransfer {direction}"}

        origin, debt = self._debts.pop((merchant, currency), (0, 0))
        if debt:
            yield transfer(debt, f"from batch {origin}")
        total += debt
        if total < 0:
            self._debts[merchant, currency] = (self._number, total)
            yield transfer(-total, f"to batch {self._number + 1}")
        elif total > 0:
            statement = f"TX{world.random.randrange(10**9, 10**10)}XT batch {self._number}"
            self._account.books.pay_out("Adyen N.V.", f"{statement}, {merchant}", currency, total)
            row = _row("MerchantPayout", merchant, world.now(), currency, -total)
            yield row | {"Modification Reference": f"{statement}, {merchant}"}


def _movement_row(movement: Movement) -> Json:
    charge, exponent = movement.charge, EXPONENTS[movement.charge.currency]
    merchant = charge.merchant_account or ""
    automatic = "<auto>" if movement.cause is Cause.CAPTURE else None
    gross_column = "Gross Credit (GC)" if movement.gross > 0 else "Gross Debit (GC)"
    currency, _, fee, rate = movement.settled
    return _row(_TYPES[movement.cause], merchant, movement.created, currency, movement.net) | {
        "Psp Reference": charge.id,
        "Merchant Reference": as_text(charge.reference),
        "Payment Method": brand(charge),
        "Modification Reference": movement.source_id,
        "Gross Currency": charge.currency,
        gross_column: major_units(abs(movement.gross), exponent),
        "Exchange Rate": f"{rate.scaleb(exponent - EXPONENTS[currency]):f}" if rate else 1,
        "Commission (NC)": major_units(fee, EXPONENTS[currency]) if fee else None,
        "Payment Method Variant": brand(charge)
        + "standardcredit" * (charge.token.method == "card"),
        "Modification Merchant Reference": as_text(movement.reference) or automatic,
    }


def _row(row_type: str, merchant: str, created: float, currency: str, net: int) -> Json:
    time = local_time(created)
    net_column = "Net Credit (NC)" if net >= 0 else "Net Debit (NC)"
    return {
        "Merchant Account": merchant,
        "Creation Date": f"{time:%Y-%m-%d %H:%M:%S}",
        "TimeZone": time.tzname(),
        "Type": row_type,
        "Net Currency": currency,
        net_column: major_units(abs(net), EXPONENTS[currency]),
    }
