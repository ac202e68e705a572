"""Closing days and months, in the house book.

A close takes no lock and does not depend on a clock. For each book it records a cut-off: the last
sequence number that it counted. An entry after the cut-off belongs to a later period, whatever its
effective time. So every entry's period follows from the log, and closed figures never change.
"""

from dataclasses import dataclass
from typing import NamedTuple

from domain.bank.funds import Proof
from domain.core.decision import Command, Decision
from domain.core.events import BrokenInvariantError, Change, Opening
from domain.core.ids import HOUSE, derive_id
from domain.core.refusals import conflict
from domain.core.values import Instant, rfc3339
from domain.ledger.entries import Posting, imbalance
from domain.operations.approvals import signer

# This keeps each event far below the size limit, however many books and accounts there are.
_ROWS_PER_EVENT = 1_000

CLOSED_MEANWHILE = "closed_meanwhile"


class Cut(NamedTuple):
    """A book's cut-off: the last of its sequence numbers that a close has counted."""

    book: str
    sequence: int


class Close(NamedTuple):
    """A closed day or month."""

    closed: "PeriodClosed"


class PeriodClosed(Opening[Close]):
    topic = "period.closed.v1"

    number: int
    period: str
    """YYYY-MM-DD or YYYY-MM."""
    last_day: str
    time_zone: str
    ends_at: Instant
    """The first instant after the period."""
    open_from: Instant
    """Where open time began before this close. It is after `ends_at` if a later day is closed."""
    by: str

    def claim(self, stream: str) -> str:
        return f"period_closed:{self.period}"

    def open(self, stream: str) -> Close:
        return Close(self)


class BooksCut(Change[Close]):
    """Gives the cut-offs of the books with new entries. The others keep their earlier cut-offs."""

    topic = "period.books_cut.v1"

    cuts: tuple[Cut, ...]

    def apply(self, close: Close) -> Close:
        return close


class BalancesFrozen(Change[Close]):
    """The trial balance over all books at the period's end, or a part of it."""

    topic = "period.balances_frozen.v1"

    balances: tuple[Posting, ...]

    def apply(self, close: Close) -> Close:
        return close


class FundsFrozen(Change[Close]):
    """The proof of funds and the bank reconciliation at the period's end."""

    topic = "period.funds_frozen.v1"

    proof: Proof

    def apply(self, close: Close) -> Close:
        return close


def close_id(number: int) -> str:
    return derive_id("cls", HOUSE, str(number))


@dataclass(frozen=True, kw_only=True)
class ClosePeriod(Command[Close]):
    """Records a close. Its number must follow the last close that the caller's figures reflect."""

    closed: PeriodClosed
    cuts: tuple[Cut, ...]
    balances: tuple[Posting, ...]
    proof: Proof | None = None

    def streams(self) -> tuple[str, ...]:
        return (close_id(self.closed.number),)

    def decide(self, decision: Decision) -> Close:
        closed = self.closed.model_copy(update={"by": signer(self.closed.by, self.actor)})
        stream = close_id(closed.number)
        if earlier := decision.find(stream, Close):
            if earlier.closed.period != closed.period:
                raise conflict(CLOSED_MEANWHILE, "Another period has just closed. Try again.")
            return earlier
        refuse_unless_ended(closed.period, closed.ends_at, decision.now)
        if difference := imbalance(self.balances):
            raise BrokenInvariantError(f"the trial balance is off by {difference}")
        if self.cuts and closed.ends_at <= closed.open_from:
            raise BrokenInvariantError("a cut would move entries into closed time")

        close = decision.open(stream, closed)
        for start in range(0, len(self.cuts), _ROWS_PER_EVENT):
            decision.record(stream, BooksCut(cuts=self.cuts[start : start + _ROWS_PER_EVENT]))
        for start in range(0, len(self.balances), _ROWS_PER_EVENT):
            part = self.balances[start : start + _ROWS_PER_EVENT]
            decision.record(stream, BalancesFrozen(balances=part))
        if self.proof:
            decision.record(stream, FundsFrozen(proof=self.proof))
        return close


def refuse_unless_ended(period: str, ends_at: Instant, now: Instant) -> None:
    if now < ends_at:
        raise conflict("period_not_ended", f"{period} does not end until {rfc3339(ends_at)}.")
