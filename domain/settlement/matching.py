"""Step 1 of 3, match: find the charge, refund or chargeback of a payment that a line is about.

Nothing in this module changes a payment. `applying` records what the line reports, and `posting`
settles the items and books the money.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from domain.core.ids import is_id
from domain.core.refusals import conflict
from domain.payments.attempt import AT_PROVIDER, OPEN, Attempt
from domain.payments.context import PaymentContext
from domain.payments.disputes import disputes_of
from domain.payments.provider_events import TOO_EARLY
from domain.payments.providers import Action
from domain.payments.retries import ids_of, may_be_retried
from domain.settlement import retries
from domain.settlement.claims import (
    ABOUT_A_PAYMENT,
    AMBIGUOUS_REFUND,
    AMOUNT_MISMATCH,
    DUPLICATE_CHARGE,
    DUPLICATE_LINE,
    UNEXPECTED_LINE,
    ClaimedLine,
)
from domain.settlement.debit_credits import is_uncollected
from domain.settlement.items import (
    CAPTURE_REVERSALS,
    CAPTURES,
    REFUND_REVERSALS,
    REFUNDS,
    Item,
    awaits_line,
    items_of,
)
from domain.settlement.lines import Line, LineKind

_ITEM_KINDS: dict[LineKind, tuple[str, ...]] = {
    "capture": CAPTURES,
    "capture_reversal": CAPTURE_REVERSALS,
    "partial_capture_reversal": ("uncaptured_reversed",),
    "refund": REFUNDS,
    "refund_reversal": REFUND_REVERSALS,
    "chargeback": ("chargeback",),
    "chargeback_reversal": ("chargeback_reversed",),
}


class MismatchError(Exception):
    """A line does not fit its payment. `summary` continues "charge ch_1 of 10.00 USD ..."."""

    def __init__(
        self,
        kind: str,
        summary: str,
        difference: tuple[int, str] | None = None,
        item_id: str = "",
        *,
        may_fit_later: bool = False,
    ) -> None:
        self.may_fit_later = may_fit_later
        self.item_id = item_id
        self.kind = kind
        self.summary = summary
        self.difference = difference


@dataclass(frozen=True)
class Match:
    """The part of a payment that a line is about. Its methods read the payment's current state."""

    context: PaymentContext
    claimed: ClaimedLine
    authorization_id: str
    kind: LineKind
    """The line's kind, made definite where the file has one type for two things."""
    currency: str
    amount: int | None
    """In the payment's currency. None if the line was converted and omits the original amount."""
    refund: Attempt | None = None
    """The line's refund, if we already know of it."""
    chargeback: Item | None = None
    """The line's chargeback or chargeback reversal, if we already know of it."""
    capture_id: str | None = None
    """Which of several captures the line is about, once it has been applied."""

    @property
    def line(self) -> Line:
        return self.claimed.line

    @property
    def authorization(self) -> Attempt:
        return self.context.state.attempt(self.authorization_id)

    def items(self) -> list[Item]:
        """Return the items that the line settles. They all exist once the line is applied."""
        if self.is_of_uncollected_debit():
            is_credit = self.kind == "capture"
            return [self.best_item(["debit_credited" if is_credit else "debit_credited_reversed"])]
        if self.kind in ("refund", "refund_reversal"):
            return [self._refund_item()]
        if self.kind in ("chargeback", "chargeback_reversal"):
            created = (item for item in self.candidates() if self.claimed.posting_key in item.refs)
            return [self.chargeback or next(created)]
        if self.kind == "capture" and self.credits_whole_authorization():
            return [self.best_item(), self.best_item(["uncaptured_credited"])]
        return [self.best_item()]

    def candidates(self, kinds: Collection[str] = ()) -> list[Item]:
        """Return the authorization's items of these kinds, by default those that fit the line."""
        kinds = kinds or _ITEM_KINDS[self.kind]
        return [
            item
            for item in items_of(self.context.state)
            if item.kind in kinds
            and item.approval == self.authorization_id
            and self.capture_id in (None, item.attempt.id)
            # An outcome that an operator booked and then reversed never happened.
            and not item.attempt.is_taken_back
        ]

    def best_item(self, kinds: Collection[str] = ()) -> Item:
        if items := self.candidates(kinds):
            return retries.likeliest(self.context, self.line, items)
        raise MismatchError(UNEXPECTED_LINE, "does not fit what is known of its payment.")

    def is_of_uncollected_debit(self) -> bool:
        if self.context.payment.request.method is None:
            return False
        is_own = self.kind in ("capture", "capture_reversal") and not self.is_another_charge()
        return is_own and is_uncollected(self.context, self.authorization)

    def is_another_charge(self) -> bool:
        """A second charge gets refunded, so only two differing ids of one type prove one."""
        line, ours = self.line, self.authorization
        if self.claimed.allocation.by_hand or _names(line, ours):
            return False
        if line.approval_ref is None or ours.provider_ref is None:
            return False
        if any(alias in ours.aliases for alias in line.aliases):
            return False
        if line.approval_ref in line.aliases:
            # The file names the charge and not its payment.
            return ours.status == "approved" and bool(ours.aliases)
        return not (ours.challenged and ours.status in OPEN)

    def credits_whole_authorization(self) -> bool:
        """Stripe credits a partial capture in full, and debits the rest on a line of its own."""
        if self.context.payment.hold:
            return False
        item = self.best_item(CAPTURES)
        return item.kind == "capture" and item.amount != self.amount == self.authorization.amount

    def uncaptured_amount(self) -> int:
        payment, capture = self.context.payment, self.context.state.open_capture
        if self.authorization_id != payment.approval or payment.hold:
            return 0
        captured = payment.captured or (capture.amount if capture else 0)
        return self.authorization.amount - captured if captured else 0

    def named_operation(self, action: Action) -> Attempt | None:
        """Find the operation by the provider's id, or else by our reference."""
        line = self.line
        operations = [
            each
            for each in reversed(self.context.state.attempts)
            if each.approval == self.authorization_id and each.action == action
        ]
        for each in operations:
            if line.key in each.aliases or line.provider_ref in ids_of(each):
                return each
        return next((each for each in operations if each.id == line.operation_reference), None)

    def _refund_item(self) -> Item:
        # Applying the line books a refund that we had taken for failed under a new id.
        refund, ref = self.named_operation("refund") or self.refund, self.line.provider_ref
        items = [item for item in self.candidates() if refund and item.attempt.id == refund.id]
        if not (refund and items):
            raise MismatchError(UNEXPECTED_LINE, "does not fit what is known of that refund.")
        refund = self.context.state.attempt(refund.id)
        has_other_id = ref and refund.provider_ref and ref not in ids_of(refund)
        # Once it has been retried, its lines are counted, since a retry's id may be unknown yet.
        # One that was recovered after a loss may be a retry itself, of a run that we never saw.
        is_recovered = refund.made_elsewhere and refund.id == self.line.operation_reference
        is_counted = refund.earlier or (is_recovered and may_be_retried(self.context, refund))
        if has_other_id and not (is_counted or self.claimed.allocation.by_hand):
            summary = "has our reference of a refund that the provider gave another id."
            may_fit = may_be_retried(self.context, refund)
            raise MismatchError(DUPLICATE_LINE, summary, may_fit_later=may_fit)
        return retries.likeliest(self.context, self.line, items)


def match_line(context: PaymentContext, claimed: ClaimedLine) -> Match:
    """Raises `MismatchError`, or a refusal if the line follows something that is not known yet."""
    line, authorization = claimed.line, find_authorization(context, claimed)
    currency = authorization.instruction.currency
    match = Match(context, claimed, authorization.id, line.kind, currency, _amount(line, currency))
    if line.kind == "capture":
        return match
    if match.is_another_charge():
        raise conflict(TOO_EARLY, "It follows a charge that is not known yet.")
    if line.kind not in ABOUT_A_PAYMENT:
        raise MismatchError(UNEXPECTED_LINE, "is of a type that settles no payment.")
    if line.kind == "refund_or_partial_capture_reversal":
        is_rest = _debits_uncaptured_amount(match)
        match = replace(match, kind="partial_capture_reversal" if is_rest else "refund")
    if match.kind in ("refund", "refund_reversal"):
        refund = match.named_operation("refund") or _refund_by_amount(match)
        if _charge_is_unclear(match, refund):
            raise conflict(TOO_EARLY, "It names no charge, and its refund is not known yet.")
        return replace(match, refund=refund)
    if match.kind in ("chargeback", "chargeback_reversal"):
        return replace(match, chargeback=_known_chargeback(match))
    return match


def find_authorization(context: PaymentContext, claimed: ClaimedLine) -> Attempt:
    state, line = context.state, claimed.line
    sent = [each for each in state.authorizations if each.provider == claimed.provider]
    if not sent or _names_a_lost_attempt(state.payment.id, claimed, sent):
        twice = line.kind == "capture" and state.payment.captured_by
        summary = f"names a payment that we never sent to {claimed.provider}."
        raise MismatchError(DUPLICATE_CHARGE if twice else UNEXPECTED_LINE, summary)
    if len(sent) == 1:
        return sent[0]
    named = {a.approval or a.id for a in state.attempts if a.id == claimed.allocation.attempt_id}
    return max(
        reversed(sent),
        key=lambda each: (
            _names(line, each),
            each.id in named or each.id == line.reference,
            each.id == state.payment.approval,
        ),
    )


def _names(line: Line, attempt: Attempt) -> bool:
    ref = line.approval_ref
    return ref is not None and (ref == attempt.provider_ref or ref in attempt.aliases)


def _names_a_lost_attempt(payment_id: str, claimed: ClaimedLine, known: list[Attempt]) -> bool:
    """This happens after data loss. Matched to an earlier attempt, the charge would be refunded."""
    reference = claimed.line.reference or ""
    ours = reference.startswith(f"{payment_id}-{claimed.provider}-")
    fits = any(each.id == reference or _names(claimed.line, each) for each in known)
    return ours and not fits and not claimed.allocation.by_hand


def _amount(line: Line, currency: str) -> int | None:
    if line.currency == currency:
        return line.gross
    if line.presentment_currency not in (None, currency):
        summary = f"is for {line.presentment_currency}, but the payment is in {currency}."
        raise MismatchError(AMOUNT_MISMATCH, summary)
    return line.presentment_amount


def _debits_uncaptured_amount(match: Match) -> bool:
    if match.named_operation("refund") or match.line.operation_reference:
        return False
    rest, debits = match.uncaptured_amount(), match.candidates(["uncaptured_reversed"])
    is_unsettled = all(awaits_line(match.context.payment, item) for item in debits)
    return bool(rest) and match.amount == -rest and is_unsettled


def _charge_is_unclear(match: Match, refund: Attempt | None) -> bool:
    """Whether only the provider can tell which of a payment's charges this line refunds.

    Booked against the wrong one, it would debit the merchant and make a surplus unrefundable.
    """
    line = match.line
    if line.approval_ref or match.claimed.allocation.by_hand:
        return False
    if refund and (refund.provider_ref or refund.status not in OPEN):
        return False
    # A log that has lost a refund of ours may have lost its charge as well.
    is_lost = refund is None and is_id(line.operation_reference or "", "ref", "pay", "att")
    return is_lost or match.context.state.may_have_another_charge(match.authorization)


def _refund_by_amount(match: Match) -> Attempt | None:
    """Some files lack the references that would distinguish one refund from another."""
    line, context, by_hand = match.line, match.context, match.claimed.allocation.by_hand
    if line.operation_reference and not by_hand:
        return None
    settled = {i.source for i in match.candidates() if not awaits_line(context.payment, i)}
    alike = [
        each
        for each in context.state.attempts
        if (each.approval, each.action) == (match.authorization_id, "refund")
        and each.amount == abs(match.amount or 0)
        and not (each.id in settled or each.is_taken_back)
        and (by_hand or None in (line.provider_ref, each.provider_ref))
    ]
    if done := [each for each in alike if each.status in ("approved", "reversed")]:
        return done[0]
    undecided = next((each for each in alike if each.status in AT_PROVIDER), None)
    if undecided and not by_hand:
        # An equal amount proves no outcome. A refund from the dashboard looks the same.
        detail = (
            f"It may be our refund {undecided.id}, whose outcome is unknown, or one that was "
            "made in the provider's dashboard."
        )
        raise conflict(AMBIGUOUS_REFUND, detail)
    return undecided


def _known_chargeback(match: Match) -> Item | None:
    line, context = match.line, match.context
    waiting = [item for item in match.candidates() if awaits_line(context.payment, item)]
    refs = {line.provider_ref, *line.aliases}
    related = [item for item in waiting if refs.intersection(item.refs)]
    # A line that has an id of its own shares it with its webhook, so we need not guess by amount.
    is_sure = line.key in line.aliases
    # Nor need we for the first chargeback of a known dispute, even if another has the same amount.
    named = (d for d in disputes_of(context, match.authorization) if d.latest.provider_ref in refs)
    is_sure |= match.kind == "chargeback" and any(not (d.movements or d.recognized) for d in named)
    alike = related if is_sure else related + waiting
    by_key = [item for item in waiting if line.key in item.refs]
    by_amount = [item for item in alike if item.amount == match.amount]
    return next(iter(by_key + by_amount + related), None)
