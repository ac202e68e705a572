"""The events of a payment that takes several captures. Its totals follow from those that stand."""

from collections.abc import Iterable
from typing import Any

from domain.core.events import BrokenInvariantError, Change
from domain.payments.hold import Capture, Hold
from domain.payments.payment import LostShares, Payment
from domain.transfers.capture_parts import CapturePart
from domain.transfers.division import Division, Part
from domain.transfers.splits import Split


def hold_of(payment: Payment) -> Hold:
    if payment.hold is None:
        raise BrokenInvariantError(f"{payment.id} takes a single capture")
    return payment.hold


class CaptureBooked(Change[Payment]):
    topic = "payment.capture_booked.v1"

    attempt_id: str
    source: str
    approval: str
    amount: int
    fee: int
    splits: tuple[Split, ...] | None = None
    """Each with its fee. None while they are unknown, after a loss of data."""
    lost_splits: int | None = None
    surplus: bool | None = None
    """The payment does not want it, so it is booked to suspense and refunded."""

    def apply(self, payment: Payment) -> Payment:
        capture = Capture(
            self.attempt_id,
            self.source,
            self.approval,
            self.amount,
            self.fee,
            self.splits,
            self.lost_splits or 0,
            is_surplus=bool(self.surplus),
        )
        payment = _with(payment, (*hold_of(payment).captures, capture), capture)
        hold = hold_of(payment)
        amount = max(hold.amount, hold.used(payment.approval))
        return payment._replace(hold=hold._replace(amount=amount))


class CaptureFailed(Change[Payment]):
    """A capture has failed after it succeeded. The others are not affected."""

    topic = "payment.capture_failed.v1"

    attempt_id: str
    amount: int
    fee: int
    surplus: bool | None = None

    def apply(self, payment: Payment) -> Payment:
        return _changed(payment, self.attempt_id, has_failed=True)


class CaptureDivided(Change[Payment]):
    """The splits of a capture are known again, after a loss of data."""

    topic = "payment.capture_divided.v1"

    attempt_id: str
    fee: int
    splits: tuple[Split, ...]

    def apply(self, payment: Payment) -> Payment:
        return _changed(payment, self.attempt_id, fee=self.fee, splits=self.splits)


class CaptureReleased(Change[Payment]):
    """A capture's money is no longer pending, because it has settled or failed."""

    topic = "payment.capture_released.v1"

    attempt_id: str
    amount: int
    """What became available."""
    reversed: bool | None = None
    """Its money is pending again instead, and `amount` is not above zero."""

    def apply(self, payment: Payment) -> Payment:
        hold, is_reversal = hold_of(payment), bool(self.reversed)
        own = hold.own.after_release(
            self.attempt_id, self.amount, payment.net - payment.pending, is_reversal=is_reversal
        )
        return payment._replace(hold=hold._replace(own=own), settled=own.is_settled)


class HoldClosed(Change[Payment]):
    """The payment takes no further capture. Those that it has accepted go on."""

    topic = "payment.hold_closed.v1"

    reason: str

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(hold=hold_of(payment)._replace(closed=self.reason))


class HoldEnded(Change[Payment]):
    """The provider has released an approval's remainder by itself, so we need not ask it to."""

    topic = "payment.hold_ended.v1"

    approval: str

    def apply(self, payment: Payment) -> Payment:
        hold = hold_of(payment)
        return payment._replace(hold=hold._replace(ended=hold.ended | {self.approval}))


class RequestRecovered(Change[Payment]):
    """A repeat of a lost request has told us what its provider could not."""

    topic = "payment.request_recovered.v1"

    amount: int
    splits: tuple[Split, ...] | None = None

    def apply(self, payment: Payment) -> Payment:
        hold, request = hold_of(payment), payment.request.model_copy(update={"splits": self.splits})
        is_lost = hold.has_lost_splits and not self.splits
        return payment._replace(
            requested=payment.requested.model_copy(update={"request": request}),
            hold=hold._replace(amount=self.amount, has_lost_splits=is_lost),
        )


def _changed(payment: Payment, capture_id: str, **changes: Any) -> Payment:
    hold = hold_of(payment)
    before = next(each for each in reversed(hold.captures) if each.id == capture_id)
    after = before._replace(**changes)
    return _with(payment, (after if each is before else each for each in hold.captures), after)


def _with(payment: Payment, captures: Iterable[Capture], changed: Capture) -> Payment:
    """Whatever a capture adds or takes away is pending, until `CaptureReleased` follows."""
    hold = hold_of(payment)._replace(captures=tuple(captures))
    if changed.is_surplus:
        return payment._replace(hold=hold)
    standing = hold.standing
    parts = {c.id: CapturePart(payment.attempts.index(c.id), c.own, c.fee) for c in standing}
    own = hold.own._replace(parts=parts, not_pending=payment.net - payment.pending)
    held = sum(each.amount for each in standing if each.splits is None)
    return payment._replace(
        hold=hold._replace(own=own),
        captured_by=payment.captured_by or changed.id,
        captured=sum(each.amount for each in standing),
        fee=own.fee,
        settled=False,
        division=_division(payment.division, standing),
        lost_shares=LostShares(of_capture=True, held=held) if held else None,
    )


def _division(before: Division | None, standing: list[Capture]) -> Division | None:
    """A seller has one share, which sums its splits and keeps the terms of the first."""
    splits = [split for each in standing for split in each.splits or ()]
    if not (before or splits):
        return None
    parts = dict(before.parts if before else {})
    for split in splits:
        parts.setdefault(split.merchant_id, Part(split))
    for seller, part in parts.items():
        own = [split for split in splits if split.merchant_id == seller]
        sums = {"amount": sum(s.amount for s in own), "fee": sum(s.fee or 0 for s in own)}
        parts[seller] = part._replace(split=part.split.model_copy(update=sums))
    amount = sum(each.amount for each in standing)
    return (before or Division(amount, {}))._replace(amount=amount, parts=parts)
