"""Stripe's itemized reports and its Dashboard's balance history: two views of the same rows."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime, tzinfo
from functools import cached_property, lru_cache, partial
from itertools import islice

from domain.core.money import EXPONENTS
from domain.core.values import Instant, to_instant
from domain.settlement.lines import Line, LineKind
from reconciliation.readers import zones
from reconciliation.readers.cells import Cells, imbalance
from reconciliation.readers.errors import RowError
from reconciliation.readers.layouts import Layout, needed, optional

_IN_BOTH: Mapping[str, LineKind] = {
    "charge": "capture",
    "refund_failure": "refund_reversal",
    "payout": "payout",
    "payout_minimum_balance_hold": "reserve",
    "payout_minimum_balance_release": "reserve",
    "payment_network_reserve_hold": "reserve",
    "payment_network_reserve_release": "reserve",
    "topup": "transfer",
    "topup_reversal": "transfer",
    "advance": "transfer",
    "advance_funding": "transfer",
    "connect_collection_transfer": "transfer",
}

ITEMIZED = Layout(
    format="stripe_itemized",
    title="a Stripe itemized report",
    protocol="stripe",
    columns={
        "id": needed("id", "balance_transaction_id"),
        "type": needed("type", "reporting_category"),
        "currency": needed("code", "currency"),
        "gross": needed("number", "gross"),
        "fee": needed("number", "fee"),
        "net": needed("number", "net"),
        "presented": optional("number", "customer_facing_amount"),
        "presented_in": optional("code", "customer_facing_currency"),
        "source": optional("id", "source_id"),
        "intent": optional("id", "payment_intent_id"),
        "charge": optional("id", "charge_id"),
        "reference": optional("id", "payment_metadata[reference]"),
        "refund_reference": optional("id", "refund_metadata[reference]"),
        "payment_id": optional("id", "payment_metadata[payment_id]"),
        "payout": optional("id", "automatic_payout_id"),
        "payout_date": optional(
            "date", "automatic_payout_effective_at_utc", "automatic_payout_effective_at"
        ),
        "account": optional("id", "connected_account"),
        "created": optional("date", "created_utc", "created"),
        "available": optional("date", "available_on_utc", "available_on"),
    },
    kinds={
        **_IN_BOTH,
        "charge_failure": "capture_reversal",
        "partial_capture_reversal": "partial_capture_reversal",
        "refund": "refund",
        "dispute": "chargeback",
        "dispute_reversal": "chargeback_reversal",
        "fee": "fee",
        "tax": "fee",
        "network_cost": "fee",
        "payout_reversal": "payout_reversal",
        "risk_reserved_funds": "reserve",
        "connect_reserved_funds": "reserve",
        "transfer": "transfer",
        "transfer_reversal": "transfer",
        "other_adjustment": "adjustment",
    },
    # The itemized Payouts report has all the needed columns, and shows payouts as positive.
    foreign=("payout_status", "payout_expected_arrival_date", "payout_type"),
)

BALANCE_HISTORY = Layout(
    format="stripe_balance_history",
    title="a Stripe balance history",
    protocol="stripe",
    columns={
        "id": needed("id", "id"),
        "type": needed("type", "Type"),
        "currency": needed("code", "Currency"),
        "gross": needed("number", "Amount"),
        "fee": needed("number", "Fee"),
        "net": needed("number", "Net"),
        "presented": optional("number", "Customer Facing Amount"),
        "presented_in": optional("code", "Customer Facing Currency"),
        "source": optional("id", "Source"),
        "intent": optional("id"),
        "charge": optional("id"),
        "reference": optional("id", "reference (metadata)"),
        "refund_reference": optional("id"),
        "payment_id": optional("id", "payment_id (metadata)"),
        "payout": optional("id", "Transfer"),
        "payout_date": optional("date", "Transfer Date (UTC)", "Transfer Date"),
        "account": optional("id"),
        "created": optional("date", "Created (UTC)", "Created"),
        "available": optional("date", "Available On (UTC)", "Available On"),
    },
    kinds={
        **_IN_BOTH,
        "payment": "capture",
        "validation": "capture",
        "payment_failure_refund": "capture_reversal",
        "refund": "refund_or_partial_capture_reversal",
        "payment_refund": "refund",
        "stripe_fee": "fee",
        "stripe_fx_fee": "fee",
        "tax_fee": "fee",
        "payout_cancel": "payout_reversal",
        "payout_failure": "payout_reversal",
        "reserved_funds": "reserve",
        "reserve_transaction": "reserve",
        # Each of these has had several meanings. `_kind_from_source` decides some rows.
        "adjustment": "unknown",
        "transfer": "unknown",
    },
)

_CHARGE = ("ch_", "py_")
_REFUND = ("re_", "pyr_")
_DISPUTE = ("dp_", "du_")
_ROWS_THAT_SHOW_THE_ZONE = 1_000


class StripeReader:
    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._heading = lru_cache(maxsize=1024)(partial(_read_heading, cells))
        self._kinds = cells.table.header.layout.kinds
        self._is_history = cells.table.header.layout is BALANCE_HISTORY

    def line(self, number: int, row: Sequence[str]) -> Line:
        cells = self._cells
        # fmt: off
        (
            id_cell, type_cell, currency_cell, gross_cell, fee_cell, net_cell,
            presented_cell, presented_in, source_cell, intent_cell, charge_cell,
            reference_cell, refund_cell, payment_id,
            payout_cell, payout_date_cell, account_cell, created, available,
        ) = row
        # fmt: on
        row_type, currency, payout, payout_date, account = self._heading(
            type_cell, currency_cell, payout_cell, payout_date_cell, account_cell
        )
        key = self._key(id_cell)
        if not (gross_cell and net_cell):
            raise RowError(f"{cells.name('net' if gross_cell else 'gross')} is empty")
        gross = cells.amount(gross_cell, currency, "gross")
        fee = cells.amount(fee_cell, currency, "fee")
        net = cells.amount(net_cell, currency, "net")

        presented = presented_currency = None
        if presented_cell and presented_in.upper() in EXPONENTS:
            presented_currency = presented_in.upper()
            presented = abs(cells.amount(presented_cell, presented_currency, "presented"))
            presented = -presented if gross < 0 else presented

        source = cells.identifier(source_cell, "source") if source_cell else None
        intent = cells.identifier(intent_cell, "intent") if intent_cell else None
        charge = cells.identifier(charge_cell, "charge") if charge_cell else None
        reference = cells.reference(reference_cell, "reference") if reference_cell else None
        refund_reference = cells.reference(refund_cell, "refund_reference") if refund_cell else None

        kind = self._kinds.get(row_type, "unknown")
        if source:
            if self._is_history:
                kind = _kind_from_source(row_type, source, payout, gross) or kind
                if source.startswith(_REFUND):
                    # This export shows the metadata of the row's source, whatever that is.
                    reference, refund_reference = None, reference
            if source.startswith(_CHARGE):
                charge = charge or source
                if kind != "capture":
                    # Old exports name the charge as the source of its refunds and disputes.
                    source = None

        if cells.options.on_available and (available_at := self._instant(available)):
            cells.options.on_available(key, available_at)
        return Line(
            key,
            number,
            row_type,
            kind,
            currency,
            gross,
            fee,
            net,
            presented,
            presented_currency,
            approval_ref=intent or charge,
            provider_ref=source,
            aliases=(key, charge) if charge else (key,),
            reference=reference,
            operation_reference=refund_reference,
            payment_id=cells.reference(payment_id, "payment_id") if payment_id else None,
            batch=payout,
            payout_date=payout_date,
            account=account,
            date=cells.day_in_books(created, "created", self._zone),
            problem=imbalance(gross, fee, net, currency),
        )

    def _instant(self, available: str) -> Instant | None:
        cells = self._cells
        if (day := cells.date(available, "available")) is None:
            return None
        found = cells.local_time(available, "available")
        local = found[0] if found else datetime.fromisoformat(day)
        zone = None if "utc" in cells.name("available").lower() else self._zone
        return to_instant(local.replace(tzinfo=zone or UTC))

    @cached_property
    def _zone(self) -> tzinfo | None:
        """Return the zone of the time at which Stripe booked a row. The default is UTC."""
        cells = self._cells
        if cells.options.books_zone is None or "utc" in cells.name("created").lower():
            return UTC
        if cells.options.file_zone or "utc" in cells.name("available").lower():
            return cells.options.file_zone or UTC
        return zones.showing_midnights(self._availability(), cells.options.books_zone)

    def _availability(self) -> list[datetime]:
        """Money that is not available at once becomes so at midnight UTC."""
        cells, defect, times = self._cells, self._cells.defect, []
        with closing(cells.table.rows()) as rows, suppress(RowError):
            for _, (*_, created, available) in islice(rows, _ROWS_THAT_SHOW_THE_ZONE):
                made = cells.local_time(created, "created")
                due = cells.local_time(available, "available")
                if made and due and made[0].time() != due[0].time():
                    times.append(due[0])
        # A bad cell is reported with its own line, when that is reached.
        cells.defect = defect
        return times

    def _key(self, text: str) -> str:
        cells = self._cells
        key = cells.identifier(text, "id") or ""
        if not key:
            # This raises if the cell is empty. Any other bad value has already been flagged.
            cells.word(cells.unrounded(text, "id"), "id")
        if not key.startswith("txn_") and key.lower().startswith("txn_"):
            cells.flag(key, "id", "has had its letter case changed, which makes it another id")
        return key


def _kind_from_source(
    row_type: str, source: str, payout: str | None, gross: int
) -> LineKind | None:
    if row_type == "adjustment" and source.startswith(_DISPUTE) and gross:
        return "chargeback" if gross < 0 else "chargeback_reversal"
    # Payouts were once called transfers. Only a payout names itself as its own payout.
    if row_type == "transfer" and source == payout:
        return "payout"
    return None


def _read_heading(
    cells: Cells, row_type: str, currency: str, payout: str, payout_date: str, account: str
) -> tuple[str, str, str | None, str | None, str | None]:
    """The cells that many rows have in common."""
    return (
        cells.word(row_type, "type").lower(),
        cells.currency(currency, "currency"),
        cells.identifier(payout, "payout"),
        cells.date(payout_date, "payout_date"),
        cells.identifier(account, "account"),
    )
