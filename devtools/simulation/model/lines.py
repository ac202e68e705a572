"""P6: the model reads the settlement files itself, and finds each of their lines in the journal."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devtools.simulation.model import bank, books, funds, losses, shares
from devtools.simulation.model.evidence import Evidence, Json, Violation
from devtools.simulation.model.log import Entry, events, owed

_CHARGEBACKS = ("chargeback", "share_chargeback")


class Line(NamedTuple):
    currency: str
    net: int
    captures: str | None
    """The charge whose capture it settles."""


def _read(files: Sequence[str]) -> list[Line]:
    lines: dict[object, Line] = {}
    copies: Counter[object] = Counter()
    rows = ((n, row) for n, text in enumerate(files) for row in csv.DictReader(text.splitlines()))
    for file, row in rows:
        if "Psp Reference" in row:
            # A retry under the same id repeats a line of its batch in all but the time.
            cells = tuple(cell for column, cell in row.items() if column != "Creation Date")
            copies[file, cells] += 1
            key: object = cells, copies[file, cells]
            net = _minor(row["Net Credit (NC)"]) - _minor(row["Net Debit (NC)"])
            line = Line(row["Net Currency"], net, row["Psp Reference"])
            kind = row["Type"]
        elif "Source" in row:
            key, kind = row["id"], row["Type"]
            line = Line(row["Currency"].upper(), _minor(row["Net"]), row["Source"])
        else:
            key, kind = row["balance_transaction_id"], row["reporting_category"]
            line = Line(row["currency"].upper(), _minor(row["net"]), row.get("source_id"))
        if key not in lines or line.captures:
            lines[key] = (
                line if kind in ("Settled", "charge", "payment") else line._replace(captures=None)
            )
    return list(lines.values())


def _minor(text: str) -> int:
    """The sandbox writes every decimal place of a currency."""
    return int(text.replace(".", "") or 0)


def check(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    booked: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for entry in entries:
        for account, currency, amount in entry.postings:
            if account.startswith("provider_settled:") and not entry.source.startswith("bat_"):
                booked[account.partition(":")[2]][entry.source.partition("/")[0], currency] += (
                    amount
                )
    opened = events(evidence.log, "line.claimed.v1") + events(evidence.log, "line.taken_over.v1")
    left = {row["stream"] for row, _ in events(evidence.log, "line.handover_finished.v1")}
    claims = Counter(claim["provider"] for row, claim in opened if row["stream"] not in left)
    settled: set[str] = set()
    in_part: set[str] = set()
    surplus = _surplus(evidence, entries)
    for name, provider in evidence.providers.items():
        lines = _read(provider.files)
        if claims[name] != len(lines):
            yield Violation("P6", f"{name}'s files have {len(lines)} lines, and we {claims[name]}")
        theirs = Counter((line.currency, line.net) for line in lines if line.net)
        ours = Counter((currency, net) for (_, currency), net in booked[name].items() if net)
        for currency, net in theirs - ours:
            yield Violation("P6", f"a line of {name} for {net} {currency} is not in the journal")
        for currency, net in ours - theirs:
            yield Violation("P6", f"{net} {currency} is booked as settled by {name} without a line")
        paid = Counter(line.captures for line in lines)
        for charge in provider.charges:
            made = len(charge.get("captures", ())) + charge.get("capture_failures", 0)
            if paid[charge["id"]] < made and (paid[charge["id"]] or charge.get("capture_failures")):
                in_part.add(charge["payment_id"])
            if charge["id"] in paid and charge["reference"] not in surplus:
                settled.add(charge["payment_id"])
    yield from _held(evidence, entries)
    yield from _released(evidence, entries, settled, in_part)


def _surplus(evidence: Evidence, entries: Sequence[Entry]) -> set[str]:
    """The references of charges whose payment kept another. Their lines release no money."""
    booked = {entry.source for entry in entries if entry.kind == "surplus_charge"}
    charges = [each for provider in evidence.providers.values() for each in provider.charges]
    kept = {x["payment_id"] for x in charges if x["captured"] and x["reference"] not in booked}
    return booked & {each["reference"] for each in charges if each["payment_id"] in kept}


def _held(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    held: Counter[str] = Counter()
    for entry in entries:
        for account, _, amount in entry.postings:
            if account.startswith("unmatched:"):
                held[entry.source.partition("/")[0]] += amount
    subjects = {case["subject"] for case in evidence.open_cases}
    for line, amount in held.items():
        if amount and line not in subjects:
            yield Violation("P6", f"{line} is neither matched nor an open case")
    for case in evidence.open_cases:
        # Every line is true and every provider answers again, so only a real loss is left.
        if not (
            _is_a_real_loss(case, evidence)
            or _is_refund_of_a_failed_part(case, evidence)
            or bank.needs_a_person(case, evidence)
            or losses.was_adopted_after_its_refund(case, evidence)
        ):
            yield Violation("settles", f"a case is open: {case['kind']}, {case['summary']}")


def _is_refund_of_a_failed_part(case: Json, evidence: Evidence) -> bool:
    is_of_kind: bool = case["kind"] == "refunded_without_capture"
    return is_of_kind and shares.is_overrefunded(evidence, case["payment_id"])


def _is_a_real_loss(case: Json, evidence: Evidence) -> bool:
    """A surplus charge was refunded and also charged back, and the case has just that amount."""
    return case["kind"] == "suspense_balance" and any(
        charge["reference"] == case["subject"]
        and case["amount"] == charge["captured"] - charge["refunded"] - charge["charged_back"] < 0
        for provider in evidence.providers.values()
        for charge in provider.charges
    )


def _released(
    evidence: Evidence, entries: Sequence[Entry], settled: set[str], in_part: set[str]
) -> Iterator[Violation]:
    collected = shares.collections(evidence)
    requested = books.within_funds(evidence)
    requested |= {source for source, step in collected.items() if step["kind"] == "collect"}
    for name, merchant in evidence.merchants.items():
        due: Counter[str] = Counter()
        journal = [entry for entry in entries if entry.book == name]
        for share in shares.shares_of(evidence, name):
            if share.parts is not None and share.payment_id in in_part:
                # Only some of its captures have settled, so only bounds are known.
                own = [entry for entry in journal if entry.payment_id == share.payment_id]
                pending = owed(own, share.currency, "pending")
                # A chargeback that was paid while all had settled is repaid to the pending balance,
                # if it is won or a seller takes it over while a later capture is unsettled.
                charged = [entry for entry in own if entry.kind in _CHARGEBACKS]
                most = share.captured - owed(charged, share.currency, "available")
                least = -share.refunded - share.disputed
                due[share.currency] += min(max(least, pending), most)
            elif share.payment_id not in settled:
                drawn = funds.drawn_from_available(journal, share, requested)
                due[share.currency] += share.earned(merchant) + drawn
        for row in merchant.balances:
            if row["pending"] != due[row["currency"]]:
                detail = f"{name} has {row['pending']} {row['currency']} pending"
                yield Violation("P6", f"{detail}, and no line for {due[row['currency']]}")
