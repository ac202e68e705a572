"""The commands that a merchant sends about a payment it has made: capture, refund and cancel."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Literal

from domain.core.decision import Decision
from domain.core.money import format_money
from domain.core.refusals import RefusalError, conflict, invalid, key_reused
from domain.payments.advance import advance
from domain.payments.attempt import AT_PROVIDER, Attempt
from domain.payments.capture_refunds import left_of_capture
from domain.payments.commands import PaymentCommand, Reply
from domain.payments.context import PaymentContext, payment_streams
from domain.payments.ending import stop
from domain.payments.hold import FINAL_CAPTURE, MAX_CAPTURES
from domain.payments.lost_capture_splits import lost_capture_repeated, splits_of_lost_refund
from domain.payments.lost_shares import (
    capture_repeated,
    note_split_repeat,
    refund_repeated,
)
from domain.payments.offers import require_refundable_method
from domain.payments.operations import close_hold, open_operation
from domain.payments.request import PLAIN_OPERATION, OperationRequest
from domain.payments.shares import check_refund
from domain.payments.state import PaymentState
from domain.transfers.splits import Split

MAX_OPERATIONS = 200
"""Captures and refunds of one payment, failed ones included."""


@dataclass(frozen=True, kw_only=True)
class OperationCommand(PaymentCommand):
    action: ClassVar[Literal["capture", "refund"]]

    operation_id: str
    amount: int | None = None
    """None means the whole remaining amount, or the sum of a refund's splits."""
    asked: OperationRequest | None = None

    @property
    def subject(self) -> str:
        return self.operation_id

    def streams(self) -> tuple[str, ...]:
        return (*payment_streams(self.payment_id), self.operation_id)

    def limit(self, context: PaymentContext) -> int:
        """The most that can be asked for now. Refuses if the payment can take none."""
        raise NotImplementedError

    def default_amount(self, limit: int) -> int:
        return limit

    def repeat_lost(self, context: PaymentContext, lost: Attempt, splits: Sequence[Split]) -> None:
        """An operation that came back from its provider learns its splits from this repeat."""
        raise NotImplementedError

    def with_splits(
        self, context: PaymentContext, splits: tuple[Split, ...], amount: int
    ) -> tuple[Split, ...]:
        """Refuse splits that this operation cannot have, or return them as they are stored."""
        raise NotImplementedError

    def decide(self, decision: Decision) -> Reply:
        context, asked = self.context(decision), self.asked
        if earlier := decision.find(self.operation_id, Attempt):
            given = earlier.amount if earlier.amount_was_given else None
            before, now = ((each or PLAIN_OPERATION).as_asked() for each in (earlier.asked, asked))
            is_same = (given, before) == (self.amount, now)
            # After data loss, we cannot know whether a recovered operation gave an amount.
            recovered = earlier.made_elsewhere and self.amount in (earlier.amount, None)
            if earlier.payment_id != self.payment_id or not (is_same or recovered):
                raise key_reused()
            if earlier.made_elsewhere:
                self.repeat_lost(context, earlier, (asked or PLAIN_OPERATION).splits or ())
            return Reply(context.state, replayed=True)

        limit, currency = self.limit(context), context.payment.request.currency
        amount = self.default_amount(limit) if self.amount is None else self.amount
        if not 0 < amount <= limit:
            detail = f"At most {format_money(limit, currency)} is left to {self.action}."
            raise invalid("amount_too_large", detail, "amount")
        if asked and asked.splits:
            splits = self.with_splits(context, asked.splits, amount)
            asked = asked.model_copy(update={"splits": splits})
        if len(context.state.attempts) - len(context.state.authorizations) >= MAX_OPERATIONS:
            detail = f"A payment takes at most {MAX_OPERATIONS} captures and refunds."
            raise conflict("too_many_operations", detail)
        authorization = context.state.attempt(context.payment.approval or "")
        terms = decision.policy.providers.get(authorization.provider)
        if terms is None:
            detail = f"This payment's provider, {authorization.provider}, is no longer configured."
            raise conflict("provider_not_configured", detail)
        if why := terms.cannot_carry(amount, currency):
            detail = f"{terms.name} cannot take exactly {format_money(amount, currency)} ({why})."
            raise invalid("amount_not_supported", detail, "amount")
        open_operation(
            context,
            authorization,
            self.action,
            amount,
            operation_id=self.operation_id,
            amount_was_given=self.amount is not None,
            asked=asked,
        )
        return self.reply(context)


@dataclass(frozen=True, kw_only=True)
class CapturePayment(OperationCommand):
    """Capturing a part releases the rest, unless the payment takes several captures."""

    action = "capture"

    @property
    def _keeps_hold(self) -> bool:
        return bool(self.asked and self.asked.keeps_hold)

    def limit(self, context: PaymentContext) -> int:
        if context.payment.hold and context.payment.approval and not context.payment.ending:
            return self._limit_of_several(context.state)
        if self._keeps_hold and not context.payment.hold:
            detail = "The payment was made without multiple_captures, so its capture is final."
            raise invalid("multiple_captures_not_requested", detail, "final")
        if context.state.status != "authorized":
            raise conflict("payment_not_capturable", f"The payment is {context.state.status}.")
        if context.state.open_capture:
            raise conflict("payment_not_capturable", "A capture of it is already under way.")
        return context.payment.request.amount

    def _limit_of_several(self, state: PaymentState) -> int:
        if not state.capturable:
            raise conflict("payment_not_capturable", "Nothing of its hold is left to capture.")
        approval = state.attempt(state.payment.approval or "")
        if self._keeps_hold and approval.answer and approval.answer.single_capture:
            detail = f"{approval.provider} allows this card only one capture, which is final."
            raise conflict("multiple_captures_unavailable", detail)
        made = sum(
            each.action == "capture" and each.status != "declined" for each in state.attempts
        )
        if self._keeps_hold and made >= MAX_CAPTURES - 1:
            detail = f"A payment takes at most {MAX_CAPTURES} captures, so this must be final."
            raise conflict("too_many_operations", detail)
        return state.capturable

    def with_splits(
        self, context: PaymentContext, splits: tuple[Split, ...], amount: int
    ) -> tuple[Split, ...]:
        currency = context.payment.request.currency
        return self.accept_splits(context.decision, splits, amount, currency)

    def repeat_lost(self, context: PaymentContext, lost: Attempt, splits: Sequence[Split]) -> None:
        if context.payment.hold:
            with suppress(RefusalError):
                splits = self.with_splits(context, tuple(splits), lost.amount)
                lost_capture_repeated(context, lost, splits)
            if not self._keeps_hold and not context.payment.ending:
                close_hold(context, FINAL_CAPTURE)
                advance(context)
            return
        if splits and context.payment.captured:
            note_split_repeat(context, of_capture=True)
        with suppress(RefusalError):
            capture_repeated(context, self.with_splits(context, tuple(splits), lost.amount))


@dataclass(frozen=True, kw_only=True)
class RefundPayment(OperationCommand):
    action = "refund"

    after_loss: bool = False
    """Set after data loss: the log may lack refunds, so the remaining amount is unknown."""

    def limit(self, context: PaymentContext) -> int:
        if self.after_loss and self.amount is None and not (self.asked and self.asked.splits):
            detail = "Data was lost, so what is left to refund is not known yet. Give the amount."
            raise conflict("frozen_after_loss", detail)
        if not context.payment.captured:
            raise conflict("payment_not_refundable", f"The payment is {context.state.status}.")
        if context.payment.lost_shares:
            detail = "Data was lost, and its splits with it. Its case must be resolved first."
            raise conflict("shares_unknown", detail)
        if context.payment.request.method:
            require_refundable_method(context)
        if context.payment.refunds_are_barred:
            detail = "Part of it is charged back, so its provider will not refund the rest."
            raise conflict("payment_not_refundable", detail)
        if capture_id := self.asked and self.asked.capture_id:
            left = left_of_capture(context.state, capture_id)
            return min(context.payment.refundable, sum(left.values()))
        return context.payment.refundable

    def default_amount(self, limit: int) -> int:
        splits = self.asked.splits if self.asked else None
        return sum(each.amount for each in splits) if splits else limit

    def with_splits(
        self, context: PaymentContext, splits: tuple[Split, ...], amount: int
    ) -> tuple[Split, ...]:
        check_refund(context.payment, splits, amount)
        return splits

    def repeat_lost(self, context: PaymentContext, lost: Attempt, splits: Sequence[Split]) -> None:
        hold, capture_id = context.payment.hold, self.asked and self.asked.capture_id
        capture = hold.latest(capture_id) if hold and capture_id and not splits else None
        # A refund of the only capture is pro rata on what is left, like one that names none.
        if hold and len(hold.captures) > 1 and capture and capture.splits is not None:
            splits = splits_of_lost_refund(context.state, lost, capture)
        refund_repeated(context, lost, splits)


@dataclass(frozen=True, kw_only=True)
class CancelPayment(PaymentCommand):
    def decide(self, decision: Decision) -> Reply:
        context = self.context(decision)
        payment, capture = context.payment, context.state.open_capture
        if payment.ending == "canceled":
            return Reply(context.state, replayed=True)
        has_captures = payment.captured or capture or context.state.retrying_capture
        if payment.hold and has_captures and not payment.ending:
            if payment.hold.closed != FINAL_CAPTURE:
                close_hold(context, "requested_by_merchant")
                return Reply(advance(context), replayed=bool(payment.hold.closed))
            if not payment.captured:
                raise conflict("payment_not_cancelable", "Its provider may still capture it.")
        if context.state.status == "saved":
            detail = "The card is saved. Delete it at its provider instead."
            raise conflict("payment_not_cancelable", detail)
        if payment.captured:
            raise conflict("payment_not_cancelable", "The payment is captured. Refund it instead.")
        if payment.ending:
            raise conflict("payment_not_cancelable", "The payment has failed.")
        if capture and capture.status in AT_PROVIDER:
            detail = "Its capture has been sent. Refund it once it is captured."
            raise conflict("payment_not_cancelable", detail)
        debit = context.state.open_authorization if payment.request.rules.flow == "debit" else None
        if debit and debit.status == "pending":
            detail = "Its debit has gone to the shopper's bank. Refund it once it is captured."
            raise conflict("payment_not_cancelable", detail)
        stop(context, "canceled", "requested_by_merchant")
        return Reply(advance(context))
