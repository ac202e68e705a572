"""The checks that need nothing but the events themselves, in each book's order."""

from collections.abc import Mapping

from pydantic import ValidationError

from domain.events import BrokenInvariantError, Event
from domain.ids import book_of
from domain.ledger import EntryPosted, imbalance
from infra.log.mapper import decode
from infra.log.rows import GENESIS, Head, Row, expected_hash
from reconciliation.audit.problems import Problem


class ChainChecker:
    """Names the first bad event of each book. What follows it there proves nothing either way."""

    def __init__(self) -> None:
        self.heads: dict[str, Head] = {}
        self.problems: dict[str, Problem] = {}
        self._epochs: dict[str, int] = {}

    def check(self, row: Row) -> Event | None:
        """Returns the event, if it and all before it in its book are sound."""
        if row.book in self.problems:
            return None
        head = self.heads.get(row.book, GENESIS)
        if row.sequence != head.sequence + 1:
            what = f"is missing or out of order: {row.sequence} stands in its place"
            return self._fault("broken_sequence", row.book, head.sequence + 1, what)
        if expected_hash(head.hash, row) != row.hash:
            return self._bad(row, "broken_hash", "does not have the hash that it was written with")
        if row.recorded_at < head.recorded_at or row.epoch < self._epochs.get(row.book, 0):
            return self._bad(row, "out_of_order", "has an earlier time or epoch than the last")
        try:
            event = decode(row.topic, row.state)
        except (ValidationError, BrokenInvariantError):
            return self._bad(row, "unreadable_event", f"cannot be read as {row.topic}")
        if book_of(row.stream) != row.book or event.claim(row.stream) != row.claim:
            return self._bad(row, "misfiled_event", "is in the wrong book or has the wrong claim")
        if type(event) is EntryPosted and (difference := imbalance(event.postings)):
            return self._bad(row, "unbalanced_entry", f"is an entry that is off by {difference}")
        self.heads[row.book] = Head(row.sequence, row.recorded_at, row.hash)
        self._epochs[row.book] = row.epoch
        return event

    def compare_heads(self, recorded: Mapping[str, Head]) -> None:
        """A chain that was cut short is still a sound chain; only its recorded head tells."""
        for book in (recorded.keys() | self.heads.keys()) - self.problems.keys():
            found, expected = self.heads.get(book, GENESIS), recorded.get(book, GENESIS)
            if found.sequence < expected.sequence:
                what = f"is missing: the book should end at {expected.sequence}"
                self._fault("truncated_book", book, found.sequence + 1, what)
            elif found != expected:
                self._fault("wrong_head", book, found.sequence, "is not the book's recorded head")

    def _bad(self, row: Row, kind: str, what: str) -> Event | None:
        return self._fault(kind, row.book, row.sequence, what)

    def _fault(self, kind: str, book: str, sequence: int, what: str) -> Event | None:
        self.problems[book] = Problem(kind, f"Event {sequence} of {book} {what}.", book, sequence)
        return None
