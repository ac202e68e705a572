"""Reserves: the right part is held, nothing is freed before its time, and nothing is kept after."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from devtools.simulation.model.evidence import Evidence, Terms, Violation
from devtools.simulation.model.log import Entry, half_up, owed

_DAY = 86_400_000_000


@dataclass
class _Part:
    """What was withheld of one payment when it settled."""

    source: str
    amount: int
    due_at: int
    taken: int = 0
    """What has left the payment since then, and has not come back."""
    shared_at: int = 0


class RollingReserve:
    """What one book must hold in one currency. It reads no entry that moves a reserve."""

    def __init__(self, terms: Terms, currency: str) -> None:
        self._terms, self._currency = terms, currency
        self._parts: dict[str, _Part] = {}
        self._several: dict[str, list[_Part]] = defaultdict(list)
        self._drawn_on: set[str] = set()

    def held(self, now: int) -> int:
        """The least. Once money leaves a payment with several captures, only bounds are known."""
        whole = (
            x for name, own in self._several.items() if name not in self._drawn_on for x in own
        )
        parts = (part for part in (*self._parts.values(), *whole) if part.due_at > now)
        return sum(max(0, part.amount - max(0, part.taken)) for part in parts)

    def most(self, now: int) -> int:
        parts = (part for name in self._drawn_on for part in self._several[name])
        return self.held(now) + sum(part.amount for part in parts if part.due_at > now)

    def follow(self, entry: Entry) -> None:
        name, terms = entry.payment_id, self._terms
        if name is None or entry.kind.startswith(("reserve_", "dispute_fee")):
            return
        change = owed([entry], self._currency, "available")
        if entry.of_several and (entry.kind != "release" or change < 0):
            self._drawn_on |= {name} if change else set()
        elif entry.kind == "release":
            due_at = (entry.effective_at // _DAY + terms.reserve_days) * _DAY
            new = _Part(entry.source, half_up(max(0, change) * terms.reserve_percent, 100), due_at)
            if entry.of_several:
                self._several[name].append(new)
            else:
                self._parts[name] = new
        elif (
            entry.kind == "share_voided"
            and name in self._parts
            and entry.source == self._parts[name].source
        ):
            # After a loss, its payment no longer knows of the settlement.
            del self._parts[name]
        elif part := self._parts.get(name):
            # What sellers bear of a change is booked just before the change, and is one with it.
            earlier = part.taken if part.shared_at == entry.recorded_at else max(0, part.taken)
            part.taken = earlier - change
            # Their shares of a retried capture are booked just after it.
            is_joined = entry.kind.startswith("shares_") or entry.kind == "capture"
            part.shared_at = entry.recorded_at if is_joined else 0


def check(evidence: Evidence, entries: Sequence[Entry]) -> Iterator[Violation]:
    for name, merchant in evidence.merchants.items():
        for currency in (row["currency"] for row in merchant.balances):
            journal = [x for x in entries if x.book == name and x.postings[0][1] == currency]
            if any(account == "merchant_held" for x in journal for account, _, _ in x.postings):
                yield from _fixed(evidence, journal, currency)
            if merchant.terms.reserve_percent:
                yield from _rolling(merchant.terms, journal, currency, evidence.ended_at)


def _fixed_in(journal: Sequence[Entry]) -> set[str]:
    return {x.source for x in journal if x.kind == "reserve_held" and x.payment_id is None}


def _rolling(
    terms: Terms, journal: Sequence[Entry], currency: str, ended_at: int
) -> Iterator[Violation]:
    fixed, reserve, held = _fixed_in(journal), RollingReserve(terms, currency), 0
    for at, commit in groupby(journal, lambda entry: entry.recorded_at):
        for entry in commit:
            reserve.follow(entry)
            if entry.source.partition("/")[0] not in fixed:
                held += owed([entry], currency, "held")
        if held < reserve.held(at):
            detail = f"{entry.source} left {held} {currency} of {reserve.held(at)} in the reserve"
            yield Violation("P3", detail)
            return
    # A writer whose clock was ahead may have gone by a later time than the true one.
    now = max([ended_at, *(entry.recorded_at for entry in journal)])
    if not reserve.held(now) <= held <= reserve.most(ended_at):
        detail = f"{journal[0].book} has {held} {currency} in its rolling reserve"
        yield Violation("settles", f"{detail}, and should have {reserve.held(now)}")


def _fixed(evidence: Evidence, journal: Sequence[Entry], currency: str) -> Iterator[Violation]:
    """A fixed reserve frees what the platform has asked for, once for each key."""
    for name in sorted(_fixed_in(journal)):
        own = [x for x in journal if x.source.partition("/")[0] == name]
        whole, left = owed(own[:1], currency, "held"), owed(own, currency, "held")
        calls = [x for x in evidence.calls if x.kind == "release" and x.payment_id == name]
        certain: Counter[str | None] = Counter()
        possible: Counter[str | None] = Counter()
        for call in calls:
            amount = call.body.get("amount", whole)
            if call.acknowledged:
                certain[call.key] = amount
            if call.acknowledged or call.in_doubt:
                possible[call.key] = max(possible[call.key], amount)
        if not min(whole, certain.total()) <= whole - left <= min(whole, possible.total()):
            yield Violation("P3", f"{name} freed {whole - left} of {whole} for {dict(certain)}")
