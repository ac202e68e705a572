"""A split payment's events: a movement gives its shares their next steps, and those arrive."""

from domain.core.events import Change
from domain.core.values import Instant
from domain.payments.payment import Payment
from domain.transfers.division import Division, Part, RefundParts
from domain.transfers.splits import ShareStep, Split, StepKind


def division_of(payment: Payment) -> Division:
    return payment.division or Division(payment.captured, {})


class SharesMoved(Change[Payment]):
    topic = "payment.shares_moved.v1"

    kind: StepKind
    at: Instant
    amounts: dict[str, int]
    """What each seller that gets a step gains by it."""
    splits: tuple[Split, ...] | None = None
    """With the first capture, or each of several: the shares, each with its fee."""
    refund_id: str | None = None
    disputed: dict[str, int] | None = None
    excess: dict[str, int] | None = None
    """With a chargeback: the new values of the division's two fields."""
    capture_id: str | None = None
    """With several captures: the one that it is about, or that its refund names."""

    def apply(self, payment: Payment) -> Payment:
        division = division_of(payment)
        movement, parts = division.movements + 1, dict(division.parts)
        splits = {each.merchant_id: each for each in self.splits or ()}
        if self.capture_id is None:
            parts.update((seller, Part(each)) for seller, each in splits.items())
        place = payment.attempts.index(self.capture_id) if self.capture_id and splits else None
        for seller, amount in self.amounts.items():
            steps = parts[seller].steps
            step = ShareStep(
                number=len(steps) + 1,
                movement=movement,
                kind=self.kind,
                amount=amount,
                at=self.at,
                refund_id=self.refund_id,
                capture_id=self.capture_id,
                place=place,
                split=splits.get(seller) if self.capture_id else None,
            )
            parts[seller] = parts[seller]._replace(steps=(*steps, step))
        division = division._replace(parts=parts, movements=movement)
        if self.refund_id:
            division = self._with_refund(division, self.refund_id)
        if self.kind == "chargeback":
            division = division._replace(disputed=self.disputed or {}, excess=self.excess or {})
        return payment._replace(division=division)

    def _with_refund(self, division: Division, refund_id: str) -> Division:
        before = division.counted_for(refund_id)
        if self.kind == "refund_returned":
            refund = division.refunds[refund_id]._replace(is_counted=False)
        else:
            earlier = division.refunds[refund_id] if before else RefundParts({})
            refund = RefundParts(
                {**before, **{seller: -amount for seller, amount in self.amounts.items()}},
                awaited=earlier.awaited.union(self.amounts),
                refused=earlier.refused.difference(self.amounts),
            )
        parts = dict(division.parts)
        for seller, amount in refund.amounts.items():
            change = (amount if refund.is_counted else 0) - before.get(seller, 0)
            parts[seller] = parts[seller]._replace(refunded=parts[seller].refunded + change)
        return division._replace(parts=parts, refunds={**division.refunds, refund_id: refund})


class SharesDelivered(Change[Payment]):
    topic = "payment.shares_delivered.v1"

    steps: dict[str, int]
    """By seller: the number of the last step that has arrived."""
    refused: dict[str, tuple[int, ...]] | None = None
    """By seller: every step that it has refused so far."""

    def apply(self, payment: Payment) -> Payment:
        division = division_of(payment)
        parts, refunds = dict(division.parts), dict(division.refunds)
        for seller, number in self.steps.items():
            part, refused = parts[seller], (self.refused or {}).get(seller, ())
            for step in part.steps[part.noted : number]:
                if step.refund_id and step.kind != "refund_returned":
                    refund = refunds[step.refund_id]
                    refunds[step.refund_id] = refund._replace(
                        awaited=refund.awaited - {seller},
                        refused=refund.refused.union([seller] if step.number in refused else []),
                    )
            parts[seller] = part._replace(noted=number, refused=refused)
        return payment._replace(division=division._replace(parts=parts, refunds=refunds))
