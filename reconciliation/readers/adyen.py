"""Adyen's settlement details report. Its rows have no id, so a key is made from their facts."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from hashlib import blake2b
from operator import itemgetter
from unicodedata import normalize
from zoneinfo import ZoneInfo

from domain.core.money import EXPONENTS, share
from domain.settlement.lines import Line, LineKind
from reconciliation.readers.cells import MAX_LINE_AMOUNT, Cells, imbalance
from reconciliation.readers.errors import RowError, SettlementFileError, quoted
from reconciliation.readers.layouts import Layout, needed, optional
from reconciliation.readers.numbers import SPREADSHEET_DIGITS, in_minor_units

SETTLEMENT_DETAILS = Layout(
    format="adyen_settlement_details",
    title="an Adyen settlement details report",
    protocol="adyen",
    columns={
        "account": needed("id", "Merchant Account"),
        "batch": needed("id", "Batch Number"),
        "type": needed("type", "Type"),
        "payment": needed("id", "Psp Reference"),
        "modification": needed("id", "Modification Reference"),
        "reference": optional("id", "Merchant Reference"),
        "modification_reference": optional("id", "Modification Merchant Reference"),
        "dispute": optional("id", "Dispute Reference"),
        "created": optional("date", "Creation Date", "Creation Date (AMS)"),
        "zone": optional("code", "TimeZone"),
        "booked": optional("date", "Booking Date", "Booking Date (AMS)"),
        "booked_zone": optional("code", "Booking Date TimeZone"),
        "currency": needed("code", "Net Currency"),
        "net_debit": needed("number", "Net Debit (NC)"),
        "net_credit": needed("number", "Net Credit (NC)"),
        "gross_currency": needed("code", "Gross Currency"),
        "gross_debit": needed("number", "Gross Debit (GC)"),
        "gross_credit": needed("number", "Gross Credit (GC)"),
        "rate": optional("number", "Exchange Rate"),
        "all_fees": optional("number", "Payment Fees (NC)"),
        "commission": optional("number", "Commission (NC)"),
        "markup": optional("number", "Markup (NC)"),
        "scheme_fees": optional("number", "Scheme Fees (NC)"),
        "interchange": optional("number", "Interchange (NC)"),
    },
    kinds={
        "settled": "capture",
        "capturefailed": "capture_reversal",
        "settledreversed": "capture_reversal",
        "refunded": "refund",
        "refundedreversed": "refund_reversal",
        "refundfailed": "refund_reversal",
        "refundnotcleared": "refund_reversal",
        "refundnotprocessed": "refund_reversal",
        "chargeback": "chargeback",
        "secondchargeback": "chargeback",
        "chargebackreversed": "chargeback_reversal",
        "fee": "fee",
        "misccosts": "fee",
        "paymentcost": "fee",
        "invoicededuction": "fee",
        "authorisationschemefee": "fee",
        "merchantpayout": "payout",
        "bankinstructionreturned": "payout_reversal",
        "depositcorrection": "reserve",
        "reserveadjustment": "reserve",
        "balancetransfer": "transfer",
        "merchantpayin": "transfer",
        "merchantpayinreversed": "transfer",
        "matchedstatement": "transfer",
        "manualcorrected": "adjustment",
    },
)

_FEES = ("commission", "markup", "scheme_fees", "interchange")

# Adyen's own sample puts a capture's gross under Debit, so a payment's rows take their sign here.
_DIRECTIONS: Mapping[LineKind, int] = {
    "capture": 1,
    "capture_reversal": -1,
    "refund": -1,
    "refund_reversal": 1,
    "chargeback": -1,
    "chargeback_reversal": 1,
}

# With this many references, the chance that all of them end in 0 is one in 100,000.
_ZEROS_THAT_PROVE_ROUNDING = 5

_AMSTERDAM = ZoneInfo("Europe/Amsterdam")

_NOT_ALPHANUMERIC = re.compile(r"[^A-Za-z0-9]")
_BANK_TEXT = re.compile(r"TX\d{1,30}XT", re.ASCII)


class AdyenReader:
    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._occurrences: dict[bytes, int] = {}
        self._heading = lru_cache(maxsize=1024)(partial(_read_heading, cells))
        present = cells.table.header.positions
        self._absent_fees = [field for field in _FEES if field not in present]
        self._in_amsterdam = {f for f in ("created", "booked") if cells.name(f).endswith("(AMS)")}
        # Payment Fees is the sum of the other four, so it stands in for them and never joins them.
        self._use_fee_total = bool(self._absent_fees) and "all_fees" in present

    def line(self, number: int, row: Sequence[str]) -> Line:
        return self._line(number, row, "")

    def _line(self, number: int, row: Sequence[str], more_facts: str) -> Line:
        cells = self._cells
        # fmt: off
        (
            account_cell, batch_cell, type_cell, payment_cell, modification_cell,
            reference, modification_reference, dispute_cell, created, zone, booked, booked_zone,
            currency_cell, net_debit, net_credit,
            gross_currency, gross_debit, gross_credit, rate, all_fees, *fees,
        ) = row
        # fmt: on
        account, batch, row_type, currency, kind = self._heading(
            account_cell, batch_cell, type_cell, currency_cell
        )
        direction = _DIRECTIONS.get(kind)

        amount = cells.amount
        net = amount(net_credit, currency, "net_credit")
        if net_debit:
            debit = amount(net_debit, currency, "net_debit")
            if debit < 0:
                name = cells.name("net_debit")
                raise RowError(f"{name} {quoted(net_debit)} has a sign, so its side is unclear")
            net -= debit
        fee = 0
        if self._use_fee_total:
            fee = amount(all_fees, currency, "all_fees")
        else:
            for field, text in zip(_FEES, fees, strict=True):
                if text:
                    fee += amount(text, currency, field)

        gross, presented, presented_in = self._gross(
            gross_currency.upper(), gross_debit, gross_credit, rate, direction, currency, net + fee
        )
        problem = imbalance(gross, fee, net, currency)
        if problem and self._absent_fees and not self._use_fee_total:
            names = ", ".join(map(cells.name, self._absent_fees))
            cells.defect = cells.defect or f"{problem}, and fee columns are missing: {names}"

        payment = self._psp_reference(payment_cell, "payment")
        if direction:
            if not payment:
                cells.defect = cells.defect or f"{cells.name('payment')} is empty"
            provider_ref = self._psp_reference(modification_cell, "modification")
            modification = provider_ref or ""
        else:
            # These rows hold free text here. For a payout, keep the part that the bank's statement
            # repeats.
            text = cells.unrounded(modification_cell, "modification")
            modification = letters_and_digits(text)
            bank_text = _BANK_TEXT.match(text)
            provider_ref = bank_text[0] if bank_text else None
        if modification_reference == "<auto>":
            modification_reference = ""
        dispute = self._psp_reference(dispute_cell, "dispute") if dispute_cell else None

        if booked:
            day = self._day(booked, "booked", booked_zone or zone)
        else:
            day = self._day(created, "created", zone)
            # On a payment's row, this date is when the payment was made, maybe months earlier.
            if (payment or direction) and (closed := self._closing_days.get((account, batch))):
                day = max(day or closed, closed)

        # The key uses only required columns and no time, because the rest vary with report
        # settings.
        facts = (
            f"{account}\n{batch}\n{currency}\n{row_type}\n{net}\n{payment or ''}\n{modification}"
        )
        return Line(
            self._key(facts + more_facts),
            number,
            row_type,
            kind,
            currency,
            gross,
            fee,
            net,
            presented,
            presented_in,
            approval_ref=payment,
            provider_ref=provider_ref,
            aliases=(dispute,) if dispute else (),
            reference=cells.reference(reference, "reference"),
            operation_reference=cells.reference(modification_reference, "modification_reference"),
            batch=batch,
            account=account,
            date=day,
            problem=problem,
        )

    def _day(self, text: str, field: str, zone: str) -> str | None:
        return self._cells.day_in_books(
            text, field, _AMSTERDAM if field in self._in_amsterdam else zone
        )

    @cached_property
    def _closing_days(self) -> dict[tuple[str, str], str]:
        """By account and batch: when it was paid out, or its balance carried to the next one."""
        cells, defect = self._cells, self._cells.defect
        fields = ("type", "modification_reference", "created", "zone", "account", "batch")
        order = list(cells.table.header.layout.columns)
        pick = itemgetter(*map(order.index, fields))
        days: dict[tuple[str, str], str] = {}
        # A bad row is reported with its own line, when that is reached.
        with closing(cells.table.rows()) as rows, suppress(RowError, SettlementFileError):
            for _, row in rows:
                row_type, note, created, zone, account, batch = pick(row)
                is_carried = row_type.lower() == "balancetransfer" and "from" not in note.lower()
                if is_carried or row_type.lower() == "merchantpayout":
                    key = str(account), _batch(cells, batch)
                    days[key] = max(days.get(key, ""), self._day(created, "created", zone) or "")
        cells.defect = defect
        return days

    def _key(self, facts: str) -> str:
        """Keys are stored in the log, so changing this would book every earlier line again."""
        digest = blake2b(facts.lower().encode(), digest_size=16).digest()
        occurrence = self._occurrences[digest] = self._occurrences.get(digest, 0) + 1
        return f"{digest.hex()}.{occurrence}"

    def _gross(
        self,
        presented_in: str,
        debit: str,
        credit: str,
        rate: str,
        direction: int | None,
        currency: str,
        implied: int,
    ) -> tuple[int, int | None, str | None]:
        """The gross in the settlement currency, then the amount and currency of the transaction."""
        cells = self._cells
        if presented_in == currency:
            units = cells.amount(credit, currency, "gross_credit")
            units -= cells.amount(debit, currency, "gross_debit") if debit else 0
            units = direction * abs(units) if direction else units
            return (units, units, currency) if units or direction else (implied, None, None)

        value = cells.number(credit, presented_in, "gross_credit") if credit else Decimal(0)
        value -= cells.number(debit, presented_in, "gross_debit") if debit else 0
        if not value:
            # An account's own rows have a net alone. A payment's row is wrong without its gross.
            return 0 if direction else implied, None, None
        if not presented_in or not rate:
            raise RowError(f"{cells.name('rate' if presented_in else 'gross_currency')} is empty")
        value = direction * abs(value) if direction else value
        numerator, denominator = (abs(value) * cells.number(rate, None, "rate")).as_integer_ratio()
        gross = share(10 ** EXPONENTS[currency], numerator, denominator) * (-1 if value < 0 else 1)
        # Adyen converts at a finer rate than it prints, which can move the result by one unit.
        if abs(gross - implied) <= 1:
            gross = implied
        # A currency that ISO has withdrawn has no exponent here, and no payment of ours is in it.
        presented = None
        if presented_in in EXPONENTS:
            presented = in_minor_units(value, EXPONENTS[presented_in])
            if presented is None:
                raise RowError(f"the gross has more decimals than {presented_in}")
        if max(abs(gross), abs(presented or 0)) > MAX_LINE_AMOUNT:
            raise RowError("the gross is too large")
        return gross, presented, None if presented is None else presented_in

    def _psp_reference(self, text: str, field: str) -> str | None:
        found = self._cells.identifier(text, field)
        if found and found[-1] == "0" and _is_long_number(found) and self._last_digits_are_lost:
            self._cells.flag_rounded(found, field)
        return found

    @cached_property
    def _last_digits_are_lost(self) -> bool:
        """A spreadsheet keeps 15 digits of the 16, and may write the last as an innocent 0."""
        zeros: set[str] = set()
        for _, text in self._cells.table.survey("payment", "modification"):
            if _is_long_number(text):
                if text[-1] != "0":
                    return False
                if len(zeros) < _ZEROS_THAT_PROVE_ROUNDING:
                    zeros.add(text)
        return len(zeros) == _ZEROS_THAT_PROVE_ROUNDING


def letters_and_digits(text: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", normalize("NFKD", text))


def _is_long_number(text: str) -> bool:
    return len(text) > SPREADSHEET_DIGITS and text.isdigit()


def _read_heading(
    cells: Cells, account: str, batch: str, type_cell: str, currency: str
) -> tuple[str, str, str, str, LineKind]:
    """The cells that many rows have in common."""
    header = cells.table.header
    row_type = cells.word(type_cell, "type").lower()
    return (
        str(cells.word(account, "account")),
        _batch(cells, batch) if "batch" in header.positions else "",
        row_type,
        cells.currency(currency, "currency"),
        header.layout.kinds.get(row_type, "unknown"),
    )


def _batch(cells: Cells, text: str) -> str:
    # A spreadsheet may have given it decimals or grouped its digits.
    text = cells.word(cells.unrounded(text, "batch"), "batch")
    whole = re.fullmatch(r"(\d+|\d{1,3}(?:\W\d{3})+)(?:[.,]00?)?", text, re.ASCII)
    if whole:
        return str(int(re.sub(r"\D", "", whole[1])))
    return cells.identifier(text, "batch") or ""
