"""What a write-off, an adjustment or a dismissal does to the books, for each kind of case."""

from collections.abc import Callable
from typing import NamedTuple

from domain.bank.resolutions import BANK_CASES, plan_bank_case
from domain.core.decision import Decision
from domain.core.ids import HOUSE, book_of
from domain.core.money import format_money
from domain.core.refusals import RefusalError, conflict, invalid
from domain.ledger import case_rules, chart
from domain.ledger.chart import AVAILABLE, Account
from domain.ledger.entries import Entry
from domain.ledger.funds import funds_of
from domain.ledger.journal import post
from domain.operations.cases import DOES_NOT_FIT, Case, Resolution, case_id, close_case
from domain.payments.advance import advance
from domain.payments.attempt import Attempt, AttemptUnparked, SuspenseCleared
from domain.payments.compensation import compensated, compensations_for, record_compensation
from domain.payments.context import PaymentContext
from domain.payments.lost_shares import REFUND_SHARES_UNKNOWN, SHARES_UNKNOWN
from domain.payments.payment import Payment
from domain.payments.state import is_surplus_charge
from domain.payments.suspense import (
    REFUNDED_WITHOUT_CAPTURE,
    SUSPENSE_BALANCE,
    UNDO_CASES,
    held_in_suspense,
    is_being_undone,
)
from domain.payments.unknowns import UNRESOLVED
from domain.payouts.answers import CASE_KINDS as ANSWER_CASES
from domain.settlement.allocation import move_line
from domain.settlement.claims import (
    AMBIGUOUS_REFUND,
    BATCH_MISMATCH,
    FEE_MISMATCH,
    MISSING,
    Allocation,
    ClaimedLine,
)
from domain.settlement.gaps import RemainderCleared, cancel_out, with_its_reversal
from domain.settlement.items import items_of
from domain.settlement.lost_splits import is_known_to_be_split, plan_splits
from domain.settlement.releasing import settle_items


class Plan(NamedTuple):
    """A resolution that has been checked against its case, and is ready to be carried out."""

    amount: int
    """The amount that it moves, positive if that is a gain for the account that bears it."""
    currency: str
    execute: Callable[[], ClaimedLine | None]
    """Returns the line, if that must still be posted in a merchant's book."""


def unmatched_line_of(decision: Decision, case: Case) -> ClaimedLine | None:
    """Return the line that stays unmatched for as long as this case is open."""
    subject = case.opened.subject
    is_line = subject.startswith("lin_") and "/" not in subject
    claimed = decision.get(subject, ClaimedLine) if is_line else None
    return claimed if claimed and claimed.allocation.case_id == case.id else None


def plan(decision: Decision, case: Case, resolution: Resolution) -> Plan:
    kind = case.opened.kind
    if kind == UNRESOLVED:
        raise _unfit("It closes by itself once the outcome is known. Record the outcome instead.")
    if kind in BANK_CASES:
        return Plan(*plan_bank_case(decision, case, resolution))
    if resolution.action == "match":
        raise _unfit("It is not about an entry on a bank statement.")
    planner = _Planner(decision, case, resolution)
    if kind in (SHARES_UNKNOWN, REFUND_SHARES_UNKNOWN):
        return planner.for_lost_splits()
    if resolution.action == "split":
        raise _unfit("It is not about lost splits.")
    if claimed := unmatched_line_of(decision, case):
        return planner.for_line(claimed)
    if kind == MISSING:
        return planner.for_missing_item()
    if kind == BATCH_MISMATCH:
        return planner.for_remainder()
    if book_of(case.id) != HOUSE and kind not in ANSWER_CASES:
        return planner.for_payment()
    if resolution.action == "dismiss":
        return planner.nothing()
    if kind == FEE_MISMATCH:
        return planner.for_fee()
    raise _unfit("Nothing of it is booked, so it can only be dismissed.")


def _unfit(detail: str) -> RefusalError:
    return conflict(DOES_NOT_FIT, detail)


class _Planner:
    def __init__(self, decision: Decision, case: Case, resolution: Resolution) -> None:
        self._decision = decision
        self._case = case
        self._resolution = resolution
        self._book = book_of(case.id)
        self._provider = case.opened.provider or ""
        self._amount = case.opened.amount or 0
        self._currency = case.opened.currency or ""

    def _account(self, *, takes_amount: bool = False) -> Account:
        resolution = self._resolution
        if (resolution.amount is not None) != takes_amount:
            need = "must be given, as the merchant's gain" if takes_amount else "is the case's own"
            raise invalid("invalid_request", f"amount: {need}", "amount")
        if resolution.action == "dismiss":
            raise _unfit("Money is still open in it. Write it off, or adjust it to an account.")
        if resolution.action == "write_off":
            return chart.WRITE_OFFS
        account = chart.adjustable_account(resolution.account or chart.ADJUSTMENTS, self._provider)
        if account is None:
            allowed = chart.adjustable_accounts(self._provider)
            detail = f"account: must be one of {', '.join(allowed)} or other_system:NAME"
            raise invalid("invalid_request", detail, "account")
        return account

    def _platforms_account(self) -> Account:
        if (account := self._account()) == AVAILABLE:
            raise _unfit("It belongs to no merchant.")
        return account

    def _source(self) -> str:
        case = self._case
        return case.id if case.closings <= 1 else f"{case.id}/{case.closings}"

    def _post(self, entry: Entry) -> None:
        if taken := sum(amount for account, _, amount in entry.postings if account == AVAILABLE):
            funds = funds_of(self._decision, self._book, self._currency)
            funds.require("adjustment", taken, self._currency)
        payment_id = None if self._book == HOUSE else self._case.opened.payment_id
        post(self._decision, self._book, self._source(), entry, payment_id=payment_id)

    def _context(self) -> PaymentContext:
        payment = self._decision.get(self._case.opened.payment_id or "", Payment)
        return PaymentContext(self._decision, payment)

    def for_line(self, claimed: ClaimedLine) -> Plan:
        line, held, resolution = claimed.line, claimed.allocation, self._resolution
        amount, currency = line.net, line.currency
        payment_id = resolution.payment_id or held.payment_id
        if resolution.action == "dismiss":
            allocation = Allocation(state="dismissed")
        elif self._case.opened.kind == AMBIGUOUS_REFUND:
            raise _unfit("Record the outcome of the unknown refund first, or match the line to it.")
        elif resolution.action == "write_off" and line.kind in ("payout", "payout_reversal"):
            raise _unfit("A payout moves money to or from our bank. Adjust it to `bank`.")
        elif held.has_item and payment_id == held.payment_id:
            amount, currency = self._amount, self._currency
            allocation = Allocation(
                state="claimed",
                payment_id=payment_id,
                account=self._account(),
                allowance=(amount, currency),
                by_hand=True,
            )
        elif (account := self._account()) != AVAILABLE:
            allocation = Allocation(state="booked", account=account)
        elif payment_id:
            allocation = Allocation(
                state="claimed", payment_id=payment_id, account=account, by_hand=True
            )
        else:
            detail = "payment_id: give any payment of the merchant that gains or loses the amount"
            raise invalid("invalid_request", detail, "payment_id")

        def execute() -> ClaimedLine | None:
            moved = move_line(self._decision, claimed, allocation, resolves_case=True)
            return moved if allocation.state == "claimed" else None

        return Plan(amount, currency, execute)

    def for_missing_item(self) -> Plan:
        context = self._context()
        (item,) = (each for each in items_of(context.state) if each.id == self._case.opened.subject)
        if with_its_reversal(context, item):
            if self._resolution.action != "dismiss":
                raise _unfit("It was reversed before it settled, so it can only be dismissed.")

            def cancel() -> None:
                cancel_out(context, item)

            return Plan(0, item.currency, cancel)
        account = self._account()

        def execute() -> None:
            settle_items(context, [item], self._case.id, context.now, borne_by=account)
            self._post(
                case_rules.missing_item(
                    self._provider, self._currency, amount=item.amount, account=account
                )
            )

        return Plan(-item.amount, item.currency, execute)

    def for_remainder(self) -> Plan:
        account, case = self._platforms_account(), self._case

        def execute() -> None:
            cleared = RemainderCleared(batch_id=case.opened.subject, amount=self._amount)
            self._decision.record(case.id, cleared)
            self._post(
                case_rules.batch_remainder(
                    self._provider, self._currency, amount=self._amount, account=account
                )
            )

        return Plan(-self._amount, self._currency, execute)

    def for_fee(self) -> Plan:
        account, fees = self._platforms_account(), chart.provider_fees(self._provider)
        if account == fees:
            raise _unfit("It is in that account already. Dismiss the case to leave it there.")
        amount, currency = self._amount, self._currency
        entry = case_rules.fee_overcharge(self._provider, currency, amount=-amount, account=account)
        return Plan(amount, currency, lambda: self._post(entry))

    def for_surplus(self, context: PaymentContext, attempt: Attempt) -> Plan:
        """The surplus charge is kept, so its balance in suspense must move to another account."""
        case = self._case
        if is_being_undone(context, attempt):
            raise _unfit("It is being voided or refunded. Wait, or give up its dead letter first.")
        held = held_in_suspense(context, attempt)
        if not held and self._resolution.action != "dismiss":
            raise _unfit("Suspense holds nothing of it, so it can only be dismissed.")
        account = self._account() if held else None

        def execute() -> None:
            if case.opened.kind in UNDO_CASES:
                context.record_attempt(attempt, AttemptUnparked(leave_standing=True))
                for kind in UNDO_CASES:
                    twin = case_id(self._book, kind, attempt.id)
                    close_case(self._decision, twin, "superseded", f"It ended with {case.id}.")
            context.record_attempt(attempt, SuspenseCleared(source=self._source(), amount=held))
            if account:
                self._post(
                    case_rules.suspense_cleared(self._currency, amount=held, account=account)
                )
            advance(context)

        return Plan(held, attempt.instruction.currency, execute)

    def for_lost_splits(self) -> Plan:
        """To dismiss it is to say that a payment had no splits, or that a refund was pro rata."""
        context, resolution = self._context(), self._resolution
        is_refund = self._case.opened.kind == REFUND_SHARES_UNKNOWN
        if resolution.action not in ("split", "dismiss"):
            raise _unfit("Its money is the sellers'. Give its splits instead.")
        if is_refund and context.payment.lost_shares:
            raise _unfit("Its payment's splits must be given first.")
        if resolution.action == "dismiss" and is_refund:
            return self.nothing()
        if resolution.action == "dismiss" and is_known_to_be_split(context, self._case):
            raise _unfit("It is known to have been split. Give its splits instead.")
        if resolution.action == "split" and not resolution.splits:
            raise invalid("invalid_request", "splits: must name at least one seller", "splits")
        amount, execute = plan_splits(context, self._case, resolution.splits or ())
        return Plan(amount, self._currency, execute)

    def for_payment(self) -> Plan:
        """Any other case in a merchant's book."""
        context, opened = self._context(), self._case.opened
        attempt, payment = context.state.attempt(opened.subject), context.payment
        is_unfunded_refund = opened.kind == REFUNDED_WITHOUT_CAPTURE
        if opened.kind in (*UNDO_CASES, SUSPENSE_BALANCE) or (
            is_unfunded_refund and is_surplus_charge(payment, attempt)
        ):
            return self.for_surplus(context, attempt)
        has_refunds = payment.refunded or payment.refunding
        if is_unfunded_refund and has_refunds and context.state.retrying_captures:
            # Dismissing it now could leave the merchant with a loss that nobody can compensate.
            raise _unfit("The provider may still capture it again, which would end the case.")
        case = self._case
        is_on_record = bool(compensations_for(payment, case))
        if self._resolution.action == "dismiss":
            if not (is_unfunded_refund or is_on_record):
                return self.nothing()
            return Plan(0, self._currency, lambda: record_compensation(context, case, None, 0))
        if opened.kind == "dispute_in_other_currency":
            raise _unfit("Its settlement line books the money, so it can only be dismissed.")
        if not is_unfunded_refund:
            return self._for_merchant(context, -payment.request.amount, payment.request.amount)
        if payment.refunding:
            raise _unfit("Its refund is still under way, and may yet fail.")
        if payment.returned_refunds and case.closings > (not case.is_open) and not is_on_record:
            # An earlier release closed the case, and what it paid the merchant may be owed back.
            return self._for_merchant(context, -payment.request.amount, payment.refunded)
        loss = payment.refunded - payment.refunds_covered - max(0, compensated(payment, case))
        loss -= payment.captured
        if loss <= 0:
            raise _unfit("The merchant has lost nothing by it, so it can only be dismissed.")
        return self._for_merchant(context, 1, loss)

    def _for_merchant(self, context: PaymentContext, least: int, most: int) -> Plan:
        """Such a case holds no money itself, so the resolution states what the merchant gets."""
        if self._resolution.account == AVAILABLE:
            raise _unfit("The merchant is one side of it already. Name the other account.")
        account, amount = self._account(takes_amount=True), self._resolution.amount or 0
        if not (amount and least <= amount <= most):
            bounds = " to ".join(format_money(each, self._currency) for each in (least, most))
            detail = f"amount: must be from {bounds}, which is what the case is about, and not 0"
            raise invalid("invalid_request", detail, "amount")

        def execute() -> None:
            record_compensation(context, self._case, account, amount)
            self._post(case_rules.compensation(self._currency, amount=amount, account=account))

        return Plan(-amount, self._currency, execute)

    def nothing(self) -> Plan:
        return Plan(0, self._currency, lambda: None)
