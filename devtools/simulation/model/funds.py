"""The funds rule, worked out from the journal: nothing overdraws, nothing covered is refused."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from devtools.simulation.model import books, losses, shares
from devtools.simulation.model.evidence import Call, Evidence, Merchant, Violation
from devtools.simulation.model.log import Entry, events, owed
from devtools.simulation.model.reserves import RollingReserve

_ON_REQUEST = (
    *("refund_requested", "share_refund", "payout_requested", "reserve_held"),
    *("transfer_sent", "platform_debit", "platform_credit_reversed"),
)


def _of_payment(journal: Sequence[Entry], payment_id: str | None) -> list[Entry]:
    return [entry for entry in journal if payment_id and entry.payment_id == payment_id]


def _floors(journal: Sequence[Entry], currency: str, payment_id: str | None) -> dict[str, int]:
    """The balances that no request may take below zero."""
    return {
        "available": owed(journal, currency, "available"),
        "its funds in all": owed(journal, currency, "pending", "held", "available"),
        "its payment's pending": owed(_of_payment(journal, payment_id), currency, "pending"),
    }


def check(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    requested = books.within_funds(evidence)
    requested |= _collected_for(requested, evidence)
    yield from _refused_by_sellers(evidence, entries)
    for entry in entries:
        if entry.kind in _ON_REQUEST and entry.source in requested:
            yield from _overdrawn(entry, _before(entries, entry.book, entry.sequence))
    currencies = {
        each["id"]: each["currency"] for m in evidence.merchants.values() for each in m.payouts
    }
    for row, batched in events(evidence.log, "payout.batched.v1"):
        if evidence.loss and batched["beneficiary"] == "unknown":
            # It came back from the bank's file, so it had been paid already.
            continue
        journal = _before(entries, row["book"], row["sequence"])
        for name, amount in _floors(journal, currencies[row["stream"]], None).items():
            if amount < 0:
                yield Violation("P3", f"{row['stream']} was batched with {name} at {amount}")


def _collected_for(refunds: set[str], evidence: Evidence) -> set[str]:
    """Sellers' parts of these refunds. A part that is taken again has already been paid out."""
    lost = events(evidence.loss.rows if evidence.loss else (), "share.changed.v1")
    seen = {(row["book"], change["step"].get("refund_id")) for row, change in lost}
    sources = set()
    for source, step in shares.collections(evidence).items():
        part = source.split(":")[1], step["refund_id"]
        if step["refund_id"] in refunds and part not in seen:
            sources.add(source)
        seen.add(part)
    return sources


def _refused_by_sellers(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    """A refusal that was lost is recorded again as it was, whatever the funds are by then."""
    opened = {row["stream"]: share for row, share in events(evidence.log, "share.opened.v1")}
    lost = losses.changed_in(evidence.loss)
    for row, change in events(evidence.log, "share.changed.v1"):
        if change.get("refused") and row["stream"] not in lost:
            share, journal = opened[row["stream"]], _before(entries, row["book"], row["sequence"])
            merchant, needed = evidence.merchants[row["book"]], -change["step"]["amount"]
            if needed <= _limit(merchant, journal, share["currency"], share["payment_id"]):
                yield Violation("answers", f"{row['stream']} refused {needed}, which it had")


def _before(entries: Sequence[Entry], book: str, sequence: int) -> list[Entry]:
    return [entry for entry in entries if entry.book == book and entry.sequence < sequence]


def _overdrawn(entry: Entry, journal: Sequence[Entry]) -> Iterator[Violation]:
    currency = entry.postings[0][1]
    # What a refund takes from its payment's held money passes through the available balance.
    own = _of_payment(journal, entry.payment_id)
    drawn = [x for x in own if (x.kind, x.recorded_at) == ("reserve_drawn", entry.recorded_at)]
    before = _floors([x for x in journal if x not in drawn], currency, entry.payment_id)
    for name, amount in _floors([*journal, entry], currency, entry.payment_id).items():
        if amount < min(0, before[name]):
            yield Violation("P3", f"{entry.source} took {name} to {amount} {currency}")


def drawn_from_available(entries: Sequence[Entry], share: shares.Share, requested: set[str]) -> int:
    """What an unsettled payment's refunds needed beyond its pending money, and have not returned.

    Only the refunds' sizes are read from the journal, not the accounts that they were taken from.
    """
    pending = drawn = 0
    voided = {entry.source for entry in entries if entry.kind == "share_voided"}
    for entry in entries:
        if entry.payment_id == share.payment_id and entry.source not in voided:
            change = owed([entry], share.currency, "pending", "available")
            beyond = 0
            if entry.kind in _ON_REQUEST and entry.source in requested:
                beyond = max(0, -change - max(0, pending))
            elif entry.kind.endswith("refund_released"):
                beyond = -min(drawn, max(0, change))
            pending, drawn = pending + change + beyond, drawn + beyond
    return drawn


def covers(merchant: Merchant, journal: Sequence[Entry], call: Call) -> bool:
    """Whether a book that has just these entries has the money for a request."""
    if call.kind != "refund":
        needed, currency = call.body["amount"], call.body["currency"]
    else:
        needed, currency = _refund_needs(merchant, _of_payment(journal, call.payment_id), call)
    payment_id = call.payment_id if call.kind == "refund" else None
    return bool(needed <= 0 or needed <= _limit(merchant, journal, currency, payment_id))


def _limit(
    merchant: Merchant, journal: Sequence[Entry], currency: str, payment_id: str | None
) -> int:
    """The most that a request may take. Only a refund has money of its own."""
    available, in_all, own = _floors(journal, currency, payment_id).values()
    reserve = RollingReserve(merchant.terms, currency)
    for entry in _of_payment(journal, payment_id):
        reserve.follow(entry)
    own += reserve.held(journal[-1].recorded_at) if journal else 0
    return min(max(0, own) + max(0, available), in_all)


def _refund_needs(merchant: Merchant, entries: Sequence[Entry], call: Call) -> tuple[int, str]:
    """Its amount, less the part of the fee that goes back with it."""
    (payment,) = (each for each in merchant.payments if each["id"] == call.payment_id)
    currency, amounts = payment["currency"], {r["id"]: r["amount"] for r in payment["refunds"]}
    if call.body.get("allow_negative"):
        return 0, currency
    if "splits" in payment or "multiple_captures" in payment:
        # The merchant's own part depends on what each share had left, and is at most this.
        return call.body.get("amount", payment["amount"]), currency
    sums: Counter[str] = Counter()
    for entry in entries:
        if entry.kind in ("capture", "capture_reversed"):
            sums["captured"] += books.receivable_in(entry)
        elif entry.kind in ("refund_requested", "refund_released"):
            sign = 1 if entry.kind == "refund_requested" else -1
            sums["refunds"] += sign * amounts.get(entry.source.partition("/")[0], 0)
        elif entry.kind.startswith("chargeback"):
            sums["disputed"] -= owed([entry], currency, "pending", "available")
    captured, refunds = sums["captured"], sums["refunds"]
    left = captured - refunds - max(0, sums["disputed"])
    amount = call.body.get("amount", left)
    if not 0 < amount <= left:
        # It would have been refused for its amount, so a lack of funds explains nothing.
        return 0, currency
    returned = partial(shares.fee_returned, merchant, shares.fee_on(merchant, captured), captured)
    return amount - (returned(refunds + amount) - returned(refunds)), currency
