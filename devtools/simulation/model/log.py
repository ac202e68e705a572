"""P4 and P5: the log is one unbroken chain for each book, written by one writer at a time."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import pairwise
from typing import NamedTuple

from devtools.simulation.model.evidence import Evidence, Json, Violation

_HASHED = ("book", "sequence", "epoch", "recorded_at", "stream", "version", "topic", "actor")


class Entry(NamedTuple):
    book: str
    sequence: int
    kind: str
    source: str
    payment_id: str | None
    postings: list[tuple[str, str, int]]
    effective_at: int
    recorded_at: int
    of_several: bool = False
    """Its payment takes several captures."""


def entries_of(log: Sequence[Json]) -> list[Entry]:
    asked = events(log, "payment.requested.v1")
    several = {row["stream"] for row, x in asked if x["request"].get("multiple_captures")}
    # A seller's book may have outlasted a payment that was lost.
    opened = events(log, "share.opened.v1")
    several |= {x["payment_id"] for _, x in opened if x["first"]["step"].get("capture_id")}
    return [
        Entry(
            row["book"],
            row["sequence"],
            entry["kind"],
            entry["source"],
            entry.get("payment_id"),
            entry["postings"],
            entry["effective_at"],
            row["recorded_at"],
            entry.get("payment_id") in several,
        )
        for row, entry in events(log, "balance.entry_posted.v1")
    ]


def owed(entries: Iterable[Entry], currency: str, *parts: str) -> int:
    """What these entries have added to these parts of their merchant's balance."""
    accounts = [f"merchant_{part}" for part in parts]
    return -sum(
        amount
        for entry in entries
        for account, its_currency, amount in entry.postings
        if account in accounts and its_currency == currency
    )


def half_up(numerator: int, denominator: int) -> int:
    return (2 * numerator + denominator) // (2 * denominator)


def events(log: Sequence[Json], topic: str) -> list[tuple[Json, Json]]:
    return [(row, json.loads(row["state"])) for row in log if row["topic"] == topic]


def check(evidence: Evidence) -> Iterator[Violation]:
    yield from _chains(evidence.log)
    for earlier, later in pairwise(sorted(evidence.writes, key=lambda write: write[0])):
        if later < earlier:
            yield Violation(
                "P4", f"shard, epoch and term {later} wrote after {earlier} had taken over"
            )
    hashes = [row["hash"] for row in evidence.log]
    starts = [index for index, row in enumerate(evidence.log) if row["position"] == 1] or [0]
    for name, copy in evidence.copies.items():
        if [row["hash"] for row in copy] not in (hashes[at : at + len(copy)] for at in starts):
            yield Violation("P5", f"the log of {name} is not a beginning of the home's")
    for name, rebuilt in (evidence.rebuilt or {}).items():
        if rebuilt != evidence.merchants[name]:
            yield Violation("P5", f"the read models of {name} differ once they are rebuilt")


def _chains(log: Sequence[Json]) -> Iterator[Violation]:
    heads: dict[str, Json] = {}
    versions: Counter[str] = Counter()
    for row in log:
        if row["position"] == 1:
            # Another shard begins, with a house book of its own.
            yield from _unfinished(heads)
            heads, versions = {}, Counter()
        where = f"event {row['sequence']} of {row['book']}"
        last = heads.get(row["book"])
        heads[row["book"]] = row
        versions[row["stream"]] += 1
        fields = [*(row[name] for name in _HASHED), int(row["ends_commit"]), row["claim"] or ""]
        text = "".join(f"{each}\0" for each in fields).encode()
        if (
            row["hash"]
            != sha256((last["hash"] if last else bytes(32)) + text + row["state"]).digest()
        ):
            yield Violation("P5", f"{where} does not have the hash of its chain")
        if row["sequence"] != (last["sequence"] if last else 0) + 1:
            yield Violation("P5", f"{where} does not follow the one before it")
        if row["version"] != versions[row["stream"]]:
            yield Violation("P5", f"{where} skips or repeats a version of {row['stream']}")
        if last and row["recorded_at"] < last["recorded_at"]:
            yield Violation("P5", f"{where} is dated before the one before it")
        if last and (row["epoch"], row["term"]) < (last["epoch"], last["term"]):
            yield Violation("P4", f"{where} is from an earlier writer than the one before it")
    yield from _unfinished(heads)


def _unfinished(heads: dict[str, Json]) -> Iterator[Violation]:
    for book, row in heads.items():
        if not row["ends_commit"]:
            yield Violation("P5", f"{book} ends in the middle of a commit")
