"""Closing a batch into payouts, and the files in which Stripe reports them."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from devtools.sandbox.books import Movement
from devtools.sandbox.csv_files import as_text, write_csv
from devtools.sandbox.money import major_units
from devtools.sandbox.stripe import objects
from devtools.sandbox.stripe.account import Account
from devtools.sandbox.stripe.records import EXPONENTS, Payout, PayoutTransaction
from devtools.sandbox.wire import Json

_DEFAULT = (
    "balance_transaction_id",
    "created",
    "available_on",
    "currency",
    "gross",
    "fee",
    "net",
    "reporting_category",
    "description",
)
COLUMNS = {
    "itemized": (
        *_DEFAULT,
        "automatic_payout_id",
        "automatic_payout_effective_at",
        "source_id",
        "charge_id",
        "payment_intent_id",
        "payment_metadata[payment_id]",
        "payment_metadata[reference]",
        "refund_metadata[reference]",
    ),
    "default": _DEFAULT,
    "balance_history": (
        "id",
        "Type",
        "Source",
        "Amount",
        "Fee",
        "Destination Platform Fee",
        "Destination Platform Fee Currency",
        "Net",
        "Currency",
        "Created (UTC)",
        "Available On (UTC)",
        "Description",
        "Customer Facing Amount",
        "Customer Facing Currency",
        "Transfer",
        "Transfer Date (UTC)",
        "Transfer Group",
        "payment_id (metadata)",
        "reference (metadata)",
    ),
}


def settle(account: Account, report_format: str) -> str:
    batch = account.books.close_batch()
    payouts = _pay_out(account, batch)
    rows: Iterator[Json]
    if report_format == "balance_history":
        rows = _history(account, batch, payouts)
    else:
        rows = (_itemized_row(each, payouts[each.settled.currency]) for each in batch)
    columns = COLUMNS[report_format]
    if report_format == "itemized" and any(each.converted for each in batch):
        columns += ("customer_facing_amount", "customer_facing_currency")
    return write_csv(columns, rows)


def _pay_out(account: Account, batch: list[Movement]) -> dict[str, Payout]:
    world = account.world
    totals: Counter[str] = Counter()
    for movement in batch:
        totals[movement.settled.currency] += movement.net
    payouts = {
        currency: Payout(world.new_id("po"), world.now(), currency, total, world.new_id("txn"))
        for currency, total in totals.items()
    }
    for movement in batch:
        account.transactions.label(movement.id, ("payout", payouts[movement.settled.currency].id))
    for payout in payouts.values():
        account.payouts.add(payout)
        account.transactions.add(
            PayoutTransaction(payout.transaction_id, payout.created, payout),
            ("source", payout.id),
            ("payout", payout.id),
            ("type", "payout"),
            ("currency", payout.currency.lower()),
        )
        account.books.pay_out("STRIPE", "STRIPE", payout.currency, payout.amount)
        account.emit("payout.paid", payout)
        account.emit("payout.reconciliation_completed", payout)
    return payouts


def _itemized_row(movement: Movement, payout: Payout) -> Json:
    charge, exponent = movement.charge, EXPONENTS[payout.currency]
    return {
        "balance_transaction_id": movement.id,
        "created": _time(movement.created, "seconds"),
        "available_on": _time(movement.available_at, "seconds"),
        "currency": payout.currency.lower(),
        "gross": major_units(movement.settled.gross, exponent),
        "fee": major_units(movement.settled.fee, exponent),
        "net": major_units(movement.net, exponent),
        "customer_facing_amount": major_units(movement.gross, EXPONENTS[charge.currency]),
        "customer_facing_currency": charge.currency.lower(),
        "reporting_category": objects.transaction_kind(movement)[1],
        "description": objects.description(movement),
        "automatic_payout_id": payout.id,
        "automatic_payout_effective_at": _time(payout.created, "seconds"),
        "source_id": movement.source_id,
        "charge_id": charge.id,
        "payment_intent_id": charge.intent_id,
        "payment_metadata[payment_id]": as_text(charge.metadata.get("payment_id")),
        "payment_metadata[reference]": as_text(charge.metadata.get("reference")),
        "refund_metadata[reference]": as_text(movement.reference),
    }


def _history(account: Account, batch: list[Movement], payouts: dict[str, Payout]) -> Iterator[Json]:
    """Newest first. A row shows its source's own metadata."""
    for payout in reversed(payouts.values()):
        yield _history_row(account.transactions[payout.transaction_id], payout)
    for movement in reversed(batch):
        source = account.charges.get(movement.source_id) or account.refunds.get(movement.source_id)
        row, currency = (
            _history_row(movement, payouts[movement.settled.currency]),
            movement.charge.currency,
        )
        row["Customer Facing Amount"] = major_units(movement.gross, EXPONENTS[currency])
        row["Customer Facing Currency"] = currency.lower()
        for key in ("payment_id", "reference"):
            row[f"{key} (metadata)"] = as_text(source.metadata.get(key)) if source else None
        yield row


def _history_row(entry: Movement | PayoutTransaction, payout: Payout) -> Json:
    transaction = objects.balance_transaction(entry, payout.created)
    exponent = EXPONENTS[payout.currency]
    return {
        "id": entry.id,
        "Type": transaction["type"],
        "Source": transaction["source"],
        "Amount": major_units(transaction["amount"], exponent),
        "Fee": major_units(transaction["fee"], exponent),
        "Net": major_units(transaction["net"], exponent),
        "Currency": transaction["currency"],
        "Created (UTC)": _time(entry.created, "minutes"),
        "Available On (UTC)": _time(transaction["available_on"], "minutes"),
        "Description": transaction["description"],
        "Transfer": payout.id,
        "Transfer Date (UTC)": _time(payout.created, "minutes"),
    }


def _time(moment: float, precision: str) -> str:
    return datetime.fromtimestamp(moment, UTC).replace(tzinfo=None).isoformat(" ", precision)
