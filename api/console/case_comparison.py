"""Compares what the ledger has with what the provider reports, for a case's page."""

from typing import Any, NamedTuple

from domain.core.refusals import RefusalError
from domain.payments.state import PaymentState
from domain.settlement import claims
from domain.settlement.claims import ClaimedLine
from domain.settlement.items import Item, items_of
from domain.settlement.lines import Line
from infra.event_store.folding import folded
from operations.payment_history import history_of
from projections import console_queries
from service.parts import Service

Document = dict[str, Any]


class Money(NamedTuple):
    amount: int
    currency: str


class Fact(NamedTuple):
    """One row of the comparison: our value and the provider's."""

    name: str
    ours: Money | str | None
    theirs: Money | str | None
    differs: bool = False

    @property
    def difference(self) -> Money | None:
        ours, theirs = self.ours, self.theirs
        if isinstance(ours, Money) and isinstance(theirs, Money) and self.differs:
            alike = ours.currency == theirs.currency
            return Money(theirs.amount - ours.amount, ours.currency) if alike else None
        return None


class Comparison(NamedTuple):
    """The rows and column headings of the comparison."""

    facts: list[Fact]
    ours: str = "Our books"
    theirs: str = "The provider's file"
    holds_line: bool = False
    """The case keeps a line out of the books, so it can be matched to a payment."""


def _compared(name: str, ours: Money | None, theirs: Money | None) -> Fact:
    return Fact(name, ours, theirs, ours != theirs)


async def comparison_for(service: Service, case: Document) -> Comparison:
    subject, state = case["subject"], await _payment_state(service, case["payment_id"])
    stream, _, later = subject.partition("/")
    if subject.startswith("lin_"):
        async with service.database.pooled() as connection:
            claimed = await folded(connection, stream, ClaimedLine)
        if claimed and later:
            return _of_two_files(claimed.line, later)
        if claimed:
            holds_line = claimed.allocation.case_id == case["id"]
            return Comparison(_of_line(case, claimed.line, state), holds_line=holds_line)
    amount = None if case["amount"] is None else Money(case["amount"], case["currency"])
    if case["kind"] == claims.BATCH_MISMATCH and amount:
        return await _of_batch(service, subject, amount)
    for item in items_of(state) if state and case["kind"] == claims.MISSING else ():
        if item.id == subject:
            facts = [
                Fact("Type", item.kind.replace("_", " "), None),
                _compared("Amount", Money(item.amount, item.currency), None),
                Fact("Provider's id", item.attempt.provider_ref, None),
            ]
            return Comparison(facts)
    if state and subject in state.payment.attempts:
        return Comparison(
            _of_attempt(state, subject), "The payment", "This attempt, at the provider"
        )
    return Comparison([])


async def _payment_state(service: Service, payment_id: str | None) -> PaymentState | None:
    """Return None for an unknown payment: a line can name one that is not on record."""
    try:
        return (await history_of(service.shards, payment_id or "")).file
    except RefusalError:
        return None


def _paid(line: Line, currency: str) -> Money:
    """What the shopper paid, where the provider settled it in another currency."""
    if line.currency != currency == line.presentment_currency and line.presentment_amount:
        return Money(line.presentment_amount, currency)
    return Money(line.gross, line.currency)


def _nearest(state: PaymentState, line: Line) -> Item | None:
    named = {line.provider_ref, line.operation_reference, *line.aliases} - {None}
    return min(
        (item for item in items_of(state) if item.amount * line.gross > 0),
        key=lambda item: (
            named.isdisjoint({item.source, item.attempt.provider_ref, *item.refs}),
            abs(_paid(line, item.currency).amount - item.amount),
        ),
        default=None,
    )


def _of_line(case: Document, line: Line, state: PaymentState | None) -> list[Fact]:
    item = _nearest(state, line) if state else None
    ours = Money(item.amount, item.currency) if item else None
    fee, net = Money(line.fee, line.currency), Money(line.net, line.currency)
    facts = [
        Fact("Type", item.kind.replace("_", " ") if item else None, line.kind.replace("_", " ")),
        _compared("Amount", ours, _paid(line, item.currency if item else line.currency)),
        Fact("Fee", None, fee),
        Fact("Net", None, net),
        Fact(
            "Provider's id",
            item.attempt.provider_ref if item else None,
            line.approval_ref or line.provider_ref,
        ),
        Fact("Our reference", item.source if item else None, line.reference or line.payment_id),
        Fact("Line", None, line.key),
        Fact("Provider payout", None, line.batch),
        Fact("Date", None, line.date),
    ]
    if case["kind"] == claims.FEE_MISMATCH:
        facts[2] = _compared("Fee", fee._replace(amount=line.fee + case["amount"]), fee)
    if line.problem:
        facts[3] = _compared("Net", net._replace(amount=line.gross - line.fee), net)
    if case["kind"] in (claims.DUPLICATE_LINE, claims.DUPLICATE_CHARGE):
        facts.insert(2, Fact("Settled", "by another line", "again", True))
    return [fact for fact in facts if fact.ours or fact.theirs]


async def _of_batch(service: Service, batch_id: str, left: Money) -> Comparison:
    facts = [_compared("Left unpaid", left._replace(amount=0), left)]
    async with service.reads.fresh() as connection:
        for row in await console_queries.batch(connection, batch_id):
            facts += [
                Fact("Provider payout", None, row["batch"]),
                Fact("Account", None, row["provider_account"]),
                Fact("Lines", None, f"{row['lines']:,}"),
                Fact("Paid out on", None, row["payout_date"] and str(row["payout_date"])),
            ]
    return Comparison([fact for fact in facts if fact.theirs], "Expected")


def _of_two_files(line: Line, later: str) -> Comparison:
    currency, *amounts = later.split("/")
    facts = [
        _compared(name, Money(was, line.currency), Money(int(now), currency))
        for name, was, now in zip(
            ("Amount", "Fee", "Net"), (line.gross, line.fee, line.net), amounts, strict=True
        )
    ]
    return Comparison(
        [*facts, Fact("Line", line.key, line.key)], "The earlier file", "The later file"
    )


def _of_attempt(state: PaymentState, attempt_id: str) -> list[Fact]:
    payment, attempt = state.payment, state.attempt(attempt_id)
    currency = payment.request.currency
    approval = state.attempt(payment.approval) if payment.approval else None
    is_second = (
        attempt.action == "authorize"
        and approval not in (None, attempt)
        and bool(attempt.provider_ref)
    )
    return [
        Fact("Status", state.status, f"{attempt.action}: {attempt.status}", not is_second),
        Fact("Amount", Money(payment.request.amount, currency), Money(attempt.amount, currency)),
        Fact("Captured", Money(payment.captured, currency), Money(attempt.captured, currency)),
        Fact("Provider", approval.provider if approval else None, attempt.provider),
        Fact(
            "Provider's id",
            approval.provider_ref if approval else None,
            attempt.provider_ref,
            is_second,
        ),
    ]
