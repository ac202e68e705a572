"""Recomputes each closed period's trial balance and proof of funds from the events alone."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter

from psycopg import AsyncConnection

from domain.bank.chain import StatementReceived
from domain.bank.funds import LedgerFigures, Proof
from domain.core.events import Event
from domain.core.ids import HOUSE
from domain.core.values import Instant
from domain.ledger.journal import EntryPosted
from domain.ledger.periods import BalancesFrozen, BooksCut, FundsFrozen, PeriodClosed
from finance.audit.funds import FundsCheck
from infra.event_store.feed import select_rows
from infra.event_store.rows import Row
from infra.projector.chains import Problem

Totals = Counter[tuple[str, str]]


@dataclass
class SeenClose:
    """A period close found in the log, with the totals recomputed for it."""

    closed: PeriodClosed
    last_sequence: int
    frozen: Totals = field(default_factory=Counter)
    proof: Proof | None = None
    """A close that an earlier release made has none."""


class Closes:
    """Recomputes closed periods in two passes: `see` every event, then `book` every entry."""

    def __init__(self) -> None:
        self._closes: dict[str, SeenClose] = {}
        self._cuts: dict[str, list[tuple[int, Instant]]] = defaultdict(list)
        self._ends: list[Instant] = []
        self._movements: dict[int, Totals] = defaultdict(Counter)
        self._funds = FundsCheck()

    def __iter__(self) -> Iterator[SeenClose]:
        return iter(sorted(self._closes.values(), key=lambda each: each.closed.ends_at))

    def __bool__(self) -> bool:
        return bool(self._closes)

    async def read(self, house: AsyncConnection) -> None:
        """Read the closes from a live log.

        Any shard that is read later has all of their entries.
        """
        wanted = (PeriodClosed, BooksCut, BalancesFrozen, FundsFrozen, StatementReceived)
        kinds = {kind.topic: kind for kind in wanted}
        query = """SELECT * FROM event_log WHERE position = ANY(ARRAY(
            SELECT position FROM events WHERE book_key(stream) = book_key(%s) AND topic = ANY(%s)
        ))"""
        for row in await select_rows(house, query, [HOUSE, list(kinds)]):
            # An unreadable event is reported by the hash chain check instead.
            with suppress(ValueError):
                self.see(row, kinds[row.topic].model_validate_json(row.state))

    def see(self, row: Row, event: Event) -> None:
        if type(event) is PeriodClosed and row.book == HOUSE:
            self._closes[row.stream] = SeenClose(event, row.sequence)
            self._ends = sorted([*self._ends, event.ends_at])
        elif type(event) is StatementReceived:
            self._funds.see(event.facts)
        elif close := self._closes.get(row.stream):
            close.last_sequence = row.sequence
            if type(event) is BooksCut:
                for book, sequence in event.cuts:
                    self._cuts[book].append((sequence, close.closed.open_from))
            elif type(event) is BalancesFrozen:
                for account, currency, amount in event.balances:
                    close.frozen[account, currency] += amount
            elif type(event) is FundsFrozen:
                close.proof = event.proof

    def book(self, book: str, sequence: int, entry: EntryPosted) -> None:
        """Add an entry at its effective time or, if that was closed, in the next open period."""
        cuts = self._cuts.get(book, [])
        cut = bisect_left(cuts, sequence, key=itemgetter(0))
        open_from = cuts[cut][1] if cut < len(cuts) else self._ends[-1]
        span = bisect_right(self._ends, max(entry.effective_at, open_from))
        self._funds.book(span, book, entry)
        movements = self._movements[span]
        for account, currency, amount in entry.postings:
            movements[account, currency] += amount

    def problems(self) -> Iterator[Problem]:
        running: Totals = Counter()
        figures = self._funds.figures(len(self._closes))
        for index, (close, in_credit) in enumerate(zip(self, figures, strict=True)):
            running.update(self._movements[index])
            if running != close.frozen:
                detail = (
                    f"The trial balance that was frozen for {close.closed.period} "
                    "is not the sum of its entries."
                )
                yield Problem("wrong_trial_balance", detail, HOUSE, close.last_sequence)
            elif close.proof and (
                fault := self._funds.fault(close.proof, LedgerFigures(running, *in_credit))
            ):
                detail = f"The proof of funds that was frozen for {close.closed.period} {fault}."
                yield Problem("wrong_proof_of_funds", detail, HOUSE, close.last_sequence)
