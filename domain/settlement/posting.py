"""Step 3 of 3, post: settle a line's items and book its money in the merchant's book.

`PostLines` runs all three steps for each line, and rejects a line that does not fit. The result is
stored with the payment, so posting a line again gives the same result.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.core.decision import Command, Decision, Savepoint
from domain.core.events import Fact
from domain.core.money import format_money
from domain.core.refusals import RefusalError
from domain.core.values import Instant
from domain.ledger import settlement_rules
from domain.ledger.chart import AVAILABLE
from domain.ledger.funds import funds_of
from domain.ledger.journal import balance_id, post
from domain.ledger.settlement_rules import SettledItem
from domain.operations.cases import CaseOpened, CaseReopened, case_id, close_case
from domain.payments.advance import advance
from domain.payments.attempt import OperationOpened
from domain.payments.context import PaymentContext
from domain.payments.payment import ItemsSettled, LineRejected, Payment
from domain.payments.retries import may_be_retried
from domain.payments.state import PaymentState
from domain.routing.platform import PLATFORM_ID
from domain.settlement.applying import apply_line
from domain.settlement.batching import for_each
from domain.settlement.claims import (
    AMBIGUOUS_REFUND,
    AMOUNT_MISMATCH,
    DUPLICATE_CHARGE,
    DUPLICATE_LINE,
    MISSING,
    UNEXPECTED_LINE,
    WRONG_ARITHMETIC,
    ClaimedLine,
)
from domain.settlement.fees import overcharge
from domain.settlement.items import (
    CAPTURES,
    REFUNDS,
    Item,
    awaits_line,
    booked_at,
    items_of,
    settlement_of,
)
from domain.settlement.matching import Match, MismatchError, match_line
from domain.settlement.releasing import settle_items


class MatchResult(NamedTuple):
    """What a merchant's book did with one line."""

    line_id: str
    revision: int
    outcome: Literal["posted", "rejected", "earlier", "wait"]
    rejection: LineRejected | None = None
    case_id: str | None = None
    overcharge: int = 0
    """The amount by which the line's fee exceeds the contract's."""
    capture: tuple[str, Instant] | None = None
    """The currency of the capture that it settles, and when we asked for that."""
    cases: tuple[str, ...] = ()
    """Every case that posting it opened in the merchant's book."""
    undoing: str | None = None
    """The payment's id, if the line triggered a void or refund that the provider may yet refuse."""

    @property
    def is_plain(self) -> bool:
        return self.outcome == "posted" and not (self.case_id or self.overcharge)


@dataclass(frozen=True, kw_only=True)
class PostLines(Command[list[MatchResult]]):
    book: str
    lines: tuple[ClaimedLine, ...]
    fee_tolerance: int = 0
    may_defer: bool = False
    """Defer a line that follows something unknown, which may come later in its file."""
    dry_run: bool = False
    """Return the results without changing anything."""

    def streams(self) -> list[str]:
        named = [
            stream
            for claimed in self.lines
            for stream in (claimed.allocation.payment_id, claimed.allocation.attempt_id)
            if stream
        ]
        return [self.book, balance_id(self.book), PLATFORM_ID, *named]

    def decide(self, decision: Decision) -> list[MatchResult]:
        # Only a payment lists all of its attempts. One more load fetches them for the whole batch.
        payments = [decision.get(each.allocation.payment_id or "", Payment) for each in self.lines]
        decision.need([attempt for payment in payments for attempt in payment.attempts])
        start = Savepoint(decision)
        results = for_each(self.lines, lambda claimed: self._post_or_reject(decision, claimed))
        if self.dry_run:
            start.roll_back()
        return results

    def _post_or_reject(self, decision: Decision, claimed: ClaimedLine) -> MatchResult:
        payment = decision.get(claimed.allocation.payment_id or "", Payment)
        if (claimed.id, claimed.revision) in payment.reversed_lines:
            return MatchResult(claimed.id, claimed.revision, "wait")
        for rejection in payment.rejections:
            if (rejection.line_id, rejection.turn) == (claimed.id, claimed.revision):
                return MatchResult(claimed.id, claimed.revision, "rejected", rejection)
        context = PaymentContext(decision, payment)
        for settled in payment.settlements:
            if settled.by == claimed.id:
                items = [item for item in items_of(context.state) if item.id in settled.items]
                return self._posted(context, claimed, items, settled.case_id)
        if _is_in_opening_balances(context, claimed):
            return MatchResult(claimed.id, claimed.revision, "earlier")

        savepoint, start = Savepoint(decision), len(decision.facts)
        try:
            result = self._posted(context, claimed, *_reconcile(context, claimed))
            return _with_side_effects(result, decision.facts[start:])
        except MismatchError as error:
            mismatch = error
            if self.may_defer and error.may_fit_later:
                savepoint.roll_back()
                return MatchResult(claimed.id, claimed.revision, "wait")
        except RefusalError as refusal:
            kind = AMBIGUOUS_REFUND if refusal.code == AMBIGUOUS_REFUND else UNEXPECTED_LINE
            mismatch = MismatchError(kind, f"cannot be placed yet. {refusal.detail}")
            if self.may_defer:
                savepoint.roll_back()
                return MatchResult(claimed.id, claimed.revision, "wait")
        savepoint.roll_back()
        rejection = LineRejected(
            line_id=claimed.id,
            turn=claimed.revision,
            kind=mismatch.kind,
            summary=mismatch.summary,
            difference=mismatch.difference,
        )
        decision.record(payment.id, rejection)
        if mismatch.item_id in payment.overdue:
            missing = case_id(payment.book, MISSING, mismatch.item_id)
            close_case(decision, missing, "superseded", "Its line came, with another amount.")
        return MatchResult(claimed.id, claimed.revision, "rejected", rejection)

    def _posted(
        self, context: PaymentContext, claimed: ClaimedLine, items: list[Item], case: str | None
    ) -> MatchResult:
        if not items:
            return MatchResult(claimed.id, claimed.revision, "posted")
        first, excess = items[0], 0
        terms = context.policy.providers.get(claimed.provider)
        if terms and claimed.allocation.allowance is None:
            excess = overcharge(terms, claimed.line, first, context.state, self.fee_tolerance)
        asked = (first.currency, first.attempt.created_at) if first.kind in CAPTURES else None
        return MatchResult(claimed.id, claimed.revision, "posted", None, case, excess, asked)


def _with_side_effects(result: MatchResult, facts: list[Fact]) -> MatchResult:
    for stream, _, event in facts:
        if type(event) in (CaseOpened, CaseReopened):
            cases = (*result.cases, stream)
            result = result._replace(cases=cases, case_id=result.case_id or stream)
        elif type(event) is OperationOpened and event.undoes:
            result = result._replace(undoing=event.instruction.payment_id)
    return result


def _is_in_opening_balances(context: PaymentContext, claimed: ClaimedLine) -> bool:
    payment = context.payment
    if not payment.imported or claimed.allocation.by_hand:
        return False
    if claimed.line.kind == "capture":
        is_settled = any(settled.by == payment.id for settled in payment.settlements)
        return is_settled and claimed.before_cut_over is not False
    # A file may date a refund or chargeback by its payment. Those that we have booked are later.
    return bool(claimed.before_cut_over) and not _is_booked(context, claimed)


def _is_booked(context: PaymentContext, claimed: ClaimedLine) -> bool:
    """Whether the line names a refund or chargeback that its payment has."""
    line = claimed.line
    names = {line.key, line.provider_ref, line.operation_reference} - {None}
    booked: set[str | None] = {ref for item in items_of(context.state) for ref in item.refs}
    booked |= {
        r for a in context.state.attempts if a.action == "refund" for r in (a.id, a.provider_ref)
    }
    return bool(names & booked)


def _refuse_imported_refund(context: PaymentContext, claimed: ClaimedLine) -> None:
    """Adyen books a refund days after it is made, so the cut-over can fall between the two.

    The payment was then imported as refunded, and the merchant must not be debited again.
    """
    line, payment = claimed.line, context.payment
    if line.kind != "refund" or line.key in line.aliases or claimed.allocation.by_hand:
        return
    ours = (a for a in context.state.attempts if a.action == "refund" and a.status == "approved")
    imported = payment.refunded - sum(each.amount for each in ours)
    if imported >= abs(line.presentment_amount or line.gross) and not _is_booked(context, claimed):
        summary = (
            "may be a refund that was imported with its payment. If it is, adjust it to "
            "opening_balances. If not, match it to its payment."
        )
        raise MismatchError(UNEXPECTED_LINE, summary)


def _when_applied(context: PaymentContext, claimed: ClaimedLine) -> Instant:
    """Return the line's day, or the time of a later entry or request that it may follow from."""
    follows_capture_only = claimed.line.kind in ("refund", "chargeback")
    entries = [
        booked_at(context.payment, item) or item.attempt.created_at
        for item in items_of(context.state)
        if not follows_capture_only or item.kind not in (*REFUNDS, "chargeback")
    ]
    requests = [
        each.created_at
        for each in context.state.attempts
        if (each.action, each.status) != ("refund", "approved")
    ]
    return max([claimed.effective_at, *entries, *requests])


def _reconcile(context: PaymentContext, claimed: ClaimedLine) -> tuple[list[Item], str | None]:
    """Match, apply and post one line. Returns the items that it settled, and any case it opened."""
    if claimed.allocation.account and claimed.allocation.allowance is None:
        # A person adjusted the whole line to the merchant, so it settles no item.
        context.record(ItemsSettled(items=(), by=claimed.id))
        _post_entries(context, claimed, [])
        return [], None
    if context.payment.imported:
        _refuse_imported_refund(context, claimed)

    match = match_line(context, claimed)

    before, fact_count = context.state, len(context.decision.facts)
    context.effective_at = applied_at = _when_applied(context, claimed)
    match = apply_line(match)
    context.effective_at = context.now
    is_changed = len(context.decision.facts) > fact_count

    return _post_line(match, before, applied_at if is_changed else None)


def _post_line(
    match: Match, before: PaymentState, applied_at: Instant | None
) -> tuple[list[Item], str | None]:
    """`applied_at` is None unless applying the line changed the payment from `before`."""
    context, claimed, items = match.context, match.claimed, match.items()
    _check(context, claimed, items, match.amount)
    first, is_changed = items[0], applied_at is not None
    # Never settle before the item was booked, or a day would close with a negative receivable.
    if applied_at is not None:
        claimed = claimed._replace(effective_at=applied_at)
    elif booked := booked_at(context.payment, items[-1]):
        claimed = claimed._replace(effective_at=max(booked, claimed.effective_at))
    elif first.attempt.created_at > claimed.effective_at:
        claimed = claimed._replace(effective_at=context.now)
    case = None
    if is_changed and first.kind == "surplus_charge" and first not in items_of(before):
        summary = f"{claimed.provider} settled a charge that its payment does not own."
        summary += " It is being refunded."
        # A surplus is refunded and cleared by its authorization, even if it is one capture of it.
        authorization = context.state.attempt(first.approval)
        context.open_case(DUPLICATE_CHARGE, authorization, summary, amount=first.amount)
        case = case_id(context.book, DUPLICATE_CHARGE, authorization.id)

    settled = []
    for item in items:
        written_off = settlement_of(context.payment, item)
        settled.append(
            SettledItem(item.currency, item.amount, written_off.borne_by if written_off else None)
        )
    settle_items(context, items, claimed.id, claimed.effective_at, case=case)
    _post_entries(context, claimed, settled, match.amount)
    for item in items:
        if item.id in context.payment.overdue:
            missing = case_id(context.book, MISSING, item.id)
            close_case(context.decision, missing, "settled", "Its line came.")
    if is_changed:
        advance(context)
    return items, case


def _check(
    context: PaymentContext, claimed: ClaimedLine, items: list[Item], amount: int | None
) -> None:
    line, first = claimed.line, items[0]
    total = sum(item.amount for item in items)
    ours = f"we have {format_money(total, first.currency)}"
    # The same number in another currency is more likely a wrong label than a conversion.
    if amount is None and (line.gross == total or line.gross * total <= 0):
        raise MismatchError(AMOUNT_MISMATCH, f"is in another currency: {ours}.")
    differs = amount is not None and amount != total
    if not all(awaits_line(context.payment, item) for item in items):
        if differs:
            raise MismatchError(AMOUNT_MISMATCH, f"differs: {ours}, which another line settled.")
        kind = DUPLICATE_CHARGE if first.kind in CAPTURES else DUPLICATE_LINE
        # It may be the provider's retry, with the line of the failure further down its file.
        may_fit = may_be_retried(context, first.attempt)
        raise MismatchError(kind, "repeats what another line has settled.", may_fit_later=may_fit)

    difference = (amount or 0) - total if differs else 0
    if line.currency == first.currency:
        difference += line.net + line.fee - line.gross
    elif line.problem and not claimed.allocation.account:
        raise MismatchError(WRONG_ARITHMETIC, "does not add up. Write it off, or adjust it.")
    allowed, currency = claimed.allocation.allowance or (0, first.currency)
    if difference and (currency != first.currency or abs(difference) > abs(allowed)):
        summary = f"differs: {ours}."
        raise MismatchError(AMOUNT_MISMATCH, summary, (difference, first.currency), first.id)


def _post_entries(
    context: PaymentContext,
    claimed: ClaimedLine,
    items: list[SettledItem],
    converted: int | None = None,
) -> None:
    decision, book, allocation = context.decision, context.book, claimed.allocation
    entry, adjustment = settlement_rules.settlement(
        claimed.provider, claimed.line, items, converted=converted, difference_to=allocation.account
    )
    source, at = claimed.posting_key, claimed.effective_at
    post(decision, book, source, entry, payment_id=context.payment.id, effective_at=at)
    for account, currency, amount in adjustment.debits if allocation.account else ():
        if account == AVAILABLE and amount > funds_of(decision, book, currency).limit():
            summary = "was to be charged to its merchant, whose balance does not cover it."
            raise MismatchError(AMOUNT_MISMATCH, summary, allocation.allowance)
    if adjustment.postings:
        context.post(source, adjustment)
