"""One shard's read models in memory: the product's own folds and documents, with no tables."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from devtools.simulation.stores.due import DueHeaps
from domain.bank.cash_book import CASH_ACCOUNT, ENTRY, RETURN, Confirmation, ItemReleased
from domain.core.events import Aggregate, Event, Fact, State, fold
from domain.core.ids import book_of
from domain.core.values import Instant
from domain.ledger.chart import AVAILABLE, HELD, PENDING, RESERVED, Account, is_cash
from domain.ledger.journal import EntryPosted
from domain.payments.attempt import Attempt, AttemptDescribed, ResponseRecorded
from domain.payments.payment import DisputeFundsMoved, DisputeUpdated, ItemsSettled, Payment
from domain.payments.state import PaymentState
from domain.settlement.claims import LineClaimedAgain, LinesPosted, line_id_of
from domain.settlement.handover import HandoverFinished, HandoverStarted
from domain.settlement.items import ITEM_KINDS
from infra.event_store.mapper import decode
from infra.event_store.rows import Row
from projections.documents import payment_document
from projections.settlement_queries import Unsettled

_PARTS = {"pending": PENDING, "available": AVAILABLE, "reserved": RESERVED, "held": HELD}


class MemoryModels:
    def __init__(self) -> None:
        self.position = 0
        self.work = DueHeaps()
        self.first: dict[str, Row] = {}
        self.last: dict[str, Row] = {}
        """Each stream's first and latest event."""
        self.refs: dict[tuple[str, str], str] = {}
        self.dispute_refs: dict[tuple[str, str], str] = {}
        """The attempt that each of a provider's ids belongs to."""
        self.unsettled: dict[str, tuple[str, Unsettled]] = {}
        self.posted_lines: set[str] = set()
        self.cash_book: Counter[tuple[str, Account, str, Instant]] = Counter()
        """By item, account, currency and date, less what statements have confirmed."""
        self._aggregates: dict[str, Aggregate] = {}
        self._kinds: dict[type, list[str]] = defaultdict(list)
        self._accounts: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)

    def project(self, rows: Sequence[Row]) -> None:
        """The rows must be complete commits, and the next in the feed."""
        changed: dict[str, None] = {}
        for row in rows:
            event, stream = decode(row.topic, row.state), row.stream
            if type(event) is EntryPosted:
                self._post(row, event)
                continue
            fact = Fact(stream, row.version, event)
            state = fold(self._aggregates.get(stream), fact).state
            self._aggregates[stream] = Aggregate(stream, row.version, state)
            self.last[stream] = row
            if self.first.setdefault(stream, row) is row:
                self._kinds[type(state)].append(stream)
            if type(state) is Attempt:
                changed[state.payment_id] = None
                self._note_refs(state, event)
            elif type(state) is Payment:
                changed[stream] = None
                self._note_settlement(state, event)
            elif type(event) is LinesPosted:
                self.posted_lines.update(event.line_ids)
            elif type(event) in (LineClaimedAgain, HandoverStarted, HandoverFinished):
                self.posted_lines.discard(line_id_of(stream))
            elif type(state) is Confirmation:
                self._note_confirmation(event)
        for payment_id in changed:
            self.work.project(self.payment_state(payment_id))
        self.position += len(rows)

    def find(self, stream: str, kind: type[State]) -> State | None:
        aggregate = self._aggregates.get(stream)
        return aggregate.state if aggregate and type(aggregate.state) is kind else None

    def all(self, kind: type[State]) -> list[State]:
        """Oldest first."""
        return [self._aggregates[stream].state for stream in self._kinds[kind]]

    def payment_state(self, payment_id: str) -> PaymentState:
        payment = self._aggregates[payment_id].state
        return PaymentState(payment, tuple(self._aggregates[a].state for a in payment.attempts))

    def payment(self, book: str, payment_id: str) -> dict[str, Any] | None:
        known = book_of(payment_id) == book and payment_id in self._aggregates
        return payment_document(self.payment_state(payment_id)) if known else None

    def balances(self, book: str) -> list[dict[str, Any]]:
        accounts = self._accounts[book]
        currencies = {currency for account, currency in accounts if account in _PARTS.values()}
        return [
            {"currency": currency} | {part: -accounts[a, currency] for part, a in _PARTS.items()}
            for currency in sorted(currencies)
        ]

    def _post(self, row: Row, entry: EntryPosted) -> None:
        for account, currency, amount in entry.postings:
            self._accounts[row.book][account, currency] += amount
            if is_cash(account) and not entry.source.startswith((ENTRY, CASH_ACCOUNT)):
                moved = entry.source.partition("/")[0]
                moved += RETURN * entry.kind.startswith("payout_returned")
                self.cash_book[moved, account, currency, entry.effective_at] += amount
            if entry.kind in ITEM_KINDS and account.startswith("provider_receivable:"):
                item = Unsettled(
                    entry.payment_id or "",
                    entry.kind,
                    entry.source,
                    amount,
                    currency,
                    row.recorded_at,
                )
                self.unsettled[f"{entry.kind}:{entry.source}"] = account.partition(":")[2], item

    def _note_confirmation(self, event: Any) -> None:
        confirmed, sign = event.confirmed, 1 if type(event) is ItemReleased else -1
        self.cash_book[confirmed.item, *confirmed.evidence[1:]] += sign * confirmed.amount

    def _note_refs(self, attempt: Attempt, event: Event) -> None:
        refs: tuple[str | None, ...] = ()
        if type(event) is AttemptDescribed:
            refs = event.aliases
        elif ResponseRecorded in type(event).__mro__ and attempt.answer:
            refs = (attempt.answer.provider_ref, *attempt.answer.aliases)
        for ref in filter(None, refs):
            self.refs.setdefault((attempt.provider, ref), attempt.id)

    def _note_settlement(self, payment: Payment, event: Event) -> None:
        if type(event) is ItemsSettled:
            for item in event.items:
                self.unsettled.pop(item, None)
        elif type(event) is DisputeUpdated or type(event) is DisputeFundsMoved:
            (dispute,) = (each for each in payment.disputes if each.id == event.dispute_id)
            approval = self._aggregates[dispute.latest.approval].state
            for ref in (dispute.latest.provider_ref, *getattr(event, "aliases", ())):
                self.dispute_refs.setdefault((approval.provider, ref), approval.id)
