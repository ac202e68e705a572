"""P6 and P8 by the bank's own books: each payout leaves it once, and each entry counts once."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from devtools.simulation.model.evidence import BankBooks, Evidence, Json, Violation
from devtools.simulation.model.log import Entry, events

_STAGES = {"accepted": "batched", "paid": "paid", "returned": "returned", "rejected": "failed"}


def check(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    if bank := evidence.bank:
        yield from _payouts(evidence, bank)
        if bank.is_imported:
            yield from _statements(evidence, bank, entries)


def _payouts_in(text: str) -> list[str]:
    return sorted({f"pyo_{each.lower()}" for each in re.findall(r"PO([0-9A-F]{32})", text)})


def _payouts(evidence: Evidence, bank: BankBooks) -> Iterator[Violation]:
    told = Counter(name for text in evidence.bank_files for name in _payouts_in(text))
    for name, count in told.items():
        if count > 1:
            yield Violation("P8", f"the bank was told to pay {name} {count} times")
    ours = {x["id"]: x for merchant in evidence.merchants.values() for x in merchant.payouts}
    due = {name: "failed" for text in bank.refused_files for name in _payouts_in(text)}
    for transfer in bank.transfers:
        (name,) = _payouts_in(transfer["text"])
        if name in due:
            yield Violation("P8", f"the bank has had two orders for {name}")
        due[name] = _STAGES[transfer["status"]]
        if name in ours and any(ours[name][x] != transfer[x] for x in ("amount", "currency")):
            yield Violation("P8", f"the bank was told to pay another amount for {name}")
    for name, stage in due.items():
        has = ours[name]["stage"] if name in ours else "missing"
        if has != stage and (bank.is_imported or has not in ("batched", "paid")):
            yield Violation("P8", f"{name} is {stage} by the bank's books, and {has} by ours")
    for name, payout in ours.items():
        is_sent = payout["stage"] == "batched" and evidence.all_exported
        if name not in due and (is_sent or payout["stage"] in ("paid", "returned")):
            yield Violation("P8", f"{name} is {payout['stage']}, and the bank has never had it")
    for row, mark in events(evidence.log, "payout.marked.v1"):
        if mark["outcome"] == "failed" and due.get(row["stream"], "failed") != "failed":
            yield Violation("P8", f"{row['stream']} was given back, and the bank has paid it")


def _statements(
    evidence: Evidence, bank: BankBooks, entries: Sequence[Entry]
) -> Iterator[Violation]:
    claims = (claim["facts"] for _, claim in events(evidence.log, "bank_entry.claimed.v1"))
    ours = Counter((each["amount"], each["currency"]) for each in claims)
    theirs = Counter((each["amount"], each["currency"]) for each in bank.entries)
    for amount, currency in theirs - ours:
        yield Violation("P6", f"the bank's entry of {amount} {currency} was dropped")
    for amount, currency in ours - theirs:
        yield Violation("P6", f"an entry of {amount} {currency} counts more often than it was made")
    booked: Counter[tuple[str, str]] = Counter()
    for entry in entries:
        for account, currency, amount in entry.postings:
            booked[account.partition(":")[0], currency] += amount
    for currency, balance in bank.balances.items():
        own = [each for each in bank.entries if each["currency"] == currency]
        # The cash book may have a provider's payout, and also the credit that is not tied to it.
        twice = sum(
            abs(case["amount"])
            for case in evidence.open_cases
            if case["kind"] == "unmatched_bank_entry" and case["currency"] == currency
            if _has_a_twin(case, bank)
        )
        if abs((cash := booked["bank", currency]) - balance) > twice:
            yield Violation("P6", f"the bank has {balance} {currency}, and the cash book {cash}")
        costs = sum(x["charge"] - x["amount"] * (x["kind"] == "fee") for x in own)
        if (fees := booked["bank_fees", currency]) != costs:
            yield Violation("P6", f"the bank took {costs} {currency} in fees, and {fees} is booked")


def _like(case: Json, bank: BankBooks) -> list[Json]:
    wanted = case["amount"], case["currency"]
    return [each for each in bank.entries if (each["amount"], each["currency"]) == wanted]


def _has_a_twin(case: Json, bank: BankBooks) -> bool:
    """Stripe's payouts have no reference, so two of one amount cannot be told apart."""
    return sum(each["party"] == "STRIPE" for each in _like(case, bank)) > 1


def needs_a_person(case: Json, evidence: Evidence) -> bool:
    if (bank := evidence.bank) is None:
        return False
    if case["kind"] == "payout_file_duplicate":
        return bank.repeated_files > 0
    if case["kind"] not in ("unmatched_bank_entry", "missing_from_bank"):
        return False
    return _has_a_twin(case, bank) or any(x["party"] == "A Stranger" for x in _like(case, bank))
