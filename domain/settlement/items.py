"""An item is one entry in a provider's receivable, which waits for a line to settle it.

Its id is its entry's claim, `KIND:SOURCE`. Only a line or a case's resolution clears an item, and
always at its exact amount, so a receivable always equals the sum of its unsettled items.
"""

from collections.abc import Iterator
from typing import NamedTuple

from domain.core.values import Instant
from domain.payments.attempt import Attempt
from domain.payments.hold import Hold
from domain.payments.payment import ItemsSettled, Payment
from domain.payments.state import PaymentState, is_surplus_charge

CAPTURES = ("capture", "surplus_charge")
CAPTURE_REVERSALS = ("capture_reversed", "surplus_charge_reversed")
REFUNDS = ("refund", "surplus_refund")
REFUND_REVERSALS = ("refund_reversed", "surplus_refund_reversed")
CREDITED = ("debit_credited", "debit_credited_reversed")
ITEM_KINDS = frozenset(
    {
        *CREDITED,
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


def items_of(state: PaymentState) -> Iterator[Item]:
    """Yield all of a payment's items, settled or not."""
    payment = state.payment
    for attempt in state.attempts:
        if attempt.credited_at is not None:
            is_reversed = attempt.credit_reversed_at is not None
            yield from _pair("debit_credited", attempt, attempt.amount, is_reversed)
        runs = (*attempt.earlier, attempt)
        if payment.hold and attempt.action != "refund":
            yield from _items_of_one_capture(payment.hold, runs)
        elif attempt.id == payment.captured_by:
            yield from _capture_items(payment, runs[: payment.recaptures + 1])
        elif is_surplus_charge(payment, attempt):
            for run in runs:
                yield from _pair("surplus_charge", run, run.captured, run.status == "reversed")
        elif attempt.action == "refund":
            was_booked = attempt.undoes or attempt.id in payment.returned_refunds
            for run in runs:
                came_back = run.status == "reversed" and was_booked
                if came_back or run.status == "approved":
                    yield from _pair(REFUNDS[run.undoes], run, -run.amount, came_back)
    for dispute in payment.disputes:
        for moved in dispute.movements:
            yield Item(
                "chargeback" if moved.amount > 0 else "chargeback_reversed",
                f"{dispute.id}/{moved.key}",
                -moved.amount,
                state.attempt(dispute.latest.approval),
                (moved.key, *moved.aliases, dispute.latest.provider_ref),
                moved.at,
            )


def _capture_items(payment: Payment, runs: tuple[Attempt, ...]) -> Iterator[Item]:
    """`runs` are the capture and those of the provider's retries that the merchant was given."""
    *failed, last = runs
    amount = payment.captured or payment.reversed_capture
    for run in failed:
        yield from _pair("capture", run, amount, True)
    yield from _pair("capture", last, amount, bool(payment.reversed_capture))
    if payment.uncaptured:
        yield Item("uncaptured_credited", last.id, payment.uncaptured, last)
        yield Item("uncaptured_reversed", last.id, -payment.uncaptured, last)


def _items_of_one_capture(hold: Hold, runs: tuple[Attempt, ...]) -> Iterator[Item]:
    """Each run of one of several captures is the merchant's, or else a surplus."""
    for run in runs:
        for capture in (each for each in hold.captures if each.source == run.source):
            yield from _pair(CAPTURES[capture.is_surplus], run, capture.amount, capture.has_failed)


def _pair(kind: str, attempt: Attempt, amount: int, is_reversed: bool) -> Iterator[Item]:
    yield Item(kind, attempt.source, amount, attempt)
    if is_reversed:
        yield Item(f"{kind}_reversed", attempt.source, -amount, attempt)


def booked_at(payment: Payment, item: Item) -> Instant:
    """Return when the item's entry is effective, or zero if its event does not record that."""
    if item.refs:
        return item.moved_at or 0
    if item.kind.startswith("uncaptured"):
        return payment.uncaptured_at or 0
    attempt = item.attempt
    if item.kind in CREDITED:
        return (attempt.credited_at if item.amount > 0 else attempt.credit_reversed_at) or 0
    # If we first learn of an attempt when it is reversed, both of its entries are made then.
    if item.kind.endswith("_reversed"):
        return attempt.reversed_at or 0
    return attempt.approved_at or attempt.reversed_at or 0


def settlement_of(payment: Payment, item: Item) -> ItemsSettled | None:
    for settlement in reversed(payment.settlements):
        if item.id in settlement.items:
            return settlement
    return None


def awaits_line(payment: Payment, item: Item) -> bool:
    """This is also true of an item that was written off, because its line may still come."""
    settlement = settlement_of(payment, item)
    return settlement is None or settlement.borne_by is not None
