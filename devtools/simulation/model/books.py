"""P3, and the balances: worked out from the payments alone, and again from the journal."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from devtools.simulation.model import shares, transfers
from devtools.simulation.model.evidence import Evidence, Json, Merchant, Violation
from devtools.simulation.model.log import Entry

Balances = dict[tuple[str, str], int]
"""What a merchant is owed, by part and currency, without the zeros."""

_PARTS = {f"merchant_{part}": part for part in ("pending", "available", "reserved", "held")}
_RECEIVABLE = "provider_receivable:"


def shown(rows: Iterable[Json]) -> Balances:
    parts = _PARTS.values()
    return {(part, row["currency"]): row[part] for row in rows for part in parts if row[part]}


def after(balances: Balances, entry: Entry) -> Balances:
    changed = dict(balances)
    for account, currency, amount in entry.postings:
        if part := _PARTS.get(account):
            changed[part, currency] = changed.get((part, currency), 0) - amount
    return {key: amount for key, amount in changed.items() if amount}


def receivable_in(entry: Entry) -> int:
    return sum(amount for account, _, amount in entry.postings if account.startswith(_RECEIVABLE))


def requested_by_merchants(evidence: Evidence) -> set[str]:
    """A refund made in the provider's dashboard has happened, so our limits do not apply."""
    return {
        call.answer["id"]
        for call in evidence.calls
        if call.acknowledged and call.kind in ("refund", "payout", "transfer", "reversal", "hold")
    }


def within_funds(evidence: Evidence) -> set[str]:
    """The requests that may not overdraw a merchant."""
    waived = (call for call in evidence.calls if call.body.get("allow_negative"))
    return requested_by_merchants(evidence) - {call.answer.get("id") for call in waived}


def check(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    journals: dict[str, Balances] = defaultdict(dict)
    requested = requested_by_merchants(evidence)
    for entry in entries:
        journals[entry.book] = after(journals[entry.book], entry)
        yield from _unbalanced(entry)
    for (kind, source), count in Counter((e.kind, e.source) for e in entries).items():
        if count > 1:
            yield Violation("P3", f"{source} has {count} entries of the kind {kind}")
    for name, merchant in evidence.merchants.items():
        if shown(merchant.balances) != journals[name]:
            detail = f"{name} is shown {shown(merchant.balances)}; its log gives {journals[name]}"
            yield Violation("P5", detail)
        yield from _refunds_within_captures(merchant, entries, requested)
        yield from _owed(evidence, name, _besides_sales(evidence, entries, name))
    yield from _receivables(evidence, entries)


def _unbalanced(entry: Entry) -> Iterator[Violation]:
    sums: Counter[str] = Counter()
    for _, currency, amount in entry.postings:
        sums[currency] += amount
    if any(sums.values()):
        yield Violation("P3", f"the {entry.kind} entry of {entry.source} sums to {dict(sums)}")


def _refunds_within_captures(
    merchant: Merchant, entries: Sequence[Entry], requested: set[str]
) -> Iterator[Violation]:
    """Checks refunds when each is accepted, counting pending ones whatever their outcome."""
    payments = {payment["id"]: payment for payment in merchant.payments}
    amounts = {r["id"]: r["amount"] for payment in merchant.payments for r in payment["refunds"]}
    captured: Counter[str] = Counter()
    refunds: Counter[str] = Counter()
    for entry in entries:
        name = entry.payment_id or ""
        if name not in payments:
            continue
        if entry.of_several and entry.kind in ("capture", "capture_reversed"):
            captured[name] += receivable_in(entry)
        elif entry.kind == "capture":
            captured[name] = receivable_in(entry)
        elif entry.kind == "refund_released":
            refunds[name] -= amounts.get(entry.source.partition("/")[0], 0)
        elif entry.kind == "refund_requested":
            refunds[name] += amounts.get(entry.source.partition("/")[0], 0)
            if entry.source in requested and refunds[name] > captured[name]:
                detail = f"{name} had refunds of {refunds[name]} on a capture of {captured[name]}"
                yield Violation("P3", detail)


def _besides_sales(evidence: Evidence, entries: Sequence[Entry], name: str) -> Counter[str]:
    """Transfers, and one fee for each dispute that has taken the merchant's money."""
    total = transfers.gains(evidence, name)
    disputes = {
        (entry.source.partition("/")[0], entry.postings[0][1])
        for entry in entries
        if (entry.book, entry.kind) == (name, "chargeback")
        if all(account != "suspense" for account, _, _ in entry.postings)
    }
    for _, currency in disputes:
        total[currency] -= evidence.merchants[name].terms.dispute_fee
    return total


def _owed(evidence: Evidence, name: str, total: Counter[str]) -> Iterator[Violation]:
    merchant = evidence.merchants[name]
    reserved: Counter[str] = Counter()
    for share in shares.shares_of(evidence, name):
        total[share.currency] += share.earned(merchant)
    for payment in merchant.payments:
        is_covered = shares.is_refunded_from_a_late_capture(evidence, payment)
        if payment["amount_refunded"] > payment["amount_captured"] and not is_covered:
            yield Violation("P3", f"more of {payment['id']} is refunded than was captured")
    for payout in merchant.payouts:
        total[payout["currency"]] -= payout["amount"] * (payout["status"] == "succeeded")
        reserved[payout["currency"]] += payout["amount"] * (payout["status"] == "pending")
    rows = {row["currency"]: row for row in merchant.balances}
    for currency in sorted({*total, *rows}):
        row = rows.get(currency, dict.fromkeys(_PARTS.values(), 0))
        has = sum(row[part] for part in _PARTS.values()), row["reserved"]
        if has != (due := (total[currency], reserved[currency])):
            detail = f"{name} has {has} {currency} in all and reserved, and should have {due}"
            yield Violation("answers", detail)


def _receivables(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    """Before any settlement, each provider owes what its own books say that it took in."""
    difference: Counter[tuple[str, str | None, str]] = Counter()
    for entry in entries:
        for account, currency, amount in entry.postings:
            if account.startswith(_RECEIVABLE) and entry.kind != "settlement":
                difference[account.removeprefix(_RECEIVABLE), entry.payment_id, currency] += amount
    for name, books in evidence.providers.items():
        for charge in books.charges:
            kept = charge["captured"] - charge["refunded"] - charge["charged_back"]
            difference[name, charge["payment_id"], charge["currency"]] -= kept
    for (name, payment_id, currency), amount in difference.items():
        if amount:
            detail = f"our journal and {name}'s books differ by {amount} {currency} on {payment_id}"
            yield Violation("P1", detail)
