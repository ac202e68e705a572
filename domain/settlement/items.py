"""An item is one entry in a provider's receivable, waiting for the line that settles it.

It goes by its entry's claim, `KIND:SOURCE`. Only a line or a remedy takes an item out again, and
at exactly its amount, so a receivable always equals its unsettled items.
"""

from collections.abc import Iterator
from typing import NamedTuple

from domain.payments.attempt import Attempt
from domain.payments.file import PaymentFile
from domain.payments.payment import ItemsSettled, Payment
from domain.values import Instant

CAPTURES = ("capture", "surplus_charge")
CAPTURE_REVERSALS = ("capture_reversed", "surplus_charge_reversed")
REFUNDS = ("refund", "surplus_refund")
REFUND_REVERSALS = ("refund_reversed", "surplus_refund_reversed")
ITEM_KINDS = frozenset(
    {
        *CAPTURES,
        *CAPTURE_REVERSALS,
        *REFUNDS,
        *REFUND_REVERSALS,
        *("chargeback", "chargeback_reversed"),
        *("uncaptured_credited", "uncaptured_reversed"),
    }
)


class Item(NamedTuple):
    kind: str
    source: str
    amount: int
    """Positive when the provider owes it to us. In the currency of its attempt."""
    attempt: Attempt
    refs: tuple[str, ...] = ()
    """For a dispute's movement: its own ids, then the dispute's."""
    moved_at: Instant | None = None
    """For a dispute's movement: when it was booked."""

    @property
    def id(self) -> str:
        return f"{self.kind}:{self.source}"

    @property
    def approval(self) -> str:
        return self.attempt.approval or self.attempt.id

    @property
    def currency(self) -> str:
        return self.attempt.instruction.currency


def items_of(file: PaymentFile) -> Iterator[Item]:
    """Settled or not."""
    payment = file.payment
    for attempt in file.attempts:
        source = attempt.id
        if source == payment.captured_by:
            yield Item("capture", source, payment.captured or payment.reversed_capture, attempt)
            if payment.reversed_capture:
                yield Item("capture_reversed", source, -payment.reversed_capture, attempt)
            if payment.uncaptured:
                yield Item("uncaptured_credited", source, payment.uncaptured, attempt)
                yield Item("uncaptured_reversed", source, -payment.uncaptured, attempt)
        elif attempt.action == "authorize":
            if attempt.captured and not (source == payment.approval and payment.captured_by):
                yield Item("surplus_charge", source, attempt.captured, attempt)
                if attempt.status == "reversed":
                    yield Item("surplus_charge_reversed", source, -attempt.captured, attempt)
        elif attempt.action == "refund":
            came_back = attempt.status == "reversed" and (
                attempt.undoes or source in payment.returned_refunds
            )
            if came_back or attempt.status == "approved":
                yield Item(REFUNDS[attempt.undoes], source, -attempt.amount, attempt)
            if came_back:
                yield Item(REFUND_REVERSALS[attempt.undoes], source, attempt.amount, attempt)
    for dispute in payment.disputes:
        for moved in dispute.movements:
            yield Item(
                "chargeback" if moved.amount > 0 else "chargeback_reversed",
                f"{dispute.id}/{moved.key}",
                -moved.amount,
                file.attempt(dispute.news.approval),
                (moved.key, *moved.aliases, dispute.news.provider_ref),
                moved.at,
            )


def booked_at(payment: Payment, item: Item) -> Instant:
    """When its entry is effective. Zero if its event does not say."""
    if item.refs:
        return item.moved_at or 0
    if item.kind.startswith("uncaptured"):
        return payment.uncaptured_at or 0
    attempt = item.attempt
    # An attempt that we first hear of as reversed has both of its entries made then.
    if item.kind.endswith("_reversed"):
        return attempt.reversed_at or 0
    return attempt.approved_at or attempt.reversed_at or 0


def settlement_of(payment: Payment, item: Item) -> ItemsSettled | None:
    for settlement in reversed(payment.settlements):
        if item.id in settlement.items:
            return settlement
    return None


def awaits_line(payment: Payment, item: Item) -> bool:
    """Also true of one that was written off: its line may still come."""
    settlement = settlement_of(payment, item)
    return settlement is None or settlement.borne_by is not None
