"""Reversing an import in a merchant's book: undoing what a line posted to its payment.

The line's items become unsettled, and the money that it released is pending again. A chargeback
that only the line reported is paid back. The outcomes of captures and refunds are kept, because the
merchant has acted on them. A false one later shows up as missing from settlement.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change
from domain.core.values import Instant
from domain.ledger import payment_rules, settlement_rules
from domain.ledger.chart import SUSPENSE
from domain.ledger.entries import Posting
from domain.ledger.journal import balance_id, post
from domain.payments.context import PaymentContext
from domain.payments.disputes import SETTLEMENT_ONLY_STAGE, dispute_fee_for
from domain.payments.multiple_captures import unrelease_capture
from domain.payments.payment import Payment
from domain.payments.shares import follow_chargebacks, follow_settlement
from domain.settlement.batching import for_each
from domain.settlement.booking_summary import BookingSummary, summarize_step
from domain.settlement.claims import ClaimedLine
from domain.settlement.items import booked_at, items_of, settlement_of


class PostedEntry(NamedTuple):
    """A journal entry that is to be reversed."""

    kind: str
    source: str
    effective_at: Instant
    postings: tuple[Posting, ...]


class UnsettledItem(NamedTuple):
    kind: str
    source: str
    provider: str
    currency: str
    amount: int
    booked_at: Instant


class SettlementReversed(Change[Payment]):
    """The line settles nothing any more, and cannot be posted again in this revision."""

    topic = "payment.settlement_reversed.v1"

    line_id: str
    turn: int
    unsettled: tuple[UnsettledItem, ...] = ()
    pending: int | None = None
    """If the line had released the payment's money: how much of it is pending again."""

    def apply(self, payment: Payment) -> Payment:
        payment = payment._replace(
            settlements=tuple(each for each in payment.settlements if each.by != self.line_id),
            reversed_lines=(*payment.reversed_lines, (self.line_id, self.turn)),
        )
        if self.pending is None:
            return payment
        count = payment.reversed_releases + 1
        return payment._replace(settled=False, reversed_releases=count)


class DisputeMovementReversed(Change[Payment]):
    """Only a line reported this movement, and that line's import was reversed."""

    topic = "payment.dispute_movement_reversed.v1"

    dispute_id: str
    key: str
    amount: int
    """The amount of the original movement."""
    surplus: bool = False

    def apply(self, payment: Payment) -> Payment:
        disputes = tuple(
            each._replace(movements=tuple(m for m in each.movements if m.key != self.key))
            for each in payment.disputes
        )
        taken = 0 if self.surplus else self.amount
        return payment._replace(
            disputes=disputes,
            disputed=payment.disputed - taken,
        )


def post_reversal(
    decision: Decision, book: str, entry: PostedEntry, payment_id: str | None
) -> None:
    """The reversal takes the entry's effective time, so the two cancel out within an open day."""
    post(
        decision,
        book,
        f"{entry.source}/{entry.kind}",
        settlement_rules.import_reversal(entry.postings),
        payment_id=payment_id,
        effective_at=entry.effective_at,
    )


@dataclass(frozen=True, kw_only=True)
class UnpostLines(Command[BookingSummary]):
    book: str
    lines: tuple[ClaimedLine, ...]
    entries: tuple[PostedEntry, ...] | None = None
    """The entries that the lines posted. If None, the command only blocks the lines that are not
    yet posted, so that no further entries can appear.
    """
    dry_run: bool = False

    def streams(self) -> list[str]:
        payments = (each.allocation.payment_id or "" for each in self.lines)
        return [self.book, balance_id(self.book), *payments]

    def decide(self, decision: Decision) -> BookingSummary:
        payments = [decision.get(each.allocation.payment_id or "", Payment) for each in self.lines]
        decision.need([attempt for payment in payments for attempt in payment.attempts])
        return summarize_step(
            decision,
            lambda scope: for_each(self.lines, partial(self._unpost, scope)),
            dry_run=self.dry_run,
        )

    def _unpost(self, decision: Decision, claimed: ClaimedLine) -> None:
        payment = decision.get(claimed.allocation.payment_id or "", Payment)
        if (claimed.id, claimed.revision) in payment.reversed_lines:
            return
        context = PaymentContext(decision, payment)
        if not any(each.by == claimed.id for each in payment.settlements):
            context.record(SettlementReversed(line_id=claimed.id, turn=claimed.revision))
        elif self.entries is not None:
            _unpost_settlement(
                context, claimed, [e for e in self.entries if e.source == claimed.posting_key]
            )


def _unpost_settlement(
    context: PaymentContext, claimed: ClaimedLine, entries: list[PostedEntry]
) -> None:
    when = min((entry.effective_at for entry in entries), default=context.now)
    entries = [*entries, *_reverse_movement(context, claimed, when)]
    payment = context.payment
    # The line of a direct debit may have settled its early credit, and then its capture.
    *_, settled = own = [each for each in payment.settlements if each.by == claimed.id]
    others = payment._replace(settlements=tuple(s for s in payment.settlements if s not in own))
    unsettled = tuple(
        UnsettledItem(
            item.kind,
            item.source,
            item.attempt.provider,
            item.currency,
            item.amount,
            booked_at(payment, item) or item.attempt.created_at,
        )
        for item in items_of(context.state)
        if item.id in settled.items and not settlement_of(others, item)
    )
    pending = payment.net if settled.releases else None
    if settled.release_at:
        # It was released later than its line, and must not be taken back before that.
        when = context.now
    if settled.releases:
        context.held_part.undo(when)
    if pending:
        released = settlement_rules.release(payment.request.currency, amount=pending)
        entries.append(PostedEntry("release", claimed.posting_key, when, released.postings))
    context.record(
        SettlementReversed(
            line_id=claimed.id, turn=claimed.revision, unsettled=unsettled, pending=pending
        )
    )
    for entry in entries:
        post_reversal(context.decision, context.book, entry, payment.id)
    for capture in payment.hold.standing if payment.hold else ():
        if any((item.kind, item.source) == ("capture", capture.source) for item in unsettled):
            unrelease_capture(context, capture, when)
    context.held.follow(context.payment.reserve_basis, when)
    if settled.releases:
        follow_settlement(context, when)


def _reverse_movement(
    context: PaymentContext, claimed: ClaimedLine, when: Instant
) -> list[PostedEntry]:
    key, disputes = claimed.posting_key, context.payment.disputes
    if any(each.line_id == key for dispute in disputes for each in dispute.recognized):
        return []
    for dispute in disputes:
        for moved in (each for each in dispute.movements if each.key == key):
            entry = payment_rules.chargeback(
                claimed.provider,
                dispute.latest.currency,
                amount=moved.amount,
                balance=SUSPENSE if moved.surplus else context.payment.balance_account,
            )
            facts = moved.model_dump(include=set(DisputeMovementReversed.model_fields))
            outstanding = sum(each.amount for each in dispute.movements) - moved.amount
            if dispute.latest.stage == SETTLEMENT_ONLY_STAGE:
                status = "open" if outstanding > 0 else "won"
                context.record(dispute.latest.model_copy(update={"status": status}))
            entries = [PostedEntry("chargeback", key, when, entry.postings)]
            if fee := dispute_fee_for(context.payment, moved):
                entries.append(PostedEntry(fee.kind, key, when, fee.postings))
            context.record(DisputeMovementReversed(**facts))
            follow_chargebacks(context, when)
            return entries
    return []
